"""Gathers the writes of one turn of the event loop.

Each write wakes another process, which may take this one's core. Doing them together, after all of the
turn's judging, keeps the caches warm and lets one write of the ledger serve every reply.
"""

import asyncio
from collections.abc import Callable


class Outbox:
    def __init__(self) -> None:
        self.connections = 0
        self._senders: list[Callable[[], None]] = []
        self._call_soon = asyncio.get_running_loop().call_soon

    def add(self, send: Callable[[], None]) -> None:
        if self.connections == 1:
            send()
            return
        if not self._senders:
            self._call_soon(self._send_all)
        self._senders.append(send)

    def _send_all(self) -> None:
        senders, self._senders = self._senders, []
        for send in senders:
            send()
