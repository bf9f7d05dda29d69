"""What running an admitted statement involves: its writes, its risk, and the limits on its result."""

from dataclasses import replace

from sqlgate.admission import copies, settings, tables
from sqlgate.admission.calls import Calls, Resolved
from sqlgate.admission.permissions import ROW_CHANGES, Permissions, charged_budgets, table_limits
from sqlgate.admission.privacy.quoting import deferred_quoting, quoting
from sqlgate.admission.privacy.rewriter import Rewriter
from sqlgate.admission.risk import NO_RISK, Risk
from sqlgate.admission.schema_changes import SchemaJudge
from sqlgate.admission.verdict import UNLIMITED, Attempts, Effects, Limit, Quoting
from sqlgate.catalog.model import Relation
from sqlgate.policy.model import Quantity, Thresholds
from sqlgate.sql.facts import Facts, Kind
from sqlgate.sql.walk import returned


def effects_of(calls: Calls, schema: SchemaJudge, rewriter: Rewriter, attempts: Attempts | None) -> Effects:
    permissions, facts, relations = calls.permissions, calls.facts, calls.relations
    named = list({relation.oid: relation for _, relation in relations}.values())
    names = [relation.full_name for relation in named if not relation.is_system]
    names += schema.tables
    targets = [
        (relation, operation)
        for use, relation in relations
        if use.is_target or facts.kind is Kind.COPY_IN
        for operation in use.operations.intersection(ROW_CHANGES)
    ]
    filled = [(relation.schema, relation.name) for relation, operation in targets if operation != "delete"]
    for table in (*filled, *schema.created):
        copies.check_copy(permissions, relations, *table)
    volatile = facts.is_call or any(function.volatility == "v" for function in calls.named)
    notifies = facts.kind is Kind.NOTIFY or any(f.name == "pg_notify" for f in calls.named)
    measured = bool(targets) or volatile or notifies or facts.kind in (Kind.DDL, Kind.SET_CONSTRAINTS)
    # Whatever sets or shows the access mode must do so in the transaction that a write would get.
    names_set = {facts.target, *calls.settings.names, *(setting.name for setting in facts.settings)}
    about_mode = facts.read_only is not None or bool(names_set & {"transaction_read_only", settings.READ_ONLY_DEFAULT})
    asks_for_writing = facts.locks_rows or calls.moves_sequence or (about_mode and facts.kind is not Kind.BEGIN)
    operations = {op for use, r in relations if not r.is_system for op in use.operations} | schema.operations
    reads_view = any(relation.kind == "v" and not use.is_target for use, relation in relations)
    candidates = (function for call in facts.calls for function in permissions.catalog.overloads(call.name, calls.path))
    effects = Effects(
        operations=frozenset(operations),
        risk=_risk(permissions, facts, named, operations if measured else set(), measured),
        sweeps=_swept(permissions, relations) if not facts.only_plans else None,
        tables=tuple(dict.fromkeys(names)),
        writes=frozenset(
            (table.oid, operation) for relation, operation in targets for table in tables.written(permissions, relation)
        ),
        leaves_traces=notifies or calls.moves_sequence,
        needs_write=measured or asks_for_writing or bool(calls.named),
        needs_measurement=measured or bool(attempts),
        may_write_unmeasured=not measured and _reaches_volatile_code(calls),
        exposes_data=_exposes_data(facts, relations),
        calls_volatile=bool(facts.executes) and any(function.volatility == "v" for function in candidates),
        calls_listed=bool(calls.named),
        changes_settings=calls.settings.changes_settings or volatile or facts.kind in (Kind.SET, Kind.DISCARD_ALL),
        sets_locally="local" in facts.options
        or (calls.settings.changes_settings and not calls.settings.sets_for_session),
        reads_catalog=any(relation.is_system for relation in named),
        overcounts=None if volatile or calls.named or reads_view else _overcounted(permissions, facts, targets),
        checked=rewriter.checked or None,
        recheck=" UNION ALL ".join(sorted(rewriter.rechecks)),
        counts_rows=rewriter.counts_rows,
        command="" if facts.explains or sum(use.is_target for use in facts.relations) > 1 else facts.command,
        hides_rows=rewriter.hides_rows and not facts.explains,
        fenced=rewriter.fenced,
        avoids_index_scans=rewriter.avoids_index_scans,
        quoting=_quoting(permissions, facts, named, targets),
        alters=frozenset(schema.alters),
        destroys=tuple(schema.destroys),
        attempts=attempts,
        guesses=rewriter.guesses,
        copying=copies.copying(permissions, relations),
    )
    effects = with_read_limits(permissions, effects, facts, named, bool(names or calls.named))
    return planned_only(effects) if facts.only_plans else effects


