"""Gathers from the ledger what each committed transaction ran, and the settings that it began with."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Final, NamedTuple

from sqlgate.admission.verdict import Admission
from sqlgate.errors import Refusal
from sqlgate.ledger.records import CopyData, Details, End
from sqlgate.ledger.rows import statement_id
from sqlgate.replay.recorded_context import RecordedContext, RecordedContexts
from sqlgate.replay.recorded_statement import admit
from sqlgate.replay.selection import OnSegment, Selection
from sqlgate.replay.spool import Spool
from sqlgate.replay.stream import EventEntry, StatementEntry, VerdictEntry, entries, moment
from sqlgate.sql import grammar
from sqlgate.sql.facts import Kind

# The copy's transactions and prepared statements are replay's own, and the rest change no data.
_LEFT_OUT: Final = frozenset(
    {Kind.BEGIN, Kind.COMMIT, Kind.ROLLBACK, Kind.SAVEPOINT, Kind.RELEASE, Kind.ROLLBACK_TO, Kind.EMPTY}
    | {Kind.PREPARE, Kind.DEALLOCATE, Kind.SHOW, Kind.NOTIFY, Kind.UNLISTEN, Kind.DISCARD, Kind.CLOSE, Kind.NO_OP}
)
_MAX_SETTINGS: Final = 256


def is_replayed(setting: str) -> bool:
    """Timeouts, transaction modes and the gate's own settings do not decide what a statement changes."""
    return not (setting.endswith("timeout") or "transaction" in setting or setting.startswith("sqlgate."))


class Step(NamedTuple):
    id: str
    details: Details
    runs: str | None
    settings: dict[str, str]
    lasting: str | None
    """If it changes settings for the session: a key, under which a later one replaces it."""


@dataclass
class _Session:
    number: int = 0
    aborted: bool = False
    incomplete: bool = False
    selected: bool = False
    savepoints: list[tuple[str | None, int]] = field(default_factory=list)
    settings: dict[str, Step] = field(default_factory=dict)


class Commit(NamedTuple):
    measured: VerdictEntry
    context: RecordedContext | None
    """None if details that running it takes were pruned."""
    settings: list[Step]
    steps: Iterator[Step]


