"""The keys for checks and sums."""

from decimal import Decimal
from pathlib import Path

import pytest

from sqlgate.errors import SqlgateError
from sqlgate.integrity.values import sums_in
from sqlgate.policy.file import parse


def agent(rules, role=""):
    text = f'upstream = "postgresql:///shop"\n[roles.r]\n{role}\n[agents.a]\nroles = ["r"]\n{rules}'
    return parse(text.encode(), Path("sqlgate.toml")).policy.agents["a"]


def sums(limits):
    return {f"{pattern}.{column}": most for pattern, column, most in sums_in(limits)}


@pytest.mark.parametrize(
    "rules",
    [
        "budgets.tables.refunds.sum.amount = 1000.5",
        'budgets.tables.public.refunds.sum.AMOUNT = "1,000.50"',
        '[agents.a.budgets.tables."public.refunds"]\ninsert = 3\nsum = { amount = 1_000.5, fee = "unlimited" }',
        'budgets.tables = { refunds.sum.amount = 2000, "public.refunds".sum.amount = 1000.5 }',
    ],
)
def test_the_ways_to_write_a_sum(rules):
    assert sums(agent(rules).budgets) == {"public.refunds.amount": Decimal("1000.5")}


@pytest.mark.parametrize("value", ["-1", "nan", "true", '"1e3"', "1e13", "0.0000001"])
def test_a_budget_that_cannot_be_counted_is_an_error(value):
    with pytest.raises(SqlgateError, match=r"an amount|at most"):
        agent(f"budgets.tables.refunds.sum.amount = {value}")


def test_a_role_and_an_agent_add_up():
    rules = 'checks.t = "new.{0} > 0"\nthresholds.tables.t.sum.{0} = 5'.format
    merged = agent(rules("a"), role=rules("b"))
    assert sums(merged.thresholds) == {"public.t.a": 5, "public.t.b": 5}
    [condition] = merged.checks.values()
    assert "new.a > 0" in condition and "AND" in condition and "new.b > 0" in condition
