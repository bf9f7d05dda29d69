"""Scans whole protocol messages, with no state and no I/O.

Filters run over a chunk as it is, framing included. Only the cells that a filter's match touches are
cut out and examined, each by itself: so no finding spans two cells, and framing never hides one.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, Final

from sqlgate.policy.scan import Scan, owner_regex
from sqlgate.scanning import copy_lines, literals
from sqlgate.scanning.columns import JSONB, JSONB_VERSION, UNKNOWN, Column, Syntax, columns_of, with_texts
from sqlgate.scanning.markers import WITHHELD
from sqlgate.scanning.sources import CopyLabels, Sources
from sqlgate.scanning.text import Findings, Patterns
from sqlgate.wire.messages import INT32, message

__all__ = ["WITHHELD", "Column", "Findings", "Scanner", "columns_of", "scanner_for"]

_COPY_SIGNATURE: Final = b"PGCOPY\n\xff\r\n\0"
_COPY_EXTENSION_AT: Final = len(_COPY_SIGNATURE) + 4
_UNKNOWN_TEXT: Final = Column(UNKNOWN, False)
_UNKNOWN_BINARY: Final = Column(UNKNOWN, True)
_TEXT: Final = Column(25, False)
_NO_LABELS: Final = CopyLabels([], b"")
_BEYOND: Final = (1 << 62, 1 << 62)
_int32_at: Final = INT32.unpack_from

Change = Callable[[bytes, Column, Findings], bytes]
"""What becomes of one value."""


class _Hit:
    """A filter's next match. Searching resumes after a whole cell, so a cell full of matches costs one."""

    __slots__ = ("_data", "_regex", "end", "start")

    def __init__(self, regex: Any, data: bytes) -> None:
        self._regex, self._data = regex, data
        self.start = self.end = 0
        self.move_past(0)

    def move_past(self, at: int) -> None:
        if self.end <= at:
            found = self._regex.search(self._data, at)
            self.start, self.end = found.span() if found else _BEYOND


