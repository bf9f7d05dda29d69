"""The server must never run one statement under another's verdict."""

import socket

import pytest
from support import raw
from support.waiting import eventually

SYNC = raw.message("S")
POLICY = """
[agents.a]
tables = { tickets = ["select", "delete"], events = ["select", "update"], customers = ["select", "alter"] }
functions = ["opener", "pg_notify"]
thresholds = { select = 20, tables.events_2025 = { update = 2 } }
[agents.brief]
tables = { tickets = ["select", "delete"] }
timeouts = { transaction = "300ms" }
"""


@pytest.fixture(scope="module")
def gate(start_module_gate, module_shop):
    module_shop.run("""CREATE FUNCTION opener(k refcursor) RETURNS refcursor LANGUAGE plpgsql
        AS 'BEGIN OPEN k FOR SELECT id FROM tickets; RETURN k; END'""")
    return start_module_gate(POLICY)


def warmed(gate):
    client = gate.raw("a")
    for _ in range(2):
        client.exchange(raw.extended("SELECT 'a'"), SYNC)
    return client


def test_a_parse_that_cannot_be_read_does_not_lend_its_verdict_to_the_old_statement(gate):
    client = warmed(gate)
    client.exchange(raw.parse("SET statement_timeout = 0"), SYNC)
    assert raw.sqlstates(client.exchange(raw.extended("SELECT '\udcff'"), SYNC)) == ["22021"]
    client.exchange(raw.bind(), raw.execute(), SYNC)
    assert client.query("SHOW statement_timeout")[1].values == [b"30s"]


def test_the_unnamed_statement_outlives_an_error_at_run_time(gate):
    client = gate.raw("a")
    for divisor in (b"1", b"1", b"0"):
        client.exchange(raw.extended("SELECT 6 / $1::int", divisor), SYNC)
    assert raw.kinds(client.exchange(raw.bind(parameters=[b"2"]), raw.execute(), SYNC)) == "2DCZ"


@pytest.mark.parametrize(
    "setup",
    [
        "BEGIN; SAVEPOINT s; DECLARE k CURSOR FOR SELECT oid FROM pg_class; ROLLBACK TO s",
        "BEGIN; DECLARE k CURSOR WITH HOLD FOR SELECT oid FROM pg_class; ROLLBACK; BEGIN",
    ],
)
def test_a_cursor_that_was_rolled_back_loses_its_verdict(gate, setup):
    client = gate.raw("a")
    assert raw.sqlstates(client.query(f"{setup}; SELECT opener('k')")) == []
    assert raw.sqlstates(client.query("FETCH ALL k")) == ["54000"]


def test_a_setting_cannot_be_sent_as_a_number(gate):
    parse = raw.parse("SELECT set_config('work_mem', $1::text, false)", types=[23])
    replies = gate.raw("a").exchange(parse, raw.bind(parameters=[b"9999"]), raw.execute(), SYNC)
    assert raw.sqlstates(replies) == ["42501"]


def test_rows_that_leave_a_partition_count_against_its_limit(gate):
    assert raw.sqlstates(gate.raw("a").query("UPDATE events SET year = 2026 WHERE id <= 3")) == ["54000"]


@pytest.mark.parametrize("sql", ["NOTIFY news", "SELECT setval('customers_id_seq', 50)"])
def test_what_no_counter_shows_is_recorded_as_a_commit(gate, sql):
    assert raw.sqlstates(gate.raw("a").query(sql)) == []
    assert [row["outcome"] for row in gate.ledger() if row["sql"] == sql] == ["committed"]


def test_a_client_that_has_stopped_sending_gets_its_replies(gate):
    client = gate.raw("a")
    client.send(raw.query("SELECT 1"))
    client.socket.shutdown(socket.SHUT_WR)
    assert raw.kinds(client.read_to_end()) == "TDCZ"


def test_staying_busy_does_not_keep_a_write_lock_for_ever(gate):
    client = gate.raw("brief")
    client.query("BEGIN; LOCK tickets IN EXCLUSIVE MODE")

    def is_ended():
        client.send(raw.query(";"))
        return raw.sqlstates(client.read_until("ZE")) == ["25P04"]

    eventually(is_ended)


