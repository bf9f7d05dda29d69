"""Splices into the agent's own text, which is never regenerated from a tree."""

import re
from array import array
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import chain, takewhile
from operator import attrgetter
from typing import Final, NamedTuple

from sqlgate.sql.shape import VARYING

_AROUND_CUTS: Final = re.compile(b"(%b)" % VARYING.pattern, VARYING.flags)
_Cuts = list[tuple[int, int]]


class Span(NamedTuple):
    start: int
    end: int


class Edit(NamedTuple):
    """Replaces a span, which may be empty, with new text and copies of the agent's."""

    start: int
    end: int
    pieces: Sequence[str | Span]
    order: int = 0
    """Among the insertions at one position."""


class Rewrite:
    """Edits made to one statement, ready to be repeated on any other of the same shape.

    Such a statement differs in its *cuts*: its constants and comments. Only those before the last edit need
    finding, and most statements have none there.
    """

    def __init__(self, sql: bytes, edits: list[Edit], *, for_shape: bool) -> None:
        ends = (piece.end for edit in edits for piece in edit.pieces if isinstance(piece, Span))
        last = max(chain([0], ends, (edit.end for edit in edits)))
        found = map(re.Match.span, VARYING.finditer(sql) if for_shape else ())
        cuts = list(takewhile((last, 0).__gt__, found))
        head = bytearray()
        self._order: list[int] = []
        # Numbers in an array, since a tuple for each part of each cached statement would keep the collector busy.
        self._parts = array("i")
        """For each part: its size or ~the number of a cut, the position that it stands for, and if it is a copy."""
        for part, origin, copied in _parts(sql, cuts, edits, last):
            if isinstance(part, int):
                head += b"%b"
                self._order.append(2 * part + 1)
                self._parts.extend((~part, origin, copied))
            elif part:
                head += part.replace(b"%", b"%%") if cuts else part
                self._parts.extend((len(part), origin, copied))
        self._head, self._last = bytes(head), last
        self._tail = last - (cuts[-1][1] if cuts else 0)
        """Where the text that is left as it is begins, counted from the end of the last cut."""
        self._cuts, self._cut_count = array("i", chain.from_iterable(cuts)), len(cuts)
        self.has_slots = b"\0" in self._head
        """Whether an edit left places for a credential's claims."""

    def apply(self, sql: bytes) -> bytes:
        if not self._cut_count:
            return self._head + sql[self._tail :]
        pieces = _AROUND_CUTS.split(sql, self._cut_count)
        rest: bytes = pieces[-1]
        return self._head % tuple([pieces[index] for index in self._order]) + rest[self._tail :]

    def original_position(self, sql: bytes, position: int) -> int:
        """Where a byte offset in `apply(sql)` lies in `sql`."""
        spans = list(zip(self._cuts[::2], self._cuts[1::2], strict=True))
        parts = zip(self._parts[::3], self._parts[1::3], self._parts[2::3], strict=True)
        cuts = _AROUND_CUTS.split(sql, len(spans))[1::2] if spans else []
        for part, origin, copied in chain(parts, [(len(sql), self._last, True)]):
            size = len(cuts[~part]) if part < 0 else part
            if position < size:
                earlier = zip(cuts, spans[: bisect_left(spans, (origin, 0))], strict=False)
                growth = sum(len(text) - (end - start) for text, (start, end) in earlier)
                return min(origin + growth + (position if copied else 0), len(sql))
            position -= size
        return len(sql)


def _parts(sql: bytes, cuts: _Cuts, edits: list[Edit], last: int) -> Iterator[tuple[bytes | int, int, bool]]:
    """Fixed text or the number of a cut, each with the position in `sql` that it stands for, and if it is a copy."""
    at, edits = 0, list(edits)
    for field in ("order", "end", "start"):  # a key of all three would take more memory than a million edits do
        edits.sort(key=attrgetter(field))
    for edit in edits:
        if edit.start < at:
            raise ValueError("edits overlap")
        for piece in (Span(at, edit.start), *edit.pieces):
            if isinstance(piece, str):
                yield piece.encode(), edit.start, False
            else:
                yield from _copy(sql, cuts, piece)
        at = edit.end
    yield from _copy(sql, cuts, Span(at, last))


def _copy(sql: bytes, cuts: _Cuts, span: Span) -> Iterator[tuple[bytes | int, int, bool]]:
    at = span.start
    for index in range(bisect_left(cuts, (span.start, 0)), bisect_left(cuts, (span.end, 0))):
        start, end = cuts[index]
        yield sql[at:start], at, True
        yield index, start, True
        at = end
    yield sql[at : span.end], at, True
