"""What one session writes to the ledger, and the errors that point at it."""

import time
from typing import Any

from sqlgate.errors import Refusal
from sqlgate.integrity.delta import Delta
from sqlgate.integrity.verdicts import HELD
from sqlgate.ledger import records
from sqlgate.ledger.records import Details, Outcome
from sqlgate.policy.scope import Principal
from sqlgate.proxy.gate import Gate
from sqlgate.proxy.statement import Execution
from sqlgate.wire import messages

_COPY_PIECE = 1 << 20
_REFUSED = ("42501", "54000")


class Journal:
    def __init__(self, gate: Gate, principal: Principal, connection: str) -> None:
        self._gate, self._ledger = gate, gate.ledger
        self.principal, self.agent, self.connection = principal, principal.agent, connection
        self.notes: dict[str, str] = {}
        """What the agent says that it is doing. Recorded, and never trusted."""
        self.codec = "utf-8"
        self.latest = 0
        self._copied = bytearray()

    def event(self, event: str, content: Any = None, **facts: Any) -> None:
        record = records.Event(event=event, agent=self.agent, connection=self.connection, facts=facts)
        self._ledger.append(record, Details(content=content) if content else None)

    def started(self, execution: Execution) -> None:
        """For a statement whose rows must go out, or whose input must be kept, before it ends."""
        if not execution.record:
            self._statement(execution, None)

    def finished(self, execution: Execution, refused_as: Outcome = "rolled_back") -> None:
        if execution.finished:
            return
        execution.finished = True
        refusal = execution.refusal
        if refusal and refusal.sqlstate == HELD:
            refused_as = "held"
        if execution.effects.tables:
            self._gate.conduct(self.agent).rows += execution.rows
        if execution.found and any(name.startswith("injection") for name in execution.found):
            self._gate.anomaly(self.agent, "it has read text that looks like an injected instruction")
        outcome: Any = (
            refused_as
            if refusal
            else "failed"
            if execution.sqlstate
            else "pending"
            if execution.pending
            else "read"
        )
        if not execution.record:
            self._statement(execution, outcome)
            return
        self._keep_copied(execution)
        result = records.Result(statement=execution.record, outcome=outcome, rows=execution.rows)
        self._append_ending(result, execution, None)

    def _statement(self, execution: Execution, outcome: Any) -> None:
        statement = execution.statement
        record = records.Statement(
            agent=self.agent,
            connection=self.connection,
            policy=self._gate.policy.digest,
            sql=statement.admission.normalized,
            rule="allowed",
            tables=execution.effects.tables,
            admitted=int(statement.admitted * 1e6),
            transaction=execution.transaction,
            outcome=outcome,
            rows=execution.rows,
        )
        details = Details(statement.sql.decode("utf-8", "backslashreplace"), statement.bound, statement.types)
        if statement.runs:
            details.content = self.notes | {"runs": statement.runs.sql.decode("utf-8", "backslashreplace")}
        elif self.notes:
            details.content = self.notes
        if execution.risk.score:
            record.risk = execution.risk.factors
        if shadow := self._gate.shadow:
            rule = shadow.on_statement(
                self.agent, statement.judge, statement.sql, execution.rows, execution.size
            )
            if rule and rule != (execution.refusal.rule if execution.refusal else "allowed"):
                record.shadow = rule
        execution.record = self._append_ending(record, execution, details)

    def _append_ending(
        self, record: records.Statement | records.Result, execution: Execution, details: Details | None
    ) -> int:
        record.size = execution.size
        if execution.found:
            record.found = dict(execution.found)
        record.tag = execution.tag.decode()
        record.sqlstate = execution.sqlstate
        record.micros = int((time.monotonic() - execution.started) * 1e6)
        if refusal := execution.refusal:
            record.rule, record.sqlstate = refusal.rule, refusal.sqlstate
            # These quote the agent's own text, values included, and the chain holds no values.
            record.reason = "" if refusal.rule == "syntax" else refusal.message[:1000]
        self.latest = self._ledger.append(record, details)
        return self.latest

    def copied(self, execution: Execution, data: bytes) -> None:
        self.started(execution)
        self._copied += data
        if len(self._copied) >= _COPY_PIECE:
            self._keep_copied(execution)

    def _keep_copied(self, execution: Execution) -> None:
        if self._copied:
            self._ledger.append(
                records.CopyData(statement=execution.record), Details(data=bytes(self._copied))
            )
            self._copied.clear()

    def verdict(self, verdict: records.Verdict, delta: Delta) -> None:
        # Judging it again takes the partitions and parents of each table, and what was asked for.
        content = {
            "rows": list(delta.rows.items()),
            "asked": sorted(delta.asked),
            "lower_bound": delta.is_lower_bound,
        }
        self.latest = self._ledger.append(verdict, Details(content=content))

    def ended(
        self, transaction: int, outcome: Outcome, after: int = 0, refusal: Refusal | None = None
    ) -> None:
        end = records.End(connection=self.connection, transaction=transaction, outcome=outcome, after=after)
        if refusal:
            end.rule, end.reason = refusal.rule, refusal.message
        self._ledger.append(end)

    def error(self, refusal: Refusal, record: int, position: int | None = None) -> bytes:
        if refusal.sqlstate in _REFUSED and refusal.rule != "rate":
            self._gate.refused(self.agent)
        return messages.error(
            refusal.sqlstate,
            refusal.message,
            detail=f"sqlgate rule {refusal.rule}; ledger record {self._ledger.chain}:{record}.",
            hint=refusal.hint,
            position=position,
            codec=self.codec,
        )
