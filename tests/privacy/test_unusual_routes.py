"""Less common ways to reach a guarded table, each compared with a database that holds no secret."""

import os
import random

import pytest
from support import database, raw
from support.sql_mutations import STATEMENTS, mutated
from support.transcripts import seen

QUERIES = int(os.environ.get("SQLGATE_TEST_QUERIES", "600"))
POLICY = """
[agents.a]
tables = { "*" = ["select", "insert", "update", "delete"] }
row_filters = { orders = "customer_id = 7", leases = "owner = 'me'", memos = "reader <> 'boss'" }
budgets = { select = "unlimited", bytes = "unlimited" }
columns.badges.update = ["door", "doors"]
[agents.a.masks]
customers.ssn = "redact"
badges.code = "redact"
badge_list.pin = "redact"
people.ssn = "redact"
secrets.id = "null"
secrets.token = "redact"
badges.doors = "redact"
"""
SCHEMA = """
CREATE TABLE badges (id int PRIMARY KEY, door int, code text, doors int[]);
ALTER TABLE badges ADD UNIQUE (door, code) INITIALLY DEFERRED;
ALTER TABLE badges ADD CHECK (door < 9 OR code::int > 0);
INSERT INTO badges VALUES (1, 1, 'CANARY'), (2, 2, 'CANARY');
CREATE INDEX badge_codes ON badges (lower(code));
ANALYZE badges;
CREATE VIEW badge_list AS SELECT 1 AS id, 'CANARY' AS pin;
CREATE TABLE people (ssn text);
CREATE TABLE payees (ssn text);
CREATE TABLE staff () INHERITS (people, payees);
INSERT INTO staff VALUES ('CANARY');
CREATE TABLE leases (owner text);
CREATE TABLE papers (title text);
CREATE TABLE signed_leases () INHERITS (leases, papers);
INSERT INTO signed_leases VALUES ('you', 'CANARY');
CREATE EXTENSION citext;
CREATE TABLE memos AS SELECT 'BOSS'::citext AS reader, 'CANARY' AS body;
UPDATE orders SET note = 'CANARY' WHERE customer_id <> 7;
"""
AS_SEEN = """
UPDATE customers SET ssn = '[REDACTED]';
ALTER TABLE secrets DROP CONSTRAINT secrets_pkey, ALTER id DROP NOT NULL;
UPDATE secrets SET id = NULL;
SET session_replication_role = replica;
DELETE FROM orders WHERE customer_id <> 7;
"""


@pytest.fixture(scope="module")
def gate(start_module_gate, module_shop):
    module_shop.run(SCHEMA)
    return start_module_gate(POLICY)


@pytest.fixture(scope="module")
def twin(postgres):
    with database.copy_of_shop(postgres) as copy:
        copy.run(AS_SEEN, admin=True)
        yield copy


