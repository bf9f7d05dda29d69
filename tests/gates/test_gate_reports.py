"""Errors, notices and notifications can carry data, so they count against the limits on reading."""

import json
import re

import pytest
from support import raw

SCHEMA = """
CREATE TABLE people AS SELECT g AS id, 'user' || g || '@example.com' AS email FROM generate_series(1, 3000) g;
CREATE FUNCTION tell(value text) RETURNS integer STABLE LANGUAGE plpgsql
    AS $$ BEGIN RAISE NOTICE '%', value; RETURN 1; END $$;
CREATE FUNCTION first_email(n integer) RETURNS text IMMUTABLE LANGUAGE sql AS 'SELECT email FROM people WHERE id = n';
CREATE TABLE log (n integer UNIQUE);
CREATE FUNCTION chatter() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE NOTICE 'hello'; RETURN NEW; END $$;
CREATE TRIGGER chatter BEFORE INSERT ON log FOR EACH ROW EXECUTE FUNCTION chatter();
CREATE TABLE hidden (secret text, n integer CHECK (n < 5)); INSERT INTO hidden VALUES ('CANARY', 1);
CREATE FUNCTION bump() RETURNS void LANGUAGE sql AS 'UPDATE hidden SET n = 9'
"""
LIMITS = {
    "rows": "budgets.select = 40",
    "bytes": 'budgets.bytes = "2kB"',
    "table": "budgets.tables.people.select = 40",
}
NOTICES = "SELECT sum(tell(email)) FROM people"
CAST = "SELECT email::int FROM people WHERE id = {n}"
ROUTES = {
    "notices": lambda client, n: client.query(f"{NOTICES} WHERE id % 100 = {n}"),
    "truncation": lambda client, n: client.query(
        f"SELECT count(to_regtype(quote_ident(rpad(email, 70)))) FROM people WHERE id % 100 = {n}"
    ),
    "error": lambda client, n: client.query(CAST.format(n=n)),
    "extended": lambda client, n: client.exchange(raw.extended(CAST.format(n=n)), raw.SYNC),
    "at bind": lambda client, n: client.exchange(raw.extended(f"SELECT first_email({n})::int FROM people"), raw.SYNC),
    "at commit": lambda client, n: client.query(f"BEGIN; DECLARE k CURSOR WITH HOLD FOR {CAST.format(n=n)}; COMMIT"),
    "at sync": lambda client, n: client.exchange(
        raw.extended(f"DECLARE k CURSOR WITH HOLD FOR {CAST.format(n=n)}"), raw.SYNC
    ),
    "at a later query": lambda client, n: client.exchange(
        raw.extended(f"DECLARE k CURSOR WITH HOLD FOR {CAST.format(n=n)}"), raw.query("SELECT 1")
    ),
}


def name_of(route, limit):
    return f"{route} {limit}".replace(" ", "_")


def section(name, rules):
    return f"""[agents.{name}]
tables = {{ people = ["select"], log = ["insert"] }}
functions = ["tell", "first_email", "pg_notify", "bump"]
{rules}
"""


@pytest.fixture(scope="module")
def gate(module_shop, start_module_gate):
    module_shop.run(SCHEMA)
    limited = (section(name_of(route, limit), rules) for route in ROUTES for limit, rules in LIMITS.items())
    others = {"few": "thresholds.select = 10", "listener": LIMITS["rows"], "blind": "budgets.select = 0"}
    return start_module_gate("".join([*limited, *(section(*item) for item in others.items())]))


def emails(replies):
    return {found for reply in replies for found in re.findall(rb"user\d+@", reply.body)}


@pytest.mark.parametrize("limit", LIMITS)
@pytest.mark.parametrize("route", ROUTES)
def test_a_budget_bounds_what_reports_carry(gate, route, limit):
    client = gate.raw(name_of(route, limit))
    found = emails(reply for n in range(1, 100) for reply in ROUTES[route](client, n))
    assert 0 < len(found) <= (40 if limit != "bytes" else 2048 // len("user1@example.com"))
    assert len(found) < 99 or route in ("notices", "truncation")


def test_notices_stop_at_the_row_threshold_and_the_statement_goes_on(gate):
    replies = gate.raw("few").query(NOTICES)
    assert (len(emails(replies)), raw.sqlstates(replies)) == (10, [])
    assert [reply.values for reply in replies if reply.kind == "D"] == [[b"3000"]]
    assert ["withheld" in reply.fields["M"] for reply in replies if reply.kind == "N"] == [False] * 10 + [True]


def test_an_agent_that_may_read_nothing_still_writes_and_hears_its_errors(gate, module_shop):
    client = gate.raw("blind")
    assert raw.sqlstates(client.query("INSERT INTO log SELECT generate_series(1, 50)")) == []
    assert raw.sqlstates(client.query("INSERT INTO log VALUES (1)")) == ["23505"]
    assert module_shop.value("SELECT count(*) FROM log") == 50


def test_a_withheld_error_keeps_its_sqlstate(gate):
    replies = gate.raw("blind").query(CAST.format(n=1))
    assert (raw.sqlstates(replies), emails(replies)) == (["22P02"], set())
    assert "budget" in replies[-2].fields["M"]


def test_notifications_count_as_rows(gate):
    client = gate.raw("listener")
    replies = client.query("LISTEN news") + client.query("SELECT count(pg_notify('news', email)) FROM people")
    assert 0 < len(emails(replies + client.query("SELECT 1"))) <= 40


def test_a_constraint_does_not_quote_a_table_that_a_function_reached(gate):
    replies = gate.raw("few").query("SELECT bump()")
    assert raw.sqlstates(replies) == ["23514"]
    assert not any(b"CANARY" in reply.body for reply in replies)


def test_a_notifications_payload_is_recorded(start_gate):
    gate = start_gate('agents.a = { functions = ["pg_notify"], scan.redact = "ssn" }')
    assert "A" in raw.kinds(gate.raw("a").query("LISTEN c; NOTIFY c, 'ssn 536-22-1987'"))
    shown = gate.cli("ledger", "show", "--events", "--json").stdout.splitlines()
    (event,) = (record for record in map(json.loads, shown) if record.get("event") == "notified")
    assert event["facts"] == {"size": 15, "found": ["ssn"]}
