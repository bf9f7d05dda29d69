"""What reaches a connection that is already open: lost access, a new policy, a restart."""

import psycopg
import pytest
from support import database, raw
from support.gate import gate_starter
from support.raw import SYNC, RawClient
from support.session_policies import wide
from support.session_talk import brief, is_running, rows, value
from support.waiting import eventually

from sqlgate.demo.postgres import throwaway_postgres

OPEN = """
[agents.reader]
tables = { tickets = ["select", "delete"], customers = ["select"] }
"""
CLOSED = '[agents.reader]\ntables = { orders = ["select"] }\n'
ACCESS = "".join(wide(agent) for agent in ("revoked", "frozen", "brief", "bystander"))


@pytest.fixture(scope="module")
def gate(start_module_gate):
    return start_module_gate(ACCESS + OPEN)


@pytest.fixture
def reload(gate):
    def load(policy, answer="loaded policy"):
        before = gate.log.count(answer)
        gate.rewrite_policy(ACCESS + policy + f"\n# {gate.log.count('policy')}\n")
        eventually(lambda: gate.log.count(answer) > before)

    yield load
    load(OPEN)


@pytest.mark.parametrize(("agent", "command"), [("revoked", "revoke"), ("frozen", "freeze")])
def test_losing_access_ends_idle_and_busy_connections(gate, module_shop, agent, command):
    idle, busy, bystander = gate.raw(agent), gate.raw(agent), gate.raw("bystander")
    idle.query("BEGIN; DELETE FROM tickets")
    busy.send(raw.query(sleep := "SELECT pg_sleep(25)"))
    eventually(lambda: is_running(module_shop, sleep))
    gate.output("agent", command, agent)
    assert raw.sqlstates(idle.read_to_end()) == raw.sqlstates(busy.read_to_end()) == ["28000"]
    eventually(lambda: not is_running(module_shop, sleep))
    assert value(bystander, "SELECT count(*) FROM tickets") == "300"
    with pytest.raises(psycopg.OperationalError):
        gate.connect(agent)


def test_expiry_ends_only_that_credentials_connections(gate):
    lasting = gate.raw("brief")
    with RawClient.connect(gate.output("agent", "url", "brief", "--ttl", "2s").strip()) as client:
        assert brief(client.read_to_end()) == "E 28000"
    assert value(lasting, "SELECT 1") == "1"


def test_a_new_policy_reaches_statements_and_cursors_that_are_open(gate, reload):
    sql = "SELECT id FROM tickets"
    uses = [
        (raw.query(sql), raw.query(sql)),
        (raw.parse(sql, "s") + SYNC, raw.bind("s") + raw.execute() + SYNC),
        (raw.query(f"PREPARE s AS {sql}"), raw.query("EXECUTE s")),
        (raw.query(f"BEGIN; DECLARE c CURSOR FOR {sql}"), raw.query("FETCH c")),
        (raw.query(f"DECLARE c CURSOR WITH HOLD FOR {sql}"), raw.execute("c", 1) + SYNC),
        (raw.extended("BEGIN") + raw.parse(sql) + raw.bind(portal="p") + SYNC, raw.execute("p", 1) + SYNC),
    ]
    clients = [gate.raw("reader") for _ in uses]
    for client, (opening, use) in zip(clients, uses, strict=True):
        client.exchange(opening)
        assert rows(client.exchange(use))
    reload(CLOSED)
    for client, (_, use) in zip(clients, uses, strict=True):
        assert brief(client.exchange(use)).startswith("EZ 42501")
    assert value(clients[0], "SELECT count(*) FROM orders") == "200"


def test_a_new_mask_reaches_prepared_statements_and_stops_open_cursors(gate, reload):
    client, sql = gate.raw("reader"), "SELECT ssn FROM customers"
    client.exchange(raw.parse(sql, "s"), SYNC)
    client.query(f"DECLARE c CURSOR WITH HOLD FOR {sql}")
    reload(OPEN + 'masks = { "customers.ssn" = "null" }')
    assert rows(client.exchange(raw.bind("s"), raw.execute(), SYNC)) == [[None]] * 50
    assert brief(client.query("FETCH c")) == "EZ 0A000 I"


