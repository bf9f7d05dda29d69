"""Budgets and rates for traffic that has already happened, counted in memory.

Statements are met as they end, and their spending is booked at their start, so these accounts never hold more than
the gate's did. Where the gate's held more, as with other workers' slices, its refusal says how much.
So too after the clock was set back: what lies ahead is forgotten here at once, and by the gate a window later.
"""

import heapq
from collections import OrderedDict, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct

from sqlgate.admission.verdict import UNLIMITED, Limit
from sqlgate.errors import Refusal
from sqlgate.integrity.budgets import over_budget, read_usage, share_of, window_of
from sqlgate.policy.claims import Claims
from sqlgate.policy.model import Agent
from sqlgate.store.model import bucket_end, budget_key, horizon, latest_bucket


class _Window:
    def __init__(self) -> None:
        self._amounts: dict[int, int] = {}
        self._buckets: list[int] = []
        self._total = self._last = 0
        self.expired = 0
        """Buckets up to this one are forgotten."""

    def spent_between(self, expired: int, latest: int) -> int:
        self.expired = expired
        if self._last > latest:
            self._amounts = {bucket: amount for bucket, amount in self._amounts.items() if bucket <= latest}
            self._buckets, self._total, self._last = sorted(self._amounts), sum(self._amounts.values()), latest
        while self._buckets and self._buckets[0] <= expired:
            self._total -= self._amounts.pop(heapq.heappop(self._buckets))
        return self._total

    def surely_has_room(self, bucket: int, amount: int, most: int) -> bool:
        """Without a look at what has expired, which can wait for the next bucket."""
        return self._last in (0, bucket) and self._total + amount <= most

    def book(self, bucket: int, amount: int) -> None:
        if bucket not in self._amounts:
            heapq.heappush(self._buckets, bucket)
            self._last = max(self._last, bucket)
        self._amounts[bucket] = self._amounts.get(bucket, 0) + amount
        self._total += amount


Spending = defaultdict[tuple[str, str | None], _Window]


def no_spending() -> Spending:
    return defaultdict(_Window)


class Shares:
    """One agent's spending: all together, or by the value of the claim in `budgets.per`. The rate is always shared."""

    def __init__(self) -> None:
        self._rate = _Window()
        self._by_share: OrderedDict[str, tuple[Spending, float]] = OrderedDict()
        """With the time of its last use, oldest first."""

    def of(self, agent: Agent, claims: Claims, now: float) -> Spending:
        shares, share = self._by_share, share_of(agent, claims) if agent.budgets.per else ""
        if len(shares) == 1 and share in shares:
            shares[share] = (spending := shares[share][0]), now
            return spending
        spending = shares.pop(share)[0] if share in shares else no_spending()
        while shares and next(iter(shares.values()))[1] < now - 2 * agent.budgets.window:
            shares.popitem(last=False)
        spending["statements", None], shares[share] = self._rate, (spending, now)
        return spending

    def reset(self, quantity: str) -> None:
        for spending, _ in self._by_share.values():
            for key in [key for key in spending if key[0] == quantity]:
                del spending[key]


class RecordedAccounts(Struct, frozen=True, gc=False):
    """One agent's spending, as one statement or commit sees it."""

    spending: Spending
    agent: Agent
    started: float
    ended: float
    recorded: Mapping[str, Any] | None
    """The facts of the gate's refusal, if its balance can be taken over."""

    def check(self, amounts: Mapping[Limit, int], now: float) -> Refusal | None:
        recorded, window, ended = self.recorded, None, self.ended
        for limit, amount in amounts.items():
            if window != (window := window_of(limit, self.agent)):
                earliest, at_end, latest = horizon(window, now), horizon(window, ended), latest_bucket(window, ended)
            account = self.spending[limit.quantity, limit.table]
            # Statements that began later and ended sooner have moved the window on, and it cannot go back.
            expired = max(earliest, min(account.expired, at_end))
            spent = account.spent_between(expired, latest)
            if recorded and (recorded.get("budget"), recorded.get("window")) == (budget_key(*limit[::2]), window):
                # Of a sum, the record says only which limit it was over.
                spent = max(spent, recorded["over"] - amount + 1 if "over" in recorded else recorded["spent"])
            elif spent + amount <= limit.amount or bucket_end(window, self.started) <= expired:
                continue
            if amount and spent + amount > limit.amount:
                return over_budget(limit, amount, spent, window)
        return None

    def book(self, amounts: Mapping[Limit, int]) -> None:
        window = None
        for limit, amount in amounts.items():
            if limit.amount != UNLIMITED:
                if window != (window := window_of(limit, self.agent)):
                    bucket = bucket_end(window, self.started)
                self.spending[limit.quantity, limit.table].book(bucket, amount)

    def spend_on_read(
        self, limits: Sequence[Limit], rows: int, size: int, now: float, rows_before: int = 0, size_before: int = 0
    ) -> Refusal | None:
        amounts, bucket = read_usage(limits, rows, size), bucket_end(self.agent.budgets.window, self.started)
        is_sure, charges = not self.recorded, []
        for (quantity, most, table), amount in amounts.items():
            window = self.spending[quantity, table]
            is_sure = is_sure and window.surely_has_room(bucket, amount, most)
            if most != UNLIMITED:
                charges.append((window, amount))
        if not is_sure and (refusal := self.check(amounts, now)):
            return refusal
        for window, amount in charges:
            window.book(bucket, amount)
        return None
