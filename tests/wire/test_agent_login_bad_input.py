"""Openings that no driver sends. Each ends in a clear error and a closed socket."""

import contextlib
import socket
import ssl

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from scramp import ScramClient
from support import raw
from support.raw import RawClient
from support.relay import PASSWORDS, running_relay

from sqlgate.wire import startup
from sqlgate.wire.greeting import LoginFailed
from sqlgate.wire.messages import INT32
from sqlgate.wire.tls import ServerTls

SSL_REQUEST = startup.packet(startup.SSL_REQUEST)
GSSENC_REQUEST = startup.packet(startup.GSSENC_REQUEST)


def hello(**parameters):
    return startup.startup_message({"user": "agent"} | parameters)


def sasl(first, mechanism=b"SCRAM-SHA-256"):
    return raw.message("p", mechanism + b"\0" + INT32.pack(len(first)) + first)


def start_tls(client, *, direct=False, alpn=()):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(alpn)
    if not direct:
        client.send(SSL_REQUEST)
        assert client.read_bytes(1) == b"S"
    client.socket = context.wrap_socket(client.socket)


@pytest.fixture
def relay(module_shop, authority):
    with running_relay(module_shop.url, ServerTls(*authority.server)) as running:
        yield running


@pytest.fixture
def client(relay):
    with RawClient(relay.port) as connected:
        yield connected


def assert_refused(client, relay, sqlstate, text):
    fields = client.read_to_end()[-1].fields
    assert (fields["S"], fields["C"]) == ("FATAL", sqlstate)
    assert text in fields["M"]
    assert relay.outcome().sqlstate == sqlstate


