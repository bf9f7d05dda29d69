"""What the server needs to be told, to find what has changed since a catalog was read. `watch` explains the method."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Final, NamedTuple

from sqlgate.catalog.routines import Words

NO_BOOKMARK: Final = ("", "", "{}", "{}", "", "{}", "{}")
_MAX_AGE: Final = 1 << 30  # transactions; xmins can be compared only within 2^31


class Snapshot(NamedTuple):
    oldest: int
    next: int
    running: frozenset[int]

    @classmethod
    def parse(cls, text: str) -> "Snapshot":
        oldest, following, running = text.split(":")
        return cls(int(oldest), int(following), frozenset(map(int, filter(None, running.split(",")))))

    def sees_all_of(self, other: "Snapshot") -> bool:
        return self.next >= other.next and all(xid >= other.next for xid in self.running - other.running)


@dataclass(frozen=True)
class Bookmark:
    snapshot: Snapshot
    last_change: Snapshot
    """That of the latest reading that found anything."""
    seen: list[str]
    """The owner and xmin of each row that is no older than the oldest running transaction."""
    counts: Mapping[int, int]
    """Rows, by owner."""
    total: int
    fingerprint: str
    """Of the rest."""
    facts: list[str]
    names: Mapping[str, str]
    """Of schemas, roles, collations and access methods."""
    words: Mapping[int, tuple[Words, ...]]
    """Of each owner's routines. A string among them counts once a relation has that name."""

    def parameters(self, *, with_counts: bool) -> tuple[str, ...]:
        counts = dict(self.counts.items()) if with_counts else {}
        return (
            *(str(self.snapshot.oldest), str(self.snapshot.next), _array(self.seen), _array(self.facts)),
            *(self.fingerprint, _array(map(str, counts)), _array(map(str, counts.values()))),
        )

    def holds_for(self, snapshot: Snapshot) -> bool:
        """False for a transaction that began before the last change, and so sees rows that have been replaced."""
        return snapshot.sees_all_of(self.last_change) and snapshot.next - self.snapshot.oldest < _MAX_AGE


def _array(items: Iterable[str]) -> str:
    return f"{{{','.join(items)}}}"
