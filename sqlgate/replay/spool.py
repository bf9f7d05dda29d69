"""Keeps what open transactions have done, beyond a megabyte in a temporary file, so that a huge one costs no memory."""

import pickle
import sqlite3
from collections.abc import Iterator
from typing import Final, Generic, TypeVar

T = TypeVar("T")
MEMORY_BYTES: Final = 1 << 20
_FILED: Final = "SELECT item FROM items WHERE key = ? AND seq > ? ORDER BY seq, rowid"


class Spool(Generic[T]):
    """A key's items are all in memory, or all in the file."""

    def __init__(self) -> None:
        self._in_memory: dict[str, list[tuple[int, bytes]]] = {}
        self._bytes = 0
        self._in_file: set[str] = set()
        self._file = sqlite3.connect("")  # private to this process, and gone when it is closed
        self._file.execute("CREATE TABLE items (key, seq, item)")
        self._file.execute("CREATE INDEX in_order ON items (key, seq)")

    def close(self) -> None:
        self._file.close()

    def put(self, key: str, seq: int, item: T) -> None:
        self._in_memory.setdefault(key, []).append((seq, pickled := pickle.dumps(item)))
        self._bytes += len(pickled)
        if self._bytes > MEMORY_BYTES or key in self._in_file:
            self._in_file.add(key)
            self._file.executemany("INSERT INTO items VALUES (?, ?, ?)", ((key, *each) for each in self._take(key)))

    def items(self, key: str, after: int = 0) -> Iterator[T]:
        if key in self._in_file:
            return (pickle.loads(item) for (item,) in self._file.execute(_FILED, (key, after)))
        found = sorted(self._in_memory.get(key, ()), key=lambda each: each[0])
        return (pickle.loads(item) for seq, item in found if seq > after)

    def drop(self, key: str, after: int = 0) -> None:
        if key in self._in_file:
            self._file.execute("DELETE FROM items WHERE key = ? AND seq > ?", (key, after))
            if not after:
                self._in_file.remove(key)
        elif kept := [each for each in self._take(key) if each[0] <= after]:
            self._in_memory[key] = kept
            self._bytes += sum(len(item) for _, item in kept)

    def _take(self, key: str) -> list[tuple[int, bytes]]:
        taken = self._in_memory.pop(key, [])
        self._bytes -= sum(len(item) for _, item in taken)
        return taken
