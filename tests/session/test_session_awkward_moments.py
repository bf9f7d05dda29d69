"""Errors, refusals and changes of encoding that fall between a verdict and its use."""

import psutil
import psycopg
import pytest
from support import raw
from support.raw import SYNC, bind, describe, execute, extended, parse, sqlstates
from support.waiting import eventually

SCHEMA = """
CREATE SCHEMA one; CREATE TABLE one.t AS SELECT 'one' AS v, n FROM generate_series(1, 3) n;
CREATE SCHEMA two; CREATE TABLE two.t AS SELECT 'two' AS v, n FROM generate_series(1, 30) n;
CREATE TABLE log (n int UNIQUE DEFERRABLE INITIALLY DEFERRED)
"""
POLICY = """
roles.all.tables = { "*.t" = ["select", "update"], log = ["insert"] }
agents.a = { roles = "all", thresholds.update = 40 }
agents.brief = { roles = "all", thresholds.select = 10 }
"""


@pytest.fixture(scope="module")
def gate(module_shop, start_module_gate):
    module_shop.run(SCHEMA)
    return start_module_gate(POLICY)


def rows(replies):
    return [reply.values for reply in replies if reply.kind == "D"]


def succeed(client, *statements, codec="utf-8"):
    for sql in statements:
        replies = client.exchange(raw.message("Q", sql.encode(codec) + b"\0"))
        assert sqlstates(replies) == [], sql
    return replies


def test_a_parse_that_fails_while_the_catalog_is_checked(gate):
    agent = gate.connect("a")
    for _ in range(10):
        agent.execute("SELECT %s::int", [1])
        with pytest.raises(psycopg.errors.UndefinedFunction):
            agent.execute("SELECT relname FROM pg_class WHERE relname = %s", [1])


def test_preparing_again_spells_the_name_in_the_clients_encoding(gate):
    client = gate.raw("a", client_encoding="LATIN1", search_path="one")
    succeed(client, 'PREPARE "é" AS TABLE t', 'PREPARE "Ã©" AS SELECT 1', "SET search_path = two", codec="latin1")
    assert [rows(succeed(client, f'EXECUTE "{name}"', codec="latin1"))[0][0] for name in ("é", "Ã©")] == [b"two", b"1"]


def test_a_savepoint_that_the_new_encoding_cannot_spell_is_committed(gate):
    succeed(gate.raw("a"), "BEGIN", 'SAVEPOINT "日本"', "INSERT INTO log VALUES (1)", "SET NAMES 'LATIN1'", "COMMIT")


def test_a_path_that_the_encoding_cannot_spell_ends_the_session(gate):
    client = gate.raw("a")
    succeed(client, 'SET search_path = "日本", public')
    client.send(raw.query("SET NAMES 'LATIN1'"))
    assert (client.read_to_end()[-1].fields["S"], gate.process.poll()) == ("FATAL", None)


@pytest.mark.parametrize("runs", [1, 3], ids=["new", "decoded"])
def test_the_unnamed_statement_is_prepared_again(gate, runs):
    client = gate.raw("a", search_path="one")
    client.exchange(parse("SET search_path = two", "set"), SYNC)
    for _ in range(runs):
        client.exchange(extended(f"SELECT v AS v{runs} FROM t WHERE n = 1"), SYNC)
    client.exchange(bind("set"), execute(), SYNC)
    assert rows(client.exchange(bind(), execute(), SYNC)) == [[b"two"]]


def test_a_suspended_write_is_counted_once(gate):
    client = gate.raw("a")
    client.query("BEGIN")
    client.exchange(parse("UPDATE two.t SET v = v WHERE n > 0 RETURNING n"), bind(portal="p"), execute("p", 1), SYNC)
    assert len(rows(client.exchange(execute("p"), SYNC))) == 29
    succeed(client, "COMMIT")


@pytest.mark.parametrize("leave", ["ROLLBACK TO a", "RELEASE a"])
def test_a_chain_takes_the_mode_that_a_savepoint_restored(gate, leave):
    steps = ["BEGIN", "SAVEPOINT a", "SET TRANSACTION READ ONLY", leave, "COMMIT AND CHAIN"]
    succeed(gate.raw("a"), *steps, "INSERT INTO log VALUES (2)", "ROLLBACK")


def test_a_write_may_follow_a_held_cursors_execute(gate):
    client = gate.raw("a")
    client.query("DECLARE c CURSOR WITH HOLD FOR TABLE one.t")
    assert sqlstates(client.exchange(execute("c", 1), extended("INSERT INTO log VALUES (3)"), SYNC)) == []


def test_a_portal_loses_no_rows_behind_a_refusal(gate):
    client = gate.raw("brief")
    client.query("BEGIN")
    client.exchange(parse("SELECT n FROM one.t ORDER BY n"), bind(portal="p"), parse("TABLE two.t", "big"), SYNC)
    client.query("SAVEPOINT s")
    assert sqlstates(client.exchange(bind("big"), execute(), execute("p", 2), SYNC)) == ["54000"]
    client.query("ROLLBACK TO s")
    assert rows(client.exchange(execute("p"), SYNC)) == [[b"1"], [b"2"], [b"3"]]


