"""Brings a catalog up to date, in as few as one query and at most three. The caller does the I/O."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import msgspec
from msgspec import Struct

from sqlgate.catalog import queries, views
from sqlgate.catalog.bookmark import NO_BOOKMARK, Bookmark, Snapshot
from sqlgate.catalog.document import NO_ENTRY, Document, Entry, decode_json
from sqlgate.catalog.model import Catalog
from sqlgate.catalog.overlay import overlaid
from sqlgate.catalog.routines import Words


class Read(Struct):
    rows: Document
    counts: dict[int, int]
    facts: list[str]
    state: dict[str, Any]
    rest: dict[str, Any] | None
    names: dict[str, str] | None


class Answer(Struct):
    snapshot: str
    total: int
    fingerprint: str
    seen: list[str]
    own: list[int]
    scope: list[int]
    """The owners that may have changed."""
    read: Read | None
    """None if there are none, or too many."""


class Refresh:
    """Run `sql` with `parameters` and give the value to `take`, until that returns True."""

    def __init__(self, catalog: Catalog, bookmark: Bookmark | None = None) -> None:
        """`bookmark` is for a transaction's own catalog, and holds until that transaction undoes anything."""
        self.catalog = catalog
        """The one to start from; in the end the current one, which is the same object if nothing differs."""
        self.bookmark = bookmark or catalog.bookmark
        self.own: frozenset[int] = frozenset()
        """The owners of the rows that the reading transaction wrote itself, and what depends on them."""
        self.is_torn = False
        """Above READ COMMITTED, a row that others and then this transaction changed is seen in both versions,
        and one that others changed and this transaction deleted is still seen."""
        self._has_sent_counts = False
        self.sql, self.parameters = queries.EVERYTHING, tuple[str, ...](NO_BOOKMARK)
        if self.bookmark:
            self.sql, self.parameters = queries.CHANGES, self.bookmark.parameters(with_counts=False)

    def take(self, value: bytes) -> bool:
        answer = decode_json(value, Answer)
        known, snapshot, read = self.bookmark, Snapshot.parse(answer.snapshot), answer.read
        self.own = frozenset(answer.own)
        self.is_torn = bool(read and self.own and _has_duplicates(read.rows))
        if read and (known is None or self.sql is queries.EVERYTHING):
            words = self._apply(read, list(self.catalog.entries), {})
            self.bookmark = Bookmark(
                *(snapshot, snapshot, answer.seen, read.counts, answer.total, answer.fingerprint, read.facts),
                *(read.names or {}, words),
            )
            return True
        if known is None or not known.holds_for(snapshot) or (answer.scope and (not read or _renames(known, read))):
            return self._read_everything()
        counts = read.counts if read else {}
        if known.total - sum(known.counts.get(oid, 0) for oid in answer.scope) != answer.total - sum(counts.values()):
            if self._has_sent_counts:
                return self._read_everything()
            self._has_sent_counts, self.parameters = True, known.parameters(with_counts=True)
            return False
        self.bookmark = replace(known, snapshot=snapshot, seen=answer.seen)
        if read:
            self.bookmark = replace(
                self.bookmark,
                last_change=snapshot,
                counts=overlaid(known.counts, {oid: counts.get(oid) for oid in answer.scope}),
                total=answer.total,
                fingerprint=answer.fingerprint,
                facts=read.facts,
                names=read.names or known.names,
                words=self._apply(read, answer.scope, known.words),
            )
        return True

    def _read_everything(self) -> bool:
        self.sql, self.parameters = queries.EVERYTHING, NO_BOOKMARK
        return False

    def _apply(
        self, read: Read, scope: list[int], known: Mapping[int, tuple[Words, ...]]
    ) -> Mapping[int, tuple[Words, ...]]:
        """Replaces the entries in the scope. Returns the words of all routines."""
        catalog = self.catalog
        entries: dict[int, Entry] = dict.fromkeys(scope, NO_ENTRY) | read.rows.entries()
        fresh = {oid: tuple(each.words() for each in e.routines) for oid, e in entries.items() if e.routines}
        words = overlaid(known, {oid: None for oid in scope if oid in known} | fresh)
        new_names = {relation.name for relation in read.rows.relations}
        names = new_names ^ {relation.name for oid in scope if (relation := catalog.entry(oid).relation)}

        def is_relation(name: str) -> bool:
            return name in new_names or any(not (r.is_system or r.oid in entries) for r in catalog.named(name))

        rescanned = {}
        for oid, scans in words.items():
            if oid in fresh or any(not names.isdisjoint(each.bare_in_strings) for each in scans):
                entry = entries.get(oid) or catalog.entry(oid)
                pairs = zip(entry.routines, scans, strict=True)
                routines = tuple(routine.scanned(its, is_relation) for routine, its in pairs)
                rescanned[oid] = msgspec.structs.replace(entry, routines=routines)
        changed = catalog.changed(entries | rescanned, typed_fields(read.state | (read.rest or {})))
        self.catalog = views.without_outdated(catalog, changed)
        row_types = (relation.row_type for relation in read.rows.relations)
        self.is_torn |= any(map(self.catalog.is_missing_row_type, (*scope, *row_types)))
        return words


def _has_duplicates(rows: Document) -> bool:
    keys: list[list[object]] = [
        [each.oid for each in rows.relations],
        [each.oid for each in rows.types],
        [each.oid for each in rows.functions],
        [(relation.oid, column.number) for relation in rows.relations for column in relation.columns],
        [part[:2] for part in rows.parts],
    ]
    return any(len(each) > len(set(each)) for each in keys)


def _renames(known: Bookmark, read: Read) -> bool:
    return any(known.names.get(key, name) != name for key, name in (read.names or {}).items())


def typed_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Some of a document's fields, from JSON."""
    document = msgspec.convert(fields, Document)
    return {field: getattr(document, field) for field in fields}
