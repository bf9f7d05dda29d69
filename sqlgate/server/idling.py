"""Leaves the database alone while no agent is connected, so that a hosted one can scale to zero."""

import asyncio
import contextlib
import time
from collections.abc import Sized
from typing import Final

from sqlgate.errors import SqlgateError
from sqlgate.server.gate import Gate
from sqlgate.wire.link import UpstreamError

IDLE_SECONDS = 8.0
_FAILOVER_SECONDS: Final = 300.0


class Idling:
    def __init__(self, gate: Gate, connections: Sized) -> None:
        self._gate, self._connections = gate, connections
        self._last_needed = time.monotonic()
        self._catalog_is_old = False
        self._policy_files = self._stamps()

    async def _wake(self) -> None:
        """The schema may have changed in any way while nobody looked."""
        self._last_needed = time.monotonic()
        if self._catalog_is_old:
            await asyncio.shield(self._gate.refresh_catalog())
            self._catalog_is_old = False

    async def wake_for_login(self) -> None:
        await self._wake()
        if self._gate.catalog_doubt:  # the server may have restarted, and then sessions cannot tell what has changed
            with contextlib.suppress(UpstreamError):
                await asyncio.shield(self._gate.refresh_catalog())

    async def wake_for_policy(self) -> None:
        """Comes before a look at the policy file. An edit may be about a table that is newer than the catalog."""
        if (stamps := self._stamps()) != self._policy_files:
            self._policy_files = stamps
            with contextlib.suppress(SqlgateError):  # the policy must be followed even so
                await self._wake()

    async def is_idle(self) -> bool:
        """Hangs up once it is. A COMMIT whose fate is not known keeps the gate asking for a while longer."""
        now = time.monotonic()
        if self._connections:
            self._last_needed = now
        if now < self._last_needed + (_FAILOVER_SECONDS if self._gate.unsettled else IDLE_SECONDS):
            return False
        self._catalog_is_old = True
        await self._gate.reader.connection.hang_up()
        return True

    def _stamps(self) -> list[int]:
        loaded, stamps = self._gate.policy, []
        for path in filter(None, (loaded.path, loaded.policy.shadow_policy)):
            with contextlib.suppress(OSError):
                stamps.append(path.stat().st_ctime_ns)
        return stamps
