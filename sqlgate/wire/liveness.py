"""Tells a statement that is slow from a link that is dead, by asking the server over a second connection."""

import asyncio
import dataclasses
import time
from typing import Any, Final

from sqlgate.wire.asyncpg_link import AsyncpgLink
from sqlgate.wire.conninfo import Upstream
from sqlgate.wire.link import ServerLink, UpstreamError
from sqlgate.wire.upstream import connect

SILENCE_SECONDS = 1.5
_IN_FLIGHT_SECONDS: Final = 0.5
_CONNECT_SECONDS: Final = 4
_LONGEST_SECONDS: Final = 90.0


class Liveness:
    def __init__(self, upstream: Upstream) -> None:
        seconds = min(upstream.connect_timeout or _CONNECT_SECONDS, _CONNECT_SECONDS)
        self._upstream = dataclasses.replace(upstream, connect_timeout=seconds)
        self._patience = 5.0
        """Seconds to wait when the server cannot say, as when it is full. It grows, so a long read ends some time."""
        self._witness: ServerLink | None = None

    async def wait(self, answer: "asyncio.Future[Any]", link: AsyncpgLink, pid: int, server_started: str) -> bool:
        """False if the answer will not come."""
        began = last_sign = time.monotonic()
        try:
            while time.monotonic() < began + _LONGEST_SECONDS:
                received = link.bytes_received
                if (await asyncio.wait([answer], timeout=SILENCE_SECONDS))[0]:
                    return True
                is_alive = link.bytes_received != received or await self._is_at_work(pid, server_started)
                if not is_alive and (await asyncio.wait([answer], timeout=_IN_FLIGHT_SECONDS))[0]:
                    return True
                if is_alive or link.bytes_received != received:
                    last_sign = time.monotonic()
                elif is_alive is False:
                    break
                elif time.monotonic() > last_sign + self._patience:
                    self._patience *= 2
                    break
            return answer.done()
        finally:
            self._hang_up()

    async def _is_at_work(self, pid: int, server_started: str) -> bool | None:
        """None if the server is there but cannot say."""
        try:
            self._witness = self._witness or await connect(self._upstream, {"application_name": "sqlgate"})
        except UpstreamError as error:
            return None if error.server_message else False
        try:
            ((started, state),) = await self._witness.fetch_soon(
                "SELECT extract(epoch FROM pg_catalog.pg_postmaster_start_time())::text, (SELECT CASE wait_event"
                " WHEN 'ClientWrite' THEN 'idle' WHEN 'ClientRead' THEN 'idle' ELSE coalesce(state, 'hidden') END"
                f" FROM pg_catalog.pg_stat_get_activity({pid:d}))",
                SILENCE_SECONDS,
            )
        except UpstreamError:
            self._hang_up()
            return None
        if started != server_started.encode() or state in (b"hidden", b"disabled"):
            return None
        return state == b"active"

    def _hang_up(self) -> None:
        if self._witness:
            self._witness.close()
        self._witness = None
