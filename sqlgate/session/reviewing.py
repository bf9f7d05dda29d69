"""Waiting for a person. No transaction is open meanwhile, so no lock is held."""

from typing import Final

from sqlgate.session.parts import Stage
from sqlgate.trust.requests import Held

_POLL_SECONDS: Final = 0.1


class Reviews(Stage):
    async def wait_for(self, held: Held) -> None:
        """Returns once the request is approved. Otherwise raises what the agent should be told."""
        deadline = self._clock() + (self._context.agent.review.wait or 0)
        while self._clock() < deadline:
            await self._cancellation.sleep(_POLL_SECONDS, "review.cancelled")
            if self._host.grants(self._journal.agent).is_approved(held):
                return
        raise held
