"""The one decision on whether more of a result may go to the agent."""

from collections.abc import Sequence
from typing import Protocol

from sqlgate.admission.verdict import Effects, Limit
from sqlgate.catalog.model import Catalog
from sqlgate.errors import OVER_LIMIT, Refusal
from sqlgate.integrity.delta import Table
from sqlgate.store.grants import Allowance


class ReadAccounts(Protocol):
    def spend_on_read(
        self, limits: Sequence[Limit], rows: int, size: int, now: float, rows_before: int = 0, size_before: int = 0
    ) -> Refusal | None:
        """Takes the rows and bytes from every one of these budgets, or from none. The result has had more before."""


def pay_for_result(
    effects: Effects,
    rows_before: int,
    size_before: int,
    rows: int,
    size: int,
    accounts: ReadAccounts,
    now: float,
    granted: int = 0,
) -> Refusal | None:
    """Checks more rows and bytes against the result's thresholds, then takes them from the budgets.

    A token lets the result's first `granted` rows past both; their bytes count as any do.
    A refusal's `kept_back` is the least that the four amounts can have been, for replay to try again.
    """
    charged, charged_before = rows, rows_before
    if granted:
        effects, charged_before = effects.with_rows(granted), max(rows_before - granted, 0)
        charged = max(rows_before + rows - granted, 0) - charged_before
    if rows_before + rows > effects.rows.amount and rows:
        return _over(effects.rows).naming(effects.tables).noting(kept_back=(effects.rows.amount, size_before, 1, 0))
    if size_before + size > effects.size.amount:
        return _over(effects.size).naming(effects.tables).noting(kept_back=(rows_before, effects.size.amount, 0, 1))
    limits = effects.budgets
    if limits and (refusal := accounts.spend_on_read(limits, charged, size, now, charged_before, size_before)):
        return refusal.noting(kept_back=(rows_before, size_before, rows, size))
    return None


def rows_granted(token: Allowance, effects: Effects, catalog: Catalog) -> int:
    """The rows that a token lets a result have: it must cover each table that is read."""
    named = (relation for relation in catalog.defined.relations if relation.full_name in effects.tables)
    return min((token.get(Table.of(relation, catalog).shown_as, {}).get("select", 0) for relation in named), default=0)


def _over(limit: Limit) -> Refusal:
    unit = "rows" if limit.quantity == "select" else "bytes"
    return Refusal(
        f"threshold.{limit.quantity}",
        f"the result has more {unit} than the threshold of {limit}",
        "Ask for less: filter, aggregate, choose fewer columns or add a LIMIT.",
        OVER_LIMIT,
    )
