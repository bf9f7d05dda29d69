"""Each sslmode must succeed, fail and encrypt exactly where libpq's does."""

import asyncio
import contextlib
import shutil

import psycopg
import pytest
import uvloop
from psycopg.conninfo import make_conninfo
from support.certificates import Authority

from sqlgate.demo.postgres import free_port, throwaway_postgres
from sqlgate.wire.conninfo import Upstream
from sqlgate.wire.own_connection import OwnConnection
from sqlgate.wire.upstream import UpstreamError, connect

MODES = ("disable", "allow", "prefer", "require", "verify-ca", "verify-full")
HBA = """
host      all postgres   127.0.0.1/32 scram-sha-256
hostssl   all tls_only   127.0.0.1/32 trust
hostnossl all plain_only 127.0.0.1/32 trust
hostssl   all by_cert    127.0.0.1/32 cert"""
IS_ENCRYPTED = "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()"


@pytest.fixture(scope="module")
def server(pg_bin, authority, module_shop):
    if not module_shop.value("SHOW ssl_library"):
        pytest.skip("this Postgres was built without TLS")
    files = {
        "server.crt": authority.server.cert.read_bytes(),
        "server.key": authority.server.key.read_bytes(),
        "root.crt": authority.root.read_bytes(),
    }
    settings = {"ssl": "on", "ssl_ca_file": "root.crt"}
    with throwaway_postgres(pg_bin, settings=settings, hba=HBA, files=files) as running:
        with psycopg.connect(running.url()) as admin:
            admin.execute("CREATE USER tls_only; CREATE USER plain_only; CREATE USER by_cert")
        yield running


@pytest.fixture(scope="module")
def stranger(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("stranger"))


@pytest.fixture(autouse=True)
def _empty_home(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))


def encrypted(conninfo):
    async def run():
        link = await connect(Upstream.parse(conninfo), {})
        with contextlib.closing(link.channel):
            return await link.fetch(IS_ENCRYPTED) == [[b"\1"]]

    return uvloop.run(run())


def assert_like_libpq(url, **keywords):
    conninfo = make_conninfo(url, **keywords)
    try:
        with psycopg.connect(conninfo) as connection:
            (expected,) = connection.execute(IS_ENCRYPTED).fetchone()
    except psycopg.OperationalError:
        with pytest.raises(UpstreamError):
            encrypted(conninfo)
    else:
        assert encrypted(conninfo) == expected, keywords


@pytest.mark.parametrize("sslmode", MODES)
def test_sslmode(server, authority, stranger, module_shop, sslmode):
    for user in ("postgres", "tls_only", "plain_only"):
        for root in (None, authority.root, stranger.root):
            for host in ("localhost", "127.0.0.1", "another-name"):
                keywords = {"user": user, "sslrootcert": root, "host": host, "hostaddr": "127.0.0.1"}
                assert_like_libpq(server.url(), sslmode=sslmode, **keywords)
    assert_like_libpq(module_shop.url, sslmode=sslmode, sslrootcert=authority.root)  # a server with no TLS


@pytest.mark.parametrize("channel_binding", ["disable", "prefer", "require"])
def test_channel_binding(server, channel_binding):
    for user in ("postgres", "tls_only"):
        for sslmode in ("disable", "require"):
            assert_like_libpq(server.url(), user=user, sslmode=sslmode, channel_binding=channel_binding)


def test_a_client_certificate(server, authority):
    cert, key = authority.issue("by_cert")
    assert encrypted(make_conninfo(server.url("by_cert"), sslcert=cert, sslkey=key))
    with pytest.raises(UpstreamError, match="client certificate"):
        encrypted(server.url("by_cert"))


def test_the_systems_roots(server, authority, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(authority.root))
    assert encrypted(make_conninfo(server.url(), sslrootcert="system"))


def test_direct_tls(server, pg_version):
    conninfo = make_conninfo(server.url(), sslmode="require", sslnegotiation="direct")
    if pg_version >= 17:
        assert encrypted(conninfo)
    else:
        with pytest.raises(UpstreamError):
            encrypted(conninfo)


def test_failures_name_their_cause(server, authority, stranger):
    for keywords, cause in [
        ({}, "needs sslrootcert"),
        ({"sslrootcert": "/nonexistent"}, "cannot read the sslrootcert file"),
        ({"sslrootcert": authority.server.key}, "cannot load"),
        ({"sslrootcert": stranger.root}, "certificate"),
        ({"sslrootcert": authority.root, "host": "another-name", "hostaddr": "127.0.0.1"}, "mismatch"),
        ({"sslrootcert": authority.root, "sslcrl": authority.revocation_list(authority.server)}, "revoked"),
    ]:
        with pytest.raises(UpstreamError, match=cause):
            encrypted(make_conninfo(server.url(), sslmode="verify-full", **keywords))


def test_the_default_root_is_read_again_when_it_changes(server, authority, stranger, tmp_path):
    root = tmp_path / ".postgresql" / "root.crt"
    root.parent.mkdir()
    conninfo = make_conninfo(server.url(), sslmode="require")
    shutil.copy(stranger.root, root)
    with pytest.raises(UpstreamError, match="TLS handshake failed"):
        encrypted(conninfo)
    shutil.copy(authority.root, root)
    assert encrypted(conninfo)


def test_cancel_over_tls(server):
    async def scenario():
        link = await connect(Upstream.parse(make_conninfo(server.url(), sslmode="require")), {})
        with contextlib.closing(link.channel):
            sleeping = asyncio.create_task(link.fetch("SELECT pg_sleep(60)"))
            while not sleeping.done():
                await link.cancel()
            return sleeping.exception().sqlstate

    assert uvloop.run(scenario()) == "57014"


def test_the_gates_own_connection_keeps_what_asyncpg_lacks(server, authority, monkeypatch):
    monkeypatch.setenv("PGTARGETSESSIONATTRS", "standby")  # the connection string wins, for asyncpg too
    conninfo = make_conninfo(
        server.url().replace(f":{server.password}", ""),
        host="localhost,localhost",
        hostaddr="127.0.0.1,127.0.0.1",
        port=f"{free_port()},{server.port}",
        sslmode="verify-full",
        sslrootcert=authority.root,
        channel_binding="require",
        require_auth="scram-sha-256",
        target_session_attrs="primary",
    )

    async def run():
        with contextlib.closing(OwnConnection(Upstream.parse(conninfo, f"echo {server.password}"), {})) as connection:
            return await connection.fetch(f"SELECT ({IS_ENCRYPTED})::text, repeat('é', 1000000)")

    assert uvloop.run(run()) == [[b"true", "é".encode() * 1_000_000]]
