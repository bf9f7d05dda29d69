"""The risk score, and the checks that are made just before a statement runs."""

import json
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from support import raw
from support.trust_desk import CANCELLED, DENIED, HELD, OVER_LIMIT, both_protocols, refusal, sqlstate
from support.waiting import eventually

BIG = 'tables.big = ["select", "update", "delete"]'


@pytest.fixture(scope="module", autouse=True)
def _big_table(module_shop):
    module_shop.run("CREATE TABLE big AS SELECT id, 0 AS n FROM generate_series(1, 30000) AS id")
    module_shop.run("ALTER TABLE big ADD PRIMARY KEY (id); ANALYZE big")


def checked(desk, sql, exit_code=0):
    return json.loads(desk.fails("check", desk.name, sql, "--json", exit_code=exit_code))


def test_check_and_the_ledger_give_the_same_factors(new_agent):
    desk, agent = new_agent('risk.sensitive = ["customers"]')
    for sql, factors, timeout in [
        ("SELECT FROM tickets WHERE id = 1", {}, 30),
        ("SELECT FROM customers WHERE id = 1", {"sensitive_table": 0.15}, 30),
        ("INSERT INTO scratch VALUES (1)", {"mutating": 0.2}, 30),
        ("DELETE FROM scratch WHERE id = 1", {"critical": 0.4}, 15),
        ("UPDATE scratch SET id = 1 WHERE 1 = 1", {"mutating": 0.2, "missing_where": 0.3}, 15),
        ("DELETE FROM scratch", {"critical": 0.4, "missing_where": 0.3}, 5),
        ("TRUNCATE scratch", {"critical": 0.4, "missing_where": 0.3}, 5),
    ]:
        agent.execute(sql)
        for row in (preview := checked(desk, sql), desk.statements()[-1]):
            assert (row["risk"], row["risk_factors"]) == (pytest.approx(sum(factors.values())), factors), sql
        assert preview["timeout"] == timeout
    assert "0.7 (critical 0.4, missing_where 0.3)" in desk.run("check", desk.name, "DELETE FROM scratch")


@both_protocols
def test_refusals_raise_the_score_until_it_is_held(new_agent, clock, binary):
    desk, agent = new_agent("review.risk = 0.8")
    sql = "DELETE FROM scratch"
    assert sqlstate(agent, sql, binary=binary) is None
    assert [sqlstate(agent, "TABLE secrets") for _ in range(3)] == [DENIED] * 3
    preview = checked(desk, sql, exit_code=1)
    assert (preview["verdict"], preview["risk_factors"]["recent_refusals"]) == ("held", 0.15)
    assert sqlstate(agent, sql, binary=binary) == HELD
    clock.advance(610)
    assert checked(desk, sql)["risk"] == 0.7
    assert sqlstate(agent, sql, binary=binary) == HELD  # waiting is no way round the reviewer
    desk.approve()
    assert sqlstate(agent, sql, binary=binary) is None


def test_without_review_no_score_refuses(new_agent):
    _, agent = new_agent('risk.sensitive = ["*"]')
    assert [sqlstate(agent, "TABLE secrets") for _ in range(5)] == [DENIED] * 5
    assert sqlstate(agent, "DELETE FROM scratch") is None


@both_protocols
def test_a_risky_read_is_held_before_it_runs(new_agent, binary):
    desk, agent = new_agent('review.risk = 0.1\nrisk.sensitive = ["customers"]')
    sql = "SELECT name FROM customers WHERE id = 1"
    assert sqlstate(agent, sql, binary=binary) == HELD
    assert desk.statements()[-1]["outcome"] == "held"
    desk.approve()
    assert agent.execute(sql, binary=binary).fetchall() == [("Ada Visser",)]
    assert sqlstate(agent, sql, binary=binary) == HELD


def test_a_risky_read_can_wait(new_agent):
    desk, agent = new_agent('review = { risk = 0.1, wait = "30s" }\nrisk.sensitive = ["customers"]')
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(agent.execute, "SELECT name FROM customers WHERE id = 1")
        desk.approve()
        assert waiting.result().fetchall() == [("Ada Visser",)]


def test_departures_from_the_agents_history(new_agent, endpoint, clock):
    clock.advance(61 - clock.now() % 60)  # rows read as a minute ends would count as its usual volume
    desk, agent = new_agent(f"{BIG}\nthresholds.select = 30000")
    for n in range(20):
        agent.execute(f"SELECT id AS c{n} FROM tickets WHERE id = 1")
    new = "SELECT id FROM big WHERE id = 1"
    eventually(lambda: checked(desk, new)["risk_factors"] == {"new_table": 0.05, "new_shape": 0.05})
    for factors in ({"new_table", "new_shape"}, set()):
        agent.execute(new)
        assert desk.statements()[-1]["risk_factors"].keys() == factors
    eventually(lambda: agent.execute("SELECT id FROM big LIMIT 5000") and desk.events("anomaly"))
    assert eventually(lambda: endpoint.about(desk.name, "anomaly"))
    agent.execute(new)
    assert desk.statements()[-1]["risk_factors"] == {"unusual_volume": 0.1}


@both_protocols
def test_timeouts_tighten_with_the_score(new_agent, count, binary):
    _, agent = new_agent('timeouts = { elevated = "100ms" }')
    slow = "WHERE id = 1 AND pg_sleep({}) IS NOT NULL"
    assert sqlstate(agent, f"UPDATE tickets SET open = true {slow.format(0.7)}", binary=binary) is None
    late = refusal(agent, f"DELETE FROM tickets {slow.format(20)}", binary=binary)
    assert (late.sqlstate, count("tickets")) == (CANCELLED, 300)
    assert "risk" in str(late)
    assert agent.execute("SELECT 1").fetchone() == (1,)


