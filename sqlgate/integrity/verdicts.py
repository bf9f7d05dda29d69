"""Gate 2's verdicts on rows: delta + policy -> a refusal or none."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Final, NamedTuple

from sqlgate.admission.permissions import (
    ROW_CHANGES,
    Permissions,
    charged_budgets,
    is_scratch,
    may_cause,
    side_effects,
    table_limits,
)
from sqlgate.admission.verdict import Limit
from sqlgate.catalog.model import TEMP
from sqlgate.errors import HELD, OVER_LIMIT, Refusal
from sqlgate.integrity.delta import Delta, Ran, Table
from sqlgate.integrity.snapshot import Counts
from sqlgate.policy.model import Agent, Thresholds

_TOO_MANY: Final = (
    "Cascades and triggers count too. Check that the WHERE clause picks only the rows you mean;"
    " if the task needs more, ask the owner."
)


def rolled_back(rule: str, message: str, hint: str) -> Refusal:
    return Refusal(rule, f"rolled back: {message}", hint, OVER_LIMIT)


def is_about_size(refusal: Refusal) -> bool:
    return refusal.rule.startswith("threshold.") or is_over_budget(refusal)


def is_over_budget(refusal: Refusal) -> bool:
    return refusal.rule.startswith("budget.")


def unmeasurable(why: str) -> Refusal:
    return rolled_back("unmeasurable", f"{why}, so the change cannot be measured", "Ask the owner to make it.")


class _Rules(NamedTuple):
    allowed: set[str]
    thresholds: list[list[Limit]]  # for each of ROW_CHANGES
    budgets: list[list[Limit]]


@lru_cache(maxsize=8192)
def _rules(agent: Agent, table: Table) -> _Rules:
    allowed = may_cause(agent, table.lineage)
    if table.lineage[0][0] == TEMP and not allowed:
        # A function's own temporary tables are its business, unless the policy speaks of them.
        return _Rules(set(ROW_CHANGES), [[], [], []], [[], [], []])
    if is_scratch(agent, table.lineage):
        return _Rules(allowed, [[], [], []], [[], [], []])
    thresholds = [table_limits(agent.thresholds, operation, table.lineage) for operation in ROW_CHANGES]
    budgets = [charged_budgets(agent, operation, table.lineage) for operation in ROW_CHANGES]
    return _Rules(allowed, thresholds, budgets)


def usage(delta: Delta, agent: Agent, limits: Thresholds) -> dict[Limit, int]:
    """How much the delta takes of each of the agent's thresholds, or each of its budgets."""
    used: dict[Limit, int] = {}
    for table, counts in delta.limited.rows.items():
        rules = _rules(agent, table)
        for rows, covering in zip(counts, rules.budgets if limits is agent.budgets else rules.thresholds, strict=True):
            for limit in covering if rows else ():
                used[limit] = used.get(limit, 0) + rows
    return used


def judge_rows(delta: Delta, agent: Agent, allowance: Mapping[str, Mapping[str, int]] | None = None) -> Refusal | None:
    """A refusal with the SQLSTATE `HELD` is one that a person may overrule."""
    for table in delta.rows:
        allowed = _rules(agent, table).allowed
        for operation, rows in zip(ROW_CHANGES, delta.rows[table], strict=True):
            if rows and operation not in allowed and not any((n, operation) in delta.asked for n in table.lineage):
                return rolled_back(
                    "side_effect",
                    f"a cascade, trigger or function would {operation} {_rows(rows)} in {table.shown_as},"
                    " which the policy does not allow",
                    "Do not retry. Ask the owner, who can list it under `side_effects`.",
                )
    delta = delta.limited
    judged, held = delta.without(allowance) if allowance else delta, None
    for limit, rows in usage(judged, agent, agent.thresholds).items():
        if rows > limit.amount:
            message = (
                f"the transaction would {limit.quantity} {'at least ' * delta.is_lower_bound}{_rows(rows)}"
                f" ({_breakdown(judged, limit.quantity)}), over the threshold of {limit}"
            )
            reviewed = agent.review.limit(limit.quantity)
            total = sum(operations.get(limit.quantity, 0) for operations in delta.by_name.values())
            if delta.is_lower_bound or (reviewed is not None and total > reviewed):
                return rolled_back(f"threshold.{limit.quantity}", message, _TOO_MANY)
            held = held or Refusal(f"threshold.{limit.quantity}", message, _TOO_MANY, HELD)
    return held


@lru_cache(maxsize=1024)
def needs_no_excuse(delta: Delta, agent: Agent) -> bool:
    """Cached, which a refusal cannot be, since it is raised."""
    return judge_rows(delta, agent) is None


@lru_cache(maxsize=1024)
def budget_usage(delta: Delta, agent: Agent) -> Mapping[Limit, int]:
    return usage(delta, agent, agent.budgets)


def dry_run_notice(delta: Delta, refusal: Refusal | None, fate: str) -> str:
    rows = [f"{op} {_rows(n)} in {table}" for table, ops in delta.by_name.items() for op, n in ops.items()]
    said = f"dry run, {fate}: the transaction would {', '.join(rows) or 'change no rows'}"
    said += "".join(f"; {change}" for change in delta.schema_changes)
    if refusal:
        said += f". It would be {'held for review' if refusal.sqlstate == HELD else 'refused'} by rule {refusal.rule}"
    return said


def sure_to_exceed(table: str, rows: int, limit: Limit) -> Refusal:
    message = (
        f"refused: with no WHERE clause it would {limit.quantity} at least {rows} rows of {table}, "
        f"over the threshold of {limit}"
    )
    return Refusal(f"threshold.{limit.quantity}", message, _TOO_MANY, OVER_LIMIT)


def judge_filtered(step: dict[int, Counts], ran: Sequence[Ran], permissions: Permissions) -> Refusal | None:
    """Cascades, triggers and functions ignore row filters, so a filtered table may change only by the
    rows that a statement checked itself, or as `side_effects` allows."""
    catalog = permissions.catalog
    own = [each for each in ran if each.effects.checked]  # a step has runs of one such statement at most
    checked, credit = (own and own[0].effects.checked) or {}, sum(each.rows for each in own)
    for oid, counts in step.items():
        if not (any(counts) and (relation := catalog.relations.get(oid))):
            continue
        # An upsert's tag does not say how many of its rows were inserts, so all operations are paid for together.
        paid = {
            operation for table in catalog.reachable(relation, "parent") for operation in checked.get(table.oid, ())
        }
        changed: dict[str, int] = dict(zip(ROW_CHANGES, counts, strict=True))
        credit -= sum(changed[operation] for operation in paid)  # also in a partition that has no filter
        is_unpaid = False
        if (guard := permissions.guards.get(oid)) and guard.conditions:
            if blocked := permissions.blocked(relation):
                return blocked
            allowed = paid | side_effects(permissions.agent, permissions.lineage(relation))
            is_unpaid = any(rows > 0 for operation, rows in changed.items() if operation not in allowed)
        if credit < 0 or is_unpaid:
            return rolled_back(
                "side_effect",
                f"a cascade, trigger or function would change {relation.full_name} past its row filter",
                "Change those rows yourself first, or ask the owner, who can list it under `side_effects`.",
            )
    return None


def _rows(count: int) -> str:
    return "1 row" if count == 1 else f"{count} rows"


def _breakdown(delta: Delta, operation: str) -> str:
    found = sorted((-ops[operation], name) for name, ops in delta.by_name.items() if operation in ops)
    return ", ".join([f"{name}: {-rows}" for rows, name in found[:8]] + ["..."] * (len(found) > 8))
