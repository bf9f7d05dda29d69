"""How far a statement can reach through the owner's schema and code. It errs towards too far."""

from collections.abc import Container, Iterable, Iterator
from typing import Final

from sqlgate.catalog.model import Catalog, Relation
from sqlgate.catalog.routines import Routine
from sqlgate.catalog.walk import TABLE_KINDS, known_as, used_by, walk, with_called

Use = tuple[Relation, str]
"""A relation with an operation on it."""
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

        def steps(reached: Iterable[Routine | Relation]) -> Iterator[Use | Routine]:
            for each in reached:
                yield from [each] if isinstance(each, Routine) else [(each, operation) for operation in operations]

        def leads_to(step: Use | Routine) -> Iterator[Use | Routine]:
            if isinstance(step, Routine):
                yield from () if step.oid in skipping else steps(used_by(catalog, step))
                return
            relation, operation = step
            yield from ((other, operation) for kind in ("source", "child") for other in catalog.linked(kind, relation))
            links = "referenced_by" if operation == "truncate" else f"cascades_{operation}"
            bound = catalog.bound_to(relation.oid) if operation != "select" or relation.kind == "v" else ()
            yield from steps([*catalog.linked(links, relation), *known_as(catalog, bound)])

        touched, routines = set[int](), list[Routine]()
        starts: list[Use | Routine] = [*uses, *calls]
        for step in walk(starts, leads_to, key=_identity):
            if not isinstance(step, Routine):
                touched.add(step[0].oid)
            elif step.oid not in skipping:
                if step.is_dynamic:
                    return [r for r in catalog.defined.relations if r.kind in TABLE_KINDS], list(
                        catalog.defined.routines
                    )
                routines.append(step)
        return [catalog.relations[oid] for oid in sorted(touched)], routines

    def may_write(self, function: int) -> bool:
        """Whether its code, or that of a function which it calls, has a statement that writes. Unknown code may."""
        catalog = self._catalog
        own = catalog.routines_known_as(function)
        # A body that is stored parsed has no words to go by.
        return not own or any(
            routine.is_dynamic or catalog.bound_to(routine.oid) or not WRITING_WORDS.isdisjoint(routine.bare)
            for routine in with_called(catalog, own)
        )


def _identity(step: Use | Routine) -> int | tuple[int, str]:
    return step.oid if isinstance(step, Routine) else (step[0].oid, step[1])