def test_descriptions_behind_an_unjudged_write_are_bounded(gate):
    client, process = gate.raw("a"), psutil.Process(gate.process.pid)
    client.exchange(parse("SELECT " + ", ".join(f"1 AS {'c' * 55}{n}" for n in range(600)), "wide"), SYNC)
    before = process.memory_info().rss
    replies = client.exchange(extended("INSERT INTO log VALUES (4)"), describe("S", "wide") * 3000, SYNC)
    assert sqlstates(replies) == ["54000"]
    assert process.memory_info().rss - before < 80 << 20


def test_a_commit_that_fails_is_recorded(gate):
    client = gate.raw("a")
    succeed(client, "BEGIN", "INSERT INTO log VALUES (5), (5)")
    assert sqlstates(client.query("COMMIT")) == ["23505"]
    assert [(row["sql"], row["outcome"], row["sqlstate"]) for row in gate.ledger()][-1] == ("COMMIT", "failed", "23505")


@pytest.mark.parametrize(
    ("request_of", "how"),
    [(raw.query, "frozen"), (lambda sql: extended(sql) + SYNC, "frozen"), (raw.query, "removed")],
    ids=["simple", "extended", "removed"],
)
def test_a_freeze_during_commit_waits_for_its_answer(start_gate, shop, request_of, how):
    # Only COMMIT itself fills a held cursor, so this one waits there for the owner's lock, or for the gate's cancel.
    shop.run("""CREATE FUNCTION wait() RETURNS void STABLE LANGUAGE plpgsql
        AS 'BEGIN PERFORM pg_advisory_xact_lock_shared(7); EXCEPTION WHEN query_canceled THEN END'""")
    gate = start_gate('agents.a = { tables.tickets = ["select", "delete"], functions = ["wait"] }')
    client, idle = gate.raw("a"), gate.raw("a")
    succeed(client, "BEGIN", "SET LOCAL work_mem = '8MB'", "DELETE FROM tickets WHERE id = 1")
    succeed(client, "DECLARE c CURSOR WITH HOLD FOR SELECT wait()")
    with shop.connect() as owner:
        owner.execute("SELECT pg_advisory_lock(7)")
        client.send(request_of("COMMIT"), raw.query("DELETE FROM tickets WHERE id = 2"))
        eventually(lambda: shop.value("SELECT count(*) FROM pg_locks WHERE NOT granted"))
        if how == "frozen":
            gate.output("agent", "freeze", "a")
        else:
            gate.rewrite_policy("[agents.b]")
        assert sqlstates(idle.read_to_end()) == ["28000"]
        replies = client.read_to_end()
    assert (raw.kinds(replies).lstrip("12"), sqlstates(replies)) == ("CZE", ["28000"])
    assert shop.value("SELECT count(*) FROM tickets") == 299


def test_a_freeze_cancels_a_commit_that_the_agent_has_made_slow(start_gate, shop):
    gate = start_gate('agents.a.tables.tickets = ["select", "delete"]')
    client, slow = gate.raw("a"), "SELECT count(*) FROM (SELECT generate_series(1, 1e12)) AS endless"
    succeed(client, "BEGIN", "DELETE FROM tickets WHERE id = 1", f"DECLARE c CURSOR WITH HOLD FOR {slow}")
    client.send(raw.query("COMMIT"))
    eventually(lambda: shop.value("SELECT count(*) FROM pg_stat_activity WHERE query = 'COMMIT' AND state = 'active'"))
    gate.output("agent", "freeze", "a")
    assert sqlstates(client.read_to_end()) == ["57014", "28000"]
    assert shop.value("SELECT count(*) FROM tickets") == 300


def test_a_freeze_stops_what_follows_a_commit_in_one_query(start_gate, shop):
    gate = start_gate('agents.a = { tables.tickets = ["select", "delete"], timeouts.lock = "1m" }')
    client = gate.raw("a")
    with shop.connect(autocommit=False) as owner:
        owner.execute("SELECT FROM tickets WHERE id = 2 FOR UPDATE")
        client.send(raw.query("BEGIN; DELETE FROM tickets WHERE id = 1; COMMIT; DELETE FROM tickets WHERE id = 2"))
        eventually(lambda: shop.value("SELECT count(*) FROM pg_locks WHERE NOT granted"))
        gate.output("agent", "freeze", "a")
        replies = client.read_to_end()
    assert (raw.kinds(replies), sqlstates(replies)) == ("CCCE", ["28000"])
    assert shop.value("SELECT count(*) FROM tickets") == 299