@pytest.mark.parametrize(
    ("opening", "sqlstate", "text"),
    [
        (b"GET / HTTP/1.1\r\n\r\n", "08P01", "invalid length"),
        (INT32.pack(-1), "08P01", "invalid length"),
        (INT32.pack(4), "08P01", "invalid length"),
        (INT32.pack(10_005), "08P01", "invalid length"),
        (startup.packet(2 << 16), "0A000", "protocol 2.0"),
        (startup.packet(-1), "0A000", "protocol 65535.65535"),
        (startup.packet(3 << 16, b"user\0agent"), "08P01", "layout"),
        (startup.packet(3 << 16, b"user\0\0\0x\0\0"), "08P01", "layout"),
        (hello(user=""), "28000", "no user name"),
        (hello(replication="database"), "0A000", "replication"),
        (hello(REPLICATION="true"), "42704", "replication"),
        (hello(options="-c user=postgres"), "42704", "user"),
        (hello(options="-P"), "42601", "only settings"),
        (hello(options="-c"), "42601", "only settings"),
        (hello(options="-c work_mem"), "42601", "only settings"),
        (SSL_REQUEST + hello(), "08P01", "unencrypted data"),
        (hello() + raw.query("SELECT 1"), "08P01", "expected a SASL response"),
        (hello() + b"p" + INT32.pack(1 << 30), "08P01", "invalid message length"),
        (hello() + raw.message("p", b"a-password\0"), "08P01", "malformed SASL"),
        (hello() + sasl(b"n,,n=,r=x", b"SCRAM-SHA-256-PLUS"), "08P01", "not offered"),
        (hello() + sasl(b"n,a=admin,n=,r=x"), "08P01", "malformed SCRAM"),
        (
            hello() + sasl(b"n,,n=,r=x") + raw.message("p", b"c=biws,r=x,p=" + b"A" * 43 + b"="),
            "08P01",
            "SCRAM",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_openings(client, relay, opening, sqlstate, text):
    client.send(opening)
    assert_refused(client, relay, sqlstate, text)


def test_gss_then_tls_then_a_newer_protocol_a_byte_at_a_time(client, relay):
    client.send(GSSENC_REQUEST)
    assert client.read_bytes(1) == b"N"
    start_tls(client)
    for byte in startup.packet(3 << 16 | 2, b"user\0agent\0_pq_.new\0on\0my.x\0\xff\0replication\0off\0\0"):
        client.send(bytes([byte]))
    assert client.read() == ("v", INT32.pack(3 << 16) + INT32.pack(1) + b"_pq_.new\0")
    client.log_in(PASSWORDS[0])
    assert raw.kinds(client.query("SELECT 1")) == "TDCZ"
    assert relay.outcome()[0].settings == {"my.x": "\udcff"}


def test_encryption_is_asked_for_once(client, relay):
    start_tls(client)
    client.send(SSL_REQUEST)
    assert_refused(client, relay, "08P01", "unexpected request for encryption")


def test_direct_tls_needs_alpn(client, relay):
    start_tls(client, direct=True, alpn=["h2"])
    assert_refused(client, relay, "08P01", "ALPN")


@pytest.mark.parametrize("direct", [False, True])
def test_a_broken_tls_handshake(client, relay, direct):
    if not direct:
        client.send(SSL_REQUEST)
        assert client.read_bytes(1) == b"S"
    client.send(b"\x16\x03\x01\x00\x05hello")
    assert client.read_to_end() == []
    assert "TLS handshake failed" in relay.outcome().message


@pytest.mark.parametrize(
    ("first", "text"),
    [(b"y,,n=,r=x", "the offer did not arrive"), (b"p=tls-server-end-point,,n=,r=x", "disagree")],
)
def test_a_channel_binding_downgrade_is_noticed(client, relay, first, text):
    start_tls(client)
    client.send(hello(), sasl(first))
    assert_refused(client, relay, "08P01", text)


def test_the_right_password_bound_to_another_certificate_fails(client, relay):
    start_tls(client)
    scram = ScramClient(["SCRAM-SHA-256-PLUS"], "-", PASSWORDS[0], ("tls-server-end-point", bytes(32)))
    client.send(hello(), sasl(scram.get_client_first().encode(), b"SCRAM-SHA-256-PLUS"))
    client.read()
    scram.set_server_first(client.read().body[4:].decode())
    client.send(raw.message("p", scram.get_client_final().encode()))
    assert_refused(client, relay, "08P01", "channel binding check failed")


def test_a_large_query_sent_with_the_proof_survives_the_handover(client):
    scram = ScramClient(["SCRAM-SHA-256"], "-", PASSWORDS[0])
    client.send(hello(), sasl(scram.get_client_first().encode()))
    client.read()
    scram.set_server_first(client.read().body[4:].decode())
    client.send(raw.message("p", scram.get_client_final().encode()), raw.query(f"SELECT length('{'x' * 10**6}')"))
    client.read_until()
    assert client.read_until()[1].values == [b"1000000"]


@pytest.mark.parametrize("sent", [b"", b"\0\0", b"\x16\x03", SSL_REQUEST, hello()], ids=len)
def test_a_stalled_login_is_closed_when_cancelled(module_shop, authority, sent):
    with (
        running_relay(module_shop.url, ServerTls(*authority.server), login_seconds=0.05) as relay,
        RawClient(relay.port) as client,
    ):
        client.send(sent)
        assert isinstance(relay.outcome(), TimeoutError)
        assert raw.sqlstates(client.read_to_end()) == []


@settings(derandomize=True, deadline=None, max_examples=200, suppress_health_check=list(HealthCheck))
@given(st.data())
def test_no_damaged_login_succeeds_or_hangs(relay, data):
    whole = hello(options="-c a=b") + sasl(b"n,,n=,r=x") + raw.message("p", b"c=biws,r=x,p=AAAA")
    at = data.draw(st.integers(0, len(whole)))
    damaged = whole[:at] + data.draw(st.binary(max_size=8)) + whole[at + data.draw(st.integers(0, 8)) :]
    with RawClient(relay.port) as client:
        client.send(damaged)
        with contextlib.suppress(OSError):  # already refused
            client.socket.shutdown(socket.SHUT_WR)
        assert isinstance(relay.outcome(), LoginFailed | ConnectionError)