@pytest.mark.parametrize(
    ("sql", "again"),
    [
        ("INSERT INTO public.sink TABLE source RETURNING *", True),
        ("COPY source TO STDOUT", False),
        ("COPY (TABLE source) TO STDOUT", False),
        ("TRUNCATE source", False),
        ("DROP TABLE source", False),
        ("LOCK source", False),
    ],
)
def test_a_path_set_between_bind_and_execute_reaches_no_other_table(start_gate, shop, sql, again):
    shop.run("""CREATE SCHEMA other; CREATE TABLE other.source AS SELECT 'CANARY' AS v;
        CREATE TABLE source AS SELECT 'plain' AS v; CREATE TABLE sink (v text)""")
    policy = 'agents.a.tables = { "public.*" = ["select", "insert", "delete", "truncate", "drop"] }'
    client = start_gate(policy).raw("a")
    client.query("BEGIN")
    client.exchange(raw.parse(sql, "w"), raw.parse("SET search_path = other, public", "s"), SYNC)
    bound_early = [raw.bind("s", portal="p"), raw.bind("w"), raw.execute("p"), raw.execute()]
    replies = client.exchange(*bound_early, *[raw.bind("w"), raw.execute()] * again, SYNC)
    assert raw.sqlstates(replies) == ["42501" if again else "0A000"]
    assert not any(b"CANARY" in reply.body for reply in replies)


def test_executing_a_cursor_adds_to_its_total(gate):
    client = gate.raw("a")
    client.query("BEGIN; DECLARE c CURSOR FOR TABLE tickets")
    replies = client.exchange(*[raw.execute("c", 10)] * 3, SYNC)
    assert (raw.kinds(replies).count("D"), raw.sqlstates(replies)) == (20, ["54000"])


@pytest.mark.parametrize("then", ["SELECT 1", "CREATE TEMP TABLE w (other text)"])
def test_a_held_cursor_outlives_its_table(start_gate, then):
    client = start_gate('agents.a.tables."pg_temp.*" = ["create", "select"]').raw("a")
    declare = "DECLARE c CURSOR WITH HOLD FOR TABLE w"
    client.query(f"BEGIN; CREATE TEMP TABLE w ON COMMIT DROP AS SELECT 1; {declare}; COMMIT; {then}")
    assert raw.kinds(client.query("FETCH 1 FROM c")) == "TDCZ"


@pytest.mark.parametrize("scan", ["", 'agents.a.scan.redact = "card"'])
def test_describing_a_fetch_from_a_closed_cursor_does_not_crash_the_server(start_gate, scan):
    client = start_gate(f'agents.a.tables.customers = ["select"]\n{scan}').raw("a")
    for request in (
        raw.describe("S", "fetch"),
        raw.describe("P", "fetch"),
        raw.describe("S", "execute"),
        raw.describe("P", "outer"),
        raw.execute("fetch"),
    ):
        client.query("DEALLOCATE ALL; BEGIN; DECLARE c CURSOR FOR SELECT 1")
        inner = (
            raw.parse("FETCH c", "fetch"),
            raw.bind("fetch", portal="fetch"),
            raw.parse('EXECUTE "fetch"', "execute"),
        )
        outer = raw.parse('FETCH "fetch"'), raw.bind(portal="outer")
        assert raw.sqlstates(client.exchange(*inner, *outer, raw.describe("S", "fetch"), SYNC)) == []
        client.query("CLOSE c")
        assert raw.sqlstates(client.exchange(request, SYNC)) in (["34000"], ["42501"], ["0A000"])
        assert raw.kinds(client.query("ROLLBACK; SELECT 1")) == "CTDCZ"
        assert raw.kinds(client.exchange(raw.parse('EXECUTE "fetch"'), SYNC)) == "1Z"


