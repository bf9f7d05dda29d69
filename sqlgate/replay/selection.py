"""Which recorded statements a replay is about."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from sqlgate.ledger.history import Filter
from sqlgate.ledger.records import Event, Statement

OnSegment = Callable[[], None]


@dataclass(frozen=True)
class Selection(Filter):
    transaction: int | None = None

    @property
    def selects_all(self) -> bool:
        """Of the statements."""
        return replace(self, events=False) == Selection()

    def admits(self, record: Statement | Event) -> bool:
        number = self.transaction
        return Filter.admits(self, record) and (number is None or getattr(record, "transaction", number) == number)
