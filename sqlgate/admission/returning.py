"""Adds columns to a write's RETURNING that say which row versions it made and killed. The agent never sees them.

They only spare `rows.search` its queries, so a write goes without them wherever they could change what it does.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Final

from sqlgate.admission.calls import Calls
from sqlgate.admission.pins import full_name, in_ascii
from sqlgate.admission.verdict import Effects
from sqlgate.catalog.model import FIRST_USER_OID, Catalog, Relation, Type
from sqlgate.catalog.privileges import Privileges
from sqlgate.rows.trail import MAX_RETURNED, Returning
from sqlgate.sql.facts import Facts, Kind, RelationUse
from sqlgate.sql.grammar import Node, quote_name, strings
from sqlgate.sql.rewrite import Edit
from sqlgate.sql.source import nodes
from sqlgate.sql.walk import returned

_WRITES: Final = ("InsertStmt", "UpdateStmt", "DeleteStmt", "MergeStmt")
_RETURNS_OLD: Final = 180000
OLD_ROW: Final = "sqlgate.old"
_EQUALS: Final = "OPERATOR(pg_catalog.=)"


def _setting_is(name: str, *values: str) -> str:
    return f"pg_catalog.current_setting('{name}') {_EQUALS} ANY ('{{{','.join(values)}}}')"


# Each holds if that kind of value has the text that it would have under `rows.model.TEXT_SETTINGS`.
_UTF8: Final = f"pg_catalog.pg_client_encoding() {_EQUALS} 'UTF8'"
_DATES: Final = "pg_catalog.starts_with(pg_catalog.current_setting('DateStyle'), 'ISO')"
_ZONE: Final = _setting_is("TimeZone", "UTC", "Etc/UTC", "GMT")
_FLOATS: Final = _setting_is("extra_float_digits", "1", "2", "3")
_INTERVALS: Final = _setting_is("IntervalStyle", "postgres")
_BYTES: Final = _setting_is("bytea_output", "hex")
_BY_NAME: Final = {
    **dict.fromkeys(("int2", "int4", "int8", "numeric", "oid", "uuid", "json", "jsonb", "tsvector"), ()),
    **dict.fromkeys(("date", "time", "timetz", "timestamp"), (_DATES,)),
    **dict.fromkeys(("float4", "float8"), (_FLOATS,)),
    **{"timestamptz": (_DATES, _ZONE), "interval": (_INTERVALS,), "bytea": (_BYTES,)},
}
_ALWAYS_THE_SAME: Final = "ABCEISV"  # the type categories of containers, truth values, enums, addresses, strings, bits


def hidden_returning(calls: Calls, tree: Node, end: int, effects: Effects) -> tuple[Edit, Effects] | None:
    """`end` is where the statement's text ends."""
    agent, catalog, facts = calls.permissions.agent, calls.permissions.catalog, calls.facts
    tree = tree["PrepareStmt"]["query"] if facts.kind is Kind.PREPARE else tree
    if not agent.needs_rows or (command := next((kind for kind in _WRITES if kind in tree), None)) is None:
        return None
    statement = tree[command]
    use, table = next(each for each in calls.relations if each[0].node is statement["relation"])
    privileges = Privileges(catalog, agent.database_role or catalog.defined.role)
    has_row_security = privileges.meets_row_security(table)
    if not (is_ordinary_table(table, catalog) and privileges.may_select(table)) or _is_shadowed(use.alias, use, facts):
        return None
    if has_row_security and not _reads_target(use, table):  # reading a row brings in the policies for SELECT
        return None
    has_both = catalog.version >= _RETURNS_OLD and "options" not in statement.get("returningClause", {})
    has_both = has_both and not any(_is_shadowed(name, None, facts) for name in ("old", "new"))
    alias, conditions = in_ascii(quote_name(use.alias), catalog), _conditions(table, catalog)
    guard = calls.permissions.guards.get(table.oid)
    if agent.functions and ((guard and guard.private) or "select" not in calls.permissions.on(table)):
        conditions = None  # a function could fetch from the portal, and show the agent these columns
    columns = {"old" if command == "DeleteStmt" else "new": _version(alias, conditions)}
    if command == "MergeStmt" or "update" in use.operations:
        if has_both:
            columns = {side: _version(side, conditions) for side in ("old", "new")}
        elif command == "MergeStmt":
            return None
        elif not (has_row_security or agent.max_cost) and (key := _steady_key(table, catalog, statement)):
            columns = {"old": _old_by_key(table, catalog, key, alias, conditions), **columns}
    start = "\n, " if effects.hides_rows or returned(statement) else "\nRETURNING "  # the text may end in a comment
    edit = Edit(end, end, [start + ", ".join(columns.values())], order=9)
    returning = Returning(tuple(columns), tuple(table.column_names))
    return edit, replace(effects, hides_rows=not returned(statement), returning=returning)