class Commits:
    def __init__(self, state_dir: Path, wanted: Selection) -> None:
        self._state_dir, self._wanted = state_dir, wanted
        self._at_any_time = replace(wanted, since=0)
        self.contexts = RecordedContexts()
        self._sessions: dict[str, _Session] = {}
        self._steps: Spool[Step] = Spool()
        self._copied: Spool[bytes] = Spool()

    def data(self, step: Step) -> Iterator[bytes]:
        return self._copied.items(step.id)

    def in_order(self, on_segment: OnSegment) -> Iterator[Commit]:
        """By their verdicts. A transaction holds its locks past its verdict, so rivals come later."""
        with closing(self._steps), closing(self._copied):
            for entry in entries(self._state_dir, on_segment):
                if moment(entry) >= self._wanted.until:
                    break
                if isinstance(entry, EventEntry):
                    self._event(entry)
                elif isinstance(entry, StatementEntry):
                    self._statement(entry)
                elif entry.outcome in ("committed", "unknown"):
                    verdict = entry.record
                    session = self._enter(verdict.connection, verdict.transaction)
                    # A transaction goes by the time of its commit, and is run whole.
                    if session.selected and verdict.at >= self._wanted.since:
                        context = None if session.incomplete else self.contexts.of(entry.chain, verdict)
                        context = context if context and context.login.is_whole else None
                        steps = self._steps.items(verdict.connection)
                        yield Commit(entry, context, list(session.settings.values()), steps)

    def _event(self, entry: EventEntry) -> None:
        record = entry.record
        for connection in self.contexts.note(entry):
            self._drop(connection)
            self._sessions.pop(connection, None)
        if isinstance(record, CopyData) and entry.details:
            self._copied.put(statement_id(entry.chain, record.statement), record.seq, entry.details.data)
        elif isinstance(record, End) and not record.after and record.connection in self._sessions:
            self._sessions[record.connection].aborted |= record.outcome not in ("committed", "read")

    def _enter(self, connection: str, number: int) -> _Session:
        session = self._sessions.setdefault(connection, _Session())
        if session.number != number or not number:
            for step in () if session.aborted else self._steps.items(connection):
                if step.lasting is not None:
                    session.settings.pop(step.lasting, None)
                    session.settings[step.lasting] = step
            self._drop(connection)
            kept = dict(list(session.settings.items())[-_MAX_SETTINGS:])
            session = self._sessions[connection] = _Session(number, settings=kept)
        return session

    def _drop(self, connection: str, after: int = 0) -> None:
        for step in self._steps.items(connection, after):
            self._copied.drop(step.id)
        self._steps.drop(connection, after)

    def _statement(self, entry: StatementEntry) -> None:
        record, details = entry.record, entry.details
        session, context = (
            self._enter(record.connection, record.transaction),
            self.contexts.of(entry.chain, record),
        )
        name, lasting = statement_id(entry.chain, record.seq, entry.run), None
        if record.transaction and not session.selected:
            session.selected = entry.is_among(self._at_any_time)
        if not entry.succeeded:
            session.aborted = True
            self._copied.drop(name)
            return
        admission = self._admission(entry, context) if context and details else None
        if admission is None:
            session.incomplete = True
        elif not self._follow(session, entry, admission):
            return
        elif admission.effects.changes_settings and not admission.effects.needs_write:
            lasting = _lasting(admission, details or Details())
        if record.transaction or lasting is not None:
            settings = context.login.settings if context else {}
            step = Step(name, details or Details(), entry.runs, settings, lasting)
            self._steps.put(record.connection, record.seq, step)

    def _admission(self, entry: StatementEntry, context: RecordedContext) -> Admission | None:
        try:
            return admit(self.contexts.stamp(context.agent, context, entry), entry)[0].admission
        except Refusal:
            return Admission(Kind.QUERY)  # the catalog moved while it ran; the copy's judges it again

    def _follow(self, session: _Session, entry: StatementEntry, admission: Admission) -> bool:
        """Keeps track of savepoints. True if the statement is one to run again."""
        kind = admission.kind
        names = [name for name, _ in session.savepoints]
        if kind is Kind.ROLLBACK:
            session.aborted = True
        elif kind is Kind.SAVEPOINT:
            session.savepoints.append((admission.target, entry.record.seq))
        elif kind in (Kind.RELEASE, Kind.ROLLBACK_TO) and admission.target in names:
            index = len(names) - 1 - names[::-1].index(admission.target)
            if kind is Kind.ROLLBACK_TO:
                self._drop(entry.record.connection, session.savepoints[index][1])
                session.aborted, index = False, index + 1
            del session.savepoints[index:]
        if kind is Kind.SET:
            is_mode = admission.options & {"session", "transaction"} or entry.record.sql.upper().startswith("SET TRANS")
            return not is_mode and all(is_replayed(setting.name) for setting in admission.settings)
        # A read may have been left half fetched, or its cursor opened in an earlier transaction.
        partial = not entry.ending.tag or kind in (Kind.DECLARE, Kind.FETCH)
        only_reads = entry.ending.outcome == "read"
        return not (kind in _LEFT_OUT or entry.resumes or (partial and only_reads))


def _lasting(admission: Admission, details: Details) -> str | None:
    if admission.kind is Kind.QUERY:
        is_local = all(_local_flags(grammar.parse(details.sql.encode())))
        return None if is_local else f"{details.sql} {details.bound.hex()}"
    return None if "local" in admission.options else " ".join(s.name for s in admission.settings)


def _local_flags(node: Any) -> Iterator[bool]:
    """For each `set_config` call, whether it is written to last only for the transaction."""
    if isinstance(node, dict):
        if (call := node.get("FuncCall")) and grammar.strings(call["funcname"])[-1] == "set_config":
            yield bool(call["args"][-1].get("A_Const", {}).get("boolval", {}).get("boolval"))
        node = list(node.values())
    if isinstance(node, list):
        for child in node:
            yield from _local_flags(child)
