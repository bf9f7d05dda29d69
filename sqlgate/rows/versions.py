"""The row versions that have been found in one table, and the proof that they are all.

An update kills one version and creates another. So a transaction created `insert + update` versions, by the
backend's counters, and killed `update + delete`. The counters are never too low. A side is therefore complete once as
many versions have been found, or the whole table has been scanned.
"""

from msgspec import Struct, field

from sqlgate.catalog.model import Relation
from sqlgate.rows.layout import Layout, Queries

Tuples = tuple[int, int, int]
"""Inserted, updated and deleted."""
Place = tuple[int, bytes]
"""A table's OID and a ctid."""


class Versions(Struct, eq=False):
    relation: Relation
    top: Relation
    layout: Layout
    queries: Queries
    created: int
    killed: int
    updated: int
    counts_are_exact: bool
    """No function can have caught an error, and so left counts for work that was undone."""
    old: dict[bytes, bytes | None] = field(default_factory=dict)
    """The committed versions that it has killed: their text, once known, by ctid."""
    own: dict[bytes, bytes | None] = field(default_factory=dict)
    """The versions that it has created."""
    dead: set[bytes] = field(default_factory=set)
    """Those of its own that it has killed again."""
    doubtful: dict[bytes, bytes | None] = field(default_factory=dict)
    """It has killed these, and they may be committed or its own."""
    unverified: set[bytes] = field(default_factory=set)
    """Its own, as RETURNING gave them. It may have killed them since."""
    successors: dict[bytes, Place | None] = field(default_factory=dict)
    """What a killed version became, or None if it is known to have become nothing in this table."""
    scanned_old: bool = False
    scanned_own: bool = False
    gap: str = ""

    @property
    def is_readable(self) -> bool:
        return self.layout.can_read or self.layout.can_read_top

    @property
    def missing_kills(self) -> int:
        return self.killed - len(self.old) - len(self.dead) - len(self.doubtful)

    @property
    def _is_balanced(self) -> bool:
        """Each version that was created and killed again is in both counts."""
        gained = len(self.own) - len(self.dead) - len(self.old)
        return self.counts_are_exact and not self.may_be_dead and gained == self.created - self.killed

    @property
    def contradicts_counters(self) -> bool:
        """Once the search is over."""
        if self.counts_are_exact:
            return not self._is_balanced
        return len(self.own) > self.created or self.missing_kills < 0

    @property
    def may_be_dead(self) -> bool:
        return bool(self.unverified and self.missing_kills)

    @property
    def lacks_old(self) -> bool:
        return bool(self.missing_kills) and not (self.scanned_old or (self.scanned_own and self._is_balanced))

    @property
    def lacks_own(self) -> bool:
        is_short = len(self.own) != self.created
        return is_short and not (self.scanned_own or (self.scanned_old and self._is_balanced))

    @property
    def is_complete(self) -> bool:
        if self.gap or self.lacks_old or self.lacks_own or self.doubtful or self.may_be_dead:
            return False
        return None not in self.old.values() and None not in self.live.values()

    @property
    def live(self) -> dict[bytes, bytes | None]:
        return {ctid: text for ctid, text in self.own.items() if ctid not in self.dead} if self.dead else self.own

    def add_own(self, ctid: bytes, text: bytes | None, *, is_verified: bool) -> None:
        self.own[ctid] = text
        (self.unverified.discard if is_verified else self.unverified.add)(ctid)

    def add_dead(self, ctid: bytes) -> None:
        self.own[ctid] = None
        self.dead.add(ctid)
        self.unverified.discard(ctid)
        self.doubtful.pop(ctid, None)

    def add_old(self, ctid: bytes, text: bytes | None) -> None:
        self.old[ctid] = self.doubtful.pop(ctid, None) or text or self.old.get(ctid)

    def add_killed(self, ctid: bytes, text: bytes | None, successor: Place | None) -> None:
        """From RETURNING."""
        self.successors[ctid] = successor
        if ctid in self.own:
            self.add_dead(ctid)
        else:
            self.doubtful[ctid] = text

    def settle_doubts(self) -> None:
        """Once all of its own versions are known, no other can be one."""
        if self.doubtful and len(self.own) == self.created:
            for ctid in self.doubtful.keys() & self.own.keys():
                self.add_dead(ctid)
            self.old |= self.doubtful
            self.doubtful = {}

    def note_successor(self, ctid: bytes, successor: bytes | None) -> None:
        self.successors[ctid] = (self.relation.oid, successor) if successor else self.successors.get(ctid)
        if successor and successor not in self.own:
            self.own[successor] = None

    def note_scan(self, *, of_old: bool) -> None:
        self.scanned_old |= of_old
        self.scanned_own |= not of_old

    def note_gap(self, gap: str) -> None:
        self.gap = self.gap or gap
