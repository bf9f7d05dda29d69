"""Which values hold text, and where inside a binary array or record it lies."""

import struct
from collections.abc import Callable, Iterator
from typing import Final, NamedTuple

from sqlgate.catalog.model import FIRST_USER_OID
from sqlgate.scanning.text import Syntax
from sqlgate.wire.messages import INT16, INT32

UNKNOWN: Final = 0
JSONB: Final = 3802
JSONB_VERSION: Final = b"\x01"

_FIELD: Final = struct.Struct("!IhIhih")  # what follows a column's name in a RowDescription
_OID: Final = struct.Struct("!I")
_ARRAY_HEADER: Final = struct.Struct("!iiI")
_MAX_DIMENSIONS: Final = 6
_DEEPEST_NESTING: Final = 32
_SCALARS: Final = {
    **dict.fromkeys((19, 25, 142, 705, 1042, 1043, 2275), Syntax.PLAIN),  # name, text, xml, ... cstring
    **dict.fromkeys((114, JSONB), Syntax.JSON),
}
_CONTAINERS: Final = {
    **dict.fromkeys((143, 1003, 1009, 1014, 1015, 1263), Syntax.PLAIN),  # arrays of the plain types
    **dict.fromkeys((199, 3807, 2249, 2287), Syntax.UNTYPED),  # json[], jsonb[], record, record[]
}
_FIXED_SIZES: Final = (8, 16)  # of bigint, timestamp, uuid and others whose bytes could spell anything


class Column(NamedTuple):
    type: int
    binary: bool
    category: str = ""
    """The letter in pg_type.typcategory, if it is known."""

    @property
    def scalar_syntax(self) -> Syntax | None:
        return Syntax.PLAIN if self.category == "S" else _SCALARS.get(self.type)

    @property
    def syntax(self) -> Syntax | None:
        """That of the value's text format. None for a type that holds no text."""
        if known := self.scalar_syntax or _CONTAINERS.get(self.type):
            return known
        unlisted = self.type == UNKNOWN or self.type >= FIRST_USER_OID
        may_hold_text = self.category == "C" or (unlisted and self.category in ("A", "U", ""))
        return Syntax.UNTYPED if may_hold_text else None


Piece = tuple[int, int, Syntax]
_Member = tuple[int, int, int]  # type, start, end


def columns_of(row_description: bytes, category_of: Callable[[int], str]) -> list[Column]:
    """The columns of a whole RowDescription message."""
    columns, at = [], 7
    for _ in range(INT16.unpack_from(row_description, 5)[0]):
        at = row_description.index(b"\0", at) + 1
        _, _, oid, _, _, binary = _FIELD.unpack_from(row_description, at)
        columns.append(Column(oid, bool(binary), category_of(oid)))
        at += _FIELD.size
    return columns


def pieces(value: bytes, column: Column, offset: int = 0, depth: int = 0) -> Iterator[Piece]:
    """The start, end and syntax of each stretch of text in a value."""
    if (syntax := column.syntax) is None:
        return
    if not column.binary or column.scalar_syntax:
        yield offset, offset + len(value), syntax
    elif b"\0" not in value:
        if len(value) not in _FIXED_SIZES or value.isascii():
            yield offset, offset + len(value), Syntax.JSON  # the stricter of the two that it can be
    elif depth < _DEEPEST_NESTING:
        for oid, start, end in _members(value):
            yield from pieces(value[start:end], Column(oid, True), offset + start, depth + 1)


def _members(value: bytes) -> list[_Member]:
    """Those of an array, a record or an hstore. Their framing tells them apart: it must fit exactly."""
    if len(value) < _ARRAY_HEADER.size:
        return []
    count, has_nulls, element = _ARRAY_HEADER.unpack_from(value)
    if 0 < count <= _MAX_DIMENSIONS and has_nulls in (0, 1):
        elements = _counted(value, _ARRAY_HEADER.size + 8 * count, element)
        if elements:
            return elements
    if len(fields := _counted(value, 4, None)) == count:
        return fields
    return keys_and_values if len(keys_and_values := _counted(value, 4, 25)) == 2 * count else []


def _counted(value: bytes, at: int, oid: int | None) -> list[_Member]:
    """The length-prefixed members from `at` to the very end. Without `oid`, each names its own type."""
    members = []
    while at + (8 if oid is None else 4) <= len(value):
        member_type = oid
        if member_type is None:
            (member_type,) = _OID.unpack_from(value, at)
            at += 4
        start = at + 4
        at = start + max(INT32.unpack_from(value, at)[0], 0)
        members.append((member_type, start, at))
    return members if at == len(value) else []
