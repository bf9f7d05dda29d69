"""What the ledger says. Records hold no values from statements: those go in `Details`."""

from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import Annotated, Any, Final, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

MAX_REPEATS: Final = 10_000
BY_DIFFERENCE: Final = 2
"""The version of an event that holds a catalog packed or by difference. All other records are of version 1."""
VERSIONS: Final = (1, BY_DIFFERENCE)
Outcome = Literal["read", "committed", "rolled_back", "denied", "held", "failed", "unknown"]


class Record(Struct, tag_field="kind", kw_only=True, omit_defaults=True, gc=False):
    """The writer fills these in."""

    v: int = 0
    seq: int = 0
    prev: str = ""
    at: int = 0  # microseconds since the epoch
    details: str = ""  # the salted digest of this record's entry in the side file


class Statement(Record, tag="statement"):
    """One statement and gate 1's verdict on it.

    Without an outcome it was still running when recorded, and a `Result` follows.
    With `pending`, its final outcome is that of the first `End` of its transaction to cover it.
    """

    agent: str
    connection: str
    policy: str
    sql: str  # constants and comments removed
    rule: str
    tables: tuple[str, ...] = ()
    columns_read: dict[str, tuple[str, ...]] | None = None  # by table
    columns_written: dict[str, tuple[str, ...]] | None = None
    admitted: int = 0  # microseconds that gate 1 took
    risk: dict[str, float] | None = None  # the factors, which add up to the score
    shadow: str = ""  # the shadow policy's rule, where it differs
    transaction: int = 0  # counted per connection; 0 outside a transaction block
    outcome: Outcome | Literal["pending"] | None = None
    reason: str = ""
    sqlstate: str = ""
    rows: int = 0  # sent to the agent
    size: int = 0  # bytes sent to the agent
    tag: str = ""
    micros: int = 0
    found: dict[str, int] | None = None  # what scanning redacted or noticed, and how often
    reports: tuple[int, int] | None = None  # the rows and bytes that its notices and its error counted as
    facts: dict[str, Any] | None = None  # of a refusal
    repeats: Annotated[int, Meta(ge=0, le=MAX_REPEATS)] = 0  # further runs, alike but for their values
    claims: dict[str, str] | None = None  # those of the credential's that say whose it is


class Result(Record, tag="result"):
    """How a statement ended that had to be recorded while it ran. A rule replaces the statement's."""

    statement: int
    outcome: Outcome | Literal["pending"]
    rule: str = ""
    shadow: str = ""
    reason: str = ""
    sqlstate: str = ""
    rows: int = 0
    size: int = 0
    tag: str = ""
    micros: int = 0
    found: dict[str, int] | None = None  # what scanning redacted or noticed, and how often
    reports: tuple[int, int] | None = None  # the rows and bytes that its notices and its error counted as
    facts: dict[str, Any] | None = None  # of a refusal


class CopyData(Record, tag="copy"):
    """One piece of the input of a COPY FROM. The bytes are in the details."""

    statement: int


class Kept(Struct, omit_defaults=True, gc=False):
    """Where a transaction's changed rows are, in its chain's row files."""

    digest: str
    file: int
    offset: int
    size: int
    expires: int  # microseconds since the epoch
    complete: bool
    gaps: dict[str, str] | None = None  # by table, why rows may be missing

    def has_expired(self, now: float) -> bool:
        return self.expires <= now * 1e6


class Verdict(Record, tag="verdict"):
    """Gate 2's judgement of a transaction so far. One that allows is on disk before the COMMIT."""

    agent: str
    connection: str
    transaction: int
    policy: str
    allowed: bool
    rule: str
    delta: dict[str, dict[str, int]]  # table -> operation -> rows
    pre: str
    post: str
    schema: str  # the digests afterwards
    permissions: str
    reason: str = ""
    changes: tuple[str, ...] = ()  # to the schema
    facts: dict[str, Any] | None = None  # of a refusal
    grant: str = ""  # the approval or token that was spent
    shadow: str = ""
    xid: int = 0
    server_started: str = ""  # a crashed server may reuse transaction ids
    measured_at: float = 0.0  # by the server's clock; a standby that replayed a later commit has seen the id
    kept: Kept | None = None


class End(Record, tag="end"):
    """The fate of a transaction's pending statements; with `after`, only of those past that record.

    A rule and a reason, where given, replace theirs.
    """

    connection: str
    transaction: int
    outcome: Outcome
    after: int = 0
    rule: str = ""
    reason: str = ""
    recovered: bool = False  # settled at a later start


class Event(Record, tag="event"):
    """Anything else: `start`, `stop`, `login`, `login_failed`, `logout`, `policy`, `schema`, `operator`."""

    event: str
    agent: str = ""
    connection: str = ""
    facts: dict[str, Any] | None = None
    kept: Kept | None = None  # of an operator's own transaction


class Details(Struct, omit_defaults=True, gc=False):
    """The exact content behind a record, kept in the side file."""

    sql: str = ""
    bound: bytes = b""  # a Bind message after its two names: see `wire.messages.parameters`
    types: bytes = b""  # a Parse message after its text: a 16-bit count, then 32-bit type OIDs
    data: bytes = b""
    content: Any = None
    repeats: Sequence[bytes] = ()  # the `bound` of each further run


class Durable(Struct, frozen=True, gc=False):
    """Proof that a chain is signed and on disk up to a record, with its rows. Only the ledger's writer makes one."""

    seq: int


def each_run(statement: Statement, details: Details | None) -> Iterator[tuple[int, Details | None]]:
    """The runs that a record stands for, numbered from 0, each with its own details."""
    if details is None or not details.repeats:
        return enumerate(repeat(details, statement.repeats + 1))
    return enumerate(replace(details, bound=bound, repeats=()) for bound in (details.bound, *details.repeats))
