"""The catalog as one session sees it, while it has temporary tables or uncommitted schema changes.

Above READ COMMITTED a reading shows the schema of the transaction's snapshot, while the server plans with the newest.
So nothing is judged under such a reading until it has been compared with the shared catalog.
"""

from sqlgate.catalog.bookmark import Bookmark
from sqlgate.catalog.model import Catalog
from sqlgate.session.host import Host


class OwnCatalog:
    def __init__(self, host: Host) -> None:
        self._host = host
        self.catalog: Catalog | None = None
        self.awaits_comparison = False
        self.is_behind = False
        """Until the transaction ends, it lacks what others have changed."""
        self._read_beside: Catalog | None = None
        self._read_in_doubt = 0.0
        self._bookmark: Bookmark | None = None
        self._made_from: Catalog | None = None
        """The shared catalog at that bookmark."""
        self._has_temporary = self._is_provisional = False

    @property
    def is_stale(self) -> bool:
        if self.catalog is None and not self._host.catalog_doubt:
            return False
        return self._read_beside is not self._host.catalog or self._read_in_doubt != self._host.catalog_doubt

    @property
    def is_needed(self) -> bool:
        return self._has_temporary or self._is_provisional or bool(self._host.catalog_doubt)

    def bookmark(self, shared: Catalog) -> Bookmark | None:
        """Set if the next reading can go on from this catalog, and need not start from the shared one."""
        return self._bookmark if self._made_from is shared else None

    def may_have_changed(self) -> None:
        self._read_beside, self._is_provisional = None, True

    def adopt(self, catalog: Catalog, shared: Catalog, bookmark: Bookmark | None, *, under_snapshot: bool) -> None:
        # A temporary object leaves no trace when it goes.
        self._bookmark = None if under_snapshot or catalog.defined.temp_schema else bookmark
        self.catalog, self.awaits_comparison = catalog, under_snapshot
        self._read_beside, self._made_from, self._read_in_doubt = shared, shared, self._host.catalog_doubt
        self._is_provisional |= under_snapshot
        self._has_temporary = catalog.has_temporary or (self._has_temporary and self._is_provisional)

    def compared(self, *, is_behind: bool) -> None:
        self.awaits_comparison, self.is_behind = False, self.is_behind or is_behind

    def drop(self) -> None:
        self.catalog, self._bookmark, self.awaits_comparison = None, None, False

    def transaction_ended(self, *, whole: bool) -> None:
        """Or it went back to a savepoint."""
        self._bookmark, self.is_behind = None, self.is_behind and not whole
        if self._is_provisional:
            self._read_beside, self._is_provisional = None, not whole
