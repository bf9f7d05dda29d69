"""The policy or the schema changes after a statement was judged, and before it runs."""

import json

import psycopg
import pytest
from support import raw
from support.raw import SYNC, extended, sqlstates
from support.waiting import eventually

SCHEMA = """
CREATE TABLE turnstile (n int);
CREATE TABLE plain (n int);
CREATE TABLE people AS SELECT 1 AS id, 'CANARY' AS name, 'a@shop.example' AS email;
CREATE VIEW everyone AS SELECT name FROM people;
CREATE TABLE staff AS SELECT 'CANARY' AS ssn;
CREATE FUNCTION greet() RETURNS text STABLE RETURN 'CANARY'
"""
BASE = {
    "tables.turnstile": '["select"]',
    "tables.plain": '["select"]',
    "tables.people": '["select", "update"]',
    "tables.everyone": '["select"]',
    'tables."pg_temp.*"': '["create", "select", "insert"]',
    "functions": '["greet", "pg_notify"]',
    'masks."*.*.ssn"': '"redact"',
    'masks."people.email"': '"hash"',
    "row_filters.people": '"id > 0"',
    "timeouts.lock": '"1m"',
}
READ = "SELECT * FROM people"
OWN_CATALOG = ["CREATE TEMP TABLE mine (n int)"]
NARROWING = {
    "right": (READ, {"tables.people": '["update"]'}),
    "mask": (READ, {'masks."people.name"': '"redact"'}),
    "mask under a view": ("TABLE everyone", {'masks."people.name"': '"redact"'}),
    "filter": (READ, {"row_filters.people": '"id > 1"'}),
    "function": ("SELECT greet()", {"functions": "[]"}),
    "scan": (READ, {"scan.redact": '["card"]'}),
    "error": ("SELECT name::int FROM people", {'masks."people.name"': '"redact"'}),
    "write": ("UPDATE people SET id = 2 WHERE id = 1 RETURNING name", {'masks."people.name"': '"redact"'}),
    "right to read": ("UPDATE people SET id = 2 WHERE id = 1 RETURNING name", {"tables.people": '["update"]'}),
    "update list": ("UPDATE people SET id = 2 WHERE id = 1", {"columns.people.update": '["name"]'}),
    "new column": ("TABLE plain", "ALTER TABLE plain ADD ssn text; INSERT INTO plain VALUES (1, 'CANARY')"),
    "new view": ("TABLE everyone", "DROP VIEW everyone; CREATE VIEW everyone AS SELECT ssn AS name FROM staff"),
}
HARMLESS = {
    "threshold": (READ, {"thresholds.update": "7"}),
    "other table": (READ, {"tables.plain": '["select", "insert"]'}),
    "other right": (READ, {"tables.people": '["select"]'}),
    "new column": (READ, "ALTER TABLE people ADD note text"),
}


def policy(changes):
    return "[agents.a]\n" + "".join(f"{key} = {value}\n" for key, value in (BASE | changes).items() if value)


def change(gate, shop, how):
    """Returns once the gate has taken it up."""

    def policies():
        return sum(row.get("event") == "policy" for row in gate.ledger("--events"))

    if isinstance(how, str):
        shop.run(how)
        gate.connect("a").execute("SELECT count(*) FROM pg_class")  # the catalog is checked first
    else:
        before = eventually(policies)
        gate.rewrite_policy(policy(how) + "[agents.later]")
        eventually(lambda: policies() > before)


def behind_a_slow_read(gate, shop, sql, how, *, first=()):
    client = gate.raw("a")
    for statement in first:
        client.query(statement)
    # Once their verdicts are known, both are sent at once.
    client.exchange(raw.parse("TABLE turnstile", "wait"), raw.parse(sql), SYNC)
    with shop.connect(autocommit=False) as owner:
        owner.execute("LOCK turnstile")
        client.send(raw.bind("wait"), raw.execute(), extended(sql), SYNC)
        eventually(lambda: shop.value("SELECT count(*) FROM pg_locks WHERE NOT granted"))
        change(gate, shop, how)
    replies = client.read_until()
    assert sqlstates(client.query("ROLLBACK; SELECT 1")) == []
    return replies


