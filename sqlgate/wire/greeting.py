"""An agent's connection, from its first byte to the proof of its password.

Whatever goes wrong here, cancellation included, closes the socket. A refusal raises LoginFailed,
after telling the agent why where that is possible; a peer that hangs up raises ConnectionError.
"""

import asyncio
import contextlib
import ipaddress
import socket
import ssl
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Final

from sqlgate.wire import messages, scram, startup
from sqlgate.wire.channel import Channel
from sqlgate.wire.messages import INT32, ProtocolViolation
from sqlgate.wire.tls import ALPN, ServerTls

TLS_HANDSHAKE: Final = b"\x16"  # as a packet's first byte it would claim a length of 369 MB
MAX_SASL_MESSAGE: Final = 2048
MAX_PASSWORD_MESSAGE: Final = 32 << 10


class LoginFailed(Exception):
    """The message can quote the agent's bytes: escape it before it reaches a terminal."""

    def __init__(self, sqlstate: str, message: str) -> None:
        super().__init__(sqlstate, message)
        self.sqlstate = sqlstate
        self.message = message

    def __str__(self) -> str:
        return self.message


@dataclass(frozen=True, slots=True)
class CancelRequest:
    channel: Channel
    key: bytes


@dataclass(frozen=True, slots=True)
class Hello:
    """What the agent claims to be and asks for. None of it is proven until `authenticate` returns."""

    channel: Channel
    peer: str
    encrypted: bool
    user: str
    database: str
    settings: dict[str, str]
    binding: bytes | None

    @property
    def is_private(self) -> bool:
        """Whether a password may be asked for in the clear."""
        address = ipaddress.ip_address(self.peer.rpartition(":")[0].strip("[]"))
        return self.encrypted or (getattr(address, "ipv4_mapped", None) or address).is_loopback

    async def password(self) -> str:
        with _closing_on_failure(self.channel):
            answer = await self._ask(startup.AUTH_CLEARTEXT, b"", MAX_PASSWORD_MESSAGE)
            return answer.removesuffix(b"\0").decode(errors="replace").strip()

    def wrong_password(self) -> LoginFailed:
        return LoginFailed("28P01", f'password authentication failed for user "{self.user}"')

    async def authenticate(
        self, salt: bytes, verifiers: Iterable[scram.Verifier], penalty: Callable[[], float] = lambda: 0
    ) -> int:
        """Run SCRAM, and return the index of the agent's verifier. The caller sends AuthenticationOk.

        A wrong password is answered after as many seconds as `penalty` returns.
        """
        with _closing_on_failure(self.channel):
            offer = b"".join(name + b"\0" for name in scram.mechanisms(self.binding)) + b"\0"
            mechanism, _, counted = (await self._ask(startup.AUTH_SASL, offer)).partition(b"\0")
            client_first = counted[4:]
            if counted[:4] != INT32.pack(len(client_first)):
                raise ProtocolViolation("malformed SASL response")
            exchange = scram.Exchange(mechanism, client_first, salt, self.binding)
            match = exchange.verify(await self._ask(startup.AUTH_SASL_CONTINUE, exchange.challenge), verifiers)
            if match is None:
                await asyncio.sleep(penalty())
                raise self.wrong_password()
            index, server_final = match
            self.channel.write(startup.authentication(startup.AUTH_SASL_FINAL, server_final))
            return index

    async def _ask(self, code: int, body: bytes, most: int = MAX_SASL_MESSAGE) -> bytes:
        self.channel.write(startup.authentication(code, body))
        answer = await self.channel.read_message(most)
        if answer[0] == messages.TERMINATE:
            raise ConnectionResetError("the client gave up")
        if answer[0] != startup.PASSWORD:
            raise ProtocolViolation(f"expected a {'password' if code == startup.AUTH_CLEARTEXT else 'SASL'} response")
        return answer[5:]


async def greet(sock: socket.socket, tls: ServerTls | None, require_tls: bool) -> Hello | CancelRequest:
    """Take over an accepted socket, and read through its startup packet."""
    channel, peer = await _open(sock, tls)
    with _closing_on_failure(channel):
        if channel.tls and channel.tls.selected_alpn_protocol() != ALPN:
            raise ProtocolViolation(f'direct TLS needs the ALPN protocol "{ALPN}"')
        code, body = await _negotiate_encryption(channel, tls)
        if code == startup.CANCEL_REQUEST:  # libpq before 17 sends it in the clear, whatever its sslmode
            return CancelRequest(channel, body)
        parameters = _negotiate_version(channel, code, body)
        encrypted = channel.tls is not None
        if require_tls and not encrypted:
            raise LoginFailed("28000", "this gate accepts only TLS connections: set sslmode=require or stronger")
        if parameters.pop("replication", "off").lower() not in ("off", "false", "no", "0"):
            raise LoginFailed("0A000", "replication connections are not supported")
        user = parameters.pop("user", "")
        if not user:
            raise LoginFailed("28000", "no user name in the startup packet")
        database = parameters.pop("database", "") or user
        binding = tls.binding if tls and encrypted else None
        return Hello(channel, peer, encrypted, user, database, _settings(parameters), binding)


