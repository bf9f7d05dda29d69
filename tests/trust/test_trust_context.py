"""Hours, rate, connections, the breaker, roles, notes in the ledger and the shadow policy."""

import json
from datetime import datetime
from pathlib import Path

import psycopg
import pytest
from click.testing import CliRunner
from support.trust_desk import DENIED, FILL, OVER_LIMIT, WRITER, both_protocols, sqlstate
from support.waiting import eventually

from sqlgate.admission.schedule import spelt
from sqlgate.cli.main import main
from sqlgate.errors import SqlgateError
from sqlgate.policy.file import load, parse
from sqlgate.policy.hours import Period


def at(text):
    return datetime.fromisoformat(text).timestamp()


@pytest.mark.parametrize(
    ("period", "inside", "outside"),
    [
        ("Mon - Fri 9-17", "05T09:00", "05T17:00"),
        ("sat,sun", "03T23:59", "04T00:00"),
        ("fri-mon", "04T12:00", "05T12:00"),
        ("friday 22:00-06:00", "02T05:59", "01T05:59"),
        ("18:30-24:00", "01T23:59", "02T00:00"),
    ],
)
def test_periods(period, inside, outside):
    found = [Period.parse(period).includes(datetime.fromisoformat(f"2100-01-{m}")) for m in (inside, outside)]
    assert found == [True, False]  # the 1st is a Friday


@pytest.mark.parametrize("text", ["", "9-9", "25:00-26:00", "09:60-10:00", "mo", "mon 9", "weekdays"])
def test_bad_periods(text):
    with pytest.raises(ValueError, match=r"expected days|not a time|not a weekday"):
        Period.parse(text)


@both_protocols
def test_hours_in_a_named_zone(new_agent, clock, count, binary):
    desk, agent = new_agent('time_zone = "America/New_York"\nhours.delete = "mon-fri 09:00-17:00"')
    sql = "DELETE FROM tickets WHERE id = 0"
    for moment, wanted in {
        "2100-01-04T13:30Z": DENIED,
        "2100-01-04T14:00Z": None,
        "2100-01-09T15:00Z": DENIED,  # a Saturday
        "2100-07-05T13:30Z": None,  # summer time
    }.items():
        clock.set(at(moment))
        assert sqlstate(agent, sql, binary=binary) == wanted, moment
    agent.execute("BEGIN; DELETE FROM tickets WHERE id = 1")
    clock.set(at("2100-07-05T21:00Z"))
    assert sqlstate(agent, "COMMIT", binary=binary) == DENIED
    assert sqlstate(agent, "SELECT purge_tickets(1)", binary=binary) == DENIED
    assert (sqlstate(agent, "UPDATE tickets SET open = true WHERE id = 1"), count("tickets")) == (None, 300)
    preview = json.loads(desk.fails("check", desk.name, sql, "--json", exit_code=1))
    assert (preview["rule"], preview["hours"]) == (
        "hours",
        {"delete": "mon-fri 09:00-17:00 (America/New_York)"},
    )


def test_the_rate_is_shared_by_connections(new_agent, clock):
    desk, agent = new_agent('rate = { statements = 5, window = "1m" }')
    connections = [agent, desk.connect()] * 3
    assert [sqlstate(connection, "SELECT 1") for connection in connections] == [None] * 5 + [OVER_LIMIT]
    assert sqlstate(agent, "ROLLBACK") is None
    clock.advance(61)
    assert sqlstate(agent, "SELECT 1") is None


def test_the_connection_count(new_agent):
    desk, agent = new_agent("max_connections = 2")
    desk.connect()
    with pytest.raises(psycopg.OperationalError, match="connections"):
        desk.connect()
    agent.close()
    eventually(lambda: desk.events("logout"))
    assert sqlstate(desk.connect(), "SELECT 1") is None


def test_the_breaker_freezes(new_agent, clock, endpoint):
    desk, agent = new_agent('breaker = { refusals = 3, window = "1m" }')
    assert [sqlstate(agent, "TABLE secrets") for _ in range(2)] == [DENIED] * 2
    clock.advance(61)
    found = [sqlstate(agent, sql) for sql in ("TABLE secrets", "SELECT 1 +", FILL, "SELECT 1")]
    assert found == [DENIED, "42601", OVER_LIMIT, None]
    sqlstate(agent, "TABLE secrets")
    eventually(lambda: sqlstate(agent, "SELECT 1"))
    with pytest.raises(psycopg.OperationalError, match="frozen"):
        desk.connect()
    assert desk.events("freeze") == [{"by": "breaker"}]
    assert eventually(lambda: endpoint.about(desk.name, "freeze"))
    desk.run("agent", "unfreeze", desk.name)
    assert sqlstate(desk.connect(), "SELECT 1") is None


def test_thresholds_of_an_agent_with_a_role(new_agent):
    (desk, agent), (other, _) = new_agent('tables.events = ["delete"]'), new_agent()

    def limits(of):
        return {row["operation"]: row["limit"] for row in of.listed("threshold", "list") if not row["default"]}

    inherited = {"insert": 10, "update": 10, "delete": 10, "select": 50}
    assert limits(desk) == inherited
    assert sqlstate(agent, "DELETE FROM events WHERE id = 0; SELECT FROM events LIMIT 1") is None
    assert "is 20 (was 10)" in desk.run("threshold", "set", desk.name, "insert", 20)
    assert (limits(desk), limits(other)) == (inherited | {"insert": 20}, inherited)
    eventually(lambda: sqlstate(agent, FILL) is None)
    assert "is 10 (was 20)" in desk.run("threshold", "unset", desk.name, "insert")
    assert "inherits it" in desk.fails("threshold", "unset", desk.name, "insert")
    assert limits(desk) == inherited