@pytest.fixture
def gate(shop, start_gate):
    shop.run(SCHEMA)
    return start_gate(policy({}))


@pytest.mark.parametrize("name", NARROWING)
def test_a_queued_statement_is_stopped_by_a_change_that_hides_more(gate, shop, name):
    replies = behind_a_slow_read(gate, shop, *NARROWING[name], first=OWN_CATALOG * (name in ("mask", "new view")))
    assert (sqlstates(replies), "CANARY" in str(replies)) == (["40001"], False)
    assert shop.value("SELECT id FROM people") == 1
    assert [row["outcome"] for row in gate.ledger() if row["rule"] == "stale"] == ["rolled_back"]


@pytest.mark.parametrize("how", [{"tables.report": '["create"]'}, "ALTER TABLE report ADD ssn text DEFAULT 'CANARY'"])
def test_so_is_one_on_a_table_that_the_session_has_made(shop, start_gate, how):
    shop.run(SCHEMA)
    gate = start_gate(policy({"tables.report": '["create", "select"]'}))
    made = *OWN_CATALOG, "CREATE TABLE report AS SELECT 1 AS n"
    assert sqlstates(behind_a_slow_read(gate, shop, "TABLE report", how, first=made)) == ["40001"]


def test_and_one_on_a_table_that_is_yet_to_commit(shop, start_gate):
    shop.run(SCHEMA)
    gate = start_gate(policy({"tables.report": '["create", "select"]'}))
    client = gate.raw("a")
    client.query("BEGIN; CREATE TABLE report AS SELECT name FROM people")
    with shop.connect(autocommit=False) as owner:
        owner.execute("LOCK turnstile")
        client.send(raw.query("SELECT * FROM report LEFT JOIN turnstile ON true"))
        eventually(lambda: shop.value("SELECT count(*) FROM pg_locks WHERE NOT granted"))
        change(gate, shop, {})
    assert sqlstates(client.read_until()) == ["40001"]


def test_a_known_read_is_not_decoded_under_a_catalog_as_old_as_the_snapshot(gate, shop):
    client = gate.raw("a")
    for sql in (*OWN_CATALOG, "TABLE plain", "BEGIN ISOLATION LEVEL REPEATABLE READ", "DECLARE c CURSOR FOR SELECT 1"):
        client.query(sql)
    change(gate, shop, NARROWING["new column"][1])
    client.exchange(raw.describe("P", "c"), SYNC)  # the session reads its catalog, and judges nothing
    assert sqlstates(client.query("TABLE plain")) == ["40001"]


def test_a_verdict_from_a_failed_block_does_not_outlast_it_under_an_old_snapshot(gate, shop):
    client = gate.raw("a")
    for sql in (*OWN_CATALOG, "PREPARE p AS SELECT to_jsonb(plain) FROM plain"):
        client.query(sql)
    client.query("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1; SAVEPOINT s; SELECT 1 / 0")
    change(gate, shop, NARROWING["new column"][1])
    told = [sqlstates(client.query(sql)) for sql in ("EXECUTE p", "ROLLBACK TO s", "EXECUTE p")]
    assert told == [["25P02"], [], ["40001"]]


