"""The SQLite file behind the store: its format, its permissions and its transactions."""

import contextlib
import secrets
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sqlgate.locks import locked_folder
from sqlgate.store.model import StoreError

FILE_NAME = "store.db"

_LOCK_WAIT_SECONDS = 5.0
# Entry n takes the file from version n to n + 1. Append only.
_MIGRATIONS = (
    (
        "CREATE TABLE secret (value BLOB NOT NULL)",
        "INSERT INTO secret VALUES (new_secret())",
        """CREATE TABLE credentials (
            id TEXT PRIMARY KEY, agent TEXT NOT NULL, stored_key BLOB NOT NULL, server_key BLOB NOT NULL,
            created REAL NOT NULL, expires REAL, revoked INTEGER NOT NULL DEFAULT 0,
            read_only INTEGER NOT NULL, tables TEXT NOT NULL)""",
        "CREATE INDEX credentials_by_agent ON credentials (agent)",
        "CREATE TABLE frozen (agent TEXT PRIMARY KEY) WITHOUT ROWID",
        """CREATE TABLE spending (
            agent TEXT, key TEXT, bucket INTEGER, amount INTEGER NOT NULL,
            PRIMARY KEY (agent, key, bucket)) WITHOUT ROWID""",
        """CREATE TABLE grants (
            id TEXT PRIMARY KEY, agent TEXT NOT NULL, status TEXT NOT NULL, fingerprint TEXT NOT NULL,
            allowance TEXT NOT NULL, about TEXT NOT NULL, created REAL NOT NULL, expires REAL NOT NULL,
            decided_by TEXT NOT NULL)""",
        "CREATE INDEX grants_by_fingerprint ON grants (agent, fingerprint)",
        "CREATE INDEX grants_by_expiry ON grants (expires)",
        """CREATE TABLE board (
            topic TEXT, note TEXT, expires REAL NOT NULL, PRIMARY KEY (topic, note)) WITHOUT ROWID""",
        "CREATE TABLE history (agent TEXT, item TEXT, PRIMARY KEY (agent, item)) WITHOUT ROWID",
        """CREATE TABLE operators (
            name TEXT PRIMARY KEY, key_hash TEXT NOT NULL,
            created DOUBLE PRECISION NOT NULL, expires DOUBLE PRECISION NOT NULL)""",
        """CREATE TABLE approvers (
            name TEXT PRIMARY KEY, secret TEXT NOT NULL, last_step BIGINT NOT NULL,
            attempts INTEGER NOT NULL, attempted DOUBLE PRECISION NOT NULL)""",
    ),
)


class Database:
    """One connection, for one thread. Open it after a fork, never before."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / FILE_NAME
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with locked_folder(folder):  # SQLite's switch to WAL fails rather than waits its turn
                self._open()
        except (OSError, sqlite3.Error) as error:
            raise StoreError(f"cannot open the store {self.path}: {error}") from error

    def run(self, sql: str, *parameters: object) -> list[Any]:
        try:
            return self._connection.execute(sql, parameters).fetchall()
        except (sqlite3.Error, OverflowError, UnicodeError) as error:
            raise StoreError(f"the store {self.path} failed: {error}") from error

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """Excludes other writers. The commit survives a crash of the process, though not a power cut."""
        self.run("BEGIN IMMEDIATE")
        try:
            yield
            self.run("COMMIT")
        finally:
            if self._connection.in_transaction:
                self.run("ROLLBACK")

    @contextlib.contextmanager
    def durable_transaction(self) -> Iterator[None]:
        """A transaction that is on disk once the block ends."""
        self.run("PRAGMA synchronous = FULL")
        try:
            with self.transaction():
                yield
        finally:
            self.run("PRAGMA synchronous = NORMAL")

    def close(self) -> None:
        self._connection.close()

    def _open(self) -> None:
        # SQLite gives its -wal and -shm files the mode of this one. An existing file is left unopened,
        # since closing it would drop the locks of this process's other connections.
        with contextlib.suppress(FileExistsError):
            self.path.touch(mode=0o600, exist_ok=False)
        self._connection = sqlite3.connect(self.path, timeout=_LOCK_WAIT_SECONDS, isolation_level=None)
        try:
            self._migrate()
        except StoreError:
            self.close()
            raise

    def _migrate(self) -> None:
        [(version,)] = self.run("PRAGMA user_version")
        if version > len(_MIGRATIONS):
            raise StoreError(
                f"the store {self.path} has format {version}, and this sqlgate reads up to "
                f"{len(_MIGRATIONS)}: upgrade sqlgate"
            )
        self.run("PRAGMA journal_mode = WAL")
        self.run("PRAGMA synchronous = NORMAL")
        self._connection.create_function("new_secret", 0, lambda: secrets.token_bytes(32))
        for reached, statements in enumerate(_MIGRATIONS[version:], version + 1):
            with self.durable_transaction():
                for statement in statements:
                    self.run(statement)
                self.run(f"PRAGMA user_version = {reached}")
