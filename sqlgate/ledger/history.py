"""All chains as one stream of statements with their outcomes, and events."""

import heapq
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from operator import attrgetter
from pathlib import Path
from typing import Protocol

from sqlgate.ledger.layout import Layout
from sqlgate.ledger.lookup import Lines, lines_for
from sqlgate.ledger.operations import has_operation
from sqlgate.ledger.outcomes import Outcomes
from sqlgate.ledger.proof import Proof, ProvingReader
from sqlgate.ledger.reader import ChainReader, Place
from sqlgate.ledger.records import Details, Event, Statement, each_run
from sqlgate.ledger.rows import EventRow, Row, StatementRow, event_row, statement_row

POLL_SECONDS = 0.2
MAX_UNDECIDED = 10_000  # statements that `follow` keeps back; beyond, the oldest is shown as unknown
_FOUND = ("", "")
_time = attrgetter("time")


@dataclass(frozen=True)
class ColumnFilter:
    """A column, in the tables whose schema and name `is_table` accepts."""

    text: str
    name: str
    is_table: Callable[[str, str], bool]
    may_begin_with: Callable[[str], bool]
    """Whether the `schema.name` of such a table may begin with this text."""
    on_unrecorded: Callable[[], None] = lambda: None
    """Called for each statement whose record lacks columns, since leaving one out proves nothing."""
    seen: set[tuple[str, str]] = field(default_factory=set, compare=False)
    """The tables and columns of the statements that were looked at, as far as they can explain an empty result."""

    def __str__(self) -> str:
        return self.text

    def matches(self, row: StatementRow) -> bool:
        if row.columns_read is None or row.columns_written is None:
            self.on_unrecorded()
            if is_named := any(map(self._covers, (*row.tables, *row.delta))):
                self.seen.add(_FOUND)
            return is_named
        used = (*row.columns_read.items(), *row.columns_written.items())
        if any(self.name in columns and self._covers(table) for table, columns in used):
            self.seen.add(_FOUND)
            return True
        if _FOUND not in self.seen:
            self.seen.update((table, column) for table, columns in used for column in columns)
        return False

    def alternatives(self) -> list[str] | None:
        """If nothing has matched: the columns that were seen in its table, or else the tables that had this column."""
        if _FOUND in self.seen:
            return None
        near = [seen for seen in self.seen if self._covers(seen[0])] or [s for s in self.seen if s[1] == self.name]
        return sorted(map(".".join, near))

    def _covers(self, table: str) -> bool:
        if table.endswith("*") and self.may_begin_with(table[:-1]):  # many partitions, recorded as one
            return True
        # Either part of a recorded name may have a dot of its own.
        return any(self.is_table(table[:at], table[at + 1 :]) for at, letter in enumerate(table) if letter == ".")


class TableFilter(Protocol):
    def matches(self, full_name: str) -> bool: ...


class RowFilter(Protocol):
    """A row of a table. What a transaction changed is not in its records, but in the kept rows."""

    def matches(self, row: Row) -> bool: ...


@dataclass(frozen=True)
class Filter:
    """Every field that is set must match."""

    since: int = 0  # microseconds since the epoch, inclusive
    until: int = 2**62  # exclusive
    agent: str | None = None
    claims: tuple[tuple[str, str], ...] = ()
    connection: str | None = None
    record: str | None = None
    table: TableFilter | None = None
    outcomes: tuple[str, ...] = ()
    rule: str | None = None
    text: str | None = None
    events: bool = False
    column: ColumnFilter | None = None
    row: RowFilter | None = None
    operation: str | None = None

    def admits(self, record: Statement | Event) -> bool:
        """As far as the record alone can tell."""
        return (
            self.since <= record.at < self.until
            and self.agent in (None, record.agent)
            and self.connection in (None, record.connection)
            and (self.events or isinstance(record, Statement) or bool(self.row and record.kept))
            and (not self.claims or _claims_of(record).items() >= set(self.claims))
        )

    @property
    def looks_at_rows(self) -> bool:
        """Otherwise every row matches."""
        asked = self.outcomes, self.rule, self.table, self.operation, self.text, self.column, self.row
        return self.record is not None or any(asked)

    def matches(self, row: Row) -> bool:
        if isinstance(row, EventRow):
            return (
                not (self.table or self.column or self.outcomes or self.rule or self.operation)
                and self.record in (None, row.id)
                and (not self.text or _mentions(self.text, row.event, *row.facts.values()))
                and (not self.row or self.row.matches(row))
            )
        return (
            self.record in (None, row.id, row.id.partition(".")[0], row.verdict)
            and (not self.outcomes or row.outcome in self.outcomes)
            and (not self.rule or fnmatchcase(row.rule, self.rule))
            and (not self.table or any(map(self._is_table, (*row.tables, *row.delta))))
            and (not self.operation or has_operation(row, self.operation, self._is_table))
            and (not self.text or _mentions(self.text, row.sql, row.reason, *filter(None, row.parameters)))
            and (not self.column or self.column.matches(row))
            and (not self.row or self.row.matches(row))
        )

    def _is_table(self, name: str) -> bool:
        return not self.table or self.table.matches(name)


def _claims_of(record: Statement | Event) -> dict[str, str]:
    return (record.claims if isinstance(record, Statement) else (record.facts or {}).get("claims")) or {}


def _mentions(text: str, *values: object) -> bool:
    return any(text.casefold() in str(value).casefold() for value in values)


