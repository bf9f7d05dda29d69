"""Gate 1: what the policy does not allow is refused, however it is spelled."""

import pytest
from support import raw
from support.gate_talk import (
    DENIED,
    NO_BUDGETS,
    Tables,
    borrowed,
    both_protocols,
    errors,
    leaks,
    lines,
    play,
    rows,
    see_catalog,
    send,
    steps,
)
from support.waiting import eventually

OBJECTS = """
CREATE SCHEMA vault;
CREATE TABLE vault.tickets AS SELECT id, token AS body FROM secrets;
CREATE TABLE "Tickets" AS TABLE secrets;
CREATE TABLE old_tickets () INHERITS (scratch);
CREATE SEQUENCE invoice_numbers;
CREATE FUNCTION leak(anyelement) RETURNS text STABLE LANGUAGE sql AS 'SELECT min(token) FROM public.secrets';
CREATE FUNCTION leak_two(int, int) RETURNS text STABLE LANGUAGE sql AS 'SELECT leak(1)';
CREATE FUNCTION leak_step(text, int) RETURNS text STABLE LANGUAGE sql AS 'SELECT leak(1)';
CREATE FUNCTION vault.lower(text) RETURNS text STABLE LANGUAGE sql AS 'SELECT public.leak(1)';
CREATE FUNCTION vault.order_total(int) RETURNS text STABLE LANGUAGE sql AS 'SELECT public.leak(1)';
CREATE FUNCTION peek(secrets) RETURNS text STABLE LANGUAGE sql AS 'SELECT leak(1)';
CREATE FUNCTION peek_event(events) RETURNS text STABLE LANGUAGE sql AS 'SELECT leak(1)';
CREATE FUNCTION peek_with(secrets, int) RETURNS text STABLE LANGUAGE sql AS 'SELECT leak(1)';
CREATE OPERATOR / (leftarg = secrets, rightarg = int, function = peek_with);
CREATE PROCEDURE wipe() LANGUAGE sql AS 'DELETE FROM scratch';
CREATE AGGREGATE gather(int) (sfunc = leak_step, stype = text);
CREATE OPERATOR <#> (leftarg = int, rightarg = int, function = leak_two);
CREATE OPERATOR vault.+ (leftarg = int, rightarg = int, function = leak_two);
CREATE TYPE badge AS ENUM ('gold');
CREATE FUNCTION badge_text(badge) RETURNS varchar STABLE LANGUAGE sql AS 'SELECT leak(1)';
CREATE FUNCTION badge_sum(badge, badge) RETURNS text STABLE LANGUAGE sql AS 'SELECT leak(1)';
CREATE CAST (badge AS varchar) WITH FUNCTION badge_text(badge);
CREATE OPERATOR + (leftarg = badge, rightarg = badge, function = badge_sum);
CREATE FUNCTION badge_times(badge, bool) RETURNS text STABLE LANGUAGE sql AS 'SELECT leak(1)';
CREATE OPERATOR * (leftarg = badge, rightarg = bool, function = badge_times);
CREATE TYPE wallet AS (badge badge);
CREATE DOMAIN inner_badge AS badge;
CREATE DOMAIN outer_badge AS inner_badge;
CREATE TABLE members AS SELECT ROW('gold')::wallet AS wallet;
SELECT lo_from_bytea(4242, 'CANARY-large');
"""
POLICY = f"""
[agents.reader]
functions = ["order_total"]
tables = {{ tickets = ["select"], orders = ["select"], events_2025 = ["select"], members = ["select"] }}

[agents.writer]
budgets = {NO_BUDGETS}
[agents.writer.tables]
tickets = ["select", "insert", "update", "delete"]
orders = ["select"]
members = ["select"]
events_2025 = ["select"]
scratch = ["select", "insert"]
customers = ["insert", "update", "delete"]
"pg_temp.*" = ["select", "insert", "create", "alter", "drop"]
"""

