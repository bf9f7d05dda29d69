"""The `schema` tool. `SHOW sqlgate.policy` says what may be used, and the catalog adds types, keys and comments."""

import json
from typing import Any, Final

import asyncpg

from sqlgate.mcp.connection import GateClient, TextConnection, ToolError
from sqlgate.mcp.rendering import MAX_ANSWER, one_line, quoted, within
from sqlgate.mcp.running import error_line
from sqlgate.mcp.search import Table, in_schema, named, ranked

Json = dict[str, Any]

_DESCRIBED: Final = 5  # of the tables that a search finds
_SMALL_SCHEMA: Final = 12  # tables, which are described without a search
_MAX_LIST: Final = 8_000  # characters
_MAX_SHORT_LIST: Final = 1_000
_MAX_COMMENT: Final = 300
_KINDS: Final = {"v": "view", "m": "materialized view", "f": "foreign table", "p": "partitioned table"}

_TABLES: Final = """
SELECT coalesce(json_agg(json_build_array(c.oid::int8, n.nspname || '.' || c.relname, c.oid::regclass::text,
                                          coalesce(left(d.description, 300), ''))), '[]')
FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace
LEFT JOIN pg_catalog.pg_description d
    ON d.objoid = c.oid AND d.classoid = 'pg_catalog.pg_class'::regclass AND d.objsubid = 0
WHERE c.relkind IN ('r', 'p', 'v', 'm', 'f') AND n.nspname NOT IN ('pg_catalog', 'information_schema')"""

_DETAILS: Final = """
SELECT coalesce(json_object_agg(c.oid, json_build_object(
    'kind', c.relkind, 'rows', c.reltuples::int8, 'comment', obj_description(c.oid, 'pg_class'),
    'columns', (
        SELECT json_agg(json_build_object(
            'name', a.attname, 'spelling', quote_ident(a.attname), 'type', format_type(a.atttypid, a.atttypmod),
            'not_null', a.attnotnull, 'has_default', a.atthasdef OR a.attidentity <> '',
            'is_generated', a.attgenerated <> '' OR a.attidentity = 'a', 'comment', col_description(c.oid, a.attnum),
            'labels', (SELECT json_agg(e.enumlabel ORDER BY e.enumsortorder)
                       FROM pg_catalog.pg_enum e WHERE e.enumtypid = a.atttypid)) ORDER BY a.attnum)
        FROM pg_catalog.pg_attribute a WHERE a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped),
    'constraints', (
        SELECT json_agg(pg_get_constraintdef(k.oid, true) ORDER BY k.contype DESC, k.conname)
        FROM pg_catalog.pg_constraint k
        WHERE k.conrelid = c.oid AND k.contype IN ('p', 'u', 'f', 'c') AND k.conparentid = 0),
    'referrers', (
        SELECT json_agg(DISTINCT k.conrelid::regclass::text)
        FROM pg_catalog.pg_constraint k WHERE k.confrelid = c.oid AND k.conparentid = 0))), '{{}}')
FROM pg_catalog.pg_class c WHERE c.oid = ANY ('{{{oids}}}'::oid[])"""


async def schema(gate: GateClient, search: str) -> str:
    try:
        async with gate.transaction("BEGIN READ ONLY", []) as connection:
            policy = json.loads(await connection.value("SHOW sqlgate.policy"))
            tables = _usable(policy, json.loads(await connection.value(_TABLES)))
            if search.strip(" *%"):
                return "\n".join(await _found(connection, policy, tables, search))
            return "\n".join(await _overview(connection, policy, tables))
    except asyncpg.UndefinedObjectError:
        raise ToolError("SQLGATE_URL does not lead to a sqlgate gate. Tell the user.") from None
    except asyncpg.PostgresError as error:
        raise ToolError(error_line(error)) from None


def _usable(policy: Json, listed: list[list[Any]]) -> list[Table]:
    tables = []
    for oid, full_name, name, comment in listed:
        if rights := policy["tables"].get(full_name):
            columns = {column for each in rights.get("columns", {}).values() for column in each}
            tables.append(Table(oid, full_name, name, comment, sorted(columns)))
    return sorted(tables, key=lambda table: table.full_name)


async def _overview(connection: TextConnection, policy: Json, tables: list[Table]) -> list[str]:
    lines = await _listed(connection, policy, tables, _MAX_LIST) or ["The policy allows no table."]
    rest = {key: value for key, value in policy.items() if key != "tables" and value}
    return [*lines, f"policy: {one_line(json.dumps(rest, separators=(',', ':')), _MAX_LIST)}"]


