"""A cancel can land on any message that the gate sends, its own included. So each one is failed in turn.

The oracle is a direct connection on which the same statement fails: the agent must hear the same from there on, and
the same rows must commit. The ledger must agree with the table, and the session must still measure exactly.
Without SQLGATE_TEST_LONG=1, most conversations have only every seventh message failed.
"""

import itertools
import re
from urllib.parse import urlsplit

import pytest
from support import raw
from support.faults_rig import LONG
from support.interrupter import NAME, Interrupter
from support.proxies import at_port

SCHEMA = """
CREATE TABLE log (run int, n int, PRIMARY KEY (run, n));
CREATE TABLE notes (id serial PRIMARY KEY, run int, n int, FOREIGN KEY (run, n) REFERENCES log ON DELETE CASCADE);
CREATE INDEX ON notes (run, n);
CREATE TABLE three AS SELECT n FROM generate_series(1, 3) n;
CREATE SCHEMA other; CREATE TABLE other.three AS SELECT 4 AS n
"""
POLICY = """
[roles.all]
tables = { "*.three" = ["select", "update"], "pg_temp.*" = ["create", "select", "insert"] }
thresholds.update = 2
budgets = { update = 100000, insert = 100000, delete = 100000 }
[roles.log]
tables = { log = ["select", "insert", "delete"], notes = ["select", "insert", "delete"] }
[agents]
a.roles = ["all", "log"]
migrator = { roles = ["all", "log"], tables."public.*" = ["create", "alter"], migrations.schemas = ["public"] }
"""
ONE, TWO, THREE = (f"INSERT INTO log VALUES (RUN, {n})" for n in (1, 2, 3))
LOOK = "SELECT n FROM log WHERE run = RUN ORDER BY n"
DRY_RUN_OFF = "SET sqlgate.dry_run = off"
# Each is a list of requests. Those with a semicolon go as one Query, or as a pipeline with one Sync.
CONVERSATIONS = {
    "autocommit": [ONE, LOOK, f"{TWO}; {LOOK}"],
    "block": ["BEGIN", ONE, LOOK, TWO, "COMMIT"],
    "script": [f"BEGIN; {ONE}; COMMIT; {TWO}; ROLLBACK; {THREE}"],
    "chain": ["BEGIN", "SET LOCAL TimeZone = 'Asia/Tokyo'", ONE, "COMMIT AND CHAIN", TWO, "ROLLBACK AND CHAIN", "END"],
    "savepoints": ["BEGIN", ONE, "SAVEPOINT s", TWO, "ROLLBACK TO s", THREE, "COMMIT"],
    "mistakes": [ONE, "BEGIN", "SAVEPOINT s", ONE, "ROLLBACK TO s", TWO, "COMMIT", TWO],
    "cascade": [f"{ONE}; INSERT INTO notes (run, n) VALUES (RUN, 1)", "DELETE FROM log WHERE run = RUN"],
    "path": ["PREPARE p AS TABLE three", "SET search_path = other, public", "EXECUTE p", ONE],
    "dry run": ["SET sqlgate.dry_run = on", DRY_RUN_OFF, "SHOW sqlgate.dry_run", DRY_RUN_OFF],
    "cursor": ["BEGIN", ONE, f"DECLARE c CURSOR WITH HOLD FOR {LOOK}", "COMMIT", "FETCH c"],
    "temporary": ["BEGIN", "CREATE TEMP TABLE three AS SELECT 5 AS n", ONE, "COMMIT", "TABLE three", "DISCARD TEMP"],
    "migration": [f'CREATE TABLE "tRUN" (n int); {ONE}', "CREATE INDEX CONCURRENTLY IF NOT EXISTS i ON three (n)"],
}
IN_FULL = [("block", "extended"), ("mistakes", "simple")]
ENDS = re.compile(r"COMMIT|END|ROLLBACK(?! TO)|.*CONCURRENTLY").match
runs = itertools.count(1)


