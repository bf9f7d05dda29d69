"""The lives of worker processes, and their chains."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from support.fleet_parts import POLICY, Worker, is_gone, listed, outcome, workers_of
from support.gate import Gate
from support.waiting import eventually

from sqlgate.demo.postgres import free_port

TWO = ("--workers", "2")


@pytest.fixture
def gate(start_gate):
    return start_gate(POLICY, serve_args=TWO)


def insert_through_each(gate):
    for number in range(2):
        Worker(gate, number).connect("bot").execute(f"INSERT INTO scratch VALUES ({number})")


def test_chains_read_as_one_outlive_their_workers_and_are_missed(gate):
    insert_through_each(gate)
    gate.stop()
    gate._serve_args = ()
    gate.start()
    gate.connect("bot").execute("INSERT INTO scratch VALUES (2)")
    gate.stop()
    assert [(row["id"].split(":")[0], row["sql"][-2], row["outcome"]) for row in gate.ledger()] == [
        ("gate-0", "0", "committed"),
        ("gate-1", "1", "committed"),
        ("gate-0", "2", "committed"),
    ]
    assert [row["chain"] for row in listed(gate, "ledger", "verify")] == ["gate-0", "gate-1", "operator"]
    for number, chain in enumerate(("gate-0", "gate-1")):
        (statement,) = gate.ledger("--row", f"scratch:id={number}")
        (row,) = listed(gate, "ledger", "rows", statement["id"])
        assert statement["id"].startswith(chain) and row["after"]["id"] == str(number)
    for file in list(gate.state_dir.glob("*/gate-1.*")):
        file.unlink()
    verified = gate.cli("ledger", "verify", "--json")
    assert verified.returncode == 1
    assert [row["chain"] for row in map(json.loads, verified.stdout.splitlines()) if not row["ok"]] == ["gate-1"]


def test_a_killed_worker_is_replaced_on_the_same_state(gate, shop):
    doomed, spared = (Worker(gate, number).connect("bot") for number in range(2))
    doomed.execute("BEGIN; INSERT INTO scratch VALUES (9)")
    victim = workers_of(gate)[0]
    gate.rewrite_policy('store = "postgresql://nobody@127.0.0.1:1/later"\n' + POLICY)
    victim.kill()
    assert (outcome(doomed, "COMMIT"), outcome(spared, "SELECT 1")) == ("closed", "ok")
    eventually(lambda: gate.log.count("listening on") == 3, timeout=60)
    insert_through_each(gate)
    assert shop.rows("SELECT id FROM scratch ORDER BY 1") == [(0,), (1,)]
    assert all(row["ok"] for row in listed(gate, "ledger", "verify"))


def test_workers_end_with_a_killed_parent(gate):
    insert_through_each(gate)
    children = psutil.Process(gate.process.pid).children()
    gate.process.kill()
    eventually(lambda: all(map(is_gone, children)))
    with socket.socket() as probe:
        assert probe.connect_ex(("127.0.0.1", gate.port))


def test_sigterm_lets_a_running_statement_finish(gate, shop):
    busy, idle = (Worker(gate, number).connect("bot") for number in range(2))
    workers = workers_of(gate)
    with ThreadPoolExecutor(1) as thread:
        with shop.connect(autocommit=False) as blocker:
            blocker.execute("LOCK scratch")
            ending = thread.submit(outcome, busy, "INSERT INTO scratch VALUES (1)")
            eventually(lambda: shop.value("SELECT count(*) FROM pg_locks WHERE NOT granted"))
            gate.process.terminate()
            eventually(lambda: outcome(idle, "SELECT 1") != "ok")
        assert ending.result() == "ok"
    assert gate.process.wait(20) == 0
    assert all(map(is_gone, workers))
    assert shop.value("SELECT count(*) FROM scratch") == 1


def test_a_start_that_fails_exits_2_with_the_cause(tmp_path, shop):
    served = Gate(tmp_path, POLICY, shop.url + "_gone").cli("serve", *TWO)
    assert served.returncode == 2
    assert '_gone" does not exist' in served.stderr
    assert "Traceback" not in served.stderr


def test_the_console_runs_beside_the_gate_and_ends_with_it(start_gate):
    port = free_port()
    gate = start_gate(f'{POLICY}\n[console]\nlisten = "127.0.0.1:{port}"')

    def answers():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    eventually(answers, timeout=60)
    gate.stop()
    assert (gate.process.returncode, answers()) == (0, False)
