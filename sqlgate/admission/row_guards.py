"""Stops an insert or a run of `nextval` that is far over the insert limits, before the harm is done.

A rollback gives back neither the space that rows took nor the ids that were drawn. So a check is spliced in
that counts them in a setting of the transaction, and fails at the bound.
"""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Final, NamedTuple

from sqlgate.admission import copies, tables
from sqlgate.admission.calls import Calls
from sqlgate.admission.permissions import Permissions, table_limits
from sqlgate.catalog.model import Relation
from sqlgate.errors import OVER_LIMIT, Refusal
from sqlgate.sql.facts import Call, Kind, RelationUse
from sqlgate.sql.grammar import Node, strings
from sqlgate.sql.rewrite import Edit, Span
from sqlgate.sql.source import OPEN, Source, nodes

GRANTED_ROWS: Final = "sqlgate.granted_rows"
"""A setting that the gate makes, and the agent cannot: the inserts that the session's token allows."""
FAR_OVER: Final = 10
WORTH_STOPPING: Final = 10_000  # rows; a smaller write is run, so that its true delta is recorded
_OUT_OF_REACH: Final = 10**9
_MAX_FOR_COPY: Final = 100_000  # the check makes COPY insert row by row, and the agent pays for its own input
_FAILURE: Final = re.compile(rb"sqlgate: over (\d+) (rows|ids|copies)")
_RETURNS_SETS: Final = re.compile(
    r"generate_(series|subscripts)|unnest|(string|regexp_split)_to_table|regexp_matches"
    r"|jsonb?_((array_elements|each)(_text)?|object_keys|path_query(_tz)?)"
)
_BARE_VALUES: Final = {"PARAM", "SCONST", "USCONST", "ICONST", "FCONST", "NULL_P"}
_OWN_ORDER: Final = {"sortClause", "distinctClause", "limitCount", "limitOffset"}
_LAST: Final = 1  # of the edits at one position


class _Bound(NamedTuple):
    what: str
    most: int
    oid: int
    """Of the table or the sequence, each of which has its own count."""

    @property
    def counter(self) -> str:
        return f"'sqlgate.counted_{self.what}_{self.oid}'"

    def check(self) -> str:
        """True, or an error. The error's text is volatile, or the planner would raise it."""
        counted = f"pg_catalog.int8pl({_number(self.counter)}, 1)::pg_catalog.text"
        granted = _number(f"'{GRANTED_ROWS}'") if self.what != "copies" else "0"
        return (
            f"CASE WHEN pg_catalog.int8le(pg_catalog.set_config({self.counter}, {counted}, true)::pg_catalog.int8,"
            f" pg_catalog.int8pl({self.most}, {granted})) THEN true ELSE pg_catalog.concat("
            f"'sqlgate: over {self.most} {self.what} at ', pg_catalog.clock_timestamp())::pg_catalog.bool END"
        )


def _number(setting: str) -> str:
    return f"pg_catalog.concat('0', pg_catalog.current_setting({setting}, true))::pg_catalog.int8"


def refusal_for(message: bytes) -> Refusal | None:
    """If this error of the server's is a check's."""
    if not (found := _FAILURE.search(message)):
        return None
    most, what = int(found[1]), found[2]
    if what == b"copies":
        text = f"rolled back: the transaction would copy more than {most} rows out of a table with that read limit"
        return Refusal("threshold.select", text, "Copy fewer rows, or query the table itself.", OVER_LIMIT)
    did = f"draw more than {most} ids from sequences" if what == b"ids" else f"try to insert more than {most} rows"
    hint = "Do it in smaller transactions, leave out rows that are already there, or ask the owner."
    return Refusal(
        "threshold.insert", f"rolled back: the transaction would {did}, over its insert limits", hint, OVER_LIMIT
    )


def guard_rows(calls: Calls) -> Iterator[Edit]:
    facts = calls.facts
    if facts.only_plans:
        return
    # Any other schema change stores its expression, which must stay as it was written.
    for call, sequence in calls.draws if not facts.schema_change or facts.schema_change.runs_query else ():
        if (most := _insert_limit(calls.permissions, calls.permissions.owner(sequence) or sequence)) is not None:
            yield from _guard_call(calls.pins.source, call, _Bound("ids", most, sequence.oid))
    for use, relation in calls.relations:
        if "insert" in use.operations and use.statement and (bounds := _bounds(calls, relation)):
            yield from _guard_insert(calls, use, bounds)


def _insert_limit(permissions: Permissions, relation: Relation) -> int | None:
    """The most rows that one transaction could insert, if a person approved."""
    agent = permissions.agent
    names = {name for table in tables.written(permissions, relation) for name in permissions.lineage(table)}
    limits = [
        limit.amount for each in (agent.thresholds, agent.budgets) for limit in table_limits(each, "insert", names)
    ]
    if not limits or agent.review.insert is None or min(limits) > _OUT_OF_REACH:
        return None
    return max(min(limits), agent.review.insert)


