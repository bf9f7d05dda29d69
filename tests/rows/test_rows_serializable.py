"""Looking for a trigger's new rows must not fail serializable transactions that have nothing in common."""

import psycopg
import pytest
from support.session_policies import wide

from sqlgate.rows import store

SCHEMA = """
CREATE TABLE stock (id int PRIMARY KEY, v int); INSERT INTO stock SELECT g, 0 FROM generate_series(1, 5000) g;
CREATE TABLE audit (n bigserial {}, id int); ANALYZE stock;
CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql
    AS 'BEGIN INSERT INTO audit (id) VALUES (new.id); RETURN NULL; END';
CREATE TRIGGER note AFTER UPDATE ON stock FOR EACH ROW EXECUTE FUNCTION note()"""
POLICY = f"{wide()}\n{wide('strict')}undo.required = true"


def begin_write(connection, row):
    connection.execute(f"BEGIN ISOLATION LEVEL SERIALIZABLE; UPDATE stock SET v = 1 WHERE id = {row}")
    return connection


def gaps(gate, agent):
    kept = (store.read(gate.state_dir, each).rows for each in store.find_since(gate.state_dir, agent, 0))
    return [{table.name: (len(table.pairs), bool(table.gap)) for table in rows.tables} for rows in kept]


@pytest.mark.parametrize("key", ["PRIMARY KEY", ""])
def test_both_commit_and_only_the_triggers_rows_are_missing(shop, start_gate, key):
    shop.run(SCHEMA.format(key))
    gate = start_gate(POLICY)
    for connection in [begin_write(gate.connect("writer"), row) for row in (5, 4000)]:
        connection.execute("COMMIT")
    assert gaps(gate, "writer") == [{"stock": (1, False), "audit": (0, True)}] * 2


@pytest.mark.parametrize(("agent", "neighbour"), [("writer", "READ COMMITTED"), ("strict", "SERIALIZABLE")])
def test_they_are_found_if_nothing_can_conflict_or_the_policy_needs_them(shop, start_gate, agent, neighbour):
    shop.run(SCHEMA.format("PRIMARY KEY"))
    gate = start_gate(POLICY)
    with psycopg.connect(shop.url, autocommit=True) as other:
        other.execute(f"BEGIN ISOLATION LEVEL {neighbour}; UPDATE stock SET v = 1 WHERE id = 4000")
        begin_write(gate.connect(agent), 5).execute("COMMIT")
        other.execute("ROLLBACK")
    assert gaps(gate, agent) == [{"stock": (1, False), "audit": (1, False)}]
