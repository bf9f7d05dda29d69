"""The ledger as a story: statements with what they changed, and the events round them."""

import difflib
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Final, NamedTuple

import msgspec

from sqlgate.ledger.history import Filter, history
from sqlgate.ledger.rows import EventRow, Row, StatementRow, timestamp
from sqlgate.replay.selection import OnSegment, Selection

LOOK_BACK: Final = 600_000_000  # microseconds, for what was read just before a window
_CHATTER: Final = ("session", "settings", "own_schema")
_MAX_DIFF_LINES: Final = 40
_MAX_REMEMBERED: Final = 10_000


class Moment(NamedTuple):
    row: Row
    read_before: list[StatementRow]
    """For a change that a filter picked out: what its agent had last read."""


def reads_from(wanted: Selection) -> int:
    """The time from which `timeline` reads the ledger."""
    return max(wanted.since - LOOK_BACK * _picks(wanted), 0)


def _picks(wanted: Selection) -> bool:
    return any(
        (
            wanted.table,
            wanted.column,
            wanted.row,
            wanted.outcomes,
            wanted.operation,
            wanted.rule,
            wanted.text,
            wanted.record,
            wanted.transaction,
        )
    )


def timeline(state_dir: Path, wanted: Selection, reads: int, on_segment: OnSegment) -> Iterator[Moment]:
    picks, since = _picks(wanted), timestamp(wanted.since)
    latest: dict[str, deque[StatementRow]] = defaultdict(lambda: deque(maxlen=reads))
    window = Filter(reads_from(wanted), wanted.until, events=True)
    for row in history(state_dir, window, on_segment):
        if row.time >= since and _is_wanted(row, wanted, picks):
            is_change = picks and isinstance(row, StatementRow) and row.outcome != "read"
            yield Moment(row, list(latest.pop(row.agent, ())) if is_change else [])
        if isinstance(row, StatementRow) and is_read(row):
            latest[row.agent].append(row)


def is_read(row: StatementRow) -> bool:
    return bool(row.tables and (row.outcome == "read" or row.rows))


def _is_wanted(row: Row, wanted: Selection, picks: bool) -> bool:
    if wanted.agent not in (None, row.agent) and row.agent:
        return False
    if wanted.connection not in (None, row.connection) and row.connection:
        return False
    if isinstance(row, StatementRow):
        return wanted.transaction in (None, row.transaction) and wanted.matches(row)
    if wanted.events:
        return True
    # Logins would bury the few statements that a filter leaves; approvals and policy changes explain them.
    return row.event not in _CHATTER and not (picks and row.event in ("login", "logout"))


class Narrator:
    """Words moments. Lines hold agents' text as it is, so the caller escapes them."""

    def __init__(self) -> None:
        self._policy: list[str] | None = None
        self._told: dict[str, str] = {}

    def lines(self, moment: Moment) -> Iterator[str]:
        row = moment.row
        who = f"{row.agent} {row.connection}".strip() or "-"
        if isinstance(row, EventRow):
            what, notes = self._event(row)
        else:
            who += f"/{row.transaction}" if row.transaction else ""
            what, notes = f"{row.outcome}  {_text(row)}", list(self._notes(row))
        yield f"{row.time[:23]}Z  {row.id}  {who}  {what}"
        for read in moment.read_before:
            found = f", found {_pairs(read.found)}" if read.found else ""
            notes.append(f"had read {read.rows} rows at {read.time[11:23]} ({read.id}{found}): {_text(read)}")
        yield from (f"    {note}" for note in notes)

    def _notes(self, row: StatementRow) -> Iterator[str]:
        if row.rows:
            yield f"returned {row.rows} rows, {row.bytes} bytes"
        if row.rule != "allowed":
            yield f"rule {row.rule}: {row.reason}"
        elif row.sqlstate:
            yield f"error {row.sqlstate}"
        if row.verdict and self._told.get(row.connection) != row.verdict:
            if len(self._told) > _MAX_REMEMBERED:
                self._told.clear()
            self._told[row.connection] = row.verdict
            changed = [f"{table} {_pairs(counts)}" for table, counts in row.delta.items()]
            yield f"transaction measured ({row.verdict}): {'; '.join([*changed, *row.changes]) or 'no rows'}"
            if row.grant:
                yield f"spent grant {row.grant}"
        for label, pairs in (("risk", row.risk_factors), ("found", row.found), ("says", row.notes)):
            if pairs and (label != "risk" or row.rule == "risk"):
                yield f"{label}: {_pairs(pairs)}"

    def _event(self, row: EventRow) -> tuple[str, list[str]]:
        facts = {name: value for name, value in row.facts.items() if name != "database"}
        notes = list(facts.pop("changes", ())) if row.event == "schema" else []
        if row.event == "policy" and isinstance(row.content, str):
            earlier, self._policy = self._policy, row.content.splitlines()
            diff = list(difflib.unified_diff(earlier or self._policy, self._policy, lineterm="", n=0))[2:]
            notes = diff[:_MAX_DIFF_LINES] + ["..."] * (len(diff) > _MAX_DIFF_LINES)
        for name in facts.keys() & {"policy", "schema", "permissions"}:
            facts[name] = facts[name][:12]
        return f"{row.event}  {_pairs(facts)}".rstrip(), notes


def _text(row: StatementRow) -> str:
    values = (f"${n} = {'NULL' if value is None else repr(value)}" for n, value in enumerate(row.parameters, 1))
    return row.sql + (f"  [{', '.join(values)}]" if row.parameters else "")


def _pairs(pairs: Mapping[str, object]) -> str:
    return ", ".join(
        f"{name} {value if isinstance(value, str) else msgspec.json.encode(value).decode()}"
        for name, value in pairs.items()
    )