@pytest.mark.parametrize(
    ("make", "run", "drop"),
    [("DECLARE c CURSOR FOR", "FETCH c", "CLOSE c"), ("PREPARE c AS", "EXECUTE c", "DEALLOCATE c")],
)
def test_a_portal_cannot_read_other_rows_as_those_that_it_was_bound_to(gate, make, run, drop):
    client = gate.raw("a")
    client.query(f"BEGIN; {make} SELECT 'a'::text")
    client.exchange(raw.parse(run), raw.bind(portal="o"), SYNC)
    client.query(f"{drop}; {make} SELECT 2147483644::int4")
    assert raw.sqlstates(client.exchange(raw.execute("o"), SYNC)) == ["0A000"]


def test_an_execute_that_the_server_skipped_has_not_run(start_gate):
    client = start_gate('agents.a = { tables.scratch = ["select", "delete"], scan.redact = "card" }').raw("a")
    client.query("SET DateStyle = 'ISO, DMY'; PREPARE p AS SELECT '13/1/2020'::date::text")
    client.query("BEGIN")
    client.exchange(raw.parse("EXECUTE p"), raw.bind(portal="f"), SYNC)
    client.query("SAVEPOINT s; SET DateStyle = 'ISO, MDY'; DISCARD PLANS")
    assert raw.sqlstates(client.exchange(raw.execute("f"), SYNC)) == ["22008"]  # from the gate's own Describe
    client.query("ROLLBACK TO s; DEALLOCATE p")
    replies = client.exchange(raw.parse("DELETE FROM scratch", "p"), raw.execute("f"), SYNC)
    assert raw.sqlstates(replies) == ["0A000"]


def test_a_failed_bind_does_not_bring_back_the_portal_before_it(start_gate, shop):
    client = start_gate('agents.a.tables.scratch = ["select", "insert"]').raw("a")
    client.query("SET sqlgate.dry_run = on; BEGIN; INSERT INTO scratch (id) VALUES (777); SAVEPOINT s")
    client.exchange(raw.parse("ROLLBACK"), raw.bind(), raw.parse("SELECT 1 / 0"), raw.bind(), SYNC)
    replies = client.exchange(raw.execute(), raw.extended("ROLLBACK TO s"), raw.extended("COMMIT"), SYNC)
    assert (raw.sqlstates(replies), replies[-1].body) == (["34000"], b"E")
    assert shop.value("SELECT count(*) FROM scratch WHERE id = 777") == 0


@pytest.mark.parametrize("ending", ["ROLLBACK", "COMMIT"])
@pytest.mark.parametrize("then", ["SELECT 1", "SELECT 1 / 0", "SAVEPOINT t", "SAVEPOINT t; SELECT 1 / 0"])
def test_a_chain_takes_the_mode_that_it_would_on_a_direct_connection(gate, module_shop, then, ending):
    def mode(client):
        with client:
            client.query(f"BEGIN; SAVEPOINT s; SET TRANSACTION READ ONLY; {then}")
            client.query(f"{ending} AND CHAIN")
            return client.query("SHOW transaction_read_only")[1].values

    assert mode(gate.raw("a")) == mode(raw.RawClient.connect(module_shop.url))


@pytest.mark.parametrize("in_block", [False, True])
@pytest.mark.parametrize("order", [1, -1])
def test_a_held_cursor_does_not_outlive_a_failed_commit_without_its_verdict(gate, in_block, order):
    client, queries = gate.raw("a"), ["TABLE tickets", "SELECT 1 / (g - 2) FROM generate_series(1, 3) g"][::order]
    declared = [f"DECLARE {name} CURSOR WITH HOLD FOR {query}" for name, query in zip("cd", queries, strict=True)]
    script = ["BEGIN", *declared, "COMMIT"] if in_block else declared
    assert raw.sqlstates(client.exchange(*map(raw.extended, script), SYNC)) == ["22012"]
    assert [raw.sqlstates(client.query(f"FETCH 1 {name}")) for name in "cd"] == [["34000"]] * 2


def test_a_malformed_execute_commits_nothing(gate):
    with gate.raw("a") as client:
        client.query("BEGIN")
        replies = client.exchange(raw.parse("COMMIT"), raw.bind(), raw.message("E", bytes(3)), SYNC)
    assert (raw.sqlstates(replies), replies[-1].body) == (["08P01"], b"E")


