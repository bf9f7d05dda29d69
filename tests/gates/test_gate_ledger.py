"""Gate 3, end to end: what a session leaves in the ledger."""

import contextlib
import hashlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import raw
from support.gate_talk import NO_BUDGETS, both_protocols, errors, play, see_catalog, send
from support.waiting import eventually

POLICY = f"""
[agents.clerk]
budgets = {NO_BUDGETS}
thresholds = {{ select = 20, delete = 20 }}
side_effects = {{ audit_log = ["insert"] }}
[agents.clerk.tables]
customers = ["select", "delete"]
"order*" = ["select", "delete"]
scratch = ["select", "insert"]
scheduled_resets = ["insert"]

[agents.random]
budgets = {NO_BUDGETS}
thresholds = {{ insert = 12, update = 12, delete = 12 }}
tables = {{ "*" = ["select", "insert", "update", "delete"] }}
"""
# Triggers keep an account of every row change, in a way that rolls back with it and moves no row counter.
OBJECTS = """
CREATE TABLE parents (id int PRIMARY KEY, n int);
CREATE TABLE children (id serial, parent int REFERENCES parents ON DELETE CASCADE);
CREATE TABLE echoes (id int);
CREATE FUNCTION echo() RETURNS trigger LANGUAGE plpgsql
    AS 'BEGIN INSERT INTO echoes VALUES (OLD.id); RETURN NULL; END';
CREATE CONSTRAINT TRIGGER echo AFTER DELETE ON parents INITIALLY DEFERRED
    FOR EACH ROW EXECUTE FUNCTION echo();
CREATE FUNCTION account() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_notify('changes', concat_ws(' ', TG_TABLE_NAME, lower(TG_OP), gen_random_uuid()));
    RETURN NULL;
END $$;
""" + "".join(
    f"CREATE TRIGGER account AFTER INSERT OR UPDATE OR DELETE ON {table} FOR EACH ROW EXECUTE FUNCTION account();"
    for table in ("parents", "children", "echoes")
)
RANDOM_STATEMENTS = [
    "INSERT INTO parents SELECT generate_series({a}, {b}) ON CONFLICT DO NOTHING",
    "INSERT INTO parents SELECT generate_series({a}, {b}) ON CONFLICT (id) DO UPDATE SET n = 1",
    "INSERT INTO parents SELECT generate_series({a}, {b})",
    "INSERT INTO children (parent) SELECT id FROM parents WHERE id BETWEEN {a} AND {b}",
    "UPDATE parents SET n = 1 / ({b} - id) WHERE id >= {a}",
    "DELETE FROM parents WHERE id BETWEEN {a} AND {b}",
    "WITH d AS (DELETE FROM children WHERE parent = {a} RETURNING id) INSERT INTO echoes TABLE d",
    "MERGE INTO parents USING generate_series({a}, {b}) g ON id = g WHEN MATCHED THEN DELETE"
    " WHEN NOT MATCHED THEN INSERT VALUES (g)",
    "SELECT count(*) FROM parents",
    *("BEGIN", "BEGIN", "COMMIT", "COMMIT AND CHAIN", "ROLLBACK", "SET CONSTRAINTS ALL IMMEDIATE"),
    *("SAVEPOINT s", "SAVEPOINT t", "ROLLBACK TO s", "ROLLBACK TO t", "RELEASE s"),
]
statements = st.builds(
    lambda sql, a, more: sql.format(a=a, b=a + more),
    st.sampled_from(RANDOM_STATEMENTS),
    st.integers(1, 20),
    st.integers(0, 12),
)


@pytest.fixture(scope="module")
def gate(module_shop, start_module_gate):
    module_shop.run(OBJECTS)
    return start_module_gate(POLICY)


def last_session(gate):
    found = gate.ledger()
    return [row for row in found if row["connection"] == found[-1]["connection"]]


def events(gate, name):
    return [row for row in gate.ledger("--events") if row.get("event") == name]


def chain(gate):
    return b"".join(path.read_bytes() for path in (gate.state_dir / "ledger").rglob("*.jsonl"))


@both_protocols
@pytest.mark.parametrize(
    ("case", "outcomes"),
    [
        ("SELECT 1 | TABLE secrets | SELECT 1 / 0 | SELECT +", "read denied failed failed"),
        ("INSERT INTO scratch VALUES (1) | DELETE FROM orders", "committed rolled_back"),
        ("TABLE customers", "rolled_back"),
        ("INSERT INTO scratch VALUES (1 / 0)", "failed"),
        ("INSERT INTO scheduled_resets VALUES ('')", "rolled_back"),
        ("BEGIN | INSERT INTO scratch VALUES (1) | SELECT 1 | COMMIT", "read committed read committed"),
        ("BEGIN | INSERT INTO scratch VALUES (1) | ROLLBACK", "read rolled_back rolled_back"),
        (
            "BEGIN | INSERT INTO scratch VALUES (1) | TABLE secrets | COMMIT",
            "read rolled_back denied rolled_back",
        ),
        ("BEGIN | INSERT INTO scheduled_resets VALUES ('') | COMMIT", "read rolled_back rolled_back"),
        (
            "BEGIN | INSERT INTO scratch VALUES (1) | SAVEPOINT s"
            " | INSERT INTO scratch VALUES (2) | ROLLBACK TO s | END",
            "read committed read rolled_back read committed",
        ),
    ],
)
def test_each_statement_has_its_final_outcome(gate, case, outcomes, protocol):
    with gate.raw("clerk") as client:
        play(client, case, protocol)
        found = last_session(gate)
    assert " | ".join(row["sql"] for row in found) == case
    assert [row["outcome"] for row in found] == outcomes.split()


