"""Chooses the store's database, and keeps a state folder from being used with the wrong one."""

from sqlgate.store.database import Database
from sqlgate.store.local import LocalDatabase
from sqlgate.store.model import Site, StoreError

_MARKER = "store.shared"


def open_database(site: Site) -> Database:
    marker = site.state_dir / _MARKER
    if site.store is None:
        # An operator's shell may lack the service's SQLGATE_STORE, and a freeze must not go astray.
        if marker.exists():
            raise StoreError(
                f"{site.state_dir} is used with a shared store: set `store` or SQLGATE_STORE, "
                f"or delete {marker} to go back to a local one"
            )
        return LocalDatabase(site.state_dir)

    from sqlgate.store.shared import SharedDatabase  # asyncpg is slow to import

    database = SharedDatabase(site)
    site.state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not marker.exists():
        marker.touch(mode=0o600)
    return database