class ChainHistory:
    """The rows of one chain from a segment or a place on, or of just some of its lines from there."""

    def __init__(self, reader: ChainReader, start: int | Place, wanted: Filter, lines: Lines | None = None) -> None:
        self._reader, self._wanted, self._looks_at_rows = reader, wanted, wanted.looks_at_rows
        self._lines = lines or self._reader.lines(start)
        self._outcomes = Outcomes(self._reader, start)
        if isinstance(start, Place):
            self._reader.skip_details_before(start)
        self._undecided: deque[tuple[Statement, Details | None]] = deque()
        self._seq = 0

    def close(self) -> None:
        self._lines.close()
        self._outcomes.close()

    def rows(
        self, before: int | None = None, hold: bool = False, on_segment: Callable[[], None] = lambda: None
    ) -> Iterator[Row]:
        """Up to the chain's present end, or segment `before`. With `hold`, only once an outcome is final."""
        reader, wanted = self._reader, self._wanted
        for _ in range(len(self._undecided)):
            yield from self._statement(*self._undecided.popleft(), hold)
        for line in self._lines:
            if line is None:
                break
            segment, self._seq, _ = line
            if segment == before:
                break
            record = reader.decode(line)
            if record.seq == segment:
                if record.at >= wanted.until and not reader.returns_before(wanted.until, segment):
                    break
                on_segment()
            if isinstance(record, (Statement, Event)) and wanted.admits(record):
                details = reader.details(segment, record)
                if isinstance(record, Statement):
                    yield from self._statement(record, details, hold)
                elif wanted.matches(row := event_row(reader.chain, record, details)):
                    yield row
        if hold and not self._undecided:
            self._outcomes.forget(self._seq)

    def _statement(self, statement: Statement, details: Details | None, hold: bool) -> Iterable[Row]:
        fate = self._outcomes.of(statement)
        if hold and not fate.final:
            self._undecided.append((statement, details))
            is_full = len(self._undecided) > MAX_UNDECIDED
            return self._statement(*self._undecided.popleft(), hold=False) if is_full else ()
        chain = self._reader.chain
        self._reader.rests_on(statement, (fate.result, fate.verdict, fate.end))
        rows: Iterable[Row]
        if statement.repeats or (details and details.repeats):
            rows = (statement_row(chain, statement, its, fate, run) for run, its in each_run(statement, details))
        else:
            rows = (statement_row(chain, statement, details, fate),)
        return filter(self._wanted.matches, rows) if self._looks_at_rows else rows


def _reader(layout: Layout, chain: str, proof: Proof | None) -> ChainReader:
    return ProvingReader(layout, chain, proof) if proof else ChainReader(layout, chain)


def history(
    state_dir: Path, wanted: Filter, on_segment: Callable[[], None] = lambda: None, proof: Proof | None = None
) -> Iterator[Row]:
    """In time order. What lies before the filter's window, or away from its record, is not read.

    Damage raises, unless there is a `proof` to note it in, with the rows that are unproven.
    """
    layout = Layout(state_dir)
    with ExitStack() as stack:
        streams = []
        for chain, segments in layout.segments().items():
            reader = _reader(layout, chain, proof)
            if wanted.record is None:
                found = ChainHistory(reader, reader.place_at(wanted.since) if wanted.since else segments[0], wanted)
            elif near := lines_for(reader, wanted.record):
                found = ChainHistory(reader, near[0], wanted, near[1])
            else:
                continue
            streams.append(stack.enter_context(closing(found)).rows(on_segment=on_segment))
        yield from heapq.merge(*streams, key=_time)


def transaction_rows(state_dir: Path, record_id: str, proof: Proof) -> Iterator[Row]:
    """All statements of the transaction that a record belongs to; or the statement or event alone, if it has none."""
    layout, chain = Layout(state_dir), record_id.rpartition(":")[0]
    reader = ProvingReader(layout, chain, proof)
    if chain in layout.segments() and (near := lines_for(reader, record_id, whole=True)):
        with closing(ChainHistory(reader, near[0], Filter(events=True), near[1])) as found:
            yield from found.rows()


def tail(state_dir: Path, wanted: Filter, count: int, follow: bool, proof: Proof | None = None) -> Iterator[Row]:
    """The last rows; with `follow`, then each new one as soon as its outcome is final."""
    if wanted.record and not follow:
        yield from deque(history(state_dir, wanted, proof=proof), count)
        return
    layout = Layout(state_dir)
    with ExitStack() as stack:
        live: dict[str, ChainHistory] = {}

        def begin(chain: str, segment: int) -> ChainHistory:
            live[chain] = stack.enter_context(closing(ChainHistory(_reader(layout, chain, proof), segment, wanted)))
            return live[chain]

        latest: list[Row] = []
        for chain, segments in layout.segments().items():
            rows = deque(begin(chain, segments[-1]).rows(hold=follow), count)
            oldest = _reader(layout, chain, proof).segment_at(wanted.since) if wanted.since else segments[0]
            while len(rows) < count and segments[-1] > max(oldest, segments[0]):
                before = segments.pop()
                with closing(ChainHistory(_reader(layout, chain, proof), segments[-1], wanted)) as earlier:
                    rows.extendleft(reversed(deque(earlier.rows(before), count - len(rows))))
            latest += rows
        yield from deque(sorted(latest, key=_time), count)
        while follow:
            time.sleep(POLL_SECONDS)
            for chain, segments in layout.segments().items():
                if chain not in live:
                    begin(chain, segments[0])
            yield from heapq.merge(*(chain.rows(hold=True) for chain in live.values()), key=_time)
