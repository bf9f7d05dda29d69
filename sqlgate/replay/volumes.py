"""Proposes thresholds and budgets from what the agents were allowed to read and commit."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping
from itertools import accumulate
from pathlib import Path
from typing import Any, Final

from sqlgate.policy.model import QUANTITIES, Budgets, Thresholds
from sqlgate.replay.selection import OnSegment
from sqlgate.replay.stream import Entry, StatementEntry, VerdictEntry, entries, moment

_HEADROOM: Final = 1.5
_BUCKETS: Final = 60


def _rounded_up(amount: float, digits: int, base: int = 10) -> int:
    step: int = base ** max(int(math.log(max(amount, 1), base)) + 1 - digits, 0)
    return math.ceil(amount / step) * step


class _Spread:
    """Amounts to three digits, so that any number of them fits in memory."""

    def __init__(self) -> None:
        self.counts: Counter[int] = Counter()

    def add(self, amount: int) -> None:
        self.counts[_rounded_up(amount, 3)] += 1

    def at(self, percentile: float) -> int:
        amounts, rank = sorted(self.counts), self.counts.total() * percentile / 100
        ranks = accumulate(self.counts[amount] for amount in amounts)
        return next(amount for amount, reached in zip(amounts, ranks, strict=True) if reached >= rank)


class _Window:
    def __init__(self) -> None:
        self._buckets: deque[list[int]] = deque()
        self._total = 0

    def after(self, amount: int, at: int, seconds: float) -> int:
        """What the window holds once this is spent."""
        bucket = int(at / 1e6 / seconds * _BUCKETS)
        while self._buckets and self._buckets[0][0] < bucket - _BUCKETS:
            self._total -= self._buckets.popleft()[1]
        if not self._buckets or self._buckets[-1][0] < bucket:
            self._buckets.append([bucket, 0])
        self._buckets[-1][1] += amount
        self._total += amount
        return self._total


def _uses(entry: Entry) -> Iterator[tuple[str, int, int]]:
    """Each quantity, how much this record took, and what that brought its result or transaction to."""
    if isinstance(entry, VerdictEntry) and entry.outcome == "committed":
        for operation in QUANTITIES:
            rows = sum(counts.get(operation, 0) for counts in entry.record.delta.values())
            yield operation, rows, rows
    elif isinstance(entry, StatementEntry) and entry.succeeded and (entry.record.tables or entry.runs):
        yield "select", entry.ending.rows, entry.earlier[0] + entry.ending.rows
        yield "bytes", entry.ending.size, entry.earlier[1] + entry.ending.size


def suggested_limits(
    state_dir: Path, limits: Mapping[str, Thresholds], since: int, percentile: float, on_segment: OnSegment
) -> list[dict[str, Any]]:
    """`limits` holds each agent's thresholds, or its budgets. What it never did gets no suggestion."""
    spreads: dict[tuple[str, str], _Spread] = defaultdict(_Spread)
    windows: dict[tuple[str, str, str], _Window] = defaultdict(_Window)
    shares: dict[str, str] = {}
    """By connection, its value of the claim in `budgets.per`."""
    for entry in entries(state_dir, on_segment):
        if isinstance(entry, StatementEntry | VerdictEntry) and (agent := entry.record.agent) in limits:
            own, at, connection = limits[agent], moment(entry), entry.record.connection
            if isinstance(entry, StatementEntry) and isinstance(own, Budgets) and own.per:
                shares[connection] = (entry.record.claims or {}).get(own.per, "")
            for quantity, amount, total in _uses(entry) if at >= since else ():
                if isinstance(own, Budgets):
                    if isinstance(entry, VerdictEntry) and entry.record.grant:
                        continue  # what a person allowed takes no budget
                    total = windows[agent, shares.get(connection, ""), quantity].after(amount, at, own.window)
                if amount:
                    spreads[agent, quantity].add(total)
    return [
        _row(agent, quantity, own, spreads[agent, quantity], percentile)
        for agent, own in limits.items()
        for quantity in QUANTITIES
        if (agent, quantity) in spreads
    ]


def _row(agent: str, quantity: str, own: Thresholds, spread: _Spread, percentile: float) -> dict[str, Any]:
    wanted = spread.at(percentile) * _HEADROOM
    suggested = _rounded_up(wanted, 1, base=1024) if quantity == "bytes" else _rounded_up(wanted, 2)
    return {
        "agent": agent,
        "operation": quantity,
        **({"window": own.window} if isinstance(own, Budgets) else {}),
        "samples": spread.counts.total(),
        "median": spread.at(50),
        "percentile": spread.at(percentile),
        "most": spread.at(100),
        "limit": own.limit(quantity),
        "suggested": suggested,
        "over": sum(count for amount, count in spread.counts.items() if amount > suggested),
    }
