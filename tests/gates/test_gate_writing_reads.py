"""What the owner's code changes behind a read, or at commit, is judged like any other change."""

import pytest
from support import raw

SCHEMA = """
CREATE TABLE cache (id int PRIMARY KEY); INSERT INTO cache SELECT generate_series(1, 50);
CREATE TABLE source (v int); INSERT INTO source VALUES (0);
CREATE TABLE account (balance int); INSERT INTO account VALUES (0);
CREATE TABLE pay AS SELECT 'CANARY' AS amount;
CREATE FUNCTION refill() RETURNS int LANGUAGE sql
    AS 'DELETE FROM cache; INSERT INTO cache SELECT generate_series(1, 50); SELECT 1';
CREATE VIEW refilling AS SELECT refill();
CREATE DOMAIN refills AS int CHECK (refill() = 1);
CREATE FUNCTION stable_refill() RETURNS int STABLE LANGUAGE plpgsql AS 'BEGIN RETURN refill(); END';
CREATE VIEW planned AS SELECT * FROM source WHERE v = stable_refill();
CREATE FUNCTION later() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM refill(); RETURN NULL; END';
CREATE CONSTRAINT TRIGGER later AFTER UPDATE ON source INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION later();
CREATE FUNCTION credit(int) RETURNS int LANGUAGE sql AS 'UPDATE account SET balance = $1 RETURNING 1';
CREATE FUNCTION stable_credit(int) RETURNS int STABLE LANGUAGE plpgsql AS 'BEGIN RETURN credit($1); END';
CREATE DOMAIN credited AS int CHECK (credit(VALUE) = 1);
CREATE TABLE watched AS SELECT 1 AS id; CREATE VIEW watching AS TABLE watched;
ALTER TABLE watched ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY; CREATE POLICY p ON watched USING (credit(7) = 1)
"""
POLICY = """
[agents.a]
tables.cache = ["select", "insert", "update"]
tables.source = ["update"]
tables.account = ["update"]
tables.refilling = ["select"]
tables.planned = ["select"]
tables."watch*" = ["select"]
functions = ["stable_credit"]
[agents.reviewed]
tables = { cache = ["select", "update"], account = ["update"] }
functions = ["stable_credit"]
thresholds.update = 5
review.update = 100
[agents.risky]
tables = { pay = ["select", "update"], cache = ["update"] }
functions = ["pg_sleep"]
risk.sensitive = ["pay"]
review.risk = 0.1
"""
UPSERT = "INSERT INTO cache VALUES (1) ON CONFLICT DO NOTHING"


@pytest.fixture(scope="module")
def gate(module_shop, start_module_gate):
    module_shop.run(SCHEMA)
    return start_module_gate(POLICY)


@pytest.mark.parametrize("first", ["UPDATE source SET v = 1", "TABLE refilling", "SELECT 1::refills"])
def test_an_upsert_does_not_cancel_out_other_deletes(gate, first):
    with gate.raw("a") as client:
        assert raw.sqlstates(client.query(f"{first}; {UPSERT}")) == ["54000"]


def test_nor_those_of_a_statement_that_is_only_bound(gate):
    request = raw.extended(UPSERT), raw.parse("TABLE planned"), raw.bind(), raw.SYNC
    assert raw.sqlstates(gate.raw("a").exchange(*request)) == ["54000"]


@pytest.mark.parametrize(
    "read",
    ["SELECT stable_credit(7)", "SELECT 7::credited", "SELECT '{7}'::credited[]", "TABLE watched", "TABLE watching"],
)
def test_a_dry_run_covers_it(gate, module_shop, read):
    script = f"SET sqlgate.dry_run = on; BEGIN; {read}; SET sqlgate.dry_run = off; COMMIT"
    assert raw.sqlstates(gate.raw("a").query(script)) == []
    assert module_shop.value("SELECT balance FROM account") == 0


def test_an_approval_covers_only_the_read_that_was_shown(gate):
    client, script = gate.raw("reviewed"), "BEGIN; SELECT stable_credit({}); UPDATE cache SET id = id; COMMIT"

    def request(amount):
        (held,) = (reply.fields for reply in client.query(script.format(amount)) if reply.kind == "E")
        assert held["C"] == "55000"
        return held["M"].partition("request ")[2].split()[0]

    assert request(1) == request(1) != request(999)


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT amount, pg_sleep(0) FROM pay",
        "BEGIN; WITH w AS (UPDATE cache SET id = 0 WHERE false) TABLE pay",
        "BEGIN; UPDATE cache SET id = (SELECT amount FROM pay)::int WHERE id = 1",
        "BEGIN; UPDATE pay SET amount = amount RETURNING amount",
    ],
)
def test_a_read_that_would_be_held_cannot_pass_as_a_write(gate, sql):
    with gate.raw("risky") as client:
        replies = client.query(sql)
    assert (raw.sqlstates(replies), raw.kinds(replies).count("D")) == (["42501"], 0)


def test_a_write_that_was_moved_over_counts_once(gate):
    with gate.raw("a") as client:
        client.query("BEGIN")
        client.exchange(
            raw.parse("UPDATE cache SET id = id WHERE id <= 5 RETURNING id"), raw.bind(portal="w"), raw.SYNC
        )
        client.query("MOVE 1 FROM w")
        assert raw.kinds(client.exchange(raw.execute("w"), raw.SYNC)) == "DDDDCZ"
        client.query("COMMIT")
    assert gate.ledger()[-1]["delta"] == {"public.cache": {"update": 5}}
