"""A running gate before a database that is large, busy, or full of bytes that are not UTF-8."""

import json
import threading
import time

import psycopg
import pytest
from support import altered, database
from support import gate as gate_module
from support.waiting import eventually

from sqlgate.ledger import retention
from sqlgate.ledger.layout import Layout

POLICY = """
[agents.a]
tables = { "*" = ["select"], "mine.*" = ["create", "select"], "pg_temp.*" = ["create", "select"] }
masks = { "customers.ssn" = "deny" }
"""
MANY_TABLES = """DO $$BEGIN FOR n IN 1..150 LOOP EXECUTE format('CREATE TABLE t%s (id int)', n); END LOOP; END$$"""


def is_refused(connection, sql):
    try:
        connection.execute(sql)
    except psycopg.Error:
        return True
    return False


def catalog_events(gate):
    paths = sorted((gate.state_dir / "ledger").glob("gate-0.*.jsonl"))
    records = (json.loads(line) for path in paths for line in path.read_text().splitlines())
    return [record for record in records if record.get("event") in ("schema", "own_schema")]


def work_on_a_changing_schema(gate, shop, name):
    """Each verdict here depends on a change that was recorded by difference."""
    agent = gate.connect("a")
    shop.run(f"CREATE VIEW {name} AS SELECT name::text AS shown FROM customers")
    assert not is_refused(agent, f"TABLE {name}")
    agent.execute("CREATE TEMP TABLE kept (id serial PRIMARY KEY)")
    shop.run(f"CREATE OR REPLACE VIEW {name} AS SELECT ssn::text AS shown FROM customers")
    eventually(lambda: is_refused(agent, f"TABLE {name}"))
    assert not is_refused(agent, "TABLE kept")
    agent.close()


def rejudged(gate, policy):
    other = gate.folder / "other.toml"
    other.write_text(policy)
    return gate.cli("replay", "--policy", other, "--json").stdout


def test_a_large_catalog_is_recorded_by_difference_and_replayed(shop, start_gate):
    shop.run(MANY_TABLES)
    gate = start_gate(POLICY)
    work_on_a_changing_schema(gate, shop, "shown")
    gate.stop()
    assert {record["v"] for record in catalog_events(gate)} == {2}
    (details,) = (gate.state_dir / "details").glob("gate-0.*")
    lines = details.read_bytes().splitlines()
    assert max(len(line) for line in lines if b'"difference"' in line and b'"packed"' not in line) < 4000
    gate.output("ledger", "verify")
    assert rejudged(gate, POLICY) == ""
    assert "TABLE kept" in rejudged(gate, POLICY.replace("pg_temp.*", "other.*"))


def test_a_small_catalog_stays_in_version_1(shop, start_gate):
    gate = start_gate(POLICY)
    work_on_a_changing_schema(gate, shop, "shown")
    gate.stop()
    assert {record["v"] for record in catalog_events(gate)} == {1}


def test_a_catalog_larger_than_a_segment_is_written_once_in_each(shop, start_gate, monkeypatch):
    shop.run(MANY_TABLES)
    monkeypatch.setattr(gate_module, "COMMAND", altered.command("with_small_segments"))
    gate = start_gate(POLICY)
    layout, filler = Layout(gate.state_dir), gate.connect("a")
    work_on_a_changing_schema(gate, shop, "early")
    filler.execute("CREATE TEMP TABLE own (id int); SET search_path = information_schema, public")
    assert len(layout.segments()["gate-0"]) == 1

    filler.execute(f"SELECT '{'x' * altered.SMALL_SEGMENT}'")
    eventually(lambda: len(layout.segments()["gate-0"]) == 2)
    cut, second = time.time_ns() // 1000, layout.segments()["gate-0"][1]
    eventually(lambda: any(record["seq"] > second for record in catalog_events(gate)))
    work_on_a_changing_schema(gate, shop, "late")
    filler.execute("SELECT FROM own, schemata, tickets LIMIT 1")
    gate.stop()
    assert len(layout.segments()["gate-0"]) == 2

    retention.prune(gate.state_dir, cut, cut)
    assert layout.segments()["gate-0"] == [second]
    assert rejudged(gate, POLICY) == ""
    unmasked = rejudged(gate, POLICY.replace("masks", "# masks"))
    assert "TABLE late" in unmasked
    assert "TABLE early" not in unmasked


@pytest.mark.parametrize("isolation", ["READ COMMITTED", "REPEATABLE READ"])
def test_a_neighbours_migration_is_not_blamed_on_the_agent(shop, start_gate, isolation):
    shop.run("CREATE SCHEMA mine; CREATE SCHEMA theirs; CREATE TABLE theirs.kept (id int)")
    agent, done = start_gate(POLICY).connect("a"), threading.Event()
    migration = """CREATE TABLE theirs.t (id serial PRIMARY KEY); ALTER TABLE theirs.kept ADD c int DEFAULT 1;
        GRANT SELECT ON theirs.kept TO PUBLIC; CREATE TYPE theirs.e AS ENUM (); CREATE SCHEMA other;
        CREATE FUNCTION theirs.f() RETURNS int RETURN 1; DROP TABLE theirs.t;
        ALTER TABLE theirs.kept ALTER c DROP DEFAULT;
        REVOKE ALL ON theirs.kept FROM PUBLIC; DROP TYPE theirs.e; DROP SCHEMA other; DROP FUNCTION theirs.f;
        DROP TABLE theirs.kept; CREATE TABLE theirs.kept (id int)"""

    def migrate():
        with shop.connect() as neighbour:
            while not done.is_set():
                for sql in migration.split(";"):
                    neighbour.execute(sql)

    thread = threading.Thread(target=migrate)
    thread.start()
    try:
        agent.execute(f"SET default_transaction_isolation = '{isolation}'")
        for number in range(12):
            agent.execute(f"CREATE TABLE mine.t{number} (id serial PRIMARY KEY)")
    finally:
        done.set()
        thread.join()
    assert shop.value("SELECT count(*) FROM pg_tables WHERE schemaname = 'mine'") == 12


