"""What an approval is bound to: a mark of each changed row and its new values, under a keyed hash.

A retry writes other clock times and other generated ids, also inside text and JSON. So whatever looks like a time or an
id is cut out of a value, and compared apart. It may differ between the two attempts only if it moved with the clock, or
if each attempt generated it.
"""

import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from decimal import Decimal
from hashlib import blake2b
from typing import Final, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from sqlgate.integrity.values import number_in
from sqlgate.rows.model import Change, ChangedRows, TableRows
from sqlgate.trust.origins import Origins

_SLACK_SECONDS: Final = 120
"""By how much the two attempts may differ in how long before their commit they read the clock."""
_DAY: Final = 86_400
_MAX_PARTS: Final = 256  # of one value
_TIMES_AND_IDS: Final = (
    r"(?P<date>\d{4}-\d\d-\d\d)?(?P<time>(?(date)[ T])\d\d:\d\d:\d\d(?:\.\d+)?(?:Z|[+-]\d\d(?::\d\d)?)?)"
    r"|(?P<day>\d{4}-\d\d-\d\d)|(?P<uuid>[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})"
    r"|(?<![\w.])(?P<epoch>[12]\d{9}(?:\d{3}){0,2}(?:\.\d+)?)(?!\w)"
)
_PARTS: Final = re.compile(_TIMES_AND_IDS, re.ASCII)
_PARTS_AND_INTEGERS: Final = re.compile(rf"{_TIMES_AND_IDS}|(?<![\w.])\d+(?!\w|\.\d)", re.ASCII)
_NUMBER_TYPE: Final = re.compile(r"(smallint|integer|bigint|numeric.*(?<!\])|real|double precision|money)")
_NAMED_LIKE_AN_ID: Final = re.compile(r".*(_id|Id|ID)")
_TRANSACTION: Final = 0
"""Stands for the table that generates the ids of transactions and sessions."""


class Part(Struct, array_like=True, gc=False):
    place: tuple[str, int]
    """The column, and which of its value's parts."""
    digest: bytes
    is_generated: bool = False
    offset: float | None = None
    """Of a time: seconds from the clock."""
    step: Decimal | None = None
    """Of a counter: by how much it moved."""


class Mark(Struct, array_like=True, gc=False):
    row: bytes
    """Of the operation, and of which row it was before."""
    values: bytes
    """Of the new values, without their parts."""
    parts: list[Part]


class TableMarks(Struct, gc=False):
    updated: list[str]
    """The columns that changed in any row. Each updated row's mark covers them all."""
    marks: list[Mark]


class Attempt(NamedTuple):
    """One run of a transaction that needs an approval."""

    rows: ChangedRows
    origins: Mapping[int, Origins]
    clock: float
    """The server's, at its end."""
    xid: int
    session_ids: Sequence[str] = ()


def marks_of(attempt: Attempt, key: bytes, like: Mapping[str, TableMarks]) -> dict[str, TableMarks]:
    """By table, for those whose rows are complete. `like` holds the marks that they will be compared with."""
    ids, found, gaps = _generated_ids(attempt), dict[str, TableMarks](), attempt.rows.gaps
    for table in attempt.rows.tables:
        if (name := table.full_name) not in gaps:
            changes = list(table.changes())
            updated = like[name].updated if name in like else sorted({c for each in changes for c in _changed(each)})
            marker = _Marker(table, attempt, ids, key, updated)
            found.setdefault(name, TableMarks(updated, [])).marks += map(marker.mark, changes)
    return found


def _changed(change: Change) -> list[str]:
    before, after = change.before, change.after
    return [name for name in after if before.get(name) != after[name]] if before and after else []


def _generated_ids(attempt: Attempt) -> dict[str, set[int]]:
    """Each, with the tables that got it."""
    ids = defaultdict[str, set[int]](set)
    for value in (str(attempt.xid), str(attempt.xid % 2**32), *attempt.session_ids):
        ids[value].add(_TRANSACTION)
    for table in attempt.rows.tables:
        for _, value in generated_values(table, attempt.origins.get(table.oid, Origins())):
            ids[value].add(table.oid)
    return ids


def generated_values(table: TableRows, origins: Origins) -> Iterator[tuple[str, str]]:
    """Each with its column."""
    for change in table.changes() if origins.generated else ():
        new = change.after or {}
        written = new if change.before is None else set(_changed(change)).difference(table.key)
        yield from ((name, value) for name in origins.generated.intersection(written) if (value := new[name]))


def _referenced(oids: set[int], attempt: Attempt) -> set[int]:
    """These tables, and those from which they take their own keys."""
    keys, found, todo = {table.oid: table.key for table in attempt.rows.tables}, set(oids), list(oids)
    while todo:
        references = attempt.origins.get(oid := todo.pop(), Origins()).references
        todo += (further := {other for name in keys.get(oid, ()) for other in references.get(name, ())} - found)
        found |= further
    return found


