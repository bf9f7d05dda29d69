"""A gate whose shared store comes and goes, and the ledger that it leaves there."""

import contextlib
import json
import re
import socket
from collections import Counter
from itertools import chain
from pathlib import Path

import psycopg
import pytest
from support.fleet_parts import POLICY, Cable, admits, listed, outcome, together
from support.gate import Gate
from support.raw import query
from support.stores import Site
from support.waiting import eventually

from sqlgate.ledger.layout import Layout
from sqlgate.ledger.manifest import rotate_key
from sqlgate.ledger.operator import record_action
from sqlgate.ledger.records import Event
from sqlgate.ledger.verify import verify
from sqlgate.ledger.writer import Ledger
from sqlgate.server import collecting
from sqlgate.store import link
from sqlgate.store.ledgers import Ledgers
from sqlgate.store.shared import SharedDatabase, scope_lock
from sqlgate.store.store import Store, StoreError

FREE = '[agents.free]\ntables.tickets = "select"\nbudgets = { select = "unlimited", bytes = "unlimited" }'


@pytest.fixture
def cable(postgres, store_url):
    with contextlib.closing(Cable(postgres.port)) as cable:
        cable.url = store_url.replace(f":{postgres.port}/", f":{cable.port}/")
        yield cable


@pytest.fixture
def gate(cable, start_gate):
    return start_gate(f'store = "{cable.url}"\nstore_timeout = "1m"\n{POLICY}')


@pytest.mark.parametrize("fault", ["cut", "partitioned"])
def test_traffic_stops_without_the_store_and_resumes_with_it(cable, start_gate, shop, fault):
    gate = start_gate(f'store = "{cable.url}"\n{POLICY}')

    def logged_in():  # on a busy machine, even a sound store can miss the default timeout
        with contextlib.suppress(psycopg.OperationalError, AssertionError):
            probe, writer = gate.connect("reader"), gate.connect("bot")
            burst = [gate.raw("reader") for _ in range(3)]
            return outcome(writer, "BEGIN; INSERT INTO scratch VALUES (1)") == "ok" and (probe, writer, burst)

    probe, writer, burst = eventually(logged_in, timeout=60)
    cable.state = fault
    eventually(lambda: outcome(probe, "SELECT 1") != "ok")
    for client in burst:
        client.send(query("SELECT 1"))
    assert [client.read().kind for client in burst] == ["E"] * 3
    assert outcome(writer, "COMMIT") == "58030"
    assert not admits(gate, "reader")
    cable.state = "up"
    eventually(lambda: (reader := admits(gate, "reader")) and outcome(reader, "SELECT id FROM tickets") == "ok", 60)
    assert shop.value("SELECT count(*) FROM scratch") == 0


def test_a_hung_store_stops_only_those_who_need_it(store_url, start_gate):
    gate = start_gate(f'store = "{store_url}"\nstore_timeout = "1m"\n{POLICY}\n{FREE}')
    read = "SELECT id FROM tickets WHERE id = 1"
    unbudgeted, budgeted = gate.connect("free"), gate.connect("reader")
    with psycopg.connect(store_url, autocommit=True) as blocker, blocker.transaction():
        blocker.execute("LOCK sqlgate.spending")
        assert outcome(budgeted, read) == "58030"
        assert outcome(unbudgeted, read) == "ok"
        gate.output("agent", "freeze", "free")
        eventually(lambda: outcome(unbudgeted, read) != "ok")
    assert outcome(eventually(lambda: admits(gate, "reader")), read) == "ok"


@pytest.mark.parametrize(
    ("sql", "scope"),
    [
        ("SELECT id FROM tickets", "budget bot select"),
        ("INSERT INTO scratch VALUES (1)", "budget bot insert"),
        ("DROP TABLE tickets", "budget bot refusals"),
    ],
)
def test_others_read_while_a_session_waits_for_the_store(cable, start_gate, sql, scope):
    gate = start_gate(f'store = "{cable.url}"\nstore_timeout = "1h"\n{POLICY}\n{FREE}')
    free, waiter = gate.connect("free"), gate.raw("bot")
    cable.stall_at = scope_lock(scope).to_bytes(8)
    waiter.send(query(sql))
    eventually(lambda: cable.stalled)
    assert [outcome(free, "SELECT id FROM tickets WHERE id = 1") for _ in range(20)] == ["ok"] * 20
    assert "the store" not in gate.log  # the wait has not ended
    cable.stall_at = b""
    for end in list(cable.stalled):
        end.shutdown(socket.SHUT_RDWR)
    eventually(lambda: "the store" in gate.log)


def test_sessions_that_share_a_worker_spend_a_budget_exactly(store_url, start_gate, shop):
    policy = '[agents.bot]\ntables.scratch = "insert"\nbudgets.insert = 60\nrate = { statements = 999, window = "1h" }'
    gate = start_gate(f'store = "{store_url}"\nstore_timeout = "1m"\n{policy}')
    connections = [gate.connect("bot") for _ in range(8)]
    outcomes = together(lambda _, own: [outcome(own, "INSERT INTO scratch VALUES (1)") for _ in range(10)], connections)
    assert Counter(chain(*outcomes)) == {"ok": 60, "54000": 20}
    assert shop.value("SELECT count(*) FROM scratch") == 60


