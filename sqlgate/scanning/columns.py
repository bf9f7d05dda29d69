"""Which values hold text, and where inside a binary array or record it lies."""

import struct
from collections.abc import Callable
from enum import Enum, auto
from typing import Final, NamedTuple

from sqlgate.catalog.model import FIRST_USER_OID
from sqlgate.wire.messages import INT16, INT32


class Syntax(Enum):
    """What a piece of text must still be after a change."""

    PLAIN = auto()
    JSON = auto()
    UNTYPED = auto()
    """An array, a record or a type that is not built in."""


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
# Arrays of the types above, and records.
_CONTAINERS: Final = dict.fromkeys((143, 199, 1003, 1009, 1014, 1015, 1263, 2249, 2287, 3807), Syntax.UNTYPED)
_FIXED_SIZES: Final = (8, 16)  # of bigint, timestamp, uuid and others whose bytes could spell anything


class Column(NamedTuple):
    type: int
    binary: bool
    category: str = ""
    """The letter in pg_type.typcategory, if it is known."""
    name: bytes = b""
    table: int = 0
    number: int = 0
    """With `table`, the stored column that it shows unchanged, if there is one."""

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


_Member = tuple[int, int, int]  # type, start, end


def columns_of(row_description: bytes, category_of: Callable[[int], str]) -> list[Column]:
    """The columns of a whole RowDescription message."""
    columns, at = [], 7
    for _ in range(INT16.unpack_from(row_description, 5)[0]):
        start, at = at, row_description.index(b"\0", at) + 1
        table, number, oid, _, _, binary = _FIELD.unpack_from(row_description, at)
        columns.append(Column(oid, bool(binary), category_of(oid), row_description[start : at - 1], table, number))
        at += _FIELD.size
    return columns


def with_texts(value: bytes, column: Column, change: Callable[[bytes, Column], bytes], depth: int = 0) -> bytes:
    """The value after a change to each stretch of text in it, or the very same object if none changes."""
    if column.syntax is None:
        return value
    if not column.binary or column.scalar_syntax:
        return change(value, column)
    if b"\0" not in value:
        return change(value, column) if len(value) not in _FIXED_SIZES or value.isascii() else value
    parts: list[bytes] = []
    copied = 0
    for oid, start, end in _members(value) if depth < _DEEPEST_NESTING else ():
        member = value[start:end]
        if (changed := with_texts(member, Column(oid, True), change, depth + 1)) is not member:
            parts += (value[copied : start - 4], INT32.pack(len(changed)), changed)
            copied = end
    return b"".join((*parts, value[copied:])) if parts else value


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
