"""Finds committed transactions in the ledger, gives back their rows, and keeps those of an operator's own."""

import time
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, Final, Literal, NamedTuple

from msgspec.structs import replace

from sqlgate.errors import SqlgateError
from sqlgate.ledger import operator, row_files
from sqlgate.ledger.cipher import WrongKey
from sqlgate.ledger.files import Damage
from sqlgate.ledger.layout import Layout
from sqlgate.ledger.lookup import record_at
from sqlgate.ledger.outcomes import Outcomes
from sqlgate.ledger.reader import ChainReader, Place
from sqlgate.ledger.records import Event, Kept, Outcome, Statement, Verdict
from sqlgate.ledger.row_checks import pruned_files
from sqlgate.ledger.rows import timestamp
from sqlgate.ledger.writer import Ledger
from sqlgate.rows.masking import Masks
from sqlgate.rows.model import ChangedRows
from sqlgate.rows.packing import KeptRows, pack, unpack

_VERDICT: Final = b'{"kind":"verdict"'
_ENDED: Final = "operator_end"


class NotKept(SqlgateError):
    """Why a transaction's rows cannot be had."""

    def __init__(self, cause: Literal["never kept", "expired", "elsewhere", "damaged"], message: str) -> None:
        super().__init__(message)
        self.cause = cause


class Transaction(NamedTuple):
    """One that committed, or whose COMMIT was allowed and whose fate is not on record."""

    chain: str
    record: Verdict | Event
    """An event stands for an operator's own."""
    outcome: Outcome

    @property
    def id(self) -> str:
        return f"{self.chain}:{self.record.seq}"

    @property
    def agent(self) -> str:
        """Of an operator's, the agent whose work it was about."""
        return self.record.agent

    @property
    def measured_at(self) -> float:
        """By the server's clock, while it held its locks. Of two that changed one row, the later has the later time."""
        record = self.record
        measured: float = record.measured_at if isinstance(record, Verdict) else (record.facts or {})["measured_at"]
        return measured or record.at / 1e6

    @property
    def changed_nothing(self) -> bool:
        record = self.record
        return isinstance(record, Verdict) and not (record.changes or any(map(_any_rows, record.delta.values())))


def _any_rows(counts: dict[str, int]) -> bool:
    return any(counts.values())


def read(state_dir: Path, transaction: Transaction) -> KeptRows:
    """Checks them against the hash in the record. Raises NotKept."""
    if transaction.record.kept is None and transaction.changed_nothing:
        return KeptRows(ChangedRows([]), Masks())
    return read_kept(state_dir, transaction.id, transaction.record.kept, transaction.record.at)


def read_kept(state_dir: Path, name: str, kept: Kept | None, at: int = 0) -> KeptRows:
    """By the id and the time of the record that holds `kept`."""
    layout, (chain, _, seq) = Layout(state_dir), name.rpartition(":")
    if kept is None:
        raise NotKept("never kept", f"the rows of {name} were not kept: `undo.keep` was off, or it predates that")
    if kept.has_expired(time.time()):
        raise NotKept("expired", f"the rows of {name} expired at {timestamp(kept.expires)[:19]}Z")
    if not layout.rows_key.exists():
        problem = f"the rows of {name} are on the gate that kept them: {state_dir} lacks their key, keys/rows.key"
        raise NotKept("elsewhere", problem)
    try:
        return unpack(row_files.content_of(layout, chain, int(seq), kept))
    except (Damage, WrongKey) as error:
        if at and at <= pruned_files(layout).get(layout.rows(chain, kept.file).name, 0):
            raise NotKept("expired", f"the rows of {name} were pruned") from None
        raise NotKept("damaged", f"the rows of {name} are damaged: {error}") from None


def find(state_dir: Path, record_ids: Iterable[str]) -> list[Transaction]:
    """Each once, oldest first. An id is that of any statement or verdict of one, or of an operator's own."""
    return _in_commit_order(_find(Layout(state_dir), record_id) for record_id in record_ids)


def find_since(state_dir: Path, agent: str, since: int, until: int = 2**62) -> list[Transaction]:
    """The agent's that changed something, oldest first. Times are microseconds since the epoch."""
    layout = Layout(state_dir)
    found = (each for chain in layout.segments() for each in in_chain(layout, chain, since, until, agent))
    return _in_commit_order(each for each in found if isinstance(each.record, Verdict) and not each.changed_nothing)