async def _listed(connection: TextConnection, policy: Json, tables: list[Table], room: int) -> list[str]:
    """A few tables in full, or else names, grouped by their schema and by what may be done to them."""
    if len(tables) <= _SMALL_SCHEMA:
        return await _described(connection, policy, tables)
    groups: dict[tuple[str, str], list[str]] = {}
    for table in tables:
        operations = ", ".join(policy["tables"][table.full_name]["operations"]) or "blocked"
        prefix = "" if table.name.startswith('"') else table.name[: table.name.find(".") + 1]
        groups.setdefault((prefix, operations), []).append(one_line(table.name.removeprefix(prefix)))
    lines = [f"{len(tables)} tables and views. Search by name or topic for their columns."]
    for done, ((prefix, operations), names) in enumerate(sorted(groups.items(), key=lambda pair: len(pair[1]))):
        share = room // (len(groups) - done)
        if len(", ".join(names)) > share:
            names.sort(key=len)  # the main tables have the short names
        listed = ", ".join(within(names, share, "tables"))
        lines.append(f"{prefix}* [{operations}]: {listed}" if prefix else f"[{operations}]: {listed}")
        room -= len(listed)
    return within(lines, MAX_ANSWER, "groups of tables")


async def _found(connection: TextConnection, policy: Json, tables: list[Table], search: str) -> list[str]:
    exact = named(tables, search)
    if not exact and (members := in_schema(tables, search)):
        return await _listed(connection, policy, members, 2 * _MAX_LIST)
    likeliest, matches = ranked(tables, search)
    best = exact or likeliest[:_DESCRIBED]
    if not best:
        return ["No table, column or comment that you may use matches. With no search, schema lists every table."]
    lines = await _described(connection, policy, best)
    if others := [one_line(table.name) for table in matches if table not in best]:
        lines.append(f"Other matches: {', '.join(within(others, _MAX_SHORT_LIST // 2, 'tables'))}")
    return lines


async def _described(connection: TextConnection, policy: Json, tables: list[Table]) -> list[str]:
    details = json.loads(await connection.value(_DETAILS.format(oids=",".join(str(each.oid) for each in tables))))
    texts = [
        "\n".join(_table(table, policy["tables"][table.full_name], details[str(table.oid)]))
        for table in tables
        if str(table.oid) in details
    ]
    return within(texts, MAX_ANSWER, "tables; name fewer")


def _table(table: Table, rights: Json, details: Json) -> list[str]:
    if "blocked" in rights:
        return [f"{one_line(table.name)} is blocked: {one_line(rights['blocked'], _MAX_SHORT_LIST)}"]
    facts = [_KINDS.get(details["kind"], "table")]
    if rights.get("row_filter"):
        facts.append("only some rows are visible")
    elif (details["rows"] or 0) > 0:
        facts.append(f"about {details['rows']} rows")
    title = f"{one_line(table.name)} ({', '.join(facts)}) [{', '.join(rights['operations'])}]"
    columns = [_column(column, rights) for column in details["columns"] or () if column["name"] in table.columns]
    rules = [one_line(text, _MAX_SHORT_LIST) for text in details["constraints"] or () if text]
    rules += [f"policy check: {one_line(text, _MAX_SHORT_LIST)}" for text in rights.get("checks", ()) if text]
    if referrers := [one_line(name) for name in details["referrers"] or ()]:
        rules.append(f"referenced by: {', '.join(within(referrers, _MAX_SHORT_LIST // 2, 'tables'))}")
    body = within(columns, MAX_ANSWER * 6 // 10, "columns; see information_schema.columns")
    body += within(rules, MAX_ANSWER // 10, "constraints")
    return [title + _comment(details["comment"]), *(f" {line}" for line in body)]


def _column(column: Json, rights: Json) -> str:
    name = column["name"]
    words = [one_line(column["spelling"]), one_line(column["type"]).replace("timestamp with time zone", "timestamptz")]
    if labels := [quoted(label) for label in column["labels"] or ()]:
        words.append(f"enum({','.join(within(labels, _MAX_SHORT_LIST // 2, 'labels'))})")
    if column["not_null"]:
        words.append("not null")
    if column["has_default"] and "insert" in rights["operations"]:
        words.append("generated" if column["is_generated"] else "has default")
    if mask := rights.get("masks", {}).get(name):
        words.append(f"masked:{mask}")
    if denied := [operation for operation, names in rights["columns"].items() if name not in names]:
        words.append(f"no {'/'.join(denied)}")
    return " ".join(words) + _comment(column["comment"])


def _comment(text: str | None) -> str:
    return f" -- {quoted(text, _MAX_COMMENT)}" if text else ""
