"""Compares the rows that a replayed transaction finds and leaves in the copy with those that were kept.

A second run cannot repeat clock times, or what a default generates, so those are left out. Once a table's new rows
have got other ids than on record, its rows are looked for by their other values.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Final, NamedTuple

from sqlgate.catalog.document import decode_json
from sqlgate.catalog.model import Relation
from sqlgate.replay.copy import Copy, Failure
from sqlgate.rows.model import TEXT_SETTINGS, TableRows, Values, fields_of
from sqlgate.rows.packing import KeptRows
from sqlgate.rows.showing import TableView, literal
from sqlgate.sql.facts import Name
from sqlgate.sql.grammar import quote_name

_MOST_SCANNED_BYTES: Final = 16 << 20
_MOST_TOLD: Final = 3
_CLOCK_TIME: Final = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d[\d:.]*(?:Z|[+-][\d:]+)?")
_DESCRIBE: Final = """SELECT json_agg(json_build_array(attname, format_type(atttypid, atttypmod),
        attgenerated <> '' OR typcategory = 'D',
        attidentity <> '' OR coalesce(adbin::text ~ ':funcformat [03]|SQLVALUEFUNCTION', false),
        ARRAY(SELECT coalesce(pg_partition_root(confrelid), confrelid)::oid::int8 FROM pg_constraint
            WHERE conrelid = attrelid AND contype = 'f' AND attnum = ANY (conkey))))::text
    FROM pg_attribute JOIN pg_type t ON t.oid = atttypid LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
    WHERE attrelid = $1::oid AND attnum > 0 AND NOT attisdropped"""
_SIZE: Final = """SELECT coalesce(sum(pg_relation_size(relid)), pg_relation_size($1::oid))::text
    FROM pg_partition_tree($1::oid)"""


class _Column(NamedTuple):
    name: str
    type: str
    is_derived: bool
    """A date, a time or a generated column."""
    is_generated: bool
    """Its default calls a function."""
    references: list[int]


class _Table:
    """One table's kept rows, and where they belong in the copy."""

    def __init__(
        self, copy: Copy, kept: TableRows, view: TableView, relation: Relation, columns: list[_Column]
    ) -> None:
        self._copy, self._view, self.relation, self._name = copy, view, relation, kept.full_name
        self._columns = {column.name: column for column in columns if column.name in kept.columns}
        self._key = kept.key if self._columns.keys() >= set(kept.key) else ()
        self._is_complete = not kept.gap
        self._changes = list(kept.changes())
        self.is_compared = True

    def has_other_ids(self) -> bool:
        """Whether a row that was inserted is not at the id that was generated for it then."""
        inserted = [change.after for change in self._changes if change.after and not change.before]
        if not (inserted and any(self._columns[name].is_generated for name in self._key)):
            return False
        own = [name for name in self._compared(set()) if not self._columns[name].references]
        found = self._by_key(inserted)
        return any(_differing(row, found.get(self._key_of(row)), own) for row in inserted)

    def differences(self, renumbered: set[int], *, after: bool) -> Iterator[tuple[int, str]]:
        """Each with the number of its change."""
        names, when = self._compared(renumbered), "" if after else " beforehand"
        wanted = {
            at: row for at, change in enumerate(self._changes) if (row := change.after if after else change.before)
        }
        found = self._by_key(list(wanted.values()))
        lacking = {at: r for at, r in wanted.items() if _differing(r, found.get(self._key_of(r)), names)}
        has_sure_key = bool(self._key) and set(self._key) <= set(names)
        for at, row in (lacking if has_sure_key else self._not_anywhere(lacking, names)).items():
            if other := found.get(self._key_of(row)):
                yield at, f"{self._which(row)}{when}: {self._contrast(row, other, names)}"
            else:
                yield at, f"{self._which(row)}{when}: no such row"
        if after and has_sure_key and self._is_complete:
            gone = {at: change.before for at, change in enumerate(self._changes) if change.before and not change.after}
            remaining = self._by_key(list(gone.values())).keys() - found.keys()
            yield from (
                (at, f"{self._which(r)}: not deleted") for at, r in gone.items() if self._key_of(r) in remaining
            )

    def _compared(self, renumbered: set[int]) -> list[str]:
        def can_repeat(column: _Column) -> bool:
            is_sure_id = column.name in self._key and self.relation.oid not in renumbered
            return (is_sure_id or not column.is_generated) and renumbered.isdisjoint(column.references)

        return [name for name, column in self._columns.items() if can_repeat(column) and not column.is_derived]

    def _key_of(self, row: Values) -> tuple[str | None, ...]:
        return tuple(row[name] for name in self._key)

    def _by_key(self, rows: Sequence[Values]) -> dict[tuple[str | None, ...], Values]:
        if not (self._key and rows):
            return {}
        values = ", ".join(f"(k ->> {at})::{self._columns[name].type}" for at, name in enumerate(self._key))
        condition = f"({_listed(self._key)}) IN (SELECT {values} FROM json_array_elements($1::json) k)"
        return {self._key_of(row): row for row in self._select(condition, list(map(self._key_of, rows)))}

    def _not_anywhere(self, rows: dict[int, Values], names: Sequence[str]) -> dict[int, Values]:
        """No index serves this, so a large table is passed over."""
        if not rows:
            return rows
        if not names or int(self._copy.ask(_SIZE, [str(self.relation.oid)])[0][0] or 0) > _MOST_SCANNED_BYTES:
            self.is_compared = False
            return {}
        values = {name: {row[name] or "" for row in rows.values()} for name in names}
        exact = {name: list(texts) for name, texts in values.items() if not any(map(_CLOCK_TIME.search, texts))}
        tests = (
            f"concat(t.{quote_name(name)}) IN (SELECT json_array_elements_text($1::json -> {at}))"
            for at, name in enumerate(exact)
        )
        condition = " AND ".join(("$1::json IS NOT NULL", *tests))
        present = Counter(_essence(row, names) for row in self._select(condition, list(exact.values())))
        lacking = {}
        for at, row in rows.items():
            present[essence := _essence(row, names)] -= 1
            if present[essence] < 0:
                lacking[at] = row
        return lacking

    def _select(self, condition: str, wanted: object) -> Iterator[Values]:
        table = "ONLY " * (self.relation.kind == "r") + quote_name(self.relation.schema, self.relation.name)
        sql = f"SELECT ROW({_listed(list(self._columns))})::text FROM {table} t WHERE {condition}"
        for (text,) in self._copy.ask(sql, [json.dumps(wanted, ensure_ascii=False)]):
            yield dict(zip(self._columns, fields_of(text or b""), strict=True))

    def _which(self, row: Values) -> str:
        shown = self._view.values({name: row[name] for name in self._key or self._columns})
        return f"{self._name} {', '.join(f'{name}={literal(value, 40)}' for name, value in shown.items())}"

    def _contrast(self, recorded: Values, found: Values, names: Sequence[str]) -> str:
        then, now = self._view.values(recorded), self._view.values(found)
        differing = (name for name in names if _differing(recorded, found, [name]))
        return ", ".join(f"{name} {literal(now[name], 40)}, recorded {literal(then[name], 40)}" for name in differing)


