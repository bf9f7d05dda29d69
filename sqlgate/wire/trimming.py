"""Takes the last columns off a result, and makes room for them in a Bind."""

import struct

from sqlgate.wire import messages
from sqlgate.wire.messages import DATA_ROW, HEADER, INT16, INT32, ROW_DESCRIPTION

_COLUMN_FACTS = 19  # the bytes that follow a column's name, from the zero that ends it


def trim_description(whole: bytes, columns: int) -> bytes:
    kept, at = INT16.unpack_from(whole, 5)[0] - columns, 7
    for _ in range(kept):
        at = whole.index(0, at) + _COLUMN_FACTS
    return messages.message(ROW_DESCRIPTION, INT16.pack(kept) + whole[7:at])


def trim_row(data: bytes, start: int, columns: int) -> tuple[bytes, list[bytes | None], int]:
    """The DataRow that starts there without its last columns, all its values, and where it ended."""
    values, end = messages.values(data, start + 5)
    kept = len(values) - columns
    cut = end - sum(INT32.size + len(value or b"") for value in values[kept:])
    return HEADER.pack(DATA_ROW, cut - start - 1) + INT16.pack(kept) + data[start + 7 : cut], values, end


def with_no_formats(bound: bytes) -> bytes:
    """Postgres ignores the result formats of a statement that has no columns, unless their list is malformed."""
    before = messages.without_result_formats(bound)
    formats = bound[len(before) :]
    return before + bytes(2) if len(formats) == 2 + 2 * int.from_bytes(formats[:2]) else bound


def with_more_formats(bound: bytes, columns: int) -> bytes:
    """A Bind gives one result format for all the columns, or one for each."""
    before = messages.without_result_formats(bound)
    formats = bound[len(before) + INT16.size :]
    if len(formats) <= INT16.size:
        return bound
    try:
        return before + INT16.pack(INT16.unpack_from(bound, len(before))[0] + columns) + formats + bytes(2 * columns)
    except struct.error:
        raise messages.ProtocolViolation("malformed Bind message") from None