@pytest.mark.parametrize("policy", [OPEN + "thresholds = { delete = 1 }", CLOSED], ids=["threshold", "table"])
def test_an_open_transaction_commits_only_under_the_new_policy(gate, module_shop, reload, policy):
    client = gate.raw("reader")
    client.query("BEGIN; DELETE FROM tickets WHERE id <= 2")
    reload(policy)
    assert raw.sqlstates(client.query("COMMIT")) in (["54000"], ["42501"])
    assert value(client, "SELECT 1") == "1"
    assert module_shop.value("SELECT count(*) FROM tickets") == 300


def test_a_new_timeout_reaches_open_connections_and_outlasts_a_reset(gate, reload):
    client = gate.raw("reader")
    reload(OPEN + 'timeouts = { statement = "5s" }')
    assert value(client, "SHOW statement_timeout") == "5s"
    client.query("DISCARD ALL")
    assert value(client, "SHOW statement_timeout") == "5s"


def test_removing_an_agent_ends_its_connections(gate, reload):
    client = gate.raw("reader")
    reload("")
    assert brief(client.read_to_end()) == "E 28000"


@pytest.mark.parametrize("broken", [CLOSED + "[unfinished", CLOSED + "treshold = {}"], ids=["syntax", "key"])
def test_a_broken_file_leaves_the_old_policy(gate, reload, broken):
    client = gate.raw("reader")
    reload(broken, answer="the old policy stays in force")
    for connection in (client, gate.raw("reader")):
        assert value(connection, "SELECT count(*) FROM customers") == "50"
        assert brief(connection.query("TABLE orders")) == "EZ 42501 I"


def test_sigterm_tells_agents_and_rolls_back(start_gate, shop):
    gate = start_gate(wide())
    idle, busy = gate.raw("writer"), gate.raw("writer")
    idle.query("BEGIN; DELETE FROM tickets")
    busy.send(raw.query(sleep := "SELECT pg_sleep(25)"))
    eventually(lambda: is_running(shop, sleep))
    gate.stop()
    assert gate.process.returncode == 0
    assert raw.sqlstates(idle.read_to_end()) == raw.sqlstates(busy.read_to_end()) == ["57P01"]
    eventually(lambda: not is_running(shop, sleep))
    assert shop.value("SELECT count(*) FROM tickets") == 300
    assert [line["outcome"] for line in gate.ledger() if "DELETE" in line["sql"]] == ["rolled_back"]
    gate.output("ledger", "verify")


@pytest.fixture(scope="module")
def expendable(pg_bin, tmp_path_factory):
    """A server that may be stopped or crashed, and a gate before it."""
    with throwaway_postgres(pg_bin, settings=database.SETTINGS, hba=database.HBA) as server:
        database.load_template(server)
        with gate_starter(tmp_path_factory, database.Shop(server, database.TEMPLATE)) as start_gate:
            yield server, start_gate(wide())


@pytest.mark.parametrize(("mode", "sqlstate"), [("fast", "57P01"), ("immediate", "08006")])
def test_the_gate_outlives_a_restart_of_postgres(expendable, mode, sqlstate):
    server, gate = expendable
    client = gate.raw("writer")
    client.query("BEGIN; DELETE FROM tickets")
    server.stop(mode)
    assert raw.sqlstates(client.read_to_end()) == [sqlstate]
    with pytest.raises(psycopg.OperationalError, match="cannot connect to the database"):
        gate.connect("writer")
    server.start()
    client = gate.raw("writer")
    assert brief(client.query("UPDATE tickets SET open = true")) == "CZ I"
    assert value(client, "SELECT count(*) FROM tickets") == "300"
    outcomes = [line["outcome"] for line in gate.ledger() if line["sql"].startswith(("DELETE", "UPDATE"))]
    assert outcomes[-2:] == ["rolled_back", "committed"]


def test_the_portal_of_a_failed_query_cannot_be_executed(expendable):
    """Sent directly, this conversation crashes Postgres 15.18."""
    client = expendable[1].raw("writer")
    for sql in (
        "BEGIN",
        "ROLLBACK TO a",
        "SELECT * FROM tickets ORDER BY id",
        "SET TRANSACTION ISOLATION LEVEL SERIALIZABLE",
    ):
        client.query(sql)
    client.send(raw.execute(), SYNC)
    assert client.read().fields["C"] == "34000"
