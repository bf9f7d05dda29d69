"""Carries what was worked out for an agent from one catalog to the next, so that a change costs only its own size."""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

from sqlgate.catalog.model import Catalog
from sqlgate.policy.model import Agent

T = TypeVar("T")


class Change(NamedTuple):
    """How two catalogs of one server differ."""

    before: Catalog
    after: Catalog
    relations: list[int]
    redefines_a_type: bool
    is_only_tables: bool
    """Nothing differs but those relations, and the row types that came or went with them."""

    @classmethod
    def between(cls, before: Catalog, after: Catalog) -> "Change":
        pairs = {oid: (before.entry(oid), after.entry(oid)) for oid in before.differs_at(after)}
        relations = [oid for oid, (old, new) in pairs.items() if old.relation or new.relation]
        redefines = any(old.type and new.type and old.type != new.type for old, new in pairs.values())
        has_others = any(entry.function or entry.routines or entry.objects for pair in pairs.values() for entry in pair)
        old_rest, new_rest = (catalog.defined.rest | {"temp_schema": None} for catalog in (before, after))
        return cls(before, after, relations, redefines, not (redefines or has_others or old_rest != new_rest))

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


class Carried(Generic[T]):
    """`adjust` must give just what `afresh` would, or None. It starts from the agent's latest value."""

    def __init__(self) -> None:
        self._latest = WeakKeyDictionary[Agent, tuple[Catalog, T]]()

    def get(
        self, agent: Agent, catalog: Catalog, afresh: Callable[[], T], adjust: Callable[[T, Change], T | None]
    ) -> T:
        value = None
        # It is taken out first, so that one failure cannot become every later one.
        if (latest := self._latest.pop(agent, None)) and latest[0].built_in is catalog.built_in:
            value = adjust(latest[1], Change.between(latest[0], catalog))
        if value is None:
            value = afresh()
        self._latest[agent] = catalog, value
        return value
