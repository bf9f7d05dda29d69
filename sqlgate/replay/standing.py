"""Where a statement, and a transaction under way, stand under the other policy."""

from msgspec import Struct, structs

from sqlgate.admission.risk import Risk
from sqlgate.admission.verdict import Admission
from sqlgate.ledger.rows import exact_text, final_rule, statement_id, timestamp
from sqlgate.replay.causes import Ruling
from sqlgate.replay.recorded_context import RecordedContext
from sqlgate.replay.stream import StatementEntry, VerdictEntry
from sqlgate.sql.facts import Kind


class Rejudged(Struct):
    id: str
    time: str
    agent: str
    connection: str
    transaction: int
    sql: str
    outcome: str
    rule: str
    would: str
    would_rule: str
    reason: str = ""

    @classmethod
    def of(cls, entry: StatementEntry) -> "Rejudged":
        """Ending as it did."""
        record, outcome = entry.record, entry.fate.outcome
        name, sql = statement_id(entry.chain, record.seq, entry.run), exact_text(record, entry.details)
        rule, time = final_rule(record, entry.fate)[0], timestamp(record.at)
        return cls(name, time, record.agent, record.connection, record.transaction, sql, outcome, rule, outcome, rule)

    @property
    def differs(self) -> bool:
        return self.would != self.outcome

    def under(self, ruling: Ruling | None) -> "Rejudged":
        if ruling is None:
            return self
        return structs.replace(self, would=ruling.outcome, would_rule=ruling.rule, reason=ruling.reason)


class Transaction(Struct):
    number: int
    by_agent: bool = False
    asked_to_commit: bool = False
    savepoints: dict[str | None, tuple[int, Risk | None]] = {}
    risk: Risk | None = None
    """That of its riskiest write."""
    broken_at: int = 0
    """The first statement that ran then and would be refused now."""
    broken: Ruling | None = None
    doubt: Ruling | None = None
    """Why the record cannot tell how it would end."""
    refused: tuple[VerdictEntry, RecordedContext | None] | None = None
    """A refusal waits for its End, which shows whether it came at the commit."""
    ruling: Ruling | None = None
    waiting: int = 0

    def wrote(self, risk: Risk) -> None:
        if self.risk is None or risk.score > self.risk.score:
            self.risk = risk

    def follow(self, admission: Admission, seq: int) -> None:
        if admission.kind is Kind.BEGIN:
            self.by_agent = True
        elif admission.kind is Kind.ROLLBACK_TO:
            saved_at, self.risk = self.savepoints.get(admission.target, (seq, self.risk))
            if saved_at < self.broken_at:
                self.broken, self.broken_at = None, 0
        elif admission.kind is Kind.SAVEPOINT and not self.broken:
            self.savepoints[admission.target] = seq, self.risk
        elif admission.kind is Kind.RELEASE and not self.broken:
            self.savepoints.pop(admission.target, None)
