"""The store as a SQLite file in the state folder, for the processes of one host."""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sqlgate.locks import locked_folder
from sqlgate.store.database import Database
from sqlgate.store.model import StoreError

FILE_NAME = "store.db"

_LOCK_WAIT_SECONDS = 5.0
_OLDEST_SQLITE = (3, 35)  # for RETURNING


class LocalDatabase(Database):
    def __init__(self, folder: Path) -> None:
        self._path = folder / FILE_NAME
        self.name = str(self._path)
        if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
            raise StoreError(
                f"this Python has SQLite {sqlite3.sqlite_version}, and the store needs 3.35 or later: "
                "use a newer Python, such as one from `uv python install`"
            )
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with locked_folder(folder):  # SQLite's switch to WAL fails rather than waits its turn
                self._open()
        except (OSError, sqlite3.Error) as error:
            raise StoreError(f"cannot open the store {self.name}: {error}") from error

    def run(self, sql: str, *parameters: object) -> list[Any]:
        try:
            return self._connection.execute(sql, parameters).fetchall()
        except (sqlite3.Error, OverflowError, UnicodeError) as error:
            raise StoreError(f"the store {self.name} failed: {error}") from error

    @contextlib.contextmanager
    def transaction(self, scope: str = "") -> Iterator[None]:
        self.run("BEGIN IMMEDIATE")  # SQLite has one lock, for every scope
        try:
            yield
            self.run("COMMIT")
        finally:
            if self._connection.in_transaction:
                self.run("ROLLBACK")

    @contextlib.contextmanager
    def durable_transaction(self) -> Iterator[None]:
        self.run("PRAGMA synchronous = FULL")
        try:
            with self.transaction():
                yield
        finally:
            self.run("PRAGMA synchronous = NORMAL")

    def announce(self) -> None:
        """Nothing to do: looking costs the others no more than hearing would."""

    def revision(self, recent: bool = False) -> int:
        return int(self.run("SELECT value FROM revision")[0][0])

    def hurry(self, seconds: float) -> None:
        """There is no server."""

    def close(self) -> None:
        self._connection.close()

    def _open(self) -> None:
        # SQLite gives its -wal and -shm files the mode of this one. An existing file is left unopened,
        # since closing it would drop the locks of this process's other connections.
        with contextlib.suppress(FileExistsError):
            self._path.touch(mode=0o600, exist_ok=False)
        self._connection = sqlite3.connect(self._path, timeout=_LOCK_WAIT_SECONDS, isolation_level=None)
        try:
            self.run("PRAGMA fullfsync = ON")  # on macOS, a plain fsync stops at the drive's cache
            self.run("PRAGMA journal_mode = WAL")
            self.run("PRAGMA synchronous = NORMAL")
            if self._is_behind(version := self.run("PRAGMA user_version")[0][0]):
                with self.durable_transaction():
                    self.run(f"PRAGMA user_version = {self._migrate(version)}")
        except StoreError:
            self.close()
            raise
