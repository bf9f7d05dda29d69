"""Statements over time, counted in a fixed amount of memory however long the period is."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import get_args

from sqlgate.ledger.records import Outcome

OUTCOMES: tuple[str, ...] = get_args(Outcome)
MAX_BARS = 96
_FEWEST_SLOTS = 24
# Each divides the next, so that bars merge exactly. Beyond a day they double.
_SECONDS = (1, 5, 15, 30, 60, 300, 900, 1800, 3600, 3 * 3600, 6 * 3600, 86_400)


@dataclass(frozen=True)
class Bar:
    start: int  # seconds since the epoch
    counts: dict[str, int]  # by outcome


class Activity:
    def __init__(self) -> None:
        self.width = _SECONDS[0]
        self._counts: defaultdict[int, Counter[str]] = defaultdict(Counter)

    def add(self, at: float, outcome: str) -> None:
        slot = int(at // self.width)
        is_new = slot not in self._counts
        self._counts[slot][outcome] += 1
        while is_new and max(self._counts) - min(self._counts) >= MAX_BARS:
            self._widen()

    def _widen(self) -> None:
        wider = next((seconds for seconds in _SECONDS if seconds > self.width), self.width * 2)
        merged: defaultdict[int, Counter[str]] = defaultdict(Counter)
        for slot, counts in self._counts.items():
            merged[slot * self.width // wider] += counts
        self.width, self._counts = wider, merged

    def bars(self) -> list[Bar]:
        """Evenly spaced, empty ones included."""
        if not self._counts:
            return []
        first = min(self._counts)
        slots = range(first, max(max(self._counts) + 1, first + _FEWEST_SLOTS))
        return [Bar(slot * self.width, dict(self._counts.get(slot, {}))) for slot in slots]

    @property
    def tallest(self) -> int:
        return max((counts.total() for counts in self._counts.values()), default=0)
