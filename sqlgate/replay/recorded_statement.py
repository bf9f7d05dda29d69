"""A recorded statement, in the form that the gate's own decisions take."""

from sqlgate.admission.authorize import check_input
from sqlgate.admission.permit import Stamp, Statement, unknown_cursor
from sqlgate.errors import Refusal
from sqlgate.ledger.records import Details
from sqlgate.replay.other_policy import Run
from sqlgate.replay.stream import StatementEntry
from sqlgate.sql.facts import Kind
from sqlgate.wire.messages import ProtocolViolation


def judged(stamp: Stamp, sql: str) -> Statement:
    text = sql.encode()
    return Statement(text, stamp.judge.known(text) or stamp.judge.admit(text), stamp)


def named_by(statement: Statement, runs: str | None) -> Statement | None:
    """From the recorded text of what an EXECUTE or a FETCH named."""
    if runs is None:
        return None
    if not runs and statement.admission.kind is Kind.FETCH:
        return unknown_cursor(statement.stamp)
    named = judged(statement.stamp, runs)
    return named.stored() if named.admission.kind in (Kind.PREPARE, Kind.DECLARE) else named


def admit(stamp: Stamp, entry: StatementEntry) -> tuple[Statement, Statement | None]:
    """The statement and what it named. Raises the refusal if gate 1 would not let the server parse or bind them."""
    details, hints = entry.details or Details(), entry.hints
    own = unknown_cursor(stamp) if entry.record.sql and not details.sql else judged(stamp, details.sql)
    if hints.get("stored") or (own.admission.stored and entry.ending.tag != "PREPARE" and details.bound):
        own = own.stored()
    declared = bytes.fromhex(hints["declared_types"]) if "declared_types" in hints else details.types
    statement = Statement(own.sql, own.admission, stamp, 0.0, declared, details.bound, details.types, own.is_stored)
    named = named_by(statement, entry.runs)
    try:
        check_input(statement)
        if named:
            check_input(named)
    except ProtocolViolation as error:  # the server refused it
        raise Refusal("syntax", str(error)) from None
    return statement, named


def run_of(entry: StatementEntry, granted_rows: int) -> Run:
    ending = entry.ending
    return Run(
        (ending.at - ending.micros) / 1e6,
        ending.at / 1e6,
        entry.record.risk or {},
        ending.rows,
        ending.size,
        *entry.earlier,
        ending.reports,
        granted_rows,
        ending.rule or entry.record.rule,
        ending.facts,
    )
