"""One run of a statement, from its permit to its line in the ledger."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Literal

from msgspec import Struct

from sqlgate.admission.permit import Statement
from sqlgate.admission.risk import NO_RISK, Risk
from sqlgate.admission.verdict import Effects
from sqlgate.errors import Refusal
from sqlgate.integrity.delta import at_least
from sqlgate.replay.other_policy import Run
from sqlgate.session.portal import Portal, Prepared


class Execution(Struct, eq=False, gc=False):
    statement: Statement
    effects: Effects
    result: Portal
    """Whose totals its rows add to: for a FETCH, the cursor's."""
    started: float
    risk: Risk = NO_RISK
    named: Statement | None = None
    unnamed: Prepared | None = None
    """The unnamed prepared statement at the time."""
    transaction: int = 0
    outcome: Literal["read", "pending", "committed"] = "read"
    """If it succeeds. With `pending`, it will be its transaction's."""
    is_measured: bool = False
    """Its replies are buffered until gate 2 has judged it."""
    ran: bool = True
    """False if it ended at Parse or Bind."""
    timed_out: bool = False
    quiet: bytes = b""
    """The SQLSTATE of a warning that only the gate's own BEGIN would have caused."""
    answer: bytes = b""
    """The tag for the agent, if the server is sent a stand-in."""
    rows: int = 0
    size: int = 0
    reports: tuple[int, int] | None = None
    """The rows and bytes that its notices and its error counted as."""
    tag: bytes = b""
    claim: bytes = b""
    """The tag as gate 2 takes it. A write that a row limit has suspended gets none from the server."""
    sqlstate: str = ""
    refusal: Refusal | None = None
    found: Counter[str] | None = None
    """What scanning redacted or noticed in its result."""
    is_redacted: bool = False
    record: int = 0
    is_finished: bool = False

    @classmethod
    def never_ran(cls, statement: Statement, now: float, transaction: int) -> "Execution":
        return cls(statement, statement.admission.effects, Portal(statement), now, transaction=transaction, ran=False)

    def as_run(self, now: float) -> Run:
        result, refusal = self.result, self.refusal
        before = result.rows - self.rows, result.size - self.size
        rule, facts = (refusal.rule, refusal.facts) if refusal else ("allowed", None)
        amounts = self.rows, self.size, *before, self.reports, result.granted_rows
        return Run(self.started, now, self.risk.factors, *amounts, rule, facts, self.ran)

    def enrol(self, transaction: int, *, is_pending: bool = False, is_measured: bool = False) -> None:
        self.transaction, self.is_measured = transaction, is_measured
        self.outcome = "pending" if is_pending else "read"

    def commit_by_itself(self) -> None:
        self.outcome = "committed"

    def answer_as(self, tag: bytes) -> None:
        self.answer = tag

    def count_rows(self, rows: int, size: int) -> None:
        self.rows += rows
        self.size += size
        self.result.count_rows(rows, size)

    def count_report(self, rows: int, size: int) -> None:
        earlier = self.reports or (0, 0)
        self.reports = earlier[0] + rows, earlier[1] + size
        self.result.count_notice(size)

    def note_findings(self, found: Mapping[str, int] | Iterable[str]) -> None:
        self.found = self.found or Counter()
        self.found.update(found)

    def note_redaction(self) -> None:
        self.is_redacted = True

    def silence(self, sqlstate: bytes) -> None:
        self.quiet = sqlstate

    def time_out(self) -> None:
        self.timed_out = True

    def complete(self, tag: bytes) -> None:
        self.tag = self.claim = tag

    def suspend(self) -> None:
        self.claim = at_least(self.effects, self.rows)

    def fail(self, sqlstate: str) -> None:
        self.sqlstate = sqlstate

    def refuse(self, refusal: Refusal) -> None:
        self.refusal = refusal

    def recorded(self, seq: int, is_finished: bool) -> None:
        self.record, self.is_finished = self.record or seq, is_finished
