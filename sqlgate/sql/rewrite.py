"""Splices into the agent's own text, which is never regenerated from a tree."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sqlgate.sql.shape import VARYING


class Span(NamedTuple):
    start: int
    end: int


class Edit(NamedTuple):
    """Replaces a span, which may be empty, with new text and copies of the agent's."""

    start: int
    end: int
    pieces: Sequence[str | Span]


class Rewrite:
    """Edits made to one statement, ready to be repeated on any other of the same shape."""

    def __init__(self, sql: bytes, edits: list[Edit], *, for_shape: bool) -> None:
        self._cuts = [Span(*cut.span()) for cut in VARYING.finditer(sql)] if for_shape else []
        # Fixed text or the number of a cut, each with the position in `sql` that it stands for.
        self._parts: list[tuple[bytes | int, int, bool]] = []
        at = 0
        for edit in sorted(edits, key=lambda edit: edit[:2]):
            if edit.start < at:
                raise ValueError("edits overlap")
            for piece in (Span(at, edit.start), *edit.pieces):
                if isinstance(piece, str):
                    self._parts.append((piece.encode(), edit.start, False))
                else:
                    self._parts += self._copy(sql, piece)
            at = edit.end
        self._parts += self._copy(sql, Span(at, len(sql)))
        self._order = [part for part, _, _ in self._parts if isinstance(part, int)]
        self._template = b"".join(
            b"%b" if isinstance(part, int) else part.replace(b"%", b"%%") for part, _, _ in self._parts
        )

    def _copy(self, sql: bytes, span: Span) -> Iterator[tuple[bytes | int, int, bool]]:
        at = span.start
        first, last = (bisect_left(self._cuts, (position, 0)) for position in span)
        for index in range(first, last):
            yield sql[at : self._cuts[index].start], at, True
            yield index, self._cuts[index].start, True
            at = self._cuts[index].end
        yield sql[at : span.end], at, True

    def apply(self, sql: bytes) -> bytes:
        cuts = VARYING.findall(sql) if self._order else ()
        return self._template % tuple([cuts[index] for index in self._order])

    def original_position(self, sql: bytes, position: int) -> int:
        """Where a byte offset in `apply(sql)` lies in `sql`."""
        cuts = VARYING.findall(sql) if self._cuts else []
        for part, origin, copied in self._parts:
            size = len(cuts[part] if isinstance(part, int) else part)
            if position < size:
                earlier = zip(cuts, self._cuts[: bisect_left(self._cuts, (origin, 0))], strict=False)
                growth = sum(len(text) - (end - start) for text, (start, end) in earlier)
                return origin + growth + (position if copied else 0)
            position -= size
        return len(sql)
