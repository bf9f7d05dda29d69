"""Waiting for a person. No transaction is open meanwhile, so no lock is held."""

from typing import Final

from sqlgate.errors import Refusal
from sqlgate.session.commands import AwaitCancel, Sleep
from sqlgate.session.parts import Parts, Stage
from sqlgate.trust.requests import Held

_POLL_SECONDS: Final = 0.1


def _cancelled() -> Refusal:
    return Refusal("review.cancelled", "canceling statement due to user request", sqlstate="57014")


class Reviews(Stage):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self._is_cancelled = self._agent_has_left = False

    def cancel(self) -> None:
        """The server drops a CancelRequest that comes while it waits for the gate, so the gate must remember it."""
        self._is_cancelled = True

    def forget_cancel(self) -> None:
        """One that came before a request is not meant for it."""
        self._is_cancelled = False

    def agent_left(self) -> None:
        self._agent_has_left = True

    async def stop_if_cancelled(self) -> None:
        if self._is_cancelled:
            await AwaitCancel()  # or it would land on the next request
            raise _cancelled()

    async def pause(self, seconds: float) -> None:
        await Sleep(seconds)
        await self.stop_if_cancelled()
        if self._agent_has_left:
            raise _cancelled()

    async def wait_for(self, held: Held) -> None:
        """Returns once the request is approved. Otherwise raises what the agent should be told."""
        deadline = self._clock() + (self._context.agent.review.wait or 0)
        while self._clock() < deadline:
            await self.pause(_POLL_SECONDS)
            if self._host.grants(self._journal.agent).is_approved(held):
                return
        raise held
