"""How far a statement can reach through the owner's schema and code. It errs towards too far."""

from collections.abc import Iterable

from sqlgate.catalog.model import Catalog, Relation
from sqlgate.catalog.routines import Routine

Use = tuple[Relation, str]
"""A relation with an operation on it."""


class Reach:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._tables = [relation for relation in catalog.defined.relations if relation.kind in "rpvmf"]
        self._known: dict[int | str, list[Routine | Relation]] = {}
        """By OID and by name."""
        everything: list[Routine | Relation] = [*catalog.defined.routines, *self._tables]
        for each in everything:
            for key in (each.oid, each.name):
                self._known.setdefault(key, []).append(each)

    def of(self, uses: Iterable[Use], calls: Iterable[Routine] = ()) -> tuple[list[Relation], list[Routine]]:
        """The relations that may be touched, through views, inheritance, cascades, triggers and rules; and the code."""
        catalog = self._catalog
        todo: list[Use | Routine] = [*uses, *calls]
        seen: set[tuple[int, str]] = set()
        routines: dict[int, Routine] = {}
        while todo:
            step = todo.pop()
            if isinstance(step, Routine):
                if step.oid in routines:
                    continue
                routines[step.oid] = step
                if step.is_dynamic:
                    return self._tables, catalog.defined.routines
                reached = self._find([*step.bare, *step.qualified, *catalog.bound_to(step.oid)])
            else:
                relation, operation = step
                if (relation.oid, operation) in seen:
                    continue
                seen.add((relation.oid, operation))
                todo += [(other, operation) for kind in ("source", "child") for other in catalog.linked(kind, relation)]
                links = "referenced_by" if operation == "truncate" else f"cascades_{operation}"
                bound = catalog.bound_to(relation.oid) if operation != "select" or relation.kind == "v" else ()
                reached = [*catalog.linked(links, relation), *self._find(bound)]
            for each in reached:  # a delete can cascade as an update, and code can do either
                todo += [each] if isinstance(each, Routine) else [(each, "update"), (each, "delete")]
        return [catalog.relations[oid] for oid in sorted({oid for oid, _ in seen})], list(routines.values())

    def _find(self, keys: Iterable[int | str]) -> list[Routine | Relation]:
        return [each for key in keys for each in self._known.get(key, ())]
