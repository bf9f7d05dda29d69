"""A session with temporary tables or uncommitted schema changes reads the catalog itself, which can fail or be old."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from support import raw
from support.waiting import eventually

POLICY = """
[agents.a]
tables = { tickets = ["select", "delete"], "*" = ["select"], "pg_temp.*" = ["create", "select"] }
thresholds.delete = 10
masks = { "customers.ssn" = "redact" }
timeouts.lock = "50ms"
"""


@pytest.fixture
def gate(start_gate, shop):
    shop.run("CREATE VIEW shown AS SELECT 'harmless'::text AS s")
    return start_gate(POLICY)


@contextlib.contextmanager
def catalog_unreadable(shop):
    with shop.connect(admin=True, autocommit=False) as admin:
        admin.execute("LOCK pg_language")  # only the gate's query on the whole catalog needs it
        yield


def errors(client, *statements):
    return [code for sql in statements for code in raw.sqlstates(client.query(sql))]


@pytest.mark.parametrize("name", ["sqlgate", "sqlgate.catalog"])
def test_the_gates_savepoint_cannot_stand_in_for_the_agents(gate, shop, name):
    client = gate.raw("a")
    client.query(f'BEGIN; SAVEPOINT s; SAVEPOINT "{name}"')
    client.query("ROLLBACK TO s" if "." in name else "")
    with catalog_unreadable(shop):
        write = "CREATE TEMP TABLE x AS WITH d AS (DELETE FROM tickets WHERE id > 0 RETURNING 1) SELECT 1"
        assert errors(client, write) == ["55P03"]
    errors(client, f'ROLLBACK TO "{name}"', "COMMIT")
    assert shop.value("SELECT count(*) FROM tickets") == 300


def test_a_failed_reading_outside_a_block_leaves_the_session_usable(gate, shop):
    client = gate.raw("a")
    assert errors(client, "CREATE TEMP TABLE kept (n int)", "BEGIN", "CREATE TEMP TABLE x (n int)", "ROLLBACK") == []
    with catalog_unreadable(shop):
        assert errors(client, "SELECT 1") == ["55P03"]
    assert errors(client, "TABLE kept") == []


def test_a_known_statement_waits_for_a_check_that_has_stalled(gate, shop):
    client = gate.raw("a")
    assert errors(client, "TABLE shown") == []
    client.socket.settimeout(1)

    def has_to_wait():
        try:
            client.query("TABLE shown")
        except TimeoutError:
            return True

    with catalog_unreadable(shop):
        shop.run("CREATE OR REPLACE VIEW shown AS SELECT ssn::text AS s FROM customers")
        eventually(has_to_wait)
    client.socket.settimeout(30)
    client.read_until()
    assert errors(client, "SELECT FROM pg_class LIMIT 1") == []
    assert [b"[REDACTED]"] in [reply.values for reply in client.query("TABLE shown") if reply.kind == "D"]


def test_an_old_snapshot_does_not_hide_a_change_of_schema(gate, shop):
    client, other, create = gate.raw("a"), gate.raw("a"), "CREATE TEMP TABLE kept (n int)"
    assert errors(client, create, "BEGIN ISOLATION LEVEL REPEATABLE READ", "SELECT 1") == []
    shop.run("CREATE OR REPLACE VIEW shown AS SELECT ssn::text AS s FROM customers")
    eventually(lambda: [b"[REDACTED]"] in [reply.values for reply in other.query("TABLE shown") if reply.kind == "D"])
    assert errors(client, "SAVEPOINT s") == []
    assert errors(client, *["TABLE shown", "ROLLBACK TO s"] * 2) == ["40001"] * 2
    assert errors(client, "ROLLBACK", "SELECT count(*) FROM tickets") == []


def test_a_transactions_own_changes_are_no_reason_to_retry(start_gate):
    client = start_gate('agents.a.tables."*" = ["create", "alter", "insert", "select"]').raw("a")
    work = ["CREATE TABLE made (id serial PRIMARY KEY)", "ALTER TABLE scratch ADD z int", "INSERT INTO made VALUES (1)"]
    assert errors(client, "BEGIN ISOLATION LEVEL SERIALIZABLE", *work, "TABLE made", "COMMIT") == []


OWN_TABLES = 'agents.a.tables = { "pg_temp.*" = ["create", "drop", "select", "insert"], scratch = ["select"] }'


@pytest.mark.parametrize("by_neighbour", [False, True])
def test_reading_it_again_does_not_take_the_transactions_snapshot(start_gate, shop, by_neighbour):
    gate = start_gate(OWN_TABLES)
    client = gate.raw("a")
    client.query("BEGIN; CREATE TEMP TABLE own (i int); COMMIT AND CHAIN")
    if by_neighbour:
        client.query("COMMIT; TABLE own")
        client.query("BEGIN")
        shop.run("CREATE TABLE theirs (i int)")
        gate.raw("a").query("SELECT FROM pg_class LIMIT 1")  # so that the gate has seen it
    assert (
        raw.sqlstates(
            client.query("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; LOCK scratch IN ACCESS SHARE MODE")
        )
        == []
    )
    shop.run("INSERT INTO scratch (id) VALUES (777)")
    assert raw.kinds(client.query("SELECT FROM scratch WHERE id = 777")) == "TDCZ"
    assert raw.kinds(client.query("TABLE own")) == "TCZ"


@pytest.mark.parametrize("ending", ["RELEASE s", "SAVEPOINT t; SELECT 1; ROLLBACK TO t"])
def test_a_table_that_was_filled_and_dropped_under_a_savepoint_commits(start_gate, ending):
    client = start_gate(OWN_TABLES).raw("a")
    client.query("CREATE TEMP TABLE own (i int)")
    assert (
        raw.sqlstates(client.query(f"BEGIN; INSERT INTO own VALUES (1); SAVEPOINT s; DROP TABLE own; {ending}; COMMIT"))
        == []
    )


def test_a_session_that_must_read_it_alone_still_fetches_and_executes(start_gate, shop):
    client = start_gate(OWN_TABLES).raw("a")
    client.query("PREPARE p AS TABLE scratch")
    with psycopg.connect(shop.server.url(), autocommit=True) as admin:
        admin.execute(f"ALTER DATABASE {shop.name} ALLOW_CONNECTIONS false")
        own = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = %s"
        assert admin.execute(f"{own} AND application_name = 'sqlgate'", [shop.name]).rowcount == 1
        script = "BEGIN; SET TRANSACTION ISOLATION LEVEL READ COMMITTED;"
        script += " DECLARE c CURSOR FOR TABLE scratch; FETCH c; EXECUTE p"
        assert raw.sqlstates(client.query(script)) == []
        admin.execute(f"ALTER DATABASE {shop.name} ALLOW_CONNECTIONS true")


@pytest.mark.parametrize("chained", [False, True])
def test_a_table_that_is_new_to_the_transaction_is_not_taken_for_its_own(start_gate, shop, chained):
    client = start_gate('agents.a.tables."new*" = ["select", "truncate", "drop"]').raw("a")
    if chained:
        shop.run("CREATE TABLE new (i int)")
        client.query("BEGIN; DROP TABLE new; ROLLBACK AND CHAIN; SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
    else:
        client.query("BEGIN ISOLATION LEVEL REPEATABLE READ")
        shop.run("CREATE TABLE new (i int)")
    assert raw.sqlstates(client.query("TABLE new")) == []
    shop.run("INSERT INTO new SELECT generate_series(1, 5000)")
    assert raw.sqlstates(client.query("TRUNCATE new; COMMIT")) == ["54000"]


def test_its_own_can_be_truncated_under_any_snapshot(start_gate):
    client = start_gate('agents.a.tables."new*" = ["create", "insert", "truncate"]').raw("a")
    script = "CREATE TABLE new (i int); INSERT INTO new VALUES (1); TRUNCATE new"
    assert raw.sqlstates(client.query(f"BEGIN ISOLATION LEVEL SERIALIZABLE; {script}; COMMIT")) == []


def test_a_lock_does_not_go_to_a_temporary_table_that_was_rolled_back(start_gate):
    client = start_gate(OWN_TABLES).raw("a")
    client.query("CREATE TEMP TABLE own (i int)")
    script = "BEGIN; CREATE TEMP TABLE scratch (i int); ROLLBACK AND CHAIN; LOCK scratch IN ACCESS SHARE MODE"
    assert raw.sqlstates(client.query(script)) == []


ANY_TABLE = """[agents.a]
tables = { "*" = ["select", "insert", "create", "alter"], "pg_temp.*" = ["create", "select"] }
functions = ["greet"]
"""
SNAPSHOT = "BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1"


def change(gate, shop, sql):
    """Returns once the gate has seen it."""
    shop.run(sql)
    with gate.raw("a") as other:
        assert errors(other, "SELECT FROM pg_class LIMIT 1") == []


@pytest.mark.parametrize("sql", ["ALTER TABLE t ADD z int", "ALTER TABLE t RENAME id TO k", "CREATE INDEX ON t (id)"])
def test_a_change_to_a_table_newer_than_the_snapshot_harms_no_other_session(start_gate, shop, sql):
    gate = start_gate(ANY_TABLE)
    client = gate.raw("a")
    client.query(SNAPSHOT)
    change(gate, shop, "CREATE TABLE t (id int)")
    assert errors(client, sql, "SELECT count(*) FROM pg_class", "ROLLBACK") == ["40001", "25P02"]
    change(gate, shop, "CREATE TABLE later (id int)")
    assert errors(client, sql, "TABLE later") == []


@pytest.mark.parametrize(
    ("before", "how"),
    [
        ("SELECT", "CREATE TABLE fresh (n int)"),
        ("CREATE DOMAIN d AS int", "ALTER DOMAIN d RENAME TO e"),
        ("CREATE FUNCTION f() RETURNS int RETURN 1", "ALTER FUNCTION f RENAME TO greet"),
        ("CREATE SCHEMA s; CREATE FUNCTION s.greet() RETURNS int RETURN 1", "ALTER FUNCTION s.greet SET SCHEMA public"),
        (
            "CREATE SCHEMA s; CREATE OPERATOR s.+ (LEFTARG = text, RIGHTARG = text, FUNCTION = textcat)",
            "ALTER OPERATOR s.+ (text, text) SET SCHEMA public",
        ),
    ],
)
@pytest.mark.parametrize("has_read", [False, True])
def test_a_transaction_that_is_behind_is_asked_to_retry_and_still_commits(start_gate, shop, before, how, has_read):
    shop.run(before)
    gate = start_gate(ANY_TABLE)
    client = gate.raw("a")
    assert errors(client, SNAPSHOT, "INSERT INTO scratch (id) VALUES (777)") == []
    assert errors(client, "CREATE TEMP TABLE own (i int)" * has_read) == []
    change(gate, shop, how)
    if not has_read and errors(client, "SAVEPOINT s", "CREATE TEMP TABLE own (i int)"):
        client.query("ROLLBACK TO s")
    assert errors(client, "SAVEPOINT s", "TABLE fresh", "ROLLBACK TO s", "SELECT 1", "ROLLBACK TO s") == ["40001"] * 2
    assert errors(client, "COMMIT", "SELECT 1") == []
    assert shop.value("SELECT count(*) FROM scratch WHERE id = 777") == 1


def test_a_transaction_that_is_behind_ends_while_the_owner_keeps_changing_the_schema(start_gate, shop):
    gate = start_gate(ANY_TABLE)
    client = gate.raw("a")
    assert errors(client, "CREATE TEMP TABLE own (i int)", SNAPSHOT, "INSERT INTO scratch (id) VALUES (777)") == []
    change(gate, shop, "CREATE TABLE staging (n int)")
    with shop.connect() as owner, ThreadPoolExecutor(1) as pool:
        commit = pool.submit(errors, client, "COMMIT")
        for _ in range(5000):
            if not commit.done():
                owner.execute("TRUNCATE staging")
        assert commit.done()
    assert commit.result() == []


def test_a_script_sets_its_isolation_level_behind_a_change_of_path(start_gate, shop):
    client = start_gate(ANY_TABLE).raw("a")
    client.query("CREATE TEMP TABLE own (i int)")
    for number in range(3):
        shop.run(f"CREATE SCHEMA s{number}")
        assert errors(client, f"SET search_path = s{number}, public; {SNAPSHOT}; TABLE own; COMMIT") == []


SECRETS = """[agents.a]
tables = { "*" = ["select", "update", "create", "alter"], "s.*" = ["update"], "pg_temp.*" = ["create", "drop"] }
masks = { "*.secret" = "redact" }
"""
BASE = """CREATE SCHEMA s; CREATE TABLE vault AS SELECT 'CANARY' AS secret;
CREATE TABLE base (id int PRIMARY KEY, t text);"""
FUNCTION = "CREATE OR REPLACE FUNCTION f() RETURNS text STABLE BEGIN ATOMIC SELECT {}; END;"


def test_its_own_rename_does_not_excuse_the_owners_change_to_a_dependent(start_gate, shop):
    shop.run(f"{BASE} CREATE TABLE people (b int REFERENCES base); INSERT INTO people VALUES (NULL)")
    gate = start_gate(SECRETS)
    client = gate.raw("a")
    assert errors(client, SNAPSHOT, "ALTER TABLE base RENAME TO renamed") == []
    change(gate, shop, "ALTER TABLE people ADD secret text DEFAULT 'CANARY'")
    assert errors(client, "TABLE people") == ["40001"]
    eventually(lambda: [row for row in gate.ledger() if (row["rule"], row["tables"]) == ("stale", ["public.people"])])


@pytest.mark.parametrize("theirs", [FUNCTION.format("secret FROM vault"), "CREATE TYPE mood AS ENUM ('a')"])
@pytest.mark.parametrize("own", ["ALTER TABLE base ADD z int", "CREATE TEMP TABLE own (i int)"])
def test_the_owners_change_since_the_snapshot_is_not_taken_for_its_own(start_gate, shop, theirs, own):
    shop.run(BASE + FUNCTION.format("t FROM base"))
    gate = start_gate(SECRETS)
    client = gate.raw("a")
    client.query(SNAPSHOT)
    change(gate, shop, theirs)
    assert errors(client, own, "TABLE base")[0] == "40001"


@pytest.mark.parametrize("by_owner", [False, True])
def test_a_lock_goes_to_the_table_that_the_name_now_means(start_gate, shop, by_owner):
    shop.run(BASE)
    gate = start_gate(SECRETS)
    client = gate.raw("a")
    if by_owner:
        assert errors(client, "SET search_path = s, public", "CREATE TEMP TABLE own (i int)", "BEGIN") == []
        change(gate, shop, "CREATE TABLE s.base (i int)")
    else:
        assert errors(client, "CREATE TEMP TABLE base (i int)", "BEGIN; DROP TABLE base; ROLLBACK AND CHAIN") == []
    errors(client, "LOCK base")
    assert shop.value("SELECT count(*) FROM pg_locks WHERE relation = 'public.base'::regclass") == 0
