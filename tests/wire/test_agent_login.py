"""Real drivers logging in to the wire layer."""

import asyncio
import socket

import asyncpg
import psycopg
import pytest
import uvloop
from cryptography.hazmat.primitives import hashes
from support.raw import RawClient
from support.relay import CANCEL_KEY, PASSWORDS, listen, running_relay

from sqlgate.errors import SqlgateError
from sqlgate.wire import startup
from sqlgate.wire.tls import ServerTls

needs_libpq_18 = pytest.mark.skipif(psycopg.pq.version() < 180000, reason="needs libpq 18")


@pytest.fixture
def relay(module_shop, authority):
    with running_relay(module_shop.url, ServerTls(*authority.server)) as running:
        yield running


def ask(url, sql="SELECT 1", **options):
    with psycopg.connect(url, **options) as connection:
        return connection.execute(sql).fetchone()[0]


@pytest.mark.parametrize("index", [0, 1])
@pytest.mark.parametrize(
    "options",
    [
        {"sslmode": "disable"},
        {"sslmode": "require", "channel_binding": "disable"},
        {"sslmode": "verify-full", "channel_binding": "require"},
        pytest.param(
            {"sslmode": "verify-full", "channel_binding": "require", "sslnegotiation": "direct"},
            marks=needs_libpq_18,
        ),
        pytest.param({"sslmode": "require", "max_protocol_version": "3.2"}, marks=needs_libpq_18),
    ],
    ids=lambda options: "-".join(options.values()),
)
def test_libpq_logs_in_with_either_password(relay, authority, options, index):
    url = relay.url(password=PASSWORDS[index])
    assert ask(url, "SELECT repeat('x', 300000)", sslrootcert=str(authority.root), **options) == "x" * 300000
    hello, matched = relay.outcome()
    assert (hello.user, hello.database, matched) == ("agent", "shop", index)
    assert hello.encrypted == (options["sslmode"] != "disable")
    assert hello.peer.startswith("127.0.0.1:")


@pytest.mark.parametrize("ssl", ["disable", "require"])
def test_asyncpg_logs_in(relay, ssl):
    async def count():
        connection = await asyncpg.connect(relay.url(), ssl=ssl)
        try:
            return await connection.fetchval("SELECT count(*) FROM tickets WHERE id <= $1", 7)
        finally:
            await connection.close()

    assert asyncio.run(count()) == 7


def test_channel_binding_follows_the_certificates_hash(module_shop, authority):
    tls = ServerTls(*authority.issue("sha384", digest=hashes.SHA384))
    with running_relay(module_shop.url, tls) as relay:
        assert ask(relay.url(), channel_binding="require") == 1


def test_a_wrong_password_and_an_unknown_user_fail_alike(relay):
    for user in ("agent", "stranger"):
        with pytest.raises(psycopg.OperationalError, match=f'authentication failed for user "{user}"'):
            ask(relay.url(user, "wrong"), sslmode="require")
        assert relay.outcome().sqlstate == "28P01"


def test_a_client_with_no_password_just_hangs_up(relay):
    with pytest.raises(psycopg.OperationalError, match="no password supplied"):
        ask(relay.url(password=""))
    assert isinstance(relay.outcome(), ConnectionError)


def test_settings_are_split_as_postgres_splits_them(relay, module_shop):
    options = r"-c search_path=a,\ b  -cDateStyle=German --lock-timeout=7s -c my.x=1=\\2 -c application_name=lost"
    names = ("search_path", "datestyle", "lock_timeout", "my.x", "application_name")
    sql = "SELECT ARRAY[" + ", ".join(f"current_setting('{name}')" for name in names) + "]"
    through, direct = (ask(url, sql, options=options, application_name="é") for url in (relay.url(), module_shop.url))
    assert through == direct
    assert relay.outcome()[0].settings == dict(zip(names, ("a, b", "German", "7s", "1=\\2", "é"), strict=True))


def test_tls_can_be_required(module_shop, authority):
    with running_relay(module_shop.url, ServerTls(*authority.server), require_tls=True) as relay:
        with pytest.raises(psycopg.OperationalError, match="only TLS connections"):
            ask(relay.url(), sslmode="disable")
        assert relay.outcome().sqlstate == "28000"
        with psycopg.connect(relay.url()) as connection:
            assert relay.outcome()[0].encrypted
            connection.cancel_safe()
            assert relay.outcome() == CANCEL_KEY
        with RawClient(relay.port) as in_the_clear:
            in_the_clear.send(startup.packet(startup.CANCEL_REQUEST, b"any key"))
            assert in_the_clear.read_to_end() == []
        assert relay.outcome() == b"any key"


def test_without_a_certificate_tls_is_declined(module_shop):
    with running_relay(module_shop.url) as relay:
        assert ask(relay.url(), sslmode="prefer") == 1
        with pytest.raises(psycopg.OperationalError, match="does not support SSL"):
            ask(relay.url(), sslmode="require")


def test_bad_certificate_files_are_named(authority, tmp_path):
    cert, key = authority.server
    for files, complaint in [
        ((tmp_path / "none.crt", key), "cannot read the TLS certificate .*none.crt"),
        ((cert, tmp_path / "none.key"), "cannot read the TLS key .*none.key"),
        ((key, key), "is not a PEM certificate"),
        ((cert, authority.issue("other").key), "other.key is not the unencrypted PEM key"),
    ]:
        with pytest.raises(SqlgateError, match=complaint):
            ServerTls(*files)


def test_a_busy_port_is_reported_and_a_closed_one_is_free():
    async def hang_up(sock):
        sock.close()

    async def scenario():
        first = await listen(0, hang_up)
        with pytest.raises(SqlgateError, match=f"cannot listen on 127.0.0.1:{first.port}.*in use"):
            await listen(first.port, hang_up)
        first.close()
        socket.create_server(("127.0.0.1", first.port)).close()

    uvloop.run(scenario())