class Scanner:
    """Each method returns the very object that it was given if nothing in it changes."""

    def __init__(self, scan: Scan) -> None:
        self._patterns = patterns = Patterns(scan)
        self._withholds = scan.injection == "withhold"
        self._denied = [owner_regex(pattern) for pattern in scan.deny_patterns]
        # Injections first: a withheld value needs no redaction, and a redaction could break up a phrase.
        self._passes: list[tuple[Any, Change]] = [
            *((regex, self._screen) for regex in patterns.injection_filters),
            *((regex, self._redact) for regex in patterns.secret_filters),
        ]
        self.reads_results = bool(self._passes)

    def may_find(self, data: bytes) -> bool:
        """Otherwise `rows` would neither change nor note anything, whatever the columns."""
        for regex in self._patterns.all_filters:  # noqa: SIM110 - every read comes this way
            if regex.search(data):
                return True
        return False

    def rows(self, data: bytes, columns: Sequence[Column], sources: Sources | None = None) -> tuple[bytes, Findings]:
        """Whole DataRow messages. A cell beyond `columns` is scanned as one of unknown type."""
        return self._scan(data, columns, _UNKNOWN_TEXT, sources)

    def copy_rows(self, data: bytes, binary: bool, sources: Sources | None = None) -> tuple[bytes, Findings]:
        """Whole CopyData messages from the server, which sends a row in each."""
        return self._scan(data, () if binary else None, _UNKNOWN_BINARY if binary else _UNKNOWN_TEXT, sources)

    def text(self, value: bytes) -> tuple[bytes, Findings]:
        """A field of an error, a notice or a notification."""
        findings = Findings()
        for regex, change in self._passes:
            if regex.search(value):
                value = change(value, _TEXT, findings)
        return value, findings

    def denied(self, data: bytes) -> int | None:
        """The index of the first deny pattern found in a statement or a parameter."""
        return next((index for index, regex in enumerate(self._denied) if regex.search(data)), None)

    def _scan(
        self, data: bytes, columns: Sequence[Column] | None, other: Column, sources: Sources | None
    ) -> tuple[bytes, Findings]:
        """Without `columns`, each message is a line of text."""
        findings = Findings()
        for regex, change in self._passes:
            if (hit := _Hit(regex, data)).start >= len(data):
                continue
            labelled, fields = columns, _NO_LABELS
            if sources and change == self._redact:
                if columns is None:
                    fields = sources.of_copy()
                elif other.binary:
                    labelled = [Column(25, True, name=label) if label else other for label in sources.of_copy().fields]
                else:
                    labelled = sources.of_row(columns)
            data = self._revise(data, hit, labelled, fields, other, change, findings)
        return data, findings

    def _revise(
        self,
        data: bytes,
        hit: _Hit,
        columns: Sequence[Column] | None,
        labels: CopyLabels,
        other: Column,
        change: Change,
        findings: Findings,
    ) -> bytes:
        parts: list[bytes] = []
        copied = end = 0
        while max(end, hit.start) < len(data):
            start, end = end, end + 1 + _int32_at(data, end + 1)[0]
            if end <= hit.start:
                continue
            if columns is None:
                body = self._line(data[start + 5 : end], labels, change, findings)
            else:
                body = _cells(data, start + 5, end, hit, columns, other, change, findings)
            hit.move_past(end)
            if body is not None:
                parts += (data[copied:start], message(data[start], body))
                copied = end
        return b"".join((*parts, data[copied:])) if parts else data

    def _line(self, body: bytes, labels: CopyLabels, change: Change, findings: Findings) -> bytes | None:
        line = body.removesuffix(b"\n")
        if labels != _NO_LABELS:
            fields, delimiter = copy_lines.split(line)
            names = labels.fields if len(labels.fields) == len(fields) else [labels.other] * len(fields)
            changed = delimiter.join(self._field(*pair, findings) for pair in zip(fields, names, strict=True))
        elif change == self._redact:  # no secret's pattern crosses a tab or a comma
            changed = self._patterns.redact(line, findings)
        else:
            fields, delimiter = copy_lines.split(line)
            for at, field in enumerate(fields):
                if self._is_withheld(field.strip(b'"'), findings):
                    fields[at] = copy_lines.changed(field, delimiter, self._withheld_literal)
            changed = delimiter.join(fields)
        return None if changed == line else changed + body[len(line) :]

    def _field(self, field: bytes, label: bytes, findings: Findings) -> bytes:
        """A label is that of the value's start, which in CSV may follow a quote."""
        quote = b'"' * field.startswith(b'"')
        return quote + self._patterns.redact(field[len(quote) :], findings, label)

    def _redact(self, value: bytes, column: Column, findings: Findings) -> bytes:
        label = column.name if column.scalar_syntax is Syntax.PLAIN else b""
        return with_texts(value, column, lambda text, _: self._patterns.redact(text, findings, label))

    def _screen(self, value: bytes, column: Column, findings: Findings) -> bytes:
        return with_texts(
            value, column, lambda text, of: self._withheld(text, of) if self._is_withheld(text, findings) else text
        )

    def _withheld(self, text: bytes, column: Column) -> bytes:
        if column.scalar_syntax is Syntax.PLAIN:
            return WITHHELD
        if column.scalar_syntax is Syntax.JSON or column.binary:  # a JSON string is valid as text too
            is_jsonb = column.binary and column.type in (JSONB, UNKNOWN) and text.startswith(JSONB_VERSION)
            return JSONB_VERSION * is_jsonb + literals.WITHHELD_JSON
        return self._withheld_literal(text)

    def _withheld_literal(self, text: bytes) -> bytes:
        return literals.withheld(text, lambda element: bool(self._patterns.injections(element)))

    def _is_withheld(self, text: bytes, findings: Findings) -> bool:
        names = self._patterns.injections(text)
        findings.injections |= names
        return self._withholds and bool(names)


def _cells(
    data: bytes,
    body: int,
    end: int,
    hit: _Hit,
    columns: Sequence[Column],
    other: Column,
    change: Change,
    findings: Findings,
) -> bytes | None:
    """A row's new body, if a cell changes. DataRow and binary COPY lay their cells out alike."""
    at = body
    if other.binary and data.startswith(_COPY_SIGNATURE, at):
        at += _COPY_EXTENSION_AT + 4 + _int32_at(data, at + _COPY_EXTENSION_AT)[0]
    at += 2
    parts: list[bytes] = []
    copied, index = body, -1
    while at < end and hit.start < end:
        start, index = at + 4, index + 1
        at = start + max(_int32_at(data, at)[0], 0)
        if at <= hit.start or at == start:
            continue
        hit.move_past(at)
        value = data[start:at]
        changed = change(value, columns[index] if index < len(columns) else other, findings)
        if changed is not value:
            parts += (data[copied : start - 4], INT32.pack(len(changed)), changed)
            copied = at
    return b"".join((*parts, data[copied:end])) if parts else None


scanner_for: Final = lru_cache(maxsize=64)(Scanner)
