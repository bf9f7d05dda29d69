"""Credentials, freezes and budgets, shared by all of a deployment's workers, gates and commands.

Times are seconds since the epoch, given by the caller. Every failure is a StoreError.
"""

import contextlib
import hmac
import json
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from typing import Any, Self

from sqlgate.store.approvers import Approvers
from sqlgate.store.expiring_keys import ExpiringKeys
from sqlgate.store.grants import Grants
from sqlgate.store.model import (
    CLOCK_SKEW,
    PLAIN_ID_DIGITS,
    SHARE,
    Site,
    bucket_end,
    expiry,
    horizon,
    latest_bucket,
    new_credential_id,
)
from sqlgate.store.model import Credential as Credential
from sqlgate.store.model import Lease as Lease
from sqlgate.store.model import StoreError as StoreError
from sqlgate.store.opening import open_database
from sqlgate.store.operators import Operators

_SALT_BYTES = 16
# Bits of `credentials.read_only`. A reader that knows only the first takes either for read-only, and so fails closed.
_MINTED_READ_ONLY, _EXPOSED = 1, 2
_RESET = "reset "
"""With a quantity, the key of a row of `spending` whose amount is the revision at that quantity's last reset."""
_AHEAD = "ahead "
"""With a budget's key, the key of a row whose bucket is when spending was found in the future, up to bucket `amount`.

The clock may have been wrong then or be wrong now. Either way, a window later that spending is at least a window old.
"""
_IDS_PER_QUERY = 500
_IS_PLAIN, _IS_EXPOSED = f"length(id) = {PLAIN_ID_DIGITS}", f"read_only >= {_EXPOSED}"
_INDEXES = {
    "plain_credentials": f"(agent, created) WHERE {_IS_PLAIN}",
    "exposed_credentials": f"(created) WHERE {_IS_EXPOSED}",
    "credentials_by_expiry": "(expires) WHERE expires IS NOT NULL",
}


