"""Finds the place in a statement's text where a counter sees each row or id, and changes nothing that is stored."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Final

from sqlgate.admission.row_guards import RowGuard
from sqlgate.errors import Refusal
from sqlgate.sql.facts import Call, RelationUse
from sqlgate.sql.grammar import Node, strings
from sqlgate.sql.rewrite import Edit, Span
from sqlgate.sql.source import OPEN, Source, nodes

RETURNS_SETS: Final = re.compile(
    r"generate_(series|subscripts)|unnest|(string|regexp_split)_to_table|regexp_matches|aclexplode|_pg_expandarray"
    r"|jsonb?_((array_elements|each)(_text)?|object_keys|path_query(_tz)?|(populate|to)_recordset)"
    r"|ts_(debug|parse|token_type)|(pg|txid)_snapshot_xip"
    r"|pg_(options_to_table|partition_(ancestors|tree)|timezone_\w+|available_extension\w+|extension_update_paths"
    r"|get_(keywords|catalog_foreign_keys|publication_tables|wait_events)|listening_channels|lock_status"
    r"|tablespace_databases|stat_get_(io|slru|subscription|progress_info|recovery_prefetch|wal_senders))"
    r"|skeys|svals|each|normal_rand|st_(dump\w*|subdivide|(square|hexagon)grid|tile|pixelas\w+s|histogram|quantile)"
)
"""Of the functions that need no listing."""
_BARE_VALUES: Final = {"PARAM", "SCONST", "USCONST", "ICONST", "FCONST", "NULL_P"}
_LAST: Final = 1  # of the edits at one position


def in_call(source: Source, call: Call, guard: RowGuard) -> Iterator[Edit]:
    """Inside the brackets, so that the result's column keeps its name."""
    opening = source.after_name(source.at(call.position))
    closing = source.after_group(opening) - 1
    yield Edit(*source.span(opening, opening + 1), [f"(CASE WHEN {guard.check()} THEN ("])
    yield Edit(*source.span(closing, closing + 1), [")::pg_catalog.regclass END)"])


def in_copy(source: Source, use: RelationUse, guard: RowGuard) -> Iterator[Edit]:
    where = source.find(source.relation(use.node)[1], ("WHERE",))
    return _add_condition(source, where, source.find(where, ()), "WHERE", guard.check())


def in_insert(source: Source, use: RelationUse, guard: RowGuard) -> Iterator[Edit]:
    """Nothing for rows that the text spells out. Raises if a query has no place for a counter."""
    statement = use.statement or {}
    if "mergeWhenClauses" in statement:
        yield from _in_merge(source, use, guard.check())
    elif query := statement.get("selectStmt", {}).get("SelectStmt"):
        rows = query.get("valuesLists", ())
        if not rows or (len(rows) == 1 and returns_set(rows)):
            yield from _in_query(source, use, query, guard)


def _no_place(hint: str) -> Refusal:
    return Refusal("insert.form", "permission denied: this form of INSERT cannot be stopped at its limit", hint)


def _add_condition(source: Source, keyword: int, after: int, word: str, check: str) -> Iterator[Edit]:
    """The check counts only what the agent's own condition, from `keyword` to `after`, lets through."""
    end = source.end_of(after)
    if keyword < after:
        yield Edit(source.end_of(keyword + 1), source.end_of(keyword + 1), [" CASE WHEN ("], -_LAST)
        yield Edit(end, end, [f") THEN {check} ELSE false END"], _LAST)
    else:
        yield Edit(end, end, [f" {word} {check}"], _LAST)


def _in_merge(source: Source, use: RelationUse, check: str) -> Iterator[Edit]:
    index = source.relation(use.node)[1]
    while source.name(index := source.find(index + 1, ("WHEN",))) == "WHEN":
        if (source.name(index + 1), source.name(index + 2)) != ("NOT", "MATCHED"):
            continue
        then = index
        while source.name(then := source.find(then + 1, ("THEN",))) == "THEN":
            if source.name(then + 1) in ("INSERT", "UPDATE", "DELETE_P", "DO"):  # or else it is a CASE's
                break
        if source.name(then + 1) == "INSERT":
            yield from _add_condition(source, min(source.find(index, ("AND",)), then), then, "AND", check)


