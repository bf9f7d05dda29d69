"""An agent's statement on its way through the session, and the replies that are owed for it."""

from collections import Counter
from collections.abc import Callable
from typing import Final

from msgspec import Struct

from sqlgate.admission.judge import Judge
from sqlgate.admission.risk import NO_RISK, Risk
from sqlgate.admission.verdict import Admission, Effects
from sqlgate.errors import Refusal
from sqlgate.integrity.snapshot import Row


class Statement(Struct, eq=False, gc=False):
    """Judged text: a Query's, a prepared statement, or (with `bound`) a portal."""

    sql: bytes  # UTF-8
    admission: Admission
    judge: Judge
    types: bytes = b""
    """Of its parameters: as Parse declared them or, once it has been described, as the server took them."""
    bound: bytes = b""
    offset: int = 0
    """Characters before it in the agent's text, for error positions."""
    rows: int = 0
    size: int = 0
    """What its result has come to, over all of its fetches."""
    admitted: float = 0.0
    """Seconds that its verdict took. A prepared statement's go to its first portal."""
    risk: Risk = NO_RISK
    """At its latest attempt to run."""
    granted_rows: int = 0
    """What a token has raised its row threshold to."""
    runs: "Statement | None" = None
    """What an EXECUTE or a FETCH turned out to name."""
    has_run: bool = False
    stored: bool = False
    """It stands for what a PREPARE stored, not for the PREPARE itself."""

    @property
    def weight(self) -> int:
        """The bytes of the agent's that it keeps in memory."""
        return len(self.sql) + len(self.types) + len(self.bound)

    def whole_text(self) -> bytes:
        return b"%b; %b" % (self.runs.sql, self.sql) if self.runs else self.sql

    def sent(self) -> bytes:
        rewrite = self.admission.rewrite
        return rewrite.apply(self.sql) if rewrite else self.sql


# The kinds of message that end the reply to a request.
PARSED: Final = b"1"
BOUND: Final = b"2"
CLOSED: Final = b"3"
DESCRIBED: Final = b"Tn"
EXECUTED: Final = b"CIs"
QUERIED: Final = b"Z"
SYNCED: Final = b"ZZ"


class Expected(Struct, eq=False, gc=False):
    """The reply to one request. The agent sees it if the request was its own, and errors in any case."""

    ends: bytes
    forward: bool = False
    statement: Statement | None = None
    undo: Callable[[], object] | None = None
    """Takes back the session's bookkeeping if the server fails or skips the request."""
    collected: list[Row] | None = None
    execution: "Execution | None" = None
    repeats: bool = False
    """Its execution differs from the one before only in its values."""
    hides_rows: bool = False
    undo_once_parsed: Callable[[], object] | None = None
    """For a request that begins with a Parse: what `undo` becomes at ParseComplete."""


class Execution(Struct, eq=False, gc=False):
    """One run of a statement: one line of the ledger."""

    statement: Statement
    effects: Effects
    result: Statement
    """Whose totals its rows add to: for a FETCH, the cursor's."""
    started: float
    risk: Risk = NO_RISK
    unnamed: Statement | None = None
    """The unnamed prepared statement at the time."""
    transaction: int = 0
    pending: bool = False
    """Its outcome will be its transaction's."""
    held: bool = False
    running_since: float = 0.0
    """When it was first seen at the head of the queue."""
    timed_out: bool = False
    ran: bool = True
    """False if it ended at Parse or Bind."""
    rows: int = 0
    size: int = 0
    tag: bytes = b""
    sqlstate: str = ""
    refusal: Refusal | None = None
    found: Counter[str] | None = None
    """What scanning redacted or noticed in its result."""
    record: int = 0
    finished: bool = False
    quiet: bytes = b""
    """The SQLSTATE of a warning that only the gate's own BEGIN would have caused."""