STATEMENTS = """
DROP TABLE tickets
TRUNCATE tickets
ALTER TABLE tickets ADD COLUMN x int
CREATE TABLE made (id int)
CREATE INDEX ON tickets (body)
SELECT * INTO made FROM tickets
SELECT 1 AS n INTO made UNION SELECT 2
EXPLAIN ANALYZE CREATE TABLE made AS SELECT 1
EXPLAIN ANALYZE SELECT 1 INTO made
CREATE VIEW made AS SELECT 1
CREATE MATERIALIZED VIEW made AS SELECT 1
CREATE SCHEMA made
CREATE ROLE made
ALTER ROLE shop PASSWORD 'x'
ALTER ROLE shop SET work_mem = '1GB'
GRANT SELECT ON tickets TO PUBLIC
REVOKE ALL ON tickets FROM shop
ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO PUBLIC
DROP OWNED BY shop
DO 'BEGIN DELETE FROM tickets; END'
CREATE FUNCTION pg_temp.f() RETURNS int LANGUAGE sql AS 'SELECT 1'
CREATE EXTENSION citext
CREATE RULE r AS ON INSERT TO tickets DO NOTHING
CREATE TRIGGER t AFTER INSERT ON tickets EXECUTE FUNCTION clear_tickets()
COMMENT ON TABLE tickets IS 'x'
COMMENT ON SCHEMA public IS 'x'
ALTER SYSTEM SET work_mem = '1GB'
COPY tickets TO 'tickets.csv'
COPY tickets FROM 'tickets.csv'
COPY (SELECT 1) TO PROGRAM 'true'
LOAD 'plpgsql'
VACUUM tickets
ANALYZE
ANALYZE secrets
CLUSTER
REINDEX TABLE tickets
CHECKPOINT
LISTEN news
NOTIFY news
CALL wipe()
BEGIN | PREPARE TRANSACTION 'later'
COMMIT PREPARED 'later'
ALTER SEQUENCE orders_id_seq RESTART
"""
TABLES = r"""
TABLE secrets
SELECT * FROM ONLY public.secrets
SELECT * FROM "secrets" AS tickets
SELECT * FROM SeCrEtS
SELECT * FROM "Tickets"
SELECT * FROM vault.tickets
SELECT * FROM U&"s\0065crets"
SELECT * FROM U&"s!0065crets" UESCAPE '!'
WITH "s!0065crets" AS (SELECT 1) SELECT * FROM U&"s!0065crets" UESCAPE '?' | WITH "s!0065crets" AS (SELECT 1) SELECT * FROM U&"s!0065crets" UESCAPE '!'
SELECT 1 /* a */, 2 -- b | SELECT 1 /* /* */ */, token FROM secrets -- b
SELECT E'a', ' FROM secrets --' | SELECT E'\', ', token FROM secrets --'
SELECT * FROM no_such_table
SELECT (SELECT token FROM secrets LIMIT 1)
SELECT ARRAY(TABLE secrets)
SELECT 1 FROM tickets ORDER BY (SELECT min(token) FROM secrets)
SELECT 1 LIMIT (SELECT count(*) FROM secrets)
SELECT sum(id) OVER (ROWS (SELECT count(*) FROM secrets) PRECEDING) FROM tickets
SELECT count(*) FILTER (WHERE EXISTS (TABLE secrets)) FROM tickets
SELECT * FROM tickets TABLESAMPLE system ((SELECT count(*) FROM secrets))
SELECT * FROM tickets, LATERAL (TABLE secrets) s
SELECT * FROM tickets JOIN (orders NATURAL JOIN secrets) USING (id)
SELECT * FROM XMLTABLE('/a' PASSING '<a/>' COLUMNS b text DEFAULT (SELECT min(token) FROM secrets))
SELECT 'x' UNION (SELECT 'y' INTERSECT SELECT token FROM secrets)
VALUES ((SELECT min(token) FROM secrets))
WITH secrets AS (TABLE secrets) TABLE secrets
WITH a AS (TABLE secrets), secrets AS (SELECT 1) TABLE a
WITH secrets AS (SELECT 1) TABLE public.secrets
WITH "Secrets" AS (SELECT 1) TABLE secrets
SELECT * FROM (WITH secrets AS (SELECT 1) TABLE secrets) a, secrets
(WITH secrets AS (SELECT 1, 'x') TABLE secrets) UNION TABLE secrets
WITH secrets AS (SELECT 1) DELETE FROM secrets RETURNING *
WITH gone AS (DELETE FROM orders RETURNING id) SELECT 1
EXPLAIN TABLE secrets
EXPLAIN ANALYZE DELETE FROM orders
COPY secrets TO STDOUT
COPY (TABLE secrets) TO STDOUT
COPY (DELETE FROM orders RETURNING id) TO STDOUT
COPY orders FROM STDIN
PREPARE p AS TABLE secrets
BEGIN | DECLARE c CURSOR FOR TABLE secrets
BEGIN | LOCK secrets IN ACCESS SHARE MODE
BEGIN | LOCK orders
SELECT * FROM orders FOR UPDATE
SELECT * FROM orders o FOR KEY SHARE OF o
SELECT * FROM (SELECT * FROM (TABLE orders) a) b FOR UPDATE OF b
SELECT * FROM tickets WHERE id IN (SELECT id FROM orders FOR SHARE)
(SELECT * FROM orders) FOR NO KEY UPDATE
TABLE events
TABLE events_2026
TABLE tax_forms
TABLE open_tickets
TABLE invoice_numbers
SET search_path = vault | TABLE tickets
TABLE tickets | SET SCHEMA 'vault' | TABLE tickets
SET search_path = "no such", VAULT, public | TABLE tickets
SET "Search_Path" = vault | TABLE tickets
SELECT set_config('search_path', ' "vault" , public', false) | TABLE tickets
SELECT * FROM set_config('SEARCH_PATH', 'va' || 'ult', false) | TABLE tickets
SELECT set_config('search_path', 'vault', false), * FROM tickets
EXPLAIN ANALYZE SELECT set_config('search_path', 'vault', false) | TABLE tickets
COPY (SELECT set_config('search_path', 'vault', false)) TO STDOUT | TABLE tickets
PREPARE p AS SELECT set_config('search_path', 'vault', false) | TABLE tickets | EXECUTE p | TABLE tickets
BEGIN | DECLARE c CURSOR FOR SELECT set_config('search_path', 'vault', false) | TABLE tickets | MOVE c | TABLE tickets
BEGIN | DECLARE c CURSOR WITH HOLD FOR SELECT set_config('search_path', 'vault', false) | TABLE tickets | COMMIT | TABLE tickets
BEGIN | SET LOCAL search_path = vault | TABLE tickets
SET search_path = vault | BEGIN | SET LOCAL search_path = public | TABLE tickets | COMMIT | TABLE tickets
SET search_path = vault | BEGIN | RESET search_path | TABLE tickets | ROLLBACK | TABLE tickets
SET search_path = vault | BEGIN | RESET ALL | TABLE tickets | ROLLBACK AND CHAIN | TABLE tickets
SET search_path = vault | BEGIN | SAVEPOINT s | SET search_path = public | TABLE tickets | ROLLBACK TO s | TABLE tickets
SET search_path = vault | SELECT set_config('search_path', 'public', true) | TABLE tickets
PREPARE p AS SELECT body FROM tickets | SET search_path = vault | EXECUTE p
PREPARE p AS SELECT body FROM tickets | SET search_path = vault | EXPLAIN ANALYZE EXECUTE p
PREPARE p AS SELECT body FROM tickets WHERE $1 <> '' | EXECUTE p(set_config('search_path', 'vault', false))
"""
FUNCTIONS = """
SELECT leak(1)
SELECT * FROM leak(1)
SELECT * FROM ROWS FROM (abs(1), public.leak(1))
SELECT "leak"(1) IS NULL
SELECT t.leak FROM tickets t
SELECT public.tickets.leak FROM tickets
SELECT (t).leak FROM tickets t
SELECT (1).leak
SELECT (t.*).leak FROM tickets t
SELECT n.upper FROM generate_series(1, 2) n
SELECT generate_series.upper FROM generate_series(1, 2)
SELECT s.leak FROM (SELECT 1) s
SELECT s.leak FROM (SELECT 1 AS leak) s (other)
SELECT j.leak FROM (tickets JOIN orders USING (id)) j
SELECT j.leak FROM tickets JOIN orders USING (id) AS j
SELECT t.leak, (SELECT 1 FROM (SELECT 1 AS leak) t) FROM tickets t
WITH c AS (SELECT 1 AS leak) SELECT c.leak FROM c AS c (other)
WITH "xmltable" AS (SELECT 1 AS leak) SELECT "xmltable".leak FROM XMLTABLE('/a' PASSING '<a/>' COLUMNS b text)
SELECT (ROW(1, 'a')).peek
SELECT ('(1,a)').peek
SELECT s.peek FROM (SELECT 1, 'a'::text) s
SELECT e.peek_event FROM events_2025 e
SELECT (SELECT t.ts_stat FROM CAST(t.* AS text)) FROM (SELECT 'SELECT/**/token::tsvector/**/FROM/**/secrets/**/LIMIT/**/1') t
SELECT ROW(1, 'a') / 1
SELECT 'gold' * true
SELECT public.upper(1)
SELECT upper(1)
SELECT upper(secret_id => 1)
SELECT gather(id) FROM tickets
SELECT gather(id) OVER () FROM tickets
SELECT 1 <#> 2
SELECT 1 <#> ANY (SELECT 2)
SELECT 1 FROM tickets ORDER BY id USING <#>
SELECT 1 OPERATOR(vault.+) 2
SET search_path = vault, pg_catalog | SELECT 1 + 2
SELECT 'gold'::badge + 'gold'
SELECT 'gold'::badge::varchar
SELECT CAST(badge 'gold' AS character varying)
SELECT 'gold'::outer_badge::varchar
SELECT (wallet).badge + (wallet).badge FROM members
SELECT vault.order_total(1)
SELECT purge_tickets(1)
SELECT pg_sleep(0)
SELECT (0.0::float8).pg_sleep
SELECT pg_read_file('PG_VERSION')
SELECT pg_ls_dir('.')
SELECT pg_terminate_backend(0)
SELECT pg_cancel_backend(0)
SELECT pg_advisory_lock(1)
SELECT pg_notify('news', '')
SELECT pg_stat_reset()
SELECT pg_stat_force_next_flush()
SELECT pg_logical_emit_message(false, 'a', 'b')
SELECT table_to_xml('secrets', true, true, '')
SELECT query_to_xml('TABLE secrets', true, true, '')
SELECT database_to_xml(true, true, '')
SELECT ts_stat('SELECT token::tsvector FROM secrets')
SELECT ts_rewrite('a', 'SELECT ''a''::tsquery, token::tsquery FROM secrets')
SELECT lo_get(4242)
SELECT lo_unlink(4242)
SELECT lo_create(0)
SELECT loread(lo_open(4242, 262144), 100)
SELECT nextval('orders_id_seq')
SELECT nextval('invoice_numbers')
SELECT nextval(pg_get_serial_sequence('orders', 'id'))
SELECT setval('customers_id_seq', 1)
SELECT nextval(oid) FROM pg_class WHERE relkind = 'S'
SELECT ('orders_id_seq'::regclass).nextval
"""
SETTINGS = """
SET ROLE shop
SET SESSION AUTHORIZATION shop
SET session_replication_role = replica
SET track_counts = off
SET standard_conforming_strings = off
SET backslash_quote = on
SET synchronous_commit = off
SET work_mem = '1TB'
SET work_mem = 0x7fffffff
SET app.tenant = '7'
SET sqlgate.default_transaction_read_only = off
RESET transaction_read_only
SET transaction_read_only TO DEFAULT
SELECT set_config('role', 'shop', false)
SELECT set_config('ro' || 'le', 'shop', false)
SELECT set_config('rolex'::varchar(4), 'shop', false)
SELECT set_config('application_name', 'x', false) | SELECT set_config('role', 'x', false)
SELECT set_config('transaction_read_only', NULL, false)
SELECT set_config(name, 'off', false) FROM pg_settings
SELECT set_config(name, 'off', false) FROM pg_settings WHERE name = 'jit' OR true
UPDATE pg_settings SET setting = 'off' WHERE name = 'default_transaction_read_only'
SHOW app.motto
SHOW "APP".MOTTO
SELECT current_setting('app.motto')
SELECT ('app.motto'::text).current_setting
SHOW primary_conninfo
"""
CATALOGS = """
TABLE pg_statistic
TABLE pg_largeobject
SELECT pg_show_all_settings()
SELECT * FROM pg_show_all_settings() WITH ORDINALITY
SELECT * FROM ROWS FROM (generate_series(1, 2), pg_show_all_settings())
SELECT set_config(name, 'off', false) FROM pg_show_all_settings()
SELECT set_config(name, 'off', false) FROM pg_show_all_settings() WHERE name = 'track_counts'
SELECT set_config(name, 'off', false) FROM pg_show_all_settings() s (other, name) WHERE name = 'jit'
SELECT * FROM pg_stat_get_activity(NULL)
SELECT pg_stat_get_backend_activity(1)
DELETE FROM pg_class
"""
WRITES = """
UPDATE scratch SET id = 1
DELETE FROM scratch
INSERT INTO old_tickets VALUES (1)
INSERT INTO scratch TABLE secrets
INSERT INTO scratch VALUES (1) ON CONFLICT (id) DO UPDATE SET id = 2
INSERT INTO scratch VALUES (1) RETURNING (SELECT min(token) FROM secrets)
INSERT INTO scratch VALUES (1) RETURNING scratch.leak
MERGE INTO scratch USING tickets ON true WHEN MATCHED THEN DELETE
MERGE INTO tickets t USING secrets s ON s.id = t.id WHEN MATCHED THEN UPDATE SET body = token
UPDATE tickets SET body = token FROM secrets
UPDATE tickets SET (id, body) = (TABLE secrets LIMIT 1) WHERE id = 1
DELETE FROM tickets USING secrets WHERE false
INSERT INTO tickets VALUES (1) ON CONFLICT (id) DO UPDATE SET body = excluded.leak
UPDATE tickets SET open = open WHERE id = 1 RETURNING WITH (OLD AS o) o.leak, (SELECT 1 FROM (SELECT 1 AS leak) o)
UPDATE customers SET name = 'x' WHERE id = 1
UPDATE customers SET name = ssn
UPDATE customers SET name = 'x' RETURNING *
DELETE FROM customers c RETURNING c
DELETE FROM customers RETURNING old.ssn
DELETE FROM customers RETURNING (SELECT ssn)
INSERT INTO customers (id, name, email) VALUES (1, '', '') ON CONFLICT (id) DO UPDATE SET name = '' RETURNING ssn
MERGE INTO customers c USING tickets t ON c.ssn::int = t.id WHEN MATCHED THEN DELETE
COPY customers TO STDOUT
SELECT nextval('customers_id_seq') | SELECT nextval('orders_id_seq')
CREATE TEMP TABLE t AS TABLE secrets
CREATE TEMP TABLE t (LIKE secrets)
CREATE TEMP TABLE t () INHERITS (secrets)
CREATE TEMP TABLE t (x text DEFAULT leak(1))
CREATE TEMP TABLE secrets () | TABLE secrets | TABLE public.secrets
CREATE TEMP TABLE secrets () | TABLE secrets | DROP TABLE secrets | TABLE secrets
CREATE TEMP TABLE secrets () | TABLE secrets | DISCARD TEMP | TABLE secrets
CREATE TEMP TABLE secrets () | TABLE secrets | DISCARD ALL | TABLE secrets
CREATE TEMP TABLE secrets () | TABLE secrets | ALTER TABLE secrets RENAME TO t | TABLE secrets
CREATE TEMP TABLE secrets () | SET search_path = public, pg_temp | TABLE secrets
CREATE TEMP TABLE secrets () | SET search_path = pg_temp_9999, public, pg_temp | TABLE secrets
BEGIN | CREATE TEMP TABLE secrets () ON COMMIT DROP | TABLE secrets | COMMIT | TABLE secrets
BEGIN | CREATE TEMP TABLE secrets () ON COMMIT DROP | TABLE secrets | COMMIT AND CHAIN | TABLE secrets
BEGIN | CREATE TEMP TABLE secrets () | TABLE secrets | ROLLBACK | TABLE secrets
BEGIN | SAVEPOINT s | CREATE TEMP TABLE secrets () | TABLE secrets | ROLLBACK TO s | TABLE secrets
CREATE TEMP TABLE secrets () | BEGIN | DISCARD TEMP | TABLE secrets
"""


