"""A connection for a gate with a shared store. While its session waits for the store, its events are put off."""

from collections.abc import Callable
from functools import partial
from typing import Any, Final

from sqlgate.server.connection import Connection
from sqlgate.server.peer import Peer
from sqlgate.store.waiting import Strand

_MAY_ASK_THE_STORE: Final = ("close", "_handle", "_agent_lost", "_command_done")
_NEED_THE_SESSION_STILL: Final = ("_send", "_send_requests", "_send_replies", "_throttle")


class WaitingConnection(Connection):
    def __init__(self, *arguments: Any) -> None:
        self._strand = Strand()
        self._eviction: tuple[str, str] | None = None
        for name in _MAY_ASK_THE_STORE:
            setattr(self, name, partial(self._strand.run, getattr(self, name)))
        for name in _NEED_THE_SESSION_STILL:
            setattr(self, name, partial(self._when_still, getattr(self, name)))
        super().__init__(*arguments)

    def evict(self, reason: str, sqlstate: str) -> None:
        self._eviction = reason, sqlstate
        self._strand.run(super().evict, reason, sqlstate, is_urgent=True)

    def check_stalls(self, now: float) -> None:
        if not self._strand.is_waiting:
            self._strand.run(super().check_stalls, now)

    def _poll(self) -> None:
        super()._poll()
        if self._eviction:  # another session heard the answer that this one waited for
            super().evict(*self._eviction)

    def _from_agent(self, data: bytes) -> None:
        self._receive(self._agent, super()._from_agent, data)

    def _from_server(self, data: bytes) -> None:
        self._receive(self._server, super()._from_server, data)

    def _receive(self, peer: Peer, handle: Callable[[bytes], None], data: bytes) -> None:
        is_waiting = self._strand.is_waiting
        self._strand.run(handle, data)
        if is_waiting:  # or what is put off could grow without bound
            peer.set_paused(True)
            self._throttle()

    def _when_still(self, job: Callable[[], None]) -> None:
        if self._strand.is_waiting:
            self._strand.run(job)
        else:
            job()
