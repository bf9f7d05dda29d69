"""The catalog as one session sees it, while it has temporary tables or uncommitted schema changes.

Above READ COMMITTED a reading shows the schema of the transaction's snapshot, while the server plans with the newest.
Reading again cannot mend that. So it is used only while that snapshot sees the last change to the shared catalog.
After that it is *behind*, and its transaction can run no more queries. Comparing the two catalogs would not do: what
differs may be the transaction's own work and another's at once.
"""

from sqlgate.catalog.bookmark import Bookmark, Snapshot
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
        self._snapshot: Snapshot | None = None
        self._is_provisional = False
        self.temporary_names: set[str] = set()
        """Those that it has, or that a rollback may bring back."""

    @property
    def is_stale(self) -> bool:
        if self.catalog is None and not self._host.catalog_doubt:
            return False
        if self._snapshot:
            return self._read_beside is None
        return self._read_beside is not self._host.catalog or self._read_in_doubt != self._host.catalog_doubt

    @property
    def is_needed(self) -> bool:
        return bool(self.temporary_names or self._is_provisional or self._host.catalog_doubt)

    @property
    def awaits_comparison(self) -> bool:
        if not self._snapshot or self.is_behind:
            return False
        return self._compared_with != (self._host.catalog, self._host.catalog_doubt)

    def bookmark(self, shared: Catalog) -> Bookmark | None:
        """Set if the next reading can go on from this catalog, and need not start from the shared one."""
        return self._bookmark[1] if self._bookmark and self._bookmark[0] is shared else None

    def may_have_changed(self) -> None:
        self._read_beside, self._is_provisional = None, True

    def adopt(self, catalog: Catalog, shared: Catalog, bookmark: Bookmark | None, snapshot: Snapshot | None) -> None:
        """`snapshot` is the transaction's, if it keeps one."""
        is_resumable = not (snapshot or catalog.defined.temp_schema)  # a temporary object goes without a trace
        self._bookmark = (shared, bookmark) if bookmark and is_resumable else None
        self.catalog, self._snapshot, self._compared_with = catalog, snapshot, None
        self._read_beside, self._read_in_doubt = shared, self._host.catalog_doubt
        names = {catalog.relations[oid].name for oid in catalog.marked("temporary")}
        self.temporary_names = self.temporary_names | names if self._is_provisional else names
        self._is_provisional |= bool(snapshot)

    def misses_changes(self, shared: Catalog) -> bool:
        return bool(self._snapshot and not (shared.bookmark and shared.bookmark.holds_for(self._snapshot)))

    def compare(self, shared: Catalog | None) -> None:
        """`shared` must be newer than the reading, or None if that cannot be had."""
        self._compared_with = (shared, self._host.catalog_doubt) if shared else None
        self.is_behind |= not shared or self.misses_changes(shared)

    def drop(self) -> None:
        self.catalog, self._bookmark = None, None

    def transaction_ended(self, *, whole: bool) -> None:
        """Or it went back to a savepoint."""
        self._bookmark = None
        if self._is_provisional:
            self._read_beside, self._is_provisional = None, not whole
        if whole:
            self.is_behind, self._snapshot = False, None