@pytest.mark.parametrize(
    "deletion",
    [
        "DROP TRIGGER x ON target",
        "ALTER TABLE target DROP CONSTRAINT positive",
        "COMMENT ON TABLE target IS NULL",
        "ALTER DOMAIN amount DROP CONSTRAINT positive",
        "DROP DOMAIN amount",
        "DROP SCHEMA empty",
        "GRANT SELECT (id) ON target TO PUBLIC",
    ],
)
def test_the_agents_own_change_is_seen_though_it_leaves_no_row_or_takes_no_lock(module_shop, changing_gate, deletion):
    module_shop.run(f"CREATE OR REPLACE FUNCTION tidy() RETURNS void LANGUAGE plpgsql AS 'BEGIN {deletion}; END'")
    with pytest.raises(psycopg.Error, match=r"does not allow: (?!it changed)"):
        changing_gate.connect("a").execute("SELECT tidy()")


@pytest.fixture(scope="module")
def changing_gate(module_shop, start_module_gate):
    module_shop.run(
        """CREATE TABLE target (id int CONSTRAINT positive CHECK (id > 0)); COMMENT ON TABLE target IS 'kept';
        CREATE TRIGGER x BEFORE UPDATE ON target FOR EACH ROW EXECUTE FUNCTION suppress_redundant_updates_trigger();
        CREATE DOMAIN amount AS int CONSTRAINT positive CHECK (VALUE > 0); CREATE SCHEMA empty"""
    )
    return start_module_gate(POLICY + 'functions = ["tidy"]')


def test_bytes_that_are_not_utf8_do_not_stop_the_gate(postgres, start_gate):
    legacy = database.Shop(postgres, "legacy")
    with psycopg.connect(postgres.url(), autocommit=True) as admin:
        admin.execute("CREATE DATABASE legacy OWNER shop ENCODING 'SQL_ASCII' LOCALE 'C' TEMPLATE template0")
    definitions = b"""CREATE SCHEMA s\xe9; CREATE TYPE e\xe9 AS ENUM ('\xe9'); CREATE TABLE t\xe9 (c\xe9 e\xe9);
        CREATE TABLE t\xe8 (id int); COMMENT ON TABLE t\xe9 IS 'caf\xe9';
        CREATE FUNCTION f\xe9(OUT o\xe9 text) LANGUAGE sql AS 'SELECT ''\xe9'''"""
    with legacy.connect(client_encoding="SQL_ASCII") as owner:
        owner.execute("CREATE TABLE customers AS SELECT 'café' AS né, 'secret' AS ssn".encode())
        owner.execute(definitions)
        agent = start_gate(POLICY, upstream=legacy.url).connect("a", client_encoding="UTF8")
        agent.execute("CREATE TEMP TABLE kept (id int)")
        owner.execute(b"COMMENT ON TABLE customers IS '\xff'; CREATE VIEW v AS SELECT 1 AS n, 2 AS \xff")
    assert agent.execute("SELECT n FROM v").fetchall() == [(1,)]
    assert agent.execute("SELECT né FROM customers").fetchall() == [("café",)]
    assert is_refused(agent, "SELECT ssn FROM customers")


def test_a_byte_that_the_servers_encoding_leaves_undefined_does_not_stop_the_gate(postgres, start_gate):
    legacy = database.Shop(postgres, "windows")
    with psycopg.connect(postgres.url(), autocommit=True) as admin:
        admin.execute("CREATE DATABASE windows OWNER shop ENCODING 'WIN1252' LOCALE 'C' TEMPLATE template0")
    with legacy.connect(client_encoding="WIN1252") as owner:
        owner.execute(b"CREATE TABLE customers AS SELECT 1 AS n\xe9, 2 AS ssn; COMMENT ON TABLE customers IS '\x9d'")
        owner.execute(b"CREATE FUNCTION f\x81() RETURNS text LANGUAGE sql AS 'SELECT ''\x8d'''")
    agent = start_gate(POLICY, upstream=legacy.url).connect("a", client_encoding="UTF8")
    assert agent.execute("SELECT né FROM customers").fetchall() == [(1,)]


def test_a_long_statement_is_judged_elsewhere_under_the_sessions_own_large_catalog(shop, start_gate):
    shop.run(MANY_TABLES)
    agent, padding = start_gate(POLICY).connect("a"), f" /* {'x' * 70_000} */"
    assert is_refused(agent, "SELECT ssn FROM customers" + padding)
    agent.execute("CREATE TEMP TABLE customers AS SELECT 1 AS ssn")
    shop.run("CREATE FUNCTION f(int) RETURNS int RETURN 1; CREATE OPERATOR !!! (RIGHTARG = int, FUNCTION = f)")
    eventually(lambda: is_refused(agent, "SELECT !!! 1" + padding))
    assert agent.execute("SELECT ssn FROM customers" + padding).fetchall() == [(1,)]


def test_a_change_under_an_old_snapshot_cannot_hide_behind_the_rows_old_version(shop, start_gate):
    shop.run("CREATE FUNCTION share() RETURNS void LANGUAGE plpgsql AS 'BEGIN ALTER TABLE scratch RENAME id TO n; END'")
    agent = start_gate(POLICY + 'functions = ["share"]').connect("a")
    agent.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    shop.run("ALTER TABLE scratch ALTER id SET STATISTICS 10")
    with pytest.raises(psycopg.Error, match="since this transaction's snapshot"):
        agent.execute("SELECT share()")
