"""The gate must answer as a direct connection would on a database that holds only what the agent may see."""

import asyncio

import asyncpg
import psycopg
import pytest
from support import database, raw
from support.transcripts import seen
from support.waiting import eventually

POLICY = """
[agents.support]
tables = { "*" = ["select", "insert", "update", "delete"], "tmp_*" = ["create"], customers = ["alter"] }
masks = { "customers.ssn" = "redact", "customers.joined_on" = "null", "events.kind" = "redact" }
row_filters = { orders = "customer_id = 7 -- their own", events_2026 = "id > 100" }
"""
AS_SEEN = """
UPDATE customers SET ssn = '[REDACTED]';
ALTER TABLE customers ALTER joined_on DROP NOT NULL, ALTER joined_on DROP DEFAULT;
UPDATE customers SET joined_on = NULL;
UPDATE events SET kind = '[REDACTED]';
DELETE FROM events_2026 WHERE id <= 100;
SET session_replication_role = replica;
DELETE FROM orders WHERE customer_id <> 7;
"""


@pytest.fixture(scope="module")
def gate(start_module_gate, module_shop):
    module_shop.run("UPDATE orders SET note = 'CANARY-' || id WHERE customer_id <> 7; ANALYZE orders")
    return start_module_gate(POLICY)


@pytest.fixture(scope="module")
def twin(postgres):
    with database.copy_of_shop(postgres) as copy:
        copy.run(AS_SEEN, admin=True)
        copy.run("CLUSTER customers USING customers_pkey")  # COPY shows the physical order
        yield copy


def in_transaction(client, sql, extended):
    client.query("BEGIN")
    replies = seen(client, sql, extended=extended, fields="CP")
    client.query("ROLLBACK")
    return replies


SAME = [
    "SELECT * FROM customers ORDER BY id",
    "TABLE customers ORDER BY id LIMIT 2",
    "SELECT upper(ssn), row_to_json(c), c.* FROM ONLY customers c WHERE id < 3 ORDER BY id",
    "SELECT h, e FROM customers AS c (a, b, x, d, e, f, g, h) ORDER BY a",
    "SELECT public.customers.ssn FROM ONLY (public.customers) WHERE public.customers.id = 1",
    "SELECT ssn FROM U&\"c!0075stomers\" UESCAPE '!' * WHERE id = 1",
    "SELECT name FROM customers WHERE id = 1 UNION ALL SELECT ssn FROM customers WHERE id = 1",
    "SELECT j.ssn FROM (customers JOIN tickets USING (id)) j WHERE id = 1",
    "SELECT c.to_json FROM customers c WHERE id = 1",
    "SELECT (SELECT ssn) FROM customers WHERE id = 1",
    "SELECT l.v FROM customers, LATERAL (VALUES (ssn)) l (v) WHERE id = 1",
    "SELECT c.id, name, ssn, prefs, count(*) FROM customers c GROUP BY c.id ORDER BY 1",
    "SELECT id AS key, ssn, name FROM customers GROUP BY key ORDER BY 1",
    "SELECT id, ssn, name FROM customers GROUP BY 1 ORDER BY 1",
    "SELECT tableoid IS NULL, * FROM customers WHERE id = 1",
    "SELECT ssn FROM customers c TABLESAMPLE bernoulli (100) REPEATABLE (1) WHERE id = 1",
    "SELECT ssn FROM customers WHERE id = 1 FOR UPDATE OF customers",
    "SELECT ssn, 'é', nope FROM customers",
    "SELECT ssn FROM customers /* é */ WHERE 'é' = nope",
    "SELECT (ssn || id)::int FROM customers",
    "COPY customers (id, ssn) TO STDOUT (FORMAT csv, HEADER)",
    "COPY (SELECT * FROM orders ORDER BY id) TO STDOUT",
    "COPY orders TO STDOUT",
    "SELECT * FROM tax_forms ORDER BY customer_id",
    "SELECT * FROM order_totals ORDER BY order_id",
    "COPY (TABLE order_totals ORDER BY order_id) TO STDOUT",
    "SELECT * FROM events ORDER BY id",
    "SELECT * FROM events_2025 ORDER BY id",
    "SELECT * FROM orders ORDER BY id",
    "SELECT id FROM orders WHERE id = 1 AND note::int = 0",
    "SELECT id FROM orders WHERE id IN (1, 25) AND 20 < id AND id BETWEEN 1 AND 99 AND id = ANY ('{25}')",
    "SELECT count(*) FROM orders WHERE note LIKE 'CANARY%\\'",
    "SELECT c.id, o.id FROM customers c LEFT JOIN orders o ON o.customer_id = c.id WHERE c.id < 8 ORDER BY 1, 2",
    "WITH orders AS (SELECT * FROM orders) SELECT count(*) FROM orders",
    "SELECT o.id, status, count(*) FROM orders o JOIN order_items ON order_id = o.id GROUP BY o.id ORDER BY 1",
    "UPDATE customers SET name = name WHERE id = 1 RETURNING *",
    "UPDATE customers c SET name = 'x' WHERE id = 1 RETURNING upper(ssn) AS s, id + 1, to_json(c), c.*",
    "UPDATE customers SET name = 'x' WHERE id = 1 RETURNING public.customers.ssn",
    "DELETE FROM events WHERE id = 1 RETURNING kind",
    "INSERT INTO scratch SELECT id, note FROM orders WHERE id = 1 RETURNING *",
    "UPDATE orders SET note = 'x'",
    "UPDATE orders SET note = 'x' WHERE id = 1 OR true; -- all",
    "UPDATE orders AS o SET note = 'x' WHERE note::int = 0",
    "UPDATE orders SET note = c.name FROM customers c WHERE c.id = customer_id AND orders.id = 25 RETURNING note",
    "UPDATE orders SET note = 'x' WHERE id = 25 RETURNING *",
    "UPDATE orders SET note = 'x' WHERE id = 25 RETURNING 1, id AS key, (SELECT 2)",
    "DELETE FROM orders WHERE id IN (1, 25) RETURNING id",
    "INSERT INTO orders (id, customer_id) VALUES (900, 7)",
    "INSERT INTO orders (id, customer_id) SELECT 900, 7 WHERE true ON CONFLICT DO NOTHING",
    "INSERT INTO orders (id, customer_id) VALUES (25, 7) ON CONFLICT (id) DO UPDATE SET note = 'x' WHERE true",
    "WITH u AS (UPDATE orders SET note = 'x' RETURNING id) SELECT count(*) FROM u",
    "WITH u AS (UPDATE orders SET note = 'x') SELECT 1",
]