def test_a_silent_store_stops_commits_before_it_stops_reads(cable, postgres, tmp_path, monkeypatch):
    monkeypatch.setattr(link, "_SILENCE_SECONDS", 3600)
    with Store(Site(tmp_path, cable.url, postgres.url())) as store:
        store.hurry(0.2)
        cable.state = "partitioned"
        monkeypatch.setattr(link, "_RECENT_SECONDS", 0)
        assert not store.changed()
        with pytest.raises(StoreError, match="no answer"):
            store.require_recent()


def test_reads_make_no_round_trip_each(cable, gate):
    connection, before = gate.connect("reader"), cable.trips
    for _ in range(2000):
        connection.execute("SELECT id FROM tickets WHERE id = 1")
    assert cable.trips - before < 1000


def test_the_collected_ledger_survives_outages_and_restarts(cable, gate, store_url, postgres, tmp_path):
    gate.connect("bot").execute("INSERT INTO scratch VALUES (1, 'a private value')")
    eventually(lambda: listed(gate, "ledger", "collected"))
    cable.state = "cut"
    record_action(gate.state_dir, "during the outage")
    eventually(lambda: "not being collected" in gate.log)
    gate.kill()
    cable.state = "up"
    gate.start()
    gate.connect("bot").execute("INSERT INTO scratch VALUES (2)")
    gate.output("agent", "freeze", "few")
    gate.stop()

    [row] = listed(gate, "ledger", "collected")
    copy = tmp_path / "copy"
    gate.output("ledger", "fetch", row["gate"], copy)
    assert records(copy) == records(gate.state_dir)
    assert b"agent freeze" in records(copy)["operator.000000000001.jsonl"]
    reports = listed(gate, "ledger", "verify", "--without-details", "--state-dir", copy)
    assert sum(report["last"] for report in reports) == row["records"]
    assert [shown["outcome"] for shown in gate.ledger("--state-dir", copy)] == ["committed"] * 2
    assert not any(b"a private value" in file.read_bytes() for file in copy.glob("*/*"))
    kept = b"".join(file.read_bytes() for file in gate.state_dir.glob("*/*")).decode("latin-1") + gate.log
    assert json.dumps('store = "postgresql://shop:***@')[1:-1] in kept
    assert postgres.password not in kept
    assert "not empty" in gate.cli("ledger", "fetch", row["gate"], copy).stderr
    with psycopg.connect(store_url, autocommit=True) as owner:
        for table in ("ledger_records", "ledger_heads", "ledger_manifests"):
            for change in ("UPDATE {} SET gate = ''", "DELETE FROM {}", "TRUNCATE {}"):
                with pytest.raises(psycopg.Error, match="append-only"):
                    owner.execute(change.format(f"sqlgate.{table}"))


def records(folder):
    return {file.name: file.read_bytes() for file in folder.glob("ledger/*")}


def test_collecting_crosses_batches_compressed_segments_and_keys(store_url, postgres, tmp_path, monkeypatch):
    monkeypatch.setattr(collecting, "_BATCH_BYTES", 500)
    state = tmp_path / "state"
    with contextlib.closing(SharedDatabase(Site(state, store_url, postgres.url()))) as database:
        ledgers = Ledgers(database)
        for turn in range(3):
            with contextlib.closing(Ledger(state, "gate-0")) as ledger:
                for number in range(100):
                    ledger.append(Event("anomaly"))
                    if number % 40 == 20:
                        ledger.begin_segment()
            rotate_key(Layout(state))
            record_action(state, "ledger rotate-key")
            collecting.Collector(state, ledgers).collect()
            collecting.write_out(ledgers, ledgers.gates()[0]["gate"], tmp_path / str(turn))
            assert verify(tmp_path / str(turn), details=False) == verify(state)
    assert list(state.glob("ledger/*.gz"))


def test_a_gate_does_not_start_without_its_store_or_in_front_of_it(cable, store_url, shop, postgres, tmp_path):
    gate = Gate(tmp_path, POLICY, shop.url, {"SQLGATE_STORE": cable.url})
    gate.url("bot")
    gate.env["SQLGATE_UPSTREAM"] = store_url
    for state, cause in (("up", "is the guarded database"), ("cut", "cannot open the store")):
        cable.state = state
        served = gate.cli("serve")
        assert (served.returncode, cause in served.stderr) == (2, True), served.stderr
        assert postgres.password not in served.stderr


def test_a_gate_needs_only_the_documented_privileges(store_url, postgres, shop, tmp_path, start_gate):
    SharedDatabase(Site(tmp_path, store_url, shop.url)).close()
    manual = (Path(__file__).parents[2] / "docs/deployment.md").read_text()
    dbname = store_url.rpartition("/")[2]
    with psycopg.connect(postgres.url(dbname=dbname), autocommit=True) as admin:
        admin.execute(re.search(r"CREATE ROLE sqlgate_gate[^`]*", manual)[0])
    gate = start_gate(POLICY, env={"SQLGATE_STORE": postgres.url("sqlgate_gate", dbname)})
    assert outcome(gate.connect("bot"), "INSERT INTO scratch VALUES (1)") == "ok"
    eventually(lambda: listed(gate, "ledger", "collected"))