def _reaches_volatile_code(calls: Calls) -> bool:
    """A view, row security, a domain's check or a function that is declared stable can still call one that writes."""
    catalog, reach = calls.permissions.catalog, calls.permissions.reach
    named = {function.oid for function in calls.named}
    if not all(map(catalog.routines_known_as, named)):
        return True
    uses = [(relation, "select") for _, relation in calls.relations if not relation.is_system]
    if catalog.marked("runs_on_read"):
        types = {kind.oid for name, _ in calls.facts.types for kind in catalog.types_named.get(name.name, ())}
        sources = (each.oid for relation, _ in uses for each in catalog.reachable(relation, "source"))
        named.update(
            function for oid in (*catalog.types_within(types), *sources) for function in catalog.run_on_read(oid)
        )
    views = [use for use in uses if use[0].kind == "v"]
    if not (views or named):
        return False
    called = [routine for oid in named for routine in catalog.routines_known_as(oid)]
    reached = (catalog.functions.get(routine.oid) for routine in reach.of(views, called)[1])
    return any(function and function.volatility == "v" for function in reached)


def _exposes_data(facts: Facts, relations: Resolved) -> bool:
    """Whether it can return stored values, or put another table's where the transaction can read them."""
    if facts.only_plans or (facts.schema_change and not facts.schema_change.runs_query) or facts.kind is Kind.COPY_IN:
        return False
    uses = [use for use, relation in relations if not relation.is_system]
    return any(
        not use.is_target or (returned(use.statement or {}) and use.operations & {"update", "delete"}) for use in uses
    )


def _quoting(
    permissions: Permissions, facts: Facts, named: list[Relation], targets: list[tuple[Relation, str]]
) -> Quoting:
    if facts.kind is Kind.SET_CONSTRAINTS:
        return deferred_quoting(permissions)
    return quoting(permissions, [relation for relation in named if not relation.is_system], targets)


def _risk(permissions: Permissions, facts: Facts, named: list[Relation], operations: set[str], measured: bool) -> Risk:
    reached = [r for each in named for r in permissions.catalog.reachable(each, "source") if not r.is_system]
    sensitive = any(
        relation.oid in permissions.guards
        or any(p.matches(*name) for p in permissions.agent.risk.sensitive for name in permissions.lineage(relation))
        for relation in reached
    )
    if facts.only_plans or facts.kind is Kind.SET_CONSTRAINTS:
        return NO_RISK.plus(sensitive_table=sensitive)
    critical = operations & {"delete", "truncate", "alter", "drop"}
    return NO_RISK.plus(
        mutating=measured and not critical,
        critical=critical,
        missing_where=any(use.sweeps for use in facts.relations) or operations & {"truncate", "drop"},
        sensitive_table=sensitive,
    )


def _swept(permissions: Permissions, relations: Resolved) -> tuple[int, str] | None:
    for use, relation in relations:
        joins = {"fromClause", "usingClause"} & (use.statement or {}).keys()
        if use.sweeps and not joins and use.node.get("inh") and relation.kind in "rp":
            guard = permissions.guards.get(relation.oid)
            if "select" in permissions.on(relation) and not (
                (guard and guard.conditions) or permissions.catalog.triggers_may_skip(relation)
            ):
                return relation.oid, min(use.operations)
    return None


def _overcounted(permissions: Permissions, facts: Facts, targets: list[tuple[Relation, str]]) -> int | None:
    if not targets or sum(use.is_target for use in facts.relations) != 1 or facts.explains:
        return None
    *_, table = tables.written(permissions, targets[0][0])
    moves = table.kind == "p" and {operation for _, operation in targets} == {"update"}
    cascades = permissions.catalog.reachable(table, "cascades_update")
    return (
        table.oid
        if moves or (facts.upserts and not any(map(permissions.catalog.triggers_may_write, cascades)))
        else None
    )


def with_read_limits(
    permissions: Permissions, effects: Effects, facts: Facts, named: list[Relation], data: bool
) -> Effects:
    if not data and (effects.reads_catalog or facts.kind is Kind.SHOW):
        # Drivers read the catalog unasked, and must work however tight the thresholds are.
        size = max(permissions.agent.thresholds.bytes or UNLIMITED, Thresholds().bytes or 0)
        return replace(effects, size=Limit("bytes", size))
    return with_limits_on(permissions, effects, named, spends=data)


def with_limits_on(permissions: Permissions, effects: Effects, named: list[Relation], *, spends: bool) -> Effects:
    # Reading a parent or a view reads what lies under it.
    reached = (other for relation in named for other in permissions.catalog.reachable(relation, "child", "source"))
    names = {name for relation in reached for name in permissions.lineage(relation)}

    def tightest(quantity: Quantity) -> Limit:
        found = table_limits(permissions.agent.thresholds, quantity, names)
        return min(found, key=lambda limit: limit.amount, default=Limit(quantity, UNLIMITED))

    spent: tuple[Quantity, ...] = ("select", "bytes") if spends else ()
    budgets = [limit for quantity in spent for limit in charged_budgets(permissions.agent, quantity, names)]
    return replace(effects, rows=tightest("select"), size=tightest("bytes"), budgets=tuple(budgets))


def planned_only(effects: Effects) -> Effects:
    """Of an EXPLAIN without ANALYZE. Planning can still call functions, so it may need measuring."""
    return replace(
        effects,
        writes=frozenset(),
        overcounts=None,
        sweeps=None,
        checked=None,
        recheck="",
        attempts=None,
        copying=None,
        counts_rows=False,
    )