def test_a_cursor_does_not_go_on_past_the_rows_of_a_refused_fetch(gate):
    client = gate.raw("a")
    client.query("DECLARE c CURSOR WITH HOLD FOR TABLE tickets")
    assert [raw.sqlstates(client.query(f"FETCH {rows} c")) for rows in (26, 1)] == [["54000"], ["0A000"]]


def test_an_unnamed_statement_that_a_failed_parse_dropped_is_not_prepared_again(start_gate):
    client = start_gate('agents.a.tables = { tickets = ["select"], "pg_temp.*" = ["create", "select"] }').raw("a")
    client.exchange(
        raw.parse("CREATE TEMP TABLE tickets (id int)", "shadow"), raw.parse("SELECT FROM tickets LIMIT 1"), SYNC
    )
    client.exchange(raw.parse("SELECT 'x'::int"), SYNC)
    assert raw.sqlstates(client.exchange(raw.bind("shadow"), raw.execute(), SYNC)) == []
    assert raw.sqlstates(client.exchange(raw.bind(), raw.execute(), SYNC)) == ["26000"]


def test_an_unnamed_statement_from_the_fast_path_keeps_its_columns(start_gate, shop):
    answers = {"ADD c int": ["0A000"], "RENAME a TO c": ["42703"], "DROP a": ["42703"], "ALTER b SET DEFAULT ''": []}
    shop.run(";".join(f"CREATE TABLE pair{n} AS SELECT 'shown' AS a, 'CANARY' AS b" for n in range(len(answers))))
    gate = start_gate('agents.a = { tables."pair*" = "select", masks."pair*.b" = "redact" }')
    client, other = gate.raw("a"), gate.raw("a")
    for n, (migration, answer) in enumerate(answers.items()):
        for _ in range(3):
            client.exchange(raw.extended(f"TABLE pair{n}"), SYNC)
        shop.run(f"ALTER TABLE pair{n} {migration}")
        other.query("SELECT FROM pg_class LIMIT 0")  # which has the gate check its catalog
        replies = client.exchange(raw.bind(), raw.execute(), SYNC)
        assert raw.sqlstates(replies) == answer
        assert [reply.values for reply in replies if reply.kind == "D"] == [[b"shown", b"[REDACTED]"]] * (not answer)


NOTES = """CREATE TABLE notes (id int PRIMARY KEY, body text); INSERT INTO notes VALUES (1, 'one');
CREATE SCHEMA other; CREATE TABLE other.notes AS SELECT 2 AS id, 'two' AS body, 'CANARY' AS ssn"""
NOTES_POLICY = """[agents.a]
tables = { "*.notes" = ["select", "update"], "pg_temp.*" = ["create", "drop", "select", "update"] }
masks."other.notes.ssn" = "redact"
"""
TEMPORARY = "CREATE TEMP TABLE notes AS SELECT 3 AS id, 'three' AS body"
PREPARE = "PREPARE p AS UPDATE notes SET body = 'x' WHERE id > 0"


def test_execute_takes_its_columns_from_the_statement_as_it_is_prepared_again(start_gate, shop):
    """The gate's hidden columns differ with a table's key, and a temporary table gets none."""
    shop.run(NOTES)
    gate = start_gate(NOTES_POLICY)
    for before, rows in [
        ([f"{PREPARE} RETURNING id", "SET search_path = other"], [[b"2"]]),
        ([f"{PREPARE} RETURNING id", TEMPORARY], [[b"3"]]),
        ([TEMPORARY, f"{PREPARE} RETURNING id", "DROP TABLE notes"], [[b"1"]]),
        ([TEMPORARY, PREPARE, "DROP TABLE notes"], []),
    ]:
        client = gate.raw("a")
        assert not [code for sql in before for code in raw.sqlstates(client.query(sql))]
        steps = raw.parse("EXECUTE p"), raw.describe("S"), raw.bind(), raw.describe("P"), raw.execute(), SYNC
        replies = client.exchange(*steps)
        assert [reply.values for reply in replies if reply.kind == "D"] == rows
        assert [reply.body[:2] for reply in replies if reply.kind == "T"] == [b"\0\1"] * 2 * len(rows)
        assert [reply.body for reply in replies if reply.kind == "C"] == [b"UPDATE 1\0"]


