"""What an agent may do with one relation, all rules considered. It answers questions, and admits nothing."""

from typing import Final, get_args

from sqlgate.admission.permissions import ROW_CHANGES, Permissions
from sqlgate.admission.privacy.writable import unwritable
from sqlgate.catalog.model import Relation
from sqlgate.policy.model import ColumnOperation

COLUMN_OPERATIONS: Final[tuple[ColumnOperation, ...]] = get_args(ColumnOperation)


def operations_on(permissions: Permissions, relation: Relation) -> set[str]:
    """Without those that every statement would be refused."""
    operations, guard = set(permissions.on(relation)), permissions.guards.get(relation.oid)
    if permissions.blocked(relation) or (guard and guard.obstacle):
        return set()
    if guard and guard.guarded_source:
        operations.difference_update(ROW_CHANGES)
    if "update" in operations and relation.columns and not allowed_columns(permissions, relation, "update"):
        operations.remove("update")
    return operations


def allowed_columns(permissions: Permissions, relation: Relation, operation: ColumnOperation) -> list[str]:
    if operation == "select":
        guard = permissions.guards.get(relation.oid)
        denied = guard.unlisted | guard.denied if guard else set()
    else:
        denied = set(unwritable(permissions, relation, operation, relation.column_names))
    return [name for name in relation.column_names if name not in denied]
