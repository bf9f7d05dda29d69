"""The agent's prepared statements and portals, by name. SQL and the protocol share both namespaces.

If the server held one statement under a name and the gate another, the first would run under the second's
verdict. So names are kept as the server keeps them, and forgotten whenever there is doubt.
"""

from collections.abc import Callable
from functools import partial
from typing import Final, TypeVar

from msgspec.structs import replace

from sqlgate.admission.judge import reserved_name
from sqlgate.admission.permit import Statement, unknown_cursor
from sqlgate.admission.verdict import RESERVED_PREFIX
from sqlgate.errors import OVER_LIMIT, Refusal
from sqlgate.session.context import Context
from sqlgate.session.portal import Portal, Prepared
from sqlgate.sql.facts import Kind

MAX_NAMES: Final = 10_000
MAX_NAMED_BYTES: Final = 64 << 20
_SMALL: Final = 4096  # the count bounds these, so adding one needs no sum
_SIGNIFICANT_BYTES: Final = 63
_RESERVED: Final = RESERVED_PREFIX.encode()

Entry = TypeVar("Entry", Prepared, Portal)
Undo = Callable[[], object]


class Names:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._statements: dict[bytes, Prepared] = {}
        self._portals: dict[bytes, Portal] = {}
        self.find_prepared, self.find_portal = self._statements.get, self._portals.get
        self.latest_portal = 0
        self._latest_committed = 0
        self._strays: list[bytes] = []
        self.just_named: Statement | None = None
        """The latest to be parsed or bound, if nothing has run or been closed since."""

    def note_named(self, statement: Statement | None) -> None:
        self.just_named = statement

    def key(self, name: bytes) -> bytes:
        """For a name in a protocol message."""
        if name.startswith(_RESERVED):
            raise reserved_name(name.decode(errors="replace"))
        if not (name.isascii() or self._context.has_plain_names):
            raise Refusal("name", "a statement's or portal's name must be ASCII in this encoding", sqlstate="0A000")
        return name[:_SIGNIFICANT_BYTES]

    def check_sql_name(self, name: str) -> None:
        """Another server encoding would cut a long name at another place than the gate's parser does."""
        is_unsure = len(name.encode()) > _SIGNIFICANT_BYTES - 4 or self._context.confuses_names
        if is_unsure and not (name.isascii() or self._context.has_plain_names):
            raise Refusal("name", "this name must be ASCII in this encoding", sqlstate="0A000")

    def prepared(self, key: bytes) -> Prepared:
        if found := self._statements.get(key):
            return found
        name = f'prepared statement "{key.decode(errors="replace")}"' if key else "unnamed prepared statement"
        raise Refusal("name.unknown", f"{name} does not exist", sqlstate="26000")

    def portal(self, key: bytes) -> Portal:
        """One that the agent did not open is a cursor that a function returned, or does not exist."""
        if key not in self._portals:
            if not key:  # executing what a failed Query left there can crash the server
                raise Refusal("name.unknown", 'portal "" does not exist', sqlstate="34000")
            statement = unknown_cursor(self._context.latest_stamp)
            _check_room(self._portals, statement)
            # With no serial number it outlasts a savepoint, and so do its totals.
            self._portals[key] = Portal(statement, key)
        return self._portals[key]

    def named_by(self, portal: Portal) -> Portal | None:
        """What an EXECUTE or a FETCH runs."""
        admission = portal.statement.admission
        if portal.has_run or not admission.runs_another:
            return portal.named
        target = self._target(portal.statement) or self.prepared(admission.named_key)
        if isinstance(target, Portal):
            return target
        return Portal(target.statement, search_path=self._context.settings.search_path)

    def find_named(self, statement: Statement) -> Prepared | Portal | None:
        """The prepared statement or the cursor that an EXECUTE or a FETCH names, if the gate knows of it."""
        admission = statement.admission
        return (self._portals if admission.executes is None else self._statements).get(admission.named_key)

    def _target(self, statement: Statement) -> Prepared | Portal | None:
        admission = statement.admission
        return self.portal(admission.named_key) if admission.executes is None else self.find_named(statement)

    def check_target(self, portal: Portal) -> None:
        """Postgres 15 would read the rows of another statement or cursor as the first one's types, and may crash.

        That holds for one that the gate has prepared again too: its hidden columns could pass for the agent's.
        """
        target = self._target(portal.statement) if portal.bound_to and not portal.has_run else None
        # A statement that is gone fails by itself, and so does one that names another.
        if target and target is not portal.bound_to and not target.statement.admission.runs_another:
            raise Refusal("stale", "what this portal names has changed since it was bound", "Bind it again.", "0A000")

    def has_bound_write(self, beside: Statement) -> bool:
        """One with no permit yet. A function could run it, by fetching from its portal."""
        waiting = (p for key, p in self._portals.items() if key and not (p.was_permitted or p.statement is beside))
        return any((portal.bound_to or portal).statement.admission.effects.writes for portal in waiting)

    def holds(self, portal: Portal) -> bool:
        return portal.name is None or self._portals.get(portal.name[:_SIGNIFICANT_BYTES]) is portal

    def check_room(self, statement: Statement, *, as_portal: bool) -> None:
        _check_room(self._portals if as_portal else self._statements, statement)

    def set_prepared(self, key: bytes, prepared: Prepared | None) -> Undo:
        return _assign(self._statements, key, prepared)

    def replace_unnamed(self, prepared: Prepared) -> None:
        self._statements[b""] = prepared

    def open_portal(self, key: bytes, name: bytes, statement: Statement) -> tuple[Portal, Undo]:
        self.latest_portal += 1
        portal = Portal(statement, name, self._context.settings.search_path, self.latest_portal)
        if statement.admission.runs_another:
            portal = replace(portal, bound_to=self._target(statement))
        return portal, _assign(self._portals, key, portal)

    def close_portal(self, key: bytes) -> Undo:
        return _assign(self._portals, key, None)

    def follow(self, portal: Portal) -> Prepared | None:
        """Does to the names what a statement that succeeded did. Returns what a PREPARE stored."""
        statement = portal.statement
        kind, target = statement.admission.kind, statement.admission.target
        key = (target or "").encode()
        if kind is Kind.PREPARE:
            self._statements[key] = Prepared(statement.stored())
            return self._statements[key]
        if kind is Kind.DECLARE:
            self.latest_portal += 1
            self._portals[key] = Portal(statement.stored(), key, portal.search_path, self.latest_portal, is_cursor=True)
        elif key and kind in (Kind.DEALLOCATE, Kind.CLOSE):
            (self._statements if kind is Kind.DEALLOCATE else self._portals).pop(key, None)
        else:
            if kind in (Kind.DEALLOCATE, Kind.DISCARD_ALL):
                _keep(self._statements, lambda name, _: not name)
            if kind in (Kind.CLOSE, Kind.DISCARD_ALL):
                _keep(self._portals, lambda _, other: other is portal)
        return None

    def forget_unnamed(self) -> None:
        """A Query takes the place of both. A Parse that fails early leaves the server with older ones."""
        self._statements.pop(b"", None)
        self._portals.pop(b"", None)

    def forget_unnamed_portal(self) -> None:
        self._portals.pop(b"", None)

    def go_back(self, serial: int) -> None:
        """A rollback drops the portals made since, and a function may then open a cursor of the same name."""
        _keep(self._portals, lambda _, portal: portal.serial <= serial)

    def note_failed_commit(self) -> None:
        """Postgres stores held cursors one by one as it commits, and one that is stored outlives a failure."""
        new = (portal for portal in self._portals.values() if portal.serial > self._latest_committed)
        self._strays += [portal.statement.stamp.encode(portal.name or b"") for portal in new if _is_holdable(portal)]

    def take_strays(self) -> list[bytes]:
        """The cursors that the server may hold though they are forgotten here."""
        strays, self._strays = self._strays, []
        return strays

    def end_transaction(self, *, committed: bool) -> None:
        if committed:
            self._latest_committed = self.latest_portal
        if self._portals:
            last = self._latest_committed
            _keep(self._portals, lambda _, p: p.serial <= last and _is_holdable(p))


def _is_holdable(portal: Portal) -> bool:
    return portal.is_cursor and "hold" in portal.statement.admission.options


def _check_room(namespace: dict[bytes, Prepared] | dict[bytes, Portal], coming: Statement) -> None:
    if len(namespace) >= MAX_NAMES:
        message = f"a connection may hold {MAX_NAMES} prepared statements and as many portals"
        raise Refusal("limit.names", message, "Close some.", OVER_LIMIT)
    if coming.weight > _SMALL and sum(e.statement.weight for key, e in namespace.items() if key) > MAX_NAMED_BYTES:
        message = f"a connection may hold {MAX_NAMED_BYTES} bytes of prepared statements, or of portals"
        raise Refusal("limit.names", message, "Close some.", OVER_LIMIT)


def _assign(namespace: dict[bytes, Entry], key: bytes, entry: Entry | None) -> Undo:
    previous = namespace.pop(key, None)
    if entry:
        namespace[key] = entry
    return partial(namespace.__setitem__, key, previous) if previous else partial(namespace.pop, key, None)


def _keep(namespace: dict[bytes, Entry], wanted: Callable[[bytes, Entry], bool]) -> None:
    for key in [key for key, entry in namespace.items() if not wanted(key, entry)]:
        del namespace[key]
