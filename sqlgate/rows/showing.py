"""Changed rows as a person or an agent is shown them: before and after, under the agent's masks."""

import json
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Final, Literal

from msgspec import Struct

from sqlgate.policy.scan import Scan, Secret
from sqlgate.rows.masking import Masks, TableMasks
from sqlgate.rows.model import Change, TableRows, Values
from sqlgate.rows.packing import KeptRows
from sqlgate.scanning import markers
from sqlgate.scanning.text import Findings, Patterns

Viewer = Literal["operator", "agent", "unmasked"]
"""An operator sees every row, with the agent's hidden values blanked. An agent sees only what it could select."""
REDACTED: Final = markers.REDACTED.decode()
_BARE: Final = re.compile(r"-?[0-9][0-9.]*|\[REDACTED\]")
_NO_TEXT: Final = re.compile(r"(smallint|integer|bigint|numeric|real|double precision|boolean|uuid|date|time)\b")


class ShownRow(Struct, gc=False):
    """Values are Postgres's text for them, and None is NULL."""

    table: str
    operation: Literal["insert", "update", "delete"]
    key: Values
    before: Values | None
    after: Values | None
    changed: list[str]
    """The columns that an update changed. An operator is told of masked ones too."""


class TableView:
    """One table's rows for one viewer."""

    def __init__(self, table: TableRows, masks: Masks, viewer: Viewer = "operator") -> None:
        self._table, self._is_agent = table, viewer == "agent"
        own = masks.tables.get(table.oid)
        self.is_visible = not self._is_agent or bool(own and own.is_readable and not own.has_hidden_rows)
        own = own or TableMasks()
        self._left_out = set(table.columns).difference(own.shown) if self._is_agent else set()
        self._masks: dict[str, str] = {}
        if viewer != "unmasked" and masks.hides_columns:
            plain = set(own.shown).intersection(table.key) if own.may_hold_copies else own.shown
            self._masks = {**own.masks, **{name: "redact" for name in table.columns if name not in plain}}
        self._patterns = _patterns(masks.redact) if masks.redact and viewer != "unmasked" else None
        types = dict(zip(table.columns, table.types, strict=True))
        self._scanned = {name for name, kind in types.items() if not _NO_TEXT.match(kind)}
        self._padded = {name for name, kind in types.items() if kind.startswith(("character(", "bpchar"))}

    def rows(self) -> Iterator[ShownRow]:
        for change in self._table.changes() if self.is_visible else ():
            row = self.row(change)
            # Whether an update changed a hidden value would tell an agent if it had guessed that value.
            if row.changed or row.operation != "update" or not self._is_agent:
                yield row

    def row(self, change: Change) -> ShownRow:
        before, after = (None if side is None else self.values(side) for side in (change.before, change.after))
        old, new = (before, after) if self._is_agent else (change.before, change.after)
        changed = [name for name in old if old[name] != new.get(name)] if old and new else []
        return ShownRow(self._table.full_name, change.operation, self.values(change.key), before, after, changed)

    def values(self, values: Values) -> Values:
        """A whole row, or some of its columns."""
        return {name: self._value(name, value) for name, value in values.items() if name not in self._left_out}

    def _value(self, name: str, value: str | None) -> str | None:
        mask = self._masks.get(name)
        if mask not in (None, "partial"):
            return REDACTED
        if value is None:
            return None
        if mask:
            value = value.rstrip(" ") if name in self._padded else value
            value = "****" + value[-4:] * (len(value) > 7)
        text = value.encode(errors="surrogateescape")
        if self._patterns and name in self._scanned:
            text = self._patterns.redact(text, Findings(), name.encode())
        return text.decode(errors="backslashreplace")


@lru_cache(maxsize=8)
def _patterns(redact: frozenset[Secret]) -> Patterns:
    return Patterns(Scan(redact=redact))


def shown(kept: KeptRows, viewer: Viewer = "operator") -> Iterator[ShownRow]:
    for table in kept.rows.tables:
        yield from TableView(table, kept.masks, viewer).rows()


def line(row: ShownRow, longest: int | None = 80) -> str:
    """Such as `update public.orders id=5: total 200 -> 0`. Each value is cut to `longest` characters."""

    def listed(values: Values) -> str:
        return ", ".join(f"{name}={literal(value, longest)}" for name, value in values.items())

    if row.before is not None and row.after is not None:
        old, new = row.before, row.after
        rest = ", ".join(f"{name} {_difference(old[name], new.get(name), longest)}" for name in row.changed)
        # Without a key, only its other values tell which row it is.
        which = row.key or {name: value for name, value in old.items() if name not in row.changed}
    else:
        values = row.before or row.after or {}
        which, rest = row.key, listed({name: value for name, value in values.items() if name not in row.key})
    return f"{row.operation} {row.table} {listed(which)}".rstrip() + (f": {rest}" if rest else "")


def _difference(old: str | None, new: str | None, longest: int | None) -> str:
    """Long values are shown from shortly before they begin to differ."""
    if old and new and longest and min(len(old), len(new)) > longest:
        same = next((at for at, (one, other) in enumerate(zip(old, new, strict=False)) if one != other), None)
        if (start := (min(len(old), len(new)) if same is None else same) - longest // 4) > 0:
            return f"...{literal(old[start:], longest)} -> ...{literal(new[start:], longest)}"
    return f"{literal(old, longest)} -> {literal(new, longest)}"


def literal(value: str | None, longest: int | None = None) -> str:
    """Text is quoted, so that it cannot pass for NULL, another column or another line."""
    if value is None:
        return "NULL"
    start = value[:longest]
    return (start if _BARE.fullmatch(value) else json.dumps(start, ensure_ascii=False)) + "..." * (start != value)
