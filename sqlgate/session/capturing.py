"""Lets `rows` ask its questions in the middle of the agent's transaction, and unseen by the agent."""

from collections.abc import Callable, Mapping, Sequence
from typing import Final

from sqlgate.admission.verdict import RESERVED_PREFIX, Destruction
from sqlgate.rows import collecting
from sqlgate.rows.destroyed import before_destruction
from sqlgate.rows.layout import SETTINGS
from sqlgate.rows.reading import Connections, Reader, Rows
from sqlgate.rows.versions import Versions
from sqlgate.session.block import Block
from sqlgate.session.commands import AskWitness, RunInThread
from sqlgate.session.internal import InternalStatement
from sqlgate.session.parts import Parts, Stage

_SAVEPOINT: Final = f'"{RESERVED_PREFIX}rows"'
_SAVE: Final = InternalStatement(f"SAVEPOINT {_SAVEPOINT}")
_GO_BACK: Final = InternalStatement(f"ROLLBACK TO {_SAVEPOINT}")
_RELEASE: Final = InternalStatement(f"RELEASE {_SAVEPOINT}")
_CALLS: Final = (f"pg_catalog.set_config('{n}', '{v}', true)" for n, v in (SETTINGS | {"role": "none"}).items())
_SET: Final = InternalStatement(f"SELECT pg_catalog.left(pg_catalog.concat({', '.join(_CALLS)}), 0)")
_SET_ONE: Final = "SELECT pg_catalog.left(pg_catalog.set_config($1, $2, true), 0)"


class Capturer(Stage):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self._connections = Connections(self.query, AskWitness, RunInThread)

    async def query(
        self, sql: str, parameters: Sequence[str], settings: Mapping[str, str] | None = None
    ) -> Rows | None:
        """Runs it as the gate's own role, under `layout.SETTINGS` and these, and leaves no trace. None if it fails."""
        upstream = self._upstream
        upstream.run_internal(_SAVE)
        upstream.run_internal(_SET)
        for name, value in settings.items() if settings else ():
            upstream.run_internal(InternalStatement(_SET_ONE, (name.encode(), value.encode())))
        rows, errors = upstream.try_internal(sql, [value.encode(errors="surrogateescape") for value in parameters])
        await self._leave_savepoint()
        if errors:  # the server has skipped all that came after
            await self._leave_savepoint()
        return None if errors else rows

    async def _leave_savepoint(self) -> None:
        self._upstream.run_internal(_GO_BACK)
        self._upstream.run_internal(_RELEASE)
        await self._upstream.succeed()

    async def collect(self, block: Block) -> None:
        """Finds the rows that it has changed so far. All of it must have been measured."""
        if self._context.agent.needs_rows or block.is_dry_run:
            block.note_rows(await collecting.changed_rows(self._reader(block), self._timer(), _work(block)))

    async def earlier_changes(self, block: Block, destroys: Sequence[Destruction]) -> dict[int, Versions]:
        """Comes before the tables are locked, since that shuts the witness out."""
        if not (self._context.agent.needs_rows and any(each.oid in block.tally.delta.tuples for each in destroys)):
            return {}
        found = await collecting.versions(self._reader(block), self._timer(), _work(block))
        return {table.relation.oid: table for table in found}

    async def before_destruction(
        self, block: Block, destruction: Destruction, count: int | None, earlier: Versions | None
    ) -> None:
        """Keeps what a schema change is about to take from a table that is now locked."""
        relation, trail = self._context.catalog.relations[destruction.oid], block.trail
        if not self._context.agent.needs_rows or relation.temporary or relation.oid in block.tally.created:
            return
        if was := trail.destroyed.get(relation.oid):
            trail.add_destroyed(was._replace(only_if_rewritten=was.only_if_rewritten and destruction.if_rewritten))
        elif earlier or count != 0 or not destruction.columns:
            taken = await before_destruction(self._reader(block), relation, destruction.columns, count, earlier)
            trail.add_destroyed(taken._replace(only_if_rewritten=destruction.if_rewritten))

    def _reader(self, block: Block) -> Reader:
        agent, tally = self._context.agent, block.tally
        room = agent.undo.max_size - block.trail.destroyed_size
        # Where missing rows would be refused, a serialization failure is the smaller harm: it can be retried.
        avoids_conflicts = tally.is_serializable and not (agent.undo.required or agent.judges_values)
        return Reader(self._connections, self._context.catalog, tally.xid, room, avoids_conflicts=avoids_conflicts)

    def _timer(self) -> Callable[[], bool] | None:
        if (seconds := self._context.agent.undo.search) is None:
            return None
        deadline = self._clock() + seconds
        return lambda: self._clock() < deadline


def _work(block: Block) -> collecting.Work:
    tally = block.tally
    before = tally.before if tally.delta.schema_changes else None
    return collecting.Work(tally.delta.tuples, block.trail, tally.created, before)