def test_a_bound_execute_is_refused_once_its_statement_has_been_prepared_again(start_gate, shop):
    shop.run(NOTES)
    client = start_gate(NOTES_POLICY).raw("a")
    client.query(f"BEGIN; {PREPARE} RETURNING id")
    client.exchange(raw.parse("EXECUTE p"), raw.bind(portal="bound"), SYNC)
    client.query(TEMPORARY)
    replies = client.exchange(raw.execute("bound"), SYNC)
    assert (raw.kinds(replies), raw.sqlstates(replies)) == ("EZ", ["0A000"])


@pytest.mark.parametrize(
    ("before", "after"),
    [([], [TEMPORARY]), ([TEMPORARY], ["DROP TABLE notes"]), ([], ["DEALLOCATE p", "PREPARE p AS SELECT 1"])],
)
def test_a_kept_execute_is_described_as_it_was_parsed(start_gate, shop, before, after):
    shop.run(NOTES)
    client = start_gate(NOTES_POLICY).raw("a")
    for sql in (*before, f"{PREPARE} RETURNING id"):
        client.query(sql)
    client.exchange(raw.parse("EXECUTE p", "s"), SYNC)
    assert not [code for sql in after for code in raw.sqlstates(client.query(sql))]
    assert [reply.body[:2] for reply in client.exchange(raw.describe("S", "s"), SYNC) if reply.kind == "T"] == [b"\0\1"]


def test_a_parse_that_fails_as_its_statement_is_prepared_again_drops_the_unnamed_one(start_gate, shop):
    shop.run(NOTES)
    client = start_gate(NOTES_POLICY).raw("a")
    client.query("PREPARE p AS SELECT body FROM notes; CREATE TEMP TABLE notes (id int)")
    client.exchange(raw.parse("UPDATE public.notes SET body = 'x' WHERE id = 1"), SYNC)
    assert raw.sqlstates(client.exchange(raw.parse("EXECUTE p"), SYNC)) == ["42703"]
    assert raw.sqlstates(client.exchange(raw.bind(), raw.execute(), SYNC)) == ["26000"]


def test_a_function_that_fetches_from_a_writes_portal_finds_no_hidden_value(start_gate, shop):
    shop.run(f"""{NOTES}; INSERT INTO other.notes TABLE other.notes;
        CREATE FUNCTION next_row(c refcursor) RETURNS text LANGUAGE plpgsql
        AS 'DECLARE r record; BEGIN FETCH c INTO r; RETURN r; END'""")
    client = start_gate(NOTES_POLICY + 'functions = ["next_row"]').raw("a")
    client.query("BEGIN")
    client.exchange(
        raw.parse("UPDATE other.notes SET body = 'x' WHERE id > 0 RETURNING id"), raw.bind(portal="w"), SYNC
    )
    client.exchange(raw.execute("w", 1), SYNC)
    replies = client.query("SELECT next_row('w')")
    assert (raw.kinds(replies), "CANARY" in str(replies)) == ("TDCZ", False)


@pytest.mark.parametrize("sql", ["UPDATE notes SET body = 'x' WHERE id > 0 RETURNING id", "EXECUTE p"])
def test_a_function_cannot_run_a_write_that_is_only_bound(start_gate, shop, sql):
    shop.run(f"""{NOTES}; CREATE FUNCTION peek(c refcursor) RETURNS text STABLE LANGUAGE plpgsql
        AS 'DECLARE r record; BEGIN FETCH c INTO r; RETURN r; END'""")
    client = start_gate(NOTES_POLICY + 'functions = ["peek"]').raw("a")
    client.query(f"{PREPARE} RETURNING id; BEGIN")
    client.exchange(raw.parse(sql), raw.bind(portal="w"), SYNC)
    assert raw.sqlstates(client.query("SAVEPOINT s; SELECT peek('w')")) == ["0A000"]
    client.query("ROLLBACK TO s")
    assert raw.sqlstates(client.exchange(raw.execute("w"), SYNC) + client.query("SELECT peek('w')")) == []
