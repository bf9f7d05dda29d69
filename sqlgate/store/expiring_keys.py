"""Short-lived notes that workers and gates leave for each other. They expire, so a crash strands none."""

from collections.abc import Sequence

from sqlgate.store.database import Database

_LONGEST_SECONDS = 60
"""A note that would last longer was left before the clock was set back."""


class ExpiringKeys:
    def __init__(self, database: Database) -> None:
        self._database = database

    def post(self, topic: str, note: str, now: float, lasts: float) -> None:
        self.post_all(topic, [note], now, lasts)

    def post_all(self, topic: str, notes: Sequence[str], now: float, lasts: float) -> None:
        self._database.run("DELETE FROM board WHERE topic = ? AND expires <= ?", topic, now)
        self._database.run(
            f"INSERT INTO board VALUES {', '.join(['(?, ?, ?)'] * len(notes))}"
            " ON CONFLICT (topic, note) DO UPDATE SET expires = excluded.expires",
            *(value for note in notes for value in (topic, note, now + lasts)),
        )

    def remove(self, topic: str, note: str) -> None:
        self._database.run("DELETE FROM board WHERE topic = ? AND note = ?", topic, note)

    def notes(self, topic: str, now: float) -> set[str]:
        sql = "SELECT note FROM board WHERE topic = ? AND expires > ? AND expires <= ?"
        rows = self._database.run(sql, topic, now, now + _LONGEST_SECONDS)
        return {note for (note,) in rows}