def _in_query(source: Source, use: RelationUse, query: Node, guard: RowGuard) -> Iterator[Edit]:
    statement = use.statement or {}
    first = source.relation(use.node)[1]
    first = source.after_word(first + 1) if "alias" in use.node else first
    first = source.after_group(first) if "cols" in statement else first
    first += 3 * (source.name(first) == "OVERRIDING")
    upsert = statement.get("onConflictClause")
    after = source.at(upsert["location"]) if upsert else source.find(first, ("RETURNING",))
    start, end = source.span(first, after)
    values = [target["ResTarget"]["val"] for target in query.get("targetList", ())]
    if "valuesLists" in query:  # only a SELECT can return sets inside a subquery
        values = query["valuesLists"][0]["List"]["items"]
        is_bare = (source.name(first), source.name(first + 1)) == ("VALUES", OPEN)
        is_special = any(value.keys() & {"SetToDefault", "RowExpr"} for value in values)
        if not is_bare or is_special or not _can_move(query, values):
            raise _no_place("Write INSERT ... SELECT, and leave out the columns that take their default.")
        closing = source.after_group(first + 1) - 1
        yield Edit(*source.span(first, first + 2), ["SELECT "])
        yield Edit(*source.span(closing, closing + 1), [" "])
    is_distinct = query.get("distinctClause") == [{}]  # which has given every output a type
    untyped = [None if is_distinct else _untyped(source, value) for value in values]
    if any(untyped) and not _can_move(query, values):
        yield from _without_moving(source, query, first, after, guard, returns_set=returns_set(values))
        return
    # A string, a NULL or a parameter takes its column's type only in the INSERT's own list, so it moves there.
    names = [f"c{number}" for number in range(len(values))] if any(untyped) else []
    outputs = [piece for name, span in zip(names, untyped, strict=False) for piece in (span or name, ", ")][:-1]
    aliases = f" ({', '.join(names)})" if names else ""
    yield Edit(start, start, [" SELECT ", *(outputs or "*"), " FROM (SELECT * FROM ("], -_LAST)
    yield from (Edit(*span, [" NULL "]) for span in untyped if span)
    yield Edit(end, end, [f") AS source OFFSET 0) AS source{aliases} WHERE {guard.check_in_turn()}"], _LAST)


def _without_moving(
    source: Source, query: Node, first: int, after: int, guard: RowGuard, *, returns_set: bool
) -> Iterator[Edit]:
    """For a query that must stay the INSERT's own. Its limit is checked, or else its rows as they are sorted."""
    limit = query.get("limitCount", {})
    is_all = limit.get("A_Const", {}).get("isnull")
    if not is_all and (rows := _untyped(source, limit)) and query["limitOption"] == "LIMIT_OPTION_COUNT":
        before, behind = guard.around()
        yield Edit(*rows, ["(CASE WHEN ", before, rows, behind, " THEN ", rows, "::pg_catalog.int8 END)"])
        return
    # A set in the list is expanded only after the sort, and DISTINCT ON must lead it.
    if returns_set or "distinctClause" in query or (limit and not is_all):
        raise _no_place("Cast each string, NULL and parameter in the select list, as in 'a'::text, and each number.")
    key = f"CASE WHEN {guard.check()} THEN 0 END"
    if "sortClause" not in query:
        start, end = source.span(first, after)
        yield Edit(start, start, [" ("], -_LAST)
        yield Edit(end, end, [f") ORDER BY CASE WHEN {guard.check()} THEN {guard.counted} END"], _LAST)
        return
    while source.name(order := source.find(first, ("ORDER",))) != "ORDER":
        if source.name(first) != OPEN:
            raise _no_place("Leave out the brackets round the query.")
        first += 1
    at = source.end_of(order + 2)
    yield Edit(at, at, [f" {key},"], -_LAST)


def returns_set(values: list[Node]) -> bool:
    calls = nodes(values, "FuncCall", skip=("subselect",))
    fields = nodes(values, "A_Indirection", skip=("subselect",))  # (x).unnest is a call too
    names = [strings(call["funcname"])[-1] for call in calls]
    names += [name for field in fields for name in strings(field["indirection"])]
    return any(map(RETURNS_SETS.fullmatch, names))


def _can_move(query: Node, values: list[Node]) -> bool:
    """Whether each output has a known place, and nothing else in the query depends on those that would move."""
    uses = Counter(parameter["number"] for parameter in nodes(query, "ParamRef"))
    is_shared = any(uses[value["ParamRef"]["number"]] > 1 for value in values if "ParamRef" in value)
    return not (is_shared or any(map(_is_star, values)) or any(nodes(query.get("groupClause"), "GroupingSet")))


def _untyped(source: Source, value: Node) -> Span | None:
    """Numbers too, since another statement of this shape may have a string there."""
    leaf = value.get("ParamRef") or value.get("A_Const")
    if not leaf or source.name(index := source.at(leaf["location"])) not in _BARE_VALUES:
        return None
    return source.span(index, source.after_word(index))


def _is_star(value: Node) -> bool:
    path = value.get("ColumnRef", {}).get("fields") or value.get("A_Indirection", {}).get("indirection") or [{}]
    return "A_Star" in path[-1]
