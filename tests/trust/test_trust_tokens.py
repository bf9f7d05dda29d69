"""Tokens, and credentials that are narrowed to a task."""

import asyncio
import subprocess
import sys

import jwt
import pytest
from support.trust_desk import DENIED, FILL, OVER_LIMIT, all_at_once, both_protocols, refusal, sqlstate

import sqlgate
from sqlgate.errors import SqlgateError


def offer(connection, token):
    return sqlstate(connection, f"SET sqlgate.token = '{token}'")


@both_protocols
def test_a_token_is_spent_once_and_only_when_needed(new_agent, count, binary):
    desk, agent = new_agent()
    token = desk.mint("insert", "scratch", 20)
    assert offer(agent, token) is None
    assert sqlstate(agent, "INSERT INTO scratch VALUES (0)", binary=binary) is None
    assert sqlstate(agent, FILL, binary=binary) is None
    again = refusal(agent, FILL, binary=binary)
    assert (again.sqlstate, count("scratch")) == (OVER_LIMIT, 21)
    assert "has been spent" in str(again)
    [minted] = desk.action("token mint")
    assert [row["grant"] for row in desk.statements("--outcome", "committed")] == ["", minted["grant"]]
    assert not any(token in file.read_text() for file in desk.gate.state_dir.glob("ledger/**/*.jsonl"))
    assert "there is no request" in desk.fails("review", "show", minted["grant"])


def test_it_covers_one_operation_table_and_count(new_agent):
    desk, agent = new_agent()
    offer(agent, desk.mint("delete", "tickets", 20))
    for sql in (
        "DELETE FROM tickets WHERE id <= 21",
        "UPDATE tickets SET open = false WHERE id <= 20",
        "DELETE FROM customers WHERE id = 1",
        "SELECT * FROM tickets",
    ):
        assert sqlstate(agent, sql) == OVER_LIMIT, sql
    assert sqlstate(agent, "DELETE FROM secrets") == DENIED
    with agent.transaction():
        agent.execute("DELETE FROM tickets WHERE id <= 12")
        agent.execute("DELETE FROM tickets WHERE id <= 20")


@pytest.mark.parametrize(
    ("table", "sql"),
    [
        ("events_2025", "UPDATE events_2025 SET kind = kind"),
        ("EVENTS", "UPDATE events SET kind = kind WHERE year = 2026"),
        ("open_tickets", "UPDATE open_tickets SET body = '' WHERE id <= 60"),
    ],
)
def test_partitions_and_views_go_by_the_table_that_is_measured(new_agent, table, sql):
    desk, agent = new_agent()
    offer(agent, desk.mint("update", table, 60))
    assert sqlstate(agent, sql) is None


@both_protocols
def test_a_token_for_a_read(new_agent, binary):
    desk, agent = new_agent()
    offer(agent, desk.mint("select", "events", 100))
    assert sqlstate(agent, "SELECT t.* FROM tickets t JOIN events USING (id) LIMIT 60") == OVER_LIMIT
    assert len(agent.execute("SELECT * FROM events_2025", binary=binary).fetchall()) == 60
    assert sqlstate(agent, "SELECT * FROM events_2025", binary=binary) == OVER_LIMIT
    offer(agent, desk.mint("select", "events", 100))
    assert sqlstate(agent, "SELECT * FROM events", binary=binary) == OVER_LIMIT


def test_bad_tokens_are_refused_and_recorded(new_agent, clock):
    (desk, agent), (other, _) = new_agent(), new_agent()
    spent, expired = desk.mint("insert", "scratch", 20, "--ttl", "1h"), desk.mint("insert", "scratch", 20)
    offer(agent, spent)
    agent.execute(FILL)
    clock.advance(301)
    claims = jwt.decode(desk.mint("insert", "scratch", 20), options={"verify_signature": False})
    forged = [jwt.encode(claims, "k" * 32), jwt.encode(claims, None, "none"), "né.a.t"]
    for token in (spent, expired, other.mint("insert", "scratch", 20), *forged):
        assert offer(agent, token) == DENIED
    assert [row["rule"].removeprefix("token.") for row in desk.statements("--outcome", "denied")] == [
        *("spent", "expired", "foreign", "forged", "forged", "forged")
    ]
    sqlstate(agent, "SELECT set_config('sqlgate.token', %s, false)", [forged[0]])
    assert sqlstate(agent, FILL) == OVER_LIMIT


