"""Keeps an index that holds a hidden column from putting rows in that column's order."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from sqlgate.admission.privacy.guard import Guard
from sqlgate.catalog.model import Catalog, Relation
from sqlgate.sql.facts import Facts, RelationUse
from sqlgate.sql.grammar import strings
from sqlgate.sql.source import nodes
from sqlgate.sql.walk import from_items


class IndexOrder(NamedTuple):
    """What the subquery in a table's place must do."""

    visits_table: bool = False
    """No index-only scan, which the planner may choose with no condition at all."""
    unindexed: Collection[str] = ()
    """Columns to hide from the planner."""
    sorts: bool = False
    """Rows leave in their physical order, whichever index found them."""


def revealing_columns(guard: Guard, catalog: Catalog) -> set[str]:
    """The readable columns through which a query could scan an index that has a hidden one."""
    found: set[str] = set()
    for columns in _hidden_indexes(guard, catalog):
        found |= columns.intersection(guard.shown) - guard.masks.keys()
    return found


def shares_an_index(guard: Guard, column: str, catalog: Catalog) -> bool:
    """Whether a search on this hidden column could give its rows in the order of another."""
    return any(column in each and len(each & guard.masks.keys()) > 1 for each in _hidden_indexes(guard, catalog))


def _hidden_indexes(guard: Guard, catalog: Catalog) -> list[set[str]]:
    indexed = (
        set(catalog.linked_columns("indexed", index, table))
        for table in catalog.reachable(guard.relation, "child")
        for index in catalog.linked("owned", table)
    )
    return [columns for columns in indexed if not columns.isdisjoint(guard.masks)]


def index_order(guard: Guard, catalog: Catalog, searched: set[str], equated: set[str]) -> IndexOrder:
    """The statement filters, joins, groups or sorts by the `searched` columns, and requires some to equal a value."""
    if guard.relation.is_system or not _hidden_indexes(guard, catalog):
        return IndexOrder()
    revealing = revealing_columns(guard, catalog)
    key = set(catalog.linked_columns("key", guard.relation, guard.relation))
    used = revealing & searched
    if not (revealing and guard.conditions) and key and key <= equated - used:
        return IndexOrder(visits_table=True, unindexed=used)  # a sort would keep a join from using the key
    return IndexOrder(visits_table=True, sorts=bool(used or (revealing and guard.conditions)))


def has_total_order(use: RelationUse, key: set[str], facts: Facts, catalog: Catalog) -> bool:
    """Whether its query sorts by the table's whole key, and has nothing that sees the rows before that."""
    select = use.statement or {}
    items = [node for _, node in from_items(select.get("fromClause", []))]
    is_renamed = "colnames" in use.node.get("alias", {}) or any("alias" in join for join in nodes(select, "JoinExpr"))
    if not key or is_renamed or not any(node is use.node for node in items) or any(nodes(select, "GroupingSet")):
        return False
    functions = (function for call in facts.calls for function in catalog.overloads(call.name, catalog.any_path))
    if any("over" in call for call in nodes(select, "FuncCall")) or any(f.volatility == "v" for f in functions):
        return False
    labels = {target["ResTarget"].get("name") for target in select.get("targetList", ())}
    keys = (item["SortBy"]["node"].get("ColumnRef", {}).get("fields", []) for item in select.get("sortClause", ()))
    return key <= {
        parts[-1]
        for parts in map(strings, keys)
        if parts[:-1] == [use.alias] or (len(parts) == len(items) == 1 and parts[0] not in labels)
    }


def is_revealing_view(view: Relation, guards: Mapping[int, Guard], catalog: Catalog) -> bool:
    """Whether it, or a filter, reads a column through which it could scan an index that has a hidden one."""

    def steering(reader: Relation, guard: Guard) -> list[str]:
        return guard.shown if guard.conditions else catalog.columns_read_by(reader, guard.relation)

    return any(
        not revealing_columns(guards[table.oid], catalog).isdisjoint(steering(reader, guards[table.oid]))
        for reader in catalog.reachable(view, "source")
        if reader.kind == "v"
        for table in catalog.linked("source", reader)
        if table.oid in guards
    )
