"""Which transactions an undo is about, and what the ledger says of them and of earlier undos."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, Final, NamedTuple

from sqlgate.errors import SqlgateError
from sqlgate.ledger import operator
from sqlgate.ledger.files import Damage
from sqlgate.ledger.history import Filter, history
from sqlgate.ledger.layout import Layout
from sqlgate.ledger.reader import ChainReader
from sqlgate.ledger.records import Event, Verdict
from sqlgate.ledger.rows import StatementRow
from sqlgate.ledger.verify import verify
from sqlgate.rows import store
from sqlgate.rows.masking import Masks, combined
from sqlgate.rows.model import TableRows
from sqlgate.rows.store import NotKept, Transaction
from sqlgate.undo.database import Database, Refused
from sqlgate.undo.plan import Plan, Source

ACTION: Final = "undo"
_MAX_LOOKUPS: Final = 20
"""For more transactions, reading on through the ledger is quicker than finding each one's statements."""
_MINUTE: Final = 60_000_000
_CLOCK_SLACK: Final = 60 * _MINUTE


class Target(NamedTuple):
    """Some records, or all that an agent committed in a period. Times are microseconds since the epoch."""

    records: Sequence[str] = ()
    agent: str = ""
    since: int = 0
    until: int = 2**62


class CannotUndo(SqlgateError):
    """A finding about the transactions, as opposed to a failure to run."""


def facts_of(transaction: Transaction) -> dict[str, Any]:
    """Empty for an agent's."""
    return transaction.record.facts or {} if isinstance(transaction.record, Event) else {}


class History:
    def __init__(self, state_dir: Path, target: Target) -> None:
        self.state_dir, self._target = state_dir, target
        if target.records:
            self.asked = store.find(state_dir, target.records)
        else:
            self.asked = store.find_since(state_dir, target.agent, target.since, target.until)
        """Oldest first."""
        self.notes: list[str] = []
        self.masks = Masks()
        self.statements: dict[str, list[StatementRow]] = defaultdict(list)
        self._gaps: list[tuple[Transaction, TableRows]] = []
        self._since = min((one.record.at for one in self.asked), default=0)

    def require_its_database(self, database: Database) -> None:
        """A copy has the same rows and OIDs, so this goes by what the server says it is."""
        found, layout = database.identity(), Layout(self.state_dir)
        for chain in {one.chain for one in self.asked}:
            own = [one for one in self.asked if one.chain == chain]
            recorded = (
                {tuple(facts_of(one)["database"]) for one in own}
                if chain == operator.CHAIN
                else _databases(ChainReader(layout, chain), [one.record.seq for one in own])
            )
            if recorded != {found}:
                raise SqlgateError(f"{database.name} is not the database in which the gate committed {own[0].id}")

    def sources(self, database: Database, allow_incomplete: bool) -> list[Source]:
        """Newest first. Takes out of `asked` what has been undone already, or never committed."""
        self._verify()
        layout = Layout(self.state_dir)
        has_own = operator.CHAIN in layout.segments()
        own = store.in_chain(layout, operator.CHAIN, self._since - _CLOCK_SLACK) if has_own else ()
        undos = [one for one in own if facts_of(one).get("action") == ACTION and _has_committed(one, database)]
        finished = _finished(undos)
        self._read_statements()
        self.asked = [one for one in self.asked if self._is_in_effect(one, finished, database)]
        loaded = [(one, self._source(one, allow_incomplete)) for one in self.asked]
        for group, is_unfinished in self._bridges(undos, finished):
            with suppress(NotKept):
                read = [(one, store.read(self.state_dir, one).rows) for one in group]
                loaded += [(one, Source(rows, is_bridge=True, is_unfinished=is_unfinished)) for one, rows in read]
        self.asked = [one for one, source in loaded if source and not source.is_bridge]
        loaded.sort(key=lambda pair: (pair[0].measured_at, pair[0].record.at), reverse=True)
        return [source for _, source in loaded if source]

    def require_rows(self, plan: Plan, allow_incomplete: bool) -> None:
        """Those of a table that is left alone are not needed."""
        for one, table in self._gaps:
            if not plan.leaves(table):
                problem = f"the rows of {self.name_of(one)} are incomplete in {table.full_name}: {table.gap}"
                self._tolerate(problem, allow_incomplete)

    def name_of(self, one: Transaction) -> str:
        """The id of its first statement, since `ledger show` lists no verdicts."""
        return rows[0].id if (rows := self.statements.get(one.id)) else one.id

    def _verify(self) -> None:
        try:
            damage = next(filter(None, (r.damage for r in verify(self.state_dir, since=self._since))), None)
        except Damage as error:
            damage = error
        if damage:
            raise CannotUndo(f"the ledger does not verify, so its rows cannot be trusted: {damage}")

    def _is_in_effect(self, one: Transaction, finished: dict[str, Transaction], database: Database) -> bool:
        if undo := finished.get(one.id):
            problem = f"{self.name_of(one)} has been undone already, by {undo.id}"
        elif not _has_committed(one, database):
            problem = f"{self.name_of(one)} did not commit"
        else:
            return True
        if self._target.records:
            raise CannotUndo(problem)
        self.notes.append(f"{problem}.")
        return False

    def _read_statements(self) -> None:
        ids = {one.id for one in self.asked if isinstance(one.record, Verdict)}
        if len(ids) > _MAX_LOOKUPS:
            period = Filter(self._since - _MINUTE, max(one.record.at for one in self.asked) + _MINUTE)
            self._take(history(self.state_dir, period), ids)
        for missing in ids - self.statements.keys():
            self._take(history(self.state_dir, Filter(record=missing)), {missing})

    def _take(self, rows: Iterable[object], ids: set[str]) -> None:
        for row in rows:
            if isinstance(row, StatementRow) and row.verdict in ids and _may_have_written(row):
                self.statements[row.verdict].append(row)

    def _source(self, one: Transaction, allow_incomplete: bool) -> Source | None:
        try:
            kept = store.read(self.state_dir, one)
        except NotKept as error:
            if self._target.records:
                raise CannotUndo(str(error)) from None
            self._tolerate(str(error), allow_incomplete)
            return None
        appended_to = []
        for table in kept.rows.tables:
            if table.gap:  # half of an update would pass for an insert, and be deleted
                delta = one.record.delta.get(table.full_name, {}) if isinstance(one.record, Verdict) else {}
                operations = [operation for operation, count in delta.items() if count]
                is_plain = operations in (["insert"], ["delete"])
                appended_to += [table.full_name] * (operations == ["insert"])
                self._gaps.append((one, table))
                table.pairs = [pair for pair in table.pairs if is_plain or None not in pair]
        if isinstance(one.record, Verdict) and one.record.changes:
            self.notes.append(f"The schema changes of {self.name_of(one)} stay: {'; '.join(one.record.changes)}.")
        self.masks = combined(self.masks, kept.masks)
        statements = self.statements.get(one.id, ())
        named = {*facts_of(one).get("named", ()), *(table for row in statements for table in row.tables)}
        restarts = any("RESTART" in row.normalized.upper() for row in statements)
        return Source(
            kept.rows,
            named,
            restarts_sequences=restarts,
            written=_written(statements),
            appended_to=appended_to,
            xid=_xid(one),
        )

    def _tolerate(self, problem: str, is_allowed: bool) -> None:
        if not is_allowed:
            raise CannotUndo(f"{problem}. --allow-incomplete undoes the rest")
        self.notes.append(f"{problem[0].upper()}{problem[1:]}.")

    def _bridges(
        self, undos: Sequence[Transaction], finished: dict[str, Transaction]
    ) -> Iterator[tuple[list[Transaction], bool]]:
        """What earlier undos did to these rows is not somebody's later change.

        One that skipped conflicts has put some back already, and comes with True. One of a later transaction
        left `updated_at` different.
        """
        asked = {one.id for one in self.asked}
        related = set(asked)
        for undo in undos:
            undone = facts_of(undo)["undoes"]
            if undo.id in asked or undo.record.at < self._since:
                continue
            if related.intersection(undone):
                related.add(undo.id)
                yield [undo], True
            elif all(finished.get(name) is undo for name in undone):
                with suppress(SqlgateError):  # pruned
                    targets = store.find(self.state_dir, undone)
                    if all(isinstance(one.record, Verdict) and one.record.at > self._since for one in targets):
                        yield [*targets, undo], False


