"""Judges the columns that a write assigns, by the policy's insert and update lists and its masks."""

from collections import defaultdict
from collections.abc import Iterator

from sqlgate.admission.permissions import Permissions
from sqlgate.admission.privacy.view_filters import ViewQuery
from sqlgate.catalog.model import Catalog, Relation
from sqlgate.errors import Refusal
from sqlgate.policy.model import ColumnOperation
from sqlgate.sql.facts import RelationUse
from sqlgate.sql.grammar import Node, strings
from sqlgate.sql.source import nodes


def check_written_columns(permissions: Permissions, use: RelationUse, relation: Relation) -> None:
    statement = use.statement or {}
    merges = [item["MergeWhenClause"] for item in statement.get("mergeWhenClauses", ())]
    updates = [
        statement,
        statement.get("onConflictClause", {}),
        *(m for m in merges if m["commandType"] == "CMD_UPDATE"),
    ]
    updated = [name for clause in updates for name in _names(clause.get("targetList", []))]
    _check(permissions, use, relation, "update", updated)
    if "insert" in use.operations:
        for listed, rows in _inserts(statement, merges):
            columns = listed or _by_position(permissions, use, relation, rows)
            given = [name for n, name in enumerate(columns) if rows is None or not all(_is_default(r, n) for r in rows)]
            _check(permissions, use, relation, "insert", given)


def columns_given(insert: Node, relation: Relation) -> Iterator[str]:
    """Those to which every row of an INSERT is sure to give a value of its own."""
    for listed, rows in _inserts(insert, []):
        columns = listed or relation.column_names[: len(rows[0]) if rows else 0]
        yield from (name for n, name in enumerate(columns) if not any(_is_default(row, n) for row in rows or ()))


def _names(targets: list[Node]) -> list[str]:
    return [target["ResTarget"]["name"] for target in targets]


def _is_default(row: list[Node], position: int) -> bool:
    return position < len(row) and "SetToDefault" in row[position]


def _inserts(statement: Node, merges: list[Node]) -> Iterator[tuple[list[str], list[list[Node]] | None]]:
    """Each column list, with the rows of values where their width is known."""
    if merges:
        for clause in (clause for clause in merges if clause["commandType"] == "CMD_INSERT"):
            yield _names(clause.get("targetList", [])), _of_known_width([clause.get("values", [])])
    elif statement.get("is_from"):
        yield strings(statement.get("attlist", [])), None
    elif select := statement.get("selectStmt", {}).get("SelectStmt"):
        rows = [row["List"]["items"] for row in select.get("valuesLists", ())]
        outputs = [target["ResTarget"]["val"] for target in select.get("targetList", ())]
        yield _names(statement.get("cols", [])), _of_known_width(rows or [outputs]) if rows or outputs else None


def _of_known_width(rows: list[list[Node]]) -> list[list[Node]] | None:
    return None if any(True for _ in nodes(rows, "A_Star", skip=("subselect",))) else rows


def _by_position(
    permissions: Permissions, use: RelationUse, relation: Relation, rows: list[list[Node]] | None
) -> list[str]:
    """The server counts the columns that the agent cannot see, and those added since the catalog was read."""
    columns = relation.column_names[: None if rows is None else len(rows[0])]
    guard = permissions.guards.get(relation.oid)
    may_be_later = rows is None or len(rows[0]) > len(columns)
    if (guard and guard.unlisted.intersection(columns)) or (may_be_later and relation.oid in permissions.insertable):
        raise Refusal("column", f"permission denied: insert into all columns of {use.name}; name the columns to fill")
    return columns


def _check(
    permissions: Permissions, use: RelationUse, relation: Relation, operation: ColumnOperation, columns: list[str]
) -> None:
    if denied := unwritable(permissions, relation, operation, columns):
        message = f"permission denied: {operation} on column {', '.join(denied)} of {use.name}"
        hint = "The owner can list it under `columns` in the policy. A masked column is updatable only if listed."
        raise Refusal("column", f"{message}; leave it out of the statement", hint, position=use.node.get("location"))


def unwritable(
    permissions: Permissions, relation: Relation, operation: ColumnOperation, columns: list[str]
) -> list[str]:
    """Those of these columns that the relation's own rules deny, or those of a table under it."""
    lists, catalog = permissions.updatable if operation == "update" else permissions.insertable, permissions.catalog
    guard = permissions.guards.get(relation.oid)
    if relation.oid in lists:
        denied = set(columns) - lists[relation.oid]
    else:
        denied = set(guard.kinds) if guard and operation == "update" else set()
    for table in catalog.linked("source", relation) if columns and not denied.issuperset(columns) else ():
        if closed := unwritable(permissions, table, operation, catalog.columns_read_by(relation, table)):
            origins = _origins(relation, catalog)
            denied.update(columns if origins is None else (own for name in closed for own in origins[table.oid, name]))
    return [name for name in columns if name in denied]


def _origins(view: Relation, catalog: Catalog) -> dict[tuple[int, str], list[str]] | None:
    """The view's columns that write each column of its table. None unless Postgres itself turns it into that write."""
    query = ViewQuery.of(view, catalog) if not catalog.bound_to(view.oid) else None  # a trigger could write any
    select = query.tree.get("SelectStmt", {}) if query else {}
    item, *others = select.get("fromClause") or [{}]
    table = next((table for use, table in query.relations if use.node is item.get("RangeVar")), None) if query else None
    if not table or others or "colnames" in item["RangeVar"].get("alias", {}):
        return None
    origins = defaultdict(list)
    for own, target in zip(view.column_names, select.get("targetList", ()), strict=False):
        for name in strings(target["ResTarget"]["val"].get("ColumnRef", {}).get("fields", []))[-1:]:
            origins[table.oid, name].append(own)
    return origins
