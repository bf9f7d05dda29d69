"""Gate 2: a transaction is judged by the rows that it changed, however it came to change them."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from support import raw
from support.gate_talk import (
    NO_BUDGETS,
    OVER_LIMIT,
    Tables,
    borrowed,
    both_protocols,
    errors,
    lines,
    play,
    rows,
    send,
    steps,
)
from support.waiting import eventually

OBJECTS = """
CREATE TABLE hooks (sql text);
CREATE TABLE late_hooks (sql text);
CREATE FUNCTION run_hook() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN EXECUTE NEW.sql; RETURN NEW; END';
CREATE TRIGGER run AFTER INSERT ON hooks FOR EACH ROW EXECUTE FUNCTION run_hook();
CREATE CONSTRAINT TRIGGER run_late AFTER INSERT ON late_hooks INITIALLY DEFERRED
    FOR EACH ROW EXECUTE FUNCTION run_hook();
CREATE FUNCTION run(sql text) RETURNS int LANGUAGE plpgsql AS 'BEGIN EXECUTE sql; RETURN 1; END';
CREATE FUNCTION run_quietly(sql text) RETURNS int STABLE LANGUAGE plpgsql AS 'BEGIN RETURN run(sql); END';
CREATE FUNCTION defer_again(rounds int, last_id int) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF rounds = 0 THEN DELETE FROM tickets WHERE id <= last_id; RETURN; END IF;
    SET CONSTRAINTS ALL DEFERRED;
    INSERT INTO late_hooks VALUES (format('SELECT defer_again(%s, %s)', rounds - 1, last_id));
END $$;
CREATE PROCEDURE purge(last_id int) LANGUAGE sql AS 'DELETE FROM tickets WHERE id <= last_id';
CREATE PROCEDURE purge_in_batches() LANGUAGE plpgsql AS $$
BEGIN FOR n IN 1..30 LOOP DELETE FROM tickets WHERE id = n; COMMIT; END LOOP; END $$;
CREATE VIEW purging AS SELECT purge_tickets(11);
CREATE TABLE ruled (last_id int);
CREATE RULE purge AS ON INSERT TO ruled DO INSTEAD DELETE FROM tickets WHERE id <= NEW.last_id;
CREATE VIEW requests AS SELECT ''::text AS sql;
CREATE TRIGGER run INSTEAD OF INSERT ON requests FOR EACH ROW EXECUTE FUNCTION run_hook();
CREATE TABLE teams (id int PRIMARY KEY);
CREATE TABLE players (team int REFERENCES teams ON DELETE SET NULL ON UPDATE CASCADE);
INSERT INTO teams VALUES (1), (2);
INSERT INTO players SELECT 1 + (n > 19)::int FROM generate_series(1, 40) n;
CREATE TABLE notes (id int);
CREATE UNLOGGED TABLE old_notes () INHERITS (notes);
INSERT INTO old_notes SELECT generate_series(1, 20);
CREATE TABLE links (ticket int REFERENCES tickets INITIALLY DEFERRED);
CREATE MATERIALIZED VIEW ticket_ids AS SELECT id FROM tickets;
"""
WRITABLE = "customers orders order_items tickets open_tickets events scratch refunds resets scheduled_resets"
WRITABLE += " partners hooks late_hooks ruled requests teams players notes links remote"
POLICY = f"""
[agents.writer]
functions = ["purge_tickets", "run", "run_quietly", "purge", "purge_in_batches"]
side_effects = {{ audit_log = ["insert"] }}
budgets = {NO_BUDGETS}
thresholds = {{ insert = 50, update = 20, delete = 10, tables.refunds.insert = 2, tables.events_2026.delete = 3 }}
[agents.writer.tables]
purging = ["select"]
{"".join(f'{name} = ["select", "insert", "update", "delete"]' + chr(10) for name in WRITABLE.split())}
[agents.narrow]
tables = {{ orders = ["select", "delete"], refunds = ["insert"], open_tickets = ["select", "delete"] }}

