"""The rows of a held change: what a reviewer is shown of them, and the marks that bind an approval to them.

They wait in the store, so that any gate can show them and take the retry. What is shown is masked before it goes there.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, islice
from typing import Any, Final, TypeVar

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


@dataclass
class AskedRows:
    """Those of a transaction that needs an approval. Each answer is worked out once."""

    attempt: Attempt
    masks: Masks
    undo: Undo
    schema_changes: Sequence[str]
    _sealed: bytes = field(default=b"", init=False)
    _differences: dict[str, str] = field(default_factory=dict, init=False)
    """By request."""

    @property
    def count(self) -> int:
        return sum(len(table.pairs) for table in self.attempt.rows.tables)

    def preparation(self, store: Store, standing: Grant | None) -> Callable[[], None]:
        """Works out the answers that this request, or a new one, will need. It asks no store, so any thread can."""
        key, theirs = store.secret(_PURPOSE), store.grants.rows(standing.id) if standing else None

        def prepare() -> None:
            if standing is None or ("gaps" in standing.about and self._compared(standing, key, theirs)):
                self._seal(key)

        return prepare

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
        return self._sealed or self._seal(store.secret(_PURPOSE))

    def _seal(self, key: bytes) -> bytes:
        rows, shown, left_out = self.attempt.rows, list[ShownRow](), Counter[str]()
        tables = [table for table in rows.tables if table.full_name not in rows.gaps]
        for table in tables:
            most = _fitting(table, _MAX_SHOWN_ROWS // len(tables), _MAX_SHOWN_BYTES // len(tables))
            shown += islice(TableView(table, self.masks).rows(), most)
            left_out[table.full_name] += len(table.pairs) - most
        content = {"rows": shown, "left_out": dict(+left_out), "tables": marks_of(self.attempt, key, {})}
        self._sealed = Cipher(key, _PURPOSE).seal(msgpack.encode(content))
        return self._sealed

    def not_covered_by(self, request: Grant, store: Store) -> str:
        """Why an approval of that request would not do for these rows. Empty if it would."""
        if request.id in self._differences:
            return self._differences[request.id]
        return self._compared(request, store.secret(_PURPOSE), store.grants.rows(request.id))

    def _compared(self, request: Grant, key: bytes, sealed: bytes | None) -> str:
        why = self._differences[request.id] = self._difference(request, key, _unsealed(key, sealed, _Marks))
        return why

    def _difference(self, request: Grant, key: bytes, shown: _Marks | None) -> str:
        if shown is None:
            return f"the rows of request {request.id} are gone"
        by_counts = request.about["gaps"]
        for name, why in self.attempt.rows.gaps.items():
            if name not in by_counts:
                return f"its rows in {name} cannot be compared with those of request {request.id}, as {why}"
        for name, marks in marks_of(self.attempt, key, shown.tables).items():
            if name not in by_counts and (other := difference(shown.tables.get(name), marks)):
                what = "change other rows" if other == "rows" else "write other values"
                return f"it would {what} in {name} than request {request.id} showed"
        return ""


def shown_rows(store: Store, request: Grant) -> Shown | None:
    """None if it never had any, or has expired or been superseded."""
    sealed = store.grants.rows(request.id) if request.expires > time.time() else None
    return _unsealed(store.secret(_PURPOSE), sealed, Shown)


def caveats(request: Grant, shown: Shown | None) -> Iterator[str]:
    """What a reviewer must know about the limits of what they are shown."""
    if "migration" in request.about:
        yield (
            "An approval lets each statement that needs it commit once. If one has run, it may not reach more objects"
            " than are listed, or change a tenth more rows. If not, its text is approved, for any number of rows."
        )
        return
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


def _unsealed(key: bytes, sealed: bytes | None, kind: type[T]) -> T | None:
    if sealed is None:
        return None
    try:
        return msgpack.decode(Cipher(key, _PURPOSE).unseal(sealed), type=kind)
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
