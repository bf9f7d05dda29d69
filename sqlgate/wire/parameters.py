"""A Bind's parameters as text, for people."""

import struct
from collections.abc import Callable
from uuid import UUID

from sqlgate.wire import messages


def _number(layout: str) -> Callable[[bytes], object]:
    return lambda value: struct.unpack(layout, value)[0]


# By type OID. Drivers' own loaders trust the lengths in a value, which an agent chose.
_BINARY: dict[int, Callable[[bytes], object]] = {
    16: lambda value: "t" if _number("?")(value) else "f",
    20: _number("!q"),
    21: _number("!h"),
    23: _number("!i"),
    25: bytes.decode,
    114: bytes.decode,
    700: _number("!f"),
    701: _number("!d"),
    1043: bytes.decode,
    2950: lambda value: UUID(bytes=value),
}


def decoded_parameters(bound: bytes, types: bytes) -> list[str | None]:
    if not bound:
        return []
    try:
        values, formats = messages.parameters(bound)
    except messages.ProtocolViolation:
        return [_hex(bound)]
    found: list[str | None] = []
    for index, value in enumerate(values):
        if value is None:
            found.append(None)
        elif index < len(formats) and not formats[index]:
            found.append(value.decode(errors="backslashreplace"))
        else:
            found.append(_binary(value, int.from_bytes(types[2 + 4 * index : 6 + 4 * index])))
    return found


def _binary(value: bytes, oid: int) -> str:
    try:
        return str(_BINARY.get(oid, _hex)(value))
    except (ValueError, struct.error):
        return _hex(value)


def _hex(value: bytes) -> str:
    return "\\x" + value.hex()