class _Marker:
    """Of one table's rows."""

    def __init__(
        self, table: TableRows, attempt: Attempt, ids: Mapping[str, set[int]], key: bytes, updated: Sequence[str]
    ) -> None:
        self._table, self._clock, self._ids, self._key, self._updated = table, attempt.clock, ids, key, set(updated)
        self._origins = origins = attempt.origins.get(table.oid, Origins())
        others = {_TRANSACTION, *attempt.origins} - {table.oid}
        self._sources = {name: _referenced(oids, attempt) for name, oids in origins.references.items()}
        """The tables whose new ids a column can hold."""
        for name in table.columns:
            if origins.is_by_code or _NAMED_LIKE_AN_ID.fullmatch(name):
                self._sources.setdefault(name, others)
        numbers = {name for name, kind in zip(table.columns, table.types, strict=True) if _NUMBER_TYPE.fullmatch(kind)}
        self._counters = numbers.difference(table.key, origins.references) if origins.has_counters else set()

    def mark(self, change: Change) -> Mark:
        origins, before, after = self._origins, change.before, change.after or {}
        parts, identity, compared = list[Part](), list[str | None](), after.keys() - origins.derived - origins.generated
        if before is not None:
            # Others move a counter too, so it cannot tell which row this is.
            moving = self._updated if after and origins.has_counters else ()
            identity = [before[name] for name in self._table.key or before if self._table.key or name not in moving]
            compared = (compared | after.keys() & self._table.key) & self._updated.union(_changed(change))
        values = [(name, self._without_parts(name, after[name], before, parts)) for name in sorted(compared)]
        return Mark(self._digest((change.operation, identity)), self._digest(values), parts)

    def _digest(self, content: object) -> bytes:
        return blake2b(ascii(content).encode(), digest_size=16, key=self._key).digest()

    def _without_parts(
        self, name: str, value: str | None, before: Mapping[str, str | None] | None, parts: list[Part]
    ) -> list[str] | None:
        """The text between the parts, which it adds to `parts`."""
        if value is None:
            return None
        pattern = _PARTS_AND_INTEGERS if name in self._sources else _PARTS
        if before is not None and name in self._counters:
            old, new = number_in(before.get(name) or "0"), number_in(value)
            step = None if old is None or new is None else new - old
            parts.append(replace(self._part(name, 0, value, pattern.fullmatch(value)), step=step))
            return ["", ""]
        if name in self._origins.references or self._is_generated(name, value):
            parts.append(self._part(name, 0, value, pattern.fullmatch(value)))
            return ["", ""]
        between, end = [], 0
        for place, match in zip(range(_MAX_PARTS), pattern.finditer(value), strict=False):
            parts.append(self._part(name, place, match[0], match))
            between.append(value[end : match.start()])
            end = match.end()
        return [*between, value[end:]]

    def _is_generated(self, name: str, text: str) -> bool:
        """A small number can equal a new id by chance, so it counts only in a column that could refer to one."""
        return not self._sources.get(name, set()).isdisjoint(self._ids.get(text, ()))

    def _part(self, name: str, place: int, text: str, match: re.Match[str] | None) -> Part:
        is_generated = text in self._ids if match and match["uuid"] else self._is_generated(name, text)
        return Part((name, place), self._digest(text), is_generated, _offset(match, self._clock) if match else None)


def _offset(match: re.Match[str], clock: float) -> float | None:
    if epoch := match["epoch"]:
        offset = float(epoch) / 10.0 ** (len(epoch.partition(".")[0]) - 10) - clock
        return offset if abs(offset) < _DAY else None  # or it may be any number
    if not (match["time"] or match["day"]):
        return None
    try:
        moment = datetime.fromisoformat(match[0] if match["date"] or match["day"] else f"1970-01-01 {match[0]}")
    except ValueError:
        return None
    offset = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() - clock
    if match["day"]:
        return offset + clock % _DAY
    return offset if match["date"] else offset % _DAY


def difference(shown: TableMarks | None, retried: TableMarks) -> str:
    """What the retry has that was not shown: `rows`, `values`, or nothing."""
    old, new = shown.marks if shown else [], retried.marks
    if not Counter(mark.row for mark in new) <= Counter(mark.row for mark in old):
        return "rows"
    by_row = {mark.row: mark for mark in old}
    new = [_with_counters_of(by_row[mark.row], mark) for mark in new]
    only_old, only_new = _only_in(old, new), _only_in(new, old)
    offsets = defaultdict[tuple[str, int], list[float]](list)
    for offset, place in sorted((part.offset, part.place) for part in only_old if part.offset is not None):
        offsets[place].append(offset)
    excused = {(part.place, part.digest) for part in only_old if part.is_generated or part.offset is not None}
    excused |= {(p.place, p.digest) for p in only_new if p.is_generated or _is_near(p.offset, offsets[p.place])}
    return "" if Counter(_comparable(new, excused)) <= Counter(_comparable(old, excused)) else "values"


def _with_counters_of(shown: Mark, mark: Mark) -> Mark:
    """A counter that moves the same way and no further than it did counts as the same."""
    steps = {part.place: part for part in shown.parts if part.step}
    if not steps:
        return mark

    def same(part: Part) -> Part:
        was = steps.get(part.place)
        return was if was and was.step and part.step is not None and 0 <= part.step / was.step <= 1 else part

    return replace(mark, parts=list(map(same, mark.parts)))


def _only_in(marks: Sequence[Mark], others: Sequence[Mark]) -> list[Part]:
    known = {(part.place, part.digest) for mark in others for part in mark.parts}
    return [part for mark in marks for part in mark.parts if (part.place, part.digest) not in known]


def _is_near(offset: float | None, offsets: Sequence[float]) -> bool:
    if offset is None:
        return False
    at = bisect_left(offsets, offset - _SLACK_SECONDS)
    return at < len(offsets) and offsets[at] <= offset + _SLACK_SECONDS


def _comparable(marks: Sequence[Mark], excused: set[tuple[tuple[str, int], bytes]]) -> Iterator[tuple[bytes, ...]]:
    for mark in marks:
        yield mark.row, mark.values, *(b"" if (p.place, p.digest) in excused else p.digest for p in mark.parts)
