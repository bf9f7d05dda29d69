"""Waiting for a person. No transaction is open meanwhile, so no lock is held."""

import asyncio
import time
from typing import Final

from sqlgate.errors import Refusal
from sqlgate.proxy.context import Context
from sqlgate.proxy.gate import Gate
from sqlgate.proxy.waiting import result_of
from sqlgate.trust.requests import Held, rejected

_POLL_SECONDS: Final = 0.1


class Reviews:
    def __init__(self, gate: Gate, context: Context) -> None:
        self._gate, self._context = gate, context
        self.waiting = False
        """Clearing this ends the wait: the agent has cancelled, or left."""

    async def wait_for(self, held: Held) -> None:
        """Returns once the request is approved. Otherwise raises what the agent should be told."""
        deadline = time.monotonic() + (self._context.agent.review.wait or 0)
        self.waiting = True
        try:
            while time.monotonic() < deadline:
                await result_of(self._gate.spawn(asyncio.sleep(_POLL_SECONDS)))
                if not self.waiting:
                    raise Refusal("review.cancelled", "canceling statement due to user request", sqlstate="57014")
                request = self._gate.store.grants.get(held.request.id)
                if request and request.status == "approved":
                    return
                if request and request.status == "rejected":
                    raise rejected(request)
                if not (request and request.status == "pending" and request.expires > time.time()):
                    break
        finally:
            self.waiting = False
        raise held
