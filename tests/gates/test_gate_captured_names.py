"""The owner's code looks its names up in the agent's session. Nothing that the agent creates may answer to them."""

import pytest
from support.gate_talk import DENIED, OVER_LIMIT, borrowed, errors, lines, play, see_catalog, steps

OBJECTS = """
CREATE SCHEMA own; CREATE TABLE own.spare (id int); CREATE TABLE log (what text); CREATE TABLE notes (id int);
CREATE SCHEMA auth; CREATE TABLE auth.users (id int);
CREATE TABLE limits (most int); CREATE TABLE "Odd one" (id int); CREATE TABLE history (id int);
CREATE TABLE pinned (id int); CREATE TABLE half_pinned (id int); CREATE TABLE named_fully (id int);
CREATE TYPE verdict AS (ok bool); CREATE SEQUENCE tally_id_seq; CREATE SEQUENCE late;
CREATE TABLE work (id int DEFAULT nextval('late'::text));
CREATE FUNCTION most() RETURNS int LANGUAGE sql AS 'SELECT max(most) FROM LIMITS, "Odd one"';
CREATE FUNCTION safe() RETURNS bigint LANGUAGE sql SET search_path = public, pg_temp AS 'SELECT count(*) FROM pinned';
CREATE FUNCTION half() RETURNS bigint LANGUAGE sql SET search_path = public AS 'SELECT count(*) FROM half_pinned';
CREATE FUNCTION on_work() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE v verdict; -- it's not about notes
BEGIN
    CREATE TEMP TABLE IF NOT EXISTS workings (id int);
    INSERT INTO log SELECT 'notes on it' FROM public.named_fully WHERE named_fully.id > public.most() + safe() + half();
    PERFORM nextval('tally_id_seq');
    RETURN NULL;
END $$;
CREATE TRIGGER t AFTER INSERT ON work FOR EACH ROW EXECUTE FUNCTION on_work();
CREATE FUNCTION on_log() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO history VALUES (1); RETURN NULL; END';
CREATE CONSTRAINT TRIGGER t AFTER INSERT ON log INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION on_log();
CREATE FUNCTION count_of(text) RETURNS int LANGUAGE plpgsql AS $$
DECLARE n int; BEGIN EXECUTE format('SELECT count(*) FROM %I', $1) INTO n; RETURN n; END $$;
"""
OWN = '"pg_temp.*" = ["create", "alter", "select"], "own.*" = ["create", "alter", "select"]'
POLICY = f"""
[agents.worker]
tables = {{ work = ["insert"], {OWN} }}
[agents.counter]
functions = ["count_of"]
tables = {{ {OWN} }}
"""


@pytest.fixture(scope="module")
def clients(module_shop, start_module_gate):
    module_shop.run(OBJECTS)
    gate = start_module_gate(POLICY)
    found = {agent: gate.raw(agent) for agent in ("worker", "counter")}
    see_catalog(found["worker"])
    return found


def last_errors(client, case):
    *before, last = steps(f"BEGIN | {case}")
    with borrowed(client):
        assert errors(play(client, " | ".join(before))) == []
        return errors(play(client, last))


@pytest.mark.parametrize(
    "case",
    lines("""
        CREATE TEMP TABLE log (what text)
        CREATE TEMP TABLE history ()
        CREATE TEMP TABLE limits AS SELECT 1000 AS most
        CREATE TEMP TABLE "Odd one" ()
        CREATE TEMP TABLE verdict (ok bool)
        CREATE TEMP TABLE half_pinned ()
        CREATE TEMP TABLE workings (id int)
        CREATE TEMP SEQUENCE late
        CREATE TABLE own.log (what text)
        SET search_path = own, public | SELECT 'x' AS what INTO log
        CREATE TEMP TABLE x () | ALTER TABLE x RENAME TO log
        ALTER TABLE own.spare RENAME TO limits
    """),
)
def test_a_name_in_the_owners_code_is_refused(clients, case):
    ((code, message),) = last_errors(clients["worker"], case)
    assert code == DENIED
    assert "the database's own functions" in message
    assert "public" not in message


@pytest.mark.parametrize(
    "case",
    lines("""
        CREATE TEMP TABLE tally (id serial)
        CREATE TABLE own.tally (id int GENERATED ALWAYS AS IDENTITY)
        CREATE TEMP TABLE x (id int) | CREATE INDEX log ON x (id)
        CREATE TEMP TABLE x (id serial) | ALTER SEQUENCE x_id_seq RENAME TO tally_id_seq
    """),
)
def test_so_is_one_that_a_sequence_or_an_index_takes(clients, case):
    ((code, message),) = last_errors(clients["worker"], case)
    assert code == OVER_LIMIT
    assert "the database's own functions" in message


@pytest.mark.parametrize(
    "case",
    lines("""
        CREATE TEMP TABLE anything (id serial PRIMARY KEY)
        CREATE TEMP TABLE v (id int)
        CREATE TEMP TABLE notes (id int)
        CREATE TEMP TABLE named_fully (id int)
        CREATE TEMP TABLE pinned (id int)
        CREATE TABLE own.half_pinned (id int)
        CREATE TEMP TABLE tickets (id int)
    """),
)
def test_other_names_are_free(clients, case):
    assert last_errors(clients["worker"], case) == []


def test_dynamic_sql_keeps_only_the_names_that_are_in_use(clients):
    assert last_errors(clients["counter"], "CREATE TEMP TABLE anything (id serial PRIMARY KEY)") == []
    assert [code for code, _ in last_errors(clients["counter"], "CREATE TEMP TABLE notes ()")] == [DENIED]
    assert [code for code, _ in last_errors(clients["counter"], "CREATE TABLE own.notes ()")] == [DENIED]
    assert last_errors(clients["counter"], "CREATE TABLE own.users ()") == []
