"""Rolling budgets. They are leased from the store in slices, so that spending one is a subtraction.

A slice is booked before it is used, so a crash can waste one but never overspend. It is good only until its
bucket of time ends, so spending expires by when it happened, however the slices fell.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import Final

from sqlgate.admission.row_limits import WASTED
from sqlgate.admission.verdict import UNLIMITED, Limit
from sqlgate.errors import OVER_LIMIT, Refusal
from sqlgate.integrity.values import from_millionths
from sqlgate.policy.claims import NO_CLAIMS, Claims
from sqlgate.policy.model import SUM, Agent
from sqlgate.policy.units import format_duration, format_sum
from sqlgate.store.model import Lease, budget_key, budget_share
from sqlgate.store.store import Store
from sqlgate.store.waiting import Mutex

_ROUNDING: Final = 1e-6
_SLICES: Final = 100
_SLICES_OF_THE_REST: Final = 20
_NO_LIMIT: Final = "unlimited"
"""In a key, in place of a table. Use under no limit is counted apart, so a limit that is set later starts from zero."""


def window_of(limit: Limit, agent: Agent) -> float:
    return agent.rate.window if limit.quantity == "statements" and agent.rate else agent.budgets.window


def share_of(agent: Agent, claims: Claims) -> str:
    """Which of the agent's budgets a credential spends."""
    return budget_share(agent.budgets.per, claims.text(agent.budgets.per or ""))


def spent_by(
    store: Store, name: str, agent: Agent, budget: tuple[str, object], now: float, claims: Claims = NO_CLAIMS
) -> int:
    """Of a quantity and a table. Without the claim in `budgets.per`, the most that any one of its values has spent."""
    if budget[1] is None and agent.budgets.limit(budget[0]) is None:
        budget = budget[0], _NO_LIMIT
    if agent.budgets.per and claims.missing([agent.budgets.per]):
        return store.most_used(name, budget_key(*budget), agent.budgets.window, now)
    return store.used(name, budget_key(*budget, share_of(agent, claims)), agent.budgets.window, now)


def read_usage(limits: Sequence[Limit], rows: int, size: int) -> dict[Limit, int]:
    return {limit: rows if limit.quantity == "select" else size for limit in limits}


def over_budget(limit: Limit, need: int, spent: int, window: float) -> Refusal:
    key, per = budget_key(limit.quantity, limit.table), format_duration(window)
    facts = {"budget": key, "spent": spent, "window": window}
    if limit.quantity == "statements":
        return Refusal("rate", f"over the rate of {limit} statements per {per}", "Slow down.", OVER_LIMIT, facts=facts)
    if limit.table and limit.table.startswith(f"{WASTED}:"):
        what = limit.table.replace(":", " ", 1)
        message = f"refused: {spent} {what} have used up the allowance of {limit.amount} per {per}"
        hint = "Rows that do not commit and ids that no row gets are waste. The owner can reset the insert budget."
        return Refusal("budget.insert", message, hint, OVER_LIMIT, facts=facts)
    message = f"{need} more {_unit(limit)} would exceed the budget of {limit} per {per}, of which {spent} is used"
    if limit.quantity == SUM:  # what is needed or spent could be one row's value
        most, facts = format_sum(from_millionths(limit.amount)), {"budget": key, "over": limit.amount, "window": window}
        message = f"rolled back: the changes to {limit.table} would exceed its budget of {most} per {per}"
    return Refusal(
        f"budget.{limit.quantity}",
        message,
        "Smaller batches count against the same budget. The owner can raise it, or reset it.",
        OVER_LIMIT,
        facts=facts,
    )


def _unit(limit: Limit) -> str:
    return limit.quantity if limit.quantity in ("bytes", "statements", "guesses") else f"rows to {limit.quantity}"