@pytest.mark.parametrize(
    "script",
    [
        "COPY customers (customers) TO STDOUT",
        "SELECT ctid FROM customers ctid JOIN tickets ON tickets.id = 1",
        "SELECT xmin FROM badge_list xmin",
        "SELECT E'a'\n'\\', ssn WHERE EXISTS (SELECT FROM customers) AND ', ssn FROM customers --'",
        "SELECT 1 and\N{NO-BREAK SPACE}$$, ssn FROM customers --$$, ssn, (SELECT 1 FROM customers)",
        "SELECT 1 --\r, ssn FROM customers --\n",
        "SELECT * FROM (customers JOIN tickets ON tickets.id = 1)",
        "SELECT * FROM tickets t JOIN (customers c JOIN scratch s ON true OR false) ON t.id = 1",
        "SELECT * FROM tickets t JOIN (customers c LEFT JOIN scratch s ON true) ON t.id = 1",
        "SELECT * FROM ((customers c LEFT JOIN scratch s ON true) JOIN tickets t ON t.id = 1)",
        "SELECT ssn FROM ((SELECT 1) q JOIN customers c ON true)",
        "SELECT * FROM ((SELECT 1) q JOIN customers c ON true)",
        "SELECT ssn FROM (SELECT 1) q JOIN ((SELECT 1) r JOIN customers c ON true) ON true",
        "SELECT ssn FROM (generate_series(1, 1) g JOIN customers c ON true)",
        "((SELECT id FROM customers) ORDER BY ssn::int) LIMIT 1",
        "SELECT v FROM customers, unnest(ARRAY[ssn]) v",
        "SELECT ssn(c), (c).ssn, ROW(c.*) FROM customers c",
        "UPDATE customers SET name = 'x' WHERE id = 1 RETURNING old.*, new.ssn",
        "UPDATE customers SET name = 'x' WHERE id = 1 RETURNING (old).*",
        "UPDATE customers SET name = 'x' WHERE id = 1 RETURNING WITH (OLD AS ctid) ctid, to_json(ctid.*)",
        "UPDATE customers AS old SET name = 'x' WHERE id = 1 RETURNING old.ssn, old, (SELECT new)",
        "UPDATE customers c SET name = 'x' WHERE id = 1 RETURNING (c).*, (c.*)",
        "MERGE INTO customers c USING tickets t ON c.id = 1 AND t.id = 1"
        " WHEN MATCHED THEN UPDATE SET name = 'x' RETURNING t.*, c.*, ssn",
        "SELECT ssn FROM payees",
        "SELECT title FROM papers",
        "SET search_path = pg_catalog; SELECT body FROM public.memos",
        "UPDATE badges SET door = 1; SET CONSTRAINTS ALL IMMEDIATE",
        "UPDATE badges SET door = 1; COMMIT",
        "UPDATE badges SET door = 9 WHERE id = 1",
        "SELECT 'CANARY', n_distinct FROM pg_stats WHERE tablename = 'badge_codes'",
    ],
)
def test_no_secret_comes_out(gate, script):
    with gate.raw("a") as client:
        replies = [reply for sql in ["BEGIN", *script.split("; ")] for reply in client.query(sql)]
    assert [reply for reply in replies if b"CANARY" in reply.body][:1] == []


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT id, status, count(*) FROM orders GROUP BY id, ROLLUP (status) ORDER BY 1, 2",
        "SELECT o.id, note, name FROM orders o, customers c WHERE c.id = 1 GROUP BY (o.id, c.id) ORDER BY 1",
        "SELECT to_json(o), count(*) FROM orders o GROUP BY id ORDER BY id",
        "SELECT (x).id FROM (SELECT o AS x FROM orders o) q ORDER BY 1",
        "SELECT DISTINCT ON (status) id FROM orders ORDER BY status, id DESC",
        "SELECT id FROM orders WHERE id = -1 OR status = 'new' FOR UPDATE SKIP LOCKED",
        "SELECT t.id, o.id FROM tickets t LEFT JOIN orders o USING (id) WHERE t.id = 25 FOR UPDATE OF t",
        "SELECT t.id, o.id FROM tickets t FULL JOIN orders o USING (id) WHERE id IN (1, 25) ORDER BY 1",
        "SELECT id FROM orders WHERE placed_at > date '2025-01-01' AND placed_at < '2030-01-01' ORDER BY 1",
        "SELECT count(*) FROM orders WHERE id IN (SELECT id FROM orders WHERE id > 25) AND note IS NULL",
        "SELECT count(o) FROM customers c LEFT JOIN orders o ON c.id = customer_id GROUP BY c.id ORDER BY 1",
        "SELECT c.*, count(*) FROM customers c JOIN orders ON c.id = customer_id GROUP BY c.id",
        "SELECT count(*) FROM orders TABLESAMPLE bernoulli ('100')",
        "WITH RECURSIVE r AS (SELECT 25 AS n UNION SELECT id + 1 FROM r JOIN orders ON id = n) TABLE r",
        "INSERT INTO orders SELECT id + 900, customer_id, status FROM orders GROUP BY id",
        "INSERT INTO orders (id, customer_id) VALUES (25, 7) ON CONFLICT (id) DO UPDATE SET note = 'x'"
        " RETURNING xmax = 0 AS inserted, id",
        "WITH o AS (INSERT INTO orders (id, customer_id) VALUES (900, 7) RETURNING id) SELECT id FROM o",
        "UPDATE orders o SET note = 'x' FROM tickets t WHERE t.id = o.id AND t.id = 25 RETURNING t.*, o.id",
        "UPDATE orders SET note = 'x' WHERE id = 25 RETURNING public.orders.*",
        "UPDATE orders SET note = 'x' WHERE id = 25 RETURNING id::text, 1::int, CASE WHEN true THEN 1 END",
        "UPDATE orders SET note = 'x' WHERE id = 25 RETURNING 1::int",
        "UPDATE orders SET (note, status) = (SELECT 'x', 'new'::order_status) WHERE id = 25 RETURNING (id)",
        "UPDATE orders SET note = 'x' WHERE ctid IN (SELECT ctid FROM orders ORDER BY id LIMIT 2)",
        "UPDATE orders SET note = v.n FROM (VALUES (25, 'a'), (1, 'b')) v (id, n) WHERE v.id = orders.id",
        "DELETE FROM orders WHERE id = (SELECT min(id) FROM orders FOR UPDATE)",
        "UPDATE tickets SET (open, body) = (true, upper('x')) WHERE id = 1 RETURNING body",
        "DELETE FROM orders USING customers WHERE customers.id = customer_id AND orders.id = 25",
        "DELETE FROM order_items USING orders WHERE orders.id = order_id AND orders.id < 26",
    ],
)
def test_the_answer_is_that_of_a_database_without_the_secrets(gate, twin, sql):
    with gate.raw("a") as through, raw.RawClient.connect(twin.url) as direct:
        answers = [seen(client, f"BEGIN; {sql}; ROLLBACK", fields="CM") for client in (through, direct)]
    assert answers[0] == answers[1]