class Store:
    def __init__(self, site: Site) -> None:
        """Takes the policy and not a folder, so that no caller can overlook a shared store."""
        self._database = open_database(site)
        self.is_shared = site.store is not None
        self._secret: bytes = self._database.run("SELECT value FROM secret")[0][0]
        self._seen_revision = self._database.revision()
        self.approvers, self.operators = Approvers(self._database), Operators(self._database)
        self.grants, self.expiring_keys = Grants(self._database), ExpiringKeys(self._database)
        self.durably = self._database.durable_transaction
        self.hurry = self._database.hurry

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._database.close()

    def exclusively(self, scope: str) -> AbstractContextManager[None]:
        """A transaction that waits for any other of the same scope."""
        return self._database.transaction(scope)

    def changed(self) -> bool:
        """Whether access changed, or a budget was reset, since the last call. Cheap enough for the read path."""
        previous, self._seen_revision = self._seen_revision, self._database.revision()
        return previous != self._seen_revision

    def require_recent(self) -> None:
        """Before a commit, which cannot be taken back: raises if a freeze of a second ago could have been missed."""
        if self.is_shared:
            self._database.revision(recent=True)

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
        """A plain one. Returns its id."""
        id_ = new_credential_id(is_addressed=False)
        self.put_credential(
            Credential(id_, agent, stored_key, server_key, created, expires, False, read_only, (*tables,))
        )
        return id_

    def put_credential(self, new: Credential, *, durably: bool = True, may_exist: bool = False) -> None:
        """Its claims follow the names in `tables`, as one object. No reader that predates claims can log it in."""
        scope = json.dumps([*new.tables, *filter(None, [new.claims])])
        row = new.id, new.agent, new.stored_key, new.server_key, new.created, new.expires, int(new.read_only), scope
        sql = "INSERT INTO credentials VALUES (?, ?, ?, ?, ?, ?, 0, ?, ?)" + " ON CONFLICT DO NOTHING" * may_exist
        with self._database.durable_transaction() if durably else contextlib.nullcontext():
            self._database.run(sql, *row)

    def agents_with_credentials(self) -> set[str]:
        """One step in the index for each, however many credentials it has."""
        found = [""]
        while later := self._database.run("SELECT min(agent) FROM credentials WHERE agent > ?", found[-1])[0][0]:
            found.append(later)
        return set(found[1:])

    def exposed_credentials(self) -> list[Credential]:
        return self._credentials(f"WHERE {_IS_EXPOSED} ORDER BY created, id")

    def credentials(self, agent: str | None = None) -> list[Credential]:
        """Oldest first, expired and revoked ones included."""
        where, parameters = ("", ()) if agent is None else ("WHERE agent = ?", (agent,))
        return self._credentials(f"{where} ORDER BY created, id", *parameters)

    def newest_credentials(self, agent: str, count: int) -> list[Credential]:
        """Of the plain ones."""
        return self._credentials(f"WHERE agent = ? AND {_IS_PLAIN} ORDER BY created DESC LIMIT ?", agent, count)

    def credentials_by_id(self, ids: Collection[str]) -> list[Credential]:
        found, rest = [], list(ids)
        while some := rest[:_IDS_PER_QUERY]:
            found += self._credentials(f"WHERE id IN ({', '.join('?' * len(some))})", *some)
            del rest[:_IDS_PER_QUERY]
        return found

    def valid_keys(self, agent: str, now: float) -> list[tuple[str, bytes, bytes]]:
        """The id, stored key and server key of each valid plain credential, newest first."""
        return self._database.run(
            "SELECT id, stored_key, server_key FROM credentials"
            f" WHERE agent = ? AND {_IS_PLAIN} AND revoked = 0 AND (expires IS NULL OR expires > ?)"
            " ORDER BY created DESC",
            *(agent, now),
        )

    def delete_credentials(self, expired_by: float, most: int) -> int:
        """Returns how many went."""
        sql = "DELETE FROM credentials WHERE id IN (SELECT id FROM credentials WHERE expires <= ? LIMIT ?) RETURNING id"
        return len(self._database.run(sql, expired_by, most))

    def add_indexes(self) -> None:
        """They are no part of the format: all works without them, as it must where the role does not own the tables."""
        with contextlib.suppress(StoreError):
            for name, definition in _INDEXES.items():
                self._database.run(f"CREATE INDEX IF NOT EXISTS {name} ON credentials {definition}")

    def _credentials(self, clauses: str, *parameters: object) -> list[Credential]:
        rows = self._database.run(
            "SELECT id, agent, stored_key, server_key, created, expires, revoked, read_only, tables "
            f"FROM credentials {clauses}",
            *parameters,
        )
        return [_credential(*row) for row in rows]

    def revoke(self, agent: str, credential_id: str | None = None) -> list[str]:
        """Revokes one of the agent's credentials, or all. Returns the ids that were not revoked before."""
        ids = [] if credential_id is None else [credential_id]
        where = "WHERE agent = ? AND revoked = 0" + " AND id = ?" * len(ids)
        rows = self._change_access(f"UPDATE credentials SET revoked = 1 {where} RETURNING id", agent, *ids)
        return [revoked for (revoked,) in rows]

    def is_exposed(self, credential_id: str) -> bool:
        rows = self._database.run("SELECT read_only FROM credentials WHERE id = ?", credential_id)
        return any(bits & _EXPOSED for (bits,) in rows)

    def set_exposed(self, credential_id: str, exposed: bool) -> bool:
        """False if it was so already."""
        wanted = _EXPOSED * exposed
        sql = (
            f"UPDATE credentials SET read_only = (read_only & {_MINTED_READ_ONLY}) | {wanted}"
            f" WHERE id = ? AND (read_only & {_EXPOSED}) <> {wanted} RETURNING id"
        )
        return bool(self._change_access(sql, credential_id))

    def set_frozen(self, agent: str, frozen: bool) -> None:
        if frozen:
            self._change_access("INSERT INTO frozen VALUES (?) ON CONFLICT DO NOTHING", agent)
        else:
            self._change_access("DELETE FROM frozen WHERE agent = ?", agent)

    def frozen(self) -> set[str]:
        return {agent for (agent,) in self._database.run("SELECT agent FROM frozen")}

    def history(self, agent: str) -> set[str]:
        return {item for (item,) in self._database.run("SELECT item FROM history WHERE agent = ?", agent)}

    def add_history(self, agent: str, items: Sequence[str]) -> None:
        with self.exclusively(f"history {agent}"):
            for item in items:
                self._database.run("INSERT INTO history VALUES (?, ?) ON CONFLICT DO NOTHING", agent, item)

    def reserve(self, agent: str, key: str, *, need: int, want: int, limit: int, window: float, now: float) -> Lease:
        """Books as much of `want` as the budget has left, or nothing if that is under `need`."""
        bucket = bucket_end(window, now)
        with self.exclusively(f"budget {agent} {key}"):
            spent, revision, clock_went_back = self._balance(agent, key, window, now)
            if clock_went_back:
                self._expire_ahead(agent, key, window, now)
            amount = min(want, limit - spent)
            if amount <= 0 or amount < need:
                return Lease(0, bucket, spent, revision)
            # Another worker may have read its clock earlier, and still be on its way here.
            self._database.run(
                "DELETE FROM spending WHERE agent = ? AND key = ? AND bucket <= ?",
                *(agent, key, horizon(window, now - CLOCK_SKEW)),
            )
            self._database.run(
                "INSERT INTO spending VALUES (?, ?, ?, ?, ?) ON CONFLICT (agent, key, bucket)"
                " DO UPDATE SET amount = spending.amount + excluded.amount, spare = spending.spare + excluded.spare",
                *(agent, key, bucket, amount, amount - need),
            )
        return Lease(amount, bucket, spent, revision, amount - need)

    def refund(self, agent: str, key: str, lease: Lease, amount: int) -> None:
        """Ends a lease, and returns its unused part. Once it has expired or been reset, there is nothing to return."""
        if amount < 0:
            raise ValueError("a refund cannot be negative")
        self._database.run(
            "UPDATE spending SET amount = CASE WHEN amount > ? THEN amount - ? ELSE 0 END, spare = spare - ?"
            " WHERE agent = ? AND key = ? AND bucket = ?"
            " AND NOT EXISTS (SELECT 1 FROM spending r WHERE r.agent = ? AND r.key = ? AND r.amount > ?)",
            *(amount, amount, lease.spare, agent, key, lease.bucket),
            *(agent, _RESET + key.partition(":")[0], lease.revision),
        )

    def spent(self, agent: str, key: str, window: float, now: float) -> int:
        return self._balance(agent, key, window, now)[0]

    def used(self, agent: str, key: str, window: float, now: float) -> int:
        """What is spent, without what workers have leased ahead. They report their use of that four times a second."""
        return self._balance(agent, key, window, now, "amount - spare")[0]

    def most_used(self, agent: str, key: str, window: float, now: float) -> int:
        """By any one share of a budget."""
        rows = self._database.run(
            "SELECT sum(amount - spare) FROM spending WHERE agent = ? AND substr(key, 1, ?) = ? AND bucket > ?"
            " GROUP BY key ORDER BY 1 DESC LIMIT 1",
            *(agent, len(key + SHARE), key + SHARE, horizon(window, now)),
        )
        return int(rows[0][0]) if rows else 0

    def delete_expired_shares(self, agent: str, window: float, now: float) -> None:
        """Spending is otherwise deleted by the next under its key, which for a share may never come."""
        sql = "DELETE FROM spending WHERE agent = ? AND key LIKE ? AND key NOT LIKE ? AND bucket <= ?"
        self._database.run(sql, agent, f"%{SHARE}%", f"{_AHEAD}%", horizon(window, now))

    def falls_to(self, agent: str, key: str, most: int, window: float, now: float) -> float:
        """When the spending will be down to `most`, if nothing is added."""
        rows = self._database.run(
            "SELECT bucket, amount FROM spending WHERE agent = ? AND key = ? AND bucket > ? ORDER BY bucket DESC",
            *(agent, key, horizon(window, now)),
        )
        for bucket, amount in rows:
            if (most := most - amount) < 0:
                if bucket > latest_bucket(window, now):
                    bucket = (self._found_ahead(agent, key) or (round(now * 1000), 0))[0]
                return expiry(bucket, window)
        return now

    def notice_clock(self, now: float) -> None:
        """For when the clock may have been set back: spending that lies ahead starts to age, used or not."""
        with self.exclusively("clock"):
            for agent, key, last in self._database.run(
                "SELECT agent, key, max(bucket) FROM spending WHERE bucket > ? AND key NOT LIKE ? GROUP BY agent, key",
                *(round((now + CLOCK_SKEW) * 1000), f"{_AHEAD}%"),
            ):
                self._note_ahead(agent, key, last, now)

    def _found_ahead(self, agent: str, key: str) -> tuple[int, int] | None:
        sql = "SELECT bucket, amount FROM spending WHERE agent = ? AND key = ? ORDER BY bucket DESC"
        return next(iter(self._database.run(sql, agent, _AHEAD + key)), None)

    def _note_ahead(self, agent: str, key: str, last: int, now: float) -> None:
        noted = self._found_ahead(agent, key)
        if not noted or noted[1] < last or noted[0] > (now + CLOCK_SKEW) * 1000:
            self._database.run("DELETE FROM spending WHERE agent = ? AND key = ?", agent, _AHEAD + key)
            self._database.run(
                "INSERT INTO spending VALUES (?, ?, ?, ?, 0) ON CONFLICT DO NOTHING",
                *(agent, _AHEAD + key, round(now * 1000) + 1, last),
            )

    def _expire_ahead(self, agent: str, key: str, window: float, now: float) -> None:
        """For one window the rows stay where they are, in case it is the present time that is wrong."""
        ahead, bounds = (
            "FROM spending WHERE agent = ? AND key = ? AND bucket > ?",
            (agent, key, latest_bucket(window, now)),
        )
        if (noted := self._found_ahead(agent, key)) and noted[0] <= horizon(window, now):
            self._database.run(f"DELETE {ahead} AND bucket <= ?", *bounds, noted[1])
            self._database.run("DELETE FROM spending WHERE agent = ? AND key = ?", agent, _AHEAD + key)
        if last := self._database.run(f"SELECT max(bucket) {ahead}", *bounds)[0][0]:
            self._note_ahead(agent, key, last, now)

    def reset_budgets(self, agent: str, quantities: Sequence[str]) -> None:
        """Forgets the spending of these quantities, overall and by table."""
        with self._database.durable_transaction():
            revision = self._next_revision()
            for quantity in quantities:
                sql = "DELETE FROM spending WHERE agent = ? AND (key = ? OR key LIKE ? OR key = ?)"
                self._database.run(sql, agent, quantity, f"{quantity}:%", _RESET + quantity)
                self._database.run("INSERT INTO spending VALUES (?, ?, 0, ?, 0)", agent, _RESET + quantity, revision)

    def budget_resets(self) -> set[tuple[str, str, int]]:
        """The agent, quantity and revision of each latest reset."""
        rows = self._database.run("SELECT agent, key, amount FROM spending WHERE bucket = 0")
        return {(agent, key.removeprefix(_RESET), revision) for agent, key, revision in rows}

    def _balance(self, agent: str, key: str, window: float, now: float, of: str = "amount") -> tuple[int, int, bool]:
        """What is spent, the revision at that same moment, and whether `_expire_ahead` has work to do."""
        # Buckets in the future count too, for one window, so that setting the clock back frees nothing.
        own, expired, latest = "agent = ? AND key = ?", horizon(window, now), latest_bucket(window, now)
        [(total, revision, last, noted)] = self._database.run(
            f"WITH note AS (SELECT max(amount) AS aged FROM spending WHERE {own} AND bucket <= ?)"
            f" SELECT coalesce(sum(CASE WHEN bucket > ? AND bucket <= aged THEN 0 ELSE {of} END), 0),"
            " (SELECT value FROM revision), coalesce(max(bucket), 0), (SELECT aged FROM note)"
            f" FROM spending, note WHERE {own} AND bucket > ?",
            *(agent, _AHEAD + key, expired, latest, agent, key, expired),
        )
        return int(total), int(revision), bool(noted) or last > latest

    def _derive(self, kind: str, name: str) -> bytes:
        return hmac.digest(self._secret, f"{kind}:{name}".encode(errors="surrogatepass"), "sha256")

    def _change_access(self, sql: str, *parameters: object) -> list[Any]:
        with self._database.durable_transaction():
            self._next_revision()
            return self._database.run(sql, *parameters)

    def _next_revision(self) -> int:
        self._database.announce()
        return int(self._database.run("UPDATE revision SET value = value + 1 RETURNING value")[0][0])


def _credential(
    id_: str,
    agent: str,
    stored_key: bytes,
    server_key: bytes,
    created: float,
    expires: float | None,
    revoked: int,
    bits: int,
    scope: str,
) -> Credential:
    tables = json.loads(scope)
    claims = tables.pop() if tables and isinstance(tables[-1], dict) else {}
    narrowing = bool(bits & _MINTED_READ_ONLY), tuple(tables), bool(bits & _EXPOSED)
    return Credential(id_, agent, stored_key, server_key, created, expires, bool(revoked), *narrowing, claims)
