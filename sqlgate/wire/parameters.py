"""A Bind's parameters as text, for people."""

import math
import re
import struct
from collections.abc import Callable
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from ipaddress import ip_address
from typing import Final
from uuid import UUID

from sqlgate.wire import messages

_MICROSECOND: Final = timedelta(microseconds=1)
_NOT_FINITE: Final = {0xC000: "NaN", 0xD000: "Infinity", 0xF000: "-Infinity"}
_MAX_DIGITS: Final = 1000
_MAX_DIMENSIONS: Final = 6
_ARRAYS: Final = frozenset(
    {199, 651, 1000, 1001, 1002, 1003, 1005, 1007, 1009, 1014, 1015, 1016, 1021, 1022, 1028, 1041}
    | {1115, 1182, 1183, 1185, 1187, 1231, 1270, 2951, 3807}
)


def _number(layout: str) -> Callable[[bytes], object]:
    return lambda value: struct.unpack(layout, value)[0]


def _numeric(value: bytes) -> str:
    count, weight, sign, scale = struct.unpack_from("!HhHH", value)
    groups = struct.unpack(f"!{count}H", value[8:])
    if sign in _NOT_FINITE:
        return _NOT_FINITE[sign]
    if max(abs(weight) * 4, scale) > _MAX_DIGITS:  # eight bytes could stand for 131,072 digits
        raise ValueError
    digits = "".join(f"{group:04}" for group in groups) or "0"
    return format(Decimal(f"{'-' * bool(sign)}{digits}e{4 * (weight + 1 - count)}"), f".{scale}f")


def _since_2000(layout: str, start: date, unit: timedelta) -> Callable[[bytes], object]:
    def decode(value: bytes) -> object:
        (units,), bound = struct.unpack(layout, value), 2 ** (8 * len(value) - 1)
        return {bound - 1: "infinity", -bound: "-infinity"}.get(units) or start + units * unit

    return decode


def _time(value: bytes) -> object:
    return (datetime.min + struct.unpack("!q", value)[0] * _MICROSECOND).time()


def _time_with_zone(value: bytes) -> str:
    _, west = struct.unpack("!qi", value)
    return str(time.fromisoformat(str(_time(value[:8]))).replace(tzinfo=timezone(timedelta(seconds=-west))))


def _interval(value: bytes) -> str:
    micros, days, months = struct.unpack("!qii", value)
    return f"{months} mons {days} days {Decimal(micros) / 1_000_000:f} secs"


def _address(value: bytes) -> str:
    return f"{ip_address(value[4:])}/{value[1]}"


def _array(value: bytes) -> str:
    depth, _, oid = struct.unpack_from("!IiI", value)
    if depth > _MAX_DIMENSIONS or oid in _ARRAYS:
        raise ValueError
    lengths, at = struct.unpack_from(f"!{2 * depth}I", value, 12)[::2], 12 + 8 * depth
    items = []
    while at < len(value):
        (size,) = struct.unpack_from("!i", value, at)
        text = None if size < 0 else _binary(value[at + 4 : at + 4 + size], oid)
        items.append("NULL" if text is None else _in_array(text))
        at += 4 + max(size, 0)
    if at != len(value) or len(items) != (math.prod(lengths) if depth else 0):
        raise ValueError
    for length in reversed(lengths):
        items = ["{" + ",".join(items[i : i + length]) + "}" for i in range(0, len(items), length)]
    return items[0] if items else "{}"


def _in_array(text: str) -> str:
    if re.fullmatch(r"[\w.:+-]+", text) and text.upper() != "NULL":
        return text
    return '"' + re.sub(r'["\\]', r"\\\g<0>", text) + '"'


# By type OID. Drivers' own loaders trust the lengths in a value, which an agent chose.
_BINARY: dict[int, Callable[[bytes], object]] = {
    **dict.fromkeys((18, 19, 25, 114, 142, 705, 1042, 1043), bytes.decode),
    **dict.fromkeys((650, 869), _address),
    **dict.fromkeys(_ARRAYS, _array),
    16: lambda value: "t" if _number("?")(value) else "f",
    20: _number("!q"),
    21: _number("!h"),
    23: _number("!i"),
    26: _number("!I"),
    700: _number("!f"),
    701: _number("!d"),
    1082: _since_2000("!i", date(2000, 1, 1), timedelta(days=1)),
    1083: _time,
    1114: _since_2000("!q", datetime(2000, 1, 1), _MICROSECOND),
    1184: _since_2000("!q", datetime(2000, 1, 1, tzinfo=UTC), _MICROSECOND),
    1186: _interval,
    1266: _time_with_zone,
    1700: _numeric,
    2950: lambda value: UUID(bytes=value),
    3802: lambda value: value[1:].decode(),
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
    except (ValueError, OverflowError, struct.error):
        return _hex(value)


def _hex(value: bytes) -> str:
    return "\\x" + value.hex()
