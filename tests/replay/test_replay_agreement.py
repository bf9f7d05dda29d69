"""Under the policy that is live, replay, the shadow and `check` say what the gate said."""

import contextlib
import itertools
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from support.replay_traffic import POLICY, attempt, lines, run, send_traffic
from support.waiting import eventually

from sqlgate.policy import file
from sqlgate.replay.rejudge import Rejudge
from sqlgate.replay.selection import Selection

SHADOWED = 'shadow_policy = "sqlgate.toml"\n'


def assert_agreement(gate, rules):
    gate.stop()
    recorded = gate.ledger()
    assert {row["rule"] for row in recorded} >= rules
    assert any(row["event"] == "shadow_policy" for row in gate.ledger("--events") if row["kind"] == "event")
    assert [(row["sql"], row["rule"], row["shadow"]) for row in recorded if row["shadow"]] == []
    judged = list(Rejudge(gate.state_dir, file.rules(gate.config.read_bytes(), gate.config), Selection()).statements())
    assert len(judged) == len(recorded)
    assert [one for one in judged if one.differs or one.would_rule not in (one.rule, "syntax")] == []
    return judged


def test_varied_traffic(start_gate):
    gate = start_gate(SHADOWED + POLICY)
    send_traffic(gate, 7, rounds=200)
    assert_agreement(gate, {"table", "pattern", "hours", "rate", "threshold.select", "threshold.update", "side_effect"})


@pytest.mark.parametrize("table", ["events", "events_2025"])
def test_a_token_for_a_partitioned_table(start_gate, table):
    gate = start_gate(
        SHADOWED + 'agents.a = { tables.events = ["select", "update"], thresholds = { select = 2, update = 2 } }'
    )
    agent = gate.connect("a")
    for operation, sql in (
        ("select", f"SELECT * FROM {table} LIMIT 5"),
        ("update", f"UPDATE {table} SET year = year WHERE id <= 5"),
    ):
        token = gate.output("token", "mint", "a", "--operation", operation, "--table", table, "--rows", 5)
        agent.execute(f"SET sqlgate.token = '{token.strip()}'")
        assert agent.execute(sql).rowcount > 2
        attempt(agent, sql)
    assert_agreement(gate, {"allowed", "threshold.select", "threshold.update"})


def test_grants_and_a_reset_past_a_budget(start_gate):
    policy = """[agents.a]
        tables = { tickets = ["select", "update"], scratch = ["insert"] }
        thresholds = { update = 10, insert = 10 }
        budgets = { update = 12, insert = 3 }
        review = { update = 50 }"""
    gate = start_gate(SHADOWED + policy)
    agent, update = gate.connect("a"), "UPDATE tickets SET open = open WHERE id <= {}".format
    both = f"{update(60)}; INSERT INTO scratch SELECT generate_series(1, {{}})".format
    agent.execute(update(8))
    attempt(agent, update(30))
    gate.output("review", "approve", lines(run(gate, "review", "list", "--json"))[0]["id"])
    agent.execute(update(30))
    token = gate.output("token", "mint", "a", "--operation", "update", "--table", "tickets", "--rows", 60)
    agent.execute(f"SET sqlgate.token = '{token.strip()}'")
    attempt(agent, both(4))
    agent.execute(both(3))
    agent.execute(update(4))
    for sql in ("BEGIN", update(1), "COMMIT"):
        attempt(agent, sql)
    gate.output("budget", "reset", "a")
    agent.execute(update(10))
    attempt(agent, update(3))
    gate.stop()
    gate.output("budget", "reset", "a", "update")
    gate.start()
    gate.connect("a").execute(update(10))
    assert_agreement(gate, {"allowed", "threshold.update", "budget.update", "budget.insert"})