def test_how_roles_merge():
    text = b"""upstream = "postgresql://"
    [roles.base]
    tables.t = ["select"]
    masks."t.a" = "deny"
    row_filters.t = "a > 0"
    hours = { select = "mon", delete = "mon" }
    thresholds = { update = 1, delete = 1 }
    [roles.middle]
    roles = ["base"]
    thresholds.delete = 2
    [agents.a]
    roles = ["middle"]
    tables.t = ["delete"]
    masks."t.a" = "partial"
    row_filters.t = "b > 0"
    hours.select = "tue"
    """
    agent = parse(text, Path("sqlgate.toml")).policy.agent("a")
    assert list(agent.tables.values()) == [{"select", "delete"}]
    assert list(agent.masks.values()) == ["deny"]
    [condition] = agent.row_filters.values()
    assert "a > 0" in condition and "b > 0" in condition
    assert {name: spelt(periods) for name, periods in agent.hours.items()} == {
        "select": "tue",
        "delete": "mon",
    }
    assert (agent.thresholds.insert, agent.thresholds.update, agent.thresholds.delete) == (1000, 1, 2)
    for role, cause in {b"middle": "inherits from itself", b"bass": "did you mean 'base'"}.items():
        with pytest.raises(SqlgateError, match=cause):
            parse(text.replace(b'["base"]', b'["%b"]' % role), Path("sqlgate.toml"))


def test_the_starter_policy_holds_high_risk_and_scans(shop, tmp_path):
    config = tmp_path / "sqlgate.toml"
    assert CliRunner().invoke(main, ["init", "--upstream", shop.url, "--config", str(config)]).exit_code == 0
    agent = load(config).policy.agent("assistant")
    assert (agent.review.risk, agent.scan.injection) == (0.8, "record")
    assert agent.scan.redact == {"card", "ssn", "api_key", "private_key"}


def test_a_shadow_policy_that_does_not_fit_disturbs_nothing(start_gate, tmp_path):
    shadow = tmp_path / "next.toml"
    shadow.write_text('[agents.a]\ntables.tickets = ["select"]\nmasks."tickets.nothing" = "null"')
    gate = start_gate(f'shadow_policy = "{shadow}"\n[agents.a]{WRITER}')
    assert sqlstate(gate.connect("a"), "SELECT * FROM tickets LIMIT 1") is None
    assert gate.ledger()[-1]["shadow"] == "privacy"


@both_protocols
def test_notes_are_recorded_and_change_nothing(new_agent, binary):
    desk, agent = new_agent()
    agent.execute("SET sqlgate.reason = 'approved by the owner'", binary=binary)
    agent.execute("SELECT set_config('sqlgate.context', %s, false)", ['{"run": 7}'], binary=binary)
    assert sqlstate(agent, "TABLE secrets /*route='%2Fpay',traceparent='00-ab'*/", binary=binary) == DENIED
    assert desk.statements()[-1]["notes"] == {
        "reason": "approved by the owner",
        "context": '{"run": 7}',
        "tags": {"route": "/pay", "traceparent": "00-ab"},
    }
    agent.execute("RESET ALL")
    agent.execute("SELECT 1")
    assert desk.statements()[-1]["notes"] == {}
    assert not any("the owner'" in file.read_text() for file in desk.gate.state_dir.glob("ledger/**/*.jsonl"))


def test_a_shadow_threshold_counts_all_of_a_long_result(start_gate, tmp_path):
    shadow = tmp_path / "next.toml"
    shadow.write_text("[agents.a]\nthresholds = { select = 49 }")
    gate = start_gate(f'shadow_policy = "{shadow}"\n[agents.a]{WRITER}')
    assert sqlstate(gate.connect("a"), "SELECT repeat('x', 50000) FROM generate_series(1, 50)") is None
    assert gate.ledger()[-1]["shadow"] == "threshold.select"


def test_a_shadow_policy_is_only_recorded(start_gate, tmp_path):
    shadow = tmp_path / "next.toml"
    shadow.write_text(
        '[agents.a]\ntables = { tickets = ["select", "delete"], secrets = ["select"] }\n'
        "thresholds = { delete = 2, select = 3 }"
    )
    gate = start_gate(f'shadow_policy = "{shadow}"\n[agents.a]{WRITER}')
    agent = gate.connect("a")
    cases = {
        "SELECT FROM tickets LIMIT 3": ("read", ""),
        "SELECT FROM tickets LIMIT 4": ("read", "threshold.select"),
        "DELETE FROM tickets WHERE id <= 2": ("committed", ""),
        "DELETE FROM tickets WHERE id <= 5": ("committed", "threshold.delete"),
        "TABLE secrets": ("denied", "allowed"),
    }
    for sql in cases:
        sqlstate(agent, sql)
    assert {row["sql"]: (row["outcome"], row["shadow"]) for row in gate.ledger()} == cases
    assert sqlstate(agent, "TABLE scratch") is None
    assert gate.ledger()[-1]["shadow"].startswith("table")

    shadow.write_text('[agents.a]\ntables.scratch = ["select"]')
    eventually(lambda: agent.execute("TABLE scratch") and gate.ledger()[-1]["shadow"] == "")
    shadow.write_text("[agents.a")
    eventually(lambda: "next.toml" in gate.log)
    assert sqlstate(agent, "TABLE scratch") is None