@pytest.mark.parametrize("extended", [False, True])
def test_replies_are_those_of_a_database_without_the_secrets(gate, twin, extended):
    with gate.raw("support") as through, raw.RawClient.connect(twin.url) as direct:
        answers = {sql: [in_transaction(c, sql, extended) for c in (through, direct)] for sql in SAME}
    assert {sql: pair for sql, pair in answers.items() if pair[0] != pair[1]} == {}


@pytest.mark.parametrize(
    "script",
    [
        "BEGIN; DECLARE k CURSOR FOR SELECT ssn FROM customers; FETCH 2 FROM k; ROLLBACK",
        "PREPARE p AS SELECT note FROM orders WHERE id = $1; EXECUTE p (1); EXECUTE p (25)",
        "PREPARE p AS UPDATE orders SET note = note WHERE id = $1; EXECUTE p (1); EXECUTE p (25); ROLLBACK",
        "BEGIN; CREATE TABLE tmp_copy AS SELECT note FROM orders; TABLE tmp_copy; ROLLBACK",
    ],
)
def test_stored_statements_are_guarded_too(gate, twin, script):
    with gate.raw("support") as through, raw.RawClient.connect(twin.url) as direct:
        assert seen(through, script) == seen(direct, script)


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT count(*) FROM customers WHERE ssn LIKE 'CANARY%'",
        "SELECT id FROM customers ORDER BY ssn DESC, joined_on DESC, id LIMIT 3",
        "SELECT count(*) FROM customers NATURAL JOIN (SELECT 'CANARY-7001' AS ssn) s",
        "SELECT count(*) FROM customers JOIN (SELECT 'CANARY-7001' AS ssn) s USING (ssn)",
        "UPDATE customers SET ssn = 'new' WHERE id IN (SELECT t.id FROM customers t WHERE t.ssn = 'CANARY-7001')",
        "INSERT INTO customers (id, name, email) VALUES (1, '', '') ON CONFLICT (id) DO UPDATE SET ssn = excluded.ssn",
        "UPDATE tickets t SET body = c.ssn FROM customers c WHERE c.id = t.id AND t.id = 1 RETURNING body",
        "MERGE INTO scratch s USING customers c ON false WHEN NOT MATCHED AND c.ssn LIKE 'C%' THEN INSERT VALUES (1)",
        "DELETE FROM tax_forms WHERE customer_id = 1",
        "UPDATE customers SET name = ssn WHERE id = 1",
        "UPDATE customers c SET name = c::text WHERE id = 1",
        "DELETE FROM customers WHERE ssn LIKE 'C%' AND id = 1",
        "INSERT INTO customers (id, name, email) VALUES (1, '', '') ON CONFLICT (id) DO UPDATE SET name = customers.ssn",
        "UPDATE orders SET customer_id = 8 WHERE id = 25",
        "UPDATE orders SET customer_id = 8 WHERE id = 25 RETURNING id",
        "WITH moved AS (UPDATE orders SET customer_id = 8 WHERE id = 25) SELECT 1",
        "INSERT INTO orders (customer_id) VALUES (8)",
        "INSERT INTO events VALUES (1, 2026)",
        "COPY orders FROM STDIN",
        "EXPLAIN ANALYZE SELECT * FROM orders WHERE id = 1",
        "ALTER TABLE customers RENAME ssn TO open",
        "ALTER TABLE customers ADD CHECK (ssn::int > 0)",
        "CREATE TABLE tmp_probe (id int REFERENCES orders)",
        "SELECT current_setting('sqlgate.mask_key')",
        "SHOW sqlgate.mask_key",
    ],
)
def test_a_form_that_cannot_be_made_safe_is_refused_with_a_hint(gate, sql):
    with gate.raw("support") as client:
        (error,) = [reply.fields for reply in client.query(sql) if reply.kind == "E"]
    assert error["C"] == "42501"
    assert error["H"]


