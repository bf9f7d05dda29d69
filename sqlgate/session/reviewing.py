"""Waiting for a person. No transaction is open meanwhile, so no lock is held."""

from typing import Final

from sqlgate.errors import Refusal
from sqlgate.session.commands import Sleep
from sqlgate.session.parts import Parts, Stage
from sqlgate.trust.requests import Held

_POLL_SECONDS: Final = 0.1


class Reviews(Stage):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self._is_interrupted = False

    def interrupt(self) -> None:
        """The agent has cancelled, or left."""
        self._is_interrupted = True

    def begin_waiting(self) -> None:
        self._is_interrupted = False

    async def pause(self, seconds: float) -> None:
        await Sleep(seconds)
        if self._is_interrupted:
            raise Refusal("review.cancelled", "canceling statement due to user request", sqlstate="57014")

    async def wait_for(self, held: Held) -> None:
        """Returns once the request is approved. Otherwise raises what the agent should be told."""
        deadline, self._is_interrupted = self._clock() + (self._context.agent.review.wait or 0), False
        while self._clock() < deadline:
            await self.pause(_POLL_SECONDS)
            if self._host.grants(self._journal.agent).is_approved(held):
                return
        raise held