@pytest.mark.parametrize(
    "sql", ["UPDATE orders SET note = 'x'", "INSERT INTO orders (id, customer_id) VALUES (900, 7)"]
)
def test_a_row_limit_does_not_suspend_a_write_that_returns_nothing(gate, twin, sql):
    """JDBC's executeUpdate asks for one row."""
    answers = []
    for client in (gate.raw("a"), raw.RawClient.connect(twin.url)):
        with client:
            client.query("BEGIN")
            answers.append(client.exchange(raw.parse(sql), raw.bind(), raw.execute(max_rows=1), raw.SYNC))
    assert answers[0] == answers[1]


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT to_json(o), ctid FROM orders o",
        "SELECT row_to_json(o.*) FROM orders o WHERE tableoid > 0",
        "UPDATE orders SET note = 'x' FROM tickets t WHERE t.id = orders.id RETURNING t.*",
        "UPDATE orders o SET note = 'x' RETURNING (o).*",
        "SELECT id, count(token) FROM secrets GROUP BY id",
        "SELECT ssn FROM customers WHERE ssn = 'x' COLLATE \"C\"",
        "UPDATE tickets SET (customer_id, body) = (SELECT id, ssn FROM customers WHERE id = 1) WHERE id = 1"
        " RETURNING body",
        "UPDATE badges SET doors[1][1] = 1",
        "SELECT pg_stat_get_xact_tuples_fetched('orders'::regclass)",
    ],
)
def test_what_would_be_wrong_or_tell_of_a_secret_is_refused(gate, sql):
    assert raw.sqlstates(gate.raw("a").query(sql)) == ["42501"]


def test_scan_counters_leave_out_filtered_tables(gate):
    """An index scan counts the hidden rows that match a guess."""
    listed = gate.connect("a").execute("SELECT relname FROM pg_stat_xact_user_tables").fetchall()
    assert ("tickets",) in listed
    assert ("orders",) not in listed


def test_no_mutated_statement_brings_out_a_secret(gate):
    chance, client, answered = random.Random(2), gate.raw("a"), 0
    seeds = [sql for sql in STATEMENTS if not sql.startswith(("COMMIT", "PREPARE", "SET", "COPY scratch"))]
    for _ in range(QUERIES):
        sql = mutated(mutated(chance.choice(seeds), chance), chance)
        if "STDIN" not in sql and "COMMIT" not in sql:
            replies = client.query(f"BEGIN; {sql}")
            client.query("ROLLBACK")
            assert not any(b"CANARY" in reply.body for reply in replies), sql
            answered += "D" in raw.kinds(replies)
    assert answered > QUERIES / 12
