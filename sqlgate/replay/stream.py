"""All chains as one stream of records with their details, in time order."""

import heapq
import itertools
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Final

import msgspec

from sqlgate.integrity.delta import Delta, Table
from sqlgate.integrity.snapshot import Counts
from sqlgate.integrity.values import RowFacts
from sqlgate.ledger.layout import Layout
from sqlgate.ledger.outcomes import Fate, Outcomes
from sqlgate.ledger.reader import ChainReader
from sqlgate.ledger.records import CopyData, Details, End, Event, Outcome, Result, Statement, Verdict, each_run
from sqlgate.ledger.rows import StatementRow, statement_row
from sqlgate.replay.selection import OnSegment, Selection

_MAX_OPEN_RESULTS: Final = 10_000
_NOTHING: Final[Mapping[str, Any]] = {}
_EVENT: Final = b'{"kind":"event"'


class StatementEntry:
    """A statement, at the point where it ended."""

    earlier = 0, 0
    """The rows and bytes that its cursor or portal had already returned."""
    resumes = False
    """It only fetches more from a suspended portal."""

    def __init__(self, chain: str, record: Statement, details: Details | None, fate: Fate, run: int = 0) -> None:
        self.chain, self.record, self.details, self.fate = chain, record, details, fate
        self.run = run
        """Which of its record's."""
        self.ending: Statement | Result = fate.result or record
        self.succeeded = self.ending.outcome in ("read", "pending")
        self.notes: Mapping[str, Any] = (details and details.content) or _NOTHING
        self.hints: Mapping[str, Any] = self.notes.get("replay", _NOTHING)
        """What judging it again takes, and its text does not tell."""
        self.runs: str | None = self.notes.get("runs")
        """The text of what an EXECUTE or a FETCH named."""

    @cached_property
    def row(self) -> StatementRow:
        return statement_row(self.chain, self.record, self.details, self.fate, self.run)

    def is_among(self, wanted: Selection) -> bool:
        return wanted.admits(self.record) and wanted.matches(self.row)

    @property
    def was_executed(self) -> bool:
        """False if it failed at Parse or Bind, before the gate looked at the clock or spent its rate."""
        return bool(self.notes.get("ran", True)) and self.ending.rule != "syntax"

    @property
    def is_cut(self) -> bool:
        """It came in a flood of refusals, so only the start of its text was kept."""
        return "cut" in self.notes


@dataclass
class VerdictEntry:
    """A verdict of gate 2, and what became of its transaction."""

    chain: str
    record: Verdict
    details: Details | None
    outcome: Outcome

    @cached_property
    def delta(self) -> Delta | None:
        if self.details is None:
            return None
        content = self.details.content
        rows, excused = (
            {
                Table(tuple((schema, name) for schema, name in lineage), shown_as): Counts(*counts)
                for (lineage, shown_as), counts in listed
            }
            for listed in (content["rows"], content.get("excused", ()))
        )
        asked = frozenset(((schema, name), operation) for (schema, name), operation in content["asked"])
        return Delta(rows, asked, self.record.changes, content["lower_bound"], excused=excused)

    @property
    def row_facts(self) -> RowFacts | None:
        facts = self.details.content.get("values") if self.details else None
        return None if facts is None else msgspec.convert(facts, RowFacts)


@dataclass
class EventEntry:
    chain: str
    record: Event | End | CopyData
    details: Details | None


Entry = StatementEntry | VerdictEntry | EventEntry


def entries(state_dir: Path, on_segment: OnSegment = lambda: None, since: int = 0) -> Iterator[Entry]:
    """Of the segments that end before `since`, only the events, which hold the context of what follows."""
    layout, chains = Layout(state_dir), []
    for chain, segments in layout.segments().items():
        reader = ChainReader(layout, chain)
        first = reader.segment_at(since) if since > 0 else segments[0]
        chains.append(itertools.chain(_events(reader, segments[0], first), _chain(reader, first, on_segment)))
    return heapq.merge(*chains, key=moment)


def moment(entry: Entry) -> int:
    return (entry.ending if isinstance(entry, StatementEntry) else entry.record).at


def _events(reader: ChainReader, first: int, before: int) -> Iterator[Entry]:
    with closing(reader.lines(first)) as lines:
        for line in iter(lines.__next__, None):
            if line[0] >= before:
                break
            if line[2].startswith(_EVENT) and isinstance(record := reader.decode(line), Event):
                yield EventEntry(reader.chain, record, reader.details(line[0], record))


def _chain(reader: ChainReader, first: int, on_segment: OnSegment) -> Iterator[Entry]:
    running: dict[int, StatementEntry] = {}
    totals = _Totals()
    with closing(Outcomes(reader, first)) as outcomes, closing(reader.lines(first)) as lines:
        for line in iter(lines.__next__, None):
            segment, record = line[0], reader.decode(line)
            if record.seq == segment:
                on_segment()
            details = reader.details(segment, record)
            if isinstance(record, Statement):
                if (fate := outcomes.of(record)).result:
                    running[record.seq] = StatementEntry(reader.chain, record, details, fate)
                elif not (record.repeats or (details and details.repeats)):
                    yield totals.added(StatementEntry(reader.chain, record, details, fate))
                else:
                    for run, its in each_run(record, details):
                        yield totals.added(StatementEntry(reader.chain, record, its, fate, run))
            elif isinstance(record, Result) and record.statement in running:
                yield totals.added(running.pop(record.statement))
            elif isinstance(record, Verdict):
                outcome = outcomes.of_transaction(record).outcome if record.allowed else "rolled_back"
                yield VerdictEntry(reader.chain, record, details, outcome)
            elif isinstance(record, (Event, End, CopyData)):
                yield EventEntry(reader.chain, record, details)


class _Totals:
    """A read threshold holds for a cursor's or a portal's fetches together."""

    def __init__(self) -> None:
        self._open: dict[tuple[str, int, int], tuple[int, int]] = {}

    def added(self, entry: StatementEntry) -> StatementEntry:
        if entry.details is None:
            return entry
        ending, connection = entry.ending, entry.record.connection
        is_fetch = entry.runs is not None and entry.record.sql.upper().startswith(("FETCH", "MOVE"))
        is_declare = ending.tag == "DECLARE CURSOR"
        if ending.tag and not (is_fetch or self._open):
            return entry
        if is_fetch or is_declare:  # a cursor can outlive its transaction
            key = connection, 0, hash(entry.runs if is_fetch else entry.details.sql)
        else:
            key = connection, entry.record.transaction, hash((entry.details.sql, entry.details.bound))
        earlier = self._open.pop(key, None)
        if earlier and not is_declare:
            entry.earlier, entry.resumes = earlier, not is_fetch
        if entry.succeeded and (is_fetch or (ending.rows and not ending.tag)):
            self._open[key] = entry.earlier[0] + ending.rows, entry.earlier[1] + ending.size
            if len(self._open) > _MAX_OPEN_RESULTS:
                del self._open[next(iter(self._open))]
        return entry