def _listed(names: Sequence[str]) -> str:
    return ", ".join(f"t.{quote_name(name)}" for name in names)


def _essence(row: Values, names: Sequence[str]) -> tuple[str | None, ...]:
    """Times are taken out of text too, such as an audit table's JSON."""
    return tuple(value and _CLOCK_TIME.sub("", value) for value in map(row.get, names))


def _differing(recorded: Values, found: Values | None, names: Sequence[str]) -> bool:
    return found is None or _essence(recorded, names) != _essence(found, names)


class Contents:
    """Call `before` and then `after` for each transaction, while it is open in the copy."""

    def __init__(self, copy: Copy) -> None:
        self._copy = copy
        self._renumbered: set[int] = set()
        self._found: dict[_Table, dict[int, str]] = {}
        self._is_whole = False
        self.compared = 0
        """The transactions all of whose rows were compared."""

    def before(self, kept: KeptRows | None) -> None:
        self._found, self._is_whole = {}, kept is not None and kept.rows.is_complete
        for rows in kept.rows.tables if kept else ():
            relation = self._copy.catalog.relation(Name.of([rows.schema, rows.name]))
            if not (kept and rows.pairs and relation):
                self._is_whole &= not rows.pairs
                continue
            with self._reading():
                columns = decode_json(self._copy.ask(_DESCRIBE, [str(relation.oid)])[0][0] or b"[]", list[_Column])
                table = _Table(self._copy, rows, TableView(rows, kept.masks), relation, columns)
                self._found[table] = dict(table.differences(self._renumbered, after=False))

    def after(self) -> dict[str, list[str]]:
        """By table, the first few differences."""
        for table in self._found:
            with self._reading():
                if table.relation.oid not in self._renumbered and table.has_other_ids():
                    self._renumbered.add(table.relation.oid)
        told = {}
        for table, found in self._found.items():
            with self._reading():
                found |= table.differences(self._renumbered, after=True)
            name, more = table.relation.full_name, len(found) - _MOST_TOLD
            told[name] = [*islice(found.values(), _MOST_TOLD), *[f"{name}: {more:,} more differ"] * (more > 0)]
        self.compared += self._is_whole and all(table.is_compared for table in self._found)
        return told

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """A table that the copy's role may not read goes uncompared."""
        try:
            with self._copy.using(TEXT_SETTINGS):
                yield
        except Failure:
            self._is_whole = False
