"""Ledger rows as the pages list them: short, marked if unproven, and one entry for each transaction."""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Final

from msgspec import structs

from sqlgate.console.rendering import LONGEST, clip
from sqlgate.ledger.operations import is_transaction_control
from sqlgate.ledger.proof import Proof
from sqlgate.ledger.rows import EventRow, Row, StatementRow
from sqlgate.sql.abridging import abridged

_MAX_PARAMETERS: Final = 20
_MAX_STATEMENTS: Final = 5
_LONGEST_SCANNED: Final = 1 << 20
_REMEMBERED: Final = 50_000
_SHARED_OUTCOMES: Final = frozenset({"committed", "rolled_back", "held", "unknown"})


def is_refusal(row: StatementRow) -> bool:
    return row.outcome in ("denied", "held") or (row.outcome == "rolled_back" and bool(row.reason))


def is_change(row: StatementRow) -> bool:
    """By what was measured, since a statement that calls a function names no table."""
    return row.outcome in ("committed", "unknown") and bool(row.delta or row.changes)


def decision_of(row: Row) -> Hashable:
    """The same for all statements that one verdict committed or refused."""
    if isinstance(row, StatementRow) and row.transaction and row.outcome in _SHARED_OUTCOMES:
        return row.connection, row.transaction, row.outcome, row.rule, row.verdict
    return row.id


def short_sql(row: StatementRow) -> str:
    # In a flood, the ledger keeps only the start of a refused text, which may all be comment.
    is_unfit = len(row.sql) > _LONGEST_SCANNED or "cut" in row.notes
    return abridged((row.normalized or row.sql[:_LONGEST_SCANNED]) if is_unfit else row.sql, LONGEST)


def _shortened(row: Row) -> Row:
    """Without the parts that can run to megabytes."""
    if isinstance(row, EventRow):
        return structs.replace(row, content=None)
    parameters = [value and clip(value, 200) for value in row.parameters[:_MAX_PARAMETERS]]
    if left_out := len(row.parameters) - len(parameters):
        parameters.append(f"… ({left_out:,} more parameters)")
    notes = {key: clip(str(value), 500) for key, value in row.notes.items()}
    return structs.replace(row, sql=short_sql(row), normalized="", parameters=parameters, notes=notes)


@dataclass(slots=True)
class Entry:
    """An event, a statement, or the statements of one transaction without their BEGIN and COMMIT."""

    rows: list[Row] = field(default_factory=list)
    left_out: int = 0
    returned: int = 0
    is_unproven: bool = False
    _is_placeholder: bool = True

    def add(self, row: Row, proof: Proof) -> "Entry":
        self.is_unproven |= proof.is_unproven(row.id)
        is_control = isinstance(row, StatementRow) and is_transaction_control(row)
        self.returned += getattr(row, "rows", 0)
        if self._is_placeholder:
            self.rows, self._is_placeholder = [_shortened(row)], is_control
        elif not is_control and len(self.rows) < _MAX_STATEMENTS:
            self.rows.append(_shortened(row))
        else:
            self.left_out += not is_control
        return self

    @property
    def time(self) -> str:
        return self.rows[0].time


class Seen:
    """Remembers the latest keys, for counting once what every statement of a transaction carries."""

    def __init__(self) -> None:
        self._keys: OrderedDict[Hashable, None] = OrderedDict()

    def is_new(self, key: Hashable) -> bool:
        if key in self._keys:
            return False
        self._keys[key] = None
        if len(self._keys) > _REMEMBERED:
            self._keys.popitem(last=False)
        return True


class Listing:
    """The first and the latest entries of a kind, so that a flood cannot fill the list."""

    def __init__(self, proof: Proof, *, first: int, latest: int) -> None:
        self._proof, self._most_first, self._most_latest = proof, first, latest
        self._first: dict[Hashable, Entry] = {}
        self._latest: OrderedDict[Hashable, Entry] = OrderedDict()
        self._seen = Seen()
        self.total = 0

    def add(self, row: Row) -> bool:
        """False for a further statement of a transaction that has been added."""
        key = decision_of(row)
        if is_new := key is row.id or self._seen.is_new(key):
            self.total += 1
            (self._first if len(self._first) < self._most_first else self._latest)[key] = Entry().add(row, self._proof)
            if len(self._latest) > self._most_latest:
                self._latest.popitem(last=False)
        elif entry := self._first.get(key) or self._latest.get(key):
            entry.add(row, self._proof)
        return is_new

    def entries(self) -> list[Entry]:
        return [*self._first.values(), *self._latest.values()]
