"""Keeps an UPDATE, a DELETE, an upsert or a MERGE to the rows that pass its target's row filter.

The statement's own condition goes inside a CASE that tests the filter first. The comparisons that cannot fail are
repeated in front, for the sake of indexes and hash joins.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from sqlgate.admission.pins import Pins
from sqlgate.admission.privacy.barriers import comparable_columns
from sqlgate.admission.privacy.guard import Guard, unsafe
from sqlgate.admission.privacy.reads import safe_columns
from sqlgate.catalog.model import Catalog
from sqlgate.sql.columns import SYSTEM_COLUMNS
from sqlgate.sql.extents import conjunct_extent
from sqlgate.sql.facts import RelationUse
from sqlgate.sql.grammar import Node, quote_name
from sqlgate.sql.leakproof import ColumnFinder, Pieces, conjuncts, equated_references, safe_copies, safe_equality
from sqlgate.sql.rewrite import Edit


class _Join(NamedTuple):
    """An equality between a column of the target and one of another FROM item."""

    own: str
    other: list[str]


class TargetFilter:
    def __init__(self, use: RelationUse, guard: Guard, catalog: Catalog, pins: Pins, joined: ColumnFinder) -> None:
        """`joined` finds the other tables' columns whose comparisons cannot fail."""
        self._use, self._guard, self._catalog, self._joined = use, guard, catalog, joined
        self._sql, self._source, self._statement = pins.sql, pins.source, use.statement or {}
        self._condition = guard.condition(use.alias)
        self._comparable = comparable_columns(guard, catalog)

    def edits(self) -> Iterator[Edit]:
        if "mergeWhenClauses" in self._statement:
            yield from self._in_merge()
        elif self._use.operations & {"update", "delete"}:
            yield from self._in_where()

    def _in_where(self) -> Iterator[Edit]:
        source, where = self._source, self._statement.get("whereClause")
        first = source.relation(self._use.node)[1]
        end = source.end_of(source.find(first, ("RETURNING",)))
        if upsert := self._statement.get("onConflictClause"):
            first, where = source.find(source.at(upsert["location"]), ("DO",)), upsert.get("whereClause")
        if not where:
            yield Edit(end, end, [f" WHERE {self._condition}"])
        elif "CurrentOfExpr" in where:
            raise unsafe("WHERE CURRENT OF on a filtered table", "Name the row by its key.")
        else:
            start = source.tokens[source.find(first, ("WHERE",))].end
            yield from self._around(start, end, [] if upsert else self._copies(where))

    def _in_merge(self) -> Iterator[Edit]:
        source, on = self._source, self._statement["joinCondition"]
        if not (span := conjunct_extent(self._sql, source, on)):
            raise unsafe("this ON condition of a MERGE", "Put it in brackets.")
        kinds = {clause["MergeWhenClause"]["matchKind"] for clause in self._statement["mergeWhenClauses"]}
        if "MERGE_WHEN_NOT_MATCHED_BY_SOURCE" not in kinds:
            yield from self._around(*span, self._copies(on))
            return
        # Hidden rows now reach the join, where they must match nothing and steer no search of the source.
        shown = ((f"CASE WHEN {self._condition} THEN {self._own(join)} END", join) for join in self._joins(on))
        yield from self._around(*span, [self._equality(own, join) for own, join in shown])
        index = source.at(span.end)
        while source.name(index) != "WHEN":
            index += 1
        at = source.tokens[index].start
        yield Edit(at, at, [f" WHEN NOT MATCHED BY SOURCE AND ({self._condition}) IS NOT TRUE THEN DO NOTHING "])

    def _around(self, start: int, end: int, copies: Pieces) -> Iterator[Edit]:
        yield Edit(start, start, [f" {self._condition}", *copies, f" AND CASE WHEN {self._condition} THEN ("], order=-1)
        yield Edit(end, end, [") ELSE false END "])

    def _copies(self, condition: Node) -> Pieces:
        """A column of a subquery, a CTE or a function may be an expression that fails. Were it worked out only for
        the rows that pass another comparison, its error would tell of a hidden row. So a join to one stands alone."""
        own = safe_columns(self._use, self._guard, self._catalog, alone=True)
        is_where = "mergeWhenClauses" not in self._statement
        safe = safe_copies(condition, self._source, own, self._joined, self._comparable, is_where=is_where)
        relation = self._guard.relation
        key = self._catalog.linked_columns("key", relation, relation)
        telling = [name for name in key if not re.search(rf"(?<!\w){re.escape(name)}(?!\w)", self._condition)]
        joins = [join for join in self._joins(condition) if not self._joined(join.other)]
        by_key = [join for name in telling for join in joins if join.own == name]
        lone = next(iter(by_key or ([] if safe else joins)), None)
        return [self._equality(self._own(lone), lone)] if lone else safe

    def _joins(self, condition: Node) -> Iterator[_Join]:
        alias, columns = self._use.alias, {*self._guard.relation.column_names, *SYSTEM_COLUMNS}
        for own, other in (pair for conjunct in conjuncts(condition) for pair in equated_references(conjunct)):
            is_other = other[0] != alias and (len(other) == 2 or (len(other) == 1 and other[0] not in columns))
            if is_other and own[:-1] in ([], [alias]) and own[-1] in self._comparable:
                yield _Join(own[-1], other)

    def _own(self, join: _Join) -> str:
        return quote_name(self._use.alias, join.own)

    def _equality(self, own: str, join: _Join) -> str:
        return f" AND {safe_equality(own, quote_name(*join.other), self._comparable[join.own])}"
