"""The agent's prepared statements and portals. SQL and the protocol share both namespaces.

If the server held one statement under a name and the gate another, the first would run under the second's
verdict. So names are kept as the server keeps them, and forgotten whenever there is doubt.
"""

from collections.abc import Callable
from functools import partial
from typing import Final

from msgspec.structs import replace

from sqlgate.admission.effects import planned_only
from sqlgate.admission.judge import reserved_name
from sqlgate.admission.privacy.guard import unsafe
from sqlgate.admission.verdict import RESERVED_PREFIX, Effects
from sqlgate.errors import Refusal
from sqlgate.proxy.context import Context
from sqlgate.proxy.statement import Statement
from sqlgate.sql.facts import Kind

MAX_NAMES: Final = 10_000
MAX_NAMED_BYTES: Final = 64 << 20
_SMALL: Final = 4096  # the count bounds these, so adding one needs no sum
_SIGNIFICANT_BYTES: Final = 63
_RESERVED: Final = RESERVED_PREFIX.encode()

Namespace = dict[bytes, Statement]


class Names:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.statements: Namespace = {}
        self.portals: Namespace = {}

    def key(self, name: bytes) -> bytes:
        """For a name in a protocol message."""
        if name.startswith(_RESERVED):
            raise reserved_name(name.decode(errors="replace"))
        if not (name.isascii() or self._context.has_plain_names):
            raise Refusal("name", "a statement's or portal's name must be ASCII in this encoding", sqlstate="0A000")
        return name[:_SIGNIFICANT_BYTES]

    def check_sql_name(self, name: str) -> None:
        """Another server encoding would cut a long name at another place than the gate's parser does."""
        if len(name.encode()) > _SIGNIFICANT_BYTES - 4 and not (name.isascii() or self._context.has_plain_names):
            raise Refusal("name", "a name this long must be ASCII in this encoding", sqlstate="0A000")

    def statement(self, key: bytes) -> Statement:
        if found := self.statements.get(key):
            return found
        name = f'prepared statement "{key.decode(errors="replace")}"' if key else "unnamed prepared statement"
        raise Refusal("name.unknown", f"{name} does not exist", sqlstate="26000")

    def portal(self, key: bytes) -> Statement:
        """One that the agent did not open is a cursor that a function returned, or does not exist."""
        if key not in self.portals:
            if not key:  # executing what a failed Query left there can crash the server
                raise Refusal("name.unknown", 'portal "" does not exist', sqlstate="34000")
            check_room(self.portals, None)
            judge = self._context.judge
            self.portals[key] = Statement(b"", judge.unknown_cursor(), judge)
        return self.portals[key]

    async def rejudge(self, statement: Statement, search_path: str) -> None:
        """For one that the server already holds, and so cannot be rewritten."""
        judge = self._context.judge_for(search_path)
        if statement.judge is judge:
            return
        if not statement.sql and statement.admission.kind is Kind.QUERY:
            statement.admission, statement.judge = judge.unknown_cursor(), judge
            return
        current = await self._context.judged(statement.sql, search_path)
        if refusal := current.admission.refusal:
            raise refusal
        if current.sent() != statement.sent() and not current.admission.effects.reads_catalog:
            message = "the policy or the schema has changed since this statement was prepared"
            raise Refusal("stale", message, "Prepare or open it again.", "0A000")
        statement.admission = (statement.stored and current.admission.stored) or current.admission
        statement.judge = current.judge

    async def resolve(self, statement: Statement) -> tuple[Effects, Statement]:
        """EXECUTE and FETCH run what they name, judged under today's policy."""
        admission = statement.admission
        effects = admission.effects
        if not statement.has_run:  # the server looks the name up when the portal first runs
            statement.runs = None
        if admission.executes is not None:
            target = statement.runs = statement.runs or self.statement(admission.executes.encode())
            await self.rejudge(target, self._context.judge.search_path)
            if target.admission.bound_settings or not _is_query(target, Kind.QUERY):
                raise Refusal("statement", "EXECUTE can run only a prepared query", "Send the statement itself.")
            effects = effects.running(target.admission.effects)
            if effects.fenced and admission.explains:
                raise unsafe("EXPLAIN EXECUTE on a filtered table", "Use EXPLAIN on the query itself.")
            return planned_only(effects) if admission.only_plans else effects, statement
        if admission.kind is Kind.FETCH:
            cursor = statement.runs = statement.runs or self.portal((admission.target or "").encode())
            await self.rejudge(cursor, cursor.judge.search_path)
            if not _is_query(cursor, Kind.DECLARE):
                raise Refusal("statement", "FETCH and MOVE can name only a query's portal", "Use Execute.")
            return cursor.admission.effects, cursor
        return effects, statement

    def note(self, statement: Statement) -> None:
        """What a statement that succeeded did to the session's names."""
        kind = statement.admission.kind
        key = None if statement.admission.target is None else statement.admission.target.encode()
        if key and self.portals.get(key) is statement and kind is Kind.DECLARE:
            return  # an Execute fetched from the cursor, whose totals must stand
        if key and kind in (Kind.PREPARE, Kind.DECLARE):
            stored = replace(statement, rows=0, size=0, offset=0, stored=kind is Kind.PREPARE)
            stored.admission = statement.admission.stored or statement.admission
            (self.statements if kind is Kind.PREPARE else self.portals)[key] = stored
        elif key and kind in (Kind.DEALLOCATE, Kind.CLOSE):
            (self.statements if kind is Kind.DEALLOCATE else self.portals).pop(key, None)
        else:
            if kind in (Kind.DEALLOCATE, Kind.DISCARD_ALL):
                self.statements = {name: kept for name, kept in self.statements.items() if not name}
            if kind in (Kind.CLOSE, Kind.DISCARD_ALL):
                self.portals = {name: kept for name, kept in self.portals.items() if kept is statement}

    def forget_unnamed(self) -> None:
        """A Query takes the place of both. A Parse that fails early leaves the server with older ones."""
        self.statements.pop(b"", None)
        self.portals.pop(b"", None)

    def forget_portal(self) -> None:
        self.portals.pop(b"", None)

    def go_back(self, earlier: Namespace) -> None:
        """A rollback drops the portals made since, and a function may then open a cursor of the same name."""
        self.portals = {key: portal for key, portal in self.portals.items() if earlier.get(key) is portal}

    def end_transaction(self) -> None:
        if self.portals:
            self.portals = {key: p for key, p in self.portals.items() if "hold" in p.admission.options}


def check_room(namespace: Namespace, coming: Statement | None) -> None:
    if len(namespace) >= MAX_NAMES:
        message = f"a connection may hold {MAX_NAMES} prepared statements and as many portals"
        raise Refusal("limit.names", message, "Close some.", "54000")
    if coming and coming.weight > _SMALL:
        held = sum(statement.weight for key, statement in namespace.items() if key)
        if held > MAX_NAMED_BYTES:
            message = f"a connection may hold {MAX_NAMED_BYTES} bytes of prepared statements, or of portals"
            raise Refusal("limit.names", message, "Close some.", "54000")


def assign(namespace: Namespace, key: bytes, statement: Statement | None) -> Callable[[], object]:
    """Sets or removes a name, and returns what undoes that."""
    previous = namespace.pop(key, None)
    if statement:
        namespace[key] = statement
    return partial(namespace.__setitem__, key, previous) if previous else partial(namespace.pop, key, None)


def _is_query(statement: Statement, stored_by: Kind) -> bool:
    return statement.admission.kind in (Kind.QUERY, stored_by) and statement.admission.executes is None
