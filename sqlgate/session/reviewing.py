"""Waiting for a person. No transaction is open meanwhile, so no lock is held."""

from collections.abc import Callable
from typing import Final

from sqlgate.errors import Refusal
from sqlgate.session.commands import Sleep
from sqlgate.session.context import Context
from sqlgate.trust.agent_grants import AgentGrants
from sqlgate.trust.requests import Held

_POLL_SECONDS: Final = 0.1


class Reviews:
    def __init__(self, context: Context, grants: AgentGrants, clock: Callable[[], float]) -> None:
        self._context, self._grants, self._clock = context, grants, clock
        self._is_interrupted = False

    def interrupt(self) -> None:
        """The agent has cancelled, or left."""
        self._is_interrupted = True

    async def wait_for(self, held: Held) -> None:
        """Returns once the request is approved. Otherwise raises what the agent should be told."""
        deadline, self._is_interrupted = self._clock() + (self._context.agent.review.wait or 0), False
        while self._clock() < deadline:
            await Sleep(_POLL_SECONDS)
            if self._is_interrupted:
                raise Refusal("review.cancelled", "canceling statement due to user request", sqlstate="57014")
            if self._grants.is_approved(held):
                return
        raise held
