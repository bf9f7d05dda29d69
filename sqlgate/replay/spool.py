"""Keeps what open transactions have done in a temporary file, so that a huge one costs no memory."""

import pickle
import sqlite3
from collections.abc import Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class Spool(Generic[T]):
    def __init__(self) -> None:
        self._file = sqlite3.connect("")  # private to this process, and gone when it is closed
        self._file.execute("CREATE TABLE items (key, seq, item)")
        self._file.execute("CREATE INDEX in_order ON items (key, seq)")

    def close(self) -> None:
        self._file.close()

    def put(self, key: str, seq: int, item: T) -> None:
        self._file.execute("INSERT INTO items VALUES (?, ?, ?)", (key, seq, pickle.dumps(item)))

    def items(self, key: str, after: int = 0) -> Iterator[T]:
        found = self._file.execute("SELECT item FROM items WHERE key = ? AND seq > ? ORDER BY seq, rowid", (key, after))
        return (pickle.loads(item) for (item,) in found)

    def drop(self, key: str, after: int = 0) -> None:
        self._file.execute("DELETE FROM items WHERE key = ? AND seq > ?", (key, after))
