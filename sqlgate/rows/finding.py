"""Tells whether a transaction in the ledger changed a given row."""

import csv
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path
from typing import Final
from uuid import UUID

from sqlgate.errors import SqlgateError
from sqlgate.ledger.records import Kept
from sqlgate.ledger.rows import Row, StatementRow
from sqlgate.policy.names import NamePattern
from sqlgate.rows import store
from sqlgate.rows.model import TableRows, fields_of

_TABLE_AND_KEY: Final = re.compile(r'((?:"[^"]*"|[^":])+):(.+)', re.DOTALL)
_NUMBERS: Final = ("smallint", "integer", "bigint", "numeric", "real", "double precision")


class RowFinder:
    """For `--row TABLE:KEY`. KEY is the primary key's values, or `column=value` pairs, separated by commas."""

    def __init__(self, state_dir: Path, text: str) -> None:
        if not (parts := _TABLE_AND_KEY.fullmatch(text.strip())):
            raise ValueError(f"expected TABLE:KEY, such as orders:5, items:5,2 or items:order_id=5, not {text!r}")
        self._state_dir, self._text = state_dir, text
        self._table, self._key = NamePattern.parse(parts[1]), parts[2].strip()
        self._answers: dict[str, bool] = {}
        self._unknown: set[str] = set()
        self._has_met_table = False

    def __str__(self) -> str:
        return self._text

    def matches(self, row: Row) -> bool:
        """Every statement of a transaction that changed the row does."""
        if isinstance(row, StatementRow):
            if row.outcome not in ("committed", "unknown") or not any(map(self._covers, row.delta)):
                return False
            self._has_met_table, name = True, row.verdict
        elif row.kept is None:
            return False
        else:
            name = row.id
        if name not in self._answers:
            self._answers[name] = self._has_changed(name, row.kept)
        return self._answers[name]

    def warning(self) -> str:
        """Silence must not pass for proof that nobody changed the row."""
        if count := len(self._unknown):
            return (
                f"{count:,} more {'transaction' if count == 1 else 'transactions'} changed {self._table} and may have"
                " changed this row, but not all the rows are kept. --table lists every change."
            )
        return "" if self._has_met_table else f"none of these statements changed {self._table}. Check its spelling."

    def _covers(self, full_name: str) -> bool:
        splits = ((full_name[:at], full_name[at + 1 :]) for at, letter in enumerate(full_name) if letter == ".")
        return any(self._table.matches_anywhere(*name) for name in splits)

    def _has_changed(self, name: str, kept: Kept | None) -> bool:
        try:
            tables = store.read_kept(self._state_dir, name, kept).rows.tables
        except store.NotKept:
            self._unknown.add(name)
            return False
        tables = [table for table in tables if self._table.matches_anywhere(table.schema, table.name)]
        self._has_met_table |= bool(tables)
        if any(map(self._is_among, tables)):
            return True
        if any(table.gap for table in tables):
            self._unknown.add(name)
        return False

    def _is_among(self, table: TableRows) -> bool:
        if not table.pairs:
            return False
        tests = [(table.columns.index(name), _test(value, table, name)) for name, value in self._wanted(table)]
        rows = (fields_of(row) for pair in table.pairs for row in pair if row)
        return any(all(test(fields[at]) for at, test in tests) for fields in rows)

    def _wanted(self, table: TableRows) -> list[tuple[str, str]]:
        parts = next(csv.reader([self._key.replace("\n", " ")], skipinitialspace=True))
        named = [(name.strip(), value.strip()) for name, _, value in (part.partition("=") for part in parts)]
        if all("=" in part and name in table.columns for part, (name, _) in zip(parts, named, strict=True)):
            return named
        if len(parts) == len(table.key):
            return list(zip(table.key, parts, strict=True))
        if len(table.key) == 1:
            return [(table.key[0], self._key)]
        has = f"the primary key ({', '.join(table.key)})" if table.key else "no primary key"
        raise SqlgateError(f"{table.full_name} has {has}: name columns, as in {table.name}:{table.columns[0]}=VALUE")


def _test(wanted: str, table: TableRows, column: str) -> Callable[[str | None], bool]:
    kind = table.types[table.columns.index(column)]
    meant = _meaning(wanted, kind)
    return lambda value: value == wanted or (value is not None and _meaning(value, kind) == meant)


def _meaning(text: str, kind: str) -> object:
    """Equal for the usual ways to write one value."""
    with suppress(ValueError, ArithmeticError):
        if kind.startswith(_NUMBERS):
            return text if (number := Decimal(text)).is_nan() else number
        if kind == "uuid":
            return UUID(text)
        if kind.startswith(("timestamp", "date")):
            moment = datetime.fromisoformat(text)
            return moment.replace(tzinfo=moment.tzinfo or UTC)
    if kind == "boolean":
        return text[:1].lower()
    return text.rstrip(" ") if kind.startswith("character(") else text.lower() if kind.endswith("citext") else text
