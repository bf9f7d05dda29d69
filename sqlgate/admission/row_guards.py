"""Stops an insert or a run of `nextval` that is far over the insert limits, before the harm is done.

A rollback gives back neither the space that rows took nor the ids that were drawn. So a check is spliced in
that counts them in a setting of the transaction, and fails at the bound.
"""

import re
from collections.abc import Iterator
from typing import Final, NamedTuple

from sqlgate.admission import copies, tables
from sqlgate.admission.calls import Calls
from sqlgate.admission.permissions import Permissions, table_limits
from sqlgate.admission.pins import in_ascii
from sqlgate.catalog.model import Relation
from sqlgate.errors import OVER_LIMIT, Refusal
from sqlgate.sql.facts import Call, Kind, RelationUse
from sqlgate.sql.grammar import Node, quote_name, strings
from sqlgate.sql.rewrite import Edit
from sqlgate.sql.source import OPEN, Source, nodes

GRANTED_ROWS: Final = "sqlgate.granted_rows"
"""A setting that the gate makes, and the agent cannot: the inserts that the session's token allows."""
FAR_OVER: Final = 10
WORTH_STOPPING: Final = 10_000  # rows; a smaller write is run, so that its true delta is recorded
_OUT_OF_REACH: Final = 10**9
_MAX_FOR_COPY: Final = 100_000  # the check makes COPY insert row by row, and the agent pays for its own input
_FAILURE: Final = re.compile(rb"sqlgate: over (\d+) (rows|ids|copies)")
_RETURNS_SETS: Final = re.compile(
    r"generate_\w+|unnest|\w+_(elements|each)(_text)?|\w+_to_table|regexp_matches|jsonb?_(object_keys|path_query(_tz)?)"
)
_LAST: Final = 1  # of the edits at one position


class _Bound(NamedTuple):
    what: str
    most: int

    def check(self) -> str:
        """True, or an error. Concatenating keeps the planner from failing on a constant."""
        counter = f"'sqlgate.counted_{self.what}'"
        counted = f"pg_catalog.int8pl({_number(counter)}, 1)::pg_catalog.text"
        granted = _number(f"'{GRANTED_ROWS}'") if self.what != "copies" else "0"
        return (
            f"CASE WHEN pg_catalog.int8le(pg_catalog.set_config({counter}, {counted}, true)::pg_catalog.int8,"
            f" pg_catalog.int8pl({self.most}, {granted})) THEN true"
            f" ELSE pg_catalog.concat('sqlgate: over {self.most} {self.what}')::pg_catalog.bool END"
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
            yield from _guard_call(calls.pins.source, call, _Bound("ids", most))
    for use, relation in calls.relations:
        if "insert" in use.operations and use.statement and (bounds := _bounds(calls, relation)):
            yield from _guard_insert(calls, use, relation, " AND ".join(bound.check() for bound in bounds))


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
        bounds += [_Bound("rows", most)] * (calls.facts.kind is not Kind.COPY_IN or most <= _MAX_FOR_COPY)
    shed = copies.limits_shed(calls.permissions, calls.relations, relation.schema, relation.name)
    if amounts := [limit.amount for limit in shed if limit.quantity == "select"]:
        bounds.append(_Bound("copies", min(amounts)))
    return bounds


def _guard_call(source: Source, call: Call, bound: _Bound) -> Iterator[Edit]:
    """Inside the brackets, so that the result's column keeps its name."""
    opening = source.after_name(source.at(call.position))
    closing = source.after_group(opening) - 1
    yield Edit(*source.span(opening, opening + 1), [f"(CASE WHEN {bound.check()} THEN ("])
    yield Edit(*source.span(closing, closing + 1), [")::pg_catalog.regclass END)"])


def _guard_insert(calls: Calls, use: RelationUse, relation: Relation, check: str) -> Iterator[Edit]:
    statement = use.statement or {}
    if calls.facts.kind is Kind.COPY_IN:
        source = calls.pins.source
        where = source.find(source.relation(use.node)[1], ("WHERE",))
        yield from _add_condition(source, where, source.find(where, ()), "WHERE", check)
    elif "mergeWhenClauses" in statement:
        yield from _guard_merge(calls.pins.source, use, check)
    elif query := statement.get("selectStmt", {}).get("SelectStmt"):
        rows = query.get("valuesLists", ())
        called = (strings(call["funcname"])[-1] for call in nodes(rows if len(rows) == 1 else (), "FuncCall"))
        if not rows or any(map(_RETURNS_SETS.fullmatch, called)):
            yield from _guard_query(calls, use, relation, query, check)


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


def _guard_query(calls: Calls, use: RelationUse, relation: Relation, query: Node, check: str) -> Iterator[Edit]:
    source, statement = calls.pins.source, use.statement or {}
    first = source.relation(use.node)[1]
    first = source.after_word(first + 1) if "alias" in use.node else first
    first = source.after_group(first) if "cols" in statement else first
    first += 3 * (source.name(first) == "OVERRIDING")
    upsert = statement.get("onConflictClause")
    after = source.at(upsert["location"]) if upsert else source.find(first, ("RETURNING",))
    start, end = source.span(first, after)
    yield Edit(start, start, [" SELECT * FROM (SELECT * FROM ("], -_LAST)
    yield Edit(end, end, [f") AS source OFFSET 0) AS source WHERE {check}"], _LAST)
    values = [target["ResTarget"]["val"] for target in query.get("targetList", ())]
    if "valuesLists" in query:  # only a SELECT can return sets inside a subquery
        values = query["valuesLists"][0]["List"]["items"]
        if (source.name(first), source.name(first + 1)) != ("VALUES", OPEN) or any(nodes(values, "SetToDefault")):
            raise Refusal("statement", "this form of VALUES cannot return a set", "Write INSERT ... SELECT.", "0A000")
        closing = source.after_group(first + 1) - 1
        yield Edit(*source.span(first, first + 2), ["SELECT "])
        yield Edit(*source.span(closing, closing + 1), [" "])
    names = [column["ResTarget"]["name"] for column in statement.get("cols", ())] or relation.column_names
    yield from _typed_constants(calls, relation, names, values)


def _typed_constants(calls: Calls, relation: Relation, names: list[str], values: list[Node]) -> Iterator[Edit]:
    """A constant or a parameter takes its column's type only in the INSERT's own list, so in a subquery it is cast."""
    catalog, source = calls.permissions.catalog, calls.pins.source
    stars = [n for n, value in enumerate(values) if "A_Star" in value.get("ColumnRef", {}).get("fields", [{}])[-1]]
    before = zip(values[: stars[0] if stars else None], names, strict=False)
    behind = zip(reversed(values[stars[-1] + 1 :] if stars else []), reversed(names), strict=False)
    types = {column.name: catalog.base_type(column.type) for column in relation.columns}
    for value, name in (*before, *behind):
        leaf = value.get("A_Const") or value.get("ParamRef")
        if leaf and name in types and source.name(index := source.at(leaf["location"])) != "ASCII_45":
            end, kind = source.end_of(source.after_word(index)), types[name]
            yield Edit(
                end, end, [f"::{'.'.join(in_ascii(quote_name(part), catalog) for part in (kind.schema, kind.name))} "]
            )
