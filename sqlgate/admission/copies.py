"""A table's read limits must not be shed by copying its rows into another table and reading that."""

from sqlgate.admission.permissions import Permissions, table_limits
from sqlgate.admission.verdict import Limit
from sqlgate.catalog.model import Relation
from sqlgate.errors import Refusal
from sqlgate.sql.facts import Name, RelationUse


def limits_shed(
    permissions: Permissions, relations: list[tuple[RelationUse, Relation]], schema: str, name: str
) -> list[Limit]:
    """Those on the tables that a statement reads, under which reading this other table would not fall."""
    agent, catalog = permissions.agent, permissions.catalog
    if not (agent.thresholds.tables or agent.budgets.tables):
        return []
    target = catalog.relation(Name(schema, name))
    if "select" not in (permissions.on(target) if target else permissions.on_name(schema, name)):
        return []
    read = (relation for use, relation in relations if use.statement and ("select" in use.operations or use.is_target))
    reached = (other for relation in read for other in catalog.reachable(relation, "child", "source"))
    sources = {source for relation in reached for source in permissions.lineage(relation)}
    own = set(permissions.lineage(target)) if target else {(schema, name)}
    shed = []
    for quantity in ("select", "bytes"):
        tightest = min((limit.amount for limit in table_limits(agent.thresholds, quantity, own)), default=None)
        shed += [
            limit
            for limit in table_limits(agent.thresholds, quantity, sources)
            if tightest is None or limit.amount < tightest
        ]
        kept = table_limits(agent.budgets, quantity, own)
        shed += [limit for limit in table_limits(agent.budgets, quantity, sources) if limit not in kept]
    return shed


def check_copy(permissions: Permissions, relations: list[tuple[RelationUse, Relation]], schema: str, name: str) -> None:
    """For a table that the agent may create, and so could shape to hold anything."""
    if "create" in permissions.on_name(schema, name) and (shed := limits_shed(permissions, relations, schema, name)):
        message = f"permission denied: a copy in {schema}.{name} would escape the read limit of {shed[0]}"
        raise Refusal("copy", message, "Query the table itself, or ask the owner for one limit that covers both.")
