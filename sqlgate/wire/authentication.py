"""The gate's proof of identity to the database: trust, password, MD5 or SCRAM."""

import hashlib
from collections.abc import Awaitable, Callable
from typing import Final

from sqlgate.wire import messages, scram, startup
from sqlgate.wire.channel import Channel
from sqlgate.wire.conninfo import Upstream
from sqlgate.wire.link import UpstreamError, server_error
from sqlgate.wire.messages import INT32, ProtocolViolation
from sqlgate.wire.scram_client import ClientExchange
from sqlgate.wire.tls import end_point_binding

AskPassword = Callable[[], Awaitable[str]]

MAX_LOGIN_MESSAGE: Final = 64 << 10
_METHODS: Final = {
    startup.AUTH_OK: "none",
    startup.AUTH_CLEARTEXT: "password",
    startup.AUTH_MD5: "md5",
    startup.AUTH_SASL: "scram-sha-256",
}


async def authenticate(channel: Channel, upstream: Upstream, ask_password: AskPassword) -> None:
    """Answer the server's requests, through AuthenticationOk."""
    code, body = await _request(channel)
    method = _METHODS.get(code)
    if method is None:
        raise UpstreamError("the server asks for a login other than trust, password, MD5 or SCRAM")
    if method not in upstream.auth_methods:
        raise UpstreamError(f"the server's login method is {method}, which require_auth rules out")
    offered = body.split(b"\0") if code == startup.AUTH_SASL else []
    binding = _binding(channel) if upstream.channel_binding != "disable" else None
    if upstream.channel_binding == "require" and not (binding and scram.BOUND in offered):
        raise UpstreamError("channel_binding is require, but the server does not offer it")
    if code == startup.AUTH_OK:
        return
    if code == startup.AUTH_SASL:
        await _scram(channel, offered, binding, await ask_password())
    else:
        secret = startup.encode(await ask_password())
        if code == startup.AUTH_MD5:
            secret = b"md5" + _md5(_md5(secret + upstream.user.encode()) + body)
        _answer(channel, secret + b"\0")
    await _expect(channel, startup.AUTH_OK)


async def _scram(channel: Channel, offered: list[bytes], binding: bytes | None, password: str) -> None:
    exchange = ClientExchange(offered, binding)
    _answer(channel, b"%b\0%b%b" % (exchange.mechanism, INT32.pack(len(exchange.first)), exchange.first))
    _answer(channel, await exchange.final(await _expect(channel, startup.AUTH_SASL_CONTINUE), password))
    exchange.verify(await _expect(channel, startup.AUTH_SASL_FINAL))


def _binding(channel: Channel) -> bytes | None:
    certificate = channel.tls.getpeercert(binary_form=True) if channel.tls else None
    return end_point_binding(certificate) if certificate else None


def _md5(data: bytes) -> bytes:
    return hashlib.md5(data).hexdigest().encode()


def _answer(channel: Channel, body: bytes) -> None:
    channel.write(messages.message(startup.PASSWORD, body))


async def _request(channel: Channel) -> tuple[int, bytes]:
    whole = await channel.read_message(MAX_LOGIN_MESSAGE)
    if whole[0] == messages.ERROR:
        raise server_error(whole)
    if whole[0] != startup.AUTHENTICATION or len(whole) < 9:
        raise ProtocolViolation("expected an authentication request")
    return INT32.unpack_from(whole, 5)[0], whole[9:]


async def _expect(channel: Channel, expected: int) -> bytes:
    """Holding the server to this order keeps it from skipping its own half of SCRAM."""
    code, body = await _request(channel)
    if code != expected:
        raise ProtocolViolation("authentication request out of order")
    return body
