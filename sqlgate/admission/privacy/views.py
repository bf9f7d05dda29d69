"""Carries a table's rules to the views over it, and to the views over those.

A mask goes to the view's columns, and the view itself is read as it is. A row filter must act before the view joins
or counts anything, so the view's own query takes its place, with the filter in it.
"""

from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from dataclasses import replace
from typing import Final, NamedTuple

from sqlgate.admission.carrying import Carried, Change
from sqlgate.admission.counter_placement import RETURNS_SETS
from sqlgate.admission.privacy.guard import Guard, Obstacle
from sqlgate.admission.privacy.rules import masked
from sqlgate.admission.privacy.view_filters import ViewQuery, filter_through
from sqlgate.catalog.model import Catalog, Column, Function, Relation
from sqlgate.catalog.reach import Reach
from sqlgate.errors import Refusal
from sqlgate.policy.fields import Mask, stronger
from sqlgate.policy.model import Agent
from sqlgate.sql.expressions import Purpose
from sqlgate.sql.flow import plain_columns
from sqlgate.sql.origins import Stored, Value, stored_in
from sqlgate.sql.view_flow import ViewFlow

_USE_TABLES: Final = "Query its tables instead."
_DOES: Final[Mapping[Purpose, str]] = {
    "filter": "filters by",
    "join": "joins on",
    "sort": "sorts by",
    "group": "groups by",
    "combine": "compares rows by",
    "compute": "makes rows from",
}


class _Carried(NamedTuple):
    own: dict[int, Guard]
    guards: dict[int, Guard]
    watched: set[int]
    """The guarded views, and all that they read."""


_GUARDS: Final = Carried[_Carried]()


def with_views(
    agent: Agent, own: dict[int, Guard], catalog: Catalog, is_listed: Callable[[Function], bool]
) -> dict[int, Guard]:
    """`own` has the guards of the relations that the policy's rules name. `is_listed` tells its functions."""

    def afresh() -> _Carried:
        guards = dict(own)
        for view in _innermost_first(catalog):
            called = list(_read_by_code(view, own, catalog, is_listed))
            if guard := _guard_of(view, guards, catalog, called):
                guards[view.oid] = guard
        views = (guard.relation for guard in guards.values() if guard.relation.kind in "vm")
        return _Carried(own, guards, {each.oid for view in views for each in catalog.reachable(view, "source")})

    def unless_near(earlier: _Carried, change: Change) -> _Carried | None:
        near = earlier.watched, catalog.marked("source"), catalog.marked("runs")
        is_far = all(oids.isdisjoint(change.relations) for oids in near)
        return earlier if is_far and change.is_only_tables and earlier.own == own else None

    has_views = catalog.marked("source") or catalog.marked("runs")
    return _GUARDS.get(agent, catalog, afresh, unless_near).guards if own and has_views else own


def _innermost_first(catalog: Catalog) -> Iterator[Relation]:
    """Each view after those that it reads. Postgres itself refuses to read views that form a cycle."""
    callers = (catalog.relations.get(oid) for oid in catalog.marked("runs"))
    views = {*catalog.marked("source"), *(each.oid for each in callers if each and each.kind in "vm")}
    todo = [(catalog.relations[oid], False) for oid in sorted(views) if oid in catalog.relations]
    seen = set[int]()
    while todo:
        view, is_ready = todo.pop()
        if is_ready:
            yield view
        elif view.oid not in seen and view.oid in views:
            seen.add(view.oid)
            todo += [(view, True), *((source, False) for source in catalog.linked("source", view))]


def _guard_of(view: Relation, guards: Mapping[int, Guard], catalog: Catalog, called: list[Obstacle]) -> Guard | None:
    own = guards.get(view.oid)
    has_own_filter = bool(own and own.conditions)  # which stands in for those of its tables
    sources = [guards[table.oid] for table in catalog.linked("source", view) if table.oid in guards]
    obstacles = [each.obstacle for each in sources if each.obstacle] + called
    obstacles = [each for each in obstacles if not (has_own_filter and each.is_of_filter)]
    masks = [each for each in sources if each.masks.keys() & catalog.columns_read_by(view, each.relation)]
    if view.kind not in "vm":  # nothing says which columns an extension copies into its storage
        masks = [each for each in sources if each.masks]
    filters = [each for each in sources if each.fenced and not has_own_filter]
    if not (obstacles or masks or filters or has_own_filter):
        return None
    guard = replace(deepcopy(own), relation=view) if own else Guard(view)
    guard.guarded_source = next((each.guarded_source or each.relation.name for each in masks + filters), "")
    guard.fenced |= bool(filters)
    query = ViewQuery.of(view, catalog)
    if query and (obstacle := _Columns(query, guards, catalog).carry_to(guard)):
        obstacles.append(obstacle)
    if (masks or filters) and not query:
        obstacles.append(_unknown(guard)._replace(is_of_filter=not masks))
    if query and filters and not obstacles and (obstacle := filter_through(guard, query, guards, catalog)):
        obstacles.append(obstacle)
    guard.obstacle = min(obstacles, key=lambda each: each.is_of_filter, default=None)
    return guard


