"""Turns the policy's `columns` into the columns that each relation of one catalog allows."""

from collections import defaultdict
from typing import NamedTuple

from sqlgate.catalog.model import Catalog, Relation
from sqlgate.policy.model import Agent, ColumnOperation
from sqlgate.policy.names import NamePattern


class Misfit(NamedTuple):
    """A rule that does not fit the schema."""

    about: NamePattern | int
    """The tables that it names, or the OID of the one among them that it fails on."""
    rule: str
    """For the agent, so it names nothing but the kind of rule and a masked column."""
    problem: str
    """For the owner."""


def matching(catalog: Catalog, pattern: NamePattern) -> list[Relation]:
    found = catalog.relations_in(*pattern.exact_parts)
    return [r for r in found if r.kind in "rpvmf" and not r.is_system and pattern.matches(r.schema, r.name)]


def kin(catalog: Catalog, table: Relation) -> list[Relation]:
    """Every relation through which some of a table's rows can be reached."""
    if not (catalog.is_marked("child", table.oid) or catalog.is_marked("parent", table.oid)):
        return [table]
    family = catalog.reachable(table, "child")
    return list({other.oid: other for member in family for other in catalog.reachable(member, "parent")}.values())


def listed_columns(
    agent: Agent, catalog: Catalog, operation: ColumnOperation, misfits: list[Misfit]
) -> dict[int, set[str]]:
    """By the OID of each relation that a list covers. Adds to `misfits`."""
    own: dict[int, set[str]] = defaultdict(set)
    for pattern, lists in agent.columns.items():
        if (names := lists.of(operation)) is None:
            continue
        if not (tables := matching(catalog, pattern)):
            misfits.append(Misfit(pattern, "column list", f"`columns` names the table {pattern}, which does not exist"))
        elif missing := names.difference(*(table.column_names for table in tables)):
            problem = f"`columns` lists {pattern}.{min(missing)} for {operation}, which does not exist"
            misfits.append(Misfit(pattern, "column list", problem))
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
