"""The ledger search, with the filters of `sqlgate ledger show`, a page at a time."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from threading import Semaphore
from typing import Any, Final, NamedTuple

from sqlgate.console.listing import Entry
from sqlgate.errors import SqlgateError
from sqlgate.ledger.history import Filter, history, tail
from sqlgate.ledger.operations import OPERATIONS
from sqlgate.ledger.proof import Proof
from sqlgate.ledger.rows import EPOCH, MICROSECOND
from sqlgate.policy.fields import unknown
from sqlgate.policy.names import TableSearch

PAGE_SIZE: Final = 100
_TEXT_FIELDS: Final = ("agent", "table", "rule", "text", "record", "operation")
_CURSOR: Final = re.compile(r"([0-9]{1,17})-([0-9]{1,5})")
# A search can read the whole ledger, and must leave threads free for a freeze.
_searches: Final = Semaphore(2)


class Page(NamedTuple):
    entries: list[Entry]
    cursor: str
    """Of the next page, if there is one: the time of this page's last row, and how many of that time have been listed.

    Unlike a page number, it stays true while the ledger grows.
    """


def search(state_dir: Path, query: Mapping[str, str], proof: Proof) -> Page:
    """From `since` onwards or, without it, from the newest backwards."""
    wanted, (at, listed) = _filter(query), _cursor(query.get("cursor", ""))
    count = listed + PAGE_SIZE + 1
    with turn():
        if wanted.since:
            found = list(islice(history(state_dir, replace(wanted, since=at or wanted.since), proof=proof), count))
        else:
            found = list(tail(state_dir, replace(wanted, until=at + 1) if at else wanted, count, False, proof))[::-1]
    entries = [Entry().add(row, proof) for row in found[listed : count - 1]]
    if len(found) < count:
        return Page(entries, "")
    last = entries[-1].time
    return Page(entries, f"{moment(last)}-{sum(row.time == last for row in found[:-1])}")


@contextmanager
def turn() -> Iterator[None]:
    if not _searches.acquire(blocking=False):
        raise SqlgateError("other searches are still running: try again, with a start time")
    try:
        yield
    finally:
        _searches.release()


def _filter(query: Mapping[str, str]) -> Filter:
    given: dict[str, Any] = {name: text for name in _TEXT_FIELDS if (text := query.get(name, "").strip())}
    if "operation" in given and given["operation"] not in OPERATIONS:
        raise SqlgateError(unknown("operation", given["operation"], OPERATIONS))
    if "table" in given:
        given["table"] = TableSearch(given["table"])
    given |= {name: moment(query[name]) for name in ("since", "until") if query.get(name)}
    outcomes = (query["outcome"],) if query.get("outcome") else ()
    return Filter(**given, outcomes=outcomes, events=bool(query.get("events")))


def _cursor(text: str) -> tuple[int, int]:
    if not (parts := _CURSOR.fullmatch(text or "0-0")):
        raise SqlgateError("this link to a page of results is damaged: search again")
    return int(parts[1]), int(parts[2])


def moment(text: str) -> int:
    try:
        parsed = datetime.fromisoformat(text)
    except ValueError:
        raise SqlgateError(f"expected a time such as 2026-03-01T14:00, not {text!r}") from None
    return (parsed.replace(tzinfo=parsed.tzinfo or UTC) - EPOCH) // MICROSECOND