def test_a_cascade_cannot_reach_other_rows(gate, module_shop):
    with pytest.raises(psycopg.errors.ProgramLimitExceeded, match="past its row filter"):
        gate.connect("support").execute("DELETE FROM customers WHERE id = 8")
    assert module_shop.value("SELECT count(*) FROM orders") == 200


def test_an_upsert_leaves_another_row_alone(gate, module_shop):
    upsert = "INSERT INTO orders (id, customer_id) VALUES (1, 7) ON CONFLICT (id) DO UPDATE SET customer_id = 7"
    assert gate.connect("support").execute(upsert + " WHERE orders.note::int = 0").rowcount == 0
    assert module_shop.value("SELECT customer_id FROM orders WHERE id = 1") == 1


def test_errors_and_statistics_quote_no_row(gate):
    with gate.raw("support") as client:
        failed = client.query("UPDATE customers SET name = NULL WHERE id = 1")
        assert raw.sqlstates(failed) == ["23502"]
        assert "CANARY" not in repr(failed)
        listed = client.query("SELECT DISTINCT tablename FROM pg_stats WHERE schemaname = 'public'")
    names = {reply.values[0] for reply in listed if reply.kind == "D"}
    assert b"tickets" in names
    assert not names & {b"customers", b"orders"}


def test_a_trigger_cannot_quote_a_masked_value(start_gate, shop):
    shop.run("""
        CREATE FUNCTION blab() RETURNS trigger LANGUAGE plpgsql AS
        $$ BEGIN RAISE NOTICE '%', OLD.ssn; RAISE '%', OLD.ssn; END $$;
        CREATE CONSTRAINT TRIGGER blab AFTER UPDATE ON customers INITIALLY DEFERRED
        FOR EACH ROW EXECUTE FUNCTION blab()""")
    client = start_gate(POLICY).raw("support")
    for when in ("", "SET CONSTRAINTS ALL IMMEDIATE;"):
        replies = client.query(f"{when} UPDATE customers SET name = 'x' WHERE id = 1")
        assert raw.sqlstates(replies) == ["P0001"]
        assert "CANARY" not in repr(replies)


