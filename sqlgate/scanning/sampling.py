"""Reads a bounded sample of each table, as text."""

from collections.abc import AsyncIterator
from typing import Final

from sqlgate.catalog.model import Catalog, Column, Relation
from sqlgate.catalog.reader import CatalogReader
from sqlgate.scanning import columns
from sqlgate.sql.grammar import quote_name, quote_text

_LONGEST_VALUE: Final = 2_000  # characters
_COLUMNS_PER_QUERY: Final = 20
_BIGINT_AND_NUMERIC: Final = (20, 1700)  # wide enough for a card number
_PAGES_PER_ROW: Final = 0.1
_LOCK_TIMEOUT: Final = "2s"


def tables(catalog: Catalog) -> list[Relation]:
    """Those that need masks of their own. Views and partitions take them from their tables."""
    found = (r for r in catalog.defined.relations if r.kind in "rpf" and not (r.is_partition or r.temporary))
    return sorted(found, key=lambda table: (table.schema, table.name))


def holds_text(catalog: Catalog, column: Column) -> bool:
    base = catalog.base_type(column.type)
    return columns.Column(base.oid, False, base.category).syntax is not None


async def sample(reader: CatalogReader, table: Relation, rows: int) -> AsyncIterator[tuple[Column, list[bytes]]]:
    """Each column that is worth reading, with its values that are neither NULL nor empty."""
    catalog = reader.catalog
    parts = catalog.reachable(table, "child")
    if any(part.kind == "f" for part in parts):  # reading would put another server to work
        return
    wanted = [
        column
        for column in table.columns
        if holds_text(catalog, column) or catalog.base_type(column.type).oid in _BIGINT_AND_NUMERIC
    ]
    if not wanted:
        return
    await reader.fetch(f"SET lock_timeout = '{_LOCK_TIMEOUT}'")
    oids = quote_text("{" + ",".join(str(part.oid) for part in parts) + "}")
    [[pages]] = await reader.fetch(
        "SELECT (coalesce(sum(pg_relation_size(oid)), 0) / current_setting('block_size')::int)::text"
        f" FROM unnest({oids}::oid[]) AS oid"
    )
    # Pages from all over a large table, for its first rows may be unlike the rest.
    percent = min(100.0, 100 * max(rows * _PAGES_PER_ROW, 20) / max(float(pages or 0), 1))
    source = f"{quote_name(table.schema, table.name)} TABLESAMPLE SYSTEM ({percent:.12f}) REPEATABLE (0)"
    for first in range(0, len(wanted), _COLUMNS_PER_QUERY):
        batch = wanted[first : first + _COLUMNS_PER_QUERY]
        texts = ", ".join(f"left(t.{quote_name(column.name)}::text, {_LONGEST_VALUE})" for column in batch)
        found = await reader.fetch(
            f"SELECT {texts} FROM (SELECT {', '.join(quote_name(column.name) for column in batch)}"
            f" FROM {source} ORDER BY md5(ctid::text) LIMIT {rows}) AS t"
        )
        for index, column in enumerate(batch):
            yield column, [value for row in found if (value := row[index])]
