"""The store's tables, and what it asks of a database. All SQL here suits both SQLite and Postgres."""

import secrets
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import Any

from sqlgate.store.model import StoreError

# Entry n takes a store from version n to n + 1. Append only.
_MIGRATIONS = (
    (
        "CREATE TABLE secret (value BYTEA NOT NULL)",
        "CREATE TABLE revision (value BIGINT NOT NULL)",
        "INSERT INTO revision VALUES (0)",
        """CREATE TABLE credentials (
            id TEXT PRIMARY KEY, agent TEXT NOT NULL, stored_key BYTEA NOT NULL, server_key BYTEA NOT NULL,
            created FLOAT NOT NULL, expires FLOAT, revoked INTEGER NOT NULL DEFAULT 0,
            read_only INTEGER NOT NULL, tables TEXT NOT NULL)""",
        "CREATE INDEX credentials_by_agent ON credentials (agent)",
        "CREATE TABLE frozen (agent TEXT PRIMARY KEY)",
        """CREATE TABLE spending (
            agent TEXT, key TEXT, bucket BIGINT, amount BIGINT NOT NULL,
            PRIMARY KEY (agent, key, bucket))""",
        """CREATE TABLE grants (
            id TEXT PRIMARY KEY, agent TEXT NOT NULL, status TEXT NOT NULL, fingerprint TEXT NOT NULL,
            allowance TEXT NOT NULL, about TEXT NOT NULL, created FLOAT NOT NULL, expires FLOAT NOT NULL,
            decided_by TEXT NOT NULL)""",
        "CREATE INDEX grants_by_fingerprint ON grants (agent, fingerprint)",
        "CREATE INDEX grants_by_expiry ON grants (expires)",
        """CREATE TABLE board (
            topic TEXT, note TEXT, expires FLOAT NOT NULL, PRIMARY KEY (topic, note))""",
        "CREATE TABLE history (agent TEXT, item TEXT, PRIMARY KEY (agent, item))",
        """CREATE TABLE operators (
            name TEXT PRIMARY KEY, key_hash TEXT NOT NULL,
            created FLOAT NOT NULL, expires FLOAT NOT NULL)""",
        """CREATE TABLE approvers (
            name TEXT PRIMARY KEY, secret TEXT NOT NULL, last_step BIGINT NOT NULL,
            attempts INTEGER NOT NULL, attempted FLOAT NOT NULL)""",
    ),
    ("CREATE TABLE request_rows (id TEXT PRIMARY KEY, sealed BYTEA NOT NULL)",),
    ("ALTER TABLE spending ADD COLUMN spare BIGINT NOT NULL DEFAULT 0",),
)


class Database(ABC):
    """For one thread. Open it after a fork, never before. Every failure is a StoreError."""

    name: str
    """For messages, so it holds no password."""

    @abstractmethod
    def run(self, sql: str, *parameters: object) -> list[Any]:
        """Each `?` takes a parameter."""

    @abstractmethod
    def transaction(self, scope: str = "") -> AbstractContextManager[None]:
        """Excludes others of the same scope, if one is given. A power cut may undo the commit."""

    @abstractmethod
    def durable_transaction(self) -> AbstractContextManager[None]:
        """A transaction that is on disk once the block ends."""

    @abstractmethod
    def announce(self) -> None:
        """Makes every connection read the revision again, once this transaction commits."""

    @abstractmethod
    def revision(self, recent: bool = False) -> int:
        """The count of changes to access. Cheap enough for the read path.

        It can be 3 seconds old while a server is silent, or with `recent` one second.
        """

    @abstractmethod
    def hurry(self, seconds: float) -> None:
        """From here on sessions make the calls, and no statement may wait longer than this for a server."""

    @abstractmethod
    def close(self) -> None: ...

    def _is_behind(self, version: int) -> bool:
        if version > len(_MIGRATIONS):
            raise StoreError(
                f"the store {self.name} has format {version}, and this sqlgate reads up to "
                f"{len(_MIGRATIONS)}: upgrade sqlgate"
            )
        return version < len(_MIGRATIONS)

    def _migrate(self, version: int) -> int:
        """Returns the version reached."""
        for statements in _MIGRATIONS[version:]:
            for statement in statements:
                self.run(statement)
        if version == 0:
            self.run("INSERT INTO secret VALUES (?)", secrets.token_bytes(32))
        return len(_MIGRATIONS)
