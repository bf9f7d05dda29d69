"""A connection read a message at a time: for logins, and for the gate's own queries."""

import asyncio
import ssl
from typing import Final, cast

from sqlgate.wire.messages import HEADER, ProtocolViolation

READ_AHEAD: Final = 64 << 10


class Channel(asyncio.Protocol):
    """Has one reader at a time. A read raises ConnectionError once the peer has gone."""

    transport: asyncio.Transport

    def __init__(self) -> None:
        self._unread = bytearray()
        self._wanted = 0
        self._arrival: asyncio.Future[None] | None = None
        self._paused = False
        self._lost = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._unread += data
        if len(self._unread) >= self._wanted:
            self._wake()
            if len(self._unread) >= READ_AHEAD and not self._paused:
                self._paused = True
                self.transport.pause_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        self._lost = True
        self._wake()

    @property
    def closed(self) -> bool:
        return self._lost or self.transport.is_closing()

    @property
    def tls(self) -> ssl.SSLObject | None:
        session: ssl.SSLObject | None = self.transport.get_extra_info("ssl_object")
        return session

    async def read(self, size: int) -> bytes:
        await self._fill(size)
        data = bytes(self._unread[:size])
        del self._unread[:size]
        return data

    async def read_message(self, limit: int) -> bytes:
        """A whole message, header included, whose length is at most `limit`."""
        await self._fill(HEADER.size)
        _, length = HEADER.unpack_from(self._unread)
        if not 4 <= length <= limit:
            raise ProtocolViolation("invalid message length")
        return await self.read(1 + length)

    def write(self, data: bytes) -> None:
        if not self.closed:
            self.transport.write(data)

    def close(self) -> None:
        """Close after sending what was written."""
        if not self.closed:
            self.transport.close()

    def abort(self) -> None:
        """Close now, without waiting for a TLS peer to say goodbye."""
        if not self._lost:
            self.transport.abort()

    async def start_tls(
        self, context: ssl.SSLContext, *, server_hostname: str | None = None, answer: bytes = b""
    ) -> None:
        """Upgrade: as the client when given a hostname, else as the server, after sending `answer`."""
        # Anyone on the path could have written these bytes, and they would pass for encrypted ones.
        if self._unread:
            raise ProtocolViolation("received unencrypted data after the request for TLS")
        self._require_open()
        if answer:
            self.write(answer)
        try:
            encrypted = await asyncio.get_running_loop().start_tls(
                self.transport,
                self,
                context,
                server_side=not server_hostname,
                server_hostname=server_hostname,
            )
        except BaseException:
            self.abort()
            raise
        self.transport = cast(asyncio.Transport, encrypted)

    def detach(self, protocol: asyncio.Protocol) -> tuple[asyncio.Transport, bytes]:
        """Hand the transport to `protocol`, with the bytes not yet read. No connection_made is called."""
        self._require_open()
        self.transport.set_protocol(protocol)
        self._resume()
        unread, self._unread = bytes(self._unread), bytearray()
        return self.transport, unread

    async def _fill(self, size: int) -> None:
        while len(self._unread) < size:
            if self._lost:
                raise ConnectionResetError("the connection was closed")
            self._wanted = size
            self._arrival = asyncio.get_running_loop().create_future()
            self._resume()
            try:
                await self._arrival
            finally:
                self._wanted, self._arrival = 0, None

    def _require_open(self) -> None:
        if self.closed:
            raise ConnectionResetError("the connection was closed")

    def _resume(self) -> None:
        if self._paused and not self.closed:
            self._paused = False
            self.transport.resume_reading()

    def _wake(self) -> None:
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(None)
