"""Single-use permissions to exceed a threshold. A token is one that is approved from the start."""

import secrets
from collections.abc import Collection, Sequence
from typing import Any, Literal

import msgspec
from msgspec import Struct

from sqlgate.store.database import Database

Status = Literal["pending", "approved", "rejected", "spent", "superseded", "withdrawn"]
Allowance = dict[str, dict[str, int]]
"""Table to operation to rows."""

_COLUMNS = "id, agent, status, fingerprint, allowance, about, created, expires, decided_by"
_STANDING = "status IN ('pending', 'approved', 'rejected') AND expires > ?"
_KEPT_SECONDS = 30 * 86_400


class Grant(Struct, frozen=True):
    id: str
    agent: str
    status: Status
    fingerprint: str
    """Of the statements and parameters that it is bound to. A token is bound to none."""
    allowance: Allowance
    about: dict[str, Any]
    """For the reviewer."""
    created: float
    expires: float
    decided_by: str


class Grants:
    def __init__(self, database: Database) -> None:
        self._database = database

    def get(self, grant_id: str) -> Grant | None:
        return next(iter(self._select("id = ?", grant_id)), None)

    def requests(self, now: float, *, decided_too: bool = False) -> list[Grant]:
        if decided_too:
            return self._select("fingerprint <> ''")
        return self._select("status = 'pending' AND expires > ?", now)

    def standing(self, agent: str, fingerprints: Sequence[str], now: float) -> Grant | None:
        """The request for these statements that is pending, approved or rejected, if there is one."""
        where = f"agent = ? AND fingerprint IN ({', '.join('?' * len(fingerprints))}) AND {_STANDING}"
        return next(iter(self._select(where, agent, *fingerprints, now)), None)

    def open_requests(self, agent: str, now: float) -> list[Grant]:
        """Those that are pending, or approved and not yet spent."""
        where = "agent || '' = ? AND fingerprint <> '' AND status IN ('pending', 'approved') AND expires > ?"
        return self._select(where, agent, now)

    def has_standing(self, agent: str, now: float) -> bool:
        # The concatenation picks the index on expiry, which skips the agent's month of closed requests.
        sql = f"SELECT 1 FROM grants WHERE agent || '' = ? AND fingerprint <> '' AND {_STANDING} LIMIT 1"
        return bool(self._database.run(sql, agent, now))

    def standing_without_rows(self, agent: str, now: float) -> list[str]:
        """The ids of the standing requests that change no row."""
        sql = (
            f"SELECT id FROM grants WHERE agent || '' = ? AND fingerprint <> '' AND allowance = '{{}}' AND {_STANDING}"
        )
        return [grant_id for (grant_id,) in self._database.run(sql, agent, now)]

    def add(
        self,
        agent: str,
        status: Status,
        fingerprint: str,
        allowance: Allowance,
        about: dict[str, Any],
        now: float,
        lasts: float,
    ) -> Grant:
        grant = Grant(secrets.token_hex(6), agent, status, fingerprint, allowance, about, now, now + lasts, "")
        texts = (msgspec.json.encode(value).decode() for value in (allowance, about))
        self._database.run("DELETE FROM grants WHERE expires < ?", now - _KEPT_SECONDS)
        self._database.run(
            f"INSERT INTO grants ({_COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?, ?, '')",
            *(grant.id, agent, status, fingerprint, *texts, now, grant.expires),
        )
        return grant

    def count_pending(self, agent: str, now: float) -> int:
        sql = "SELECT count(*) FROM grants WHERE agent = ? AND status = 'pending' AND expires > ?"
        return int(self._database.run(sql, agent, now)[0][0])

    def decide(self, grant_id: str, status: Literal["approved", "rejected"], by: str, now: float, **facts: Any) -> bool:
        """False unless it was pending. The decision stands for as long as the request would have.

        The facts join its `about`.
        """
        if (request := self.get(grant_id)) is None:
            return False
        about = msgspec.json.encode(request.about | facts).decode()
        with self._database.durable_transaction():
            return bool(
                self._database.run(
                    "UPDATE grants SET status = ?, decided_by = ?, about = ?, expires = ? + expires - created"
                    " WHERE id = ? AND status = 'pending' AND expires > ? RETURNING id",
                    *(status, by, about, now, grant_id, now),
                )
            )

    def withdraw(self, grant_id: str, by: str, now: float) -> bool:
        """False unless it was approved and unused. Of this and `spend`, only one succeeds."""
        if (request := self.get(grant_id)) is None:
            return False
        about = msgspec.json.encode(request.about | {"withdrawn_by": by}).decode()
        with self._database.durable_transaction():
            return bool(
                self._database.run(
                    "UPDATE grants SET status = 'withdrawn', about = ?"
                    " WHERE id = ? AND status = 'approved' AND expires > ? RETURNING id",
                    *(about, grant_id, now),
                )
            )

    def spend(self, grant_id: str, now: float) -> bool:
        """True for exactly one caller."""
        sql = "UPDATE grants SET status = 'spent' WHERE id = ? AND status = 'approved' AND expires > ? RETURNING id"
        with self._database.durable_transaction():
            return bool(self._database.run(sql, grant_id, now))

    def approved_like(self, agent: str, prefix: str, now: float) -> list[Grant]:
        """The unspent approvals whose fingerprints begin so."""
        where = "agent || '' = ? AND status = 'approved' AND expires > ? AND fingerprint LIKE ?"
        return self._select(where, agent, now, f"{prefix}%")

    def spend_parts(self, grant_id: str, parts: Collection[int], total: int, now: float) -> bool:
        """Of an approval that has `total` parts, each good once. True for exactly one caller that names a part."""
        where = "id = ? AND status = 'approved' AND expires > ?"
        with self._database.durable_transaction():
            while found := self._database.run(f"SELECT about FROM grants WHERE {where}", grant_id, now):
                about = msgspec.json.decode(found[0][0])
                if not (spent := {*about.get("spent_parts", ())}).isdisjoint(parts):
                    break
                text = msgspec.json.encode(about | {"spent_parts": sorted(spent := spent.union(parts))}).decode()
                sql = f"UPDATE grants SET about = ?, status = ? WHERE {where} AND about = ? RETURNING id"
                status = "spent" if len(spent) == total else "approved"
                if self._database.run(sql, text, status, grant_id, now, found[0][0]):
                    return True
        return False

    def supersede(self, grant_id: str) -> None:
        self._database.run("UPDATE grants SET status = 'superseded' WHERE id = ? AND status <> 'spent'", grant_id)
        self._database.run("DELETE FROM request_rows WHERE id = ?", grant_id)

    def add_rows(self, grant_id: str, sealed: bytes) -> None:
        self._database.run("INSERT INTO request_rows VALUES (?, ?)", grant_id, sealed)

    def rows(self, grant_id: str) -> bytes | None:
        found = self._database.run("SELECT sealed FROM request_rows WHERE id = ?", grant_id)
        return bytes(found[0][0]) if found else None

    def delete_expired_rows(self, now: float) -> None:
        self._database.run("DELETE FROM request_rows WHERE id NOT IN (SELECT id FROM grants WHERE expires > ?)", now)

    def _select(self, where: str, *parameters: object) -> list[Grant]:
        rows = self._database.run(f"SELECT {_COLUMNS} FROM grants WHERE {where} ORDER BY created", *parameters)
        decode = msgspec.json.decode
        return [Grant(*row[:4], decode(row[4]), decode(row[5]), *row[6:]) for row in rows]  # type: ignore[call-arg]