def _written(statements: Sequence[StatementRow]) -> dict[str, set[str]] | None:
    written = defaultdict[str, set[str]](set)
    for row in statements:
        if row.columns_written is None:
            return None
        for table, columns in row.columns_written.items():
            written[table].update(columns)
    return written if statements else None


def _may_have_written(row: StatementRow) -> bool:
    """One that names no table can still call a function that writes."""
    return row.outcome != "rolled_back" and (bool(row.tables) or row.tag.startswith(("SELECT", "CALL", "DO")))


def _finished(undos: Sequence[Transaction]) -> dict[str, Transaction]:
    """By transaction, the undo that took all of it back and has not itself been undone."""
    finished: dict[str, Transaction] = {}
    for undo in reversed(undos):
        if undo.id not in finished and not facts_of(undo)["skipped"]:
            finished = dict.fromkeys(facts_of(undo)["undoes"], undo) | finished
    return finished


def _xid(one: Transaction) -> int:
    return int((facts_of(one)["xid"] if isinstance(one.record, Event) else one.record.xid) or 0)


def _has_committed(one: Transaction, database: Database) -> bool:
    """The server is asked about one whose answer to COMMIT was never recorded."""
    if one.outcome == "committed":
        return True
    status = ""
    with suppress(Refused):
        status = database.value("SELECT pg_catalog.pg_xact_status($1::pg_catalog.xid8)", [b"%d" % _xid(one)])
    if status == "in progress" or not (status or isinstance(one.record, Event)):
        raise CannotUndo(f"it is not known whether {one.id} has committed")
    return status == "committed"


def _databases(reader: ChainReader, seqs: Sequence[int]) -> set[tuple[str, ...]]:
    """Those that the chain last named before each of these records."""
    named: dict[int, tuple[str, ...]] = {}
    for segment in reversed([segment for segment in reader.segments() if segment <= max(seqs)]):
        with closing(reader.lines(segment)) as lines:
            for line in iter(lines.__next__, None):
                if line[0] != segment or line[1] > max(seqs):
                    break
                event = reader.decode(line) if line[2].startswith(b'{"kind":"event"') else None
                if isinstance(event, Event) and isinstance(database := (event.facts or {}).get("database"), dict):
                    named[event.seq] = (database["system"], database["oid"])
        if min(named, default=max(seqs) + 1) < min(seqs):
            break
    return {named.get(max((at for at in named if at < seq), default=-1), ()) for seq in seqs}
