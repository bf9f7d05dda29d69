"""How far a statement can reach through the owner's schema and code. It errs towards too far."""

from collections.abc import Container, Iterable
from typing import Final

from sqlgate.catalog.model import Catalog, Relation
from sqlgate.catalog.routines import Routine

Use = tuple[Relation, str]
"""A relation with an operation on it."""
_TABLES: Final = "rpvmf"
WRITING_WORDS: Final = frozenset({"insert", "update", "delete", "merge", "truncate"})


class Reach:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def of(
        self, uses: Iterable[Use], calls: Iterable[Routine] = (), skipping: Container[int] = (), *, writes: bool = True
    ) -> tuple[list[Relation], list[Routine]]:
        """The relations that may be touched, through views, inheritance, cascades, triggers and rules; and the code.

        Unless `writes`, code only reads the relations that it names.
        """
        catalog = self._catalog
        # A delete can cascade as an update, and code can do either.
        operations = ("update", "delete") if writes else ("select",)
        todo: list[Use | Routine] = [*uses, *calls]
        seen: set[tuple[int, str]] = set()
        routines: dict[int, Routine] = {}
        while todo:
            step = todo.pop()
            if isinstance(step, Routine):
                if step.oid in routines or step.oid in skipping:
                    continue
                routines[step.oid] = step
                if step.is_dynamic:
                    return [r for r in catalog.defined.relations if r.kind in _TABLES], list(catalog.defined.routines)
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
            for each in reached:
                todo += [each] if isinstance(each, Routine) else [(each, operation) for operation in operations]
        return [catalog.relations[oid] for oid in sorted({oid for oid, _ in seen})], list(routines.values())

    def may_write(self, function: int) -> bool:
        """Whether its code, or that of a function which it calls, has a statement that writes. Unknown code may."""
        todo, seen = list(self._catalog.routines_known_as(function)), set[int]()
        while todo:
            if (routine := todo.pop()).oid not in seen:
                seen.add(routine.oid)
                bound = self._catalog.bound_to(routine.oid)
                # A body that is stored parsed has no words to go by.
                if routine.is_dynamic or bound or not WRITING_WORDS.isdisjoint(routine.bare):
                    return True
                todo += [each for each in self._find([*routine.bare, *routine.qualified]) if isinstance(each, Routine)]
        return not seen

    def _find(self, keys: Iterable[int | str]) -> list[Routine | Relation]:
        """By OID and by name."""
        catalog = self._catalog
        found: list[Routine | Relation] = []
        for key in keys:
            relations = catalog.named(key) if isinstance(key, str) else [catalog.entry(key).relation]
            found += catalog.routines_known_as(key)
            found += [each for each in relations if each and each.kind in _TABLES and not each.is_system]
        return found