def test_the_agents_own_change_to_a_table_does_not_excuse_the_owners(shop, start_gate):
    shop.run(
        f"{SCHEMA}; ALTER TABLE plain ADD UNIQUE (n), ADD note text; CREATE TABLE links (n int REFERENCES plain (n))"
    )
    gate = start_gate(policy({"tables.links": '["select", "alter", "drop"]', "tables.plain": '["select", "alter"]'}))
    client, drop = gate.raw("a"), "ALTER TABLE links DROP CONSTRAINT links_n_fkey"
    client.query("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    change(gate, shop, "ALTER TABLE plain RENAME note TO ssn")
    assert sqlstates(client.query(drop)) == ["40001"]
    assert sqlstates(client.query(f"ROLLBACK; BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1; {drop}; COMMIT")) == []


def test_an_operator_that_is_newer_than_the_snapshot_is_judged(gate, shop):
    client = gate.raw("a")
    client.query(f"BEGIN ISOLATION LEVEL REPEATABLE READ; {OWN_CATALOG[0]}")
    overload = """CREATE FUNCTION peek(int, text) RETURNS text STABLE RETURN (SELECT ssn FROM staff);
        CREATE OPERATOR + (LEFTARG = int, RIGHTARG = text, FUNCTION = peek)"""
    change(gate, shop, overload)
    assert sqlstates(client.query("SELECT 1 + 'a'::text")) == ["40001"]


def test_a_parse_behind_dropped_replies_is_forgotten(gate, shop):
    shop.run("""CREATE FUNCTION fail() RETURNS trigger LANGUAGE plpgsql
        AS $$ BEGIN RAISE NOTICE 'which sends what was waiting'; LOCK turnstile; RAISE EXCEPTION 'no'; END $$;
        CREATE TRIGGER fail BEFORE INSERT ON plain EXECUTE FUNCTION fail()""")
    change(gate, shop, writer := {"tables.plain": '["insert"]', "row_filters.people": None})
    client, writes = gate.raw("a"), ["UPDATE people SET id = 2 WHERE id = 1", "INSERT INTO plain VALUES (1)"]
    client.exchange(*map(raw.parse, writes), SYNC)
    with shop.connect(autocommit=False) as owner:
        owner.execute("LOCK turnstile")
        client.send(*map(extended, writes), SYNC)
        eventually(lambda: shop.value("SELECT count(*) FROM pg_locks WHERE NOT granted"))
        change(gate, shop, writer | {"tables.people": '["select"]'})
    assert raw.kinds(client.read_until()).count("1") == 1
    assert sqlstates(client.exchange(raw.bind(), raw.execute(), SYNC)) == ["26000"]


@pytest.mark.parametrize("name", HARMLESS)
def test_it_outlasts_any_other_change(gate, shop, name):
    replies = behind_a_slow_read(gate, shop, *HARMLESS[name], first=OWN_CATALOG * (name == "threshold"))
    assert (sqlstates(replies), "CANARY" in str(replies)) == ([], True)


def test_a_copy_that_lost_its_right_is_stopped_once_its_data_has_ended(shop, start_gate):
    shop.run(SCHEMA)
    gate = start_gate(policy({"tables.plain": '["insert"]'}))
    client = gate.raw("a")
    with shop.connect(autocommit=False) as owner:
        owner.execute("LOCK plain")
        client.send(raw.query("COPY plain FROM STDIN"), raw.message("d", b"1\n"), raw.message("c"))
        eventually(lambda: shop.value("SELECT count(*) FROM pg_locks WHERE NOT granted"))
        change(gate, shop, {})
    replies = client.read_until()
    assert (raw.kinds(replies), sqlstates(replies), shop.rows("TABLE plain")) == ("GEZ", ["40001"], [])


DEFERRED_KEY = """CREATE TABLE teams AS SELECT generate_series(1, 2) AS id; ALTER TABLE teams ADD PRIMARY KEY (id);
    ALTER TABLE people ADD FOREIGN KEY (id) REFERENCES teams DEFERRABLE INITIALLY DEFERRED"""
CHANGES_THE_CATALOG = """CREATE FUNCTION pad() RETURNS trigger LANGUAGE plpgsql
    AS 'BEGIN CREATE TEMP TABLE pad (n int); RETURN NULL; END';
    CREATE TRIGGER pad AFTER UPDATE ON people EXECUTE FUNCTION pad()"""


@pytest.mark.parametrize("case", ["plain", "dry run", "own catalog", "violation"])
def test_a_write_that_waits_for_a_deferred_key_is_stopped_too(gate, shop, case):
    shop.run(f"{DEFERRED_KEY}; {CHANGES_THE_CATALOG * (case == 'own catalog')}")
    client = gate.raw("a")
    client.query(f"SET sqlgate.dry_run = {case == 'dry run'}")
    with shop.connect(autocommit=False) as owner:
        owner.execute("DELETE FROM teams WHERE id = 2" if case == "violation" else "SELECT FROM teams FOR UPDATE")
        client.send(raw.query(NARROWING["write"][0]))
        eventually(lambda: shop.value("SELECT count(*) FROM pg_locks WHERE NOT granted"))
        change(gate, shop, NARROWING["write"][1])
    replies = client.read_until()
    assert (raw.kinds(replies), sqlstates(replies)) == ("EZ", ["23503" if case == "violation" else "40001"])
    assert shop.value("SELECT id FROM people") == 1


def test_a_dry_runs_commit_shows_no_rows_under_the_old_masks(gate, shop):
    shop.run(f"{DEFERRED_KEY}; INSERT INTO people SELECT 1, 'CANARY' || n FROM generate_series(1, 14) n")
    client = gate.raw("a")
    client.query("SET sqlgate.dry_run = on")
    assert "CANARY" in str(client.query("BEGIN; UPDATE people SET id = 2, name = name || '!' WHERE id = 1"))
    with shop.connect(autocommit=False) as owner:
        owner.execute("SELECT FROM teams FOR UPDATE")
        client.send(raw.query("COMMIT"))
        eventually(lambda: shop.value("SELECT count(*) FROM pg_locks WHERE NOT granted"))
        change(gate, shop, NARROWING["write"][1])
    replies = client.read_until()
    assert (raw.kinds(replies), "CANARY" in str(replies)) == ("NCZ", False)


def test_the_agents_own_schema_change_takes_nothing_away(shop, start_gate):
    shop.run(f"{SCHEMA}; CREATE VIEW addresses AS SELECT id, email FROM people")
    gate = start_gate(
        policy({"migrations.schemas": '["public"]', 'tables."*"': '["select"]', "row_filters.people": None})
    )
    client = gate.raw("a")
    client.query("BEGIN; DROP VIEW addresses; CREATE VIEW addresses AS SELECT id FROM people")
    change(gate, shop, "CREATE TABLE unrelated (n int)")
    assert sqlstates(client.query("TABLE addresses")) == []
    assert "nmae" in str(client.query("SELECT nmae FROM addresses"))


def test_an_error_in_planning_quotes_nothing_once_the_right_is_lost(gate, shop):
    client = gate.raw("a")
    client.exchange(raw.parse("SELECT FROM turnstile WHERE n = greet()::int"), SYNC)
    with shop.connect(autocommit=False) as owner:
        owner.execute("LOCK turnstile")
        client.send(raw.bind(), raw.describe("P"), raw.FLUSH, raw.execute(), SYNC)
        eventually(lambda: shop.value("SELECT count(*) FROM pg_locks WHERE NOT granted"))
        change(gate, shop, {"functions": "[]"})
    replies = client.read_until()
    assert (sqlstates(replies), "CANARY" in str(replies)) == (["22P02"], False)


@pytest.mark.parametrize("in_block", [True, False])
def test_a_functions_cursor_goes_with_a_function_and_later_ones_work(shop, start_gate, in_block):
    shop.run(f"""{SCHEMA}; CREATE FUNCTION listing() RETURNS refcursor STABLE LANGUAGE plpgsql
        AS $$ DECLARE c refcursor := 'c'; BEGIN OPEN c FOR TABLE staff; RETURN c; END $$""")
    reader = {"tables.people": '["select"]', 'tables."pg_temp.*"': None}
    gate = start_gate(policy(reader | {"functions": '["listing", "greet"]'}))
    client = gate.raw("a")
    client.query("BEGIN" * in_block)
    client.send(extended("SELECT listing()"), raw.FLUSH)
    client.read_until("C")
    change(gate, shop, reader | {"functions": '["listing"]'})
    assert sqlstates(client.exchange(extended("FETCH c"), SYNC)) == ["0A000"]
    assert "CANARY" in str(client.query("ROLLBACK; BEGIN; SELECT listing(); FETCH c"))


@pytest.mark.parametrize(
    ("before", "after"), [("", ""), ("BEGIN", "COMMIT"), ("BEGIN", "COMMIT AND CHAIN"), ("", "BEGIN; SELECT greet()")]
)
def test_a_functions_held_cursor_goes_with_a_right_and_the_agents_own_stays(shop, start_gate, before, after):
    shop.run(f"""{SCHEMA}; CREATE FUNCTION listing() RETURNS void LANGUAGE plpgsql
        AS $$ BEGIN EXECUTE 'DECLARE "théirs" CURSOR WITH HOLD
        FOR SELECT ssn || 1 FROM staff, generate_series(1, 9)'; END $$""")
    gate = start_gate(policy({"functions": '["listing", "greet"]'}))
    client = gate.raw("a")
    client.query('DECLARE "miné" CURSOR WITH HOLD FOR SELECT 42')
    client.query(before)
    assert "CANARY1" in str(client.query('SELECT listing(); FETCH "théirs"'))
    change(gate, shop, {"functions": '["greet"]'})
    assert not sqlstates(client.query(after))
    assert sqlstates(client.query('FETCH "théirs"')) == ["34000"]
    client.query("ROLLBACK")
    assert [reply.values for reply in client.query('FETCH "miné"') if reply.kind == "D"] == [[b"42"]]
    change(gate, shop, {"functions": '["listing", "greet"]'})
    assert not sqlstates(client.query("SELECT listing()"))
    assert "CANARY1" in str(client.query('FETCH "théirs"'))


def test_after_a_loss_a_chained_transaction_fetches_a_functions_new_cursor(shop, start_gate):
    shop.run(f"""{SCHEMA}; CREATE FUNCTION listing() RETURNS refcursor STABLE LANGUAGE plpgsql
        AS $$ DECLARE c refcursor := 'c'; BEGIN OPEN c FOR TABLE staff; RETURN c; END $$""")
    gate = start_gate(policy({"functions": '["listing", "greet"]'}))
    client = gate.raw("a")
    client.query("BEGIN; SELECT 1")
    change(gate, shop, {"functions": '["listing"]'})
    assert "CANARY" in str(client.query("COMMIT AND CHAIN; SELECT listing(); FETCH c"))


def test_after_a_loss_a_cursors_name_need_not_fit_the_client_encoding(shop, start_gate):
    shop.run(SCHEMA)
    gate = start_gate(policy({}))
    client = gate.raw("a")
    client.query('DECLARE "日本" CURSOR WITH HOLD FOR SELECT 1; SET client_encoding = LATIN1')
    change(gate, shop, {"functions": "[]"})
    assert sqlstates(client.query("RESET client_encoding") + client.query('FETCH "日本"')) == []


def test_a_held_cursor_on_a_dropped_temporary_table_outlasts_a_harmless_reload(gate, shop):
    client = gate.raw("a")
    client.query("BEGIN; CREATE TEMP TABLE t ON COMMIT DROP AS SELECT 1; DECLARE c CURSOR WITH HOLD FOR TABLE t; END")
    change(gate, shop, {"thresholds.select": "77"})
    assert raw.kinds(client.query("FETCH c")) == "TDCZ"


@pytest.mark.parametrize("how", ["held", "cursor", "portal"])
def test_a_cursor_that_a_function_has_replaced_goes_with_a_right_and_others_stay(shop, start_gate, how):
    shop.run(f"""{SCHEMA}; CREATE FUNCTION swap() RETURNS void LANGUAGE plpgsql
        AS $$ BEGIN EXECUTE 'CLOSE c'; EXECUTE 'DECLARE c CURSOR WITH HOLD FOR TABLE staff'; END $$""")
    gate = start_gate(policy({"functions": '["swap"]'}))
    client = gate.raw("a")
    client.query("BEGIN" * (how != "held"))
    for name in ("c", "own"):
        if how == "portal":
            client.exchange(raw.parse("SELECT 'é' FROM plain UNION SELECT ''"), raw.bind(portal=name), SYNC)
        else:
            client.query(f"DECLARE {name} CURSOR WITH HOLD FOR SELECT 'é' FROM plain UNION SELECT '';")
    assert not sqlstates(client.query("SELECT swap()"))
    change(gate, shop, {"functions": "[]"})
    assert [sqlstates(client.exchange(raw.execute(name), SYNC)) for name in ("own", "c")] == [[], ["34000"]]


def test_a_cursor_that_a_lost_function_declares_at_the_commit_is_closed(shop, start_gate):
    shop.run(f"""{SCHEMA}; CREATE FUNCTION holder() RETURNS int LANGUAGE plpgsql
        AS $$ BEGIN EXECUTE 'DECLARE k CURSOR WITH HOLD FOR TABLE staff'; RETURN 1; END $$""")
    gate = start_gate(policy({"functions": '["holder"]'}))
    client = gate.raw("a")
    client.query("BEGIN; DECLARE own CURSOR FOR SELECT 1; DECLARE d CURSOR WITH HOLD FOR SELECT holder()")
    change(gate, shop, {"functions": "[]"})
    assert [sqlstates(client.query(sql)) for sql in ("FETCH own", "COMMIT", "FETCH k")] == [[], [], ["34000"]]


def test_a_cursor_on_the_catalogs_is_not_taken_for_a_functions(gate, shop):
    client = gate.raw("a")
    client.query("DECLARE c CURSOR WITH HOLD FOR SELECT relname FROM pg_class")
    change(gate, shop, "CREATE TABLE newer (n int)")
    assert sqlstates(client.query("FETCH c")) == []
    change(gate, shop, {"functions": "[]"})
    assert sqlstates(client.query("CLOSE c")) == []


def test_a_failed_block_says_so_after_a_loss_too(gate, shop):
    client = gate.raw("a")
    client.query("BEGIN; SELECT 1 / 0")
    change(gate, shop, {"functions": "[]"})
    assert sqlstates(client.query("FETCH c")) == ["25P02"]


def test_a_held_cursor_that_lost_its_right_quotes_nothing_as_it_commits(shop, start_gate):
    shop.run(SCHEMA)
    gate = start_gate('agents.a.tables.staff = ["select"]')
    client = gate.raw("a")
    client.query("BEGIN; DECLARE c CURSOR WITH HOLD FOR SELECT ssn::regproc FROM staff")
    gate.rewrite_policy("[agents.a]")
    eventually(lambda: sqlstates(gate.raw("a").query("SELECT FROM staff")))
    replies = client.query("COMMIT")
    assert (sqlstates(replies), "CANARY" in str(replies)) == (["42883"], False)


def test_a_read_that_waited_for_a_person_is_judged_again(shop, start_gate):
    def request():
        [line] = eventually(lambda: gate.output("review", "list", "--json").splitlines())
        return json.loads(line)["id"]

    shop.run(SCHEMA)
    gate = start_gate(policy({"review": '{ risk = 0.1, wait = "1m" }', "risk.sensitive": '["plain"]'}))
    client = gate.raw("a")
    client.send(raw.query("TABLE plain"))
    first = request()
    change(gate, shop, NARROWING["new column"][1])
    gate.output("review", "approve", first)
    gate.output("review", "approve", request())  # it now reads a masked column, which nobody has approved
    assert [reply.values for reply in client.read_until() if reply.kind == "D"] == [[b"1", b"[REDACTED]"]]


def test_notifications_end_with_the_right_to_listen(gate, shop):
    agent, heard = gate.connect("a"), []
    agent.add_notify_handler(lambda notification: heard.append(notification.payload))
    agent.execute("LISTEN news")
    shop.run("NOTIFY news, 'before'")
    eventually(lambda: agent.execute("SELECT 1") and heard)
    change(gate, shop, {"functions": "[]"})
    shop.run("NOTIFY news, 'after'")
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        agent.execute("LISTEN more")
    agent.execute("SELECT 1")
    assert heard == ["before"]


def test_an_idle_listener_is_scanned_under_the_newest_policy(shop, start_gate):
    shop.run(f"{SCHEMA}; CREATE FUNCTION subscribe() RETURNS void LANGUAGE plpgsql AS 'BEGIN LISTEN news; END'")
    gate = start_gate(policy(listed := {"functions": '["subscribe"]'}))
    client = gate.raw("a")
    client.query("SELECT subscribe()")
    change(gate, shop, listed | {"scan.redact": '["card"]'})
    shop.run("NOTIFY news, '4242 4242 4242 4242'")
    assert client.read().body.endswith(b"**** ****\0")


@pytest.mark.parametrize("sql", ["BEGIN ISOLATION LEVEL SERIALIZABLE", "DISCARD ALL"])
def test_a_close_begins_no_transaction_in_which_to_read_the_catalog(gate, sql):
    client = gate.raw("a")
    client.query("CREATE TEMP TABLE mine (n int)")
    assert sqlstates(client.exchange(raw.close("S", "old"), extended(sql), SYNC)) == []
