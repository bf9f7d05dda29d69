"""The catalog as one session sees it, while it has temporary tables or uncommitted schema changes.

Above READ COMMITTED a reading shows the schema of the transaction's snapshot, while the server plans with the newest.
Reading again cannot mend that. So such a catalog is compared with each shared one before anything is judged under it.
Once others have changed something, it is *behind*, and its transaction can run no more queries.
"""

from sqlgate.catalog.bookmark import Bookmark
from sqlgate.catalog.model import Catalog
from sqlgate.session.host import Host


class OwnCatalog:
    def __init__(self, host: Host) -> None:
        self._host = host
        self.catalog: Catalog | None = None
        self.is_behind = False
        self._read_beside: Catalog | None = None
        """The shared catalog at the reading. None once the session may have changed its own."""
        self._read_in_doubt = 0.0
        self._compared_with: tuple[Catalog, float] | None = None
        self._bookmark: tuple[Catalog, Bookmark] | None = None
        self._has_temporary = self._is_provisional = self._is_under_snapshot = False

    @property
    def is_stale(self) -> bool:
        if self.catalog is None and not self._host.catalog_doubt:
            return False
        if self._is_under_snapshot:
            return self._read_beside is None
        return self._read_beside is not self._host.catalog or self._read_in_doubt != self._host.catalog_doubt

    @property
    def is_needed(self) -> bool:
        return self._has_temporary or self._is_provisional or bool(self._host.catalog_doubt)

    @property
    def awaits_comparison(self) -> bool:
        if not self._is_under_snapshot or self.is_behind:
            return False
        return self._compared_with != (self._host.catalog, self._host.catalog_doubt)

    def bookmark(self, shared: Catalog) -> Bookmark | None:
        """Set if the next reading can go on from this catalog, and need not start from the shared one."""
        return self._bookmark[1] if self._bookmark and self._bookmark[0] is shared else None

    def may_have_changed(self) -> None:
        self._read_beside, self._is_provisional = None, True

    def adopt(self, catalog: Catalog, shared: Catalog, bookmark: Bookmark | None, *, under_snapshot: bool) -> None:
        is_resumable = not (under_snapshot or catalog.defined.temp_schema)  # a temporary object goes without a trace
        self._bookmark = (shared, bookmark) if bookmark and is_resumable else None
        self.catalog, self._is_under_snapshot, self._compared_with = catalog, under_snapshot, None
        self._read_beside, self._read_in_doubt = shared, self._host.catalog_doubt
        self._is_provisional |= under_snapshot
        self._has_temporary = catalog.has_temporary or (self._has_temporary and self._is_provisional)

    def compared(self, shared: Catalog | None, *, is_alike: bool) -> None:
        self._compared_with = (shared, self._host.catalog_doubt) if shared else None
        self.is_behind |= not is_alike

    def drop(self) -> None:
        self.catalog, self._bookmark = None, None

    def transaction_ended(self, *, whole: bool) -> None:
        """Or it went back to a savepoint."""
        self._bookmark = None
        if self._is_provisional:
            self._read_beside, self._is_provisional = None, not whole
        if whole:
            self.is_behind = self._is_under_snapshot = False
