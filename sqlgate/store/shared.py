"""The store as a schema in a Postgres database, for gates on several hosts."""

import asyncio
import contextlib
import hashlib
import itertools
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Final
from weakref import WeakValueDictionary

import asyncpg
from greenlet import getcurrent, greenlet

from sqlgate.catalog.reader import CatalogReader
from sqlgate.store.database import Database
from sqlgate.store.link import CHANNEL, Link
from sqlgate.store.model import Site, StoreError
from sqlgate.store.waiting import Mutex
from sqlgate.wire.conninfo import Upstream

_COLLECTED: Final = "collected timestamptz NOT NULL DEFAULT now()"
_LEDGER_TABLES: Final = {
    "ledger_records": "gate text, chain text, last bigint, segment bigint NOT NULL, size bigint NOT NULL,"
    f" lines bytea NOT NULL, {_COLLECTED}, PRIMARY KEY (gate, chain, last)",
    "ledger_heads": f"gate text, chain text, seq bigint, head bytea NOT NULL, {_COLLECTED},"
    " PRIMARY KEY (gate, chain, seq)",
    "ledger_manifests": "gate text, number bigint GENERATED ALWAYS AS IDENTITY, host text NOT NULL,"
    f" manifest bytea NOT NULL, public_key bytea NOT NULL, {_COLLECTED}, PRIMARY KEY (gate, number)",
}
_REFUSE_CHANGE: Final = """CREATE FUNCTION refuse_change() RETURNS trigger LANGUAGE plpgsql
    AS $$ BEGIN RAISE '% is append-only', TG_TABLE_NAME; END $$"""


@dataclass
class _Transaction:
    connection: asyncpg.Connection
    has_announced: bool = False


class SharedDatabase(Database):
    def __init__(self, site: Site) -> None:
        self._site, self._link = site, Link(site.store or "")
        self.name = self._link.name
        self._transactions: dict[greenlet, _Transaction] = {}
        self._scopes = WeakValueDictionary[str, Mutex]()
        try:
            if self._is_behind(self._version()):
                self.refuse_if_guarded()
                self._upgrade()
        except BaseException:
            self.close()
            raise

    def run(self, sql: str, *parameters: object) -> list[Any]:
        numbers, transaction = itertools.count(1), self._transactions.get(getcurrent())
        with contextlib.nullcontext(transaction.connection) if transaction else self._link.connection() as connection:
            return self._link.execute(connection, re.sub(r"\?", lambda _: f"${next(numbers)}", sql), parameters)

    @contextlib.contextmanager
    def transaction(self, scope: str = "") -> Iterator[None]:
        if (caller := getcurrent()) in self._transactions:
            raise StoreError("the store's transactions do not nest")
        # A worker's own sessions queue here, where they take no connection and no deadline runs.
        with self._scopes.setdefault(scope, Mutex()) if scope else Mutex(), self._link.connection() as connection:
            self._transactions[caller] = transaction = _Transaction(connection)
            try:
                self.run("BEGIN")
                if scope:
                    self.run("SELECT pg_advisory_xact_lock(?)", scope_lock(scope))
                yield
                self.run("COMMIT")
            except BaseException:
                with contextlib.suppress(StoreError):  # a lost link has rolled back
                    self.run("ROLLBACK")
                raise
            finally:
                del self._transactions[caller]
                if transaction.has_announced:  # sooner than the notification
                    self._link.doubt_revision()

    def durable_transaction(self) -> contextlib.AbstractContextManager[None]:
        """They all are: a lease that the store forgot in a crash would be spent twice."""
        return self.transaction()

    def announce(self) -> None:
        self._transactions[getcurrent()].has_announced = True
        self.run(f"NOTIFY {CHANNEL}")

    def revision(self, recent: bool = False) -> int:
        return self._link.revision(recent)

    def hurry(self, seconds: float) -> None:
        self._link.hurry(seconds)

    def close(self) -> None:
        self._link.close()

    def refuse_if_guarded(self) -> None:
        """Asks both servers who they are, since two URLs can name one database."""
        [own] = self.run(
            "SELECT (pg_control_system()).system_identifier::text, oid::text"
            " FROM pg_database WHERE datname = current_database()"
        )
        with ThreadPoolExecutor(1) as thread:  # this one may be running an event loop
            guarded = thread.submit(asyncio.run, _identity_of_upstream(self._site)).result()
        if own == guarded:
            raise StoreError(
                f"the store {self.name} is the guarded database, where agents could reach their own "
                "credentials and budgets: give the store a database of its own"
            )

    def _version(self) -> int:
        exists = self.run("SELECT 1 FROM pg_tables WHERE schemaname = 'sqlgate' AND tablename = 'version'")
        return int(self.run("SELECT value FROM version")[0][0]) if exists else 0

    def _upgrade(self) -> None:
        with self.transaction("format"):
            if not self._is_behind(version := self._version()):  # another gate was quicker
                return
            if version == 0:
                self.run("CREATE SCHEMA IF NOT EXISTS sqlgate")
                self.run("CREATE TABLE version AS SELECT 0 AS value")
                self.run(_REFUSE_CHANGE)
                for table, columns in _LEDGER_TABLES.items():
                    self.run(f"CREATE TABLE {table} ({columns})")
                    self.run(
                        f"CREATE TRIGGER append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON {table}"
                        " EXECUTE FUNCTION refuse_change()"
                    )
            self.run("UPDATE version SET value = ?", self._migrate(version))


def scope_lock(scope: str) -> int:
    return int.from_bytes(hashlib.sha256(scope.encode(errors="surrogatepass")).digest()[:7])


async def _identity_of_upstream(site: Site) -> tuple[str, str]:
    with contextlib.closing(CatalogReader(Upstream.parse(site.upstream, site.password_command))) as reader:
        await reader.connection.fetch("SELECT 1")
        return reader.connection.identity["system"], reader.connection.identity["oid"]
