"""Whether a statement's errors and notices could quote stored values that the agent may not read.

A constraint's error quotes the whole row, a data error quotes a value, and a trigger can say anything.
"""

from sqlgate.admission.permissions import Permissions
from sqlgate.catalog.model import Relation
from sqlgate.catalog.reach import Use


def may_quote_secrets(permissions: Permissions, read: list[Relation], written: list[Use]) -> bool:
    catalog = permissions.catalog
    views = [(relation, "select") for relation in read if relation.kind == "v"]
    if views and any("select" not in permissions.on(relation) for relation in permissions.reach.of(views)[0]):
        return True
    for relation in permissions.reach.of(written)[0] if written else ():
        if "select" not in permissions.on(relation) or relation.oid in permissions.guards:
            return True
        if permissions.guards and (
            catalog.triggers_may_write(relation)
            or any(other.oid in permissions.guards for other in catalog.linked("referenced_by", relation))
        ):
            return True
    return False


def deferred_may_quote_secrets(permissions: Permissions) -> bool:
    """Of SET CONSTRAINTS and COMMIT, which fire whatever the transaction has deferred."""
    agent, defined = permissions.agent, permissions.catalog.defined
    if agent.masks or agent.row_filters:
        return True
    return defined.defers_anything and may_quote_secrets(permissions, [], permissions.writes)
