"""`sqlgate undo`, on what an agent did through a gate."""

import json

import pytest
from support.undo import BILLS
from support.waiting import eventually

POLICY = """
[agents.a]
tables = { "public.*" = ["select", "insert", "update", "delete", "truncate", "alter", "drop"] }
side_effects = { "locked.*" = ["insert"] }
masks = { "customers.ssn" = "redact" }
undo = { search = "1m" }

[agents.b]
tables = { "public.*" = ["select", "insert", "update", "delete", "truncate"] }
functions = ["blank_ticket"]
undo = { search = "1m" }

[agents.unkept]
tables = { tickets = ["select", "update"] }
undo = { keep = "off" }

[agents.small]
tables = { tickets = ["select", "update"] }
undo = { max_size = "2kB" }
"""


@pytest.fixture(scope="module")
def gate(start_module_gate):
    return start_module_gate(POLICY)


@pytest.fixture
def contents(module_shop):
    return lambda *tables: [sorted(module_shop.rows(f"SELECT t::text FROM {table} t")) for table in tables]


def did(gate, sql, agent="a"):
    """The statement's record."""
    with gate.connect(agent) as connection:
        connection.execute(sql)
    return gate.ledger("--agent", agent)[-1]["id"]


def actions(gate, action):
    return [row for row in gate.ledger("--events") if row.get("facts", {}).get("action") == action]


def test_a_cascade_is_previewed_undone_recorded_and_redone(gate, contents):
    tables = ("customers", "orders", "order_items")
    before = contents(*tables)
    record = did(gate, "DELETE FROM customers WHERE id = 1")
    after = contents(*tables)
    preview = gate.output("undo", record)
    assert "Ada Visser" in preview and "--commit puts back 17 rows" in preview
    assert contents(*tables) == after != before

    done = gate.output("undo", record, "--commit", "--operator", "dana")
    assert contents(*tables) == before
    event = actions(gate, "undo")[-1]
    assert (event["id"], event["agent"], event["facts"]["operator"]) == (done.split()[-1], "a", "dana")
    assert event["facts"]["delta"]["public.order_items"] == {"insert": 12}
    again = gate.result("undo", record, "--commit")
    assert (again.exit_code, f"{record} has been undone already, by {event['id']}" in again.stderr) == (1, True)

    redone = gate.output("undo", event["id"], "--commit")
    assert contents(*tables) == after
    gate.output("undo", record, "--commit")
    assert contents(*tables) == before
    assert "CANARY" not in preview + done + redone + gate.output("ledger", "rows", event["id"])
    assert "verifies" in gate.output("ledger", "verify")


def test_any_statement_of_a_transaction_names_it(gate):
    with gate.connect("a") as agent, agent.transaction():
        agent.execute("SELECT 1")
        agent.execute("UPDATE tickets SET body = 'in a block' WHERE id = 20")
    eventually(lambda: gate.ledger("--agent", "a")[-1]["sql"] == "COMMIT")
    statements = gate.ledger("--agent", "a")[-4:]
    assert [row["sql"].split()[0] for row in statements] == ["BEGIN", "SELECT", "UPDATE", "COMMIT"]
    for row in statements:
        assert 'id=20: body "in a block" ->' in gate.output("undo", row["id"])


def test_masks_apply_unless_lifted_on_the_record(gate):
    record = did(gate, "DELETE FROM customers WHERE id = 2")
    masked = gate.output("undo", record, "--json")
    [row] = [row for row in map(json.loads, masked.splitlines()) if row["table"] == "public.customers"]
    assert (row["status"], row["operation"], row["key"], row["before"]) == ("planned", "insert", {"id": "2"}, None)
    assert "CANARY" not in masked and not actions(gate, "undo --unmasked")
    assert "CANARY-7002" in gate.output("undo", record, "--unmasked")
    assert len(actions(gate, "undo --unmasked")) == 1


def test_all_that_an_agent_did_and_no_other_s(gate, contents, module_shop):
    tables = ("scratch", "events", "refunds")
    module_shop.run("INSERT INTO scratch VALUES (1, 'a'), (1, 'a')")
    before = contents(*tables)
    for sql in (
        "UPDATE events SET year = 2026 WHERE id < 3",
        "INSERT INTO refunds VALUES (1, 5)",
        "UPDATE scratch SET label = E'\\x1b[2J'",
        "DELETE FROM events WHERE id = 1",
    ):
        did(gate, sql, "b")
    assert "\x1b" not in gate.output("undo", "--agent", "b", "--since", "1h")
    did(gate, "TRUNCATE scratch", "b")
    did(gate, "UPDATE tickets SET body = 'stays' WHERE id = 9")
    assert "public.audit_log is not restored: it is a log" in gate.output("undo", "--agent=b", "--since=1h", "--commit")
    assert contents(*tables) == before
    assert module_shop.value("SELECT body FROM tickets WHERE id = 9") == "stays"
    assert "nothing to put back" in gate.output("undo", "--agent=b", "--since=1h", "--commit")


