"""The answer to `SHOW sqlgate.policy`: what an agent may do, and how much of it is left.

It names only the tables and columns that the agent may use. A row filter's text could name others, so it is left out.
"""

import json
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from functools import partial
from typing import Any, Final
from weakref import WeakKeyDictionary

from sqlgate.admission.permissions import Permissions
from sqlgate.admission.privacy.column_lists import matching
from sqlgate.admission.rights import COLUMN_OPERATIONS, allowed_columns, operations_on
from sqlgate.admission.verdict import Limit
from sqlgate.catalog.model import Relation
from sqlgate.integrity.checks import is_quotable, knows_column, reads_column, tables_under
from sqlgate.integrity.values import Sum, from_millionths, rules_on, sums_in
from sqlgate.policy.model import QUANTITIES, SUM, Agent, Thresholds
from sqlgate.policy.units import for_json
from sqlgate.store.grants import Grant

Json = dict[str, Any]
Left = Callable[[Limit], int]
_TABLES: Final = WeakKeyDictionary[Permissions, Json]()


def policy_summary(name: str, permissions: Permissions, left: Left, requests: Iterable[Grant]) -> str:
    agent = permissions.agent
    if permissions not in _TABLES:
        _TABLES[permissions] = _tables(permissions)
    summary = {
        "agent": name,
        "tables": _TABLES[permissions],
        "may_create": sorted(str(pattern) for pattern, operations in agent.rights.items() if "create" in operations),
        "functions": list(map(str, agent.functions)),
        "settings": agent.settings,
        "thresholds": _limits(agent.thresholds, permissions, lambda limit: limit.amount, lambda each: each.most),
        "budgets": {
            "window_seconds": agent.budgets.window,
            **_limits(
                agent.budgets,
                permissions,
                lambda limit: {"limit": limit.amount, "left": left(limit)},
                partial(_sum_budget, permissions, left),
            ),
        },
        **_conditions(agent),
        "requests": [
            {"id": each.id, "status": each.status, "rule": each.about["rule"], "expires": _moment(each.expires)}
            for each in requests
        ],
    }
    return json.dumps(summary, default=for_json)  # in ASCII, which every client encoding carries


def _tables(permissions: Permissions) -> Json:
    catalog = permissions.catalog
    relations = (catalog.relations[relation.oid] for relation in catalog.defined.relations)
    usable = (each for each in relations if each.kind in "rpvmf" and permissions.on(each))
    return {
        relation.full_name: _table(permissions, relation)
        for relation in sorted(usable, key=lambda relation: relation.full_name)
        if not (relation.is_partition and any(map(permissions.on, catalog.linked("parent", relation))))
    }


def _table(permissions: Permissions, relation: Relation) -> Json:
    operations, guard = operations_on(permissions, relation), permissions.guards.get(relation.oid)
    if blocked := permissions.blocked(relation):
        return {"operations": [], "blocked": blocked.message}
    if guard and guard.obstacle:
        return {"operations": [], "blocked": f"its tables' rules cannot be applied: {guard.obstacle.way_forward}"}
    lists = {"insert": permissions.insertable, "update": permissions.updatable}
    columns = {}
    for operation in (each for each in COLUMN_OPERATIONS if each in operations):
        # A column that cannot be read is named only if the policy lists it for writing.
        unnamed = guard.unlisted if guard and relation.oid not in lists.get(operation, ()) else ()
        columns[operation] = [name for name in allowed_columns(permissions, relation, operation) if name not in unnamed]
    table: Json = {"operations": sorted(operations), "columns": columns}
    if guard and guard.kinds:
        table["masks"] = guard.kinds
    if guard and guard.fenced:
        table["row_filter"] = True
    if checks := rules_on(permissions.agent, permissions.lineage(relation)).checks:
        table["checks"] = [text if is_quotable(permissions, relation, text) else None for _, text in checks]
    return table


def _limits(
    limits: Thresholds, permissions: Permissions, shown: Callable[[Limit], object], shown_sum: Callable[[Sum], object]
) -> Json:
    """None stands for no limit."""
    quantities = permissions.agent.quantities
    overall = {each: None if (most := limits.limit(each)) is None else shown(Limit(each, most)) for each in quantities}
    tables: Json = {}
    for pattern, own in limits.tables.items():
        if any(map(permissions.on, matching(permissions.catalog, pattern))):
            amounts = ((each, most) for each in QUANTITIES if (most := own.limit(each)) is not None)
            tables[str(pattern)] = {each: shown(Limit(each, most, str(pattern))) for each, most in amounts}
    for each in sums_in(limits):
        if any(knows_column(permissions, table, each.column) for table in matching(permissions.catalog, each.pattern)):
            tables[str(each.pattern)].setdefault(SUM, {})[each.column] = shown_sum(each)
    return overall | {"tables": tables}


def _sum_budget(permissions: Permissions, left: Left, budget: Sum) -> Json:
    """What one change takes of it would give a hidden value away."""
    tables = (
        table for table in tables_under(permissions.catalog, budget.pattern) if budget.column in table.column_names
    )
    is_readable = all(reads_column(permissions, table.oid, budget.column) for table in tables)
    return {"limit": budget.most, "left": from_millionths(left(budget.as_budget())) if is_readable else None}


def _conditions(agent: Agent) -> Json:
    """Those that the policy sets."""
    review = agent.review.model_dump(include={"insert", "update", "delete", "risk"})
    found = {
        "claims": agent.claims,
        "pinned_settings": list(agent.pinned_settings),
        "database_role": agent.database_role,
        "budgets_per": agent.budgets.per,
        "statement_timeout_seconds": agent.timeouts.statement,
        "max_cost": agent.max_cost,
        "rate": agent.rate and {"statements": agent.rate.statements, "window_seconds": agent.rate.window},
        "hours": {operation: [period.text for period in periods] for operation, periods in agent.hours.items()},
        "time_zone": agent.hours and str(agent.time_zone),
        "review": agent.review.is_on and review,
        "migrations": agent.migrations
        and {
            "schemas": [pattern.schema for pattern in agent.migrations.schemas],
            "scratch": [pattern.schema for pattern in agent.migrations.scratch],
            "extensions": agent.migrations.extensions,
        },
    }
    return {key: value for key, value in found.items() if value}


def _moment(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%SZ}"
