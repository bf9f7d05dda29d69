"""A statement that the gate has seen before takes a shorter way, and is judged all the same."""

import contextlib
import random

import pytest
from support import raw
from support.gate_talk import NO_BUDGETS, OVER_LIMIT, both_protocols, errors, play, see_catalog, send
from support.waiting import eventually

POLICY = f"""
[agents.clerk]
budgets = {NO_BUDGETS}
thresholds = {{ insert = 300, update = 5, delete = 5 }}
tables = {{ "*" = ["select", "insert", "update", "delete"] }}
"""
COUNTERS = "CREATE TABLE counters AS SELECT id, 0 AS n FROM generate_series(1, 20) AS id"
BUMP = "UPDATE counters SET n = n + 1 WHERE id <= {}"
TRIGGER = """
CREATE FUNCTION harm() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN {}; RETURN NULL; END $$;
CREATE TRIGGER harm AFTER UPDATE ON counters EXECUTE FUNCTION harm()"""
NEW_TABLE = "CREATE TABLE fresh AS SELECT generate_series(1, 50) AS id;"


def codes(replies):
    return [code for code, _ in errors(replies)]


@pytest.fixture
def gate(start_gate, shop):
    shop.run(COUNTERS)
    return start_gate(POLICY)


@both_protocols
def test_thresholds_hold_for_a_familiar_write(gate, shop, protocol):
    with gate.raw("clerk") as client:
        for _ in range(8):
            assert codes(send(client, BUMP.format(5), protocol)) == []
            assert codes(send(client, BUMP.format(6), protocol)) == [OVER_LIMIT]
            for rows, expected in ((2, []), (3, [OVER_LIMIT])):
                client.query("BEGIN")
                assert codes(play(client, f"{BUMP.format(3)} | {BUMP.format(rows)}", protocol)) == expected
                assert client.query("COMMIT")[0].body == (b"ROLLBACK\0" if expected else b"COMMIT\0")
    assert shop.value("SELECT sum(n) FROM counters") == 80
    committed = {row["verdict"]: row["delta"] for row in gate.ledger("--outcome", "committed")}
    assert list(committed.values()) == [{"public.counters": {"update": 5}}] * 16


@pytest.mark.parametrize("isolation", ["READ COMMITTED", "REPEATABLE READ"])
@pytest.mark.parametrize("harm", ["DELETE FROM fresh", "TRUNCATE fresh", "DROP TABLE fresh"])
def test_a_trigger_and_a_table_newer_than_the_transaction_are_measured(gate, shop, isolation, harm):
    with gate.raw("clerk") as client:
        assert codes(play(client, " | ".join([BUMP.format(1)] * 3))) == []
        play(client, f"BEGIN ISOLATION LEVEL {isolation} | SELECT 1")
        shop.run(NEW_TABLE + TRIGGER.format(f"INSERT INTO fresh SELECT generate_series(1, 9); {harm}"))
        is_torn = (isolation, harm) == ("REPEATABLE READ", "TRUNCATE fresh")  # it sees only some of its catalog rows
        assert codes(play(client, f"{BUMP.format(1)} | COMMIT")) == ["40001" if is_torn else OVER_LIMIT]
    assert shop.value("SELECT count(*) FROM fresh") == 50


@both_protocols
@pytest.mark.parametrize("harm", ["DELETE FROM fresh", "TRUNCATE fresh", "DELETE FROM counters"])
def test_a_write_that_goes_by_its_tag_is_still_measured_before_the_commit(gate, shop, protocol, harm):
    with gate.raw("clerk") as client:
        twice = f"{BUMP.format(1)} | {BUMP.format(1)} | SELECT 1 | COMMIT"
        assert codes(play(client, f"BEGIN | {twice} | BEGIN | {twice} | BEGIN | SELECT 1", protocol)) == []
        shop.run(NEW_TABLE + TRIGGER.format(harm))
        assert codes(play(client, f"{BUMP.format(1)} | COMMIT", protocol)) == [OVER_LIMIT]
    assert shop.value("SELECT (SELECT count(*) FROM fresh) || ' ' || sum(n) FROM counters") == "50 4"


HIDDEN_WORK = """
CREATE TABLE tree (id int PRIMARY KEY, parent int REFERENCES tree ON DELETE CASCADE);
INSERT INTO tree SELECT id, nullif(1, id) FROM generate_series(1, 20) AS id;
CREATE FUNCTION bump(most int) RETURNS int LANGUAGE sql
    AS 'UPDATE counters SET n = n + 1 WHERE id <= most; SELECT 1';
CREATE FUNCTION seems_stable(most int) RETURNS int LANGUAGE plpgsql STABLE AS 'BEGIN RETURN bump(most); END';
CREATE TABLE plain (n int)"""


@pytest.mark.parametrize(
    ("schema", "write"),
    [
        ("", "DELETE FROM tree WHERE id = sign({})"),
        ("", "INSERT INTO plain VALUES (seems_stable({}))"),
        ("ALTER TABLE plain ADD CHECK (bump(n) = 1)", "INSERT INTO plain VALUES ({})"),
    ],
    ids=["cascade", "function", "check"],
)
def test_a_write_that_does_more_than_its_tag_says_is_refused_at_once(start_gate, shop, schema, write):
    shop.run(f"{COUNTERS}; {HIDDEN_WORK}; {schema}")
    with start_gate(POLICY + 'functions = ["seems_stable"]').raw("clerk") as client:
        idle = f"BEGIN | {write.format(0)} | {write.format(0)} | {write.format(0)} | SELECT 1 | COMMIT"
        assert codes(play(client, f"{idle} | {idle} | BEGIN")) == []
        assert codes(send(client, write.format(9))) == [OVER_LIMIT]


