"""The tables whose changed rows the gate could not keep, since the role that it logs in as may not read them."""

from typing import Final

from sqlgate.admission.permissions import Permissions, side_effects
from sqlgate.catalog.model import Catalog, Relation
from sqlgate.policy.model import Agent
from sqlgate.setup.survey import Survey, tables_of

_WRITES: Final = frozenset({"insert", "update", "delete", "truncate"})


def unreadable_tables(agent: Agent, catalog: Catalog, login: Survey) -> list[Relation]:
    """Of those that the agent may change. A partition is read through its topmost table, which is given for it."""
    if not agent.needs_rows:
        return []
    permissions, found = Permissions(agent, catalog), dict[int, Relation]()
    asked = {table.oid for table, _ in permissions.writes}
    for table in tables_of(catalog):
        if table.kind == "r" and (table.oid in asked or _WRITES & side_effects(agent, permissions.lineage(table))):
            *_, top = table, *catalog.governors(table)
            if login.readable.isdisjoint((table.oid, top.oid)):
                found[top.oid] = top
    return list(found.values())