def is_ordinary_table(table: Relation, catalog: Catalog) -> bool:
    has_rules = any(part.startswith("rule ") for _, part, _, _ in catalog.entry(table.oid).parts)
    return not (has_rules or table.temporary or table.is_system) and all(
        each.kind in "rp"
        and not (
            each.access_method or catalog.is_marked("chunk", each.oid) or catalog.is_marked("distributed", each.oid)
        )
        for each in catalog.reachable(table, "child")
    )


def _is_shadowed(name: str, by_itself: RelationUse | None, facts: Facts) -> bool:
    """Whether the name could mean another of the statement's FROM items."""
    target = by_itself.statement if by_itself else None
    others = (use for use in facts.relations if use is not by_itself and (target is None or use.statement is target))
    return name in facts.aliases or name == "excluded" or any(use.alias == name for use in others)


def _reads_target(use: RelationUse, table: Relation) -> bool:
    statement = use.statement or {}
    is_alone = not {"fromClause", "usingClause", "sourceRelation"} & statement.keys()
    clauses = [statement.get("whereClause"), statement.get("returningClause")]
    for reference in nodes(clauses, "ColumnRef", skip=("SubLink",)):
        *qualifiers, name = strings(reference["fields"])
        if (qualifiers == [use.alias] or (is_alone and not qualifiers)) and name in ("*", *table.column_names):
            return True
    return False


def _conditions(table: Relation, catalog: Catalog) -> list[str] | None:
    """None if the session can never be known to give the row's text as it is kept."""
    types = [catalog.types[oid] for oid in catalog.types_within(column.type for column in table.columns)]
    if catalog.built_in.encoding != "UTF8" or any(each.name == "money" or each.name[:3] == "reg" for each in types):
        return None
    return [_UTF8, *sorted({condition for each in types for condition in _conditions_of(each)})]


def _conditions_of(kind: Type) -> Iterable[str]:
    if kind.base or kind.category in _ALWAYS_THE_SAME:
        return ()
    everything = (_DATES, _ZONE, _FLOATS, _INTERVALS, _BYTES)
    return _BY_NAME.get(kind.name, everything) if kind.oid < FIRST_USER_OID else everything


def _version(row: str, conditions: list[str] | None) -> str:
    """See `rows.trail.versions_in`."""
    text = f", CASE WHEN {' AND '.join(conditions)} THEN {row}.* END" if conditions else ""
    return f"pg_catalog.left(pg_catalog.concat({row}.tableoid, ' ', {row}.ctid, ' '{text}), {MAX_RETURNED})"


def _steady_key(table: Relation, catalog: Catalog, statement: Node) -> list[str]:
    """The primary key, if the statement leaves it alone and one probe of its index finds a row."""
    names = catalog.linked_columns("key", table, table)
    key = [column for column in table.columns if column.name in names]
    assignments = statement.get("onConflictClause", statement).get("targetList", ())
    assigned = {item["ResTarget"]["name"] for item in assignments}
    has_plain_equality = all(
        (kind := catalog.base_type(column.type)).oid < FIRST_USER_OID or kind.category == "E" for column in key
    )
    is_steady = not any(column.generated or column.name in assigned for column in key)
    return names if is_steady and has_plain_equality and not catalog.linked("child", table) else []


def _old_by_key(table: Relation, catalog: Catalog, key: list[str], alias: str, conditions: list[str] | None) -> str:
    """A subquery still sees the table as it was. If this statement has locked the row with that key, it replaced it."""
    old, names = quote_name(OLD_ROW), (in_ascii(quote_name(name), catalog) for name in key)
    same = "".join(f"{old}.{name} {_EQUALS} {alias}.{name} AND " for name in names)
    return (
        f"(SELECT {_version(old, conditions)} FROM ONLY {full_name(table, catalog)} AS {old}"
        f" WHERE {same}{old}.xmax {_EQUALS} {alias}.xmin LIMIT 1)"
    )
