"""Gathers the writes of two turns of the event loop.

Each write wakes another process, which may take this one's core. Doing them together, after all of the
judging, keeps the caches warm and lets one write of the ledger serve every reply.
"""

import asyncio
from collections.abc import Callable
from typing import Final

_ALONE_AFTER: Final = 16
"""After a longer streak the other connections count as idle, so there is nobody to gather with or keep waiting."""


class Outbox:
    def __init__(self) -> None:
        self.connections = 0
        self.is_alone = False
        """Whether the latest writes have all come from one connection."""
        self._streak = 0
        self._latest: object = None
        self._senders: list[Callable[[], None]] = []
        self._call_soon = asyncio.get_running_loop().call_soon

    def join(self) -> None:
        self.connections += 1

    def leave(self) -> None:
        self.connections -= 1

    def add(self, connection: object, send: Callable[[], None]) -> None:
        if connection is not self._latest:
            self._latest, self._streak, self.is_alone = connection, 1, False
        elif self._streak < _ALONE_AFTER:
            self._streak += 1
        else:
            self.is_alone = True
            send()
            return
        if not self._senders:
            self._call_soon(self._call_soon, self._send_all)  # after one more look at the sockets
        self._senders.append(send)

    def _send_all(self) -> None:
        senders, self._senders = self._senders, []
        for send in senders:
            send()
