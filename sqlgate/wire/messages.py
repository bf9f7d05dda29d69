"""Building and reading protocol messages, under Postgres's own names."""

import struct
from collections.abc import Mapping, Sequence
from typing import Final

INT16: Final = struct.Struct("!H")
INT32: Final = struct.Struct("!i")
HEADER: Final = struct.Struct("!Bi")

# From the client.
BIND, CLOSE, DESCRIBE, EXECUTE, FUNCTION_CALL, FLUSH, PARSE, QUERY, SYNC, TERMINATE = b"BCDEFHPQSX"
# From the server.
PARSE_COMPLETE, BIND_COMPLETE, CLOSE_COMPLETE, NO_DATA, PORTAL_SUSPENDED = b"123ns"
NOTIFICATION, COMMAND_COMPLETE, DATA_ROW, ERROR, COPY_IN, COPY_OUT, EMPTY_QUERY = b"ACDEGHI"
NOTICE, PARAMETER_STATUS, ROW_DESCRIPTION, READY, PARAMETER_DESCRIPTION = b"NSTZt"
# From either.
COPY_DONE, COPY_DATA, COPY_FAIL = b"cdf"


class ProtocolViolation(Exception):
    """The peer sent bytes that are not the protocol. The connection cannot go on."""


def message(kind: int, body: bytes = b"") -> bytes:
    return HEADER.pack(kind, len(body) + 4) + body


SYNC_MESSAGE: Final = message(SYNC)
FLUSH_MESSAGE: Final = message(FLUSH)
STATEMENT, PORTAL = b"S", b"P"  # the subject of a Describe or a Close
ALL_ROWS: Final = bytes(4)
DESCRIBE_UNNAMED: Final = message(DESCRIBE, b"P\0")


def query(sql: bytes) -> bytes:
    return HEADER.pack(QUERY, len(sql) + 5) + sql + b"\0"


def parse(name: bytes, sql: bytes, parameter_types: bytes = b"\0\0") -> bytes:
    body = b"\0".join((name, sql, parameter_types))
    return HEADER.pack(PARSE, len(body) + 4) + body


def bind(portal: bytes, statement: bytes, bound: bytes) -> bytes:
    """`bound` is all that follows the two names: formats, values and result formats."""
    body = b"\0".join((portal, statement, bound))
    return HEADER.pack(BIND, len(body) + 4) + body


def execute(portal: bytes, row_limit: bytes = ALL_ROWS) -> bytes:
    return message(EXECUTE, b"%b\0%b" % (portal, row_limit))


def describe(subject: bytes, name: bytes) -> bytes:
    return message(DESCRIBE, b"%b%b\0" % (subject, name))


def close(subject: bytes, name: bytes) -> bytes:
    return message(CLOSE, b"%b%b\0" % (subject, name))


def ready(status: bytes) -> bytes:
    return message(READY, status)


def parameter_status(name: bytes, value: bytes) -> bytes:
    return message(PARAMETER_STATUS, b"%b\0%b\0" % (name, value))


def report(kind: int, fields: Mapping[bytes, bytes]) -> bytes:
    """An ErrorResponse or a NoticeResponse, from its fields by their one-letter codes."""
    return message(kind, b"".join(b"%b%b\0" % field for field in fields.items() if field[1]) + b"\0")


def error(
    sqlstate: str,
    text: str,
    *,
    detail: str = "",
    hint: str = "",
    position: int | None = None,
    routine: str = "",
    severity: str = "ERROR",
    codec: str = "utf-8",
) -> bytes:
    fields = {b"S": severity, b"V": severity, b"C": sqlstate, b"M": text, b"D": detail, b"H": hint}
    fields |= {b"P": str(position or ""), b"R": routine}
    return report(
        ERROR if severity in ("ERROR", "FATAL") else NOTICE,
        {code: value.replace("\0", "").encode(codec, "replace") for code, value in fields.items()},
    )


def report_fields(whole: bytes) -> dict[bytes, bytes]:
    return {field[:1]: field[1:] for field in whole[5:].split(b"\0") if field}


def values(whole: bytes, at: int = 5) -> tuple[list[bytes | None], int]:
    """The counted list of nullable values in a DataRow or a Bind, and where it ends."""
    (count,) = INT16.unpack_from(whole, at)
    at += 2
    found: list[bytes | None] = []
    for _ in range(count):
        (size,) = INT32.unpack_from(whole, at)
        at += 4
        found.append(whole[at : at + size] if size >= 0 else None)
        at += max(size, 0)
    return found, at


def column_types(row_description: bytes) -> list[tuple[bytes, int]]:
    """The name and the type's OID of each column."""
    columns, rest = [], row_description[7:]
    while rest:
        name, _, rest = rest.partition(b"\0")
        columns.append((name, int.from_bytes(rest[6:10])))
        rest = rest[18:]
    return columns


def data_row(columns: Sequence[bytes | None]) -> bytes:
    cells = (INT32.pack(-1) if cell is None else INT32.pack(len(cell)) + cell for cell in columns)
    return message(DATA_ROW, INT16.pack(len(columns)) + b"".join(cells))


def parameter_types(declared: bytes) -> tuple[int, ...]:
    """A Parse's type OIDs, from the bytes that follow its text."""
    return struct.unpack_from(f"!{max(len(declared) - 2, 0) // 4}I", declared, min(2, len(declared)))


def without_result_formats(bound: bytes) -> bytes:
    if not bound:
        return b""
    try:
        at = 4 + 2 * INT16.unpack_from(bound)[0]
        for _ in range(INT16.unpack_from(bound, at - 2)[0]):
            (size,) = INT32.unpack_from(bound, at)
            at += size + 4 if size > 0 else 4
    except struct.error:
        raise ProtocolViolation("malformed Bind message") from None
    return bound[:at]


def parameters(bound: bytes) -> tuple[list[bytes | None], list[bool]]:
    """A Bind's parameters, and whether each is binary, from the bytes that follow its two names."""
    try:
        (count,) = INT16.unpack_from(bound)
        formats = [bool(code) for code in struct.unpack_from(f"!{count}H", bound, 2)] or [False]
        found, _ = values(bound, 2 + 2 * count)
    except struct.error:
        raise ProtocolViolation("malformed Bind message") from None
    return found, formats * len(found) if count <= 1 else formats
