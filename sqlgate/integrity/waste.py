"""What one transaction has wasted: the rows that it inserted and undid, and the ids that none of its rows got."""

from collections import Counter

from sqlgate.admission.verdict import Attempts, Limit
from sqlgate.catalog.model import TEMP
from sqlgate.integrity.delta import Delta


def inserted(delta: Delta) -> int:
    return sum(counts.insert for table, counts in delta.rows.items() if table.lineage[0][0] != TEMP)


class WasteTally:
    def __init__(self) -> None:
        self._rows = 0
        self._row_limits: set[Limit] = set()
        self._sequences: dict[int, tuple[Limit, ...]] = {}
        self._ids, self._paid = Counter[int](), Counter[Limit]()

    def watch(self, attempts: Attempts) -> None:
        self._row_limits.update(attempts.rows)
        self._sequences |= attempts.sequences

    def add(self, rows: int, ids: Counter[int]) -> None:
        """Rows that were inserted and ids that were drawn, by sequence, whatever becomes of them."""
        self._rows += rows
        self._ids += ids

    def take_due(self, standing: Delta, *, is_final: bool) -> Counter[Limit]:
        """What has not been charged yet, given the changes that still stand."""
        lost = max(self._rows - inserted(standing), 0)
        if not (lost or self._ids):
            return Counter()
        unused = Counter[Limit]()
        for oid, drawn in self._ids.items():
            spare = drawn - lost - standing.total  # an upsert draws one for a row that it updates, too
            for limit in self._sequences[oid]:
                # Until the end, rows may yet come for a fair number.
                unused[limit] = max(unused[limit], spare if is_final or spare > limit.amount // 2 else 0)
        due = Counter(dict.fromkeys(self._row_limits, lost)) + unused - self._paid
        self._paid += due
        return due
