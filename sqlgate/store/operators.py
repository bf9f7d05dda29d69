"""Who may log in to the console. Keys are 256 random bits, so a plain hash of one cannot be searched."""

import hashlib
import hmac
import secrets
from dataclasses import dataclass, field

from sqlgate.store.database import Database


@dataclass(frozen=True, slots=True)
class Operator:
    name: str
    key_hash: str = field(repr=False)
    created: float
    expires: float

    def has_key(self, key: str) -> bool:
        return hmac.compare_digest(_hash(key), self.key_hash)


class Operators:
    def __init__(self, database: Database) -> None:
        self._database = database

    def mint(self, name: str, now: float, lasts: float) -> str:
        """A new key, in place of any earlier one."""
        key = f"sqlgate-console-{secrets.token_urlsafe(32)}"
        with self._database.durable_transaction():
            self._database.run("DELETE FROM operators WHERE name = ?", name)
            self._database.run("INSERT INTO operators VALUES (?, ?, ?, ?)", name, _hash(key), now, now + lasts)
        return key

    def remove(self, name: str) -> None:
        with self._database.durable_transaction():
            self._database.run("DELETE FROM operators WHERE name = ?", name)

    def by_name(self) -> dict[str, Operator]:
        """Expired ones included."""
        rows = self._database.run("SELECT name, key_hash, created, expires FROM operators ORDER BY name")
        return {row[0]: Operator(*row) for row in rows}

    def current(self, name: str, now: float) -> Operator | None:
        operator = self.by_name().get(name)
        return operator if operator and now < operator.expires else None


def _hash(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()