def test_a_token_that_expires_after_it_was_offered(new_agent, clock):
    desk, agent = new_agent()
    assert offer(agent, desk.mint("insert", "scratch", 20, "--ttl", "1m")) is None
    clock.advance(61)
    assert "has expired" in str(refusal(agent, FILL))


def test_concurrent_connections_spend_a_token_once(new_agent, count):
    desk, agent = new_agent()
    token, connections = desk.mint("insert", "scratch", 20), [agent, *(desk.connect() for _ in range(5))]
    assert [offer(connection, token) for connection in connections] == [None] * 6
    assert all_at_once(connections, FILL).count(None) == 1
    assert count("scratch") == 20


def test_what_cannot_be_minted(new_agent):
    desk, _ = new_agent()
    for operation, table, rows, cause in [
        ("select", "secrets", "5", "does not let"),
        ("delete", "orders", "5", "does not let"),
        ("truncate", "scratch", "5", "is not one of"),
        ("delete", "nothing", "5", "no table or view public.nothing"),
        ("delete", "*", "5", "not the glob"),
        ("delete", "a b", "5", "is not a name"),
        ("delete", "tickets", "0", "at least 1 row"),
        ("delete", "tickets", "-1", "negative"),
    ]:
        assert cause in desk.fails(
            "token", "mint", desk.name, "--operation", operation, "--table", table, "--rows", rows
        )
    assert desk.action("token mint") == []


def test_minting_from_python_inside_an_event_loop(new_agent, monkeypatch):
    desk, agent = new_agent()
    for name, value in desk.gate.env.items():
        monkeypatch.setenv(name, value)
    wanted = {"operation": "insert", "table": "scratch", "rows": 20, "config": desk.gate.config}

    async def orchestrator():
        return sqlgate.mint_token(desk.name, ttl=90, **wanted)

    offer(agent, asyncio.run(orchestrator()))
    assert sqlstate(agent, FILL) is None
    with pytest.raises(SqlgateError, match="unknown agent"):
        sqlgate.mint_token("nobody", **wanted)


def test_importing_the_package_loads_nothing_else():
    script = "import sqlgate, sys; print([m for m in sys.modules if m.startswith(('sqlgate.', 'jwt'))])"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


def test_narrowed_credentials(new_agent, count):
    desk, whole = new_agent()
    reader, narrow = desk.connect("--read-only"), desk.connect("--table", "scratch", "--table", "events")
    for sql, wanted in {
        "SELECT FROM tickets LIMIT 1": [None, None, DENIED],
        "SELECT FROM events_2025 LIMIT 1": [None, None, None],
        "INSERT INTO scratch VALUES (1)": [None, DENIED, None],
        "DELETE FROM events WHERE id = 1": [DENIED, DENIED, DENIED],
    }.items():
        assert [sqlstate(connection, sql) for connection in (whole, reader, narrow)] == wanted, sql
    token = desk.mint("delete", "tickets", 20)
    for connection in (reader, narrow):
        offer(connection, token)
        assert sqlstate(connection, "SELECT purge_tickets(20)") is not None
    assert count("tickets") == 300
    assert [(row["read_only"], row["tables"]) for row in desk.listed("agent", "list")] == [
        (False, []),
        (True, []),
        (False, ["public.scratch", "public.events"]),
    ]
    for table, cause in {
        "secrets": "cannot widen",
        "events_2025": "partition",
        "orders_id_seq": "no table",
    }.items():
        assert cause in desk.fails("agent", "url", desk.name, "--table", table)
