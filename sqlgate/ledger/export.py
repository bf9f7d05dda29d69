"""Rows as JSON Lines, or as CSV for a spreadsheet."""

import csv
import json
from collections.abc import Iterable
from typing import TextIO

from msgspec import structs, to_builtins

from sqlgate.ledger.rows import EventRow, Row, StatementRow

_FIELDS = dict.fromkeys(StatementRow.__struct_fields__ + EventRow.__struct_fields__)
COLUMNS = sorted(_FIELDS, key="kept".__eq__)  # a newer column goes last, for readers that count them


def write_json_lines(rows: Iterable[Row], file: TextIO) -> None:
    # The standard encoder escapes all that is not ASCII, so no line can steer a terminal.
    file.writelines(json.dumps(to_builtins(row)) + "\n" for row in rows)


def write_csv(rows: Iterable[Row], file: TextIO) -> None:
    writer = csv.DictWriter(file, COLUMNS, quoting=csv.QUOTE_NONNUMERIC)
    writer.writeheader()
    for row in rows:
        writer.writerow({name: _cell(value) for name, value in structs.asdict(row).items()})


def _cell(value: object) -> object:
    if isinstance(value, str):
        # A spreadsheet would run it as a formula.
        return "'" + value if value.lstrip().startswith(("=", "+", "-", "@")) else value
    return value if isinstance(value, int | None) else json.dumps(to_builtins(value), ensure_ascii=False)
