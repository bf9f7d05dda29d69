"""Reads the catalog over the gate's own connection, and keeps it current."""

import asyncio
import time

from sqlgate.catalog import queries
from sqlgate.catalog.model import Catalog, Document
from sqlgate.wire.conninfo import Upstream
from sqlgate.wire.own_connection import OwnConnection


class CatalogReader:
    catalog: Catalog
    """Set by the first `refresh`. It stays the same object until something in it changes."""

    def __init__(self, upstream: Upstream) -> None:
        self.connection = OwnConnection(upstream, queries.SETTINGS)
        self._generation = 0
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

    def close(self) -> None:
        self.connection.close()

    async def _check(self) -> None:
        activity = await self._value(queries.ACTIVITY)
        if self._generation != self.connection.generation:
            self._generation = self.connection.generation
            self._built_in, self._activity, self._fingerprint = None, b"", b""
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
        return (await self.connection.fetch(sql))[0][0] or b""


def read_catalog(upstream: Upstream) -> Catalog:
    """The catalog, once, for a command that has no event loop."""

    async def read() -> Catalog:
        reader = CatalogReader(upstream)
        try:
            return await reader.refresh()
        finally:
            reader.close()

    return asyncio.run(read())
