"""Takes a schema change's locks without making the application queue behind it.

A statement that waits for a lock blocks all who come after it. So the gate asks for the locks itself, gives up after
`migrations.lock_wait`, lets the queue drain, and asks again.
"""

from collections.abc import Sequence
from typing import Final

from sqlgate.admission.migrations.model import LOCK_MODES, Migration
from sqlgate.admission.pins import full_name
from sqlgate.admission.verdict import RESERVED_PREFIX
from sqlgate.errors import Refusal
from sqlgate.session.capturing import Capturer
from sqlgate.session.internal import InternalStatement
from sqlgate.session.parts import Parts, Stage

_SAVEPOINT: Final = f'"{RESERVED_PREFIX}locks"'
_SAVE: Final = InternalStatement(f"SAVEPOINT {_SAVEPOINT}")
_GO_BACK: Final = InternalStatement(f"ROLLBACK TO {_SAVEPOINT}")
_RELEASE: Final = InternalStatement(f"RELEASE {_SAVEPOINT}")
_HOLDERS: Final = """SELECT virtualtransaction FROM pg_locks WHERE relation = ANY ($1::text::oid[])
    AND pid <> pg_backend_pid() AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"""
_OWN_LOCKS: Final = """SELECT relation::text FROM pg_locks WHERE pid = pg_backend_pid() AND locktype = 'relation'
    AND mode IN ('ShareLock', 'ShareRowExclusiveLock', 'ExclusiveLock', 'AccessExclusiveLock')"""
_NOT_AVAILABLE: Final = "55P03"
_LEAST_WAIT: Final = 0.01
_LONGEST_PAUSE: Final = 1.0


class Locker(Stage):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self._capturer = Capturer(parts)

    def shorten_waits(self, seconds: float) -> None:
        """For the rest of the transaction, since whatever it waits for next, others wait for it."""
        own = self._context.settings.timeouts["lock"] or seconds
        self._upstream.run_internal(_timeout(min(seconds, own)))

    async def locks_out(self) -> bool:
        """Whether the transaction holds a lock that stops the application. The text of code does not tell."""
        rows = await self._capturer.query(_OWN_LOCKS, ())
        return rows is None or any(int(oid or 0) in self._host.catalog.relations for (oid,) in rows)

    async def acquire(self, changes: Sequence[Migration], wait: float, *, may_retry: bool, keep: bool = True) -> None:
        """Without `keep`, it only waits for a moment at which they can all be had."""
        catalog = self._context.catalog
        locks = [lock for change in changes for lock in change.locks]
        whole = {oid for change in changes for oid, _ in change.locks if oid not in change.only}
        strongest = dict(sorted(locks, key=lambda lock: LOCK_MODES.index(lock[1])))
        tables = [(table, mode) for oid, mode in sorted(strongest.items()) if (table := catalog.relations.get(oid))]
        statements = [
            f"LOCK TABLE {'ONLY ' * (t.oid not in whole)}{full_name(t, catalog)} IN {mode} MODE"
            for t, mode in tables
            if t.kind in "rp"
        ]
        views = [table.oid for table, _ in tables if table.kind in "vm" and may_retry]
        patience, pause = self._context.settings.timeouts["lock"], wait
        deadline = self._clock() + patience
        while await self._has_long_reader(views, wait) or (statements and await self._is_busy(statements, wait, keep)):
            if not may_retry or (patience and self._clock() + pause > deadline):
                names = ", ".join(table.full_name for table, _ in tables if self._context.judge.permissions.on(table))
                message = f"could not obtain a lock on {names or 'a table'} without blocking the application"
                hint = "Another transaction is using it. Try again in a moment."
                raise Refusal("migration.lock", message, hint, _NOT_AVAILABLE)
            await self._cancellation.sleep(pause)
            pause = min(pause * 1.5, max(_LONGEST_PAUSE, wait))

    async def _has_long_reader(self, views: list[int], wait: float) -> bool:
        """LOCK cannot take a view without its tables. So the gate waits out those who keep one for long."""
        if not (views and (first := await self._holders(views))):
            return False
        await self._cancellation.sleep(wait)
        return not first.isdisjoint(await self._holders(views))

    async def _holders(self, views: list[int]) -> set[bytes | None]:
        rows = await self._capturer.query(_HOLDERS, ["{" + ",".join(map(str, views)) + "}"])
        return {row[0] for row in rows or ()}

    async def _is_busy(self, statements: list[str], wait: float, keep: bool) -> bool:
        """Any other error is left for the agent's own statement to meet."""
        upstream = self._upstream
        upstream.run_internal(_SAVE)
        upstream.run_internal(_timeout(max(wait / len(statements), _LEAST_WAIT)))  # each is held while the next waits
        errors = [upstream.try_internal(sql, ())[1] for sql in statements]
        await upstream.succeed()
        if any(errors) or not keep:
            upstream.run_internal(_GO_BACK)
        upstream.run_internal(_RELEASE)
        await upstream.succeed()
        return [_NOT_AVAILABLE] in errors


def _timeout(seconds: float) -> InternalStatement:
    return InternalStatement(f"SET LOCAL lock_timeout = {max(round(seconds * 1000), 1)}")
