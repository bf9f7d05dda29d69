"""The gate's own read-only connection to the database, which is opened again whenever it is lost."""

import asyncio
from collections.abc import Mapping

from sqlgate.errors import SqlgateError
from sqlgate.wire.conninfo import Upstream
from sqlgate.wire.upstream import ServerLink, UpstreamError, connect

_OLDEST_SERVER = 15

_SLOTS = """SELECT least(
    (SELECT sum(CASE name WHEN 'max_connections' THEN setting::int ELSE -setting::int END) FROM pg_settings
     WHERE name IN ('max_connections', 'superuser_reserved_connections', 'reserved_connections')),
    (SELECT nullif(rolconnlimit, -1) FROM pg_roles WHERE rolname = session_user AND NOT rolsuper),
    (SELECT nullif(datconnlimit, -1) FROM pg_database WHERE datname = current_database()))::text"""


class OwnConnection:
    def __init__(self, upstream: Upstream, settings: Mapping[str, str]) -> None:
        self.upstream = upstream
        self.generation = 0
        """Counts the logins. Any `fetch` can move it, and the answer may then be another server's."""
        self.server_started = ""
        self.identity = {"system": "", "oid": "", "server_started": ""}
        """Tells this database from any copy of it."""
        self.slots = 0
        """The most connections that the server gives the gate's role."""
        self._settings = settings
        self._link: ServerLink | None = None
        self._lock = asyncio.Lock()

    async def fetch(self, sql: str) -> list[list[bytes | None]]:
        """Runs one statement, whose columns must be text or bytea. Raises UpstreamError."""
        async with self._lock:
            # A connection that has lain idle may be dead, as after a restart: that gets one more try.
            if self._link:
                try:
                    return await self._ask(self._link, sql)
                except UpstreamError:
                    pass
            return await self._ask(await self._connect(), sql)

    def close(self) -> None:
        if self._link:
            self._link.channel.close()
        self._link = None

    async def _ask(self, link: ServerLink, sql: str) -> list[list[bytes | None]]:
        try:
            async with asyncio.timeout(90):
                return await link.fetch(sql)
        except BaseException as error:
            self.close()
            if isinstance(error, OSError):
                raise UpstreamError(f"lost the connection to {self.upstream.describe()}") from error
            raise

    async def _connect(self) -> ServerLink:
        settings = {"application_name": "sqlgate", "client_encoding": "UTF8", **self._settings}
        pinned = {"default_transaction_read_only": "on", "standard_conforming_strings": "on"}
        self._link = link = await connect(self.upstream, settings | pinned)
        self.generation += 1
        ((version, counts, started, system, oid, recovered),) = await self._ask(
            link,
            "SELECT current_setting('server_version_num'), current_setting('track_counts'),"
            " extract(epoch FROM pg_postmaster_start_time())::text,"
            " (pg_control_system()).system_identifier::text,"
            " (SELECT oid::text FROM pg_database WHERE datname = current_database()),"
            " extract(epoch FROM pg_stat_get_bgwriter_stat_reset_time())::text",
        )
        # The postmaster outlives the crash of one backend, but the statistics do not.
        self.server_started = b" ".join(filter(None, (started, recovered))).decode()
        self.identity = {
            "system": (system or b"").decode(),
            "oid": (oid or b"").decode(),
            "server_started": (started or b"").decode(),
        }
        if int(version or 0) < _OLDEST_SERVER * 10_000:
            self.close()
            raise SqlgateError(f"sqlgate needs PostgreSQL {_OLDEST_SERVER} or newer")
        if counts != b"on":
            self.close()
            raise SqlgateError("track_counts is off in Postgres, so changes cannot be measured: turn it on")
        self.slots = int((await self._ask(link, _SLOTS))[0][0] or 0)
        return link
