"""Gate 1's verdicts on a script, and the limits that would apply, without running any of it."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from sqlgate.admission.authorize import Denial, Exposure, History, authorize, effects_with_named, too_risky
from sqlgate.admission.judge import Judge
from sqlgate.admission.migrations.foresight import Foresight
from sqlgate.admission.migrations.model import Concern
from sqlgate.admission.permissions import ROW_CHANGES, may_write
from sqlgate.admission.permit import Permit, Stamp, Statement, unknown_cursor
from sqlgate.admission.schedule import spelt
from sqlgate.admission.verdict import UNLIMITED, Admission, Effects, Limit
from sqlgate.errors import HELD, Refusal
from sqlgate.policy.model import Thresholds
from sqlgate.replay.accounts import RecordedAccounts, no_spending
from sqlgate.replay.other_policy import RecordedHistory
from sqlgate.setup.migration_files import LiveScales
from sqlgate.sql.facts import Kind
from sqlgate.trust.migration_words import why_held

_RETURNS_ROWS = (Kind.QUERY, Kind.COPY_OUT, Kind.DECLARE)


@dataclass
class Preview:
    sql: str
    verdict: Literal["allowed", "held", "denied", "unknown"]
    rule: str = ""
    reason: str = ""
    hint: str = ""
    sqlstate: str = ""
    tables: tuple[str, ...] = ()
    measured: bool = False
    """Gate 2 would measure it, and may still roll it back."""
    thresholds: list[Limit] = field(default_factory=list)
    budgets: list[Limit] = field(default_factory=list)
    risk: float = 0.0
    risk_factors: dict[str, float] = field(default_factory=dict)
    timeout: float | None = None
    """In seconds."""
    hours: dict[str, str] = field(default_factory=dict)


class Foreseen(NamedTuple):
    preview: Preview
    sql: bytes
    judge: Judge
    concerns: Sequence[Concern] = ()
    effects: Effects | None = None
    """None if it could not be judged."""


def previews(judge: Judge, script: bytes, history: History | None) -> Iterator[Preview]:
    return (each.preview for each in foresee(judge, [script], history))


def foresee(
    judge: Judge, scripts: Sequence[bytes], history: History | None, scales: LiveScales | None = None
) -> Iterator[Foreseen]:
    """As on a new connection, with nothing of the agent's budgets spent."""
    foresight, stored = Foresight(judge, judge.search_path), dict[tuple[bool, str | None], Statement]()
    for script in scripts:
        for sql in [script[start:end] for start, end in judge.admit(script).statements] or [script]:
            current, admission = foresight.judge, foresight.admit(sql)
            if admission is None or foresight.is_in_doubt(admission):
                reason = "it names what an earlier statement may make, so it is judged when it runs"
                yield Foreseen(Preview(sql.decode(errors="replace").strip(), "unknown", reason=reason), sql, current)
                foresight.follow(sql, admission or Admission(Kind.QUERY))
                continue
            statement = Statement(sql, admission, Stamp(current))
            if admission.kind is Kind.FETCH:
                named: Statement | None = stored.get((True, admission.target)) or unknown_cursor(statement.stamp)
            else:
                named = stored.get((False, admission.executes))
            now = time.time()
            accounts = RecordedAccounts(no_spending(), judge.agent, now, now, None)
            verdict = authorize(statement, now, history or RecordedHistory({}), accounts, Exposure.NONE, named)
            preview = _preview(statement, named, verdict)
            concerns = scales.standing(statement, foresight) if scales and preview.verdict != "denied" else []
            if concerns:
                _refuse(preview, why_held(concerns))
            yield Foreseen(preview, sql, current, concerns, None if admission.refusal else admission.effects)
            if admission.kind in (Kind.PREPARE, Kind.DECLARE):
                stored[admission.kind is Kind.DECLARE, admission.target] = statement.stored()
            foresight.follow(sql, admission)
        foresight.end_transaction()


def _refuse(preview: Preview, refusal: Refusal) -> None:
    preview.verdict = "held" if refusal.sqlstate == HELD else "denied"
    preview.rule, preview.reason = refusal.rule, refusal.message
    preview.hint, preview.sqlstate = refusal.hint, refusal.sqlstate


def _preview(statement: Statement, named: Statement | None, verdict: Permit | Refusal) -> Preview:
    sql, admission = statement.sql.decode(errors="replace").strip(), statement.admission
    if not isinstance(verdict, Permit | Denial):
        return Preview(sql, "denied", verdict.rule, verdict.message, verdict.hint, verdict.sqlstate)
    agent, effects, risk = statement.stamp.judge.agent, effects_with_named(admission, named), verdict.risk
    preview = Preview(sql, "allowed", tables=effects.tables, reason="the policy allows it")
    preview.measured = effects.needs_measurement or (effects.needs_write and may_write(agent))
    if preview.measured:
        preview.thresholds += _on_changes(agent.thresholds)
        preview.budgets += _on_changes(agent.budgets)
    if admission.kind in _RETURNS_ROWS:
        preview.thresholds += [limit for limit in (effects.rows, effects.size) if limit.amount != UNLIMITED]
        preview.budgets += [limit for limit in effects.budgets if limit.amount != UNLIMITED]
    preview.risk, preview.risk_factors = risk
    timeouts = (agent.timeouts.statement, agent.timeout_at(risk.score))
    preview.timeout = min(filter(None, timeouts), default=None)
    preview.hours = {
        operation: f"{spelt(periods)} ({agent.time_zone})"
        for operation, periods in agent.hours.items()
        if operation in effects.operations
    }
    # A write is held for its risk only at its commit.
    if (
        refusal := verdict
        if isinstance(verdict, Denial)
        else too_risky(risk, agent)
        if effects.needs_measurement
        else None
    ):
        _refuse(preview, refusal)
    return preview


def _on_changes(limits: Thresholds) -> Iterator[Limit]:
    """All of them, since a cascade or trigger can reach any table."""
    for quantity in ROW_CHANGES:
        for table, own in [(None, limits), *((str(pattern), own) for pattern, own in limits.tables.items())]:
            if (amount := own.limit(quantity)) is not None:
                yield Limit(quantity, amount, table)
