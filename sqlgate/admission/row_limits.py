"""What an agent's limits come to for work that is not judged by its commit: where to stop it, and how much may be lost.

*Waste* is what a rollback does not give back: rows that were inserted and did not commit, and ids that no row got.
It has rolling budgets of its own, which follow from the insert budgets.
"""

from collections.abc import Collection, Iterator
from typing import Final

from sqlgate.admission.permissions import is_scratch, table_limits
from sqlgate.admission.verdict import UNLIMITED, Limit
from sqlgate.policy.model import Agent

Names = Collection[tuple[str, str]]
OUT_OF_REACH: Final = 10**9
WASTED: Final = "wasted"
"""Begins the `table` of each waste budget. They are insert budgets, so resetting those resets these."""
_FAR_OVER: Final = 10
_WORTH_STOPPING: Final = 10_000  # rows; a smaller write is run, so that its true delta is recorded
_STOPS_PER_WINDOW: Final = 5
_IDS_PER_ROW: Final = 2  # an ORM draws its ids ahead, and may not use them all


def most_rows(agent: Agent, operation: str, names: Names, *, by_budgets: bool) -> int | None:
    """The most rows of these tables that one transaction could change if a person approved. None if there is no end."""
    limits = table_limits(agent.thresholds, operation, names)
    limits += table_limits(agent.budgets, operation, names) if by_budgets else []
    if not limits or is_scratch(agent, names) or (reviewed := agent.review.limit(operation)) is None:
        return None
    return max(min(limit.amount for limit in limits), reviewed)


def stop_at(most: int) -> int:
    """The rows at which a write is not worth running to its end."""
    return min(max(most * _FAR_OVER, _WORTH_STOPPING), UNLIMITED)


def wasted_rows(agent: Agent, names: Names) -> tuple[Limit, ...]:
    """With room for a few inserts that were stopped, so that a corrected one can follow."""
    most = most_rows(agent, "insert", (), by_budgets=True) or OUT_OF_REACH
    return tuple(
        Limit("insert", max(rows * _FAR_OVER, stop_at(min(most, rows)) * _STOPS_PER_WINDOW), f"{WASTED}:rows{where}")
        for rows, where in _budgets(agent, names)
    )


def wasted_ids(agent: Agent, names: Names) -> tuple[Limit, ...]:
    return tuple(Limit("insert", rows * _IDS_PER_ROW, f"{WASTED}:ids{where}") for rows, where in _budgets(agent, names))


def wasted_with_token(rows: int) -> Limit:
    """What is wasted while a token for that many rows is set goes here first."""
    return Limit("insert", min(rows, OUT_OF_REACH) * _FAR_OVER, f"{WASTED}:with a token")


def _budgets(agent: Agent, names: Names) -> Iterator[tuple[int, str]]:
    for limit in () if is_scratch(agent, names) else table_limits(agent.budgets, "insert", names):
        if agent.review.insert is not None and (rows := max(limit.amount, agent.review.insert, 1)) <= OUT_OF_REACH:
            yield rows, f" of {limit.table}" if limit.table else ""