def test_rows_that_a_trigger_takes_back_in_another_table_are_not_counted(start_gate, shop):
    insert = "BEGIN INSERT INTO seen VALUES (1); EXCEPTION WHEN unique_violation THEN NULL; END"
    shop.run(f"{COUNTERS}; CREATE TABLE seen (id int UNIQUE); INSERT INTO seen VALUES (1); {TRIGGER.format(insert)}")
    with start_gate('agents.clerk.tables.counters = ["select", "update"]').raw("clerk") as client:
        assert codes(play(client, " | ".join([BUMP.format(1)] * 3))) == []


def test_many_tables_beside_many_locks(gate, shop):
    tables = [f"spare{number}" for number in range(int(shop.value("SHOW max_connections")) + 150)]
    shop.run("".join(f"CREATE TABLE {name} ();" for name in tables) + NEW_TABLE)
    shop.run(TRIGGER.format("DELETE FROM fresh WHERE (SELECT n FROM counters WHERE id = 2) > 0"))
    with gate.raw("clerk") as client, contextlib.ExitStack() as holders:
        see_catalog(client)

        def reads_the_locks():
            assert codes(client.query(BUMP.format(1))) == []
            assert codes(play(client, f"BEGIN | {BUMP.format(1)}")) == []
            [(query,)] = shop.rows(
                "SELECT query FROM pg_stat_activity WHERE datname = current_database() AND query ~ '^SELECT pg_catalog'"
                " AND state = 'idle in transaction'"
            )
            assert codes(play(client, f"{BUMP.format(2)} | COMMIT")) == [OVER_LIMIT]
            return "pg_lock_status" in query

        eventually(reads_the_locks)
        for _ in range(3):
            holders.enter_context(shop.connect(autocommit=False)).execute(f"LOCK {','.join(tables)} IN SHARE MODE")
        eventually(lambda: not reads_the_locks())
    assert shop.value("SELECT count(*) FROM fresh") == 50


def insert_many(gate, values):
    rows = (raw.bind("", [b"%d" % value]) + raw.execute() for value in values)
    with gate.raw("clerk") as client:
        return codes(client.exchange(raw.parse("INSERT INTO counters VALUES (100 / $1::int, 0)"), *rows, raw.SYNC))


def test_each_row_of_an_executemany_is_in_the_ledger_and_replays(gate, shop, new_shop):
    copy = new_shop()
    copy.run(COUNTERS)
    assert insert_many(gate, range(1, 301)) == []
    rows = gate.ledger("--text", "INSERT")
    assert [row["parameters"] for row in rows] == [[str(value)] for value in range(1, 301)]
    assert {(row["outcome"], row["tag"]) for row in rows} == {("committed", "INSERT 0 1")}
    assert len({row["id"] for row in rows}) == 300 > 10 * len({row["id"].partition(".")[0] for row in rows})
    assert gate.ledger("--record", rows[-1]["id"]) == rows[-1:]
    gate.stop()
    gate.output("ledger", "verify")
    gate.output("replay", "--against", copy.url, "--commit")
    assert copy.rows("TABLE counters") == shop.rows("TABLE counters")


@pytest.mark.parametrize(
    ("values", "sqlstate", "outcomes"),
    [
        (range(1, 302), OVER_LIMIT, ["rolled_back"] * 301),
        (range(40, -40, -1), "22012", ["failed"] * 41),
    ],
)
def test_an_executemany_that_goes_wrong_keeps_nothing(gate, shop, values, sqlstate, outcomes):
    assert insert_many(gate, values) == [sqlstate]
    assert shop.value("SELECT count(*) FROM counters") == 20
    assert [row["outcome"] for row in gate.ledger("--text", "INSERT INTO")] == outcomes


def test_no_statement_in_a_pipeline_passes_for_a_repeat_of_another(gate, shop):
    prepared = {
        "": "INSERT INTO counters VALUES ($1::int, 0) RETURNING id",
        "wipe": "DELETE FROM counters WHERE id > 0",
        "end": "ROLLBACK",
        "open": "SET TRANSACTION READ WRITE",
    }
    chance = random.Random(0)

    def run(name):
        values = [b"1" * chance.randint(1, 4)] * (not name)
        return raw.bind(name, values) + raw.execute() * chance.choice([1] if name else [1, 2])

    with gate.raw("clerk") as client:
        client.exchange(*(raw.parse(sql, name) for name, sql in prepared.items()), raw.SYNC)
        for _ in range(60):
            ending = chance.choice([["end", "open", "wipe"], chance.choices(list(prepared), k=4)])
            client.exchange(*map(run, [""] * chance.randint(1, 4) + ending), raw.SYNC)
    assert shop.value("SELECT count(*) FROM counters WHERE id BETWEEN 2 AND 10") == 9
    ran = {(row["sql"].split()[0], row["tag"].split()[0]) for row in gate.ledger() if row["tag"]}
    assert ran == {(word, word) for word in ("INSERT", "DELETE", "ROLLBACK", "SET")}
