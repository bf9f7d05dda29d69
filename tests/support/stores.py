"""Where a test's store is."""

import contextlib
import itertools
from dataclasses import dataclass
from pathlib import Path

import psycopg

_serial = itertools.count(1)


@dataclass(frozen=True)
class Site:
    """Stands in for a policy when opening a Store."""

    state_dir: Path
    store: str | None = None
    upstream: str = ""
    password_command: str | None = None


@contextlib.contextmanager
def store_database(server):
    """The URL of an empty database, for its owner, who is no superuser."""
    name = f"store_{next(_serial)}"
    with psycopg.connect(server.url(), autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name} OWNER shop")
        try:
            yield server.url("shop", name)
        finally:
            admin.execute(f"DROP DATABASE {name} WITH (FORCE)")
