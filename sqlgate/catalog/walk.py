"""The one walk through the owner's code. It goes by words, so it finds all that a body may use, and often more."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Final, TypeVar

from sqlgate.catalog.model import Catalog, Function, Relation
from sqlgate.catalog.routines import Routine
from sqlgate.sql.facts import Name

BODY: Final = "coalesce(pg_get_function_sqlbody(oid), prosrc)"
"""Of a row of `pg_proc`, also if it is stored parsed."""
TABLE_KINDS: Final = "rpvmf"
_Step = TypeVar("_Step")


def walk(
    starts: Iterable[_Step],
    leads_to: Callable[[_Step], Iterable[_Step]],
    key: Callable[[_Step], Hashable] | None = None,
) -> Iterator[_Step]:
    """Each step once, before it is followed, so that a caller can stop early. Calls may go round, or very deep."""
    todo, seen = list(starts), set[Hashable]()
    while todo:
        step = todo.pop()
        if (identity := key(step) if key else step) not in seen:
            seen.add(identity)
            yield step
            todo += leads_to(step)


def known_as(catalog: Catalog, keys: Iterable[int | str]) -> list[Routine | Relation]:
    """The owner's code and tables with these OIDs or names, in any schema."""
    found: list[Routine | Relation] = []
    for key in keys:
        relations = catalog.named(key) if isinstance(key, str) else [catalog.entry(key).relation]
        found += catalog.routines_known_as(key)
        found += [each for each in relations if each and each.kind in TABLE_KINDS and not each.is_system]
    return found


def used_by(catalog: Catalog, routine: Routine) -> list[Routine | Relation]:
    """What its words name, and what a body that is stored parsed is bound to."""
    return known_as(catalog, [*routine.names, *catalog.bound_to(routine.oid)])


def with_called(catalog: Catalog, routines: Iterable[Routine]) -> Iterator[Routine]:
    """These, and those that they call, however indirectly."""

    def called(routine: Routine) -> list[Routine]:
        return [each for each in used_by(catalog, routine) if isinstance(each, Routine)]

    return walk(routines, called, key=lambda routine: routine.oid)


def evaluated_with(catalog: Catalog, oids: Iterable[int]) -> Iterator[Function]:
    """From these functions and types, through code, views, row security and domains' checks. Built-in ones count."""
    schemas = tuple(catalog.defined.schemas)

    def leads_to(oid: int) -> Iterator[int]:
        yield from catalog.run_on_read(oid)
        if oid in catalog.functions:
            yield from (*catalog.bound_to(oid), *(other for other, _ in catalog.needs(oid)))
            for word in (word for routine in catalog.routines_known_as(oid) for word in routine.names):
                yield from (each.oid for each in catalog.overloads(Name(None, word), schemas))
                yield from (each.oid for each in catalog.named(word))
                yield from (each.oid for each in catalog.types_named.get(word, ()))
        elif relation := catalog.relations.get(oid):
            yield from (each.oid for each in catalog.linked("source", relation))
            yield from catalog.bound_to(oid) if relation.kind == "v" else ()
        else:
            yield from catalog.types_within([oid])

    return filter(None, map(catalog.functions.get, walk(oids, leads_to)))
