"""The rows that one transaction changed, before and after.

A row is Postgres's own text for a record, such as `(1,"a b",)`, in UTF-8 and under `TEXT_SETTINGS`. Equal values
therefore have equal text, whatever the agent had set, and the text gives the exact value back.
"""

import re
from collections.abc import Iterator
from typing import Final, Literal, NamedTuple

from msgspec import Struct

TEXT_SETTINGS: Final = {
    "DateStyle": "ISO, MDY",
    "IntervalStyle": "postgres",
    "TimeZone": "UTC",
    "extra_float_digits": "1",
    "bytea_output": "hex",
    "lc_monetary": "C",
    "quote_all_identifiers": "off",
    "search_path": "pg_catalog, pg_temp",
}
Values = dict[str, str | None]
"""By column."""
Pair = tuple[bytes | None, bytes | None]
"""A row before and after. An insert has no before, and a delete no after."""
_FIELD: Final = re.compile(r'[(,](?:"((?:[^"]|"")*+)"|([^,)]+))?')
_DOUBLED: Final = re.compile(r'(["\\])\1')


def fields_of(row: bytes) -> list[str | None]:
    """A byte of a SQL_ASCII database that is not UTF-8 becomes a lone surrogate."""
    text = row.decode(errors="surrogateescape")
    if '""' not in text and "\\" not in text:  # nothing is doubled, and no string is empty
        return [quoted or bare or None for quoted, bare in _FIELD.findall(text)]
    return [field[2] if field[1] is None else _DOUBLED.sub(r"\1", field[1]) for field in _FIELD.finditer(text)]


def count_fields(row: bytes) -> int:
    """Every other piece between quotes is outside them, since a quote within a value is doubled."""
    return b"".join(row.split(b'"')[::2]).count(b",") + 1


def spelt_fields(row: bytes) -> list[bytes]:
    """As the row spells them, quotes included."""
    return [
        field[0][1:].encode(errors="surrogateescape") for field in _FIELD.finditer(row.decode(errors="surrogateescape"))
    ]


class Change(NamedTuple):
    operation: Literal["insert", "update", "delete"]
    key: Values
    """Of the row after, or of a deleted one. Empty if the table has no key."""
    before: Values | None
    after: Values | None


class TableRows(Struct, omit_defaults=True, gc=False):
    """A table's net change: a row that was updated twice is here once. Partitions go under their topmost table."""

    oid: int
    schema: str
    name: str
    columns: tuple[str, ...]
    types: tuple[str, ...]
    """As `format_type` gives them."""
    key: tuple[str, ...]
    """The primary key's columns, if there is one."""
    pairs: list[Pair]
    gap: str = ""
    """Why rows, or one side of some pairs, may be missing. Empty if the rows are proven complete."""
    has_unpaired: bool = False
    """An update may be here as a delete and an insert, as when a row moves to another partition under a new key."""
    dropped: bool = False
    dropped_columns: tuple[str, ...] = ()
    """They are among `columns`, and are NULL in every row after."""

    @property
    def full_name(self) -> str:
        return f"{self.schema}.{self.name}"

    def values(self, row: bytes) -> Values:
        return dict(zip(self.columns, fields_of(row), strict=False))

    def changes(self) -> Iterator[Change]:
        for pair in self.pairs:
            before, after = (None if row is None else self.values(row) for row in pair)
            latest = after or before or {}
            operation: Literal["insert", "update", "delete"]
            operation = "insert" if before is None else "delete" if after is None else "update"
            yield Change(operation, {name: latest[name] for name in self.key}, before, after)


class ChangedRows(Struct, gc=False):
    """Temporary tables are left out."""

    tables: list[TableRows]

    @property
    def is_complete(self) -> bool:
        return not any(table.gap for table in self.tables)

    @property
    def gaps(self) -> dict[str, str]:
        return {table.full_name: table.gap for table in self.tables if table.gap}
