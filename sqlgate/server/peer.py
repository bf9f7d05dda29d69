"""One of a connection's two sockets."""

import asyncio
from collections.abc import Callable
from typing import Final

from sqlgate.wire.channel import Channel

_CLOSE_SECONDS: Final = 5.0


class Peer(asyncio.Protocol):
    _transport: asyncio.Transport

    def __init__(
        self,
        received: Callable[[bytes], None],
        lost: Callable[[], None],
        throttle: Callable[[], None],
        finished: Callable[[], None] | None = None,
    ) -> None:
        """With `finished`, a peer that has only stopped sending is still owed its replies."""
        self.data_received = received  # type: ignore[method-assign, assignment]
        self._lost, self._throttle, self._finished = lost, throttle, finished
        self.is_full = self.is_lost = self._is_paused = False

    def take_over(self, channel: Channel) -> bytes:
        """Returns what the channel had read and not used."""
        self._transport, unread = channel.detach(self)
        return unread

    def connection_lost(self, exc: Exception | None) -> None:
        self.is_lost, self.is_full = True, False
        self._lost()

    def eof_received(self) -> bool:
        if self._finished is None or self._transport.get_extra_info("ssl_object"):  # TLS cannot be half closed
            return False
        self._finished()
        return True

    def pause_writing(self) -> None:
        self.is_full = True
        self._throttle()

    def resume_writing(self) -> None:
        self.is_full = False
        self._throttle()

    def write(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(data)

    def set_paused(self, paused: bool) -> None:
        if paused != self._is_paused and not self._transport.is_closing():
            self._is_paused = paused
            (self._transport.pause_reading if paused else self._transport.resume_reading)()

    def close(self) -> None:
        if not self.is_lost:
            self._transport.close()
            # A peer that has stopped reading would keep the socket, and its buffer, for good.
            asyncio.get_running_loop().call_later(_CLOSE_SECONDS, self._transport.abort)