def _unknown(guard: Guard) -> Obstacle:
    if guard.relation.kind not in "vm":  # such as the table behind a continuous aggregate
        return Obstacle(f"reads a stored copy of {guard.guarded_source}", _USE_TABLES)
    reason = f"reads {guard.guarded_source}, and the gate has not been able to read its definition"
    return Obstacle(reason, "Try again, or query its tables instead.")


def _read_by_code(
    view: Relation, own: Mapping[int, Guard], catalog: Catalog, is_listed: Callable[[Function], bool]
) -> Iterator[Obstacle]:
    """No rule reaches into a function, so the view may call only one that the agent could call itself."""
    for routine in (each for oid in catalog.bound_to(view.oid) for each in catalog.routines_known_as(oid)):
        function = catalog.functions.get(routine.oid)
        if function and (is_listed(function) or catalog.types[function.returns].name == "trigger"):
            continue
        reach = Reach(catalog)
        tables, _ = reach.of([], [routine], writes=reach.may_write(routine.oid))
        for table in (each for each in tables if each.oid in own):
            reason = f"calls {routine.name}(), which may read {table.name} past its rules"
            way_forward = "Query its tables instead, or ask the owner to list that function under `functions`."
            yield Obstacle(reason, way_forward, is_of_filter=not own[table.oid].masks)


class _Columns:
    def __init__(self, query: ViewQuery, guards: Mapping[int, Guard], catalog: Catalog) -> None:
        self._query, self._catalog = query, catalog
        self._sources = {id(use.node): guards.get(table.oid) or Guard(table) for use, table in query.relations}

    def carry_to(self, guard: Guard) -> Obstacle | None:
        tables = {use: source.relation for use, source in self._sources.items()}
        columns = {use: table.column_names for use, table in tables.items()}
        keys = {use: self._catalog.linked_columns("key", table, table) for use, table in tables.items()}
        try:
            flow = ViewFlow(self._query.tree, columns, keys, RETURNS_SETS.fullmatch)
        except (RecursionError, Refusal):
            too_large = Obstacle(f"reads {guard.guarded_source} in too large a query", _USE_TABLES)
            return too_large if guard.guarded_source else None
        # Where the number of outputs is in doubt, each stands for them all.
        for position, column in enumerate(guard.relation.columns):
            self._carry(guard, column, flow.outputs.at(position))
        if not (deciding := min(filter(self._is_masked, flow.deciding), key=self._name, default=None)):
            return None
        source, what = self._sources[deciding.use], f"{self._name(deciding)}, which is masked"
        if deciding.column in source.unlisted:  # whose very name is hidden
            what = f"a column of {source.relation.name} that you may not read"
        return Obstacle(f"{_DOES.get(flow.deciding[deciding], 'depends on')} {what}", _USE_TABLES)

    def _is_masked(self, column: Stored) -> bool:
        return column.column in self._sources[column.use].masks

    def _name(self, column: Stored) -> str:
        return f"{self._sources[column.use].relation.name}.{column.column}"

    def _carry(self, guard: Guard, column: Column, value: Value) -> None:
        plain = [(self._sources[each.use], each.column) for each in plain_columns(value)]
        types = {c.type for source, name in plain for c in source.relation.columns if c.name == name}
        is_same = types == {column.type}
        if is_same and all(name in source.stored_under_masks for source, name in plain):
            guard.passed_on.add(column.name)
        hidden = [(self._sources[each.use], each.column) for each in filter(self._is_masked, stored_in(value))]
        if not hidden or column.name in guard.unlisted:
            return
        if any(name in source.unlisted for source, name in hidden):
            guard.unlisted.add(column.name)
            guard.masks[column.name] = "NULL"
            guard.kinds.pop(column.name, None)
            return
        kinds: set[Mask] = {source.kinds.get(name, "redact") for source, name in hidden}
        kinds.update([guard.kinds[column.name]] if column.name in guard.kinds else [])
        # The hash or the end of a computed value can show more of its source than the source's own does.
        keeps_kind = is_same and len(kinds) == 1
        kind = kinds.pop() if keeps_kind else stronger("redact", *sorted(kinds))
        guard.masks[column.name] = masked(self._catalog, guard.relation, column, kind)
        guard.kinds[column.name] = kind
        if kind == "deny":
            guard.denied.add(column.name)
