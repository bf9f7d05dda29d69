"""Logging in to a real server by each method, and using the link."""

import asyncio
import socket

import psycopg
import pytest
import uvloop
from support import raw

from sqlgate.demo.postgres import free_port, throwaway_postgres
from sqlgate.wire import messages, passwords, startup
from sqlgate.wire.conninfo import Upstream
from sqlgate.wire.upstream import UpstreamError, connect

PASSWORD = "pä:ss\\word"
METHODS = {"by_trust": "trust", "by_password": "password", "by_md5": "md5", "by_scram": "scram-sha-256"}


@pytest.fixture(scope="module")
def server(pg_bin):
    rules = [f"host all {role} 127.0.0.1/32 {method}" for role, method in METHODS.items()]
    with throwaway_postgres(pg_bin, hba="\n".join([*rules, "local all all trust"])) as running:
        with psycopg.connect(host=str(running.folder), port=running.port, user="postgres") as admin:
            for role in METHODS:
                admin.execute(f"SET password_encryption = '{'md5' if role == 'by_md5' else 'scram-sha-256'}'")
                admin.execute(f"CREATE ROLE {role} LOGIN PASSWORD '{PASSWORD}'")
        yield running


def upstream_of(server, command=None, **keywords):
    defaults = {"host": "127.0.0.1", "port": server.port, "dbname": "postgres", "user": "by_trust"}
    return Upstream.parse(psycopg.conninfo.make_conninfo(**defaults | keywords), command)


def using(upstream, scenario, settings=None):
    async def run():
        link = await connect(upstream, settings or {})
        try:
            return await scenario(link)
        finally:
            link.channel.close()

    return uvloop.run(run())


def ask(upstream, sql="SELECT current_user", settings=None):
    return using(upstream, lambda link: link.fetch(sql), settings)[0][0].decode()


@pytest.mark.parametrize("role", METHODS)
def test_each_method(server, role):
    assert ask(upstream_of(server, user=role, password=PASSWORD)) == role


@pytest.mark.parametrize("role", list(METHODS)[1:])
def test_a_wrong_or_missing_password(server, role):
    with pytest.raises(UpstreamError) as raised:
        ask(upstream_of(server, user=role, password="SECRET"))
    assert raised.value.sqlstate == "28P01"
    assert raised.value.server_message == f'password authentication failed for user "{role}"'
    assert "SECRET" not in str(raised.value)
    with pytest.raises(UpstreamError, match="asks for a password"):
        ask(upstream_of(server, user=role, passfile="/nonexistent"))


@pytest.mark.parametrize("role", METHODS)
def test_require_auth_and_channel_binding_rule_out_weaker_logins(server, role):
    with pytest.raises(UpstreamError, match="channel_binding is require"):
        ask(upstream_of(server, user=role, password=PASSWORD, channel_binding="require"))
    for demand in ("scram-sha-256", "!none,!password,!md5"):
        upstream = upstream_of(server, user=role, password=PASSWORD, require_auth=demand)
        if role == "by_scram":
            assert ask(upstream) == role
        else:
            with pytest.raises(UpstreamError, match="require_auth"):
                ask(upstream)


def test_the_password_file(server, tmp_path):
    file = tmp_path / "pgpass"
    file.write_text(f"# note\n*:1:*:*:wrong\n127.0.0.1:{server.port}:*:by_scram:pä\\:ss\\\\word\n", "utf-8")
    upstream = upstream_of(server, user="by_scram", passfile=str(file))
    file.chmod(0o644)
    with pytest.raises(UpstreamError, match="must be 0600"):
        ask(upstream)
    file.chmod(0o600)
    assert ask(upstream) == "by_scram"


def test_the_password_command_runs_each_time_a_password_is_wanted(server, tmp_path):
    runs = tmp_path / "runs"
    command = f"echo run >> {runs}; printf '%s\\n' '{PASSWORD}'"
    for role in METHODS:
        assert ask(upstream_of(server, command, user=role)) == role
    assert runs.read_text().split() == ["run"] * 3


@pytest.mark.parametrize(
    ("command", "cause"),
    [("echo SECRET; exit 3", "status 3"), ("true", "no password"), ("sleep 60 | cat", "did not finish")],
)
def test_a_failing_password_command(server, monkeypatch, command, cause):
    if "sleep" in command:
        monkeypatch.setattr(passwords, "COMMAND_SECONDS", 0.1)
    with pytest.raises(UpstreamError, match=cause) as raised:
        ask(upstream_of(server, command, user="by_scram"))
    assert "SECRET" not in str(raised.value)


