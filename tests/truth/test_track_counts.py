"""A measurement stands only if the server was counting all along."""

import pytest
from support import database, raw
from support.storage import last_delta, own_server, refusal
from support.waiting import eventually

POLICY = """
[agents.a]
tables = { customers = ["select", "delete"], orders = ["delete"], order_items = ["delete"] }
thresholds = { delete = 20 }
[agents.quiet]
tables = { customers = ["select", "delete"], orders = ["delete"], order_items = ["delete"] }
functions = ["quietly"]
"""
CASCADE = "DELETE FROM customers WHERE id IN (1, 2)"


@pytest.fixture(scope="module")
def server(pg_bin):
    with own_server(pg_bin) as server:
        yield server


@pytest.fixture
def shop(server):
    with database.copy_of_shop(server) as shop:
        yield shop
        track_counts(shop, "on")


def track_counts(shop, value):
    shop.run(f"ALTER SYSTEM SET track_counts = {value}", admin=True)
    shop.run("SELECT pg_reload_conf()", admin=True)
    eventually(lambda: shop.value("SHOW track_counts") == value)


def test_a_write_is_refused_while_counting_is_off(start_gate, shop):
    gate = start_gate(POLICY)
    agent = gate.connect("a")
    assert "34 rows" in refusal(agent, CASCADE)
    track_counts(shop, "off")
    assert "track_counts is off" in refusal(agent, CASCADE)
    with agent.transaction():
        assert agent.execute("SELECT count(*) FROM customers").fetchall() == [(50,)]
    track_counts(shop, "on")
    agent.execute("DELETE FROM customers WHERE id = 1")
    assert sum(counts["delete"] for counts in last_delta(gate).values()) == 17


def test_counting_that_is_back_on_by_the_measurement_is_not_believed(start_gate, shop):
    agent = start_gate(POLICY).raw("a")
    track_counts(shop, "off")
    with shop.connect() as blocker:
        with blocker.transaction():
            blocker.execute("SELECT FROM customers WHERE id = 1 FOR UPDATE")
            agent.send(raw.query(CASCADE))
            eventually(lambda: shop.value("SELECT count(*) FROM pg_locks WHERE NOT granted"))
            track_counts(shop, "on")
        errors = [reply.fields["M"] for reply in agent.read_until() if reply.kind == "E"]
    assert ["reloaded during the transaction" in message for message in errors] == [True]
    assert shop.value("SELECT count(*) FROM customers") == 50


@pytest.mark.parametrize(
    "definition",
    [
        f"SET track_counts = off AS '{CASCADE}'",
        f"AS 'SET LOCAL track_counts = off; {CASCADE}; SET LOCAL track_counts = on'",
    ],
)
def test_a_function_cannot_pause_the_counting(start_gate, shop, definition):
    shop.run(f"CREATE FUNCTION quietly() RETURNS void LANGUAGE sql SECURITY DEFINER {definition}", admin=True)
    gate = start_gate(POLICY)
    assert "turned track_counts off" in refusal(gate.connect("quiet"), "SELECT quietly()")
    assert shop.value("SELECT count(*) FROM customers") == 50
    assert gate.connect("a").execute("DELETE FROM customers WHERE id = 1").rowcount == 1