@both_protocols
def test_a_doomed_write_takes_no_write_lock(new_agent, owner, binary):
    desk, agent = new_agent(f'{BIG}\ntimeouts.lock = "1s"')
    with owner.transaction():
        owner.execute("LOCK big IN EXCLUSIVE MODE")  # lets only readers in
        doomed = refusal(agent, "DELETE FROM big", binary=binary)
        assert (doomed.sqlstate, "at least 10000 rows" in str(doomed)) == (OVER_LIMIT, True)
    for sql in ("DELETE FROM big", "UPDATE big SET n = 1 WHERE true", "WITH d AS (DELETE FROM big) SELECT 1"):
        assert "at least 10000 rows" in str(refusal(agent, sql, binary=binary))
    assert owner.execute("SELECT count(*) FROM big WHERE xmax <> 0").fetchone() == (0,)
    assert desk.statements()[-1]["rule"] == "threshold.delete"


def test_what_is_not_doomed_runs(new_agent):
    desk, agent = new_agent(f'{BIG}\nbudgets.update = "unlimited"')
    for sql in (
        "DELETE FROM big WHERE id < 0",
        "EXPLAIN DELETE FROM big",
        "DELETE FROM big USING scratch",
        "MERGE INTO big USING scratch ON true WHEN MATCHED THEN DELETE",
    ):
        assert sqlstate(agent, sql) is None, sql
    agent.execute(f"SET sqlgate.token = '{desk.mint('update', 'big', 10**18)}'")
    assert agent.execute("UPDATE big SET n = 0").rowcount == 30000


@both_protocols
def test_max_cost(new_agent, binary):
    _, agent = new_agent(f'{BIG}\nmax_cost = 100\ntables."made_*" = ["create", "drop", "select", "insert"]')
    costly = "SELECT count(*) FROM big"
    for sql in (
        costly,
        costly,  # now a known shape
        f"EXPLAIN (ANALYZE) {costly}",
        f"CREATE TABLE made_copy AS {costly}",
        f"DECLARE c CURSOR WITH HOLD FOR {costly}",
        "COPY big (id) TO STDOUT",
        f"COPY ({costly}) TO STDOUT",
        "UPDATE big SET n = 1 WHERE n = 5",
    ):
        assert "planner's estimate" in str(refusal(agent, sql, binary=binary)), sql
    for sql in (
        f"EXPLAIN {costly}",
        f"PREPARE p AS {costly}",
        "CREATE TABLE made_plain (a int, b int GENERATED ALWAYS AS (a) STORED)",
        "DROP TABLE made_plain",
        "SELECT count(*) FROM information_schema.columns",
        "SHOW search_path",
    ):
        assert sqlstate(agent, sql, binary=binary) is None, sql
    assert sqlstate(agent, "EXECUTE p", binary=binary) == OVER_LIMIT
    with pytest.raises(psycopg.errors.ProgramLimitExceeded, match="planner's estimate"):
        agent.cursor().executemany("UPDATE big SET n = 0 WHERE id < %s::int AND n = 5", [[1]] * 3 + [[29000]] * 3)
    ranged = "SELECT count(*) FROM big WHERE id < %s"
    assert agent.execute(ranged, [3], binary=binary).fetchone() == (2,)
    assert sqlstate(agent, ranged, [29000], binary=binary) == OVER_LIMIT


def test_asking_for_the_cost_runs_no_argument(start_gate, shop):
    shop.run("CREATE TABLE counted (id serial, n int)")
    agent = start_gate('agents.a = { tables.counted = ["select", "insert"], max_cost = 1e6 }').raw("a")
    assert raw.sqlstates(agent.query("PREPARE p (int) AS INSERT INTO counted VALUES ($1); EXECUTE p (1)")) == []
    assert raw.sqlstates(agent.query("COPY counted (id, n) TO STDOUT")) == []
    assert raw.sqlstates(agent.query("EXECUTE p (nextval('counted_id_seq'))")) == ["54000"]
    assert not shop.value("SELECT is_called FROM counted_id_seq")


PLANNING = """
CREATE FUNCTION secret() RETURNS text STABLE LANGUAGE plpgsql
    AS 'BEGIN RETURN (SELECT ''CANARY'' FROM customers LIMIT 1); END';
CREATE VIEW planned AS SELECT id FROM customers WHERE id = secret()::int
"""
LONG_NAME = "x" * 70


def test_asking_for_the_cost_changes_no_answer_and_hides_no_error(start_gate, shop):
    shop.run(PLANNING)
    gate = start_gate('agents.a = { tables = { planned = ["select"], "pg_temp.*" = ["create"] }, max_cost = 1e6 }')
    agent = gate.raw("a")
    with raw.RawClient.connect(shop.url) as direct:
        for sql in (
            "SELECT 1; SELECT 'é' FROM planned WHERE id = 'x'",
            "COPY (SELECT 1 WHERE 1 = 'x') TO STDOUT",
            f"SELECT 1 AS {LONG_NAME}",
            "CREATE TEMP TABLE z AS SELECT 1 / 0 WITH NO DATA",
        ):
            through, plain = (
                [(r.kind, r.kind == "E" and r.fields.get("P")) for r in c.query(sql)] for c in (agent, direct)
            )
            assert through == plain
    failed = agent.query("TABLE planned")
    assert raw.sqlstates(failed) == ["22P02"] and b"CANARY" not in failed[0].body
    assert [gate.ledger()[-1][key] for key in ("sql", "outcome")] == ["TABLE planned", "failed"]
    assert raw.sqlstates(agent.query("PREPARE p (float) AS SELECT $1; EXECUTE p (random())")) == ["54000"]
