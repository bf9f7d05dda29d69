"""Carries what was worked out for an agent from one catalog to the next, so that a change costs only its own size."""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

from sqlgate.catalog.model import Catalog, Entry
from sqlgate.policy.model import Agent

T = TypeVar("T")


class TableChange(NamedTuple):
    """Two catalogs that differ in nothing but some relations and their row types."""

    before: Catalog
    after: Catalog
    relations: list[int]

    @classmethod
    def between(cls, before: Catalog, after: Catalog) -> "TableChange | None":
        old, new = (catalog.defined.rest | {"temp_schema": None} for catalog in (before, after))
        if before.built_in is not after.built_in or old != new:
            return None
        pairs = {oid: (before.entry(oid), after.entry(oid)) for oid in before.differs_at(after)}
        if any(_is_more_than_a_table(*pair) for pair in pairs.values()):
            return None
        return cls(before, after, [oid for oid, (one, other) in pairs.items() if one.relation or other.relation])

    def reachable(self, *kinds: str) -> set[int]:
        """The changed relations, and all that such links lead to in either catalog."""
        found, todo = set(self.relations), list(self.relations)
        while todo:
            oid = todo.pop()
            for catalog in (self.before, self.after):
                if relation := catalog.relations.get(oid):
                    fresh = {other.oid for kind in kinds for other in catalog.linked(kind, relation)} - found
                    found |= fresh
                    todo += fresh
        return found


def _is_more_than_a_table(old: Entry, new: Entry) -> bool:
    return bool(old.type and new.type) or any(e.function or e.routines or e.objects for e in (old, new))


class Carried(Generic[T]):
    """`adjust` must give just what `afresh` would, or None. It starts from the agent's latest value."""

    def __init__(self) -> None:
        self._latest = WeakKeyDictionary[Agent, tuple[Catalog, T]]()

    def get(
        self, agent: Agent, catalog: Catalog, afresh: Callable[[], T], adjust: Callable[[T, TableChange], T | None]
    ) -> T:
        value = None
        if (latest := self._latest.get(agent)) and (change := TableChange.between(latest[0], catalog)):
            value = adjust(latest[1], change) if change.relations else latest[1]
        if value is None:
            value = afresh()
        self._latest[agent] = catalog, value
        return value