def test_a_freeze_ends_a_session_whose_commit_has_no_sync(start_gate):
    gate = start_gate('agents.a.tables.tickets = ["select", "delete"]')
    client = gate.raw("a")
    succeed(client, "BEGIN", "DELETE FROM tickets WHERE id = 1")
    client.send(extended("COMMIT"))
    client.read_until("C")
    gate.output("agent", "freeze", "a")
    assert sqlstates(client.read_to_end()) == ["28000"]


def test_a_read_that_is_refused_after_a_commit_says_where_to_resume(gate):
    replies = gate.raw("brief").query("BEGIN; INSERT INTO log VALUES (-77); COMMIT; TABLE two.t")
    assert ["resume at statement 4" in reply.fields["M"] for reply in replies if reply.kind == "E"] == [True]


@pytest.mark.parametrize("tail", [None, b"", raw.FLUSH, raw.close("S")], ids=["Query", "Sync", "Flush", "Close"])
def test_the_gates_own_error_after_a_commit_is_not_the_agents(start_gate, shop, tail):
    gate = start_gate("""[agents.a]
        tables = { tickets = ["select", "delete"], "pg_temp.*" = ["create", "select"] }
        timeouts.lock = "50ms" """)
    client = gate.raw("a")
    succeed(client, "BEGIN", "CREATE TEMP TABLE t (n int)", "SET LOCAL TimeZone = 'Asia/Tokyo'")
    succeed(client, "DELETE FROM tickets WHERE id = 1")
    client.exchange(parse("COMMIT"), SYNC)
    with shop.connect(admin=True, autocommit=False) as admin:
        admin.execute("LOCK pg_language")  # only the gate's query on the catalog needs it
        client.send(raw.query("COMMIT") if tail is None else bind() + execute() + tail + SYNC)
        assert raw.kinds(client.read_until()).lstrip("2").replace("3", "") == "CSZ"
    succeed(client, "TABLE t")
    assert shop.value("SELECT count(*) FROM tickets") == 299


@pytest.mark.parametrize(
    ("formats", "errors"),
    [(b"\0\2\0\0\0\1", []), (b"\0\1\0\7", []), (b"\0\2\0\0", ["08P01"]), (b"", ["08P01"])],
    ids=["two", "unknown", "cut short", "missing"],
)
def test_result_formats_mean_nothing_to_a_write_without_returning(gate, module_shop, formats, errors):
    request = parse("UPDATE one.t SET v = v WHERE n = 1"), raw.message("B", bytes(6) + formats), execute(), SYNC
    with raw.RawClient.connect(module_shop.url) as direct:
        assert [sqlstates(client.exchange(*request)) for client in (direct, gate.raw("a"))] == [errors, errors]


def test_a_held_cursor_that_a_dry_run_dropped_takes_no_later_one_with_it(gate):
    client, declare = gate.raw("a"), "DECLARE c CURSOR WITH HOLD FOR TABLE one.t"
    succeed(client, "SET sqlgate.dry_run = on", "BEGIN", "INSERT INTO log VALUES (6)", declare, "COMMIT")
    succeed(client, "SET sqlgate.dry_run = off", declare)
    assert sqlstates(client.query("SELECT 1/0")) == ["22012"]
    assert len(rows(succeed(client, "FETCH ALL c"))) == 3


@pytest.mark.parametrize(
    "request_",
    [extended("DECLARE q CURSOR FOR SELECT 1") + SYNC, raw.query("SELECT $1"), raw.query("SELECT '$1', $2::int")],
)
def test_planning_for_a_cost_limit_leaves_the_agents_mistake_as_it_is(shop, start_gate, request_):
    gate = start_gate("agents.a.max_cost = 1e9")
    with raw.RawClient.connect(shop.url) as direct:
        told = [[r.fields["M"] for r in each.exchange(request_) if r.kind == "E"] for each in (direct, gate.raw("a"))]
    assert told[0] == told[1] != []


def test_a_write_that_waits_behind_a_rename_of_the_key_passes_or_asks_for_a_retry(shop, start_gate):
    shop.run("CREATE TABLE n (id int PRIMARY KEY, body text); INSERT INTO n VALUES (1, 'a')")
    client = start_gate('agents.a = { tables.n = ["select", "update"], timeouts.lock = "1m" }').raw("a")
    with shop.connect(autocommit=False) as owner:
        owner.execute("ALTER TABLE n RENAME id TO other")
        client.send(raw.query("UPDATE n SET body = 'b' WHERE body > ''"))
        eventually(lambda: shop.value("SELECT count(*) FROM pg_locks WHERE NOT granted AND relation = 'n'::regclass"))
    assert sqlstates(client.read_until()) in ([], ["40001"])


@pytest.mark.parametrize("ending", ["COMMIT", "ROLLBACK"])
def test_the_end_of_a_transaction_ends_a_pipelines_implicit_block(gate, ending):
    requests = [extended(sql) for sql in ("BEGIN", ending, "LOCK one.t IN ROW EXCLUSIVE MODE")]
    assert sqlstates(gate.raw("a").exchange(*requests, SYNC)) == ["25P01"]
