"""Reads the catalog over the gate's own connection, and keeps it current."""

import asyncio
import gc
import time

from sqlgate.catalog import queries, views
from sqlgate.catalog.document import Document
from sqlgate.catalog.model import Catalog
from sqlgate.catalog.refresh import Refresh
from sqlgate.wire.conninfo import Upstream
from sqlgate.wire.link import UpstreamError
from sqlgate.wire.own_connection import OwnConnection


class CatalogReader:
    catalog: Catalog
    """Set by the first `refresh`. It stays the same object until something in it changes."""

    def __init__(self, upstream: Upstream) -> None:
        self.connection = OwnConnection(upstream, queries.SETTINGS)
        self._generation = 0
        self._activity = b""
        self._checked = 0.0
        self._lacks_views = False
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

    def close(self) -> None:
        self.connection.close()

    async def _check(self) -> None:
        activity, generation = await self._value(queries.ACTIVITY), self.connection.generation
        if (generation, activity) == (self._generation, self._activity):
            if self._lacks_views:
                bookmark = self.catalog.bookmark
                self.catalog = await self._with_views(self.catalog)
                self.catalog.bookmark = bookmark
            return
        refresh = Refresh(self.catalog if generation == self._generation else await self._start_again())
        # In a thread, since hashing a large catalog would keep every session waiting.
        while not await asyncio.to_thread(_take, refresh, await self._value(refresh.sql, *refresh.parameters)):
            pass
        catalog = await self._with_views(refresh.catalog)
        if self.connection.generation != generation:
            await self._check()  # the answers may be of two servers
            return
        self.catalog = catalog
        self.catalog.bookmark = refresh.bookmark
        self._generation, self._activity = generation, activity

    async def _with_views(self, catalog: Catalog) -> Catalog:
        """A text that cannot be had, as under a lock, is asked for again at the next check."""
        wanted, rows = views.missing(catalog), []
        for first in range(0, len(wanted), views.AT_ONCE):
            oids = ",".join(map(str, wanted[first : first + views.AT_ONCE]))
            try:
                rows += await self.connection.fetch(views.QUERIES, f"{{{oids}}}")
            except UpstreamError:
                if not self.connection.is_open:
                    raise
        found = {int(oid): text.decode(errors="replace") for oid, text in rows if oid and text}
        self._lacks_views = len(found) < len(wanted)
        return catalog.changed({}, {"views": catalog.defined.views | found}) if found else catalog

    async def _start_again(self) -> Catalog:
        """With no bookmark: another server, or one that has restarted, may give out the same transaction ids."""
        built_in = Document.decode(await self._value(queries.BUILT_IN))
        if not self._generation or built_in != self.catalog.built_in:
            return Catalog(built_in, Document())
        self.catalog.bookmark = None
        return self.catalog

    async def _value(self, sql: str, *values: str) -> bytes:
        return (await self.connection.fetch(sql, *values))[0][0] or b""


def _take(refresh: Refresh, answer: bytes) -> bool:
    gc.disable()  # it would scan a large catalog again and again as it grows
    try:
        if is_done := refresh.take(answer):
            _ = refresh.catalog.schema_digest, refresh.catalog.permission_digest
        return is_done
    finally:
        gc.enable()


def read_catalog(upstream: Upstream) -> Catalog:
    """The catalog, once, for a command that has no event loop."""

    async def read() -> Catalog:
        reader = CatalogReader(upstream)
        try:
            return await reader.refresh()
        finally:
            reader.close()

    return asyncio.run(read())
