"""A connection to the database: opening the socket, the gate's own queries, and cancelling."""

import asyncio
import contextlib
import socket
import ssl
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Final

from sqlgate.errors import SqlgateError
from sqlgate.wire import messages, startup
from sqlgate.wire.channel import Channel
from sqlgate.wire.conninfo import Address, Upstream
from sqlgate.wire.messages import ProtocolViolation
from sqlgate.wire.tls import ALPN, client_context

CANCEL_SECONDS: Final = 10.0
PROMPT_SECONDS: Final = 10.0
MAX_SERVER_MESSAGE: Final = 1 << 30  # Postgres's own limit

_TCP_OPTIONS: Final = {
    "keepalives": (socket.SOL_SOCKET, socket.SO_KEEPALIVE),
    "keepalives_count": (socket.IPPROTO_TCP, socket.TCP_KEEPCNT),
    "keepalives_interval": (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL),
}
if sys.platform == "linux":
    _TCP_OPTIONS["keepalives_idle"] = (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE)
    _TCP_OPTIONS["tcp_user_timeout"] = (socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT)

# The unnamed statement, with no parameters and binary results, run to its end.
_RUN_BINARY: Final = (
    messages.message(messages.BIND, b"\0\0\0\0\0\0\0\1\0\1")
    + messages.message(messages.EXECUTE, b"\0\0\0\0\0")
    + messages.SYNC_MESSAGE
)


class UpstreamError(SqlgateError):
    """The database could not be reached, or said no. `server_message` is "" unless it said so itself."""

    def __init__(self, message: str, sqlstate: str = "08006", server_message: str = "") -> None:
        super().__init__(message)
        self.sqlstate = sqlstate
        self.server_message = server_message


def server_error(whole: bytes) -> UpstreamError:
    fields = messages.report_fields(whole)
    text = fields.get(b"M", b"").decode(errors="replace")
    return UpstreamError(text, fields.get(b"C", b"08006").decode(errors="replace"), text)


@dataclass(frozen=True, slots=True)
class Route:
    """One way to one server."""

    upstream: Upstream
    address: Address
    encrypt: bool

    async def open(self) -> Channel:
        """Connect. The channel is in the clear if the server declines TLS and the sslmode allows that."""
        context = client_context(self.upstream.tls) if self.encrypt else None
        loop = asyncio.get_running_loop()
        if path := self.address.socket_path:
            return (await loop.create_unix_connection(Channel, path))[1]
        host = self.address.hostaddr or self.address.host
        transport, channel = await loop.create_connection(Channel, host, self.address.port)
        try:
            for name, value in self.upstream.tcp:
                if value and name in _TCP_OPTIONS:  # 0 is the system's default
                    transport.get_extra_info("socket").setsockopt(*_TCP_OPTIONS[name], value)
            if context:
                await self._negotiate_tls(channel, context)
        except BaseException:
            channel.abort()
            raise
        return channel

    async def _negotiate_tls(self, channel: Channel, context: ssl.SSLContext) -> None:
        options = self.upstream.tls
        if not options.direct:
            channel.write(startup.packet(startup.SSL_REQUEST))
            answer = await channel.read(1)
            if answer == b"N" and not options.required:
                return
            if answer == b"N":
                raise UpstreamError(f"the server does not offer TLS, and sslmode is {options.mode}")
            if answer != b"S":  # even an error goes unread: nothing yet shows who sent it
                raise ProtocolViolation("unexpected answer to the request for TLS")
        await channel.start_tls(context, server_hostname=self.address.host)
        if options.direct and not (channel.tls and channel.tls.selected_alpn_protocol() == ALPN):
            raise ProtocolViolation(f'direct TLS did not settle on the ALPN protocol "{ALPN}"')


class ServerLink:
    """A connection that has logged in and is ready for a query."""

    __slots__ = ("_backend_key", "_route", "_turn", "channel", "notices", "parameters")

    def __init__(self, channel: Channel, route: Route) -> None:
        self.channel = channel
        self.parameters: dict[bytes, bytes] = {}
        self.notices: list[bytes] = []
        self._route = route
        self._backend_key = b""
        self._turn = asyncio.Lock()

    @property
    def process_id(self) -> bytes:
        return self._backend_key[:4].ljust(4, b"\0")

    def note(self, whole: bytes) -> None:
        """Keep what a message that arrives during the login says about the session."""
        if whole[0] == messages.PARAMETER_STATUS:
            name, _, value = whole[5:-1].partition(b"\0")
            self.parameters[name] = value
        elif whole[0] == startup.BACKEND_KEY:
            self._backend_key = whole[5:]
        elif whole[0] == messages.NOTICE:
            self.notices.append(whole)
        else:
            raise ProtocolViolation("unexpected message during the login")

    async def fetch(self, sql: str) -> list[list[bytes | None]]:
        """Run one statement, with binary results. After an SQL error the link is still usable."""
        async with self._turn:
            rows: list[list[bytes | None]] = []
            failure: UpstreamError | None = None
            self.channel.write(messages.parse(b"", sql.encode()) + _RUN_BINARY)
            try:
                while (whole := await self.channel.read_message(MAX_SERVER_MESSAGE))[0] != messages.READY:
                    if whole[0] == messages.DATA_ROW:
                        rows.append(messages.values(whole)[0])
                    elif whole[0] == messages.ERROR:
                        failure = server_error(whole)
            except BaseException as error:
                self.channel.abort()  # or the replies left unread would answer the next statement
                if isinstance(error, ConnectionError | ProtocolViolation):
                    raise failure or UpstreamError(f"lost the connection to the database: {error}") from None
                raise
            if failure:
                raise failure
            return rows

    async def fetch_soon(self, sql: str, seconds: float = PROMPT_SECONDS) -> list[list[bytes | None]]:
        """For a statement that takes the server no time. A pooler with no backend to spare keeps it waiting."""
        try:
            async with asyncio.timeout(seconds):
                return await self.fetch(sql)
        except TimeoutError:
            raise UpstreamError(f"no answer in {seconds:g} seconds; if there is a pooler, its pool is full") from None

    async def configure(self, settings: Mapping[str, str]) -> None:
        """For the gate's own constants, which need no quoting."""
        calls = (f"pg_catalog.set_config('{name}', '{value}', false)" for name, value in settings.items())
        await self.fetch_soon(f"SELECT {', '.join(calls)}")

    def close(self) -> None:
        self.channel.write(messages.message(messages.TERMINATE))
        self.channel.close()

    @contextlib.contextmanager
    def closed_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise

    async def cancel(self) -> None:
        """Ask the server to cancel the running statement, and wait until it has taken the request."""
        with contextlib.suppress(OSError, SqlgateError, ProtocolViolation):
            async with asyncio.timeout(CANCEL_SECONDS):
                channel = await self._route.open()
                try:
                    if self._route.encrypt == (channel.tls is not None):
                        channel.write(startup.packet(startup.CANCEL_REQUEST, self._backend_key))
                        await channel.read(1)  # the only answer is to hang up
                finally:
                    channel.abort()
