"""Turns the policy's `columns` into the columns that each relation of one catalog allows."""

from collections import defaultdict

from sqlgate.catalog.model import Catalog, Relation
from sqlgate.errors import SqlgateError
from sqlgate.policy.model import Agent, ColumnOperation
from sqlgate.policy.names import NamePattern


def matching(catalog: Catalog, pattern: NamePattern) -> list[Relation]:
    found = catalog.relations_in(*pattern.exact_parts)
    return [r for r in found if r.kind in "rpvmf" and not r.is_system and pattern.matches(r.schema, r.name)]


def kin(catalog: Catalog, table: Relation) -> list[Relation]:
    """Every relation through which some of a table's rows can be reached."""
    if not (catalog.is_marked("child", table.oid) or catalog.is_marked("parent", table.oid)):
        return [table]
    family = catalog.reachable(table, "child")
    return list({other.oid: other for member in family for other in catalog.reachable(member, "parent")}.values())


def listed_columns(agent: Agent, catalog: Catalog, operation: ColumnOperation) -> dict[int, set[str]]:
    """By the OID of each relation that a list covers. Raises SqlgateError for a list that does not fit the schema."""
    own: dict[int, set[str]] = defaultdict(set)
    for pattern, lists in agent.columns.items():
        if (names := lists.of(operation)) is None:
            continue
        if not (tables := matching(catalog, pattern)):
            raise SqlgateError(f"`columns` names the table {pattern}, which does not exist")
        if missing := names.difference(*(table.column_names for table in tables)):
            raise SqlgateError(f"`columns` lists {pattern}.{min(missing)} for {operation}, which does not exist")
        for table in tables:
            own[table.oid] |= names
    allowed: dict[int, set[str]] = {}
    for oid, listed in own.items():
        table = catalog.relations[oid]
        for relative in kin(catalog, table):
            # A child's own list can open the columns that its parent lacks.
            added = own.get(relative.oid, set()).difference(table.column_names)
            allowed.setdefault(relative.oid, set(relative.column_names)).intersection_update(listed | added)
    return allowed
