"""The records that a reader has run ahead to, by key.

The latest stay in memory, where nearly every question is answered. Older ones go in a temporary SQLite file, so a
transaction that stays open over millions of records costs no memory.
"""

import sqlite3
from bisect import bisect_left, bisect_right
from collections import deque
from operator import attrgetter
from typing import Final

from sqlgate.ledger.checkpoints import decode_record
from sqlgate.ledger.records import End, Record

MEMORY_BYTES: Final = 2 << 20
_FIRST: Final = "SELECT line FROM later WHERE key = ? AND seq > ? AND after < ? ORDER BY seq LIMIT 1"
_LAST: Final = "SELECT line FROM later WHERE key = ? AND seq > ? AND seq < ? ORDER BY seq DESC LIMIT 1"
_seq: Final = attrgetter("seq")


class ReadAhead:
    def __init__(self) -> None:
        self._by_key: dict[str, list[Record]] = {}
        self._in_order: deque[tuple[str, int, int, bytes]] = deque()
        self._bytes = 0
        self._filed_through = 0
        """No record in the file comes after this one."""
        self._file = sqlite3.connect("")
        self._file.execute("CREATE TABLE later (key, seq, after, line, PRIMARY KEY (key, seq))")

    def close(self) -> None:
        self._file.close()

    def add(self, key: str, record: Record, line: bytes) -> None:
        """In the order of the chain."""
        self._by_key.setdefault(key, []).append(record)
        self._in_order.append((key, record.seq, _after(record), line))
        self._bytes += len(line)
        if self._bytes > MEMORY_BYTES:
            oldest = [self._take_oldest() for _ in range(len(self._in_order) // 2 + 1)]
            self._file.executemany("INSERT OR REPLACE INTO later VALUES (?, ?, ?, ?)", oldest)
            self._filed_through = oldest[-1][1]

    def forget(self, before: int) -> None:
        while self._in_order and self._in_order[0][1] < before:
            self._take_oldest()
        self._file.execute("DELETE FROM later WHERE seq < ?", (before,))

    def first(self, key: str, seq: int) -> Record | None:
        """The first record under a key that follows and covers `seq`."""
        if seq < self._filed_through and (filed := self._filed(_FIRST, key, seq, seq)):
            return filed
        if records := self._by_key.get(key):
            for index in range(bisect_right(records, seq, key=_seq), len(records)):
                if _after(records[index]) < seq:
                    return records[index]
        return None

    def last(self, key: str, since: int, until: int) -> Record | None:
        """The last one between these two."""
        if (records := self._by_key.get(key)) and (index := bisect_left(records, until, key=_seq)):
            return records[index - 1] if records[index - 1].seq > since else None
        return self._filed(_LAST, key, since, until) if since < self._filed_through else None

    def _filed(self, query: str, *arguments: object) -> Record | None:
        row = self._file.execute(query, arguments).fetchone()
        return decode_record(row[0]) if row else None

    def _take_oldest(self) -> tuple[str, int, int, bytes]:
        key, _, _, line = oldest = self._in_order.popleft()
        self._bytes -= len(line)
        del self._by_key[key][0]
        if not self._by_key[key]:
            del self._by_key[key]
        return oldest


def _after(record: Record) -> int:
    return record.after if type(record) is End else 0
