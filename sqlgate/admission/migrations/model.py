"""What gate 1 can tell of one statement of a migration. The session adds the live sizes and the catalog's diff."""

from typing import Final, Literal, NamedTuple

from sqlgate.sql.rewrite import Rewrite

ACCESS_EXCLUSIVE, SHARE_ROW_EXCLUSIVE, SHARE = "ACCESS EXCLUSIVE", "SHARE ROW EXCLUSIVE", "SHARE"
LOCK_MODES: Final = (SHARE, SHARE_ROW_EXCLUSIVE, ACCESS_EXCLUSIVE)
"""Those that stop the application, weakest first."""
Made = set[int | str | tuple[int, str]]
"""What a transaction has created: OIDs, the names of other objects, and parts of tables as the catalog names them."""


class Concern(NamedTuple):
    """A reason for which the statement may need a person. A statement with none is additive."""

    kind: Literal["destructive", "blocking", "code"]
    words: str
    """Completes "it would ..."."""
    subject: int | str = 0
    """An OID, or a name as in the catalog's diff. What the transaction has itself made gives no concern."""
    part: str = ""
    """The same for one of the subject's columns, defaults or constraints."""
    may_run: bool = False
    """It may run before a person is asked, which shows them all that it reaches. It cannot commit."""
    unless: str = ""
    """A SQL condition under which it is harmless."""
    spares_new_table: bool = False
    """It is harmless on a table that this connection has lately made."""
    backfill: tuple[int, ...] | None = None
    """Set if it goes by the planner's estimate of the rows written: the tables that those come from."""
    advice: str = ""
    bounds: tuple[tuple[str, int], ...] = ()
    """Of a backfill: each operation that its text does not bound, with a table whose every row it may take."""


class Migration(NamedTuple):
    concerns: tuple[Concern, ...] = ()
    locks: tuple[tuple[int, str], ...] = ()
    """The tables on which it takes a lock that stops others, each with the mode."""
    may_block: bool = False
    """It may take such a lock, on these or on others."""
    only: frozenset[int] = frozenset()
    """The tables that it names with ONLY, and so locks without their children."""
    changes_schema: bool = False
    """In schemas that `migrations` covers, so gate 2 judges it by its kind."""
    runs_code: bool = False
    installs: bool = False
    """It creates, updates or drops an extension."""
    renames: bool = False
    tag: str = ""
    """Its command tag, if the text alone tells it."""
    outside_transaction: Rewrite | None = None
    """Makes the text for the server, if Postgres will not run it in a transaction."""


class NoOp(NamedTuple):
    """How Postgres answers a statement that has nothing to do."""

    tag: str
    sqlstate: str
    notice: str
