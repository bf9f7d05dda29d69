"""Accepts bare sockets, since whether one begins with TLS is known only from its first byte."""

import asyncio
import contextlib
import logging
import resource
import socket
from collections.abc import Awaitable, Callable
from typing import Final

from sqlgate.errors import SqlgateError

Handler = Callable[[socket.socket], Awaitable[None]]

log: Final = logging.getLogger(__name__)
BACKLOG: Final = 1024
RETRY_SECONDS: Final = 1.0


class Listener:
    """Runs the handler in a task for each connection. Several processes can share the sockets."""

    def __init__(self, sockets: list[socket.socket], handler: Handler) -> None:
        self.port: int = sockets[0].getsockname()[1]
        self._loop = asyncio.get_running_loop()
        self._sockets = sockets
        self._handler = handler
        self._tasks: set[asyncio.Task[None]] = set()  # the loop holds tasks only weakly
        for listening in sockets:
            listening.listen(BACKLOG)
        self._watch()

    def close(self) -> None:
        """Stop accepting. Connections already accepted carry on."""
        while self._sockets:
            listening = self._sockets.pop()
            self._loop.remove_reader(listening.fileno())
            listening.close()

    def _watch(self) -> None:
        for listening in self._sockets:
            listening.setblocking(False)
            self._loop.add_reader(listening.fileno(), self._accept, listening)

    def _accept(self, listening: socket.socket) -> None:
        try:
            accepted, _ = listening.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError as error:
            # Out of descriptors or memory. The socket stays readable, so trying again at once would spin.
            log.warning("cannot accept connections for now: %s", error.strerror)
            self._loop.remove_reader(listening.fileno())
            self._loop.call_later(RETRY_SECONDS, self._watch)
            return
        task = self._loop.create_task(self._handle(accepted))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _handle(self, accepted: socket.socket) -> None:
        try:
            await self._handler(accepted)
        except Exception:
            log.exception("a connection's handler failed")
            accepted.close()


def allow_all_descriptors() -> None:
    """Each session takes two, and the usual soft limit of 1,024 is there only for select()."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):  # macOS gives no hard limit, yet refuses an infinite one
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def bind(host: str, port: int) -> list[socket.socket]:
    """Takes every address of `host`. Connections are refused until a Listener has the sockets."""
    sockets: list[socket.socket] = []
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        for family, address in dict.fromkeys((family, address) for family, _, _, _, address in found):
            sockets.append(bound := socket.socket(family))
            bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            if family == socket.AF_INET6:
                bound.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
            bound.bind(address)
    except (OSError, UnicodeError) as error:
        for bound in sockets:
            bound.close()
        raise SqlgateError(f"cannot listen on {host}:{port}: {error}") from None
    return sockets
