"""Gate 1's verdicts on a script, and the limits that would apply, without running any of it."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from sqlgate.admission.judge import Judge
from sqlgate.admission.permissions import ROW_CHANGES, may_write
from sqlgate.admission.schedule import judge_hours, spelt
from sqlgate.admission.verdict import UNLIMITED, Admission, Limit
from sqlgate.integrity.verdicts import HELD
from sqlgate.policy.model import Agent, Thresholds
from sqlgate.sql import grammar
from sqlgate.sql.facts import Kind
from sqlgate.trust.history import AgentHistory
from sqlgate.trust.requests import too_risky

_RETURNS_ROWS = (Kind.QUERY, Kind.COPY_OUT, Kind.DECLARE)


@dataclass
class Preview:
    sql: str
    verdict: Literal["allowed", "held", "denied"]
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


def previews(judge: Judge, script: bytes, history: AgentHistory | None) -> Iterator[Preview]:
    first_path = judge.search_path
    spans = judge.admit(script).statements
    for sql in [script[start:end] for start, end in spans] or [script]:
        admission = judge.admit(sql)
        yield _preview(sql.decode(errors="replace").strip(), admission, judge.agent, history)
        if admission.kind is Kind.SET and not admission.refusal:
            change = grammar.parse(sql)[0]["stmt"].get("VariableSetStmt", {})
            if change.get("name", "").lower() == "search_path" or change.get("kind") == "VAR_RESET_ALL":
                schemas = (grammar.quote_name(grammar.constant(item) or "") for item in change.get("args", ()))
                judge = Judge(judge.permissions, ", ".join(schemas) or first_path)


def _preview(sql: str, admission: Admission, agent: Agent, history: AgentHistory | None) -> Preview:
    if refusal := admission.refusal:
        return Preview(sql, "denied", refusal.rule, refusal.message, refusal.hint, refusal.sqlstate)
    effects = admission.effects
    preview = Preview(sql, "allowed", tables=effects.tables, reason="the policy allows it")
    preview.measured = effects.needs_measurement or (effects.needs_write and may_write(agent))
    if preview.measured:
        preview.thresholds += _on_changes(agent.thresholds)
        preview.budgets += _on_changes(agent.budgets)
    if admission.kind in _RETURNS_ROWS:
        preview.thresholds += [limit for limit in (effects.rows, effects.size) if limit.amount != UNLIMITED]
        preview.budgets += effects.budgets
    risk = history.assess(admission, effects, injection=False) if history else effects.risk
    preview.risk, preview.risk_factors = risk
    timeouts = (agent.timeouts.statement, agent.timeout_at(risk.score))
    preview.timeout = min(filter(None, timeouts), default=None)
    preview.hours = {
        operation: f"{spelt(periods)} ({agent.time_zone})"
        for operation, periods in agent.hours.items()
        if operation in effects.operations
    }
    if refusal := judge_hours(agent, effects.operations, time.time()) or too_risky(risk, agent):
        preview.verdict = "held" if refusal.sqlstate == HELD else "denied"
        preview.rule, preview.reason = refusal.rule, refusal.message
        preview.hint, preview.sqlstate = refusal.hint, refusal.sqlstate
    return preview


def _on_changes(limits: Thresholds) -> Iterator[Limit]:
    """All of them, since a cascade or trigger can reach any table."""
    for quantity in ROW_CHANGES:
        for table, own in [(None, limits), *((str(pattern), own) for pattern, own in limits.tables.items())]:
            if (amount := own.limit(quantity)) is not None:
                yield Limit(quantity, amount, table)
