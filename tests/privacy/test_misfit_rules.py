"""A rule that the schema has changed under blocks its own table, and whatever that may have become."""

import psycopg
import pytest
from support.gate_judging import agent_of, catalog_of, rule_against
from support.waiting import eventually

from sqlgate.admission.judge import Judge
from sqlgate.admission.permissions import Permissions

OBJECTS = """
CREATE TABLE owners (id int PRIMARY KEY, email text); INSERT INTO owners VALUES (1, 'open');
CREATE TABLE docs (id int, tenant int, email text, owner int REFERENCES owners ON DELETE CASCADE);
INSERT INTO docs VALUES (1, 8, 'CANARY', 1);
CREATE TABLE old_docs () INHERITS (docs);
CREATE VIEW doc_ids AS SELECT id FROM docs;
CREATE VIEW nested AS TABLE doc_ids;
"""
TABLES = 'tables = { "*.*" = ["select", "delete"] }\n'
MASK = 'masks = { "docs.email" = "redact" }'


def judge_after(shop, rule, change):
    shop.run(OBJECTS)
    agent = agent_of(TABLES + rule)
    assert not Permissions(agent, catalog_of(shop)).misfit
    shop.run(change)
    return Judge(Permissions(agent, catalog_of(shop)), "public")


@pytest.mark.parametrize(
    ("rule", "change", "name"),
    [
        (MASK, "ALTER TABLE docs RENAME email TO mail", "docs"),
        (MASK, "ALTER TABLE docs RENAME email TO mail; ALTER TABLE docs RENAME TO papers", "papers"),
        (MASK, "ALTER TABLE docs RENAME TO papers; CREATE TABLE docs (id int)", "papers"),
        ('masks = { "docs.email" = "partial" }', "ALTER TABLE docs ALTER email TYPE json USING NULL", "docs"),
        ('row_filters = { docs = "tenant = 7" }', "ALTER TABLE docs RENAME tenant TO org", "docs"),
        ('row_filters = { docs = "tenant = 7" }', "CREATE SCHEMA s; ALTER TABLE docs SET SCHEMA s", "s.docs"),
        ('columns.docs.select = ["id"]', "ALTER TABLE docs RENAME TO papers", "papers"),
    ],
)
def test_only_the_table_and_the_ways_into_it_are_blocked(shop, rule, change, name):
    judge = judge_after(shop, rule, change)
    for table in (name, "old_docs", "doc_ids", "nested"):
        assert rule_against(judge, f"SELECT id FROM {table}") == "privacy"
    assert rule_against(judge, "SELECT email FROM owners") is None
    assert rule_against(judge, "SELECT * FROM information_schema.columns") is None


def test_a_copy_of_a_dropped_table_is_blocked(shop):
    judge = judge_after(shop, MASK, "CREATE TABLE papers AS TABLE docs; DROP TABLE docs CASCADE")
    assert [rule_against(judge, f"TABLE {name}") for name in ("papers", "owners")] == ["privacy", None]


def test_with_no_earlier_catalog_any_table_may_be_the_missing_one(shop):
    shop.run(OBJECTS + "ALTER TABLE docs RENAME TO papers")
    judge = Judge(Permissions(agent_of(TABLES + MASK), catalog_of(shop)), "public")
    assert rule_against(judge, "TABLE papers") == "privacy"


def test_the_owner_is_told_once_and_the_agent_which_table(shop, start_gate):
    shop.run(OBJECTS)
    gate = start_gate(f"[agents.a]\n{TABLES}{MASK}")
    agent = gate.connect("a")
    shop.run("ALTER TABLE docs RENAME email TO mail; ANALYZE docs")
    eventually(lambda: "docs.email" in gate.log)
    with pytest.raises(psycopg.errors.InsufficientPrivilege, match=r"mask on email that may cover public\.docs"):
        agent.execute("SELECT mail FROM docs")
    with pytest.raises(psycopg.Error, match=r"public\.docs"):
        agent.execute("DELETE FROM owners WHERE id = 1")
    shop.run("CREATE TABLE later (id int)")
    assert agent.execute("TABLE later").fetchall() == []
    assert agent.execute("SELECT FROM pg_stats WHERE tablename = 'docs'").rowcount == 0
    gate.stop()
    assert gate.log.count("docs.email") == 1
    assert gate.output("ledger", "show", "--events", "--json").count("rule_misfit") == 1


def test_a_policy_that_comes_before_its_migration_is_taken_up_after_it(start_gate, shop):
    policy = '[agents.a]\ntables.tickets = "select"\n'
    gate = start_gate(policy)
    gate.rewrite_policy(policy + 'masks."tickets.phone" = "redact"')
    eventually(lambda: "the old policy stays in force" in gate.log)
    shop.run("CREATE TABLE unrelated ()")
    agent = gate.connect("a")
    agent.execute("SELECT FROM pg_am")  # which checks the catalog
    shop.run("ALTER TABLE tickets ADD phone text DEFAULT 'CANARY'")
    agent.execute("SELECT FROM pg_am")
    assert agent.execute("SELECT phone FROM tickets WHERE id = 1").fetchall() == [("[REDACTED]",)]
    assert gate.log.count("the old policy stays in force") == 1
