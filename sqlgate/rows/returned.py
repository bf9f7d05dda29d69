"""A transaction's changed rows, where RETURNING has given all of them. Most writes need no search."""

from collections.abc import Mapping

from sqlgate.rows.model import Pair, TableRows
from sqlgate.rows.reading import Reader
from sqlgate.rows.trail import Trail, versions_in
from sqlgate.rows.versions import Tuples


def as_returned(reader: Reader, tuples: Mapping[int, Tuples], trail: Trail) -> list[TableRows] | None:
    """None unless the counters show just these inserts, updates and deletes, and each is of a different row."""
    if trail.size > reader.room or len(trail.returned) != sum(map(sum, tuples.values())):
        return None
    changes: dict[int, tuple[list[Pair], list[Pair], list[Pair]]] = {oid: ([], [], []) for oid in tuples}
    created, columns = set[tuple[int, bytes]](), dict[int, tuple[str, ...]]()
    for returning, values in trail.returned:
        old, new = versions_in(returning, values)
        if not (latest := new or old) or latest.text is None or (oid := latest.oid) not in changes:
            return None
        if old and (old.text is None or old.oid != oid or (oid, old.ctid) in created):
            return None
        if columns.setdefault(oid, returning.columns) != returning.columns:
            return None
        created.add((oid, latest.ctid))
        changes[oid][(1 if new else 2) if old else 0].append((old.text if old else None, new.text if new else None))
    tables: dict[int, TableRows] = {}
    for oid, (inserts, updates, deletes) in changes.items():
        if (len(inserts), len(updates), len(deletes)) != tuples[oid] or not (known := reader.described(oid)):
            return None
        top, layout, _ = known
        before, after = (updates or deletes or inserts)[0]
        # Rows that come and go may be the same rows, and only their keys can tell.
        if (inserts and deletes) or top.oid in tables:
            return None
        if columns[oid] != layout.columns or not layout.fits(after or before):
            return None
        pairs = [pair for pair in updates if pair[0] != pair[1]] + deletes + inserts
        tables[top.oid] = layout.table_rows(top, pairs, "")
    return list(tables.values())