def _bounds(calls: Calls, relation: Relation) -> list[_Bound]:
    bounds = []
    if (limit := _insert_limit(calls.permissions, relation)) is not None:
        most = max(limit * FAR_OVER, WORTH_STOPPING)
        bounds += [_Bound("rows", most, relation.oid)] * (calls.facts.kind is not Kind.COPY_IN or most <= _MAX_FOR_COPY)
    shed = copies.limits_shed(calls.permissions, calls.relations, relation.schema, relation.name)
    if amounts := [limit.amount for limit in shed if limit.quantity == "select"]:
        bounds.append(_Bound("copies", min(amounts), relation.oid))
    return bounds


def _guard_call(source: Source, call: Call, bound: _Bound) -> Iterator[Edit]:
    """Inside the brackets, so that the result's column keeps its name."""
    opening = source.after_name(source.at(call.position))
    closing = source.after_group(opening) - 1
    yield Edit(*source.span(opening, opening + 1), [f"(CASE WHEN {bound.check()} THEN ("])
    yield Edit(*source.span(closing, closing + 1), [")::pg_catalog.regclass END)"])


def _guard_insert(calls: Calls, use: RelationUse, bounds: list[_Bound]) -> Iterator[Edit]:
    statement, check = use.statement or {}, " AND ".join(bound.check() for bound in bounds)
    if calls.facts.kind is Kind.COPY_IN:
        source = calls.pins.source
        where = source.find(source.relation(use.node)[1], ("WHERE",))
        yield from _add_condition(source, where, source.find(where, ()), "WHERE", check)
    elif "mergeWhenClauses" in statement:
        yield from _guard_merge(calls.pins.source, use, check)
    elif query := statement.get("selectStmt", {}).get("SelectStmt"):
        rows = query.get("valuesLists", ())
        if not rows or (len(rows) == 1 and _returns_set(rows)):
            edits = list(_guard_query(calls.pins.source, use, query, check, bounds[0].counter))
            if not edits and bounds[-1].what == "copies":
                message = "permission denied: the rows that this INSERT copies cannot be held to a table's read limit"
                raise Refusal("copy", message, "Write INSERT ... SELECT with each column named.")
            yield from edits


def _add_condition(source: Source, keyword: int, after: int, word: str, check: str) -> Iterator[Edit]:
    """The check counts only what the agent's own condition, from `keyword` to `after`, lets through."""
    end = source.end_of(after)
    if keyword < after:
        yield Edit(source.end_of(keyword + 1), source.end_of(keyword + 1), [" CASE WHEN ("], -_LAST)
        yield Edit(end, end, [f") THEN {check} ELSE false END"], _LAST)
    else:
        yield Edit(end, end, [f" {word} {check}"], _LAST)


def _guard_merge(source: Source, use: RelationUse, check: str) -> Iterator[Edit]:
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


def _guard_query(source: Source, use: RelationUse, query: Node, check: str, counter: str) -> Iterator[Edit]:
    """Nothing, for the few forms in which no check fits without changing what is stored. Gate 2 still judges them."""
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
        if not is_bare or any(value.keys() & {"SetToDefault", "RowExpr"} for value in values):
            return
        if not _can_move(query, values):
            return
        closing = source.after_group(first + 1) - 1
        yield Edit(*source.span(first, first + 2), ["SELECT "])
        yield Edit(*source.span(closing, closing + 1), [" "])
    is_distinct = query.get("distinctClause") == [{}]  # which has given every output a type
    untyped = [None if is_distinct else _untyped(source, value) for value in values]
    if any(untyped) and not _can_move(query, values):
        # Sorting by the count keeps the order, but a set in the list is expanded only after the sort.
        if not (query.keys() & _OWN_ORDER or _returns_set(values)):
            yield Edit(start, start, [" ("], -_LAST)
            yield Edit(end, end, [f") ORDER BY CASE WHEN {check} THEN {_number(counter)} END"], _LAST)
        return
    # A string, a NULL or a parameter takes its column's type only in the INSERT's own list, so it moves there.
    names = [f"c{number}" for number in range(len(values))] if any(untyped) else []
    outputs = [piece for name, span in zip(names, untyped, strict=False) for piece in (span or name, ", ")][:-1]
    aliases = f" ({', '.join(names)})" if names else ""
    yield Edit(start, start, [" SELECT ", *(outputs or "*"), " FROM (SELECT * FROM ("], -_LAST)
    yield from (Edit(*span, [" NULL "]) for span in untyped if span)
    yield Edit(end, end, [f") AS source OFFSET 0) AS source{aliases} WHERE {check}"], _LAST)


def _returns_set(values: list[Node]) -> bool:
    calls = nodes(values, "FuncCall", skip=("subselect",))
    return any(_RETURNS_SETS.fullmatch(strings(call["funcname"])[-1]) for call in calls)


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
