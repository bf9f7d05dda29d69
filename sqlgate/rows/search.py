"""Finds the rows that a transaction has changed, before it commits and with nothing installed in the database.

The writer sees the new versions. A second connection, the witness, still sees the old ones, which the writer has
locked. Each step is taken only while the counters show that versions are missing, and the cheapest come first:
what RETURNING gave, primary keys, foreign keys, a table's newest rows, and last a scan.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Final

from sqlgate.rows.layout import FURTHEST_SUBTRANSACTION, Link
from sqlgate.rows.model import TableRows, fields_of
from sqlgate.rows.pairing import paired
from sqlgate.rows.reading import TOO_LARGE, UNREADABLE, Found, Reader, tid_array
from sqlgate.rows.trail import ROW_OVERHEAD, Trail, Version, versions_in
from sqlgate.rows.versions import Tuples, Versions

_Key = tuple[str | None, ...]
_XID_SPACE: Final = 1 << 32
_WRAPAROUND: Final = _XID_SPACE - FURTHEST_SUBTRANSACTION
"""From this transaction id on, a frozen row's xmin can look like the writer's."""
_SCAN_PAGES: Final = 2048
_MAX_LINKED_LEVELS: Final = 32  # past that, as in a long list, a scan is quicker
_SPARE_CANDIDATES: Final = 1000
_UNSEEN: Final = "a second connection could not read the old rows: the table was locked, or the server is full"
_UNBALANCED: Final = "the rows that were found do not match the table's counters or its columns"
_TOO_NEW: Final = "under its isolation level, its changes cannot be told from another transaction's"
_WOULD_CONFLICT: Final = "looking for the new rows could fail this serializable transaction, or another beside it"
_OUT_OF_TIME: Final = "no key leads to the rows, and undo.search left no time to scan for them"


class Search:
    def __init__(self, reader: Reader, has_time: Callable[[], bool] | None) -> None:
        """With no `has_time`, it never scans."""
        self._reader, self._has_time = reader, has_time
        self._followed: dict[tuple[int, Link], set[_Key]] = {}
        self._blind: set[Versions] = set()
        """The tables that the witness cannot read."""
        self._oldest_unseen = 0
        """Set if the writer keeps one snapshot. It may not see the rows of this transaction, or of later ones."""

    async def find(self, tuples: Mapping[int, Tuples], trail: Trail, *, afresh: bool = False) -> list[Versions]:
        """`tuples` has the counters of each table that stores rows itself."""
        reader, room = self._reader, self._reader.room
        relations = reader.catalog.relations
        tables = {oid: await reader.versions(relations[oid], each, afresh=afresh) for oid, each in tuples.items()}
        await reader.compute(len(trail.returned), self._take_returned, trail, tables)
        found = list(tables.values())
        if lacking := [table for table in found if not table.is_complete]:
            await self._look_for(lacking, found)
        for table in found:
            await self._follow_changed_keys(table)
        for table in found:
            if not (afresh or _fits_layout(table)):  # another session has just added or dropped a column
                reader.room, self._followed = room, {}
                return await self.find(tuples, trail, afresh=True)
            if (afresh and not _fits_layout(table)) or table.contradicts_counters:
                table.note_gap(_UNBALANCED)
        return found

    def _take_returned(self, trail: Trail, tables: Mapping[int, Versions]) -> None:
        def text_for(table: Versions, version: Version, columns: tuple[str, ...]) -> bytes | None:
            fits = columns == table.layout.columns and len(version.text or b"") <= self._reader.room
            return self._reader.keep(version.text if fits else None)

        for returning, values in trail.returned:
            (old, new), columns = versions_in(returning, values), returning.columns
            if old and (table := tables.get(old.oid)):
                table.add_killed(old.ctid, text_for(table, old, columns), (new.oid, new.ctid) if new else None)
            if new and (table := tables.get(new.oid)):
                table.add_own(new.ctid, text_for(table, new, columns), is_verified=False)
        for table in tables.values():
            table.settle_doubts()

    async def _look_for(self, lacking: list[Versions], everything: list[Versions]) -> None:
        for table in lacking:
            if not table.is_readable:
                table.note_gap(UNREADABLE)
            elif max(table.created - len(table.own), table.missing_kills) * ROW_OVERHEAD > max(self._reader.room, 0):
                table.note_gap(TOO_LARGE)
        for step in (self._read_own, self._by_primary_key, self._read_old, self._verify_own):
            for table in lacking:
                if not table.gap:
                    await step(table)
        await self._by_foreign_keys(lacking, everything)
        for table in lacking:
            if table.lacks_own and table.created > table.updated and not table.gap:
                await self._among_newest(table)
                await self._by_primary_key(table)
        for table in lacking:
            if table.lacks_old and not table.gap:
                await self._scan(table, of_old=True)
                await self._by_foreign_keys(lacking, everything)
            if table.lacks_own and not table.gap:
                await self._scan(table, of_old=False)
            table.settle_doubts()
            if not table.is_complete:
                table.note_gap(_UNSEEN)

    async def _witnessed(self, table: Versions, sql: str, wanted: str, most: int | None = None) -> Found | None:
        if table in self._blind:
            return None
        return await self._reader.rows(self._reader.witness, table, sql, wanted, most)

    async def _read_own(self, table: Versions, ctids: Sequence[bytes] = ()) -> None:
        """Those that have no text yet, or else these."""
        reader = self._reader
        if not (ctids := ctids or [ctid for ctid, text in table.live.items() if text is None]):
            return
        if (rows := await reader.rows(reader.writer, table, table.queries.at, tid_array(ctids))) is None:
            table.note_gap(UNREADABLE)
            return
        for ctid, _, text in rows:
            table.add_own(ctid, table.own[ctid] or reader.keep(text), is_verified=True)
        for ctid in () if table.gap else set(ctids).difference(row[0] for row in rows):
            table.add_dead(ctid)

    async def _verify_own(self, table: Versions) -> None:
        if table.may_be_dead:
            await self._read_own(table, list(table.unverified))

    async def _read_old(self, table: Versions) -> None:
        """What the witness sees was committed. What it does not, the writer made itself."""
        if not (ctids := [*table.doubtful, *(ctid for ctid, text in table.old.items() if text is None)]):
            return
        if (rows := await self._witnessed(table, table.queries.at, tid_array(ctids))) is None:
            self._blind.add(table)
            return
        for ctid, _, text in rows:
            table.add_old(ctid, self._reader.keep(text))
        for ctid in () if table.gap else list(table.doubtful):
            table.add_dead(ctid)

    async def _by_primary_key(self, table: Versions) -> None:
        """A key that one of the writer's versions has can belong to no other row that it has not killed."""
        if not (table.own and table.lacks_old and table.layout.unique):
            return
        names = [probe.column for probe in table.layout.unique]
        if keys := await self._keys(table.own.values(), table, names):
            for ctid, xmax, text in await self._witnessed(table, table.queries.by_key, json.dumps([*keys])) or ():
                if ctid not in table.old and xmax:
                    table.add_old(ctid, self._reader.keep(text))

    async def _by_foreign_keys(self, lacking: list[Versions], everything: list[Versions]) -> None:
        for _ in range(_MAX_LINKED_LEVELS):
            is_gaining = False
            for table in lacking:
                for link in table.layout.links if table.lacks_old else ():
                    if table.lacks_old and not table.gap:
                        is_gaining |= await self._along(link, table, [e for e in everything if e.top.oid == link.other])
            if not is_gaining:
                return

    async def _along(self, link: Link, table: Versions, others: list[Versions]) -> bool:
        """Whether the rows that are known at the link's other end led to any more."""
        followed, keys = self._followed.setdefault((table.relation.oid, link), set()), set[_Key]()
        for other in others:
            keys |= await self._keys((*other.old.values(), *other.own.values()), other, link.their_columns)
        if not (keys := keys - followed):
            return False
        followed |= keys
        most, known = table.killed + _SPARE_CANDIDATES, len(table.old)
        rows = await self._witnessed(table, table.queries.along[link], json.dumps([*keys]), most) or []
        catalog = self._reader.catalog
        # Once its parent is deleted, a row that the writer has touched cannot be as it was.
        is_certain = link.follows_delete and not table.created and not any(other.created for other in others)
        await self._take_killed(table, rows, is_certain=is_certain and not catalog.triggers_may_skip(table.relation))
        return len(table.old) > known

    async def _take_killed(self, table: Versions, candidates: Found, *, is_certain: bool = False) -> None:
        """Of versions that the witness saw, keeps those that the writer has killed, and finds their latest."""
        own_xmax = self._reader.xid % _XID_SPACE
        rows = {ctid: (xmax, text) for ctid, xmax, text in candidates if ctid not in table.old}
        is_certain = is_certain and all(xmax == own_xmax for xmax, _ in rows.values())
        unseen = dict.fromkeys(rows) if is_certain or not rows else await self._successors(table, rows)
        texts = {ctid: rows[ctid][1] for ctid in unseen if rows[ctid][0] == own_xmax and rows[ctid][1]}
        # Another transaction may have killed it in between, but then the witness no longer sees it either.
        if unsure := unseen.keys() - texts.keys():
            if (again := await self._witnessed(table, table.queries.at, tid_array(unsure))) is None:
                table.note_gap(_UNSEEN)
            if again and self._oldest_unseen:
                reader, newer = self._reader, table.queries.newer()
                if await reader.ask(reader.witness, newer, tid_array(unsure), 1, self._oldest_unseen) != []:
                    table.note_gap(_TOO_NEW)
                    again = None
            texts |= {ctid: text for ctid, xmax, text in again or () if xmax}
        for ctid, text in texts.items():
            table.add_old(ctid, self._reader.keep(text))
            table.note_successor(ctid, unseen[ctid])
        await self._read_own(table)

    async def _successors(self, table: Versions, ctids: Iterable[bytes]) -> dict[bytes, bytes | None]:
        reader = self._reader
        if (rows := await reader.ask(reader.writer, table.queries.successors(), tid_array(ctids))) is None:
            table.note_gap(UNREADABLE)
        if rows:
            self._oldest_unseen = int(rows[0][2] or 0)
        return {old or b"": new for old, new, _ in rows or ()}

    async def _follow_changed_keys(self, table: Versions) -> None:
        """Where keys do not pair the versions off, Postgres's own pointers do."""
        ctids = table.old.keys() - table.successors.keys()
        if ctids and table.updated and table.layout.can_read and not table.gap:
            key, old, new = table.layout.key, table.old.values(), table.live.values()
            if table.successors or not key or await self._keys(old, table, key) != await self._keys(new, table, key):
                for ctid, successor in (await self._successors(table, ctids)).items():
                    table.note_successor(ctid, successor)

    async def _keys(self, rows: Collection[bytes | None], table: Versions, names: Sequence[str]) -> set[_Key]:
        return await self._reader.compute(len(rows), _values, rows, table.layout.columns, names)

    async def _among_newest(self, table: Versions) -> None:
        if not await self._reader.may_conflict():
            await self._take_own(table, table.queries.newest_own(), str(min(table.created, _SPARE_CANDIDATES)))

    async def _take_own(self, table: Versions, sql: str, wanted: str) -> None:
        reader = self._reader
        if (rows := await reader.rows(reader.writer, table, sql, wanted)) is None:
            table.note_gap(UNREADABLE)
        texts = {ctid: text for ctid, _, text in rows or () if ctid not in table.own}
        if texts and reader.xid >= _WRAPAROUND:
            if (frozen := await self._witnessed(table, table.queries.at, tid_array(texts))) is None:
                table.note_gap(_UNSEEN)
            for ctid, _, _ in frozen or ():
                del texts[ctid]
        for ctid, text in texts.items():
            table.add_own(ctid, reader.keep(text), is_verified=True)

    async def _scan(self, table: Versions, *, of_old: bool) -> None:
        """From the end, where rows are more often changed. The time is checked between pieces, so a small table
        is always scanned, however busy the machine."""
        end = size = await self._reader.pages(table)
        while end and not table.gap and (table.lacks_old if of_old else table.lacks_own):
            may_scan = self._has_time and (end == size or self._has_time())
            pages, end = f"{max(end - _SCAN_PAGES, 0)} {end}", max(end - _SCAN_PAGES, 0)
            if not may_scan:
                table.note_gap(_OUT_OF_TIME)
            elif not of_old and await self._reader.may_conflict():
                table.note_gap(_WOULD_CONFLICT)
            elif not of_old:
                await self._take_own(table, table.queries.own_on_pages(), pages)
            elif (rows := await self._witnessed(table, table.queries.replaced_on_pages(), pages, 1)) is None:
                table.note_gap(_UNSEEN)
            else:
                await self._take_killed(table, rows)
        if end == 0:
            table.note_scan(of_old=of_old)


def _values(rows: Iterable[bytes | None], columns: Sequence[str], names: Sequence[str]) -> set[_Key]:
    """Those with no NULL among them."""
    places = [columns.index(name) for name in names]
    found = (tuple(fields[n] for n in places) for row in rows if row and len(fields := fields_of(row)) == len(columns))
    return {values for values in found if None not in values}


def _fits_layout(table: Versions) -> bool:
    return table.layout.fits(next(filter(None, (*table.old.values(), *table.own.values())), None))


def rows_of(found: Iterable[Versions]) -> list[TableRows]:
    families = defaultdict[int, list[Versions]](list)
    for table in found:
        families[table.top.oid].append(table)
    tables = []
    for family in families.values():
        gap = next(filter(None, (each.gap for each in family)), "")
        pairs, has_unpaired = paired(family)
        tables.append(family[0].layout.table_rows(family[0].top, pairs, gap, has_unpaired=has_unpaired))
    return tables
