"""A held statement is sent again after its approval only if that repeats the whole request, and nothing else."""

import json

import pytest
from support import raw
from support.raw import SYNC, bind, execute, extended, parse
from support.waiting import eventually

SCHEMA = """
CREATE SCHEMA one; CREATE TABLE one.t AS SELECT generate_series(1, 3) AS n;
CREATE SCHEMA two; CREATE TABLE two.t AS SELECT generate_series(1, 30) AS n
"""
POLICY = """[agents.a]
tables."*.t" = ["select", "insert", "delete", "truncate"]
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
