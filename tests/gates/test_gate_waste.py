"""Ids and space that no commit accounts for are bounded per window, however the transactions end."""

import contextlib

import psycopg
import pytest
from support import raw
from support.waiting import eventually

SCHEMA = """
CREATE TABLE sink (id serial, n int CHECK (n <> 9000), tag int UNIQUE);
CREATE TABLE stock (id serial, n int PRIMARY KEY); INSERT INTO stock (n) SELECT generate_series(1, 30000);
CREATE TABLE cached (id int GENERATED ALWAYS AS IDENTITY (CACHE 100), n int UNIQUE);
CREATE TABLE late (id serial, n int UNIQUE DEFERRABLE INITIALLY DEFERRED);
CREATE FUNCTION fill() RETURNS void LANGUAGE sql AS 'INSERT INTO sink (n) SELECT 1 FROM generate_series(1, 9000)';
INSERT INTO sink (tag) VALUES (1)
"""
POLICY = """
[agents.a]
tables = { "s*k" = ["select", "insert", "update"], late = ["insert"], cached = ["insert"] }
functions = ["fill"]
budgets.insert = 1000
review.insert = 1500

[agents.unreviewed]
tables.sink = ["insert"]
budgets.insert = 1000
"""
ROWS, IDS = 75_000, 3000
DRAW = "SELECT max(nextval('sink_id_seq')) FROM generate_series(1, 900)"
FAILING_DRAW = "SELECT nextval('sink_id_seq') / (900 - g) FROM generate_series(1, 900) g"
FILL = "INSERT INTO sink (n) SELECT 1 FROM generate_series(1, {})".format
FAILING_FILL = "INSERT INTO sink (n) SELECT generate_series(1, 9000)"


@pytest.fixture(scope="module")
def shared_gate(module_shop, start_module_gate):
    module_shop.run(SCHEMA)
    return start_module_gate(POLICY)


@pytest.fixture
def gate(shared_gate):
    shared_gate.output("budget", "reset", "a", "insert")
    return shared_gate


@pytest.fixture
def burnt(module_shop):
    def drawn():
        return module_shop.value("SELECT sum(last_value) FROM pg_sequences")

    start = drawn()
    return lambda: drawn() - start


def is_used_up(client, *statements):
    return any(b"used up the allowance" in reply.body for sql in statements for reply in client.query(sql))


@pytest.mark.parametrize(
    ("opening", "loop", "allowed"),
    [
        ("", [DRAW], IDS),
        ("", [FAILING_DRAW], IDS),
        ("", ["BEGIN", DRAW, "ROLLBACK"], IDS),
        ("", [DRAW, "BEGIN", "SELECT FROM sink LIMIT 1", "ROLLBACK"], IDS),
        ("", ["BEGIN", "UPDATE stock SET id = DEFAULT WHERE n <= 90", "ROLLBACK"], IDS),
        ("BEGIN", [DRAW, "COMMIT AND CHAIN"], IDS),
        ("BEGIN", [DRAW, "RESET ALL"], IDS),
        ("BEGIN; SAVEPOINT s", [FAILING_DRAW, "ROLLBACK TO s"], IDS),
        (f"PREPARE p AS {DRAW}", ["EXECUTE p"], IDS),
        ("", [FILL(9000)], ROWS),
        ("", [FILL(300_000)], ROWS),
        ("", [FAILING_FILL], ROWS),
        ("", ["BEGIN", FAILING_FILL, "ROLLBACK"], ROWS),
        ("", ["BEGIN", FILL(1500), "ROLLBACK"], ROWS),
        ("BEGIN; SAVEPOINT s", [FILL(1500), "ROLLBACK TO s"], ROWS),
        ("SET sqlgate.dry_run = on", [FILL(1500)], ROWS),
        ("", ["INSERT INTO late (n) SELECT g / 2 FROM generate_series(1, 9000) g"], ROWS),
        ("", ["INSERT INTO sink (tag) SELECT 1 FROM generate_series(1, 9000) ON CONFLICT DO NOTHING"], ROWS),
        ("", ["SELECT fill()"], ROWS),
    ],
)
def test_a_loop_ends_at_the_allowance(gate, burnt, opening, loop, allowed):
    with gate.raw("a") as client:
        client.query(opening)
        assert any(is_used_up(client, *loop) for _ in range(60))
    assert allowed <= burnt() <= allowed * 1.4