def test_reads_sent_back_to_back_are_each_recorded_with_their_result(start_gate):
    gate = start_gate(POLICY)
    kinds = [("read", 0, 1), ("read", 7, 1), ("read", 3, 1), ("failed", 1, 0), ("rolled_back", 21, 1)] * 40
    sent = [(f"SELECT 1 / {by} FROM generate_series(1, {rows})", outcome, rows) for outcome, rows, by in kinds]
    with gate.raw("clerk") as client:
        for sql, _, _ in sent:
            play(client, sql, "simple")
    found = [(row["sql"], row["outcome"], row["rows"]) for row in gate.ledger()]
    assert found == [(sql, outcome, rows * (outcome == "read")) for sql, outcome, rows in sent]


def test_a_connection_that_vanishes_has_rolled_back(gate):
    with gate.raw("clerk") as client:
        play(client, "BEGIN | INSERT INTO scratch VALUES (1)")
    eventually(lambda: gate.ledger()[-1]["outcome"] == "rolled_back")


def test_a_commit_is_recorded_in_full(gate, module_shop):
    sql = "DELETE FROM customers WHERE id = $1 /* why */"
    with gate.raw("clerk") as client:
        assert errors(client.exchange(raw.extended(sql, b"7"), raw.SYNC)) == []
    row = gate.ledger()[-1]
    expected = {
        "agent": "clerk",
        "sql": sql,
        "parameters": ["7"],
        "policy": hashlib.sha256(POLICY.encode()).hexdigest(),
        "outcome": "committed",
        "rule": "allowed",
        "tag": "DELETE 1",
        "delta": {
            "public.customers": {"delete": 1},
            "public.orders": {"delete": 4},
            "public.order_items": {"delete": 12},
        },
    }
    assert {key: row[key] for key in expected} == expected
    assert len(row["pre"]) == len(row["post"]) == 64
    assert row["pre"] != row["post"]
    assert row["micros"] > 0
    assert module_shop.value("SELECT pg_xact_status(%s::text::xid8)", [row["xid"]]) == "committed"
    assert events(gate, "login")[-1]["connection"] == row["connection"]


@pytest.mark.parametrize("sql", ["TABLE secrets", "DELETE FROM orders", "TABLE customers"])
def test_a_refusal_names_its_rule_and_its_record(gate, sql):
    with gate.raw("clerk") as client:
        (error,) = (reply.fields for reply in client.query(sql) if reply.kind == "E")
    (row,) = gate.ledger("--record", error["D"].split()[-1].removesuffix("."))
    assert (row["sql"], f"{row['reason']}. {error['H']}") == (sql, error["M"])
    assert f"rule {row['rule']};" in error["D"]
    assert error["H"]


@pytest.mark.parametrize(
    "sql",
    [
        "INSERT INTO scratch VALUES (1, '{}')",
        "SELECT E'\\'{}', $$ {} $$, U&'{}' -- {}",
        "SELECT 1 /* /* {} */ */",
        "SELECT '{}'::int",
        "SELECT '{}' FROM secrets",
        "SELECT '{}",
        "SELECT 1 '{}'",
        "SET application_name = '{}'",
        "SET client_encoding = '{}'",
        "SELECT set_config('{} x', '', false)",
        "SELECT 1 AS \"it's\", '{}'",
        "SELECT 'a'; SELECT '{}'",
    ],
)
def test_values_stay_out_of_the_chain(gate, sql):
    value = f"value{hashlib.md5(sql.encode()).hexdigest()}"
    with gate.raw("clerk") as client:
        client.query(sql.replace("{}", value))
        client.exchange(raw.extended("SELECT $1::int", value.encode()), raw.SYNC)
    written, bound = gate.ledger()[-2:]
    assert value in written["sql"]
    assert bound["parameters"] == [value]
    assert value.encode() not in chain(gate)


def test_a_failed_login_is_recorded_without_the_password(gate):
    with pytest.raises(psycopg.OperationalError):
        gate.connect("clerk", password="not-the-password")
    assert eventually(lambda: events(gate, "login_failed"))[-1]["agent"] == "clerk"
    assert b"not-the-password" not in chain(gate)