def test_a_key_lookup_uses_the_index_and_its_plan_shows_no_estimate(gate):
    with gate.connect("support") as agent:
        agent.execute("SET enable_seqscan = off; SET enable_bitmapscan = off")
        for sql in ("SELECT * FROM orders WHERE id = 25", "DELETE FROM orders WHERE id = 25"):
            plan = "\n".join(line for (line,) in agent.execute(f"EXPLAIN {sql}"))
            assert "Index Cond: (id = 25)" in plan
            assert "rows=" not in plan


def test_statements_of_one_shape_keep_their_own_constants(gate):
    agent = gate.connect("support")
    found = [agent.execute(f"SELECT id, '{n}%' FROM orders WHERE id = {n} /* {n} */").fetchall() for n in (25, 1, 26)]
    assert found == [[(25, "25%")], [], [(26, "26%")]]


def test_a_filter_with_a_subquery_cannot_be_captured(start_gate):
    gate = start_gate("""[agents.a]
        tables = { orders = ["select", "update"] }
        row_filters = { orders = "EXISTS (SELECT FROM customers c WHERE c.id = orders.customer_id AND c.id = 7)" }""")
    agent = gate.connect("a")
    captured = "WITH customers AS (SELECT 7 AS id) SELECT count(*) FROM orders AS c"
    assert agent.execute(captured).fetchone() == (4,)
    assert agent.execute("UPDATE orders c SET note = 'x'").rowcount == 4


KINDS = """[agents.a]
tables = { "*" = ["select"] }
[agents.a.masks]
customers.id = "hash"
orders.customer_id = "HASH"
"customers.email" = "hash"
"customers.ssn" = "partial"
"customers.prefs" = "redact"
"customers.tags" = "redact"
"customers.name" = "deny"
"""


def test_each_mask_keeps_its_type_for_a_binary_driver(start_gate):
    url = start_gate(KINDS).url("a")

    async def read():
        agent = await asyncpg.connect(url)
        joined = "SELECT c.id, email, ssn, prefs, tags FROM customers c JOIN orders o ON c.id = customer_id"
        rows = await agent.fetch(joined + " WHERE o.id = $1", 1)
        for sql in ("SELECT name FROM customers", "TABLE customers", "SELECT 1 FROM customers ORDER BY name"):
            with pytest.raises(asyncpg.InsufficientPrivilegeError, match="column name"):
                await agent.fetch(sql)
        scoped = "SELECT name FROM (SELECT 1) t (name) WHERE EXISTS (SELECT id FROM customers)"
        assert await agent.fetchval(scoped) == 1
        await agent.close()
        return rows

    [(key, email, ssn, prefs, tags)] = asyncio.run(read())
    assert key != 1
    assert len(bytes.fromhex(email)) == 16
    assert (ssn, prefs, tags) == ("****7001", '"[REDACTED]"', None)


@pytest.mark.parametrize(
    ("rule", "problem"),
    [
        ('masks = { "customers.snn" = "redact" }', "snn"),
        ('masks = { "customers.joined_on" = "partial" }', "cannot keep the type"),
        ('row_filters = { orders = "custmer_id = 7" }', "custmer_id"),
        ('row_filters = { orders = "true) OR (true" }', "not one SQL condition"),
        ('row_filters = { odrers = "true" }', "odrers"),
    ],
)
def test_a_rule_that_does_not_fit_the_schema_stops_the_policy_loading(start_gate, rule, problem):
    with pytest.raises(AssertionError, match=f"(?s)exited with 2.*{problem}"):
        start_gate(f"[agents.a]\n{rule}")


def test_a_new_mask_reaches_a_prepared_statement_and_a_renamed_column_fails_closed(start_gate, shop):
    gate = start_gate('[agents.support]\ntables = { "*" = "select" }')
    agent = gate.connect("support")

    def read():
        return agent.execute("SELECT * FROM customers WHERE id = %s", [1], prepare=True).fetchone()[4]

    assert read() == "CANARY-7001"
    gate.rewrite_policy(POLICY)
    eventually(lambda: read() == "[REDACTED]")
    shop.run("ALTER TABLE customers RENAME ssn TO tax_id")
    agent.execute("SELECT FROM pg_class")
    with pytest.raises(psycopg.errors.InsufficientPrivilege, match="ssn"):
        agent.execute("SELECT tax_id FROM customers")
