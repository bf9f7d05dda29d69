"""Which recorded statements a replay is about."""

from collections.abc import Callable
from dataclasses import dataclass

from sqlgate.ledger.history import Filter
from sqlgate.ledger.records import Event, Statement

OnSegment = Callable[[], None]


@dataclass(frozen=True)
class Selection(Filter):
    transaction: int | None = None

    def admits(self, record: Statement | Event) -> bool:
        own = getattr(record, "transaction", self.transaction)
        return super().admits(record) and self.transaction in (None, own)