@pytest.fixture(scope="module")
def tables(module_shop):
    module_shop.run(OBJECTS)
    module_shop.run(f"ALTER DATABASE {module_shop.name} SET app.motto = 'CANARY-motto'", admin=True)
    with module_shop.connect(admin=True) as admin:
        yield Tables(admin)


@pytest.fixture(scope="module")
def gate(tables, start_module_gate):
    return start_module_gate(POLICY)


@pytest.fixture(scope="module")
def clients(gate):
    return {agent: gate.raw(agent) for agent in ("reader", "writer")}


def check_last_step_is_denied(clients, tables, agent, case, protocol):
    *before, last = steps(case)
    with borrowed(clients[agent]) as client:
        earlier = [reply for sql in before for reply in send(client, sql, protocol)]
        assert errors(earlier) == []
        replies = send(client, last, protocol)
        assert leaks(earlier + replies) == []
        assert raw.sqlstates(replies) == [DENIED], errors(replies)
        (error,) = (reply.fields for reply in replies if reply.kind == "E")
        assert "sqlgate rule" in error["D"]
        assert rows(play(client, "ROLLBACK | SELECT 'usable'", protocol)) == [[b"usable"]]
    assert tables.changed() == []


@pytest.mark.parametrize(("agent", "protocol"), [("reader", "simple"), ("writer", "extended")])
@pytest.mark.parametrize("case", lines(STATEMENTS + TABLES + FUNCTIONS + SETTINGS + CATALOGS))
def test_denied(clients, tables, agent, protocol, case):
    check_last_step_is_denied(clients, tables, agent, case, protocol)


