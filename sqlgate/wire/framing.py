"""Cuts the client's byte stream into whole messages, with a cap on each."""

import struct
from collections import deque
from itertools import count
from typing import Final

from sqlgate.wire.messages import COPY_DATA, HEADER, ProtocolViolation, message

_KINDS: Final = frozenset(b"BCDEFHPQSXcdf")
_LARGE_KINDS: Final = frozenset(b"BFPQd")
_SMALL_LIMIT: Final = 10_000  # Postgres's own, for the kinds that carry only names
_header: Final = HEADER.unpack_from
OVERSIZED: Final = 0
"""The kind of the message that stands for one over the limit. Its body is that one's kind."""
MALFORMED: Final = 1
"""The kind of the message that stands for bytes that cannot be framed. Nothing follows it."""


class Inbox(deque[bytes]):
    """Whole messages, headers included."""

    def __init__(self, limit: int) -> None:
        super().__init__()
        self.limit = limit
        self._partial = bytearray()
        self._needed = 0
        self._passing = 0  # bytes yet to come of a message that is not being collected
        self._copying = False

    def is_clear(self) -> bool:
        """Whether the next byte begins the next message."""
        return not (self or self._partial or self._passing)

    def feed(self, data: bytes) -> None:
        if self._passing:
            data = self._pass(data)
        if self._partial:
            self._partial += data
            if len(self._partial) < self._needed:
                return
            data, self._partial = bytes(self._partial), bytearray()
        at, end, after = 0, len(data), 0
        append, small = self.append, min(self.limit, _SMALL_LIMIT)
        while at + 5 <= end:
            kind, length = _header(data, at)
            after = at + length + 1
            if after <= end and 4 <= length <= small and kind in _KINDS:
                append(data[at:after])
                at = after
                continue
            if length < 4 or kind not in _KINDS or (length > _SMALL_LIMIT and kind not in _LARGE_KINDS):
                self.append(message(MALFORMED, b"invalid message type or length"))
                self._passing, self._copying = 1 << 62, False
                return
            if (after > end or length > self.limit) if kind == COPY_DATA else length > self.limit:
                # COPY data means the same however it is cut, so it is passed on as it comes.
                self._copying = kind == COPY_DATA
                if not self._copying:
                    self.append(message(OVERSIZED, bytes([kind])))
                self._passing = length - 4
                data = self._pass(data[at + 5 :])
                at, end, after = 0, len(data), 0
            elif after > end:
                break
            else:
                self.append(data[at:after])
                at = after
        if at < end:
            self._partial += data[at:]
            self._needed = max(after - at, 5)

    def _pass(self, data: bytes) -> bytes:
        piece = data[: self._passing]
        self._passing -= len(piece)
        if self._copying and piece:
            self.append(message(COPY_DATA, piece))
        return data[len(piece) :]


def count_run(data: bytes, at: int, *, whole: bool = False) -> tuple[int, int]:
    """How many messages of one kind follow each other from here, and where they end.

    The last may run past the data; with `whole`, only if it is also the first.
    """
    kind, length = _header(data, at)
    after: int = at + length + 1
    try:
        for found in count(1):  # noqa: B007
            following, length = _header(data, after)
            if following != kind:
                break
            after += length + 1
    except struct.error:
        pass  # the data ran out, which is cheaper to catch than to test for at each row
    if whole and after > len(data) and found > 1:
        return found - 1, after - length - 1
    return found, after


def fields(whole: bytes, count: int, at: int = 5) -> list[bytes]:
    """A message's leading strings, and then the rest of it."""
    found = whole[at:].split(b"\0", count)
    if len(found) <= count:
        raise ProtocolViolation("invalid string in message")
    return found
