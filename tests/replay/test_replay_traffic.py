"""Whatever was sent, replay arrives where the gate did."""

import pytest
from support.replay_traffic import POLICY, lines, run, send_traffic

from sqlgate.policy import file
from sqlgate.replay.rejudge import Rejudge
from sqlgate.replay.selection import Selection

TABLES = ("customers", "orders", "tickets", "events", "scratch", "refunds", "audit_log")


def contents(shop):
    return {table: shop.rows(f"SELECT t::text FROM {table} t ORDER BY 1") for table in TABLES}


@pytest.mark.parametrize("seed", range(2))
def test_the_same_verdicts_and_the_same_data(start_gate, shop, new_shop, seed):
    gate, copy = start_gate(POLICY), new_shop()
    send_traffic(gate, seed, rounds=80)
    gate.restart()
    send_traffic(gate, seed + 100, rounds=80)
    gate.stop()
    recorded = gate.ledger()
    assert {row["outcome"] for row in recorded} >= {"read", "committed", "rolled_back", "denied", "failed"}
    assert len({row["rule"] for row in recorded}) >= 10

    policy = file.rules(POLICY.encode(), gate.config)
    judged = list(Rejudge(gate.state_dir, policy, Selection()).statements())
    assert sorted(one.id for one in judged) == sorted(row["id"] for row in recorded)
    assert [one for one in judged if one.differs] == []
    # The server words a syntax error itself, so the ledger names no rule for it.
    assert [one for one in judged if one.would_rule not in (one.rule, "syntax")] == []
    # Only these need what the ledger lacks; every other refusal was worked out again.
    carried = {one.rule for one in judged if not one.reason and one.outcome in ("denied", "held")}
    assert carried <= {"risk"}

    before, commits = contents(copy), {row["verdict"] for row in recorded if row["outcome"] == "committed"}
    trial = run(gate, "replay", "--against", copy.url, "--json")
    assert (lines(trial), trial.exit_code) == ([], 0)
    assert f"{len(commits)} transactions replayed" in trial.stderr
    assert contents(copy) == before != contents(shop)
    kept = run(gate, "replay", "--against", copy.url, "--commit")
    assert (kept.stdout, kept.exit_code) == ("", 0)
    assert contents(copy) == contents(shop)