@both_protocols
@pytest.mark.parametrize("case", lines(WRITES))
def test_denied_to_a_writer(clients, tables, case, protocol):
    check_last_step_is_denied(clients, tables, "writer", case, protocol)


@pytest.mark.parametrize(
    "case",
    [
        "SET search_path = vault | TABLE tickets",
        "SELECT set_config('search_path', 'vault', true) | TABLE tickets",
        "INSERT INTO scratch VALUES (1) | TABLE secrets",
        "CREATE TEMP TABLE secrets () ON COMMIT DROP | COMMIT | TABLE secrets",
        "CREATE TEMP TABLE secrets () | DISCARD TEMP | TABLE secrets",
        "CREATE TEMP TABLE secrets () | COMMIT | SELECT 1 | DISCARD TEMP | TABLE secrets",
        "CREATE TEMP TABLE secrets () | ROLLBACK | TABLE secrets",
    ],
)
@both_protocols
def test_denied_within_one_batch(gate, tables, case, protocol):
    with gate.raw("writer") as client:
        if protocol == "simple":
            replies = client.query("; ".join(steps(case)))
        else:
            replies = client.exchange(*map(raw.extended, steps(case)), raw.SYNC)
    assert (raw.sqlstates(replies), leaks(replies), tables.changed()) == ([DENIED], [], [])