def test_a_conflict_stops_it_and_what_was_skipped_can_follow(gate, module_shop):
    bodies = "SELECT array_agg(left(body, 5) ORDER BY id) FROM tickets WHERE id <= 2"
    record = did(gate, "UPDATE tickets SET body = 'wrong' WHERE id <= 2")
    module_shop.run("UPDATE tickets SET body = 'later' WHERE id = 1")
    for options in ((), ("--commit",)):
        done = gate.result("undo", record, *options)
        assert (done.exit_code, "it has changed since, in body" in done.stdout) == (1, True)
    assert module_shop.value(bodies) == ["later", "wrong"]
    gate.output("undo", record, "--commit", "--skip-conflicts")
    assert module_shop.value(bodies) == ["later", "Quest"]
    module_shop.run("UPDATE tickets SET body = 'wrong' WHERE id = 1")
    gate.output("undo", record, "--commit")
    assert module_shop.value(bodies) == ["Quest", "Quest"]


def test_one_at_a_time_past_a_trigger_s_timestamp(gate, module_shop):
    module_shop.run("""CREATE TABLE stamped (id int PRIMARY KEY, v int, at timestamptz);
    INSERT INTO stamped VALUES (1, 0);
        CREATE FUNCTION stamp() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN new.at := now(); RETURN new; END $$;
        CREATE TRIGGER stamp BEFORE UPDATE ON stamped FOR EACH ROW EXECUTE FUNCTION stamp()""")
    records = [did(gate, "UPDATE stamped SET v = v + 1") for _ in range(3)]
    for value, record in reversed(list(enumerate(records))):
        assert "because triggers set it" in gate.output("undo", record, "--commit")
        assert module_shop.value("SELECT v FROM stamped") == value


def test_a_value_that_a_trigger_would_change_needs_a_choice(gate, module_shop):
    module_shop.run("""CREATE TABLE logins (id int PRIMARY KEY, pw text); INSERT INTO logins VALUES (1, 'a'), (2, 'a');
        CREATE FUNCTION hash() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN new.pw = md5(new.pw); RETURN new; END $$;
        CREATE TRIGGER hash BEFORE INSERT OR UPDATE ON logins FOR EACH ROW EXECUTE FUNCTION hash()""")
    for key, choice in enumerate(("--without-triggers", "--allow-inexact"), 1):
        record = did(gate, f"DELETE FROM logins WHERE id = {key}")
        assert "The trigger hash sets public.logins.pw" in gate.output("undo", record)
        done = gate.result("undo", record, "--commit")
        assert (done.exit_code, "changes pw" in done.stdout, choice in done.stdout) == (1, True, True)
        gate.output("undo", record, "--commit", choice)
    assert module_shop.rows("SELECT length(pw) FROM logins ORDER BY id") == [(1,), (32,)]


STAMPS = ["current_user", "gen_random_uuid()", "extract(epoch FROM now())", "coalesce(old.mark, '') || '+'"]


@pytest.mark.parametrize("stamp", range(4))
def test_what_every_update_overwrites_is_only_reported(gate, module_shop, stamp):
    table, value = f"marked{stamp}", STAMPS[stamp]
    module_shop.run(f"""CREATE TABLE {table} (id int PRIMARY KEY, v int, mark text, edits int);
        INSERT INTO {table} VALUES (1, 1, NULL, 0); CREATE FUNCTION {table}() RETURNS trigger LANGUAGE plpgsql
            AS $$ BEGIN new.mark := {value}; new.edits = new.edits + 1; RETURN new; END $$;
        CREATE TRIGGER t BEFORE UPDATE ON {table} FOR EACH ROW EXECUTE FUNCTION {table}()""")
    done = gate.output("undo", did(gate, f"UPDATE {table} SET v = 2"), "--commit", "--json")
    assert "inexact" in {json.loads(line)["status"] for line in done.splitlines()}
    assert module_shop.value(f"SELECT v FROM {table}") == 1


