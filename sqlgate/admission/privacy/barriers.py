"""Keeps a statement's conditions from the rows that a filter hides, at the least cost to its plan.

A filter is a plain condition on the real table, so indexes, joins and row locks work as they do under row security.
A condition that is not leakproof is put inside a CASE that tests the filter first. Where that cannot be done, or
would cost a hash join, the table is *fenced*: it is read in a subquery that the planner may not flatten.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Final, NamedTuple

from sqlgate.admission.pins import Pins
from sqlgate.admission.privacy.guard import Guard
from sqlgate.catalog.model import FIRST_USER_OID, Catalog
from sqlgate.errors import Refusal
from sqlgate.sql.columns import SYSTEM_COLUMNS
from sqlgate.sql.conversions import converting
from sqlgate.sql.exposure import Exposure, Exposures, Table
from sqlgate.sql.extents import conjunct_extent
from sqlgate.sql.facts import Facts, Name, RelationUse
from sqlgate.sql.grammar import Node, quote_name
from sqlgate.sql.leakproof import COMPARISONS
from sqlgate.sql.origins import Stored
from sqlgate.sql.rewrite import Edit, Span
from sqlgate.sql.source import nodes

_COMPARE_SAFELY: Final = frozenset(
    {"int2", "int4", "int8", "bool", "text", "varchar", "bpchar", "name", "uuid", "date", "timestamp", "timestamptz"}
)
_MAX_GUARDED: Final = 64


class Barrier(NamedTuple):
    """For one use of a filtered relation."""

    is_fenced: bool = False
    opaque: frozenset[str] = frozenset()
    """The columns whose statistics, which sample every row, the planner must not find."""


def comparable_columns(guard: Guard, catalog: Catalog) -> dict[str, int]:
    """The type of each column whose comparisons cannot fail."""
    # Under some search path, a comparison could be one of the owner's, which may fail.
    operands = [operator.operands for operator in catalog.defined.operators if operator.name in COMPARISONS]
    overloaded = {
        catalog.base_type(oid).category for pair in operands if max(pair) < FIRST_USER_OID for oid in pair if oid
    }
    found = {}
    for column in guard.relation.columns:
        kind = catalog.base_type(column.type)
        if kind.category == "E":
            is_safe = not any(kind.oid in pair for pair in operands)
        else:
            is_safe = kind.schema == "pg_catalog" and kind.name in _COMPARE_SAFELY
        if is_safe and column.name in guard.stored and overloaded.isdisjoint((kind.category, "P")):
            found[column.name] = kind.oid
    return found


class Barriers:
    def __init__(
        self,
        catalog: Catalog,
        uses: list[tuple[RelationUse, Guard]],
        pins: Pins,
        tree: Node,
        facts: Facts,
        searches: Collection[int] = (),
    ) -> None:
        self._searches = searches
        self._catalog, self._pins = catalog, pins
        self._uses = {id(use.node): (use, guard) for use, guard in uses if use.statement is not None}
        self._filtered = {key for key, (use, guard) in self._uses.items() if guard.fenced and not use.is_target}
        self._fenced = {key for key in self._filtered if not self._uses[key][1].can_be_unfenced}
        self._opaque: Mapping[int, set[str]] = defaultdict(set)
        self.edits: list[Edit] = []
        if self._filtered:
            self._place(tree, locks_rows=facts.locks_rows)

    def of(self, use: RelationUse) -> Barrier:
        return Barrier(id(use.node) in self._fenced, frozenset(self._opaque[id(use.node)]))

    def _place(self, tree: Node, *, locks_rows: bool) -> None:
        """`locks_rows`: a fence would lock every row behind it, which is worse than a slow join."""
        tables = {
            key: Table(guard.shown, comparable_columns(guard, self._catalog), guard.stored, guard.relation.kind == "v")
            for key, (_, guard) in self._uses.items()
        }
        try:
            exposures = Exposures(tree, tables, self._is_built_in, self._searches)
        except (RecursionError, Refusal):  # too large to follow
            self._fenced = self._filtered
            self._opaque = defaultdict(set, {key: set(tables[key].columns) for key in self._filtered})
            return
        source, conversions = self._pins.source, exposures.conversions[:_MAX_GUARDED]
        spans = [(conjunct_extent(self._pins.sql, source, conjunct), each) for conjunct, each in conversions]
        converted = [Edit(span.end, span.end, [converting(each)]) for span, each in spans if span]
        if len(converted) < len(exposures.conversions):
            self._fenced |= self._filtered
        guarded: list[tuple[Exposure, Span]] = []
        bare = []
        for exposure in exposures.found:
            may_guard = len(guarded) < _MAX_GUARDED and (locks_rows or exposure.copy or not exposure.joins)
            if may_guard and (span := self._span(exposure)):
                guarded.append((exposure, span))
            else:
                bare.append(exposure)
        while bare:  # a condition whose tables have all been fenced needs no CASE, and so is bare too
            self._leave_bare(bare, exposures.equated)
            bare = [exposure for exposure, _ in guarded if not self._unfenced(exposure)]
            guarded = [(exposure, span) for exposure, span in guarded if self._unfenced(exposure)]
        for exposure, (start, end) in guarded:
            tests = " AND ".join(self._test(*self._uses[key]) or "" for key in self._unfenced(exposure))
            opening = f" {exposure.copy} AND" * bool(exposure.copy) + f" CASE WHEN {tests} THEN ("
            self.edits += [Edit(start, start, [opening], order=-1), Edit(end, end, [") END "])]
        self.edits += converted

    def _is_built_in(self, parts: list[str]) -> bool:
        return all(
            each.oid < FIRST_USER_OID for each in self._catalog.overloads(Name.of(parts), self._catalog.any_path)
        )

    def _unfenced(self, exposure: Exposure) -> list[int]:
        found = exposure.tables & self._filtered - self._fenced
        return sorted(found, key=lambda key: self._uses[key][0].node["location"])

    def _span(self, exposure: Exposure) -> Span | None:
        """Where to put the CASE, if one is needed and will do."""
        tables = self._unfenced(exposure)
        if exposure.condition and tables and all(self._test(*self._uses[key]) for key in tables):
            return conjunct_extent(self._pins.sql, self._pins.source, exposure.condition)
        return None

    def _leave_bare(self, exposures: list[Exposure], equated: list[set[Stored]]) -> None:
        reached = set()
        for exposure in exposures:
            self._fenced |= exposure.tables & self._filtered
            reached |= exposure.columns
        # From `a.x = b.x AND b.x = f(y)`, the planner derives `a.x = f(y)`.
        links: dict[Stored, list[set[Stored]]] = defaultdict(list)
        for columns in (columns for columns in equated if len(columns) > 1):
            for column in columns:
                links[column].append(columns)
        todo = list(reached)
        while todo:
            column = todo.pop()
            self._opaque[column.use].add(column.column)
            for columns in links.pop(column, ()):
                self._fenced |= {other.use for other in columns - {column}} & self._filtered
                todo += columns

    def _test(self, use: RelationUse, guard: Guard) -> str | None:
        """True of the rows that pass the filter. None if the statement's own name for the table cannot tell."""
        text = guard.condition("").lower()
        unseen = (re.escape(quote_name(name)[1:-1].lower()) for name in (*guard.masks, *SYSTEM_COLUMNS))
        is_renamed = "colnames" in use.node.get("alias", {})
        if is_renamed or guard.relation.kind == "v" or re.search(rf"u&|(?<!\w)({'|'.join(unseen)})(?!\w)", text):
            return None
        joins = nodes((use.statement or {}).get("fromClause"), "JoinExpr", skip=("subquery", "subselect"))
        if all(join["jointype"] == "JOIN_INNER" for join in joins):
            return guard.condition(use.alias)
        # An outer join's row of NULLs passes too.
        relation = guard.relation
        key = [name for name in self._catalog.linked_columns("key", relation, relation) if name in guard.stored]
        return f"({guard.condition(use.alias)} OR {quote_name(use.alias, key[0])} IS NULL)" if key else None