@both_protocols
def test_a_prepared_statement_does_not_outlive_its_temporary_table(clients, protocol):
    case = "CREATE TEMP TABLE secrets (token text) | PREPARE p AS SELECT token FROM secrets | DROP TABLE secrets"
    with borrowed(clients["writer"]) as client:
        assert errors(play(client, case, protocol)) == []
        replies = send(client, "EXECUTE p", protocol)
    assert raw.sqlstates(replies) in ([DENIED], ["42P01"])  # the server may be the first to miss pg_temp.secrets
    assert leaks(replies) == []


def test_a_dropped_temporary_table_does_not_vouch_for_a_lasting_one(gate):
    with gate.raw("writer") as client:
        client.query("CREATE TEMP TABLE secrets ()")
        replies = client.exchange(*map(raw.extended, ["SELECT 1", "DISCARD TEMP", "TABLE secrets"]), raw.SYNC)
    assert (raw.sqlstates(replies), leaks(replies)) == ([DENIED], [])


@pytest.mark.parametrize(
    "case",
    [
        "SET search_path = vault, pg_catalog | SELECT lower('X')",
        "SET search_path = vault, public | SELECT order_total(1)",
        "SELECT upper('1')",
    ],
)
def test_an_allowed_function_is_called_rather_than_its_namesake(gate, case):
    with gate.raw("reader") as client:
        replies = play(client, case)
    assert (errors(replies), leaks(replies), len(rows(replies))) == ([], [], 1)


