"""Cuts the rows of a long `INSERT ... VALUES` into batches, since a parse tree is fifty times the size of its text.

A pattern finds the rows, but is not trusted. Each batch is parsed in the statement, between two marker rows. If the
grammar finds those as the first and the last row of the INSERT, the batch is whole rows, and leaves the scanner and
the parser as it found them. So all of the batches together are rows of that one INSERT too.
"""

import re
from collections.abc import Sequence
from typing import Final, NamedTuple

from sqlgate.sql import grammar, versions
from sqlgate.sql.grammar import Node, Unparsable
from sqlgate.sql.rewrite import Span
from sqlgate.sql.source import nodes

BATCH_BYTES: Final = 128 << 10
_MAX_AROUND: Final = 64 << 10  # the text around the rows is parsed again with each batch
_MAX_DEPTH: Final = 24
# With two values, its brackets cannot be taken for those around an expression.
_MARKER: Final = b"(NULL,NULL)"
_MARKER_VALUES: Final = (1, 6)

_COMMENT: Final = rb"--[^\n\r]*+|/\*(?:[^*/]++|\*(?!/)|/(?!\*))*+\*/"
_GAP: Final = rb"(?:\s++|%b)*+" % _COMMENT
_FLAT: Final = (
    rb"""[^()'"$/-]++|(?<=\W[eE])'(?:[^'\\]++|\\.|'')*+'|'[^']*+'|"[^"]*+"|%b|-|/(?!\*)"""
    rb"|(?<=[\w\x80-\xff])\$|(?P<tag>\$[\w\x80-\xff]*+\$).*?(?P=tag)" % _COMMENT
)


def _brackets(depth: int) -> bytes:
    inner = b"|" + _brackets(depth - 1) if depth else b""
    return rb"\((?:%b%b)*+\)" % (_FLAT.replace(b"tag", b"tag%d" % depth), inner)


# Compiled at its first use, as that takes tens of milliseconds.
_ROW: Final = rb"(?s)%b(?P<comma>%b,%b)?" % (_brackets(_MAX_DEPTH), _GAP, _GAP)
_VALUES: Final = rb"(?is)\bvalues%b(?=\()" % _GAP


class NotBatched(Exception):
    """The statement must be taken as a whole."""


class Excerpt(NamedTuple):
    """The text with only some of its rows."""

    sql: bytes
    statements: list[Node]
    parts: list[tuple[Span, int]]
    """The text before the rows, each batch, and the text after: where it is, and how much later in the whole."""

    def in_whole(self, span: Span) -> Span:
        for part, shift in self.parts:
            if part.start <= span.start <= span.end <= part.end:
                return Span(span.start + shift, span.end + shift)
        raise NotBatched

    def position_in_whole(self, position: int) -> int:
        return self.in_whole(Span(position, position)).start

    def is_in_rows(self, position: int) -> bool:
        return self.parts[0][0].end < position < self.parts[-1][0].start

    def spans(self) -> tuple[Span, ...]:
        """Of the statements, in the whole text."""
        return tuple(Span(*map(self.position_in_whole, grammar.span(each, self.sql))) for each in self.statements)


class Batch(NamedTuple):
    start: int
    end: int
    """Where the next begins. So each but the last has a comma after its last row."""
    rows: int


class LongValues(NamedTuple):
    sql: bytes
    batches: list[Batch]

    @classmethod
    def of(cls, sql: bytes) -> "LongValues | None":
        """None unless nearly all of the text is one list of several batches."""
        at = 0
        while len(sql) > 2 * BATCH_BYTES and (keyword := re.compile(_VALUES).search(sql, at, _MAX_AROUND)):
            batches = _batches(sql, keyword.end())
            at = batches[-1].end if batches else keyword.end()
            if len(batches) > 1:
                return cls(sql, batches) if len(sql) - at <= _MAX_AROUND else None
            if not batches:  # looking further could read the same text again and again
                break
        return None

    @property
    def rows(self) -> int:
        return sum(batch.rows for batch in self.batches)

    @property
    def spans(self) -> list[Span]:
        """They make up the text, and each is whole tokens."""
        batches = (Span(batch.start, batch.end) for batch in self.batches)
        return [Span(0, self.batches[0].start), *batches, Span(self.batches[-1].end, len(self.sql))]

    def excerpt(self, batches: Sequence[Batch], version: int) -> Excerpt:
        """Its tree lacks the marker rows."""
        first, last = self.batches[0].start, self.batches[-1].end
        text, parts = bytearray(self.sql[:first] + _MARKER + b","), [(Span(0, first), 0)]
        for start, end, _ in batches:
            parts.append((Span(len(text), len(text) + end - start), start - len(text)))
            text += memoryview(self.sql)[start:end]
        text += b"," * (batches[-1].end == last) + _MARKER
        after = len(text)
        sql = bytes(text) + self.sql[last:]
        del text
        parts.append((Span(after, len(sql)), last - after))
        try:
            statements = versions.parse(sql, version)
        except Unparsable:  # perhaps only because of the cut
            raise NotBatched from None
        rows = next((rows for each in statements if (rows := _rows(each)) and _is_marker(rows[0], first)), [])
        if len(rows) != sum(batch.rows for batch in batches) + 2 or not _is_marker(rows[-1], after - len(_MARKER)):
            raise NotBatched
        if b"$" in sql and any(nodes(statements, "ParamRef")):  # one row can give a parameter its type in another
            raise NotBatched
        del rows[0], rows[-1]
        return Excerpt(sql, statements, parts)


def _batches(sql: bytes, at: int) -> list[Batch]:
    """Each has at least two rows, as Postgres reads a single row by other rules."""
    batches: list[Batch] = []
    start, rows, match = at, 0, re.compile(_ROW).match
    while row := match(sql, at):
        at, rows = row.end(), rows + 1
        if row.start("comma") < 0:
            if batches and rows == 1:
                start, _, before = batches.pop()
                rows += before
            return [*batches, Batch(start, at, rows)]
        if at - start >= BATCH_BYTES and rows > 1:
            batches.append(Batch(start, at, rows))
            start, rows = at, 0
    return []


def _rows(statement: Node) -> list[Node]:
    """Those of an INSERT in which they have no bearing on each other."""
    insert = statement["stmt"].get("InsertStmt", {})
    query = insert.get("selectStmt", {}).get("SelectStmt", {})
    is_plain = "withClause" not in insert and query.keys() == {"valuesLists", "limitOption", "op"}
    return query["valuesLists"] if is_plain else []


def _is_marker(row: Node, position: int) -> bool:
    wanted = [{"A_Const": {"isnull": True, "location": position + offset}} for offset in _MARKER_VALUES]
    return bool(row["List"]["items"] == wanted)
