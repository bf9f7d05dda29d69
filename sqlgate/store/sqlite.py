"""Credentials, freezes and budgets, shared by the processes that use one state folder.

Times are seconds since the epoch, given by the caller. Every failure is a StoreError.
"""

import hmac
import json
import math
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from sqlgate.store.board import Board
from sqlgate.store.database import Database
from sqlgate.store.grants import Grants
from sqlgate.store.model import Credential as Credential
from sqlgate.store.model import Lease as Lease
from sqlgate.store.model import StoreError as StoreError

BUCKETS_PER_WINDOW = 240

_SALT_BYTES = 16


class Store:
    def __init__(self, state_dir: Path) -> None:
        self._database = Database(state_dir)
        self._secret: bytes = self._database.run("SELECT value FROM secret")[0][0]
        self._seen_version = self._data_version()
        self.grants, self.board = Grants(self._database), Board(self._database)
        self.exclusively, self.durably = self._database.transaction, self._database.durable_transaction

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._database.close()

    def changed(self) -> bool:
        """Whether another Store wrote anything since the last call, or since this one was opened."""
        previous, self._seen_version = self._seen_version, self._data_version()
        return previous != self._seen_version

    def secret(self, purpose: str) -> bytes:
        """A 32-byte key that stays the same for this store and purpose."""
        return self._derive("secret", purpose)

    def salt(self, agent: str) -> bytes:
        """SCRAM offers one salt per login, so an agent's credentials share it. Unknown agents get one too."""
        return self._derive("salt", agent)[:_SALT_BYTES]

    def add_credential(
        self,
        agent: str,
        stored_key: bytes,
        server_key: bytes,
        created: float,
        expires: float | None,
        read_only: bool = False,
        tables: Sequence[str] = (),
    ) -> str:
        credential_id = secrets.token_hex(6)
        row = (
            credential_id,
            agent,
            stored_key,
            server_key,
            created,
            expires,
            int(read_only),
            json.dumps(list(tables)),
        )
        with self._database.durable_transaction():
            self._database.run("INSERT INTO credentials VALUES (?, ?, ?, ?, ?, ?, 0, ?, ?)", *row)
        return credential_id

    def credentials(self, agent: str | None = None) -> list[Credential]:
        """Oldest first, expired and revoked ones included."""
        where, parameters = ("", ()) if agent is None else ("WHERE agent = ?", (agent,))
        rows = self._database.run(
            "SELECT id, agent, stored_key, server_key, created, expires, revoked, read_only, tables "
            f"FROM credentials {where} ORDER BY rowid",
            *parameters,
        )
        return [
            Credential(
                id_,
                owner,
                stored_key,
                server_key,
                created,
                expires,
                bool(revoked),
                bool(read_only),
                tuple(json.loads(tables)),
            )
            for id_, owner, stored_key, server_key, created, expires, revoked, read_only, tables in rows
        ]

    def revoke(self, agent: str, credential_id: str | None = None) -> list[str]:
        """Revokes one of the agent's credentials, or all. Returns the ids that were not revoked before."""
        where = "WHERE agent = ? AND id = coalesce(?, id) AND NOT revoked"
        with self._database.durable_transaction():
            rows = self._database.run(f"SELECT id FROM credentials {where}", agent, credential_id)
            self._database.run(f"UPDATE credentials SET revoked = 1 {where}", agent, credential_id)
        return [revoked for (revoked,) in rows]

    def set_frozen(self, agent: str, frozen: bool) -> None:
        sql = "INSERT OR IGNORE INTO frozen VALUES (?)" if frozen else "DELETE FROM frozen WHERE agent = ?"
        with self._database.durable_transaction():
            self._database.run(sql, agent)

    def frozen(self) -> set[str]:
        return {agent for (agent,) in self._database.run("SELECT agent FROM frozen")}

    def history(self, agent: str) -> set[str]:
        return {item for (item,) in self._database.run("SELECT item FROM history WHERE agent = ?", agent)}

    def add_history(self, agent: str, items: Sequence[str]) -> None:
        with self._database.transaction():
            for item in items:
                self._database.run("INSERT INTO history VALUES (?, ?) ON CONFLICT DO NOTHING", agent, item)

    def reserve(
        self, agent: str, key: str, *, need: int, want: int, limit: int, window: float, now: float
    ) -> Lease:
        """Books as much of `want` as the budget has left, or nothing if that is under `need`."""
        bucket = _bucket(window, now)
        with self._database.transaction():
            spent = self.spent(agent, key, window, now)
            amount = min(want, limit - spent)
            if amount <= 0 or amount < need:
                return Lease(0, bucket, spent)
            self._database.run(
                "DELETE FROM spending WHERE agent = ? AND key = ? AND bucket <= ?",
                *(agent, key, _horizon(window, now)),
            )
            self._database.run(
                "INSERT INTO spending VALUES (?, ?, ?, ?) "
                "ON CONFLICT (agent, key, bucket) DO UPDATE SET amount = amount + excluded.amount",
                *(agent, key, bucket, amount),
            )
        return Lease(amount, bucket, spent)

    def refund(self, agent: str, key: str, bucket: int, amount: int) -> None:
        """Returns the unused part of a lease. Once its bucket has expired there is nothing to return."""
        if amount < 0:
            raise ValueError("a refund cannot be negative")
        self._database.run(
            "UPDATE spending SET amount = max(0, amount - ?) WHERE agent = ? AND key = ? AND bucket = ?",
            *(amount, agent, key, bucket),
        )

    def spent(self, agent: str, key: str, window: float, now: float) -> int:
        # Buckets in the future count too, so that setting the clock back frees nothing.
        [(total,)] = self._database.run(
            "SELECT coalesce(sum(amount), 0) FROM spending WHERE agent = ? AND key = ? AND bucket > ?",
            *(agent, key, _horizon(window, now)),
        )
        return int(total)

    def _derive(self, kind: str, name: str) -> bytes:
        return hmac.digest(self._secret, f"{kind}:{name}".encode(errors="surrogatepass"), "sha256")

    def _data_version(self) -> int:
        return int(self._database.run("PRAGMA data_version")[0][0])


def _bucket(window: float, now: float) -> int:
    """A bucket is named by its end, in epoch milliseconds.

    Spending thus expires up to a bucket late, never early, and keeps its meaning when the window changes.
    """
    width = math.ceil(window * 1000 / BUCKETS_PER_WINDOW)
    return (math.floor(now * 1000) // width + 1) * width


def _horizon(window: float, now: float) -> int:
    return math.floor((now - window) * 1000)