def test_hosts_are_tried_in_order_until_one_answers(server):
    assert ask(upstream_of(server, host=f"127.0.0.1,{server.folder}", port=f"{free_port()},{server.port}"))
    with pytest.raises(UpstreamError, match="no pg_hba"):  # the socket would let it in
        ask(upstream_of(server, host=f"127.0.0.1,{server.folder}", user="postgres"))
    with pytest.raises(UpstreamError, match="is a primary"):
        ask(upstream_of(server, target_session_attrs="standby"))


def test_an_absent_or_silent_server(server):
    with pytest.raises(UpstreamError, match="refused") as raised:
        ask(upstream_of(server, port=free_port()))
    assert (raised.value.sqlstate, raised.value.server_message) == ("08006", "")
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(UpstreamError, match="timed out"):
        ask(upstream_of(server, port=silent.getsockname()[1], connect_timeout=1))


@pytest.mark.parametrize(
    ("sslmode", "answer", "cause"),
    [
        ("disable", b"HTTP/1.1 400 Bad Request\r\n\r\n", "does not speak the Postgres protocol"),
        ("disable", startup.authentication(7), "a login other than"),
        (
            "disable",
            startup.authentication(startup.AUTH_SASL, b"SCRAM-SHA-256\0\0") + startup.authentication(0),
            "out of order",
        ),
        ("require", b"S" + startup.authentication(0), "unencrypted data"),
        ("require", b"N", "does not offer TLS"),
    ],
)
def test_a_server_that_breaks_the_rules(server, sslmode, answer, cause):
    async def reply(reader, writer):
        await reader.read(1)
        writer.write(answer)
        await reader.read()
        writer.close()

    async def scenario():
        async with await asyncio.start_server(reply, "127.0.0.1", 0) as mock:
            port = mock.sockets[0].getsockname()[1]
            await connect(upstream_of(server, port=port, password="x", sslmode=sslmode), {})

    with pytest.raises(UpstreamError, match=cause):
        uvloop.run(scenario())


def test_settings_win_over_the_strings_options_but_cannot_name_the_user(server):
    upstream = upstream_of(server, options="-c work_mem=5MB -c lock_timeout=1s", keepalives_idle=30)
    sql = "SELECT current_setting('work_mem') || current_setting('lock_timeout')"
    assert ask(upstream, sql, {"lock_timeout": "2s"}) == "5MB2s"
    with pytest.raises(UpstreamError, match="lock_timeout") as raised:
        ask(upstream, sql, {"lock_timeout": "soon"})
    assert raised.value.sqlstate == "22023"
    for settings in ({"user": "postgres"}, {"a": "b\0user\0postgres"}):
        with pytest.raises(messages.ProtocolViolation):
            ask(upstream, sql, settings)


def test_fetch_returns_large_binary_results_and_outlives_an_error(server):
    async def scenario(link):
        assert link.parameters[b"server_encoding"] == b"UTF8"
        with pytest.raises(UpstreamError, match="division by zero"):
            await link.fetch("SELECT 1 / 0")
        many, large = await asyncio.gather(
            link.fetch("SELECT n, NULL FROM generate_series(1, 50000) n"),
            link.fetch("SELECT repeat('x', 20000000)"),
        )
        assert many == [[n.to_bytes(4), None] for n in range(1, 50001)]
        assert large == [[b"x" * 20_000_000]]
        with pytest.raises(UpstreamError) as raised:
            await link.fetch("SELECT pg_terminate_backend(pg_backend_pid())")
        assert raised.value.sqlstate == "57P01"
        with pytest.raises(UpstreamError, match="lost the connection"):
            await link.fetch("SELECT 1")
        with pytest.raises(ConnectionError):
            link.channel.detach(asyncio.Protocol())

    using(upstream_of(server), scenario)


def test_an_abandoned_fetch_cannot_answer_the_next(server):
    async def scenario(link):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(link.fetch("SELECT pg_sleep(5)"), 0.01)
        with pytest.raises(UpstreamError, match="lost the connection"):
            await link.fetch("SELECT 1")

    using(upstream_of(server), scenario)


@pytest.mark.parametrize("unix", [False, True])
def test_cancel_works_after_detach(server, unix):
    received = bytearray()

    class Collector(asyncio.Protocol):
        data_received = received.extend

    async def scenario(link):
        transport, _ = link.channel.detach(Collector())
        transport.write(raw.query("SELECT pg_sleep(60)"))
        while not received.endswith(messages.ready(b"I")):  # a cancel that comes too early is lost
            await link.cancel()

    using(upstream_of(server, host=str(server.folder) if unix else "127.0.0.1"), scenario)
    assert b"C57014\0" in received
