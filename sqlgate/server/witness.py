"""The gate's second look at the database, which still sees the rows that a transaction is about to replace."""

import asyncio
import logging
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Final

from sqlgate.rows.layout import SETTINGS
from sqlgate.rows.reading import Rows
from sqlgate.wire.delivery import Logins
from sqlgate.wire.link import UpstreamError

if TYPE_CHECKING:
    from sqlgate.wire.asyncpg_link import AsyncpgLink

log: Final = logging.getLogger(__name__)
MAX_CONNECTIONS: Final = 2
_LOGIN_SECONDS: Final = 3.0
_QUERY_SECONDS: Final = 35.0
_RETRY_SECONDS: Final = 1.0
_UNUSED_SECONDS: Final = 8.0
_SETTINGS: Final = SETTINGS | {
    "default_transaction_read_only": "on",
    "default_transaction_isolation": "read committed",
    "standard_conforming_strings": "on",
    "lock_timeout": "100ms",  # the lock may be the writer's, or wait behind the writer, who waits for this answer
}
_SET: Final = "SELECT " + ", ".join(f"pg_catalog.set_config('{n}', '{v}', false)" for n, v in _SETTINGS.items())


class Witness:
    """Its connections are opened when they are first needed, and closed after a while without use."""

    def __init__(self, logins: Logins) -> None:
        self._logins, self._turns = logins, asyncio.Semaphore(MAX_CONNECTIONS)
        self._unused: list[tuple[float, AsyncpgLink]] = []
        self._next_login = 0.0

    async def ask(self, sql: str, values: Sequence[str]) -> Rows | None:
        """None if it fails. Its errors can quote rows, so they are not logged."""
        async with self._turns:
            while self._unused:
                link = self._unused.pop()[1]
                rows = await self._answer(link, sql, values)
                if not link.is_closed:  # or else it may have died while it lay idle
                    return rows
            fresh = await self._log_in()
            return await self._answer(fresh, sql, values) if fresh else None

    async def _answer(self, link: "AsyncpgLink", sql: str, values: Sequence[str]) -> Rows | None:
        try:
            async with asyncio.timeout(_QUERY_SECONDS):
                return await link.fetch(sql, *values)
        except UpstreamError:
            return None
        except TimeoutError:
            link.close()
            return None
        finally:
            if not link.is_closed:
                self._unused.append((time.monotonic(), link))

    async def _log_in(self) -> "AsyncpgLink | None":
        from sqlgate.wire.asyncpg_link import AsyncpgLink  # asyncpg is slow to import

        if time.monotonic() < self._next_login:
            return None
        try:
            async with asyncio.timeout(_LOGIN_SECONDS):
                login = await self._logins.own()
                with login.closed_on_error():
                    await login.fetch_soon(_SET)
                    return await AsyncpgLink.over(login)
        except (UpstreamError, TimeoutError) as error:
            log.warning("cannot open a connection to read changed rows: %s", error or "it timed out")
            self._next_login = time.monotonic() + _RETRY_SECONDS
            return None

    def close_unused(self, seconds: float = _UNUSED_SECONDS) -> None:
        while self._unused and self._unused[0][0] <= time.monotonic() - seconds:
            self._unused.pop(0)[1].close()
