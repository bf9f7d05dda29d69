"""Rows as JSON Lines, or as CSV for a spreadsheet."""

import csv
import json
import re
from collections.abc import Iterable
from typing import TextIO

import msgspec

from sqlgate.ledger.rows import EventRow, Row, StatementRow

_FIELDS = dict.fromkeys(StatementRow.__struct_fields__ + EventRow.__struct_fields__)
COLUMNS = sorted(_FIELDS, key="kept".__eq__)  # a newer column goes last, for readers that count them
_BLOCK_BYTES = 1 << 16
_NOT_ASCII = re.compile(r"[^\0-~]+")
_encode = msgspec.json.Encoder().encode


def write_json_lines(rows: Iterable[Row], file: TextIO) -> None:
    """All that is not ASCII is escaped, so no line can steer a terminal."""
    lines: list[bytes] = []
    size = 0
    try:
        for row in rows:
            lines.append(line := msgspec.json.format(_encode(row), indent=0))
            if (size := size + len(line)) > _BLOCK_BYTES:
                block, lines, size = lines, [], 0
                file.write(_in_ascii(block))
    finally:  # what came before a damaged record is still given
        file.write(_in_ascii(lines))


def _in_ascii(lines: list[bytes]) -> str:
    text = b"\n".join([*lines, b""]).decode()
    is_safe = text.isascii() and "\x7f" not in text
    return text if is_safe else _NOT_ASCII.sub(lambda run: json.dumps(run[0])[1:-1], text)


def write_csv(rows: Iterable[Row], file: TextIO) -> None:
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(COLUMNS)
    writer.writerows([_cell(getattr(row, name, "")) for name in COLUMNS] for row in rows)


def _cell(value: object) -> object:
    if isinstance(value, str):
        # A spreadsheet would run it as a formula.
        return "'" + value if value.lstrip().startswith(("=", "+", "-", "@")) else value
    return value if value is None or isinstance(value, int) else msgspec.json.format(_encode(value), indent=0).decode()
