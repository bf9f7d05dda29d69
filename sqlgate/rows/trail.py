"""What a transaction has shown of its rows while it ran: what its writes returned, and what it was about to destroy."""

from collections.abc import Mapping, Sequence
from typing import Final, NamedTuple

from msgspec import Struct

from sqlgate.catalog.model import Relation
from sqlgate.rows.layout import Layout

MAX_RETURNED: Final = 1 << 16
"""Characters of one hidden column. A row that is longer is read again."""
ROW_OVERHEAD: Final = 200
"""Bytes that each version of a row counts for, beyond its text."""


class Returning(NamedTuple):
    """The columns that the gate has added to the end of a write's RETURNING."""

    sides: tuple[str, ...]
    """`old`, `new` or both, in that order."""
    columns: tuple[str, ...]
    """Of the rows whose text they carry."""


class Version(Struct, gc=False):
    oid: int
    ctid: bytes
    text: bytes | None


class Destroyed(NamedTuple):
    """A table's rows as they were before the transaction, taken just before a TRUNCATE, a drop or a rewrite."""

    relation: Relation
    top: Relation
    layout: Layout
    rows: Sequence[bytes]
    filled: tuple[str, ...]
    """If there are any, the rows are only those with a value in one of these columns, which were being dropped."""
    gap: str
    only_if_rewritten: bool = False


class TrailMark(NamedTuple):
    length: int
    size: int
    destroyed: Mapping[int, Destroyed]


class Trail:
    __slots__ = ("destroyed", "returned", "size")

    def __init__(self) -> None:
        self.returned: list[tuple[Returning, Sequence[bytes | None]]] = []
        self.size = 0
        self.destroyed: Mapping[int, Destroyed] = {}

    @property
    def destroyed_size(self) -> int:
        size = 0
        for each in self.destroyed.values():
            size += sum(map(len, each.rows)) + ROW_OVERHEAD * len(each.rows)
        return size

    def add_returned(self, returning: Returning, values: Sequence[bytes | None], max_size: int) -> None:
        if self.size < max_size:
            self.returned.append((returning, values))
            for value in values:
                self.size += len(value or b"") + ROW_OVERHEAD

    def add_destroyed(self, destroyed: Destroyed) -> None:
        self.destroyed = {**self.destroyed, destroyed.relation.oid: destroyed}

    def mark(self) -> TrailMark:
        return TrailMark(len(self.returned), self.size, self.destroyed)

    def go_back(self, mark: TrailMark) -> None:
        del self.returned[mark.length :]
        self.size, self.destroyed = mark.size, mark.destroyed


def versions_in(returning: Returning, values: Sequence[bytes | None]) -> tuple[Version | None, Version | None]:
    """The old and the new one of a returned row."""
    sides = returning.sides
    return _version(values[0]) if sides[0] == "old" else None, _version(values[-1]) if sides[-1] == "new" else None


def _version(value: bytes | None) -> Version | None:
    """None for the side that an upsert's or a MERGE's row does not have."""
    if not value or value[0] == 32:
        return None
    oid, ctid, text = value.split(b" ", 2)
    return Version(int(oid), ctid, text if text and len(value) < MAX_RETURNED else None)
