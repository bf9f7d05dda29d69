"""The rows of tables that a transaction creates, truncates, drops or rewrites.

No counter follows those, and the witness waits behind their locks. So the writer reads such a table whole, once before
the first such change and once before the commit, and the two are compared.
"""

from collections.abc import Sequence
from typing import Final

from sqlgate.catalog.model import Relation
from sqlgate.rows.model import TableRows, spelt_fields
from sqlgate.rows.pairing import by_key
from sqlgate.rows.reading import TOO_LARGE, UNREADABLE, Reader
from sqlgate.rows.trail import ROW_OVERHEAD, Destroyed
from sqlgate.rows.versions import Versions

_PAGE_AS_ROWS: Final = 1 << 17  # a generous guess at the room that one page takes, when it is read twice
_MOVED: Final = "its rows joined or left a partitioned table"
_CHANGED_AGAIN: Final = "it was changed again after a column was dropped"


async def _read(reader: Reader, table: Versions, filled: tuple[str, ...] = ()) -> dict[bytes, bytes]:
    """By ctid."""
    found = await reader.rows(reader.writer, table, table.queries.everything(filled), "") if table.is_readable else None
    if found is None:
        table.note_gap(UNREADABLE)
    return {ctid: text for ctid, _, text in found or () if text and reader.keep(text)}


async def before_destruction(
    reader: Reader, relation: Relation, columns: tuple[str, ...], count: int | None, earlier: Versions | None
) -> Destroyed:
    """With the table locked. `count` rows are to go, or their `columns`; None if they were too many to count.

    `earlier` has what the transaction has changed in the table so far.
    """
    table, rows = await reader.versions(relation, (0, 0, 0), afresh=True), {}
    is_small = (await reader.pages(table) or 0) * _PAGE_AS_ROWS < reader.room
    filled = () if earlier or is_small else columns
    if count is None or count * ROW_OVERHEAD > reader.room:
        table.note_gap(TOO_LARGE)
    else:
        rows = await _read(reader, table, filled)
    texts = [text for ctid, text in rows.items() if not (earlier and ctid in earlier.own)]
    if earlier:
        table.note_gap(earlier.gap)
        texts += filter(None, earlier.old.values())
    return Destroyed(relation, table.top, table.layout, texts, filled, table.gap)


async def after_creation(reader: Reader, relation: Relation) -> TableRows:
    table = await reader.versions(relation, (0, 0, 0))
    rows = await _read(reader, table)
    return table.layout.table_rows(table.top, [(None, text) for text in rows.values()], table.gap)


async def after_destruction(reader: Reader, was: Destroyed, *, has_changes: bool) -> TableRows:
    """`has_changes` if the counters show that its rows were changed too. The rows keep their earlier columns."""
    layout, catalog = was.layout, reader.catalog
    if (relation := catalog.relations.get(was.relation.oid)) is None:
        gap = was.gap or _CHANGED_AGAIN * bool(was.filled)
        dropped = was.top.oid not in catalog.relations
        return layout.table_rows(was.top, [(text, None) for text in was.rows], gap, dropped=dropped)
    table = await reader.versions(relation, (0, 0, 0))
    if table.top.oid != was.top.oid:
        return layout.table_rows(was.top, [], _MOVED)
    # A column keeps its number through a rename, and a dropped one's is never used again.
    numbers = {column.name: column.number for column in was.relation.columns}
    names = {column.number: column.name for column in relation.columns}
    current = [names.get(numbers.get(name, 0)) for name in layout.columns]
    lost = tuple(name for name, now in zip(layout.columns, current, strict=True) if now is None)
    if was.filled:
        kept = [place if now else None for place, now in enumerate(current)]
        is_alone = not has_changes and relation.filenode == was.relation.filenode and set(lost) <= set(was.filled)
        gap = was.gap or _CHANGED_AGAIN * (not is_alone)
        left = await reader.compute(len(was.rows), _picked, was.rows, kept)
        return layout.table_rows(was.top, list(zip(was.rows, left, strict=True)), gap, dropped_columns=lost)
    after = list((await _read(reader, table)).values())
    if was.gap or table.gap:  # a row that was not read would pass for an insert or a delete
        gone = () if after or table.gap else was.rows
        return layout.table_rows(was.top, [(text, None) for text in gone], was.gap or table.gap, dropped_columns=lost)
    if current != list(columns := table.layout.columns):
        places = [columns.index(name) if name in columns else None for name in current]
        after = await reader.compute(len(after), _picked, after, places)
    key = layout.key if set(lost).isdisjoint(layout.key) else ()
    pairs = await reader.compute(len(was.rows) + len(after), by_key, was.rows, after, layout.columns, key)
    return layout.table_rows(was.top, pairs, "", dropped_columns=lost)


def _picked(rows: Sequence[bytes], places: Sequence[int | None]) -> list[bytes]:
    """The rows with only these of their fields. None stands for a NULL."""
    spelt = map(spelt_fields, rows)
    return [b"(%b)" % b",".join(b"" if place is None else fields[place] for place in places) for fields in spelt]
