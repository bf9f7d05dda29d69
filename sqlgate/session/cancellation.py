"""Requests to stop that come while the gate is at work. The server, which is only waiting, drops a cancel then."""

from typing import Final

from sqlgate.errors import Refusal
from sqlgate.session.commands import AwaitCancel, Sleep
from sqlgate.session.exceptions import Fatal

CANCELLED: Final = "cancelled"


def _cancelled(rule: str) -> Refusal:
    return Refusal(rule, "canceling statement due to user request", sqlstate="57014")


class Cancellation:
    def __init__(self) -> None:
        self._is_requested = self._agent_has_left = False
        self.eviction: Fatal | None = None
        """Why the session must end, once the agent has heard how a COMMIT that is under way went."""

    def request(self) -> None:
        self._is_requested = True

    def forget(self) -> None:
        """One that came before a request is not meant for it."""
        self._is_requested = False

    def evict(self, why: Fatal) -> None:
        self.eviction = why

    def agent_left(self) -> None:
        self._agent_has_left = True

    async def check(self, rule: str = CANCELLED) -> None:
        """Raises the error of a cancelled statement, if this one is."""
        if self._is_requested:
            await AwaitCancel()  # or it would land on the next request
            raise _cancelled(rule)

    async def sleep(self, seconds: float, rule: str = CANCELLED) -> None:
        """The same after a pause. Nothing waits on behalf of an agent that has left."""
        await Sleep(seconds)
        await self.check(rule)
        if self._agent_has_left:
            raise _cancelled(rule)