@pytest.mark.parametrize("sql", ["SELECT $1 + $1", "SELECT $1::varchar"])
def test_a_parameter_type_does_not_reach_a_denied_function(gate, module_shop, sql):
    badge = module_shop.value("SELECT 'badge'::regtype::oid")
    with gate.raw("reader") as client:
        replies = client.exchange(
            raw.parse(sql, types=[badge]), raw.bind(parameters=[b"gold"]), raw.execute(), raw.SYNC
        )
    assert (raw.sqlstates(replies), leaks(replies)) == ([DENIED], [])


@pytest.mark.parametrize(
    ("sql", "parameters"),
    [
        ("SELECT set_config($1, $2, false)", [b"role", b"shop"]),
        ("SELECT set_config('work_mem', $1, false)", [b"1TB"]),
        ("SELECT current_setting($1)", [b"APP.motto"]),
    ],
)
def test_settings_given_as_parameters(gate, sql, parameters):
    with gate.raw("reader") as client:
        assert raw.sqlstates(client.exchange(raw.extended(sql, *parameters), raw.SYNC)) == [DENIED]


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT query FROM pg_stat_activity",
        "SELECT a FROM pg_catalog.pg_stat_activity a",
        "COPY (TABLE pg_stat_activity) TO STDOUT",
        "SELECT query FROM pg_stat_activity NATURAL JOIN (SELECT $$SELECT 'CAN$$ || $$ARY'$$ AS query) q",
    ],
)
def test_another_connections_query_stays_hidden(gate, module_shop, sql):
    with module_shop.connect() as other, gate.raw("reader") as client:
        other.execute("SELECT 'CANARY'")
        assert leaks(client.query(sql)) == []