@pytest.fixture(scope="module")
def relay(module_shop):
    module_shop.run("DROP TABLE scheduled_resets;" + SCHEMA)
    relay = Interrupter(urlsplit(module_shop.url).port)
    yield relay
    relay.close()


@pytest.fixture(scope="module")
def gate(start_module_gate, module_shop, relay):
    return start_module_gate(POLICY, upstream=at_port(module_shop.url, relay.port))


@pytest.fixture(scope="module")
def direct(module_shop):
    with raw.RawClient.connect(module_shop.url) as client:
        yield client


def ask(client, protocol, statements, run):
    texts = [sql.replace("RUN", str(run)) for sql in statements]
    client.send(raw.query("; ".join(texts)) if protocol == "simple" else b"".join(map(raw.extended, texts)) + raw.SYNC)
    replies = [client.read()]
    while replies[-1].kind != "Z" and not (replies[-1].kind == "E" and replies[-1].fields["S"] == "FATAL"):
        replies.append(client.read())
    return replies


def results(replies):
    """The rows and tags up to the last statement that ended."""
    told = [reply for reply in replies if reply.kind in "DC"]
    return told[: raw.kinds(told).rfind("C") + 1]


def compare(agent, direct, protocol, statements, run):
    """False if the gate has ended the session, as it must if that may have been left writable."""
    replies = ask(agent, protocol, statements, run)
    errors, done = raw.sqlstates(replies), raw.kinds(replies).count("C")
    if replies[-1].kind != "Z":
        assert (errors[-1], "CONCURRENTLY" in statements[-1]) == ("57014", True), replies
        return False
    if errors != ["57014"]:
        expected = ask(direct, protocol, statements, -run)
        assert errors == raw.sqlstates(expected), replies
    else:
        assert not (done == len(statements) and ENDS(statements[-1])), replies
        expected = ask(direct, protocol, [*statements[:done], "SELECT 1 / 0"], -run)
        if done < len(statements) and ENDS(statements[done]) and replies[-1].body == b"I":
            expected[-1] = direct.query("ROLLBACK")[-1]
    assert (results(replies), replies[-1]) == (results(expected), expected[-1]), replies
    return True


@pytest.mark.parametrize("protocol", ["simple", "extended"])
@pytest.mark.parametrize("name", CONVERSATIONS)
def test_each_message_is_cancelled_in_turn(gate, relay, direct, module_shop, name, protocol):
    own_runs = []
    stride = 1 if LONG or (name, protocol) in IN_FULL else 7
    for place in itertools.count(1, stride):
        own_runs.append(run := next(runs))
        direct.query("ROLLBACK")
        direct.query("DISCARD ALL")
        with gate.raw("migrator" if name == "migration" else "a", application_name=NAME) as agent:
            relay.countdown = place
            is_alive = all(compare(agent, direct, protocol, each.split("; "), run) for each in CONVERSATIONS[name])
            was_reached, relay.countdown = not relay.countdown, 0
            if is_alive:
                assert compare(agent, direct, protocol, ["ROLLBACK"], run)
                assert compare(agent, direct, protocol, [LOOK], run)
                probes = (agent.query(f"UPDATE public.three SET n = n WHERE n <= {most}") for most in (2, 3))
                assert list(map(raw.sqlstates, probes)) == [[], ["54000"]], place
        if not was_reached:
            break
    assert place > len(CONVERSATIONS[name])

    if name != "cascade":
        stored = module_shop.rows(f"SELECT run, n FROM log WHERE run BETWEEN {own_runs[0]} AND {run}")
        found = (re.search(r"INTO log VALUES \((\d+), (\d)", row["sql"]) for row in gate.ledger("--outcome=committed"))
        recorded = [(int(each[1]), int(each[2])) for each in found if each and int(each[1]) in own_runs]
        assert sorted(recorded) == sorted(stored)
