"""A table's read limits must not be shed by copying its rows into another table and reading that."""

from itertools import chain

from sqlgate.admission import tables
from sqlgate.admission.permissions import Permissions, table_limits
from sqlgate.admission.verdict import Copying, Limit
from sqlgate.catalog.model import Relation
from sqlgate.errors import Refusal
from sqlgate.sql.facts import Name, RelationUse
from sqlgate.sql.grammar import strings
from sqlgate.sql.source import nodes

Resolved = list[tuple[RelationUse, Relation]]


def _limits_shed(permissions: Permissions, relations: Resolved, schema: str, name: str) -> Copying:
    """Those on the tables that a statement reads, under which reading this other table would not fall."""
    agent, catalog = permissions.agent, permissions.catalog
    if not (agent.thresholds.tables or agent.budgets.tables):
        return Copying((), ())
    target = catalog.relation(Name(schema, name))
    if "select" not in (permissions.on(target) if target else permissions.on_name(schema, name)):
        return Copying((), ())
    read = (relation for use, relation in relations if use.statement and ("select" in use.operations or use.is_target))
    reached = (other for relation in read for other in catalog.reachable(relation, "child", "source"))
    sources = {source for relation in reached for source in permissions.lineage(relation)}
    under = tables.written(permissions, target) if target else ()
    own = {each for relation in under for each in permissions.lineage(relation)} or {(schema, name)}
    thresholds, budgets = [], []
    for quantity in ("select", "bytes"):
        tightest = min((limit.amount for limit in table_limits(agent.thresholds, quantity, own)), default=None)
        thresholds += [
            limit
            for limit in table_limits(agent.thresholds, quantity, sources)
            if tightest is None or limit.amount < tightest
        ]
        kept = table_limits(agent.budgets, quantity, own)
        budgets += [limit for limit in table_limits(agent.budgets, quantity, sources) if limit not in kept]
    return Copying(tuple(thresholds), tuple(budgets))


def _escapes(schema: str, name: str, limit: Limit) -> Refusal:
    message = f"permission denied: a copy in {schema}.{name} would escape the read limit of {limit}"
    return Refusal("copy", message, "Query the table itself, or ask the owner for one limit that covers both.")


def check_copy(permissions: Permissions, relations: Resolved, schema: str, name: str) -> None:
    """For a table that the agent may create, and so could shape to hold anything."""
    if "create" in permissions.on_name(schema, name):
        for limit in chain(*_limits_shed(permissions, relations, schema, name)):
            raise _escapes(schema, name, limit)


def copying(permissions: Permissions, relations: Resolved) -> Copying | None:
    """For any other table: each row that is filled counts as a row read. Its bytes cannot be measured."""
    thresholds, budgets = set[Limit](), set[Limit]()
    for use, relation in relations:
        if use.is_target and ("insert" in use.operations or "update" in use.operations):
            shed = _limits_shed(permissions, relations, relation.schema, relation.name)
            if any(shed) and ("insert" in use.operations or _assigns_from_elsewhere(use, relation)):
                thresholds.update(shed.thresholds)
                budgets.update(shed.budgets)
                for limit in (limit for limit in chain(*shed) if limit.quantity == "bytes"):
                    raise _escapes(relation.schema, relation.name, limit)
    return Copying(tuple(thresholds), tuple(budgets)) if thresholds or budgets else None


def _assigns_from_elsewhere(use: RelationUse, relation: Relation) -> bool:
    """An update that only picks its rows by another table copies nothing."""
    statement = use.statement or {}
    values = [each["ResTarget"]["val"] for each in statement.get("targetList", ())]
    values += [when["MergeWhenClause"].get("targetList") for when in statement.get("mergeWhenClauses", ())]
    for reference in nodes(values, "ColumnRef"):
        *qualifier, column = strings(reference["fields"])
        if qualifier not in ([], [use.alias]) or column not in relation.column_names:
            return True
    return any(nodes(values, "SubLink"))
