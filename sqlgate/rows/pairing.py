"""From the versions that a transaction killed and created to its rows, before and after."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from sqlgate.rows.model import Pair, fields_of
from sqlgate.rows.versions import Place, Versions


def paired(family: Sequence[Versions]) -> tuple[list[Pair], bool]:
    """For one table, or the partitions of one. Also says whether an update may have been left as two rows."""
    if not any(each.own for each in family):
        return [(text, None) for each in family for text in each.old.values() if text], False
    old = {(each.relation.oid, ctid): text for each in family for ctid, text in each.old.items() if text}
    new = {(each.relation.oid, ctid): text for each in family for ctid, text in each.live.items() if text}
    successors = {(each.relation.oid, ctid): place for each in family for ctid, place in each.successors.items()}
    pairs: list[Pair] = []
    for place in list(old) if successors else ():
        latest: Place | None = place
        while latest in successors:
            latest = successors[latest]
        if latest in new:
            pairs.append((old.pop(place), new.pop(latest)))
    layout = family[0].layout
    rest = by_key(old.values(), new.values(), layout.columns, layout.key)
    is_split = any(before is None for before, _ in rest) and any(after is None for _, after in rest)
    # A row that moves to another partition leaves no pointer to its new version.
    may_hide_update = len(family) > 1 or not (family[0].layout.can_read or not family[0].updated)
    return [pair for pair in pairs if pair[0] != pair[1]] + rest, is_split and may_hide_update


def by_key(old: Iterable[bytes], new: Iterable[bytes], columns: Sequence[str], key: Sequence[str]) -> list[Pair]:
    """A table's diff. Without a key, only equal rows can be told to be the same."""
    old, new = list(old), list(new)
    if not (old and new):
        return [*((row, None) for row in old), *((None, row) for row in new)]
    places = [columns.index(name) for name in key]

    def identity(row: bytes) -> object:
        fields = fields_of(row) if places else ()
        return tuple(fields[place] for place in places) if places else row

    unmatched = defaultdict[object, list[bytes]](list)
    for row in new:
        unmatched[identity(row)].append(row)
    pairs = [(row, same.pop() if (same := unmatched.get(identity(row))) else None) for row in old]
    inserted = [(None, row) for rows in unmatched.values() for row in rows]
    return [*(pair for pair in pairs if pair[0] != pair[1]), *inserted]
