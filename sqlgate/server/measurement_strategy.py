"""Chooses the cheaper way to find a transaction's tables: the server's locks, or a scan of all tables."""

import time
from typing import Final

from sqlgate.catalog.model import Catalog
from sqlgate.catalog.reader import CatalogReader
from sqlgate.catalog.storage import may_have_uncounted

# Reading the locks costs as much as scanning this many relations, one more for each connection
# that the server allows, and two for each lock.
_ALWAYS_SCANNED: Final = 100
_LOCKS_COST: Final = "SELECT (current_setting('max_connections')::int + 2 * count(*))::text FROM pg_lock_status()"
_RECOUNT_SECONDS: Final = 1.0


class MeasurementStrategy:
    def __init__(self, catalog: Catalog) -> None:
        self._is_wanted = False
        """Something has been measured since the locks were last counted."""
        self._locks_cost, self._counted = 0, 0.0
        self.follow(catalog)

    def follow(self, catalog: Catalog) -> None:
        self._relations = len(catalog.relations) - len(catalog.built_in.relations) + len(catalog.toast)
        # Both ways must give one verdict. Only a scan would count a table whose lock went with a caught error.
        # Only the locks would show a write to a table that has no counters.
        defined = catalog.defined
        has_foreign = bool(catalog.marked("foreign"))
        self._can_scan = not (defined.catches_errors or has_foreign or may_have_uncounted(catalog))

    async def recount(self, reader: CatalogReader) -> None:
        now = time.monotonic()
        if (
            self._is_wanted
            and self._can_scan
            and self._relations > _ALWAYS_SCANNED
            and now > self._counted + _RECOUNT_SECONDS
        ):
            self._is_wanted, self._counted = False, now
            ((cost,),) = await reader.connection.fetch(_LOCKS_COST)
            self._locks_cost = int(cost or 0)

    def favours_scan(self) -> bool:
        self._is_wanted = True
        return self._can_scan and self._relations <= _ALWAYS_SCANNED + self._locks_cost
