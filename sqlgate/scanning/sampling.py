"""Reads a sample of each table, as text, within a limit of time."""

import asyncio
import time
from typing import Final, NamedTuple

from sqlgate.catalog.model import Catalog, Column, Relation
from sqlgate.scanning import columns, names
from sqlgate.sql.grammar import quote_name, quote_text
from sqlgate.wire.conninfo import Upstream
from sqlgate.wire.upstream import ServerLink, UpstreamError, connect

ROWS: Final = 500
SECONDS: Final = 60
_LONGEST_VALUE: Final = 8_000  # characters
_MAX_KEYS: Final = 20_000
_COLUMNS_PER_QUERY: Final = 20
_BIGINT_AND_NUMERIC: Final = (20, 1700)  # wide enough for a card number
_BYTEA_AND_TSVECTOR: Final = (17, 3614)
_PAGES_PER_ROW: Final = 0.1
_SILENT_SERVER_SECONDS: Final = 30
_SETTINGS: Final = {
    "search_path": "pg_catalog, pg_temp",
    "default_transaction_read_only": "on",
    "standard_conforming_strings": "on",
    "bytea_output": "escape",
    "jit": "off",
    "lock_timeout": "1s",
    "statement_timeout": "3s",
}


class Sample(NamedTuple):
    values: dict[str, list[bytes]]
    """By column, without NULLs and empty values."""
    keys: tuple[bytes, ...] = ()
    """Of a key-value table. One row can hold the password, so they come from far more rows than the values."""
    unreadable: frozenset[str] = frozenset()
    problem: str = ""
    """Why there is no sample."""
    references: frozenset[str] = frozenset()
    """The columns of its foreign keys."""
    in_foreign_keys: frozenset[str] = frozenset()
    """Those, and the ones that foreign keys point at."""


def holds_text(catalog: Catalog, column: Column) -> bool:
    base = catalog.base_type(column.type)
    return base.oid in _BYTEA_AND_TSVECTOR or columns.Column(base.oid, False, base.category).syntax is not None


def _is_telling(catalog: Catalog, column: Column) -> bool:
    is_wide = catalog.base_type(column.type).oid in _BIGINT_AND_NUMERIC
    return holds_text(catalog, column) or is_wide or names.is_pin(column.name)


class Sampler:
    def __init__(self, link: ServerLink, catalog: Catalog, rows: int, seconds: float) -> None:
        self._link, self._catalog, self._rows = link, catalog, rows
        self._deadline = time.monotonic() + seconds

    @classmethod
    async def open(cls, upstream: Upstream, catalog: Catalog, rows: int, seconds: float) -> "Sampler":
        link = await connect(upstream, {"application_name": "sqlgate", "client_encoding": "UTF8"})
        calls = (f"pg_catalog.set_config('{name}', '{value}', false)" for name, value in _SETTINGS.items())
        await link.fetch(f"SELECT {', '.join(calls)}")
        return cls(link, catalog, rows, seconds)

    def close(self) -> None:
        self._link.channel.close()

    async def sample(self, table: Relation) -> Sample:
        if any(part.kind == "f" for part in self._catalog.reachable(table, "child", "source")):
            return Sample({}, problem="its rows are on another server")
        try:
            return await self._sample(table)
        except TimeoutError:
            return Sample({}, problem="sampling ran out of time: raise --seconds")
        except UpstreamError as error:
            if not error.server_message:
                raise
            # The server's own message could quote a value.
            return Sample({}, problem=f"SQLSTATE {error.sqlstate}")

    async def _sample(self, table: Relation) -> Sample:
        catalog = self._catalog
        readable = await self._fetch(
            f"SELECT attname::text FROM pg_attribute WHERE attrelid = {table.oid} AND attnum > 0"
            " AND has_column_privilege(attrelid, attnum, 'SELECT')"
        )
        unreadable = frozenset(table.column_names) - {(name or b"").decode() for (name,) in readable}
        wanted = [
            column.name
            for column in table.columns
            if _is_telling(catalog, column) and (column.name not in unreadable or not readable)
        ]
        values: dict[str, list[bytes]] = {}
        for first in range(0, len(wanted), _COLUMNS_PER_QUERY):
            batch = wanted[first : first + _COLUMNS_PER_QUERY]
            found = await self._rows_of(table, batch)
            if not found and await self._hides_rows(table):
                return Sample({}, problem="row security hides its rows")
            values |= {name: [value for row in found if (value := row[at])] for at, name in enumerate(batch)}
        keys: list[bytes] = []
        for key in names.keys_and_values(table)[0]:
            if key not in unreadable:
                source = f"SELECT {quote_name(key)} FROM {quote_name(table.schema, table.name)} LIMIT {_MAX_KEYS}"
                found = await self._fetch(f"SELECT DISTINCT left(k::text, 100) FROM ({source}) AS t (k)")
                keys += [name for (name,) in found if name]
        if not any(map(names.may_hold_codes, table.column_names)):
            return Sample(values, tuple(keys), unreadable)
        references = await self._in_foreign_keys(table, "conrelid", "conkey")
        referenced = await self._in_foreign_keys(table, "confrelid", "confkey")
        return Sample(values, tuple(keys), unreadable, references=references, in_foreign_keys=references | referenced)

    async def _in_foreign_keys(self, table: Relation, side: str, key: str) -> frozenset[str]:
        found = await self._fetch(
            f"SELECT attname::text FROM pg_constraint JOIN pg_attribute ON attrelid = {side} AND attnum = ANY ({key})"
            f" WHERE contype = 'f' AND {side} = {table.oid}"
        )
        return frozenset((name or b"").decode() for (name,) in found)

    async def _rows_of(self, table: Relation, wanted: list[str]) -> list[list[bytes | None]]:
        texts = ", ".join(f"left(t.{quote_name(name)}::text, {_LONGEST_VALUE})" for name in wanted)
        source = f"SELECT {', '.join(map(quote_name, wanted))} FROM {quote_name(table.schema, table.name)}"
        if table.kind != "v":
            oids = quote_text("{" + ",".join(str(part.oid) for part in self._catalog.reachable(table, "child")) + "}")
            [[pages]] = await self._fetch(
                "SELECT (coalesce(sum(pg_relation_size(oid)), 0) / current_setting('block_size')::int)::text"
                f" FROM unnest({oids}::oid[]) AS oid"
            )
            # Pages from all over a large table, for its first rows may be unlike the rest.
            percent = min(100.0, 100 * max(self._rows * _PAGES_PER_ROW, 20) / max(float(pages or 0), 1))
            spread = f"TABLESAMPLE SYSTEM ({percent:.12f}) REPEATABLE (0) ORDER BY hashint8(row_number() OVER ())"
            if found := await self._fetch(f"SELECT {texts} FROM ({source} {spread} LIMIT {self._rows}) AS t"):
                return found
        # A bloated or compressed table can have no rows in the pages that were picked.
        return await self._fetch(f"SELECT {texts} FROM ({source} LIMIT {self._rows}) AS t")

    async def _hides_rows(self, table: Relation) -> bool:
        sql = f"SELECT WHERE row_security_active({table.oid}::oid) AND pg_relation_size({table.oid}::oid) > 0"
        return bool(await self._fetch(sql))

    async def _fetch(self, sql: str) -> list[list[bytes | None]]:
        if time.monotonic() >= self._deadline:
            raise TimeoutError
        try:
            async with asyncio.timeout(_SILENT_SERVER_SECONDS):
                return await self._link.fetch(sql)
        except TimeoutError:
            raise UpstreamError("the database stopped answering") from None
