"""What one session writes to the ledger, and the errors that point at it."""

import time
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

from msgspec import Raw, json

from sqlgate.errors import Refusal
from sqlgate.integrity.delta import Delta
from sqlgate.integrity.verdicts import HELD
from sqlgate.ledger import records
from sqlgate.ledger.records import Details, Outcome
from sqlgate.policy.scope import Principal
from sqlgate.proxy.gate import Gate
from sqlgate.proxy.statement import Execution
from sqlgate.trust.history import AgentHistory
from sqlgate.wire import messages

_COPY_PIECE = 1 << 20
_REFUSED = ("42501", "54000")


@lru_cache(maxsize=1024)
def _details_of(delta: Delta) -> Details:
    """Judging it again takes the partitions and parents of each table, and what was asked for."""
    content = {"rows": list(delta.rows.items()), "asked": sorted(delta.asked), "lower_bound": delta.is_lower_bound}
    return Details(content=Raw(json.encode(content)))


class Journal:
    def __init__(self, gate: Gate, principal: Principal, connection: str) -> None:
        self._gate, self._ledger = gate, gate.ledger
        self.principal, self.agent, self.connection = principal, principal.agent, connection
        self.notes: dict[str, str] = {}
        """What the agent says that it is doing. Recorded, and never trusted."""
        self.codec = "utf-8"
        self.latest = 0
        self.is_closed = False
        self._copied = bytearray()

    @cached_property
    def _conduct(self) -> AgentHistory:
        return self._gate.conduct(self.agent)

    def event(self, event: str, content: Any = None, **facts: Any) -> None:
        record = records.Event(event=event, agent=self.agent, connection=self.connection, facts=facts)
        self._ledger.append(record, Details(content=content) if content else None)

    def started(self, execution: Execution) -> None:
        """For a statement whose rows must go out, or whose input must be kept, before it ends."""
        if not execution.record:
            self._write(execution, None)

    def finished(self, execution: Execution, refused_as: Outcome = "rolled_back") -> None:
        if execution.finished:
            return
        execution.finished = True
        if refusal := execution.refusal:
            self._write(execution, "held" if refusal.sqlstate == HELD else refused_as)
        else:
            self._write(execution, "failed" if execution.sqlstate else "pending" if execution.pending else "read")
        if execution.rows and execution.effects.tables:
            self._conduct.rows += execution.rows

    def finished_alike(self, executions: list[Execution]) -> None:
        """For writes that differ only in their values, and ended together with one tag and no rows."""
        if executions[0].record:  # it was recorded while it ran
            self.finished(executions.pop(0))
        if executions:
            self._write(executions[0], "pending", [each.statement.bound for each in executions[1:]])

    def _write(self, execution: Execution, outcome: Any, repeats: Sequence[bytes] = ()) -> None:
        statement, details = execution.statement, None
        record: records.Statement | records.Result
        if execution.record:
            self._keep_copied(execution)
            record = records.Result(statement=execution.record, outcome=outcome)
        else:
            record = records.Statement(
                agent=self.agent,
                connection=self.connection,
                policy=self._gate.policy.digest,
                sql=statement.admission.normalized,
                rule="allowed",
                tables=execution.effects.tables,
                columns_read=execution.effects.columns_read,
                columns_written=execution.effects.columns_written,
                admitted=int(statement.admitted * 1e6),
                risk=execution.risk.factors or None,
                transaction=execution.transaction,
                outcome=outcome,
            )
            details = Details(statement.sql.decode("utf-8", "backslashreplace"), statement.bound, statement.types)
            if statement.runs or not execution.ran or self.notes:
                details.content = self._annotations(execution)
            if repeats:
                record.repeats, details.repeats = len(repeats), repeats
        record.rows, record.size, record.sqlstate = execution.rows, execution.size, execution.sqlstate
        record.tag, record.micros = execution.tag.decode(), int((time.monotonic() - execution.started) * 1e6)
        if outcome and (shadow := self._gate.shadow):
            rule = shadow.on_statement(self.agent, statement.judge, statement.sql, execution.rows, execution.size)
            if rule and rule != (execution.refusal.rule if execution.refusal else "allowed"):
                record.shadow = rule
        if execution.found:
            record.found = dict(execution.found)
            if any(name.startswith("injection") for name in execution.found):
                self._gate.anomaly(self.agent, "it has read text that looks like an injected instruction")
        if refusal := execution.refusal:
            record.rule, record.sqlstate = refusal.rule, refusal.sqlstate
            # A mistake's message can quote a value, and the chain holds none.
            record.reason = "" if refusal.is_mistake else refusal.message[:1000]
            if details and isinstance(record, records.Statement):
                self._gate.refusals[self.agent].shorten(record, details)
        self.latest = self._ledger.append(record, details)
        execution.record = execution.record or self.latest

    def _annotations(self, execution: Execution) -> dict[str, Any] | None:
        statement = execution.statement
        runs = {"runs": statement.runs.sql.decode("utf-8", "backslashreplace")} if statement.runs else {}
        return self.notes | runs | ({} if execution.ran else {"ran": False}) or None

    def copied(self, execution: Execution, data: bytes) -> None:
        self.started(execution)
        self._copied += data
        if len(self._copied) >= _COPY_PIECE:
            self._keep_copied(execution)

    def _keep_copied(self, execution: Execution) -> None:
        if self._copied:
            self._ledger.append(records.CopyData(statement=execution.record), Details(data=bytes(self._copied)))
            self._copied.clear()
            self._ledger.flush()  # no reply is due that would empty the buffer

    def verdict(self, verdict: records.Verdict, delta: Delta) -> None:
        self.latest = self._ledger.append(verdict, _details_of(delta))

    def ended(self, transaction: int, outcome: Outcome, after: int = 0, refusal: Refusal | None = None) -> None:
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
