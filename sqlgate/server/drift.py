"""Tells the agents' own schema changes from *drift*, by notes in the store, since any worker may see a change first."""

import contextlib
import time
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Final

from sqlgate.catalog.diff import Difference
from sqlgate.catalog.model import Catalog
from sqlgate.store.expiring_keys import ExpiringKeys
from sqlgate.store.model import StoreError

_TOPIC: Final = "schema"
_EXPECTED_SECONDS: Final = 10.0


def digests(catalog: Catalog) -> str:
    return catalog.schema_digest + catalog.permission_digest


class ExpectedChanges:
    def __init__(self, notes: ExpiringKeys) -> None:
        self._notes = notes
        self._expected: set[str] = set()
        """Catalogs by their digests, and by OID the tables whose indexes are being worked on."""
        self._maintained = Counter[str]()

    def expect(self, catalog: Catalog) -> None:
        self._notes.post(_TOPIC, digests(catalog), time.time(), _EXPECTED_SECONDS)

    @contextlib.contextmanager
    def maintaining(self, tables: Collection[int]) -> Iterator[None]:
        """CONCURRENTLY commits in several steps, and leaves an index behind if it fails."""
        notes = Counter(map(str, tables))
        self._maintained += notes
        try:
            self.renew()
            yield
        finally:
            self._maintained -= notes

    def renew(self) -> None:
        if self._maintained:
            self._notes.post_all(_TOPIC, list(self._maintained), time.time(), _EXPECTED_SECONDS)

    def load(self) -> None:
        with contextlib.suppress(StoreError):  # the change then counts as drift
            self._expected = self._notes.notes(_TOPIC, time.time())

    def is_drift(self, before: Catalog, after: Catalog, changes: Sequence[Difference]) -> bool:
        if digests(after) in (digests(before), *self._expected):
            return False
        return not changes or not all(self._is_index_work(each, before, after) for each in changes)

    def _is_index_work(self, change: Difference, *catalogs: Catalog) -> bool:
        oid = change.subject if isinstance(change.subject, int) else 0
        found = ((catalog, catalog.relations.get(oid)) for catalog in catalogs)
        indexes = ((catalog, each) for catalog, each in found if each and each.kind in "iI")
        return any(
            str(table.oid) in self._expected for catalog, each in indexes for table in catalog.linked("table", each)
        )