def test_so_does_one_whose_inserts_go_by_their_command_tags(gate, burnt):
    listed = "INSERT INTO sink (n) VALUES " + ",".join(["(1)"] * 500)
    with gate.raw("unreviewed") as client:
        assert any(is_used_up(client, "BEGIN", listed, listed, "ROLLBACK") for _ in range(60))
    assert burnt() == 50_000


def test_so_does_one_that_hangs_up_before_it_is_measured(gate, burnt):
    def hang_up():
        with gate.raw("a") as client:
            client.query("BEGIN")
            if is_used_up(client, "SELECT nextval('sink_id_seq')"):
                return True
            client.send(raw.parse(DRAW), raw.bind(), raw.execute(), raw.message("X"))
        return False

    eventually(hang_up)
    assert burnt() < 3 * IDS


def test_prefetched_ids_cost_nothing_of_the_insert_budget(gate):
    agent = gate.connect("a")
    for _ in range(10):
        ids = agent.execute("SELECT nextval('sink_id_seq') FROM generate_series(1, 100)").fetchall()
        agent.execute("INSERT INTO sink (id) SELECT unnest(%s::int[])", [[each for (each,) in ids]])


def test_rollbacks_and_errors_cost_only_what_they_used(gate):
    for _ in range(10):
        with gate.connect("a", autocommit=False) as agent, contextlib.closing(agent):
            agent.execute("INSERT INTO sink (id) SELECT nextval('sink_id_seq') FROM generate_series(1, 900)")
            with pytest.raises(psycopg.errors.UniqueViolation):
                agent.execute("INSERT INTO sink (tag) SELECT 1 FROM generate_series(1, 9000)")
            assert agent.info.transaction_status == psycopg.pq.TransactionStatus.INERROR
    client = gate.raw("a")
    assert raw.sqlstates(client.query(FILL(300_000))) == ["54000"]
    assert raw.sqlstates(client.query(f"{DRAW}; {FILL(1000)}")) == []


def test_an_approval_or_a_token_is_not_refused_for_waste(gate):
    client = gate.raw("a")
    assert any(is_used_up(client, FILL(1500)) for _ in range(60))
    gate.output("review", "approve", gate.output("review", "list", "--json").split('"')[3])
    assert raw.sqlstates(client.query(FILL(1500))) == []
    assert any(is_used_up(client, DRAW) for _ in range(60))
    token = gate.output("token", "mint", "a", "--operation", "insert", "--table", "sink", "--rows", 9000).strip()
    for sql in (f"SET sqlgate.token = '{token}'", *[DRAW] * 10, FILL(9000), DRAW):
        assert raw.sqlstates(client.query(sql)) == []


@pytest.mark.parametrize(
    ("sql", "is_stopped"),
    [
        ("INSERT INTO stock SELECT g, g FROM generate_series(1, 30005) g ON CONFLICT DO NOTHING", False),
        ("INSERT INTO stock TABLE stock ON CONFLICT (n) DO UPDATE SET id = 0 WHERE stock.n = 7", False),
        ("INSERT INTO stock SELECT g, g FROM generate_series(1, 300000) g ON CONFLICT DO NOTHING", True),
        ("INSERT INTO stock TABLE stock ON CONFLICT (n) DO UPDATE SET id = 0", True),
        ("INSERT INTO stock (n) SELECT n FROM stock ON CONFLICT DO NOTHING", True),
        ("INSERT INTO cached (n) SELECT 1 FROM stock ON CONFLICT DO NOTHING", True),
    ],
)
def test_a_row_that_is_skipped_counts_only_if_it_took_an_id(gate, sql, is_stopped):
    errors = [reply.fields["M"] for reply in gate.raw("a").query(sql) if reply.kind == "E"]
    assert ["try to insert more than 15000 rows" in error for error in errors] == [True] * is_stopped


def test_replay_agrees(gate):
    client = gate.raw("a")
    assert any(is_used_up(client, DRAW) for _ in range(60))
    assert gate.ledger()[-1]["rule"] == "budget.insert"
    assert gate.output("replay", "--policy", gate.config, "--json") == ""
