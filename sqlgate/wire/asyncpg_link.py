"""Runs asyncpg over a connection that has already logged in.

asyncpg's own login lacks channel binding, `require_auth` and `hostaddr`, and picks hosts and encryption by other
rules than libpq's. So there is one login, in `upstream.py`, and asyncpg is shown how it ended.
"""

import asyncio
from collections.abc import Callable, Iterable
from typing import Any, Self

import asyncpg

from sqlgate.wire import messages, startup
from sqlgate.wire.link import ServerLink, UpstreamError


class _Socket(asyncio.Protocol):
    """The socket's protocol, and asyncpg's transport."""

    def __init__(self, link: ServerLink, driver: asyncio.Protocol) -> None:
        self.bytes_received = 0
        self._driver, self._has_greeted = driver, False
        self._transport, unread = link.channel.detach(self)
        self.get_extra_info, self.is_closing = self._transport.get_extra_info, self._transport.is_closing
        self.pause_reading, self.resume_reading = self._transport.pause_reading, self._transport.resume_reading
        self.close = self.abort = self._transport.close  # an abort could drop asyncpg's Terminate
        driver.connection_made(self)  # type: ignore[arg-type]
        self._has_greeted = True
        parameters = link.parameters | {b"client_encoding": b"UTF8"}
        reports = b"".join(messages.parameter_status(*item) for item in parameters.items())
        driver.data_received(startup.authentication(startup.AUTH_OK) + reports + messages.ready(b"I") + unread)

    def data_received(self, data: bytes) -> None:
        self.bytes_received += len(data)
        self._driver.data_received(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self._driver.connection_lost(exc)

    def write(self, data: bytes) -> None:
        if self._has_greeted and not self._transport.is_closing():  # the server has had its startup packet
            self._transport.write(data)

    def writelines(self, pieces: Iterable[bytes]) -> None:
        self.write(b"".join(pieces))


class _Loop:
    """The running loop, but the one connection that it makes is the link."""

    def __init__(self, link: ServerLink) -> None:
        self._loop, self._link = asyncio.get_running_loop(), link
        self.sockets: list[_Socket] = []

    async def create_connection(self, factory: Callable[[], asyncio.Protocol], *_: object) -> tuple[Any, Any]:
        if self.sockets:  # for a CancelRequest, which a link that is given up does not need
            raise ConnectionResetError
        self.sockets.append(_Socket(self._link, driver := factory()))
        return self.sockets[0], driver

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loop, name)


class AsyncpgLink:
    def __init__(self, connection: asyncpg.Connection, socket: _Socket) -> None:
        self.connection, self._socket = connection, socket

    @classmethod
    async def over(cls, link: ServerLink) -> Self:
        """The link must be idle, with UTF8 as its client encoding."""
        loop = _Loop(link)
        # None of these reaches the network. They keep asyncpg from looking in the environment.
        unused = {"host": "-", "port": 1, "user": "-", "password": "-", "database": "-", "target_session_attrs": "any"}
        # The longest statements are the ones that are most worth keeping prepared.
        connecting = asyncpg.connect(loop=loop, ssl=False, direct_tls=False, max_cacheable_statement_size=0, **unused)
        return cls(await connecting, loop.sockets[0])

    @property
    def bytes_received(self) -> int:
        return self._socket.bytes_received

    @property
    def is_standby(self) -> bool:
        return getattr(self.connection.get_settings(), "in_hot_standby", "") == "on"

    @property
    def is_closed(self) -> bool:
        return bool(self.connection.is_closed())

    async def fetch(self, sql: str, *values: str) -> list[list[bytes | None]]:
        """For columns of text or bytea."""
        try:
            rows = await self.connection.fetch(sql, *values)
        except (asyncpg.PostgresConnectionError, asyncpg.InterfaceError, asyncpg.InternalClientError, OSError) as error:
            self.close()
            raise UpstreamError(f"lost the connection to the database: {error}") from None
        except asyncpg.PostgresError as error:
            if error.severity_en != "ERROR":
                self.close()
            raise UpstreamError(error.message, error.sqlstate, error.message) from None
        return [[value.encode() if isinstance(value, str) else value for value in row] for row in rows]

    def close(self) -> None:
        self.connection.terminate()
