"""The flat form in which people and their tools get a statement or an event."""

import struct
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Any
from uuid import UUID

from msgspec import Struct

from sqlgate.ledger.outcomes import Fate
from sqlgate.ledger.records import Details, Event, Statement
from sqlgate.wire import messages

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
MICROSECOND = timedelta(microseconds=1)


class StatementRow(Struct, tag_field="kind", tag="statement", gc=False):
    id: str
    time: str
    agent: str
    connection: str
    transaction: int
    outcome: str
    rule: str
    reason: str
    sqlstate: str
    sql: str
    normalized: str
    parameters: list[str | None]
    tables: tuple[str, ...]
    rows: int
    bytes: int
    tag: str
    micros: int
    policy: str
    # The rest describes the whole transaction, as last measured.
    verdict: str = ""
    delta: dict[str, dict[str, int]] = {}
    changes: tuple[str, ...] = ()
    pre: str = ""
    post: str = ""
    xid: int = 0


class EventRow(Struct, tag_field="kind", tag="event", gc=False):
    id: str
    time: str
    agent: str
    connection: str
    event: str
    facts: dict[str, Any]
    content: Any


Row = StatementRow | EventRow


def timestamp(at: int) -> str:
    """Of fixed width, so that it sorts as text."""
    return (EPOCH + at * MICROSECOND).isoformat(timespec="microseconds")[:-6] + "Z"


def event_row(chain: str, event: Event, details: Details | None) -> EventRow:
    name, content = f"{chain}:{event.seq}", details.content if details else None
    return EventRow(
        name, timestamp(event.at), event.agent, event.connection, event.event, event.facts or {}, content
    )


def statement_row(chain: str, statement: Statement, details: Details | None, fate: Fate) -> StatementRow:
    ended, verdict = fate.result or statement, fate.verdict
    refusal = verdict if verdict and not verdict.allowed else None
    rule, reason = statement.rule, statement.reason
    for later in (fate.result, refusal, fate.end):
        if later:
            rule, reason = later.rule or rule, later.reason or reason
    row = StatementRow(
        id=f"{chain}:{statement.seq}",
        time=timestamp(statement.at),
        agent=statement.agent,
        connection=statement.connection,
        transaction=statement.transaction,
        outcome=fate.outcome,
        rule=rule,
        reason=reason,
        sqlstate=ended.sqlstate,
        sql=(details and details.sql) or statement.sql,
        normalized=statement.sql,
        parameters=_parameters(details) if details and details.bound else [],
        tables=statement.tables,
        rows=ended.rows,
        bytes=ended.size,
        tag=ended.tag,
        micros=ended.micros,
        policy=statement.policy,
    )
    if verdict:
        row.verdict, row.delta, row.changes = f"{chain}:{verdict.seq}", verdict.delta, verdict.changes
        row.pre, row.post, row.xid = verdict.pre, verdict.post, verdict.xid
    return row


def _number(layout: str) -> Callable[[bytes], object]:
    return lambda value: struct.unpack(layout, value)[0]


# By type OID. Drivers' own loaders trust the lengths in a value, which an agent chose.
_BINARY: dict[int, Callable[[bytes], object]] = {
    16: lambda value: "t" if _number("?")(value) else "f",
    20: _number("!q"),
    21: _number("!h"),
    23: _number("!i"),
    25: bytes.decode,
    114: bytes.decode,
    700: _number("!f"),
    701: _number("!d"),
    1043: bytes.decode,
    2950: lambda value: UUID(bytes=value),
}


def _parameters(details: Details) -> list[str | None]:
    try:
        values, formats = messages.parameters(details.bound)
    except messages.ProtocolViolation:
        return [_hex(details.bound)]
    found: list[str | None] = []
    for index, value in enumerate(values):
        if value is None:
            found.append(None)
        elif index < len(formats) and not formats[index]:
            found.append(value.decode(errors="backslashreplace"))
        else:
            found.append(_binary(value, int.from_bytes(details.types[2 + 4 * index : 6 + 4 * index])))
    return found


def _binary(value: bytes, oid: int) -> str:
    try:
        return str(_BINARY.get(oid, _hex)(value))
    except (ValueError, struct.error):
        return _hex(value)


def _hex(value: bytes) -> str:
    return "\\x" + value.hex()
