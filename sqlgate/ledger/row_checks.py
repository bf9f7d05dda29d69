"""Checks kept rows against the hashes in their records, which takes no key."""

import time
from contextlib import closing

from sqlgate.ledger import operator
from sqlgate.ledger.files import Damage
from sqlgate.ledger.layout import Layout
from sqlgate.ledger.lookup import record_at
from sqlgate.ledger.outcomes import Outcomes
from sqlgate.ledger.reader import ChainReader
from sqlgate.ledger.records import Event, Kept, Verdict
from sqlgate.ledger.row_files import stored_entry


def pruned_files(layout: Layout) -> dict[str, int]:
    """By name, when each file of rows was last pruned. A later transaction may have begun it again."""
    found: dict[str, int] = {}
    if segments := layout.segments().get(operator.CHAIN):
        reader = ChainReader(layout, operator.CHAIN)
        with closing(reader.lines(segments[0])) as lines:
            for line in iter(lines.__next__, None):
                if b'"row_files"' in line[2] and isinstance(event := reader.decode(line), Event):
                    found |= dict.fromkeys((event.facts or {}).get("row_files", ()), event.at)
    return found


class RowChecker:
    """For one chain."""

    def __init__(self, layout: Layout, chain: str) -> None:
        self._layout, self._chain = layout, chain
        self._pruned: dict[str, int] = {}

    def check(self, seq: int, at: int, kept: Kept) -> bool:
        """False if they need not be there. Raises Damage."""
        if kept.has_expired(time.time()):
            return False
        try:
            stored_entry(self._layout, self._chain, seq, kept)
        except Damage:
            name = self._layout.rows(self._chain, kept.file).name
            if at > self._pruned.get(name, 0):
                self._pruned = pruned_files(self._layout)  # a prune may have run meanwhile
            if at > self._pruned.get(name, 0) and not kept.has_expired(time.time()) and self._has_committed(seq):
                raise
            return False
        return True

    def _has_committed(self, seq: int) -> bool:
        """A power cut before the sync can keep a verdict and lose its rows. Its COMMIT was then never sent."""
        reader = ChainReader(self._layout, self._chain)
        if not (found := record_at(reader, f"{self._chain}:{seq}")) or not isinstance(found[1], Verdict):
            return True
        with closing(Outcomes(reader, found[0])) as outcomes:
            return outcomes.of_transaction(found[1]).outcome == "committed"
