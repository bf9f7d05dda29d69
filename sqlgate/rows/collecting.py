"""All of a transaction's changed rows, from the search and from the tables that are read whole."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from sqlgate.catalog.model import Catalog
from sqlgate.rows.destroyed import after_creation, after_destruction
from sqlgate.rows.model import ChangedRows, TableRows
from sqlgate.rows.reading import Reader
from sqlgate.rows.returned import as_returned
from sqlgate.rows.search import Search, rows_of
from sqlgate.rows.trail import Trail
from sqlgate.rows.versions import Tuples, Versions


class Work(NamedTuple):
    """What is known of a transaction without asking."""

    tuples: Mapping[int, Tuples]
    trail: Trail
    created: Collection[int]
    """The relations that it has made."""
    before: Catalog | None
    """As it began, if it has changed the schema."""


async def changed_rows(reader: Reader, has_time: Callable[[], bool] | None, work: Work) -> ChangedRows:
    if not (work.before or work.created or work.trail.destroyed):
        returned = await reader.compute(len(work.trail.returned), as_returned, reader, work.tuples, work.trail)
        if returned is not None:
            return ChangedRows(returned)
    relations, whole = reader.catalog.relations, list[TableRows]()
    for oid, was in work.trail.destroyed.items():
        is_intact = was.only_if_rewritten and oid in relations and relations[oid].filenode == was.relation.filenode
        if oid in work.tuples or not is_intact:
            whole.append(await after_destruction(reader, was, has_changes=oid in work.tuples))
    for oid in work.created:
        if oid in work.tuples and oid in relations:
            whole.append(await after_creation(reader, relations[oid]))
    found = await versions(reader, has_time, work)
    searched = await reader.compute(sum(len(table.old) + len(table.own) for table in found), rows_of, found)
    return ChangedRows(_merged([*whole, *searched]) if whole else searched)


async def versions(reader: Reader, has_time: Callable[[], bool] | None, work: Work) -> list[Versions]:
    """In the tables whose counters still tell what the transaction has done."""
    tuples, trail, created, before = work
    if before or trail.destroyed or created:
        gone = {*trail.destroyed, *created, *(oid for oid in tuples if oid not in reader.catalog.relations)}
        tuples = {oid: counts for oid, counts in tuples.items() if oid not in gone}
    found = await Search(reader, has_time).find(tuples, trail)
    for table in found:
        if before and (was := before.relations.get(table.relation.oid)) and was.filenode != table.relation.filenode:
            table.note_gap("the table was rewritten while its rows were being changed")
    return found


def _merged(tables: Iterable[TableRows]) -> list[TableRows]:
    """The partitions of one table come together, if they still have the same columns."""
    alike = defaultdict[object, list[TableRows]](list)
    for table in tables:
        if table.pairs or table.gap:
            alike[table.oid, table.columns, table.dropped_columns].append(table)
    return [
        replace(
            first,
            pairs=[pair for each in (first, *rest) for pair in each.pairs],
            gap=next(filter(None, (each.gap for each in (first, *rest))), ""),
            has_unpaired=any(each.has_unpaired for each in (first, *rest)),
        )
        for first, *rest in alike.values()
    ]
