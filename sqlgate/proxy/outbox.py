"""Gathers the writes of two turns of the event loop.

Each write wakes another process, which may take this one's core. Doing them together, after all of the
judging, keeps the caches warm and lets one write of the ledger serve every reply.
"""

import asyncio
from collections.abc import Callable
from typing import Final

ALONE_AFTER: Final = 16
"""After a longer streak the other connections count as idle, so there is nobody to gather with or keep waiting."""


class Outbox:
    def __init__(self) -> None:
        self.connections = 0
        self.streak = 0
        """How many writes in a row have come from one connection."""
        self._latest: Callable[[], None] | None = None
        self._senders: list[Callable[[], None]] = []
        self._call_soon = asyncio.get_running_loop().call_soon

    def add(self, send: Callable[[], None]) -> None:
        if send is not self._latest:
            self._latest, self.streak = send, 0
        self.streak += 1
        if self.streak > ALONE_AFTER:
            send()
            return
        if not self._senders:
            self._call_soon(self._call_soon, self._send_all)  # after one more look at the sockets
        self._senders.append(send)

    def _send_all(self) -> None:
        senders, self._senders = self._senders, []
        for send in senders:
            send()
