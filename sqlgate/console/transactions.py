"""One transaction in full: its statements, the rows that it changed, and what its agent had read."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Final

from sqlgate.console.listing import Entry, is_change
from sqlgate.console.search import moment
from sqlgate.errors import SqlgateError
from sqlgate.ledger.history import Filter, tail, transaction_rows
from sqlgate.ledger.operations import is_transaction_control
from sqlgate.ledger.proof import Proof
from sqlgate.ledger.rows import EventRow, Row, StatementRow
from sqlgate.policy.model import Policy
from sqlgate.replay.timeline import LOOK_BACK, is_read
from sqlgate.rows import masking, showing, store
from sqlgate.rows.showing import ShownRow
from sqlgate.store.grants import Grant

PAGE_SIZE: Final = 100
READS: Final = 10
_PAGE_CHARACTERS: Final = 2 << 20
_SECOND: Final = 1_000_000


@dataclass
class Statements:
    """A page of a transaction's statements, whole. An event stands alone."""

    first: Row
    decided: Row
    """The one that tells how the transaction ended."""
    listed: list[Row] = field(default_factory=list)
    total: int = 0


@dataclass
class Changes:
    """A page of the changed rows, under the agent's masks."""

    listed: list[ShownRow] = field(default_factory=list)
    has_more: bool = False
    gaps: dict[str, str] = field(default_factory=dict)
    problem: str = ""


def statements(state_dir: Path, record: str, skip: int, proof: Proof) -> Statements:
    found, size = None, 0
    for row in transaction_rows(state_dir, record, proof):
        found = found or Statements(row, row)
        found.decided = max(row, found.decided, key=_weight)
        if found.total >= skip and len(found.listed) < PAGE_SIZE and size < _PAGE_CHARACTERS:
            found.listed.append(row)
            size += len(row.sql) + sum(map(len, filter(None, row.parameters))) if isinstance(row, StatementRow) else 0
        found.total += 1
    if found is None:
        raise SqlgateError(f"this gate's ledger has no record {record!r}: it may be pruned, or on another gate")
    return found


def _weight(row: Row) -> tuple[bool, ...]:
    """What was committed counts over what a savepoint took back, and a refusal over the ROLLBACK that followed."""
    if isinstance(row, EventRow):
        return ()
    return is_change(row), bool(row.reason), not is_transaction_control(row)


def record_of(state_dir: Path, request: Grant, proof: Proof) -> str:
    """Of a statement that was held as this request. Empty if this gate's ledger has none."""
    created, connection = int(request.created * _SECOND), request.about.get("connection")
    text = f"held for review as request {request.id}"
    held = Filter(created - LOOK_BACK, created + LOOK_BACK, connection=connection, outcomes=("held",), text=text)
    return next((row.id for row in tail(state_dir, held, 1, False, proof)), "")


def changes(state_dir: Path, row: Row, skip: int, policy: Policy) -> Changes | None:
    """None unless it committed a change."""
    if not (is_change(row) if isinstance(row, StatementRow) else row.kept):
        return None
    try:
        kept = store.read_kept(state_dir, getattr(row, "verdict", row.id), row.kept, moment(row.time))
    except SqlgateError as error:
        return Changes(problem=str(error))
    if agent := policy.agents.get(row.agent):
        kept.masks = masking.tightened(kept.masks, kept.rows, agent)
    listed = list(islice(showing.shown(kept), skip, skip + PAGE_SIZE + 1))
    return Changes(listed[:PAGE_SIZE], len(listed) > PAGE_SIZE, kept.rows.gaps)


class _Reads:
    def matches(self, row: Row) -> bool:
        return isinstance(row, StatementRow) and is_read(row)


def reads_before(state_dir: Path, row: Row, proof: Proof) -> list[Entry]:
    """On any of the agent's connections, newest first. A read is recorded just after an event that it caused."""
    until = moment(row.time) + _SECOND * isinstance(row, EventRow)
    wanted = Filter(until - LOOK_BACK, until, row.agent, row=_Reads())
    found: Iterable[Row] = tail(state_dir, wanted, READS, False, proof) if row.agent else ()
    return [Entry().add(read, proof) for read in found][::-1]
