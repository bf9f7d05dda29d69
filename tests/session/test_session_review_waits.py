"""A held statement is sent again after its approval only if that repeats the whole request, and nothing else."""

import json

import pytest
from support import raw
from support.raw import SYNC, bind, execute, extended, parse
from support.waiting import eventually

SCHEMA = """
CREATE SCHEMA one; CREATE TABLE one.t AS SELECT generate_series(1, 3) AS n;
CREATE SCHEMA two; CREATE TABLE two.t AS SELECT generate_series(1, 30) AS n;
CREATE SCHEMA three; CREATE TABLE three.t AS SELECT generate_series(1, 30) AS n;
-- It swallows a cancel, as the server does with one that comes while it waits for the gate.
CREATE FUNCTION deaf() RETURNS bool STABLE LANGUAGE plpgsql AS $$BEGIN
    PERFORM pg_advisory_xact_lock_shared(7); RETURN true; EXCEPTION WHEN query_canceled THEN RETURN true; END$$
"""
POLICY = """[agents.a]
tables."*.t" = ["select", "insert", "delete", "truncate"]
functions = ["deaf"]
thresholds.delete = 10
review = { delete = 100, wait = "1h" }
"""
HELD = "DELETE FROM two.t WHERE n > 0"
REQUESTS = {
    "a script": [raw.query(f"BEGIN; INSERT INTO two.t VALUES (0); COMMIT; {HELD}")],
    "a setting before it": [extended("SET search_path = two"), extended("DELETE FROM t WHERE n > 0"), SYNC],
    "another Parse after its Bind": [parse(HELD), bind(), parse("DELETE FROM one.t WHERE n > 0"), execute(), SYNC],
}


@pytest.fixture(scope="module")
def gate(module_shop, start_module_gate):
    module_shop.run(SCHEMA)
    return start_module_gate(POLICY)


@pytest.mark.parametrize("request_", REQUESTS)
def test_any_other_request_is_told_of_the_hold_at_once(gate, request_):
    assert raw.sqlstates(gate.raw("a", search_path="one").exchange(*REQUESTS[request_])) == ["55000"]


def test_a_schema_change_waits_in_the_extended_protocol_too(gate):
    def requests():
        return [json.loads(line) for line in gate.output("review", "list", "--json").splitlines() if "TRUNCATE" in line]

    client = gate.raw("a")
    client.send(extended("TRUNCATE two.t"), SYNC)
    eventually(requests)
    gate.output("review", "approve", requests()[0]["id"])
    replies = client.read_until()
    assert (raw.sqlstates(replies), raw.kinds(replies).count("C")) == ([], 1)


def send_until_blocked(shop, client, sql):
    client.send(raw.query(sql))
    return eventually(lambda: shop.rows("SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND NOT granted"))[0][0]


@pytest.mark.parametrize("sql", ["DELETE FROM three.t WHERE (SELECT deaf())", "SELECT deaf(); DELETE FROM one.t"])
def test_a_cancel_that_the_server_drops_still_stops_a_wait_or_a_script(gate, module_shop, sql):
    client = gate.raw("a")
    with module_shop.connect() as owner:
        owner.execute("SELECT pg_advisory_lock(7)")
        send_until_blocked(module_shop, client, sql)
        client.cancel()
        assert raw.sqlstates(client.read_until()) == ["57014"]
    assert raw.sqlstates(client.query("SELECT 1; SELECT 2")) == []


def test_a_cancel_between_requests_is_forgotten(gate):
    client = gate.raw("a")
    client.cancel()
    assert raw.sqlstates(client.query("SELECT 1; SELECT 2")) == []


def test_nobody_waits_for_an_agent_that_left_before_the_hold(gate, module_shop):
    client = gate.raw("a")
    with module_shop.connect() as owner:
        owner.execute("SELECT pg_advisory_lock(7)")
        backend = send_until_blocked(module_shop, client, "DELETE FROM three.t WHERE n > 1 AND (SELECT deaf())")
        client.close()
        gate.connect("a").execute("SELECT 1")  # by now the gate has seen it go
    eventually(lambda: not module_shop.rows(f"SELECT 1 FROM pg_stat_activity WHERE pid = {backend}"))
