"""Works out how a statement ended from the records that follow it.

A second reader runs ahead, only as far as a question needs.
"""

from dataclasses import dataclass
from itertools import islice
from typing import TypeVar

from sqlgate.ledger.read_ahead import ReadAhead
from sqlgate.ledger.reader import ChainReader, Place
from sqlgate.ledger.records import End, Event, Outcome, Record, Result, Statement, Verdict

_R = TypeVar("_R", bound=Record)
_NEVER = 2**62
_STRIDE = 500  # lines read ahead at a time
_IRRELEVANT = (b'{"kind":"statement"', b'{"kind":"checkpoint"', b'{"kind":"copy"')


@dataclass(slots=True)
class Fate:
    outcome: Outcome
    final: bool = True  # else a later record may still change it
    result: Result | None = None
    verdict: Verdict | None = None
    end: End | None = None


def _key(record: Record) -> str | None:
    match record:
        case Result():
            return f"result {record.statement}"
        case Verdict():
            return f"{'allowed' if record.allowed else 'refused'} {record.transaction} {record.connection}"
        case End():
            return f"end {record.transaction} {record.connection}"
        case Event(event="logout"):
            return f"logout {record.connection}"
        case Event(event="start"):
            return "start"
    return None


class Outcomes:
    """Answers for the records of one chain from a segment or a place on."""

    def __init__(self, reader: ChainReader, start: int | Place) -> None:
        self._reader = reader
        self._ahead = reader.lines(start)
        self._read_to = 0
        self._index = ReadAhead()

    def close(self) -> None:
        self._ahead.close()
        self._index.close()

    def forget(self, before: int) -> None:
        self._index.forget(before)

    def of(self, statement: Statement) -> Fate:
        outcome, result = statement.outcome, None
        if outcome is None:
            while not (result := self._first(Result, f"result {statement.seq}", statement.seq)):
                if self._has_died(statement):
                    break
                if not self._read_ahead():
                    return Fate("unknown", final=False)
            outcome = result.outcome if result else "pending" if statement.transaction else "unknown"
        if outcome == "rolled_back" or outcome == "held":
            return Fate(outcome, result=result, verdict=self._refusal(statement, (result or statement).seq))
        if outcome != "pending":
            return Fate(outcome, True, result)
        fate = self.of_transaction(statement)
        fate.result = result
        return fate

    def of_transaction(self, record: Statement | Verdict) -> Fate:
        """What became of the work that a transaction had done by this record."""
        name = f"{record.transaction} {record.connection}"
        self._read_through(record.seq)
        while True:
            restart = self._first(Event, "start", record.seq)
            run_end = restart.seq if restart else _NEVER
            end = self._first(End, f"end {name}", record.seq)
            if end and end.seq > run_end and not end.recovered:
                end = None  # a later run's connection of the same name
            began = self._last(End, f"end {name}", 0, record.seq)
            since = end.after if end and end.after else began.seq if began and not began.after else 0
            until = min(run_end, end.seq) if end else run_end
            allowed = self._last(Verdict, f"allowed {name}", since, until)
            verdict = self._last(Verdict, f"refused {name}", allowed.seq if allowed else since, until) or allowed
            if end:
                return Fate(end.outcome, verdict=verdict, end=end)
            if not allowed and self._has_died(record):
                return Fate("rolled_back", verdict=verdict)
            if not self._read_ahead():
                return Fate("unknown", final=False, verdict=verdict)

    def _refusal(self, statement: Statement, ended: int) -> Verdict | None:
        """The verdict that a statement was refused under as it ran, such as a COMMIT."""
        name = f"{statement.transaction} {statement.connection}"
        self._read_through(ended)
        earlier = self._last(End, f"end {name}", 0, statement.seq)
        return self._last(Verdict, f"refused {name}", earlier.seq if earlier else 0, ended)

    def _read_through(self, seq: int) -> None:
        while self._read_to < seq and self._read_ahead():
            pass

    def _has_died(self, record: Statement | Verdict) -> bool:
        first = self._index.first
        return bool(first(f"logout {record.connection}", record.seq) or first("start", record.seq))

    def _first(self, kind: type[_R], key: str, seq: int) -> _R | None:
        record = self._index.first(key, seq)
        return record if isinstance(record, kind) else None

    def _last(self, kind: type[_R], key: str, since: int, until: int) -> _R | None:
        record = self._index.last(key, since, until)
        return record if isinstance(record, kind) else None

    def _read_ahead(self) -> bool:
        has_read = False
        for line in islice(self._ahead, _STRIDE):
            if line is None:
                break
            has_read, (_, self._read_to, text) = True, line
            if not text.startswith(_IRRELEVANT):
                record = self._reader.decode(line)
                if key := _key(record):
                    self._index.add(key, record, text)
        return has_read
