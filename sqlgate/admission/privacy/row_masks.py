"""Works out what an agent's policy hides in the rows that a transaction changed."""

from typing import Final
from weakref import WeakKeyDictionary

from sqlgate.admission.permissions import Permissions, side_effects
from sqlgate.admission.privacy.column_lists import kin, matching
from sqlgate.catalog.model import Catalog, Relation
from sqlgate.catalog.privileges import Privileges
from sqlgate.rows.masking import TableMasks, masks_of
from sqlgate.rows.model import ChangedRows
from sqlgate.rows.packing import KeptRows

_KNOWN: Final = WeakKeyDictionary[Permissions, dict[int, TableMasks]]()


def with_masks(rows: ChangedRows, permissions: Permissions, before: Catalog | None = None) -> KeptRows:
    """`before` is the catalog at the transaction's start, which still has the tables and columns that it dropped."""
    earlier, tables = None, {}
    for table in rows.tables:
        source = permissions
        if before and (table.dropped or table.dropped_columns):
            source = earlier = earlier or Permissions(permissions.agent, before)
        if masks := masks_on(source, table.oid):
            tables[table.oid] = masks
    return KeptRows(rows, masks_of(permissions.agent, tables))


def masks_on(permissions: Permissions, oid: int) -> TableMasks | None:
    known = _KNOWN.get(permissions) or _KNOWN.setdefault(permissions, {})
    if oid not in known and (table := permissions.catalog.relations.get(oid)) and not permissions.blocked(table):
        known[oid] = _table_masks(permissions, table)
    return known.get(oid)


def _table_masks(permissions: Permissions, table: Relation) -> TableMasks:
    catalog, guard = permissions.catalog, permissions.guards.get(table.oid)
    family, is_readable = kin(catalog, table), "select" in permissions.on(table)
    if not is_readable and _is_behind_masked_view(permissions, family):
        return TableMasks()
    # The gate finds rows under its own role, which may see more than the agent's.
    role = Privileges(catalog, permissions.agent.database_role or catalog.defined.role)
    # Without side effects, a filtered table changes only by rows that passed its filter.
    is_unchecked = bool(guard and guard.fenced) and any(
        side_effects(permissions.agent, permissions.lineage(other)) for other in family
    )
    return TableMasks(
        shown=tuple([name for name in guard.shown if name not in guard.denied] if guard else table.column_names),
        masks=dict(guard.kinds) if guard else {},
        is_readable=is_readable and role.may_select(table),
        has_hidden_rows=is_unchecked or any(map(role.meets_row_security, family)),
        may_hold_copies=not is_readable and _is_written_by_code(permissions, family),
        ancestors=permissions.lineage(table)[1:],
        generated={column.name: catalog.generated_from(table, column) for column in table.columns if column.generated},
    )


def _is_behind_masked_view(permissions: Permissions, family: list[Relation]) -> bool:
    """A rule that names a view does not say which of its table's columns it hides."""
    agent, catalog, oids = permissions.agent, permissions.catalog, {table.oid for table in family}
    listed = (pattern for pattern, lists in agent.columns.items() if lists.select is not None)
    named = (each for pattern in {*listed, *(key[0] for key in agent.masks)} for each in matching(catalog, pattern))
    return any(other.oid in oids for view in named if view.kind == "v" for other in catalog.reachable(view, "source"))


def _is_written_by_code(permissions: Permissions, family: list[Relation]) -> bool:
    catalog, names, oids = permissions.catalog, {table.name for table in family}, {table.oid for table in family}
    if any(each.is_dynamic or not names.isdisjoint((*each.bare, *each.qualified)) for each in permissions.routines):
        return True
    return any(not oids.isdisjoint(catalog.bound_to(oid)) for oid in catalog.marked("runs") if oid not in oids)
