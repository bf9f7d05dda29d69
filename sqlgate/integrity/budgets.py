"""Rolling budgets. They are leased from the store in slices, so that spending one is a subtraction.

A slice is booked before it is used, so a crash can waste one but never overspend.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Final

from sqlgate.admission.verdict import Limit
from sqlgate.errors import Refusal
from sqlgate.integrity.verdicts import OVER_LIMIT
from sqlgate.policy.units import format_duration
from sqlgate.store.model import budget_key
from sqlgate.store.store import Store

_SLICES: Final = 100
_SLICES_OF_THE_REST: Final = 20


class Budget:
    """One agent's, shared by all of its connections."""

    def __init__(self, store: Store, agent: str, window: float, clock: Callable[[], float] = time.time) -> None:
        self._store, self._agent, self._clock = store, agent, clock
        self.window = window
        self._in_hand: dict[Limit, int] = {}
        self._left: dict[Limit, int] = {}
        self._buckets: dict[Limit, int] = {}

    def spend_on_read(self, limits: Sequence[Limit], rows: int, size: int) -> Refusal | None:
        in_hand = self._in_hand
        for limit in limits:
            amount = rows if limit[0] == "select" else size
            if amount > in_hand.get(limit, -1) and (refusal := self.check({limit: amount})):
                self.give_back({paid: rows if paid[0] == "select" else size for paid in limits[: limits.index(limit)]})
                return refusal
            in_hand[limit] -= amount
        return None

    def spend(self, amounts: Mapping[Limit, int]) -> Refusal | None:
        """All of the amounts, or none."""
        if refusal := self.check(amounts):
            return refusal
        for limit, amount in amounts.items():
            self._in_hand[limit] -= amount
        return None

    def check(self, amounts: Mapping[Limit, int]) -> Refusal | None:
        for limit, amount in amounts.items():
            if amount > self._in_hand.setdefault(limit, 0) and (refusal := self._lease(limit, amount)):
                return refusal
        return None

    def give_back(self, amounts: Mapping[Limit, int]) -> None:
        for limit, amount in amounts.items():
            self._in_hand[limit] = self._in_hand.get(limit, 0) + amount

    def settle(self) -> None:
        """Returns what was leased and not spent."""
        self._left.clear()
        for limit in list(self._in_hand):
            self._return(limit)

    def _return(self, limit: Limit) -> None:
        if unspent := self._in_hand.pop(limit):
            self._store.refund(self._agent, budget_key(limit.quantity, limit.table), self._buckets[limit], unspent)

    def _lease(self, limit: Limit, need: int) -> Refusal | None:
        # Only a busy agent takes more than it needs, and less as the budget runs out: other workers need it too.
        ahead = min(limit.amount // _SLICES, self._left.get(limit, 0) // _SLICES_OF_THE_REST)
        self._return(limit)
        lease = self._store.reserve(
            self._agent,
            budget_key(limit.quantity, limit.table),
            need=need,
            want=need + ahead,
            limit=limit.amount,
            window=self.window,
            now=self._clock(),
        )
        self._left[limit] = max(limit.amount - lease.spent - lease.amount, 0)
        if lease.amount:
            self._in_hand[limit], self._buckets[limit] = lease.amount, lease.bucket
            return None
        window = format_duration(self.window)
        if limit.quantity == "statements":
            return Refusal("rate", f"over the rate of {limit} statements per {window}", "Slow down.", OVER_LIMIT)
        unit = "bytes" if limit.quantity == "bytes" else f"rows to {limit.quantity}"
        return Refusal(
            f"budget.{limit.quantity}",
            f"{need} more {unit} would exceed the budget of {limit} per {window}, of which {lease.spent} is used",
            "Smaller batches will not help. Wait for the window to pass, or ask the owner.",
            OVER_LIMIT,
        )