def in_chain(layout: Layout, chain: str, since: int, until: int = 2**62, agent: str = "") -> Iterator[Transaction]:
    reader = ChainReader(layout, chain)
    place = reader.place_at(since)
    if chain == operator.CHAIN:
        own = _operators(reader, place)
        yield from (each for each in own if since <= each.record.at < until and agent in ("", each.agent))
        return
    with closing(reader.lines(place)) as lines, closing(Outcomes(reader, place)) as outcomes:
        for line in iter(lines.__next__, None):
            if not (line[2].startswith(_VERDICT) and isinstance(verdict := reader.decode(line), Verdict)):
                continue
            if verdict.allowed and since <= verdict.at < until and agent in ("", verdict.agent):
                outcome = outcomes.of_transaction(verdict).outcome
                if outcome in ("committed", "unknown"):
                    yield Transaction(chain, verdict, outcome)


def _in_commit_order(transactions: Iterable[Transaction]) -> list[Transaction]:
    distinct = {each.id: each for each in transactions}.values()
    return sorted(distinct, key=lambda each: (each.measured_at, each.record.at, each.record.seq))


def _find(layout: Layout, record_id: str) -> Transaction:
    chain = record_id.rpartition(":")[0]
    reader = ChainReader(layout, chain)
    found = record_at(reader, record_id) if chain in layout.segments() else None
    if found is None:
        raise SqlgateError(
            f"there is no record {record_id!r} in {layout.root}: give an id from `sqlgate ledger show`, such as"
            " gate-0:123. It may have been pruned, or be on another gate"
        )
    place, record = found
    if isinstance(record, Event) and record.kept:
        if own := next((each for each in _operators(reader, place) if each.record.seq == record.seq), None):
            return own
        raise SqlgateError(f"{record_id} changed nothing: it was rolled back")
    if not isinstance(record, Statement | Verdict):
        raise SqlgateError(f"{record_id} is not a statement")
    with closing(Outcomes(reader, place)) as outcomes:
        fate = outcomes.of_transaction(record) if record.transaction else None
        while fate and fate.end and fate.end.after:  # it went back to a savepoint, and may have gone on
            fate = outcomes.of_transaction(replace(record, seq=fate.end.seq))
    if fate and fate.verdict and fate.verdict.allowed and fate.outcome in ("committed", "unknown"):
        return Transaction(chain, fate.verdict, fate.outcome)
    state = "is still open" if fate and not fate.final else "committed no change"
    raise SqlgateError(f"the transaction of {record_id} {state}")


def _operators(reader: ChainReader, place: Place) -> list[Transaction]:
    found: dict[int, Transaction] = {}
    with closing(reader.lines(place)) as lines:
        for record in map(reader.decode, iter(lines.__next__, None)):
            if isinstance(record, Event) and record.kept:
                found[record.seq] = Transaction(reader.chain, record, "unknown")
            elif (
                isinstance(record, Event)
                and record.event == _ENDED
                and (facts := record.facts or {})["record"] in found
            ):
                found[facts["record"]] = found[facts["record"]]._replace(outcome=facts["outcome"])
    return [each for each in found.values() if each.outcome != "rolled_back"]


def keep_own(
    state_dir: Path, rows: KeptRows, *, keep: float, measured_at: float, action: str, agent: str = "", **facts: Any
) -> Transaction:
    """For an operator's transaction, before its COMMIT. The rows and their record are on disk when this returns.

    `measured_at` is the server's clock after the last write. Facts go in the chain, so they must hold no values.
    """
    event = operator.action_event(action, agent, **facts, measured_at=measured_at)
    with closing(Ledger(state_dir, operator.CHAIN, wait=True)) as ledger:
        event.kept = ledger.keep_rows(pack(rows), time.time(), keep, rows.rows.gaps)
        ledger.append(event)
    return Transaction(operator.CHAIN, event, "unknown")


def end_own(state_dir: Path, transaction: Transaction, outcome: Literal["committed", "rolled_back"]) -> None:
    """Once the server has answered the COMMIT."""
    with closing(Ledger(state_dir, operator.CHAIN, wait=True)) as ledger:
        ledger.append(Event(_ENDED, transaction.agent, facts={"record": transaction.record.seq, "outcome": outcome}))
