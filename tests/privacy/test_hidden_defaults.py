"""The constants in what is defined on a masked or unlisted column reach the agent by no route."""

import subprocess

import psycopg
import pytest
from support.gate_talk import lines

OBJECTS = """
CREATE TABLE docs (id int PRIMARY KEY, note text DEFAULT 'plain' CHECK (note <> 'never'), number serial CHECK (number > id));
INSERT INTO docs (id) VALUES (0);
CREATE FUNCTION nothing() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN new; END';
"""
HIDDEN = """
ALTER TABLE docs ADD {0} text DEFAULT 'CANARY' CHECK ({0} <> 'CANARY!'), ADD {0}_key text GENERATED ALWAYS AS ({0} || 'CANARY') STORED;
CREATE TRIGGER on_{0} BEFORE UPDATE ON docs FOR EACH ROW WHEN (old.{0} = 'CANARY') EXECUTE FUNCTION nothing();
CREATE POLICY on_{0} ON docs USING ({0} = 'CANARY');
CREATE STATISTICS on_{0} ON ({0} || 'CANARY') FROM docs;
"""
POLICY = """
[agents.a]
tables.docs = ["select", "insert", "update"]
masks = { "docs.pin" = "redact", "docs.number" = "hash", "docs.late" = "null" }
columns.docs = { select = ["id", "note", "number", "pin", "pin_key", "late"], update = ["note", "pin"] }
"""
UPSERT = "ON CONFLICT (id) DO UPDATE SET"


@pytest.fixture(scope="module")
def gate(module_shop, start_module_gate):
    module_shop.run(OBJECTS + HIDDEN.format("pin") + HIDDEN.format("diary"))
    module_shop.run("ALTER TABLE docs ADD late text DEFAULT 'CANARY'")  # so that no rewrite stores it in the row
    return start_module_gate(POLICY)


@pytest.fixture
def agent(gate):
    with gate.connect("a") as connection, connection.transaction(force_rollback=True):
        yield connection


@pytest.mark.parametrize(
    "sql",
    lines("""
        SELECT attmissingval::text FROM pg_attribute WHERE attrelid = 'docs'::regclass
        SELECT pg_get_expr(adbin, adrelid) FROM pg_attrdef
        SELECT pg_get_constraintdef(oid) FROM pg_constraint
        SELECT pg_get_triggerdef(oid) FROM pg_trigger
        SELECT pg_get_statisticsobjdef(oid) FROM pg_statistic_ext
        SELECT pg_get_expr(polqual, polrelid) FROM pg_policy
        TABLE pg_policies
        SELECT * FROM information_schema.columns WHERE table_name = 'docs'
        TABLE information_schema.check_constraints
        TABLE information_schema.triggers
    """),
)
def test_no_catalog_shows_them(agent, module_shop, sql):
    assert "CANARY" in str(module_shop.rows(sql))
    assert "CANARY" not in str(agent.execute(sql).fetchall())


def test_a_dump_keeps_the_other_definitions(gate, pg_bin):
    command = [pg_bin / "pg_dump", "--schema-only", "-t", "docs", gate.url("a")]
    dump = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "CANARY" not in dump
    assert all(kept in dump for kept in ("DEFAULT 'plain'", "'never'", "DEFAULT nextval", "number > id"))


@pytest.mark.parametrize(
    "sql",
    lines(f"""
        EXPLAIN VERBOSE INSERT INTO docs (id) VALUES (1)
        EXPLAIN (VERBOSE) UPDATE docs SET pin = DEFAULT
        PREPARE p AS INSERT INTO docs (id) VALUES (1); EXPLAIN VERBOSE EXECUTE p
        INSERT INTO docs (id) VALUES (0) {UPSERT} note = excluded.pin RETURNING note
        INSERT INTO docs (id, pin) VALUES (0, DEFAULT) {UPSERT} note = '' WHERE excluded.pin < 'D'
        INSERT INTO docs VALUES (0, '') {UPSERT} note = excluded.pin_key
    """),
)
def test_no_plan_or_upsert_shows_a_default(agent, sql):
    with pytest.raises(psycopg.errors.InsufficientPrivilege, match=r"defaults|EXCLUDED\.pin"):
        agent.execute(sql)


def test_plans_and_upserts_that_show_none_work(agent):
    assert agent.execute("EXPLAIN INSERT INTO docs (id) VALUES (1)").fetchall()
    assert agent.execute("EXPLAIN VERBOSE UPDATE docs SET note = ''").fetchall()
    saved = f"INSERT INTO docs (id) VALUES (0) {UPSERT} pin = excluded.pin RETURNING pin"
    assert agent.execute(saved).fetchall() == [("[REDACTED]",)]
    given = f"INSERT INTO docs VALUES (0, '', 1, 'mine') {UPSERT} note = excluded.pin RETURNING note"
    assert agent.execute(given).fetchall() == [("mine",)]