def test_drift_is_recorded(gate, module_shop):
    module_shop.run("ALTER TABLE secrets ADD COLUMN note text; GRANT SELECT ON secrets TO PUBLIC")
    (event,) = eventually(lambda: [row for row in events(gate, "schema") if row["facts"].get("drift")])
    assert event["facts"]["changes"] == [
        "public.secrets altered: column note added",
        "permissions of public.secrets changed",
    ]


def test_the_recorded_delta_is_the_true_change(gate, module_shop):
    listener = module_shop.connect()
    listener.execute("LISTEN changes")
    heard = []
    listener.add_notify_handler(lambda notice: heard.append(tuple(notice.payload.split()[:2])))
    true_changes = []

    @settings(max_examples=60, derandomize=True, deadline=None, database=None)
    @given(st.lists(st.tuples(statements, st.sampled_from(["simple", "extended"])), min_size=6, max_size=14))
    def run(conversation):
        for sql, protocol in [*conversation, ("COMMIT", "simple")]:
            send(client, sql, protocol)
            listener.execute("SELECT")
            if heard:
                true_changes.append(Counter(heard))
                heard.clear()

    with listener, gate.raw("random") as client:
        see_catalog(client)
        run()
    deltas = {row["verdict"]: row["delta"] for row in gate.ledger("--agent", "random", "--outcome", "committed")}
    recorded = [
        {(table.removeprefix("public."), op): n for table, counts in delta.items() for op, n in counts.items()}
        for delta in deltas.values()
        if delta
    ]
    assert recorded == true_changes
    assert len(recorded) > 30
    assert gate.ledger("--agent", "random", "--rule", "threshold.*")
    for change in true_changes:
        for operation in ("insert", "update", "delete"):
            assert sum(n for (_, op), n in change.items() if op == operation) <= 12


def test_a_policy_change_is_recorded_with_its_content(gate):
    changed = POLICY + "# edited\n"
    gate.rewrite_policy(changed)
    eventually(lambda: events(gate, "policy")[-1]["content"] == changed)
    gate.raw("clerk").query("SELECT 1")
    assert gate.ledger()[-1]["policy"] == events(gate, "policy")[-1]["facts"]["policy"]
    gate.rewrite_policy(POLICY)
    eventually(lambda: events(gate, "policy")[-1]["content"] == POLICY)
    gate.output("ledger", "verify")


@pytest.mark.parametrize("outcome", ["committed", "rolled_back"])
def test_a_crash_during_the_commit_is_settled_at_the_next_start(start_gate, shop, outcome):
    # A held cursor runs inside COMMIT, after the verdict: this one waits there for the owner's lock.
    shop.run(
        """CREATE FUNCTION wait_for_owner() RETURNS int LANGUAGE sql AS
            'SELECT pg_advisory_xact_lock(1); SELECT 1 / count(*) FROM secrets';
        CREATE VIEW order_wait AS SELECT wait_for_owner()"""
    )
    gate = start_gate(POLICY)
    client = gate.raw("clerk")
    with shop.connect() as owner:
        owner.execute("SELECT pg_advisory_lock(1)")
        case = "BEGIN | INSERT INTO scratch VALUES (1) | DECLARE c CURSOR WITH HOLD FOR TABLE order_wait"
        assert errors(play(client, case)) == []
        client.send(raw.query("COMMIT"))
        eventually(lambda: owner.execute("SELECT FROM pg_locks WHERE locktype = 'advisory' AND NOT granted").rowcount)
        gate.kill()
        if outcome == "rolled_back":
            owner.execute("DELETE FROM secrets")
    eventually(lambda: not shop.rows("SELECT FROM pg_locks WHERE relation = 'scratch'::regclass"))
    gate.start()
    assert shop.value("SELECT count(*) FROM scratch") == (outcome == "committed")
    assert [row["outcome"] for row in gate.ledger() if row["sql"].startswith("INSERT")] == [outcome]
    gate.output("ledger", "verify")


def test_after_a_crash_under_load_the_ledger_matches_the_table(start_gate, shop):
    gate = start_gate(POLICY)

    def insert_until_cut_off(client, first):
        with contextlib.suppress(ConnectionError):
            for number in range(first, first + 100_000):
                client.query(f"INSERT INTO scratch VALUES ({number})")

    with ThreadPoolExecutor(4) as pool:
        for index in range(4):
            pool.submit(insert_until_cut_off, gate.raw("clerk"), index * 100_000)
        eventually(lambda: shop.value("SELECT count(*) > 100 FROM scratch"))
        gate.kill()
    eventually(lambda: not shop.rows("SELECT FROM pg_locks WHERE relation = 'scratch'::regclass"))
    gate.start()
    found = gate.ledger()
    kept = {f"INSERT INTO scratch VALUES ({number})" for (number,) in shop.rows("SELECT id FROM scratch")}
    assert {row["sql"] for row in found if row["outcome"] == "committed"} == kept
    assert {row["outcome"] for row in found} <= {"committed", "rolled_back"}
    gate.output("ledger", "verify")
