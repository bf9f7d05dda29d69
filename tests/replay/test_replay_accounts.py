"""Replay meets statements in the order in which they ended, and judges the rate as of when each began."""

import random

import pytest

from sqlgate.admission.authorize import rate_usage
from sqlgate.policy.model import Agent
from sqlgate.replay.accounts import RecordedAccounts, no_spending

NOW = 1_800_000_000.0


def admitted(agent, runs):
    """Those of the (start, end) pairs that pass the rate, met in the order given."""
    spending, passed = no_spending(), []
    for started, ended in runs:
        accounts = RecordedAccounts(spending, agent, NOW + started, NOW + ended, None)
        if not accounts.check(rate_usage(agent), NOW + started):
            accounts.book(rate_usage(agent))
            passed.append((started, ended))
    return passed


def with_rate(statements, window):
    return Agent.model_validate({"rate": {"statements": statements, "window": window}})


@pytest.mark.parametrize("seed", range(20))
def test_what_passed_as_it_began_passes_however_long_it_ran(seed):
    dice, agent = random.Random(seed), with_rate(5, "1s")
    starts = sorted(round(dice.uniform(0, 20), 6) for _ in range(400))
    live = admitted(agent, [(start, start) for start in starts])
    runs = [(start, start + dice.choice([0.001, 0.3, 0.999, 1.5, 8])) for start, _ in live]
    runs.sort(key=lambda run: run[1])
    assert len(live) < 110
    assert admitted(agent, runs) == runs


def test_a_slow_statement_over_the_rate_is_refused():
    assert admitted(with_rate(1, "1s"), [(0, 0.1), (0.5, 30)]) == [(0, 0.1)]


def test_a_slow_statement_does_not_pass_for_a_clock_set_back():
    runs = [(10, 10), (11, 11), (0, 12), (13, 13)]
    assert admitted(with_rate(3, "1m"), runs) == runs[:3]


def test_the_rate_holds_again_after_the_clock_is_set_back():
    runs = [(1000, 1000), (0, 0), (0.5, 0.5)]
    assert admitted(with_rate(1, "1s"), runs) == runs[:2]