def test_a_total_is_right_or_in_doubt_and_what_was_skipped_can_follow(gate, module_shop):
    module_shop.run(BILLS)
    bill = "SELECT total, memo FROM bill WHERE id = 1"
    record = did(gate, "UPDATE line SET amt = 0; UPDATE bill SET memo = 'x'")
    module_shop.run("UPDATE line SET note = 'n' WHERE id = 2")
    assert "public.bill.total is not set" in gate.output("undo", record, "--commit", "--skip-conflicts")
    assert module_shop.rows(bill) == [(10, None)]
    module_shop.run("UPDATE line SET note = NULL")
    gate.output("undo", record, "--commit")
    assert module_shop.rows(bill) == [(100, None)]

    record = did(gate, "DELETE FROM bill WHERE id = 1")
    module_shop.run("DELETE FROM item WHERE id = 2")
    done = gate.result("undo", record, "--commit", "--skip-conflicts", "--json")
    [doubt] = [row for row in map(json.loads, done.stdout.splitlines()) if row["status"] == "doubt"]
    assert (done.exit_code, doubt["key"], "--allow-inexact" in done.stderr) == (1, {"id": "1"}, True)
    assert "total may be wrong" in gate.output("undo", record, "--commit", "--skip-conflicts", "--allow-inexact")
    module_shop.run("UPDATE bill SET total = 10 WHERE id = 1; INSERT INTO item VALUES (2)")
    gate.output("undo", record, "--commit")
    assert module_shop.rows(bill) == [(100, None)]


@pytest.mark.parametrize(("table", "needs_leave"), [("visit_log", False), ("visitors", True)])
def test_a_table_that_is_left_alone_need_not_be_readable(gate, module_shop, table, needs_leave):
    module_shop.run(f"""CREATE TABLE {table} (id int); REVOKE SELECT ON {table} FROM shop;
        CREATE TABLE {table}_of AS SELECT 1 AS v; CREATE FUNCTION {table}() RETURNS trigger LANGUAGE plpgsql
            AS $$ BEGIN INSERT INTO {table} VALUES (1); RETURN NULL; END $$;
        CREATE TRIGGER t AFTER UPDATE ON {table}_of FOR EACH ROW EXECUTE FUNCTION {table}()""")
    record = did(gate, f"UPDATE {table}_of SET v = 2")
    assert ("are incomplete" in gate.result("undo", record).stderr) == needs_leave
    done = gate.output("undo", record, "--commit", *["--leave", table] * needs_leave)
    assert f"public.{table} is not restored" in done
    assert module_shop.value(f"SELECT v FROM {table}_of") == 1


def test_nor_need_its_schema_be_usable(gate, module_shop):
    sql = """CREATE SCHEMA locked; CREATE TABLE locked.trail (id serial); CREATE FUNCTION trail() RETURNS trigger
        LANGUAGE plpgsql SECURITY DEFINER AS $$ BEGIN INSERT INTO locked.trail DEFAULT VALUES; RETURN NULL; END $$"""
    module_shop.run(sql, admin=True)
    module_shop.run("""CREATE TABLE trailed (id int PRIMARY KEY, v int); INSERT INTO trailed VALUES (1, 1), (2, 1);
        CREATE TRIGGER t AFTER UPDATE ON trailed FOR EACH ROW EXECUTE FUNCTION trail()""")
    record = did(gate, "UPDATE trailed SET v = 2")
    module_shop.run("UPDATE trailed SET v = 3 WHERE id = 2")
    assert "locked.trail is not restored" in gate.output("undo", record, "--commit", "--skip-conflicts")
    assert module_shop.rows("TABLE trailed ORDER BY id") == [(1, 1), (2, 3)]


def test_a_dropped_table_and_its_sequence_come_back(gate, module_shop):
    create = "CREATE TABLE notes (id serial PRIMARY KEY, note text)"
    module_shop.run(f"{create}; INSERT INTO notes (note) VALUES ('one'), ('two')")
    record = did(gate, "DROP TABLE notes")
    done = gate.result("undo", record, "--commit")
    assert (done.exit_code, 'CREATE TABLE "public"."notes"' in done.stderr) == (2, True)
    module_shop.run(create)
    assert "two" in gate.output("undo", record, "--commit")
    module_shop.run("INSERT INTO notes (note) VALUES ('three')")
    assert module_shop.rows("TABLE notes ORDER BY id") == [(1, "one"), (2, "two"), (3, "three")]


def test_a_truncate_that_cascades_and_restarts_a_sequence(gate, module_shop, contents):
    module_shop.run("""CREATE TABLE lists (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, name text);
        CREATE TABLE entries (list int REFERENCES lists); INSERT INTO lists (name) VALUES ('a'), ('b');
        INSERT INTO entries VALUES (1), (1), (2)""")
    before = contents("lists", "entries")
    did(gate, "TRUNCATE lists RESTART IDENTITY CASCADE")
    record = did(gate, "INSERT INTO lists (name) VALUES ('new')")
    truncate = gate.ledger("--text", "TRUNCATE lists")[0]["id"]
    assert "another row has taken its key" in gate.result("undo", truncate).stdout
    gate.output("undo", truncate, record, "--commit")
    assert contents("lists", "entries") == before
    assert module_shop.value("INSERT INTO lists (name) VALUES ('c') RETURNING id") == 3


