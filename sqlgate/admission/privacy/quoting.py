"""Whether a statement's errors and notices could quote stored values that the agent may not read.

A constraint's error quotes the whole row, a data error quotes a value, and a trigger can say anything.
"""

from sqlgate.admission.permissions import Permissions
from sqlgate.admission.verdict import Quoting
from sqlgate.catalog.model import Relation
from sqlgate.catalog.reach import Use


def quoting(permissions: Permissions, read: list[Relation], written: list[Use]) -> Quoting:
    catalog = permissions.catalog
    views = [(relation, "select") for relation in read if relation.kind == "v"]
    if views and any("select" not in permissions.on(relation) for relation in permissions.reach.of(views)[0]):
        return Quoting.ANY
    under = (permissions.guards.get(each.oid) for view, _ in views for each in catalog.reachable(view, "source"))
    if any(guard and guard.guarded_source for guard in under):
        return Quoting.ANY  # a view's own expressions work on the stored values
    found = Quoting.NONE
    for relation in permissions.reach.of(written)[0] if written else ():
        if (guards := permissions.guards) and (
            catalog.triggers_may_write(relation)
            or any(other.oid in guards for other in (relation, *catalog.linked("referenced_by", relation)))
        ):
            return Quoting.ANY
        if "select" not in permissions.on(relation):
            # Only code that belongs to this table is handed its rows. An audit table seldom has any.
            if catalog.bound_to(relation.oid):
                return Quoting.ANY
            found = Quoting.BY_POSTGRES
    return found


def deferred_quoting(permissions: Permissions) -> Quoting:
    """Of SET CONSTRAINTS, which fires whatever the transaction has deferred."""
    agent, defined = permissions.agent, permissions.catalog.defined
    if agent.hides_values:
        return Quoting.ANY
    return quoting(permissions, [], permissions.writes) if defined.defers_anything else Quoting.NONE