class Accounts:
    """One agent's budgets and rate, shared by all of its connections, or by those with one value of a claim."""

    def __init__(self, store: Store, name: str, agent: Agent, share: str = "") -> None:
        self._store, self._name, self._agent, self._share = store, name, agent, share
        self._in_hand: dict[Limit, int] = {}
        self._left: dict[Limit, int] = {}
        self._leases: dict[Limit, Lease] = {}
        self._counted_from: dict[Limit, float] = {}
        """Budgets with no limit need no lease: their use since this time is booked afterwards."""
        self._good_until = math.inf
        self._leasing = Mutex()
        """While one session waits for the store, others may still spend what is in hand, and give back."""

    def follow(self, agent: Agent) -> None:
        self.end_leases()
        self._agent = agent

    def end_leases(self) -> None:
        """What is in hand goes back before anything more is spent."""
        self._good_until = -math.inf

    def spend_on_read(
        self, limits: Sequence[Limit], rows: int, size: int, now: float, rows_before: int = 0, size_before: int = 0
    ) -> Refusal | None:
        if now >= self._good_until:
            self.settle()
        in_hand = self._in_hand
        for limit in limits:
            amount = rows if limit[0] == "select" else size
            if (rest := in_hand.get(limit, -1) - amount) >= 0:
                in_hand[limit] = rest
            elif refusal := self._cover(limit, amount, now):
                self.give_back(read_usage(limits[: limits.index(limit)], rows, size))
                # A retry starts from the first row again.
                whole = read_usage(limits, rows_before + rows, size_before + size)
                return self._with_retry_time(refusal, whole, now, ", or later if the result is larger than this")
            else:
                in_hand[limit] -= amount
        return None

    def spend(self, amounts: Mapping[Limit, int], now: float) -> None:
        """All of the amounts, or raises."""
        if now >= self._good_until:
            self.settle()
        taken: dict[Limit, int] = {}
        for limit, amount in amounts.items():
            if refusal := self._cover(limit, amount, now):
                self.give_back(taken)
                raise self._with_retry_time(refusal, amounts, now)
            self._in_hand[limit] -= amount  # before another session can
            taken[limit] = amount

    def overdraw(self, amounts: Mapping[Limit, int], now: float) -> None:
        """For what has happened already, and so counts whether or not it fits."""
        for limit, amount in amounts.items():
            if self.check({limit: amount}, now):
                key, window = self._key(limit), window_of(limit, self._agent)
                self._store.reserve(self._name, key, need=amount, want=amount, limit=UNLIMITED, window=window, now=now)
            else:
                self._in_hand[limit] -= amount

    def check(self, amounts: Mapping[Limit, int], now: float) -> Refusal | None:
        if now >= self._good_until:
            self.settle()
        for limit, amount in amounts.items():
            if refusal := self._cover(limit, amount, now):
                return self._with_retry_time(refusal, amounts, now)
        return None

    def left(self, limit: Limit, now: float) -> int:
        """What other workers have in hand counts as spent."""
        self.settle()
        key, window = budget_key(limit.quantity, limit.table), window_of(limit, self._agent)
        return max(limit.amount - self._store.spent(self._name, key, window, now), 0)

    def give_back(self, amounts: Mapping[Limit, int]) -> None:
        for limit, amount in amounts.items():
            self._in_hand[limit] = self._in_hand.get(limit, 0) + amount

    def settle(self) -> None:
        """Returns what was leased and not spent."""
        with self._leasing:
            self._left.clear()
            while self._in_hand:
                self._return(next(iter(self._in_hand)))
            self._good_until = math.inf

    def _key(self, limit: Limit) -> str:
        return budget_key(limit.quantity, limit.table, self._share)

    def _return(self, limit: Limit) -> None:
        unspent, lease = self._in_hand.pop(limit), self._leases.get(limit)
        if (since := self._counted_from.pop(limit, None)) is not None and (used := UNLIMITED - unspent) > 0:
            key, window = budget_key(limit.quantity, _NO_LIMIT, self._share), window_of(limit, self._agent)
            self._store.reserve(self._name, key, need=used, want=used, limit=UNLIMITED, window=window, now=since)
        elif lease and (unspent or lease.spare):
            self._leases[limit] = replace(lease, spare=0)
            self._store.refund(self._name, self._key(limit), lease, unspent)

    def _with_retry_time(self, refusal: Refusal, amounts: Mapping[Limit, int], now: float, unless: str = "") -> Refusal:
        """The time at which every one of the amounts fits. It goes in the message, as many tools drop the hint."""
        for limit, amount in amounts.items():
            if amount > limit.amount:
                whole = f"the whole budget of {limit} is less than {amount} {_unit(limit)}"
                whole = "they are over a whole budget" if limit.quantity == SUM else whole
                return refusal.noting(f"; no wait will help, as {whole}: ask the owner")
        self.settle()  # or what is in hand would count as spent
        at = max(
            self._store.falls_to(
                self._name, self._key(limit), limit.amount - amount, window_of(limit, self._agent), now
            )
            for limit, amount in amounts.items()
            if amount
        )
        moment = f"{datetime.fromtimestamp(math.ceil(at), UTC):%Y-%m-%dT%H:%M:%SZ}"
        return refusal.noting(f"; try again in {max(math.ceil(at - now), 1)}s, at {moment}{unless}", retry_at=at)

    def _cover(self, limit: Limit, need: int, now: float) -> Refusal | None:
        """Leases more unless that much is in hand."""
        if need <= self._in_hand.setdefault(limit, 0):
            return None
        with self._leasing:
            return None if need <= self._in_hand.setdefault(limit, 0) else self._lease(limit, need, now)

    def _lease(self, limit: Limit, need: int, now: float) -> Refusal | None:
        if limit.amount == UNLIMITED:
            self._in_hand[limit], self._counted_from[limit] = UNLIMITED, now
            return None
        # Only a busy agent takes more than it needs, and less as the budget runs out: other workers need it too.
        ahead = min(limit.amount // _SLICES, self._left.get(limit, 0) // _SLICES_OF_THE_REST)
        self._return(limit)
        key, window = self._key(limit), window_of(limit, self._agent)
        lease = self._store.reserve(
            self._name, key, need=need, want=need + ahead, limit=limit.amount, window=window, now=now
        )
        self._left[limit] = max(limit.amount - lease.spent - lease.amount, 0)
        if not lease.amount:
            return over_budget(limit, need, lease.spent, window)
        self._leases[limit] = lease
        self.give_back({limit: lease.amount})
        self._good_until = min(self._good_until, lease.bucket / 1000 - _ROUNDING)
        return None
