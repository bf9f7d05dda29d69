"""The ledger search, with the filters of `sqlgate ledger show`."""

from collections.abc import Mapping
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from threading import Semaphore
from typing import Any

from sqlgate.console.summary import shortened
from sqlgate.errors import SqlgateError
from sqlgate.ledger.history import Filter, history, tail
from sqlgate.ledger.rows import EPOCH, MICROSECOND, Row

MAX_FOUND = 100
_TEXT_FIELDS = ("agent", "table", "rule", "text", "record")
# A search can read the whole ledger, and must leave threads free for a freeze.
_searches = Semaphore(2)


def search(state_dir: Path, query: Mapping[str, str]) -> list[Row]:
    """The first matches from `since` on or, without it, the latest ones, newest first."""
    wanted = _filter(query)
    if not _searches.acquire(blocking=False):
        raise SqlgateError("other searches are still running: try again, with a start time")
    try:
        if wanted.since:
            return [shortened(row) for row in islice(history(state_dir, wanted), MAX_FOUND)]
        return [shortened(row) for row in tail(state_dir, wanted, MAX_FOUND, follow=False)][::-1]
    finally:
        _searches.release()


def _filter(query: Mapping[str, str]) -> Filter:
    given: dict[str, Any] = {name: query[name].strip() for name in _TEXT_FIELDS if query.get(name)}
    given |= {name: _moment(query[name]) for name in ("since", "until") if query.get(name)}
    outcomes = (query["outcome"],) if query.get("outcome") else ()
    return Filter(**given, outcomes=outcomes, events=bool(query.get("events")))


def _moment(text: str) -> int:
    try:
        parsed = datetime.fromisoformat(text)
    except ValueError:
        raise SqlgateError(f"expected a time such as 2026-03-01T14:00, not {text!r}") from None
    return (parsed.replace(tzinfo=parsed.tzinfo or UTC) - EPOCH) // MICROSECOND
