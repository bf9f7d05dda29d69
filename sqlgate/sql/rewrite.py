"""Splices into the agent's own text, which is never regenerated from a tree."""

import re
from array import array
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, takewhile
from operator import attrgetter
from typing import Final, NamedTuple

from sqlgate.sql.shape import VARYING

_AROUND_CUTS: Final = re.compile(b"(%b)" % VARYING.pattern, VARYING.flags)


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
        """For each part: the position that it stands for, its size, and whether it is a copy."""
        for origin, part in _parts(edits, last):
            if isinstance(part, bytes):
                head += part.replace(b"%", b"%%") if cuts else part
                self._parts.extend((origin, len(part), False))
            elif part.start < part.end:
                first, after = bisect_left(cuts, (part.start, 0)), bisect_left(cuts, (part.end, 0))
                head += _template(sql, part, cuts[first:after]) if cuts else sql[part.start : part.end]
                self._order += range(2 * first + 1, 2 * after, 2)
                self._parts.extend((origin, part.end - part.start, True))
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
        starts, ends = self._cuts[::2], self._cuts[1::2]
        cuts = _AROUND_CUTS.split(sql, self._cut_count)[1::2] if self._cut_count else []
        growth = [0, *accumulate(len(cut) - (end - start) for cut, start, end in zip(cuts, starts, ends, strict=False))]

        def moved(position: int) -> int:
            """From the statement that was edited to this one."""
            return position + growth[min(bisect_left(starts, position), len(cuts))]

        parts = zip(self._parts[::3], self._parts[1::3], self._parts[2::3], strict=True)
        for origin, size, copied in parts:
            sent = moved(origin + size) - moved(origin) if copied else size
            if position < sent:
                return min(moved(origin) + (position if copied else 0), len(sql))
            position -= sent
        return min(moved(self._last) + position, len(sql))


def _parts(edits: list[Edit], last: int) -> Iterator[tuple[int, bytes | Span]]:
    """New text and copies of the agent's, in order, each after the position that it stands for."""
    at, edits = 0, list(edits)
    for field in ("order", "end", "start"):  # a key of all three would take more memory than a million edits do
        edits.sort(key=attrgetter(field))
    for edit in edits:
        if edit.start < at:
            raise ValueError("edits overlap")
        yield at, Span(at, edit.start)
        for piece in edit.pieces:
            yield (edit.start, piece.encode()) if isinstance(piece, str) else (piece.start, piece)
        at = edit.end
    yield at, Span(at, last)


def _template(sql: bytes, span: Span, cuts: list[tuple[int, int]]) -> bytes:
    """The span's text, with `%b` for each of its cuts."""
    at, fixed = span.start, []
    for start, end in cuts:
        fixed.append(sql[at:start].replace(b"%", b"%%"))
        at = end
    return b"%b".join([*fixed, sql[at : span.end].replace(b"%", b"%%")])