async def _open(sock: socket.socket, tls: ServerTls | None) -> tuple[Channel, str]:
    channel = Channel()
    try:
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        host, port = sock.getpeername()[:2]
        direct = await _peek(sock) == TLS_HANDSHAKE
        if direct and not tls:
            raise LoginFailed("08P01", "the client began with TLS, but the gate has no certificate")
        context = tls.context if tls and direct else None
        await asyncio.get_running_loop().connect_accepted_socket(lambda: channel, sock, ssl=context)
    except BaseException as error:
        sock.close()
        if isinstance(error, OSError):
            raise _socket_failure(error) from None
        raise
    return channel, f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


async def _peek(sock: socket.socket) -> bytes:
    loop = asyncio.get_running_loop()
    while True:
        with contextlib.suppress(BlockingIOError):
            return sock.recv(1, socket.MSG_PEEK)
        readable = asyncio.Event()
        loop.add_reader(sock.fileno(), readable.set)
        try:
            await readable.wait()
        finally:
            loop.remove_reader(sock.fileno())


async def _negotiate_encryption(channel: Channel, tls: ServerTls | None) -> tuple[int, bytes]:
    """Answer each kind of request for encryption at most once, and return the packet after them."""
    answered: set[int] = set()
    while True:
        (length,) = INT32.unpack(await channel.read(4))
        if not 8 <= length <= startup.MAX_PACKET:
            raise ProtocolViolation("invalid length of startup packet")
        packet = await channel.read(length - 4)
        (code,) = INT32.unpack_from(packet)
        if code not in (startup.SSL_REQUEST, startup.GSSENC_REQUEST):
            return code, packet[4:]
        if code in answered or channel.tls or length != 8:
            raise ProtocolViolation("unexpected request for encryption")
        answered.add(code)
        if code == startup.SSL_REQUEST and tls:
            await channel.start_tls(tls.context, answer=b"S")
        else:
            channel.write(b"N")


def _negotiate_version(channel: Channel, version: int, body: bytes) -> dict[str, str]:
    """Settle on 3.0 with no protocol options, and return the packet's other parameters."""
    major, minor = divmod(version & 0xFFFFFFFF, 1 << 16)
    if major != 3:
        raise LoginFailed("0A000", f"unsupported frontend protocol {major}.{minor}: the gate speaks 3.0")
    parameters = dict(startup.startup_parameters(body))
    unknown = [name for name in parameters if name.startswith(startup.PROTOCOL_OPTION)]
    if minor or unknown:
        names = b"".join(startup.encode(name) + b"\0" for name in unknown)
        reply = INT32.pack(startup.VERSION_3_0) + INT32.pack(len(unknown)) + names
        channel.write(messages.message(startup.NEGOTIATE_VERSION, reply))
    return {name: value for name, value in parameters.items() if name not in unknown}


def _settings(parameters: dict[str, str]) -> dict[str, str]:
    """As in Postgres, a parameter of its own wins over one inside `options`."""
    try:
        pairs = [*startup.split_options(parameters.pop("options", "")), *parameters.items()]
    except ValueError as error:
        raise LoginFailed("42601", str(error)) from None
    # Postgres folds only ASCII letters, as bytes do.
    settings = {startup.decode(startup.encode(name).lower()): value for name, value in pairs}
    for name in settings:
        if not startup.is_setting(name):
            raise LoginFailed("42704", f'unrecognized configuration parameter "{name}"')
    return settings


@contextlib.contextmanager
def _closing_on_failure(channel: Channel) -> Iterator[None]:
    try:
        yield
    except (LoginFailed, ProtocolViolation) as error:
        failure = error if isinstance(error, LoginFailed) else LoginFailed("08P01", str(error))
        channel.write(messages.error(failure.sqlstate, failure.message, severity="FATAL"))
        channel.close()
        raise failure from None
    except BaseException as error:
        channel.abort()
        if isinstance(error, OSError):
            raise _socket_failure(error) from None
        raise


def _socket_failure(error: OSError) -> Exception:
    if isinstance(error, ssl.SSLError):
        return LoginFailed("08P01", f"the TLS handshake failed: {error.reason or error}")
    return ConnectionResetError(str(error))
