"""What DROP ... CASCADE takes from tables that it does not name, by way of types and functions."""

from collections.abc import Iterable, Iterator

from sqlgate.catalog.model import FIRST_USER_OID, Catalog, Column, Relation


def dropped_with(catalog: Catalog, oids: Iterable[int]) -> tuple[set[int], dict[int, list[str]]]:
    """The relations, types and functions that go with these; and the columns that go from the relations that stay."""
    gone, fresh, columns = set[int](), set(oids), dict[int, list[str]]()
    while fresh:
        gone |= fresh
        fresh = {each for oid in fresh for each in _parts(catalog, oid)} - gone
        if fresh:
            continue
        needing = {(oid, number) for oid in catalog.marked("needs") for on, number in catalog.needs(oid) if on in gone}
        fresh = {oid for oid, number in needing if not number} - gone
        columns = {}
        for relation in (each for each in catalog.defined.relations if each.oid not in gone):
            for column in relation.columns:
                if column.type in gone or (column.generated and (relation.oid, column.number) in needing):
                    columns.setdefault(relation.oid, []).append(column.name)
                    if (relation.oid, column.number) in catalog.needs(relation.oid):  # it is in the partition key
                        fresh.add(relation.oid)
    return gone, columns


def _parts(catalog: Catalog, oid: int) -> Iterator[int]:
    if relation := catalog.relations.get(oid):
        yield from filter(None, [relation.row_type, *(child.oid for child in catalog.linked("child", relation))])
    elif kind := catalog.types.get(oid):
        yield from filter(None, [kind.array, *(each.oid for each in catalog.relations_of_type(oid))])


def holding_rows_of(catalog: Catalog, oids: Iterable[int]) -> list[Relation]:
    """The tables with a column whose values contain rows of these relations, and so lose a field when they do."""
    row_types = {catalog.relations[oid].row_type for oid in oids}

    def holds(column: Column) -> bool:
        return column.type >= FIRST_USER_OID and not row_types.isdisjoint(catalog.types_within([column.type]))

    return [table for table in catalog.defined.relations if any(map(holds, table.columns))] if row_types else []
