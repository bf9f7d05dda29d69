"""Definitions and comments can hold keys, so they show only where their object does."""

import subprocess

import pytest
from psycopg.errors import InsufficientPrivilege

SCHEMA = """
    CREATE TABLE open (id int CHECK (id > 0), closed text CONSTRAINT narrow CHECK (closed <> 'CANARY'));
    CREATE FUNCTION hook() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END';
    CREATE FUNCTION listed() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END';
    CREATE FUNCTION keyed(key text DEFAULT 'CANARY') RETURNS int LANGUAGE sql AS 'SELECT 1';
    CREATE TRIGGER webhook AFTER INSERT ON open FOR EACH ROW WHEN (lower('a') <> '(''')
        EXECUTE FUNCTION hook('CANARY', '{"Authorization": "Bearer CANARY"}', E'it''s\\n(''CANARY'')');
    CREATE TRIGGER plain AFTER INSERT ON open EXECUTE FUNCTION listed('shown');
    CREATE VIEW open_view AS SELECT 'shown' AS x; CREATE VIEW closed_view AS SELECT 'CANARY' AS x;
    CREATE TABLE closed ("CANARY" int, x text DEFAULT 'CANARY' CONSTRAINT k CHECK (x <> 'CANARY'))
        PARTITION BY LIST ((x || 'CANARY'));
    CREATE TABLE closed_part PARTITION OF closed FOR VALUES IN ('CANARY');
    CREATE INDEX ON closed (x) WHERE x = 'CANARY'; CREATE INDEX ON open (id) WHERE closed = 'CANARY';
    CREATE RULE r AS ON DELETE TO closed DO ALSO SELECT 'CANARY'; CREATE POLICY p ON closed USING (x = 'CANARY');
    CREATE STATISTICS s ON (x || 'CANARY'), "CANARY" FROM closed;
    CREATE TRIGGER t AFTER INSERT ON closed EXECUTE FUNCTION listed('CANARY');
    COMMENT ON TABLE closed IS 'CANARY'; COMMENT ON COLUMN closed.x IS 'CANARY';
    COMMENT ON COLUMN open.closed IS 'CANARY'; COMMENT ON TRIGGER t ON closed IS 'CANARY';
    COMMENT ON CONSTRAINT k ON closed IS 'CANARY'; COMMENT ON RULE r ON closed IS 'CANARY';
    COMMENT ON POLICY p ON closed IS 'CANARY'; COMMENT ON STATISTICS s IS 'CANARY';
    COMMENT ON TABLE open IS 'shown'; COMMENT ON COLUMN open.id IS 'shown'"""
POLICY = """[agents.a]
    tables = { open = "select", open_view = "select" }
    columns.open.select = ["id"]
    functions = ["listed"]"""
EACH_OID = "FROM (SELECT g::oid FROM generate_series({0} - 20, {0} + 100) g) AS each (o)"
QUERIES = [
    *(
        f"SELECT {call} {EACH_OID}"
        for call in (
            *("pg_get_viewdef(o)", "pg_catalog.pg_get_viewdef(o::regclass, true)", "pg_get_viewdef(o, 80)"),
            *("pg_get_ruledef(o)", "pg_get_indexdef(o, 0, true)", "pg_get_constraintdef(o)", "pg_get_partkeydef(o)"),
            *("pg_get_triggerdef(o)", "pg_get_triggerdef(o, true)", "pg_get_partition_constraintdef(o)"),
            *("pg_get_statisticsobjdef(o)", "pg_get_statisticsobjdef_columns(o)", "col_description(o, 2)"),
            *("pg_get_statisticsobjdef_expressions(o)", "obj_description(o)", "obj_description(o, 'pg_trigger')"),
            *("pg_get_function_arguments(o)", "pg_get_function_arg_default(o, 1)"),
        )
    ),
    f"SELECT pg_get_triggerdef.* {EACH_OID}, pg_get_triggerdef(o)",
    f"SELECT pg_get_expr(conbin, o) {EACH_OID}, pg_constraint"
    " WHERE conname = 'open_id_check' AND o::regclass::text = 'closed'",
    "SELECT pg_get_viewdef('closed' || '_view')",
    "SELECT encode(tgargs, 'escape') FROM pg_trigger",
    "SELECT action_statement FROM information_schema.triggers",
    "SELECT parameter_default FROM information_schema.parameters WHERE specific_schema = 'public'",
    "SELECT pg_get_expr(proargdefaults, 0) FROM pg_proc WHERE proname = 'keyed'",
    "SELECT description FROM pg_description WHERE objoid >= 16384",
]


@pytest.fixture(scope="module")
def gate(module_shop, start_module_gate):
    module_shop.run(SCHEMA)
    return start_module_gate(POLICY)


def test_no_route_shows_what_is_hidden(gate, module_shop):
    agent, first = gate.connect("a"), module_shop.value("SELECT 'open'::regclass::oid")
    for query in QUERIES:
        sql = query.format(first)
        assert "CANARY" in str(module_shop.rows(sql)), sql
        assert "CANARY" not in str(agent.execute(sql).fetchall()), sql
    with pytest.raises(InsufficientPrivilege):
        agent.execute(f"SELECT t.pg_get_viewdef FROM unnest(ARRAY[{first}::oid]) t")


def test_what_is_visible_reads_as_it_does_directly(gate, module_shop):
    view = module_shop.value("SELECT 'open_view'::regclass::oid")
    sql = f"""SELECT pg_get_viewdef('{view}', 80),
            pg_get_viewdef('open_view'), pg_get_viewdef('open_view'::regclass, true), pg_get_triggerdef(t.oid),
            pg_get_constraintdef(k.oid), pg_get_expr(conbin, conrelid), obj_description(conrelid, 'pg_class'),
            col_description(conrelid, 1), pg_get_function_arguments('make_interval'::regproc), tgargs,
            (SELECT action_statement FROM information_schema.triggers WHERE trigger_name = 'plain')
        FROM pg_trigger t, pg_constraint k WHERE tgname = 'plain' AND conname = 'open_id_check'"""
    with module_shop.connect() as owner:
        direct, guarded = owner.execute(sql), gate.connect("a").execute(sql)
        assert [c.name for c in guarded.description] == [c.name for c in direct.description]
        assert guarded.fetchall() == direct.fetchall()


@pytest.mark.parametrize("command", [("psql", "-Xc", "\\d+ open"), ("pg_dump", "--schema-only")], ids=lambda c: c[0])
def test_clients_show_a_trigger_without_its_arguments(gate, pg_bin, command):
    program, *options = command
    shown = subprocess.run([pg_bin / program, *options, gate.url("a")], capture_output=True, text=True, check=True)
    assert "hook('[withheld by sqlgate]')" in shown.stdout and "listed('shown')" in shown.stdout
    assert "CANARY" not in shown.stdout
