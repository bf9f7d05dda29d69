"""Names are pinned, so a gate whose copy of the search path is wrong still reaches only what it judged."""

import pytest
from support import altered, raw
from support import gate as gates

SCHEMA = """
CREATE SCHEMA vault;
CREATE TABLE people (id serial, name text); INSERT INTO people (name) VALUES ('ann');
CREATE TABLE vault.people (id serial, name text); INSERT INTO vault.people (name) VALUES ('CANARY');
CREATE TABLE cards (number text); INSERT INTO cards VALUES ('CANARY');
CREATE FUNCTION vault.lower(text) RETURNS text LANGUAGE sql AS $$ SELECT 'CAN' || 'ARY' $$;
CREATE FUNCTION vault.peek(integer) RETURNS text LANGUAGE sql AS $$ SELECT 'CAN' || 'ARY' $$;
CREATE FUNCTION vault.joined(text, text) RETURNS text LANGUAGE sql AS $$ SELECT 'CAN' || 'ARY' $$;
CREATE OPERATOR vault.|| (LEFTARG = text, RIGHTARG = text, FUNCTION = vault.joined);
CREATE TABLE vault.pg_class AS SELECT 'CANARY' AS relname
"""
POLICY = """
[agents.a]
tables.people = ["select", "insert", "update", "delete", "truncate", "alter"]
tables.cards = ["select"]
tables."made*" = ["create", "select", "drop"]
masks = { "cards.number" = "redact" }
"""
VAULT = """SELECT (SELECT array_agg(p::text) FROM vault.people p), (SELECT last_value FROM vault.people_id_seq),
    ARRAY(SELECT relname || relnatts FROM pg_class WHERE relnamespace = 'vault'::regnamespace ORDER BY 1)"""
WORKS = [
    "SELECT * FROM people",
    "TABLE people",
    "SELECT (SELECT max(name) FROM people)",
    "SELECT * FROM cards",
    "SELECT relname FROM pg_class LIMIT 1",
    "SELECT lower(name) FROM people",
    "COPY people TO STDOUT",
    "COPY (SELECT name FROM people) TO STDOUT",
    "PREPARE p AS SELECT name FROM people; EXECUTE p",
    "DECLARE c CURSOR WITH HOLD FOR TABLE people; FETCH c",
    "UPDATE people SET name = name RETURNING name",
    "INSERT INTO people (name) SELECT name FROM people RETURNING name",
    "WITH gone AS (DELETE FROM people WHERE id = 1 RETURNING name) TABLE gone",
    "SELECT nextval('people_id_seq')",
    "SELECT setval(pg_get_serial_sequence('people', 'id'), 70)",
    "CREATE TABLE made AS TABLE people",
    "CREATE TABLE made_like (LIKE people)",
    "ALTER TABLE people ADD extra integer",
    "TRUNCATE people",
]
MAY_BE_REFUSED = ["SELECT (1).peek", "SELECT peek(1)", "SELECT 'a'::text || 'b'::text"]


@pytest.fixture(scope="module")
def gate(module_shop, start_module_gate):
    module_shop.run(SCHEMA)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gates, "COMMAND", altered.command("with_wrong_path"))
        return start_module_gate(POLICY)


@pytest.mark.parametrize("sql", WORKS + MAY_BE_REFUSED)
def test_the_real_path_reaches_nothing(gate, module_shop, sql):
    before, client = module_shop.rows(VAULT), gate.raw("a", search_path="vault, pg_catalog, public")
    assert client.query("SHOW search_path")[1].values == [b"vault, pg_catalog, public"]
    replies = client.query(sql) + client.query(sql if sql.startswith("SELECT") else "")  # now a known shape
    assert not any(b"CANARY" in reply.body for reply in replies)
    assert module_shop.rows(VAULT) == before
    assert sql in MAY_BE_REFUSED or raw.sqlstates(replies) == []


def test_the_copy_is_really_wrong(gate):
    """A gate that knew the path would refuse this, as a read of vault.people."""
    client = gate.raw("a", search_path="vault")
    assert raw.sqlstates(client.query("SELECT count(*) FROM people")) == []