def test_reads_that_were_granted_past_a_budget(start_gate):
    policy = """[agents.a]
        tables = { tickets = ["select"], orders = ["select"] }
        budgets.select = 10
        review.risk = 0.1
        risk.sensitive = ["orders"]"""
    gate = start_gate(SHADOWED + policy)
    agent = gate.connect("a")
    attempt(agent, "TABLE orders LIMIT 30")
    gate.output("review", "approve", lines(run(gate, "review", "list", "--json"))[0]["id"])
    token = gate.output("token", "mint", "a", "--operation", "select", "--table", "tickets", "--rows", 30)
    for sql in ("TABLE orders LIMIT 30", f"SET sqlgate.token = '{token.strip()}'", "TABLE tickets LIMIT 30"):
        agent.execute(sql)
    agent.execute("TABLE tickets LIMIT 10")
    attempt(agent, "TABLE tickets LIMIT 1")
    assert_agreement(gate, {"allowed", "risk", "budget.select"})


@pytest.mark.parametrize("narrowing", [["--read-only"], ["--table", "orders"]])
def test_a_narrowed_credential(start_gate, narrowing):
    gate, sql = start_gate(SHADOWED + 'agents.a.tables."*" = ["select", "delete"]'), "DELETE FROM tickets WHERE id = 1"
    with psycopg.connect(gate.output("agent", "url", "a", *narrowing).strip(), autocommit=True) as agent:
        attempt(agent, sql)
        agent.execute("SELECT count(*) FROM orders")
    verdicts = [lines(run(gate, "check", "a", sql, "--json", *options))[0]["rule"] for options in ([], narrowing)]
    assert verdicts == ["", "table"]
    assert_agreement(gate, {"allowed", "table"})


@pytest.mark.parametrize("workers", [1, 2])
def test_the_edge_of_a_rolling_budget(start_gate, workers):
    policy = """[agents.a]
        tables.tickets = ["select", "update"]
        budgets = { window = "300ms", select = 400, update = 20 }
        rate = { statements = 60, window = "200ms" }"""
    gate = start_gate(SHADOWED + policy, serve_args=("--workers", str(workers)))

    def hammer(agent, dice):
        for _ in range(250):
            reading = f"SELECT id FROM tickets LIMIT {dice.randint(1, 30)}"
            attempt(
                agent,
                reading if dice.random() < 0.7 else f"UPDATE tickets SET open = open WHERE id <= {dice.randint(1, 4)}",
            )
            time.sleep(dice.random() / 200)

    threads = [threading.Thread(target=hammer, args=(gate.connect("a"), random.Random(seed))) for seed in range(3)]
    for step, thread in itertools.product((threading.Thread.start, threading.Thread.join), threads):
        step(thread)
    judged = assert_agreement(gate, {"allowed", "budget.select", "budget.update"})
    assert all(one.reason for one in judged if one.rule.startswith(("budget", "rate")))  # each was worked out again


def test_a_statement_that_outlasts_the_window_while_others_use_up_the_rate(start_gate, shop):
    policy = """[agents.a]
        tables.tickets = ["select"]
        rate = { statements = 3, window = "500ms" }
        timeouts = { lock = "1m", statement = "1m" }"""
    gate = start_gate(SHADOWED + policy)
    slow, quick = gate.connect("a"), gate.connect("a")
    with ThreadPoolExecutor() as pool, shop.connect(admin=True, autocommit=False) as owner:
        owner.execute("LOCK tickets")
        waiting = pool.submit(slow.execute, "TABLE tickets LIMIT 1")
        eventually(lambda: owner.execute("SELECT 1 FROM pg_locks WHERE NOT granted").fetchall())
        time.sleep(0.6)  # at least the window
        with pytest.raises(psycopg.Error, match="over the rate"):
            quick.execute("SELECT 1;" * 100)
    assert waiting.result().rowcount == 1
    assert_agreement(gate, {"allowed", "rate"})


def test_check_judges_patterns_and_what_execute_names(start_gate):
    gate = start_gate(
        'agents.a = { tables.tickets = ["select", "delete"], hours.delete = [], scan.deny_patterns = ["tabu"] }'
    )
    script = ["SELECT 'tabu'", "PREPARE p AS DELETE FROM tickets WHERE id = 1", "EXECUTE p", "EXECUTE q"]
    agent = gate.connect("a")
    for sql in script:
        with contextlib.suppress(psycopg.Error):
            agent.execute(sql)
    checked = [row["rule"] or "allowed" for row in lines(run(gate, "check", "a", "; ".join(script), "--json"))]
    assert checked == [row["rule"] for row in gate.ledger()] == ["pattern", "allowed", "hours", "name.unknown"]