[agents.reader]
functions = ["purge_tickets"]
tables = {{ tickets = ["select"], purging = ["select"], events = ["select"], open_tickets = ["select"] }}
budgets = {NO_BUDGETS}
thresholds = {{ select = 20, bytes = "4kB", tables.events_2026.select = 5 }}
"""

# Each case commits when N is the number before it, and is rolled back when N is one more.
AT_THE_LIMIT = """
10 DELETE FROM tickets WHERE id <= {N}
10 DELETE FROM tickets WHERE id <= {N} RETURNING *
20 UPDATE tickets SET body = 'x' WHERE id <= {N}
50 INSERT INTO scratch SELECT generate_series(1, {N})
2 INSERT INTO refunds SELECT generate_series(1, {N}), 1
3 DELETE FROM events WHERE id BETWEEN 61 AND 60 + {N}
10 DELETE FROM events_2025 WHERE id <= {N}
10 DELETE FROM notes WHERE id <= {N}
10 DELETE FROM open_tickets WHERE id <= 3 * {N}
2 DELETE FROM orders WHERE id <= {N}
1 DELETE FROM teams WHERE id = {N}
1 UPDATE teams SET id = 9 WHERE id = {N}
10 SELECT purge_tickets({N})
10 SELECT run_quietly('DELETE FROM tickets WHERE id <= {N}')
10 CALL purge({N})
10 INSERT INTO ruled VALUES ({N})
10 INSERT INTO requests VALUES ('DELETE FROM tickets WHERE id <= {N}')
10 INSERT INTO hooks VALUES ('DELETE FROM tickets WHERE id <= {N}')
10 INSERT INTO late_hooks VALUES ('DELETE FROM tickets WHERE id <= {N}')
10 INSERT INTO late_hooks VALUES ('SELECT defer_again(3, {N})')
10 BEGIN | SAVEPOINT s | INSERT INTO late_hooks VALUES ('SELECT defer_again(2, {N})') | COMMIT
10 BEGIN | INSERT INTO late_hooks VALUES ('DELETE FROM tickets WHERE id <= {N}') | SET CONSTRAINTS ALL IMMEDIATE | COMMIT
10 WITH d AS (DELETE FROM tickets WHERE id <= {N}) SELECT 1
5 WITH d AS (DELETE FROM tickets WHERE id <= {N}) DELETE FROM events WHERE id <= 5
10 WITH d AS (DELETE FROM tickets WHERE id <= {N} RETURNING id) INSERT INTO tickets SELECT id + 1000 FROM d
10 WITH d AS (DELETE FROM tickets WHERE id <= {N}), i AS (INSERT INTO tickets SELECT 1000 + generate_series(1, {N})) INSERT INTO tickets VALUES (2000) ON CONFLICT DO NOTHING
10 INSERT INTO tickets SELECT 2000 WHERE run_quietly('DELETE FROM tickets WHERE id <= {N}; INSERT INTO tickets SELECT 1000 + generate_series(1, {N})') = 1 ON CONFLICT DO NOTHING
10 UPDATE events SET kind = '' WHERE id = 99 AND (SELECT run_quietly('DELETE FROM events WHERE id <= {N}; INSERT INTO events SELECT generate_series(1, {N}), 2025')) = 1
10 WITH d AS (DELETE FROM events WHERE id <= {N} RETURNING id) INSERT INTO events SELECT id, 2026 FROM d
10 MERGE INTO tickets t USING generate_series(1, {N}) n ON t.id = n WHEN MATCHED THEN DELETE
20 MERGE INTO tickets t USING generate_series(301 - {N}, 320) n ON t.id = n WHEN MATCHED THEN UPDATE SET body = '' WHEN NOT MATCHED THEN INSERT VALUES (n)
20 INSERT INTO tickets SELECT generate_series(301 - {N}, 320) ON CONFLICT (id) DO UPDATE SET body = ''
20 UPDATE events SET year = 2026 WHERE id <= {N}
20 UPDATE events SET year = 2025, kind = 'x' WHERE id BETWEEN 51 AND 50 + {N}
20 WITH moved AS (UPDATE events SET year = 2026 WHERE id <= {N} RETURNING id) SELECT count(*) FROM moved
20 MERGE INTO events e USING generate_series(1, {N}) n ON e.id = n WHEN MATCHED THEN UPDATE SET year = 2026
10 EXPLAIN ANALYZE DELETE FROM tickets WHERE id <= {N}
10 COPY (DELETE FROM tickets WHERE id <= {N} RETURNING id) TO STDOUT
10 PREPARE p(int) AS DELETE FROM tickets WHERE id <= $1 | EXECUTE p({N})
10 PREPARE p(int) AS DELETE FROM tickets WHERE id <= $1 | EXPLAIN ANALYZE EXECUTE p({N})
10 PREPARE p(int) AS SELECT $1 | EXECUTE p(purge_tickets({N}))
10 EXPLAIN SELECT 1 FROM tickets WHERE id = run_quietly('DELETE FROM tickets WHERE id <= {N}')
10 BEGIN | DELETE FROM tickets WHERE id <= 5 | DELETE FROM tickets WHERE id <= {N} | COMMIT
10 BEGIN | DELETE FROM tickets WHERE id <= 5 | BEGIN | DELETE FROM tickets WHERE id <= {N} | END
10 BEGIN ISOLATION LEVEL SERIALIZABLE | DELETE FROM tickets WHERE id <= {N} | COMMIT
10 BEGIN | SET TRANSACTION ISOLATION LEVEL REPEATABLE READ | DELETE FROM tickets WHERE id <= {N} | COMMIT
10 BEGIN | DELETE FROM tickets WHERE id <= 5 | SAVEPOINT s | DELETE FROM tickets WHERE id <= {N} | RELEASE s | COMMIT
10 BEGIN | SAVEPOINT s | DELETE FROM tickets WHERE id > 290 | ROLLBACK TO s | DELETE FROM tickets WHERE id <= {N} | COMMIT
10 BEGIN | DELETE FROM tickets WHERE id <= 5 | SAVEPOINT s | DELETE FROM tickets WHERE id > 295 | ROLLBACK TO s | ROLLBACK TO s | DELETE FROM tickets WHERE id <= {N} | COMMIT
10 BEGIN | SAVEPOINT s | DELETE FROM tickets WHERE id <= 5 | SAVEPOINT s | ROLLBACK TO s | DELETE FROM tickets WHERE id <= {N} | COMMIT
10 BEGIN | DELETE FROM tickets WHERE id > 290 | ROLLBACK | DELETE FROM tickets WHERE id <= {N}
10 BEGIN | DELETE FROM tickets WHERE id > 290 | ROLLBACK AND CHAIN | DELETE FROM tickets WHERE id <= {N} | COMMIT
10 BEGIN | SELECT 1 | COMMIT AND CHAIN | DELETE FROM tickets WHERE id <= {N} | COMMIT AND CHAIN
10 BEGIN | DECLARE c CURSOR FOR SELECT purge_tickets({N}) | FETCH c | COMMIT
10 BEGIN | DECLARE c CURSOR FOR SELECT purge_tickets({N}) | MOVE c | COMMIT
10 BEGIN | INSERT INTO late_hooks VALUES ('DELETE FROM tickets WHERE id <= {N}') | DEALLOCATE ALL | COMMIT
10 SELECT run('CREATE TEMP TABLE t ON COMMIT DROP AS SELECT generate_series(1, 500); DELETE FROM tickets WHERE id <= {N}')
10 SELECT run('CREATE TEMP TABLE t (id serial PRIMARY KEY, b text); INSERT INTO t (b) SELECT body FROM tickets; TRUNCATE t; DROP TABLE t; DELETE FROM tickets WHERE id <= {N}')
10 SELECT run('DELETE FROM tickets WHERE id <= {N}; SET LOCAL search_path = pg_temp')
"""
HOOKS = """
TRUNCATE scratch, tickets CASCADE
TRUNCATE old_notes
DELETE FROM notes; TRUNCATE notes
DROP TABLE old_notes
CREATE TABLE made AS TABLE secrets
ALTER TABLE secrets DROP COLUMN token
ALTER TABLE secrets ALTER token TYPE text USING id
ALTER TABLE events DETACH PARTITION events_2025
ALTER TABLE refunds DISABLE TRIGGER log_refund
ALTER TABLE secrets RENAME TO renamed
ALTER TABLE secrets ENABLE ROW LEVEL SECURITY
ALTER TABLE secrets ALTER token SET STATISTICS 5; CREATE INDEX ON secrets (token)
REFRESH MATERIALIZED VIEW ticket_ids WITH NO DATA
CREATE OR REPLACE VIEW requests AS SELECT token AS sql FROM secrets
CREATE OR REPLACE FUNCTION upper(secret_id int) RETURNS text LANGUAGE sql RETURN NULL
CREATE SCHEMA made
ALTER TYPE order_status ADD VALUE $$lost$$
ALTER SEQUENCE orders_id_seq RESTART
COMMENT ON TABLE secrets IS $$x$$
GRANT SELECT ON secrets TO PUBLIC
GRANT SELECT (token) ON secrets TO PUBLIC
GRANT CREATE ON SCHEMA public TO PUBLIC
GRANT SELECT ON secrets TO PUBLIC; CREATE TEMP TABLE t ()
REVOKE EXECUTE ON FUNCTION upper(int) FROM PUBLIC
ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO PUBLIC
ALTER ROLE shop SET work_mem = 4096
SELECT lo_create(0)
DELETE FROM secrets WHERE id = 1
INSERT INTO audit_log VALUES (1); DELETE FROM audit_log
"""
NEVER_COMMITS = """
INSERT INTO resets VALUES ('')
INSERT INTO scheduled_resets VALUES ('')
INSERT INTO partners VALUES ('')
DELETE FROM customers WHERE id = 1
CALL purge_in_batches()
TABLE purging
BEGIN | TABLE purging | COMMIT
BEGIN | SAVEPOINT s | TABLE purging | RELEASE s | COMMIT AND CHAIN
BEGIN | TABLE purging | SET TRANSACTION READ ONLY | COMMIT
BEGIN | INSERT INTO scheduled_resets VALUES ('') | SET TRANSACTION READ ONLY | COMMIT
INSERT INTO late_hooks VALUES ('SELECT defer_again(40, 300)')
DECLARE c CURSOR WITH HOLD FOR SELECT purge_tickets(11)
DECLARE c CURSOR WITH HOLD FOR TABLE purging
BEGIN | SAVEPOINT s | DECLARE c CURSOR WITH HOLD FOR SELECT purge_tickets(11) | COMMIT
BEGIN | SAVEPOINT a | SAVEPOINT b | SAVEPOINT a | DECLARE c CURSOR WITH HOLD FOR TABLE purging | COMMIT
BEGIN | INSERT INTO links VALUES (999) | COMMIT
"""


@pytest.fixture(scope="module")
def remembered(module_shop):
    module_shop.run(OBJECTS)
    module_shop.run(
        f"""CREATE EXTENSION postgres_fdw;
        CREATE SERVER here FOREIGN DATA WRAPPER postgres_fdw
            OPTIONS (host '127.0.0.1', port '{module_shop.server.port}', dbname '{module_shop.name}');
        CREATE USER MAPPING FOR shop SERVER here OPTIONS (user 'postgres', password_required 'false');
        CREATE FOREIGN TABLE remote (id int) SERVER here OPTIONS (table_name 'old_notes');
        GRANT ALL ON remote TO shop""",
        admin=True,
    )
    with module_shop.connect(admin=True) as admin:
        yield Tables(admin)


@pytest.fixture
def tables(remembered):
    yield remembered
    remembered.restore()


@pytest.fixture(scope="module")
def gate(remembered, start_module_gate):
    return start_module_gate(POLICY)


@pytest.fixture(scope="module")
def writer(gate):
    return gate.raw("writer")


@both_protocols
@pytest.mark.parametrize("case", lines(AT_THE_LIMIT))
def test_a_threshold_is_inclusive(writer, tables, case, protocol):
    most, _, template = case.partition(" ")
    with borrowed(writer) as client:
        replies = play(client, template.format(N=int(most) + 1), protocol)
        assert raw.sqlstates(replies)[:1] == [OVER_LIMIT], errors(replies)
        assert tables.changed() == []
        assert errors(play(client, "ROLLBACK | DEALLOCATE ALL | " + template.format(N=most), protocol)) == []
    assert tables.changed()


@pytest.mark.parametrize(
    ("route", "protocol"),
    [
        ("SELECT run('{}')", "simple"),
        ("INSERT INTO hooks VALUES ('{}')", "extended"),
        ("INSERT INTO late_hooks VALUES ('{}')", "simple"),
    ],
)
@pytest.mark.parametrize("hook", [*lines(HOOKS), "DELETE FROM remote WHERE id = 1"])
def test_an_effect_that_nobody_listed_is_rolled_back(writer, tables, hook, route, protocol):
    with borrowed(writer) as client:
        replies = send(client, route.format(hook), protocol)
    assert raw.sqlstates(replies) == [OVER_LIMIT], errors(replies)
    assert tables.changed() == []


@both_protocols
@pytest.mark.parametrize("case", lines(NEVER_COMMITS))
def test_late_and_hidden_writers_never_commit(gate, tables, case, protocol):
    with gate.raw("writer") as client:
        assert errors(play(client, case, protocol))
        assert client.query("ROLLBACK")[-1].body == b"I"
    assert tables.changed() == []


@both_protocols
@pytest.mark.parametrize(
    ("agent", "sql", "sqlstates"),
    [
        ("narrow", "DELETE FROM orders WHERE id = 1", [OVER_LIMIT]),
        ("narrow", "INSERT INTO refunds VALUES (1, 1)", [OVER_LIMIT]),
        ("narrow", "DELETE FROM open_tickets WHERE id = 3", []),
        ("reader", "SELECT purge_tickets(1)", ["25006"]),
        ("reader", "TABLE purging", ["25006"]),
        ("writer", "DELETE FROM remote WHERE id = 1", ["42501"]),
    ],
)
def test_indirect_changes_need_the_policy(gate, tables, agent, sql, sqlstates, protocol):
    with gate.raw(agent) as client:
        assert raw.sqlstates(send(client, sql, protocol)) == sqlstates
    assert bool(tables.changed()) == (not sqlstates)


@both_protocols
def test_a_refused_write_shows_no_rows_and_names_the_numbers(gate, tables, protocol):
    with gate.raw("writer") as client:
        replies = send(client, "DELETE FROM customers WHERE id = 1 RETURNING ssn", protocol)
    assert not {"C", "D"} & set(raw.kinds(replies))
    ((_, message),) = errors(replies)
    assert "17 rows" in message
    assert "public.order_items: 12" in message


@pytest.mark.parametrize(
    "failure",
    [
        "WITH d AS (DELETE FROM tickets WHERE id > 200 RETURNING id) SELECT 1 / (count(*) - 100) FROM d",
        "DELETE FROM tickets",
        "BEGIN | DELETE FROM tickets WHERE id > 295 | SELECT 1 / 0 | COMMIT",
        "BEGIN | SAVEPOINT s | DELETE FROM tickets | ROLLBACK TO s",
    ],
)
@both_protocols
def test_rows_of_a_failure_do_not_count_against_the_next_write(gate, tables, failure, protocol):
    with gate.raw("writer") as client:
        assert errors(play(client, failure, protocol))
        assert errors(play(client, "DELETE FROM tickets WHERE id <= 10 | COMMIT", protocol)) == []
        assert rows(client.query("SELECT count(*) FROM tickets")) == [[b"290"]]


@both_protocols
@pytest.mark.parametrize(
    ("case", "left"),
    [
        ("DELETE FROM tickets WHERE id <= 6 | DELETE FROM tickets WHERE id <= 11", b"300"),
        ("DELETE FROM tickets WHERE id <= 10 | COMMIT | DELETE FROM tickets WHERE id <= 20", b"280"),
        ("DELETE FROM tickets WHERE id <= 10 | COMMIT | DELETE FROM tickets WHERE id <= 21", b"290"),
        (
            "BEGIN | DELETE FROM tickets WHERE id <= 10 | COMMIT AND CHAIN | DELETE FROM tickets WHERE id <= 20 | END",
            b"280",
        ),
        ("DELETE FROM tickets WHERE id <= 10 | ROLLBACK | DELETE FROM tickets WHERE id <= 10", b"290"),
        ("SELECT 1 | TABLE purging", b"300"),
    ],
)
def test_one_batch_is_one_transaction(gate, tables, case, left, protocol):
    with gate.raw("writer") as client:
        if protocol == "simple":
            client.query("; ".join(steps(case)))
        else:
            client.exchange(*map(raw.extended, steps(case)), raw.SYNC)
        assert rows(client.query("SELECT count(*) FROM tickets")) == [[left]]


@pytest.mark.parametrize(("count", "sqlstates"), [(50, []), (51, [OVER_LIMIT])])
def test_copied_rows_count(gate, tables, count, sqlstates):
    with gate.raw("writer") as client:
        client.send(raw.query("COPY scratch FROM STDIN"))
        client.read_until("G")
        assert raw.sqlstates(client.exchange(raw.message("d", b"1\tx\n" * count), raw.message("c"))) == sqlstates
    assert bool(tables.changed()) == (not sqlstates)


def test_what_others_commit_meanwhile_is_not_counted(gate, tables, module_shop):
    with gate.raw("writer") as client:
        play(client, "BEGIN | DELETE FROM tickets WHERE id <= 5")
        module_shop.run(
            "DELETE FROM tickets WHERE id > 100; CREATE TABLE meanwhile (); GRANT ALL ON meanwhile TO PUBLIC"
        )
        case = "SELECT run('CREATE TEMP TABLE t ()') | DELETE FROM tickets WHERE id <= 10 | COMMIT"
        assert errors(play(client, case)) == []


def test_upserts_that_race_are_not_taken_for_deletes(start_gate, shop):
    shop.run(
        """CREATE FUNCTION slowly(id int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS
            'BEGIN PERFORM pg_advisory_xact_lock_shared(1) WHERE current_setting(''application_name'') = ''slow''; RETURN id; END';
        CREATE INDEX ON scratch (slowly(id));
        CREATE UNIQUE INDEX ON scratch (id)"""
    )
    gate = start_gate('[agents.a]\ntables = { scratch = ["select", "insert"] }')
    client = gate.raw("a", application_name="slow")
    with shop.connect() as owner, ThreadPoolExecutor(1) as pool:
        # The agent's row is in the heap but not yet in the unique index when the owner's wins.
        owner.execute("SELECT pg_advisory_lock(1)")
        upsert = pool.submit(client.query, "INSERT INTO scratch VALUES (1), (2) ON CONFLICT (id) DO NOTHING")
        eventually(lambda: owner.execute("SELECT FROM pg_locks WHERE locktype = 'advisory' AND NOT granted").rowcount)
        owner.execute("INSERT INTO scratch VALUES (1); SELECT pg_advisory_unlock(1)")
        assert errors(upsert.result()) == []
    assert gate.ledger()[-1]["delta"] == {"public.scratch": {"insert": 1}}


@both_protocols
@pytest.mark.parametrize(
    "case",
    lines("""
    20 SELECT id FROM tickets LIMIT {N}
    20 SELECT generate_series(1, {N})
    20 COPY (SELECT id FROM tickets LIMIT {N}) TO STDOUT
    20 COPY (SELECT id FROM tickets LIMIT {N}) TO STDOUT (FORMAT csv, HEADER)
    20 COPY (SELECT id FROM tickets LIMIT {N}) TO STDOUT (FORMAT binary)
    20 PREPARE p AS SELECT id FROM tickets LIMIT $1 | EXECUTE p(20) | EXECUTE p({N})
    10 BEGIN | DECLARE c CURSOR FOR SELECT id FROM tickets | FETCH 10 c | FETCH {N} c
    10 DECLARE c SCROLL CURSOR WITH HOLD FOR SELECT id FROM tickets | MOVE 99 c | FETCH 10 c | FETCH BACKWARD {N} c
    20 SELECT t.id FROM pg_class, tickets t LIMIT {N}
    5 SELECT id FROM events LIMIT {N}
    5 SELECT id FROM events_2026 LIMIT {N}
    20 SELECT id FROM events_2025 LIMIT {N}
    3 SELECT repeat('x', 1100 * {N}) FROM tickets LIMIT 1
    3 SELECT repeat('x', 1100) FROM tickets LIMIT {N}
    """),
)
def test_a_read_threshold_is_inclusive_and_never_truncates_silently(gate, case, protocol):
    most, _, template = case.partition(" ")
    for amount, sqlstates in ((int(most), []), (int(most) + 1, [OVER_LIMIT])):
        with gate.raw("reader") as client:
            assert raw.sqlstates(play(client, template.format(N=amount), protocol)) == sqlstates
            assert rows(play(client, "ROLLBACK | SELECT 1", protocol)) == [[b"1"]]


def test_a_suspended_portal_adds_up(gate):
    with gate.raw("reader") as client:
        replies = client.exchange(
            raw.parse("SELECT id FROM tickets"), raw.bind(), *[raw.execute(max_rows=7)] * 5, raw.SYNC
        )
    assert raw.sqlstates(replies) == [OVER_LIMIT]
    assert len(rows(replies)) <= 20


def test_an_error_cannot_carry_more_than_the_byte_threshold(gate):
    with gate.raw("reader") as client:
        replies = client.query("SELECT string_agg(repeat(body, 9), '')::int FROM tickets")
    assert errors(replies)
    assert sum(len(reply.body) for reply in replies) < 4096
