"""One stranger or agent misbehaves, and the others are still served."""

import asyncio
import contextlib
import hashlib
import resource
import select
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from psycopg.conninfo import make_conninfo
from support import raw
from support.waiting import eventually

from sqlgate.server import floods
from sqlgate.wire import startup

POLICY = """
[agents.loud]
tables = { tickets = ["select"] }

[agents.quiet]
tables = { tickets = ["select"] }
"""
REFUSED = "SELECT * FROM customers"


@pytest.fixture
def gate(faulty_gate, module_shop):
    return faulty_gate(POLICY, module_shop.url)


def is_served(gate, agent="quiet"):
    with gate.connect(agent) as connection:
        return connection.execute("SELECT count(*) > 0 FROM tickets").fetchone()[0]


def test_silent_sockets_make_way_for_a_real_login(gate):
    extra, (soft, hard) = 50, resource.getrlimit(resource.RLIMIT_NOFILE)
    established = gate.connect("quiet")
    with contextlib.ExitStack() as held:
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2 * floods.MAX_WAITING), hard))
        held.callback(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))
        poller = select.poll()
        for _ in range(floods.MAX_WAITING + extra):
            silent = held.enter_context(socket.create_connection(("127.0.0.1", gate.port)))
            poller.register(silent, select.POLLIN)
        eventually(lambda: len(poller.poll(0)) == extra)
        assert is_served(gate)
        assert established.execute("SELECT 1").fetchone() == (1,)


def test_the_most_crowded_address_loses_its_oldest(monkeypatch):
    monkeypatch.setattr(floods, "MAX_WAITING", 3)
    lobby, dropped = floods.PendingLogins(), []

    async def wait(address, number):
        try:
            async with asyncio.timeout(None) as deadline:
                with lobby.waiting(address, deadline):
                    await asyncio.sleep(0.2)
        except TimeoutError:
            dropped.append(number)

    async def arrive():
        await asyncio.gather(*(wait(address, number) for number, address in enumerate("abbbbc")))

    asyncio.run(arrive())
    assert dropped == [1, 2, 3]


def fail_to_log_in(url, **changes):
    with pytest.raises(psycopg.OperationalError, match="password authentication failed"):
        psycopg.connect(make_conninfo(url, password="wrong", **changes))


def test_failed_logins_are_slowed_and_summed_up_and_lock_nobody_out(gate):
    url, each = gate.url("loud"), 2 * floods.FAILURES_AT_ONCE
    with ThreadPoolExecutor(2 * each) as pool:
        failures = [pool.submit(fail_to_log_in, url) for _ in range(each)]
        failures += [pool.submit(fail_to_log_in, url, user=f"nobody{number}") for number in range(each)]
        assert is_served(gate, "loud")
        for failure in failures:
            failure.result()
    began = time.monotonic()
    for _ in range(2):  # the allowance may have regained one
        fail_to_log_in(url, user="nobody")
    assert time.monotonic() - began > floods.FAILURE_DELAY_SECONDS / 2
    gate.stop()
    for agent, failed in (("loud", each), ("", each + 2)):
        facts = [event["facts"] for event in gate.events("login_failed") if event["agent"] == agent]
        assert sum(fact.get("more", 1) for fact in facts) == failed
        assert len(facts) < floods.FAILURES_AT_ONCE + 8


def test_bad_greetings_do_not_fill_the_log(gate):
    printed = len(gate.log)
    for _ in range(200):
        with raw.RawClient(gate.port) as client:
            client.send(startup.startup_message({"user": "loud", "options": "x" * 9000}))
            assert raw.sqlstates(client.read_to_end()) == ["42601"]
    gate.stop()
    assert len(gate.log) - printed < 12_000
    assert "connections turned away: 1" in gate.log


def test_one_agent_cannot_take_all_of_the_servers_connections(faulty_gate, shop):
    shop.run(f"ALTER DATABASE {shop.name} CONNECTION LIMIT 16")
    gate = faulty_gate(POLICY, shop.url)
    seats, url = 12, gate.url("loud")

    def connect(_):
        try:
            return psycopg.connect(url)
        except psycopg.OperationalError as error:
            return str(error)

    with ThreadPoolExecutor(2 * seats) as pool:
        results = list(pool.map(connect, range(2 * seats)))
    admitted = [result for result in results if not isinstance(result, str)]
    assert len(admitted) == seats
    assert all("too many connections" in result for result in results if isinstance(result, str))
    assert is_served(gate)
    for connection in admitted:
        connection.close()
    eventually(lambda: len(gate.events("logout")) > seats)
    assert is_served(gate, "loud")


def test_a_login_that_the_server_refuses_gives_its_seat_back(gate):
    gate.rewrite_policy(POLICY + "max_connections = 1")
    eventually(lambda: len(gate.events("policy")) == 2)
    with pytest.raises(psycopg.OperationalError, match="TimeZone"):
        gate.connect("quiet", options="-c timezone=nowhere")
    assert is_served(gate)


def test_a_flood_of_refusals_is_paced_and_each_is_recorded(gate):
    client, sent = gate.raw("loud"), floods.REFUSALS_AT_ONCE + 1000
    began = time.monotonic()
    client.send(raw.query(REFUSED) * sent)
    for _ in range(floods.REFUSALS_AT_ONCE):
        assert raw.sqlstates(client.read_until()) == ["42501"]
    other, quiet = gate.raw("loud"), gate.raw("quiet")
    for _ in range(3):
        assert raw.sqlstates(other.query(REFUSED)) == ["42501"]
    for _ in range(200):
        assert raw.sqlstates(quiet.query(REFUSED)) == ["42501"]
    assert is_served(gate, "loud")
    gate.kill()
    earned = floods.REFUSALS_AT_ONCE + floods.REFUSALS_PER_SECOND * (time.monotonic() - began)
    answered = floods.REFUSALS_AT_ONCE + len(raw.sqlstates(client.read_to_end())) + 3
    assert answered <= len(gate.ledger("--agent", "loud", "--outcome", "denied")) <= earned + 2


def test_long_refused_statements_are_kept_whole_until_they_flood(gate):
    client, sql = gate.raw("loud"), f"{REFUSED} -- {'x' * 60_000}"
    for _ in range(count := 2 * floods.TEXT_AT_ONCE // len(sql)):
        assert raw.sqlstates(client.query(sql)) == ["42501"]
    client.query(REFUSED)
    gate.stop()
    first, *_, last, short = rows = gate.ledger("--outcome", "denied")
    assert (len(rows), first["sql"], short["sql"]) == (count + 1, sql, REFUSED)
    assert last["sql"] == sql[: floods.KEPT_CHARACTERS]
    assert last["notes"]["cut"] == {"bytes": len(sql), "sha256": hashlib.sha256(sql.encode()).hexdigest()}
    assert sum(len(row["sql"]) for row in rows) < 1.1 * floods.TEXT_AT_ONCE
    gate.output("ledger", "verify")
    with pytest.raises(AssertionError, match="only the start of its text was kept"):
        gate.output("replay", "--policy", gate.config, "--json", "--record", last["id"])
