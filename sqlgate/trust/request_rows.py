"""The rows of a held change: what a reviewer is shown of them, and the marks that bind an approval to them.

They wait in the store, so that any gate can show them and take the retry. What is shown is masked before it goes there.
"""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate, islice
from typing import Any, Final, NamedTuple, TypeVar

from msgspec import Struct, msgpack

from sqlgate.ledger.cipher import Cipher, WrongKey
from sqlgate.policy.undo import Undo
from sqlgate.policy.units import format_duration
from sqlgate.rows.masking import Masks
from sqlgate.rows.model import ChangedRows, TableRows
from sqlgate.rows.showing import ShownRow, TableView
from sqlgate.store.grants import Grant
from sqlgate.store.store import Store
from sqlgate.trust.origins import Origins
from sqlgate.trust.row_marks import Attempt, TableMarks, difference, generated_values, marks_of

T = TypeVar("T")
_MAX_SHOWN_ROWS: Final = 10_000
_MAX_SHOWN_BYTES: Final = 4 << 20
_PURPOSE: Final = "request rows"


class Shown(Struct, gc=False):
    rows: list[ShownRow]
    left_out: dict[str, int]
    """By table."""

    def first(self, most: int) -> "Shown":
        """So many of each table."""
        seen, rows = Counter[str](), []
        for row in self.rows:
            seen[row.table] += 1
            if seen[row.table] <= most:
                rows.append(row)
        return Shown(rows, dict(seen - Counter(row.table for row in rows) + Counter(self.left_out)))


class _Marks(Struct, gc=False):
    tables: dict[str, TableMarks]


class AskedRows(NamedTuple):
    """Those of a transaction that needs an approval."""

    attempt: Attempt
    masks: Masks
    undo: Undo
    schema_changes: Sequence[str]

    def about(self) -> dict[str, Any]:
        """For the request itself, so it holds no value."""
        rows, origins = self.attempt.rows, self.attempt.origins
        can_be_undone, how = _undo(rows, self.undo, self.schema_changes)
        generated = {
            f"{table.full_name}.{name}"
            for table in rows.tables
            for name, _ in generated_values(table, origins.get(table.oid, Origins()))
        }
        return {"can_be_undone": can_be_undone, "undo": how, "gaps": rows.gaps, "generated": sorted(generated)}

    def sealed(self, store: Store) -> bytes:
        """`Shown` and `_Marks` in one, of which each reader decodes its own fields."""
        key, rows = store.secret(_PURPOSE), self.attempt.rows
        tables, shown, left_out = (
            [t for t in rows.tables if t.full_name not in rows.gaps],
            list[ShownRow](),
            Counter[str](),
        )
        for table in tables:
            most = _fitting(table, _MAX_SHOWN_ROWS // len(tables), _MAX_SHOWN_BYTES // len(tables))
            shown += islice(TableView(table, self.masks).rows(), most)
            left_out[table.full_name] += len(table.pairs) - most
        content = {"rows": shown, "left_out": dict(+left_out), "tables": marks_of(self.attempt, key, {})}
        return Cipher(key, _PURPOSE).seal(msgpack.encode(content))

    def not_covered_by(self, request: Grant, store: Store) -> str:
        """Why an approval of that request would not do for these rows. Empty if it would."""
        if (shown := _unsealed(store, request, _Marks)) is None:
            return f"the rows of request {request.id} are gone"
        by_counts = request.about["gaps"]
        for name, why in self.attempt.rows.gaps.items():
            if name not in by_counts:
                return f"its rows in {name} cannot be compared with those of request {request.id}, as {why}"
        for name, marks in marks_of(self.attempt, store.secret(_PURPOSE), shown.tables).items():
            if name not in by_counts and (other := difference(shown.tables.get(name), marks)):
                what = "change other rows" if other == "rows" else "write other values"
                return f"it would {what} in {name} than request {request.id} showed"
        return ""


def shown_rows(store: Store, request: Grant) -> Shown | None:
    """None if it never had any, or has expired or been superseded."""
    return _unsealed(store, request, Shown) if request.expires > time.time() else None


def caveats(request: Grant, shown: Shown | None) -> Iterator[str]:
    """What a reviewer must know about the limits of what they are shown."""
    if "gaps" not in request.about:
        if request.allowance:
            yield "No rows were recorded with this request, so an approval covers any rows up to the counts."
        return
    if shown is None:
        yield "The rows are no longer kept with this request."
    for table, why in request.about["gaps"].items():
        yield f"The rows of {table} cannot be shown, as {why}. There, an approval covers any rows up to the counts."
    if generated := request.about["generated"]:
        yield f"These get new values when it runs again: {', '.join(generated)}."


def _unsealed(store: Store, request: Grant, kind: type[T]) -> T | None:
    if (sealed := store.grants.rows(request.id)) is None:
        return None
    try:
        return msgpack.decode(Cipher(store.secret(_PURPOSE), _PURPOSE).unseal(sealed), type=kind)
    except WrongKey:
        return None


def _fitting(table: TableRows, rows: int, size: int) -> int:
    sizes = accumulate(len(before or b"") + len(after or b"") for before, after in table.pairs[:rows])
    return sum(total <= size for total in sizes)


def _undo(rows: ChangedRows, undo: Undo, schema_changes: Sequence[str]) -> tuple[bool, str]:
    if undo.keep is None:
        return False, "no: `undo.keep` is off"
    for name, why in rows.gaps.items():
        return False, f"no: not all rows of {name} can be kept, as {why}"
    if schema_changes:
        restored = "; once the schema is put back, `sqlgate undo` can restore the rows" * bool(rows.tables)
        return False, f"no: it changes the schema{restored}"
    return True, f"yes, with `sqlgate undo`, for {format_duration(undo.keep)}"
