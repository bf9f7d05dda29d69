"""Approvers' TOTP secrets, with what keeps a code from being used twice or guessed."""

from typing import Final

from sqlgate.store.database import Database

MAX_ATTEMPTS: Final = 5
LOCKOUT_SECONDS: Final = 300


class Approvers:
    def __init__(self, database: Database) -> None:
        self._database = database

    def enroll(self, name: str, secret: str) -> None:
        """Replaces any earlier secret."""
        with self._database.durable_transaction():
            self._database.run("DELETE FROM approvers WHERE name = ?", name)
            self._database.run("INSERT INTO approvers VALUES (?, ?, 0, 0, 0)", name, secret)

    def remove(self, name: str) -> bool:
        with self._database.durable_transaction():
            return bool(self._database.run("DELETE FROM approvers WHERE name = ? RETURNING name", name))

    def secret(self, name: str) -> str | None:
        rows = self._database.run("SELECT secret FROM approvers WHERE name = ?", name)
        return rows[0][0] if rows else None

    def attempt(self, name: str, now: float) -> bool:
        """Counts a guess before it is checked, so that parallel ones gain nothing. False if locked out."""
        sql = (
            "UPDATE approvers SET attempts = CASE WHEN attempted > ? THEN attempts + 1 ELSE 1 END,"
            " attempted = ? WHERE name = ? AND (attempts < ? OR attempted <= ?) RETURNING name"
        )
        horizon = now - LOCKOUT_SECONDS
        with self._database.durable_transaction():
            return bool(self._database.run(sql, horizon, now, name, MAX_ATTEMPTS, horizon))

    def use(self, name: str, step: int) -> bool:
        """True for one caller, and only if no code of this time step or a later one was used."""
        sql = "UPDATE approvers SET last_step = ?, attempts = 0 WHERE name = ? AND last_step < ? RETURNING name"
        with self._database.durable_transaction():
            return bool(self._database.run(sql, step, name, step))
