"""Reads the catalog over the gate's own connection, and keeps it current."""

import asyncio
import time

from sqlgate.catalog import queries
from sqlgate.catalog.model import Catalog, Document
from sqlgate.errors import SqlgateError
from sqlgate.wire.conninfo import Upstream
from sqlgate.wire.upstream import ServerLink, UpstreamError, connect

_OLDEST_SERVER = 15

_SLOTS = """SELECT least(
    (SELECT sum(CASE name WHEN 'max_connections' THEN setting::int ELSE -setting::int END) FROM pg_settings
     WHERE name IN ('max_connections', 'superuser_reserved_connections', 'reserved_connections')),
    (SELECT nullif(rolconnlimit, -1) FROM pg_roles WHERE rolname = session_user AND NOT rolsuper),
    (SELECT nullif(datconnlimit, -1) FROM pg_database WHERE datname = current_database()))::text"""


class CatalogReader:
    catalog: Catalog
    """Set by the first `refresh`. It stays the same object until something in it changes."""

    def __init__(self, upstream: Upstream) -> None:
        self.upstream = upstream
        self.server_started = ""
        self.identity = {"system": "", "oid": "", "server_started": ""}
        """Tells this database from any copy of it."""
        self.slots = 0
        """The most connections that the server gives the gate's role."""
        self._link: ServerLink | None = None
        self._built_in: Document | None = None
        self._activity = self._fingerprint = b""
        self._checked = 0.0
        self._lock = asyncio.Lock()

    async def refresh(self) -> Catalog:
        """A catalog no older than this call. Callers that wait together share one check."""
        asked = time.monotonic()
        async with self._lock:
            if self._checked < asked:
                started = time.monotonic()
                await self._check()
                self._checked = started
        return self.catalog

    async def fetch(self, sql: str) -> list[list[bytes | None]]:
        async with self._lock:
            return await self._fetch(sql)

    def close(self) -> None:
        if self._link:
            self._link.channel.close()
        self._link = None

    async def _check(self) -> None:
        activity = await self._value(queries.ACTIVITY)
        if activity == self._activity:
            return
        fingerprint = await self._value(queries.FINGERPRINT)
        if fingerprint != self._fingerprint:
            built_in = self._built_in or Document.decode(await self._value(queries.BUILT_IN))
            defined = Document.decode(await self._value(queries.DEFINED))
            if built_in is not self._built_in or defined != self.catalog.defined:
                self.catalog = Catalog(built_in, defined)
            self._built_in = built_in
        self._activity, self._fingerprint = activity, fingerprint

    async def _value(self, sql: str) -> bytes:
        return (await self._fetch(sql))[0][0] or b""

    async def _fetch(self, sql: str) -> list[list[bytes | None]]:
        # A connection that has lain idle may be dead, as after a restart: that gets one more try.
        if self._link:
            try:
                return await self._ask(self._link, sql)
            except UpstreamError:
                pass
        return await self._ask(await self._connect(), sql)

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
        settings = {"application_name": "sqlgate", "client_encoding": "UTF8", **queries.SETTINGS}
        pinned = {"default_transaction_read_only": "on", "standard_conforming_strings": "on"}
        self._link = link = await connect(self.upstream, settings | pinned)
        self._built_in, self._activity, self._fingerprint = None, b"", b""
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


def read_catalog(upstream: Upstream) -> Catalog:
    """The catalog, once, for a command that has no event loop."""

    async def read() -> Catalog:
        reader = CatalogReader(upstream)
        try:
            return await reader.refresh()
        finally:
            reader.close()

    return asyncio.run(read())
