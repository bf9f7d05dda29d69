"""Keeps a migration from showing what masks, column lists and row filters hide.

What it stores is not rewritten, since the application will use it too. So it may not compute with a hidden value.
"""

from sqlgate.admission.calls import Resolved
from sqlgate.admission.permissions import Permissions
from sqlgate.admission.privacy.guard import Guard, unsafe
from sqlgate.catalog.model import Relation
from sqlgate.sql.facts import Facts, Mention, SchemaChange
from sqlgate.sql.grammar import Node
from sqlgate.sql.source import nodes

_ASK = "Ask the owner to make it."
_RENAMING = ("colnames", "aliascolnames", "isNatural")


def check_view(permissions: Permissions, change: SchemaChange, facts: Facts, relations: Resolved) -> None:
    """A view may pass a masked column on as it is, since the mask then follows it to the view."""
    for use, relation in relations:
        if relation.is_system:
            raise unsafe(f"a view of {relation.full_name}", "Query the catalog itself.")
        if not (guard := permissions.guards.get(relation.oid)):
            continue
        if guard.conditions or guard.fenced or guard.obstacle:
            raise unsafe(f"a view of {relation.full_name}, which has a row filter or cannot be read,", _ASK)
        if change.runs_query:
            raise unsafe(f"a materialized view of {relation.full_name}, which has masks,", _ASK)
        query = change.node["query"]
        used = [m for m in facts.mentions if m.name in (*guard.masks, "*", use.alias)]
        used += [m for m in facts.mentions if m.qualifier == use.alias and m.name not in (*relation.column_names, "*")]
        shown = [name for name in _plain_outputs(query) if name == "*" or name in guard.masks]
        is_hidden = any(m.name in (*guard.unlisted, *guard.denied) for m in used)
        if is_hidden or len(used) > len(shown) or any(any(nodes(query, key)) for key in _RENAMING):
            hint = "Select masked columns by name and as they are, or leave them out."
            raise unsafe(f"a view that computes with a masked column of {relation.full_name}", hint)


def _plain_outputs(query: Node) -> list[str]:
    values = (item["ResTarget"]["val"] for item in query["SelectStmt"].get("targetList", ()))
    fields = (value["ColumnRef"]["fields"][-1] for value in values if "ColumnRef" in value)
    return [field["String"]["sval"] if "String" in field else "*" for field in fields]


def guard_on(permissions: Permissions, relation: Relation) -> Guard | None:
    """Of the relation, or of one whose rows a change to it reaches."""
    catalog = permissions.catalog
    for table in (*catalog.governors(relation), *catalog.reachable(relation, "child")):
        if table.oid in permissions.guards or table.oid in permissions.insertable or table.oid in permissions.updatable:
            return permissions.guards.get(table.oid) or Guard(table)
    return None


def _listed(change: SchemaChange, key: str) -> set[str]:
    return {item["sval"] for item in nodes(list(nodes(change.node, key)), "String")}


def check_reference(permissions: Permissions, change: SchemaChange, table: Relation) -> None:
    """A foreign key tells which values of its target exist."""
    guard = permissions.guards.get(table.oid)
    keys = _listed(change, "pk_attrs") | {*permissions.catalog.linked_columns("key", table, table)}
    if guard and (guard.conditions or guard.fenced or not keys or not keys.isdisjoint(guard.masks)):
        raise unsafe(f"a foreign key to {table.full_name}, which has a row filter or a masked key,", _ASK)


def tests_hidden_values(guard: Guard, changed: Relation, change: SchemaChange, mentions: list[Mention]) -> bool:
    """Whether its success could tell something of them. Raises if it could tell them outright."""
    table, hidden = guard.relation, guard.masks.keys()
    # Under a new name, a column would shed a mask that it has by a glob.
    renames_hidden = change.statement == "RenameStmt" and change.node.get("subname") in hidden
    # An index or a sequence goes by its table's rules, under any name.
    moves_rows = (change.moves or change.attaches) and changed.kind not in "iIS"
    if moves_rows or change.parents or change.replaces or renames_hidden:
        raise unsafe(f"this schema change to {table.full_name}", _ASK)
    is_filtered = bool(guard.conditions or guard.fenced)
    # What is not one of its open columns may be the whole row, as in `t` or `t.to_json`.
    added = {each["colname"] for each in nodes(change.node, "ColumnDef") if "colname" in each}
    is_own = change.statement in ("AlterTableStmt", "IndexStmt", "CreateStatsStmt")
    may_be_row = is_own and any(m.qualifier and m.name not in (*table.column_names, *added) for m in mentions)
    if hidden and (may_be_row or any(mention.name in (*hidden, "*", table.name) for mention in mentions)):
        raise unsafe(f"an expression on a masked column of {table.full_name}", _ASK)
    named: set[object] = {name for name in nodes(change.node, "name") if isinstance(name, str)}
    named |= _listed(change, "keys") | _listed(change, "fk_attrs")
    may_reveal = change.reads_rows or change.statement == "IndexStmt"
    return (may_reveal and not named.isdisjoint(hidden)) or (is_filtered and change.reads_rows)
