"""A statement and its parameters without their spelling. Two forms are equal only if Postgres reads them alike."""

import struct
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Final

from sqlgate.admission.permit import Statement
from sqlgate.catalog.model import Catalog
from sqlgate.sql import grammar
from sqlgate.sql.assignments import Assignment, assignments
from sqlgate.sql.extents import without_positions
from sqlgate.sql.shape import without_comments
from sqlgate.wire import messages
from sqlgate.wire.parameters import decoded_parameters

_LONGEST_PARSED: Final = 1 << 20  # bytes; parsing more would stall the other sessions
_LONGEST_CACHED: Final = 4096
_TEXT_TYPES: Final = frozenset({19, 25, 705, 1042, 1043})
"""Their binary form is their text."""
_DECODED_EXACTLY: Final = frozenset({16, 17, 20, 21, 23, 26, 700, 701, 1082, 1083, 1114, 1184, 2950})
"""The text that they are decoded to means that same value under any setting."""
_NUMERIC, _UUID = 1700, 2950


def unusual_settings(values: Mapping[str, str], catalog: Catalog) -> tuple[tuple[str, str], ...]:
    """Those that change what a statement means, and differ from the server's own."""
    own = catalog.built_in.defaults
    found = ((name, values[name]) for name in own if name in values)
    return tuple((name, value) for name, value in found if _effect(name, value) != _effect(name, own[name]))


def _effect(name: str, value: str) -> str:
    """Drivers set these two as they connect."""
    if name == "extra_float_digits":
        return str(min(int(value), 1))
    return "UTC" if name == "TimeZone" and value.removeprefix("Etc/") in ("UTC", "GMT") else value


def canonical_text(statement: Statement) -> bytes:
    """The parse tree of what the server is sent, in which every table has its schema."""
    return canonical_sql(statement.sent())


def canonical_sql(sql: bytes) -> bytes:
    if len(sql) > _LONGEST_PARSED:
        return without_comments(sql).rstrip(b"; \t\r\n")
    return _cached_tree(sql) if len(sql) <= _LONGEST_CACHED else _tree(sql)


def assignments_in(statement: Statement) -> set[Assignment]:
    if not statement.admission.effects.writes:
        return set()
    return assignments(grammar.parse(statement.sql)) if len(statement.sql) <= _LONGEST_PARSED else set()


def _tree(sql: bytes) -> bytes:
    return without_positions(grammar.parse(sql))


_cached_tree: Final = lru_cache(maxsize=256)(_tree)


def canonical_parameters(statement: Statement) -> Iterator[bytes]:
    """Each with its declared type, which picks operators and casts. A binary value becomes text where it can."""
    if not statement.bound:
        return
    try:
        values, are_binary = messages.parameters(statement.bound)
    except messages.ProtocolViolation:
        yield statement.bound
        return
    types = statement.described_types or statement.types
    texts = decoded_parameters(statement.bound, types) if any(are_binary) else []
    for index, (value, is_binary) in enumerate(zip(values, are_binary, strict=False)):
        oid, form = _type_at(types, index), "text"
        if value is None:
            value, form = b"", "null"
        elif is_binary and (oid in _DECODED_EXACTLY or (oid == _NUMERIC and _fits_its_scale(value))):
            value = (texts[index] or "").encode()
        elif is_binary and oid not in _TEXT_TYPES:
            form = "binary"
        if oid == _UUID:
            value = value.replace(b"-", b"").lower()
        codec = "" if value.isascii() else statement.stamp.codec
        yield f"{_type_at(statement.types, index)} {form} {codec} ".encode() + value


def _type_at(types: bytes, index: int) -> int:
    """0 where Parse left it to the server."""
    return int.from_bytes(types[2 + 4 * index : 6 + 4 * index])


def _fits_its_scale(numeric: bytes) -> bool:
    """Postgres cuts off digits beyond the scale, which decoding would round."""
    count, weight, _, scale = struct.unpack_from("!HhHH", numeric.ljust(8, b"\0"))
    excess = 4 * (count - 1 - weight) - scale
    return bool(excess <= 0 or (excess < 4 and int.from_bytes(numeric[-2:]) % 10**excess == 0))
