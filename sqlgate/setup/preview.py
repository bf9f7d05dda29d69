"""Gate 1's verdicts on a script, and the limits that would apply, without running any of it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from sqlgate.policy.admission import UNLIMITED, Admission, Limit
from sqlgate.policy.judge import Judge
from sqlgate.policy.model import Agent, Thresholds
from sqlgate.policy.permissions import ROW_CHANGES, may_write
from sqlgate.sql import grammar
from sqlgate.sql.facts import Kind

_RETURNS_ROWS = (Kind.QUERY, Kind.COPY_OUT, Kind.DECLARE)


@dataclass
class Preview:
    sql: str
    verdict: Literal["allowed", "denied"]
    rule: str = ""
    reason: str = ""
    hint: str = ""
    sqlstate: str = ""
    tables: tuple[str, ...] = ()
    measured: bool = False
    """Gate 2 would measure it, and may still roll it back."""
    thresholds: list[Limit] = field(default_factory=list)
    budgets: list[Limit] = field(default_factory=list)


def previews(judge: Judge, script: bytes) -> Iterator[Preview]:
    first_path = judge.search_path
    spans = judge.admit(script).statements
    for sql in [script[start:end] for start, end in spans] or [script]:
        admission = judge.admit(sql)
        yield _preview(sql.decode(errors="replace").strip(), admission, judge.agent)
        if admission.kind is Kind.SET and not admission.refusal:
            change = grammar.parse(sql)[0]["stmt"].get("VariableSetStmt", {})
            if change.get("name", "").lower() == "search_path" or change.get("kind") == "VAR_RESET_ALL":
                schemas = (
                    grammar.quote_name(grammar.constant(item) or "") for item in change.get("args", ())
                )
                judge = Judge(judge.permissions, ", ".join(schemas) or first_path)


def _preview(sql: str, admission: Admission, agent: Agent) -> Preview:
    if refusal := admission.refusal:
        return Preview(sql, "denied", refusal.rule, refusal.message, refusal.hint, refusal.sqlstate)
    effects = admission.effects
    preview = Preview(sql, "allowed", tables=effects.tables, reason="the policy allows it")
    preview.measured = effects.held or (effects.needs_write and may_write(agent))
    if preview.measured:
        preview.thresholds += _on_changes(agent.thresholds)
        preview.budgets += _on_changes(agent.budgets)
    if admission.kind in _RETURNS_ROWS:
        preview.thresholds += [limit for limit in (effects.rows, effects.size) if limit.amount != UNLIMITED]
        preview.budgets += effects.budgets
    return preview


def _on_changes(limits: Thresholds) -> Iterator[Limit]:
    """All of them, since a cascade or trigger can reach any table."""
    for quantity in ROW_CHANGES:
        for table, own in [(None, limits), *((str(pattern), own) for pattern, own in limits.tables.items())]:
            if (amount := own.limit(quantity)) is not None:
                yield Limit(quantity, amount, table)