@pytest.mark.parametrize("key", ["PRIMARY KEY", ""])
def test_a_dropped_column_s_values_come_back(gate, module_shop, key):
    module_shop.run(f"""DROP TABLE IF EXISTS wide; CREATE TABLE wide (id int {key}, lost text, v int);
        INSERT INTO wide VALUES (1, 'one', 1), (2, NULL, 2), (3, 'three', 3)""")
    record = did(gate, "ALTER TABLE wide DROP lost")
    advice = gate.result("undo", record).stderr.splitlines()[-1]
    module_shop.run(advice)
    gate.output("undo", record, "--commit")
    assert module_shop.rows("SELECT id, lost FROM wide ORDER BY id") == [(1, "one"), (2, None), (3, "three")]


@pytest.mark.parametrize(("agent", "said"), [("unkept", "were not kept"), ("small", "--allow-incomplete")])
def test_rows_that_were_not_all_kept_stop_it(gate, contents, agent, said):
    record = did(gate, f"UPDATE tickets SET body = '{agent}' WHERE id BETWEEN 100 AND 140", agent)
    after = contents("tickets")
    done = gate.result("undo", record, "--commit")
    assert (done.exit_code, said in done.stderr, contents("tickets")) == (1, True, after)
    done = gate.result("undo", record, "--commit", "--allow-incomplete")
    assert (done.exit_code, len(contents("tickets")[0])) == (agent == "unkept", 300)


def test_another_url_supplies_a_right_but_not_another_database(gate, module_shop, shop):
    record = did(gate, "DELETE FROM tickets WHERE id = 200")
    module_shop.run("REVOKE INSERT ON tickets FROM shop")
    done = gate.result("undo", record)
    assert (done.exit_code, 'GRANT INSERT ON "public"."tickets" TO shop' in done.stderr) == (2, True)
    done = gate.result("undo", record, "--commit", "--url", shop.url)
    assert (done.exit_code, "is not the database" in done.stderr) == (2, True)
    gate.output("undo", record, "--commit", "--url", module_shop.admin_url)
    assert module_shop.value("SELECT count(*) FROM tickets WHERE id = 200") == 1
    module_shop.run("GRANT INSERT ON tickets TO shop")


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ((), "give either"),
        (("--agent", "a"), "give either"),
        (("gate-0:1", "--since", "1h"), "give either"),
        (("nonsense",), "no record"),
        (("gate-0:999999",), "no record"),
        (("--agent", "aa", "--since", "1h"), "unknown agent"),
    ],
)
def test_a_wrong_target_is_explained(gate, arguments, said):
    done = gate.result("undo", *arguments, "--commit")
    assert (done.exit_code, said in done.stderr) == (2, True), done.output


def test_a_write_by_a_function_is_listed_with_its_call(gate, module_shop):
    module_shop.run(
        "CREATE FUNCTION blank_ticket() RETURNS void LANGUAGE sql AS $$UPDATE tickets SET body = '' WHERE id = 9$$"
    )
    record = did(gate, "SELECT blank_ticket()", "b")
    heading = gate.output("undo", record, "--commit").splitlines()[0]
    assert heading.startswith(f"{record} ") and heading.endswith("SELECT blank_ticket()")


def test_a_maximum_does_not_lose_a_later_row(gate, module_shop):
    module_shop.run("""CREATE TABLE buyer (id int PRIMARY KEY, largest int); INSERT INTO buyer VALUES (1, 100);
        CREATE TABLE purchase (buyer int, amt int);
        CREATE FUNCTION raise_it() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            UPDATE buyer SET largest = greatest(largest, new.amt) WHERE id = new.buyer; RETURN NULL; END $$;
        CREATE TRIGGER raise_it AFTER INSERT ON purchase FOR EACH ROW EXECUTE FUNCTION raise_it()""")
    record = did(gate, "INSERT INTO purchase VALUES (1, 500)")
    assert gate.result("undo", record).exit_code == 0
    module_shop.run("INSERT INTO purchase VALUES (1, 300)")
    stopped = gate.result("undo", record, "--commit")
    assert (stopped.exit_code, module_shop.value("SELECT largest FROM buyer")) == (1, 500)
    assert "largest may be wrong: a trigger keeps it from public.purchase" in stopped.stdout
    assert "--allow-inexact" in stopped.stdout and "--without-triggers" not in stopped.stdout
