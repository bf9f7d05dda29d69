"""Limits on what costs the sender nothing: connecting, failing to log in, and being refused.

Each worker keeps its own. None of them counts against a correct password, so nobody can be locked out.
"""

import asyncio
import contextlib
import hashlib
import resource
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Final

from msgspec import json

from sqlgate.ledger.records import Details, Statement

MAX_WAITING: Final = 1024
FAILURES_AT_ONCE: Final = 20
FAILURE_DELAY_SECONDS: Final = 1.0
SUMMARY_SECONDS: Final = 10.0
REFUSALS_AT_ONCE: Final = 2000
REFUSALS_PER_SECOND: Final = 5
TEXT_AT_ONCE: Final = 16 << 20
TEXT_PER_SECOND: Final = 1 << 10
KEPT_CHARACTERS: Final = 256
_ORDINARY_RECORD: Final = 2048  # bytes, details included


class Bucket:
    """A burst, and then a steady rate."""

    def __init__(self, burst: float, per_second: float) -> None:
        self._burst, self._per_second = burst, per_second
        self._level, self._filled = burst, time.monotonic()

    def take(self, amount: float = 1) -> bool:
        """All of it, or none."""
        self._refill()
        if enough := self._level >= amount:
            self._level -= amount
        return enough

    def borrow(self) -> float:
        """Takes one regardless, and returns the seconds until that is paid for."""
        self._refill()
        self._level -= 1
        return max(-self._level / self._per_second, 0.0)

    def _refill(self) -> None:
        now = time.monotonic()
        self._level = min(self._level + (now - self._filled) * self._per_second, self._burst)
        self._filled = now


class PendingLogins:
    """Connections that have proved nothing yet.

    Refusing newcomers when it is full would let silent sockets shut everyone out. So the address with the
    most in it loses its oldest: a real login takes milliseconds, and is gone before its turn comes.
    """

    def __init__(self) -> None:
        descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._room = min(MAX_WAITING, descriptors // 4) if descriptors > 0 else MAX_WAITING
        self._waiting: dict[asyncio.Timeout, str] = {}
        self._crowds: Counter[str] = Counter()

    @contextlib.contextmanager
    def waiting(self, address: str, deadline: asyncio.Timeout) -> Iterator[None]:
        if len(self._waiting) >= self._room:
            [(crowded, _)] = self._crowds.most_common(1)
            oldest = next(other for other, source in self._waiting.items() if source == crowded)
            self._leave(oldest)
            if not oldest.expired():
                oldest.reschedule(0)
        self._waiting[deadline] = address
        self._crowds[address] += 1
        try:
            yield
        finally:
            self._leave(deadline)

    def _leave(self, deadline: asyncio.Timeout) -> None:
        if (address := self._waiting.pop(deadline, None)) is not None:
            self._crowds[address] -= 1
            if not self._crowds[address]:
                del self._crowds[address]


class Sampler:
    """Lets the first few of each kind be told singly. The rest are counted, and summed up now and then."""

    def __init__(self, sum_up: Callable[[str, int], None]) -> None:
        self._sum_up = sum_up
        self._buckets = defaultdict[str, Bucket](lambda: Bucket(FAILURES_AT_ONCE, 1 / SUMMARY_SECONDS))
        self._untold: Counter[str] = Counter()

    def admits(self, kind: str) -> bool:
        """The kinds must be few, and not of a stranger's choosing."""
        if self._buckets[kind].take():
            return True
        if not self._untold:
            asyncio.get_running_loop().call_later(SUMMARY_SECONDS, self.sum_up)
        self._untold[kind] += 1
        return False

    def sum_up(self) -> None:
        while self._untold:
            self._sum_up(*self._untold.popitem())


class Refusals:
    """One agent's, over all of its connections. All are recorded, so it is their pace that is limited."""

    def __init__(self) -> None:
        self._count = Bucket(REFUSALS_AT_ONCE, REFUSALS_PER_SECOND)
        self._text = Bucket(TEXT_AT_ONCE, TEXT_PER_SECOND)

    def delay(self) -> float:
        """Counts one, and returns the seconds that its connection must wait."""
        return self._count.borrow()

    def shorten(self, record: Statement, details: Details) -> None:
        """Once long ones have used their allowance, keeps only the start, length and digest of the text."""
        size = len(json.encode((record, details)))
        if size <= _ORDINARY_RECORD or self._text.take(size):
            return
        text = details.sql.encode()
        ran = {key: value for key, value in (details.content or {}).items() if key == "ran"}
        details.content = ran | {"cut": {"bytes": len(text), "sha256": hashlib.sha256(text).hexdigest()}}
        details.sql, details.bound, details.types = details.sql[:KEPT_CHARACTERS], b"", b""
        record.sql, record.reason = record.sql[:KEPT_CHARACTERS], record.reason[:KEPT_CHARACTERS]
