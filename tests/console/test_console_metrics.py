"""`/metrics` and `/healthz`."""

import os
import signal
from contextlib import closing
from functools import partial

import httpx
import psycopg
import pytest
from support.console import POLICY, Console, hold, refusal
from support.waiting import eventually

from sqlgate.console import health
from sqlgate.demo.postgres import free_port
from sqlgate.ledger.records import Event
from sqlgate.ledger.writer import Ledger
from sqlgate.store.model import Scratch
from sqlgate.store.store import Store
from sqlgate.trust import approvals

FREE = """
[agents.free]
tables = { tickets = ["select", "update"] }
budgets = { select = "unlimited", update = "unlimited" }
"""


@pytest.fixture
def gate(start_gate):
    return start_gate(POLICY + FREE)


def test_metrics_count_what_happens_after_the_start_and_show_no_sql(gate):
    bot = gate.connect("bot")
    bot.execute("SELECT * FROM tickets")
    with Console(gate) as console, Store(Scratch(gate.state_dir)) as store:
        assert console.metric("sqlgate_holds_approved_ratio") is None
        bot.execute("SELECT 'CANARY' FROM tickets WHERE id = 1")
        bot.execute("DELETE FROM tickets WHERE id <= 3")
        refusal(bot, "DROP TABLE tickets")
        refusal(bot, "DELETE FROM tickets")
        requests = [hold(bot, f"DELETE FROM tickets WHERE id <= {last}") for last in range(20, 25)]
        for request, approve in zip(requests, (True, True, True, False), strict=False):
            approvals.decide(store, gate.state_dir, request, approve, "ann")

        eventually(lambda: console.metric("sqlgate_decisions_total", agent="bot") == 9)
        for outcome, count in {"read": 1, "committed": 1, "denied": 1, "rolled_back": 1, "held": 5}.items():
            assert console.metric("sqlgate_decisions_total", outcome=outcome) == count
        assert console.metric("sqlgate_decisions_total", rule="allowed") == 2
        eventually(lambda: console.metric("sqlgate_admission_seconds_count") == 9)
        assert console.metric("sqlgate_admission_seconds_sum") > 0
        eventually(lambda: console.metric("sqlgate_budget_spent", agent="bot", quantity="delete") == 3)
        assert console.metric("sqlgate_budget_limit", agent="bot", quantity="delete") == 100
        assert console.metric("sqlgate_holds", decision="pending") == 1
        assert console.metric("sqlgate_holds_approved_ratio") == 0.75
        eventually(lambda: console.metric("sqlgate_ledger_unsigned_records", chain="gate-0") == 0)
        assert "CANARY" not in console.client().get("/metrics").text

        for sql in ("SELECT id FROM tickets WHERE id BETWEEN 11 AND 17", "UPDATE tickets SET body = '' WHERE id = 9"):
            gate.connect("free").execute(sql)
        for quantity, rows in (("select", 7), ("update", 1)):
            eventually(partial(console.metric, "sqlgate_budget_spent", agent="free", quantity=quantity))
            assert console.metric("sqlgate_budget_spent", agent="free", quantity=quantity) == rows
        assert console.metric("sqlgate_budget_limit", agent="free", quantity="select") is None


def test_healthz_fails_while_the_gate_hangs_or_is_down(gate):
    with Console(gate) as console:
        client = console.client()
        assert client.get("/healthz").text == "ok\n"
        os.killpg(gate.process.pid, signal.SIGSTOP)
        try:
            assert client.get("/healthz").status_code == 503
        finally:
            os.killpg(gate.process.pid, signal.SIGCONT)
        eventually(lambda: client.get("/healthz").status_code == 200)
        gate.stop()
        assert "not accepting connections" in client.get("/healthz").text
        assert console.metric("sqlgate_up") == 0
    assert "turned a connection away" not in gate.log


def test_unsigned_records_are_lag_and_then_a_problem(gate, monkeypatch):
    def stuck():
        return [line for line in health.ledger_problems(gate.state_dir) if "slow" in line]

    with closing(Ledger(gate.state_dir, "slow")) as earlier:
        earlier.append(Event("start"))
    ledger = Ledger(gate.state_dir, "slow")
    for _ in range(3):
        ledger.append(Event("login"))
    ledger.flush()
    [lag] = [lag for lag in health.lags(gate.state_dir) if lag.chain == "slow"]
    assert (lag.records, lag.seconds > 0) == (3, True)
    monkeypatch.setattr(health, "STUCK_SECONDS", 3600)
    assert not stuck()
    monkeypatch.setattr(health, "STUCK_SECONDS", 0)
    assert stuck()
    ledger._resources.close()  # they are now as a crash leaves them, or a forger
    assert stuck()

    (gate.state_dir / "heads" / "slow.head").write_text("{")
    assert "cannot be read" in health.ledger_problems(gate.state_dir)[0]


def test_a_running_gate_starts_the_console_and_it_counts_for_every_worker(start_gate):
    port = free_port()
    gate = start_gate(POLICY, serve_args=("--workers", "2"))
    gate.rewrite_policy(f'{POLICY}\n[console]\nlisten = "127.0.0.1:{gate.port}"')
    eventually(lambda: "The gate goes on without it" in gate.log, timeout=60)
    gate.rewrite_policy(f'{POLICY}\n[console]\nlisten = "127.0.0.1:{port}"')
    eventually(lambda: "console on" in gate.log, timeout=60)
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as client:
        assert client.get("/healthz").text == "ok\n"
        sent = 0

        def both_workers_have_served():
            nonlocal sent
            with psycopg.connect(gate.url("bot"), autocommit=True) as connection:
                connection.execute("SELECT 1")
            sent += 1
            return len({row["id"].partition(":")[0] for row in gate.ledger()}) == 2

        eventually(both_workers_have_served, timeout=60)
        eventually(lambda: f'outcome="read",rule="allowed"}} {sent}.0' in client.get("/metrics").text)
    gate.rewrite_policy(POLICY)
    eventually(lambda: "the console is stopped" in gate.log, timeout=60)
    with pytest.raises(httpx.ConnectError):
        httpx.get(f"http://127.0.0.1:{port}/healthz", trust_env=False)
