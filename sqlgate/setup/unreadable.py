"""The tables whose changed rows the gate could not keep, since the role that it logs in as may not read them."""

from collections.abc import Iterator
from typing import Final

from sqlgate.admission.permissions import Permissions, side_effects
from sqlgate.catalog.model import Catalog, Relation
from sqlgate.catalog.privileges import Privileges
from sqlgate.policy.model import Agent
from sqlgate.setup.survey import Survey, tables_of

_WRITES: Final = frozenset({"insert", "update", "delete", "truncate"})


def unreadable_tables(agent: Agent, catalog: Catalog, login: Survey) -> list[Relation]:
    """Of those that the agent may change, the ones on which the role lacks SELECT."""
    return [top for table, top in _changed(agent, catalog) if login.readable.isdisjoint((table.oid, top.oid))]


def row_secured_tables(agent: Agent, catalog: Catalog, login: Survey) -> list[Relation]:
    """Likewise, those whose row security applies to the role. The gate reads none of their rows, whatever it allows."""
    is_secured = Privileges(catalog, login.role).meets_row_security
    return [
        top
        for table, top in _changed(agent, catalog)
        if all(map(is_secured, [way for way in (table, top) if way.oid in login.readable] or [top]))
    ]


def _changed(agent: Agent, catalog: Catalog) -> Iterator[tuple[Relation, Relation]]:
    """Each table whose changed rows are to be kept, with its topmost table, through which a partition can be read."""
    if not agent.needs_rows:
        return
    permissions = Permissions(agent, catalog)
    asked = {table.oid for table, _ in permissions.writes}
    for table in tables_of(catalog):
        if table.kind == "r" and (table.oid in asked or _WRITES & side_effects(agent, permissions.lineage(table))):
            *_, top = table, *catalog.governors(table)
            yield table, top
