"""A table that the gate's catalog does not have yet is guarded like any other."""

import pytest
from support import raw
from support.gate_talk import errors
from support.waiting import eventually

POLICY = """
[agents.migrator]
tables = { "*" = ["select", "delete", "alter", "drop", "truncate"] }
thresholds = { delete = 5, update = 5 }
"""
FILL = "CREATE TABLE {} AS SELECT generate_series(1, 50) AS id"


@pytest.mark.parametrize("sql", ["DROP TABLE {}", "DROP TABLE IF EXISTS {}", "TRUNCATE {}", "ALTER TABLE {} DROP id"])
def test_its_rows_count_at_once(start_gate, shop, sql):
    with start_gate(POLICY).raw("migrator") as client, shop.connect() as owner:
        for name in (f"fresh{number}" for number in range(5)):
            client.exchange(raw.query(sql.format(name)))
            owner.execute(FILL.format(name))
            assert [code for code, _ in errors(client.exchange(raw.query(sql.format(name))))] == ["54000"]
            assert owner.execute(f"SELECT count(id) FROM {name}").fetchone() == (50,)


@pytest.mark.parametrize("sql", ["DROP TABLE door, fresh", "DROP TABLE IF EXISTS door, fresh", "TRUNCATE door, fresh"])
def test_one_that_appears_while_the_statement_waits_is_kept(start_gate, shop, sql):
    shop.run("CREATE TABLE door (id int)")
    with start_gate(POLICY).raw("migrator") as client, shop.connect(autocommit=False) as owner:
        owner.execute("LOCK door")
        owner.execute(FILL.format("fresh"))
        client.send(raw.query(sql))
        eventually(lambda: owner.execute("SELECT FROM pg_locks WHERE NOT granted").rowcount)
        owner.commit()
        assert [code for code, _ in errors(client.read_until())] == ["54000"]
        assert owner.execute("SELECT count(id) FROM fresh").fetchone() == (50,)


@pytest.mark.parametrize("first", ["SELECT", "BEGIN; SAVEPOINT s; ALTER TABLE grown ADD x int; ROLLBACK TO s"])
def test_a_column_that_appears_while_the_statement_waits_is_kept(start_gate, shop, first):
    shop.run(FILL.format("grown"))
    with start_gate(POLICY).raw("migrator") as client, shop.connect(autocommit=False) as owner:
        assert errors(client.query(first)) == []
        owner.execute("ALTER TABLE grown ADD extra int DEFAULT 1")
        client.send(raw.query("ALTER TABLE grown DROP extra"))
        eventually(lambda: owner.execute("SELECT FROM pg_locks WHERE NOT granted").rowcount)
        owner.commit()
        assert [code for code, _ in errors(client.read_until())] == ["54000"]
        assert owner.execute("SELECT count(extra) FROM grown").fetchone() == (50,)