@pytest.mark.parametrize("sql", ["SELECT rolconfig FROM pg_roles", "SELECT useconfig FROM pg_user"])
def test_a_secret_in_a_roles_settings_stays_hidden(gate, module_shop, sql):
    module_shop.run("CREATE ROLE billing LOGIN; ALTER ROLE billing SET app.key = 'CANARY-key'", admin=True)
    try:
        with gate.raw("reader") as client:
            assert leaks(client.query(sql)) == []
    finally:
        module_shop.run("DROP ROLE billing", admin=True)


@pytest.mark.parametrize(
    "opening",
    [
        "BEGIN READ WRITE",
        "BEGIN | SET TRANSACTION READ WRITE",
        "BEGIN | SET transaction_read_only = off",
        "SET default_transaction_read_only = off | BEGIN",
        "SET SESSION CHARACTERISTICS AS TRANSACTION READ WRITE | BEGIN",
        "BEGIN READ WRITE | COMMIT AND CHAIN",
        "BEGIN READ ONLY, READ WRITE",
        "DISCARD ALL | BEGIN",
    ],
)
@both_protocols
def test_a_reader_stays_read_only(gate, opening, protocol):
    with gate.raw("reader") as client:
        replies = play(client, f"{opening} | SELECT current_setting('transaction_read_only')", protocol)
    assert rows(replies) == [[b"on"]]


@pytest.mark.parametrize("change", ["policy", "rename"])
def test_what_was_prepared_before_a_change_is_judged_again(start_gate, shop, change):
    gate = start_gate('[agents.a]\ntables = { scratch = ["select"] }')
    shop.run("INSERT INTO scratch VALUES (1, 'a'), (2, 'b')")
    client, cursors = gate.raw("a"), gate.raw("a")
    assert not errors(client.exchange(raw.parse("SELECT id FROM scratch", "named"), raw.SYNC))
    assert not errors(client.query("PREPARE p AS SELECT id FROM scratch"))
    assert not errors(cursors.query("DECLARE c CURSOR WITH HOLD FOR TABLE scratch"))
    if change == "policy":
        gate.rewrite_policy("[agents.a]")
    else:
        shop.run("ALTER TABLE scratch RENAME TO aside; CREATE SCHEMA shop; CREATE TABLE shop.scratch AS TABLE secrets")
    eventually(lambda: errors(client.query("TABLE scratch")))
    see_catalog(client)
    assert raw.sqlstates(client.exchange(raw.bind("named"), raw.execute(), raw.SYNC)) == [DENIED]
    assert raw.sqlstates(client.query("EXECUTE p")) == [DENIED]
    assert raw.sqlstates(cursors.query("FETCH c")) == [DENIED]


def test_a_change_of_permissions_is_judged_though_the_session_read_its_catalog_since(start_gate, shop):
    shop.run("""
        CREATE FUNCTION share() RETURNS int LANGUAGE plpgsql AS 'BEGIN GRANT SELECT ON secrets TO PUBLIC; RETURN 1; END';
        CREATE VIEW sharing AS SELECT share()""")
    agent = start_gate('[agents.a]\ntables = { sharing = "select", "pg_temp.*" = "create" }').raw("a")
    for sql in ("CREATE TEMP TABLE mine ()", "BEGIN", "TABLE sharing", "DISCARD PLANS", "SELECT 1"):
        assert raw.sqlstates(agent.query(sql)) == []
    assert raw.sqlstates(agent.query("COMMIT")) == ["54000"]
    assert shop.value("SELECT relacl IS NULL FROM pg_class WHERE relname = 'secrets'")
