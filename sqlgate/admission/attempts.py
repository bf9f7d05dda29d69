"""Bounds what a statement can waste. A rollback gives back neither the space that rows took nor the ids drawn.

Each insert from a query and each `nextval` gets a counter that stops it early, and the statement is told which
budgets pay for what it wastes.
"""

from sqlgate.admission import counter_placement, row_limits, tables
from sqlgate.admission.calls import Calls
from sqlgate.admission.permissions import Permissions
from sqlgate.admission.row_guards import RowGuard
from sqlgate.admission.verdict import Attempts, Limit
from sqlgate.catalog.model import FIRST_USER_OID, Catalog, Relation
from sqlgate.sql.facts import Kind, Name, RelationUse
from sqlgate.sql.rewrite import Edit
from sqlgate.sql.source import nodes

_MAX_FOR_COPY = 100_000  # the check makes COPY insert row by row, and the agent pays for its own input
_HYPERTABLES = Name("_timescaledb_catalog", "hypertable")


def bound_attempts(calls: Calls, listed_rows: int) -> tuple[list[Edit], Attempts | None]:
    """`listed_rows` is 0 unless the tree lacks some of the rows under VALUES."""
    facts, permissions, agent = calls.facts, calls.permissions, calls.permissions.agent
    if facts.only_plans:
        return [], None
    edits: list[Edit] = []
    rows: list[Limit] = []
    sequences: dict[int, tuple[Limit, ...]] = {}
    at_worst = 0
    # Any other schema change stores its expression, which must stay as it was written.
    for call, sequence in calls.draws if not facts.schema_change or facts.schema_change.runs_query else ():
        names = _names(permissions, permissions.owner(sequence) or sequence)
        if (most := _most_rows(permissions, names)) is not None:
            edits += counter_placement.in_call(calls.pins.source, call, RowGuard("ids", most, sequence.oid))
            at_worst = max(at_worst, most)
        if not sequence.temporary and (limits := row_limits.wasted_ids(agent, names)):
            # `pg_get_serial_sequence` names a table, and so any of its sequences.
            sequences |= dict.fromkeys(_sequences(permissions, sequence), limits)
    for use, relation in calls.relations:
        if "update" in use.operations and not relation.temporary and any(nodes(use.statement, "SetToDefault")):
            limits = row_limits.wasted_ids(agent, _names(permissions, relation))
            sequences = dict.fromkeys(_sequences(permissions, relation) if limits else (), limits) | sequences
        if "insert" not in use.operations or not use.statement:
            continue
        names = _names(permissions, relation)
        if (most := _most_rows(permissions, names)) is not None:
            guard = RowGuard("rows", row_limits.stop_at(most), relation.oid)
            if "onConflictClause" in use.statement and _counts_its_rows(permissions.catalog, relation):
                guard = guard._replace(sequences=tuple(_sequences(permissions, relation)))
            edits += (placed := _counter(calls, use, guard))
            at_worst = max(at_worst, guard.most if placed else listed_rows or _listed_rows(use))
        if not relation.temporary and (limits := row_limits.wasted_rows(agent, names)):
            rows += limits
            if "onConflictClause" in use.statement or permissions.catalog.triggers_may_skip(relation):
                sequences = dict.fromkeys(_sequences(permissions, relation), limits) | sequences
    if any(function.volatility == "v" and function.oid >= FIRST_USER_OID for function in calls.named):
        rows += row_limits.wasted_rows(agent, ())
    return edits, Attempts.of(rows, sequences, at_worst) if rows or sequences else None


def _names(permissions: Permissions, relation: Relation) -> row_limits.Names:
    return {name for table in tables.written(permissions, relation) for name in permissions.lineage(table)}


def _most_rows(permissions: Permissions, names: row_limits.Names) -> int | None:
    most = row_limits.most_rows(permissions.agent, "insert", names, by_budgets=True)
    return None if most is None or most > row_limits.OUT_OF_REACH else most


def _counts_its_rows(catalog: Catalog, relation: Relation) -> bool:
    """Whether each row that is written to it moves its own counters."""
    is_plain = relation.kind == "r" and not (relation.access_method or catalog.triggers_may_skip(relation))
    # A hypertable has no chunk to be known by until its first row comes.
    has_extension = catalog.defined.has_citus or catalog.relation(_HYPERTABLES)
    return is_plain and not (has_extension or catalog.linked("child", relation))


def _sequences(permissions: Permissions, relation: Relation) -> list[int]:
    catalog, written = permissions.catalog, list(tables.written(permissions, relation))
    linked = (other for table in written for kind in ("owned", "sequence") for other in catalog.linked(kind, table))
    return [each.oid for each in (relation, *linked) if each.kind == "S"]


def _counter(calls: Calls, use: RelationUse, guard: RowGuard) -> list[Edit]:
    if calls.facts.kind is not Kind.COPY_IN:
        return list(counter_placement.in_insert(calls.pins.source, use, guard))
    return list(counter_placement.in_copy(calls.pins.source, use, guard)) if guard.most <= _MAX_FOR_COPY else []


def _listed_rows(use: RelationUse) -> int:
    return len((use.statement or {}).get("selectStmt", {}).get("SelectStmt", {}).get("valuesLists", ())) or 1
