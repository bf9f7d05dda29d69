"""Records and ledgers for the tests in this folder."""

import json
from contextlib import closing

from click.testing import CliRunner

from sqlgate.cli.main import main
from sqlgate.ledger.operator import record_action
from sqlgate.ledger.records import Details, End, Event, Statement, Verdict
from sqlgate.ledger.writer import Ledger

FIRST = "gate-0.000000000001.jsonl"


def statement(outcome="read", connection="c1", agent="bot", **fields):
    return Statement(agent, connection, "policy-hash", "SELECT $1", "tables", outcome=outcome, **fields)


def verdict(allowed=True, connection="c1", transaction=1, deleted=3, rule="thresholds", **fields):
    delta = {"public.orders": {"delete": deleted}}
    return Verdict("bot", connection, transaction, "p", allowed, rule, delta, "pre", "post", "s", "g", **fields)


def opened(state, chain="gate-0"):
    return closing(Ledger(state, chain))


def write(state, *records, chain="gate-0"):
    with opened(state, chain) as ledger:
        return [ledger.append(*record) if isinstance(record, tuple) else ledger.append(record) for record in records]


def some_traffic(ledger):
    for number in range(3):
        ledger.append(statement(rows=2), Details(f"SELECT 'secret {number}'"))
    ledger.append(statement("pending", transaction=1), Details("DELETE FROM orders"))
    ledger.append(verdict())
    ledger.append(End("c1", 1, "committed"))
    ledger.append(Event("logout", "bot", "c1"))


def two_runs(state):
    for _ in range(2):
        with opened(state) as ledger:
            some_traffic(ledger)
    record_action(state, "agent freeze", "bot")


def crash(ledger):
    """What SIGKILL leaves: flushed, with no checkpoint."""
    ledger.flush()
    ledger._resources.close()


def run(state, command, *options):
    arguments = ["ledger", command, "--state-dir", state, *options]
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def listed(state, command, *options):
    result = run(state, command, "--json", *options)
    assert result.stdout or result.exit_code == 0, result.output
    return [json.loads(line) for line in result.stdout.splitlines()]


def failure(state, *options):
    result = run(state, "verify", *options)
    assert result.exit_code == 1, result.output
    return result.stdout


def assert_verifies(state, *options):
    result = run(state, "verify", *options)
    assert result.exit_code == 0, result.output
    return result.stdout
