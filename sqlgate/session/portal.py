"""The gate's copies of what the server holds for the agent: prepared statements and portals."""

from msgspec import Struct
from msgspec.structs import replace

from sqlgate.admission.narrowing import takes_away
from sqlgate.admission.permit import Statement
from sqlgate.admission.verdict import Effects
from sqlgate.session.exceptions import BrokenInvariant
from sqlgate.wire import messages


class Prepared(Struct, eq=False, gc=False):
    statement: Statement
    added: Effects | None = None
    """Of an EXECUTE or a FETCH: the effects of what it named at Parse, if some of those columns are the gate's."""
    parameter_types: bytes = b""
    """As the server took them. They hold for as long as the statement does."""
    columns: bytes = b""
    """The RowDescription of its result, which also holds."""
    was_bound: bool = False

    def bind(self, bound: bytes) -> Statement:
        """The time that the verdict took goes to the first portal."""
        own = self.statement
        admitted, self.was_bound = 0.0 if self.was_bound else own.admitted, True
        return Statement(
            own.sql,
            own.admission,
            own.stamp,
            admitted,
            own.types,
            bound,
            own.described_types,
            own.is_stored,
            0,
            own.earlier_settings,
        )

    def note_parameter_types(self, types: bytes, *, agent_knows: bool) -> None:
        self.parameter_types = types
        if agent_knows:
            self.statement = replace(self.statement, described_types=types)

    def note_columns(self, row_description: bytes) -> None:
        self.columns = self.columns or row_description

    def has_columns_of(self, other: "Prepared") -> bool:
        return messages.column_types(self.columns) == messages.column_types(other.columns)

    def renew(self, statement: Statement) -> None:
        """Takes a current verdict on the very text that the server holds."""
        if statement.sent() != self.statement.sent():
            raise BrokenInvariant("a prepared statement was given the verdict on other text")
        self.statement = statement


class Portal(Struct, eq=False, gc=False):
    """A bound statement or a cursor, and what its result has come to over all of its fetches."""

    statement: Statement
    name: bytes | None = None
    """None for the portal of a simple Query."""
    search_path: str = ""
    """The one under which its names were pinned."""
    serial: int = 0
    """Its place among the session's portals, which tells whether a rollback drops it."""
    is_cursor: bool = False
    """A DECLARE opened it."""
    has_run: bool = False
    named: "Portal | None" = None
    """What its EXECUTE or FETCH named, which the server looks up when the portal first runs."""
    rows: int = 0
    size: int = 0
    notices: int = 0
    granted_rows: int = 0
    """What a token has raised its row threshold to."""
    bound_to: "Prepared | Portal | None" = None
    """What its EXECUTE or FETCH named at Bind, from which the server took its columns."""
    was_fetched: bool = False
    """By FETCH or by MOVE, which returns no rows."""
    is_undone: bool = False
    """It has lost rows to a refusal, or was rolled back before gate 2 had passed it."""
    was_permitted: bool = False
    opened_as: Statement | None = None
    """Its first statement, once that has been judged again."""

    @property
    def added(self) -> Effects | None:
        """The effects of what gives it its columns, if some of those are the gate's."""
        source = self.bound_to if self.bound_to and not self.statement.admission.explains else self
        return source.statement.admission.effects.if_adding_columns

    def permit(self) -> None:
        self.was_permitted = True

    def note_fetch(self) -> None:
        self.was_fetched = True

    def undo(self) -> None:
        self.is_undone = True

    def start(self, named: "Portal | None") -> None:
        self.has_run, self.named = True, named

    def reset(self) -> None:
        self.has_run, self.named = False, None

    def count_notice(self, size: int) -> None:
        self.notices += 1
        self.size += size

    def count_rows(self, rows: int, size: int) -> None:
        self.rows += rows
        self.size += size

    def grant(self, rows: int) -> None:
        self.granted_rows = rows

    def can_take(self, statement: Statement) -> bool:
        """Whether a current verdict holds for the text that the server has, which cannot be changed now."""
        old = self.statement
        if statement.sent() == old.sent():
            return True
        # A query on the catalogs alone lists the hidden tables. One that is newer than its snapshot is not in it.
        only_catalogs = statement.admission.effects.reads_catalog and not (
            old.admission.effects.tables or statement.admission.effects.tables
        )
        return only_catalogs and not takes_away(old.stamp.judge.agent, statement.stamp.judge.agent)

    def renew(self, statement: Statement) -> None:
        if not self.can_take(statement):
            raise BrokenInvariant("a portal was given the verdict on other text")
        self.opened_as, self.statement = self.opened_as or self.statement, statement
