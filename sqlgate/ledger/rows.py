"""The flat form in which people and their tools get a statement or an event."""

import re
from datetime import UTC, datetime, timedelta
from typing import Any
from urllib.parse import unquote

from msgspec import Struct

from sqlgate.ledger.outcomes import Fate
from sqlgate.ledger.records import Details, Event, Kept, Statement
from sqlgate.wire.parameters import decoded_parameters

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_TAG = re.compile(r"(?<![\w%.-])([\w%.-]+)='((?:[^'\\]|\\.)*)'")
_LONGEST_COMMENT = 4096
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
    risk: float = 0.0
    risk_factors: dict[str, float] = {}
    found: dict[str, int] = {}
    notes: dict[str, Any] = {}  # what the agent said of it, unverified
    shadow: str = ""
    columns_read: dict[str, tuple[str, ...]] | None = {}  # by table; None where the record does not say
    columns_written: dict[str, tuple[str, ...]] | None = {}
    claims: dict[str, str] = {}
    # The rest describes the whole transaction, as last measured.
    verdict: str = ""
    delta: dict[str, dict[str, int]] = {}
    changes: tuple[str, ...] = ()
    pre: str = ""
    post: str = ""
    xid: int = 0
    grant: str = ""
    kept: Kept | None = None


class EventRow(Struct, tag_field="kind", tag="event", gc=False):
    id: str
    time: str
    agent: str
    connection: str
    event: str
    facts: dict[str, Any]
    content: Any
    kept: Kept | None = None


Row = StatementRow | EventRow


def timestamp(at: int) -> str:
    """Of fixed width, so that it sorts as text."""
    return (EPOCH + at * MICROSECOND).isoformat(timespec="microseconds")[:-6] + "Z"


def event_row(chain: str, event: Event, details: Details | None) -> EventRow:
    name, content = f"{chain}:{event.seq}", details.content if details else None
    who = event.agent, event.connection
    return EventRow(name, timestamp(event.at), *who, event.event, event.facts or {}, content, event.kept)


def statement_id(chain: str, seq: int, run: int = 0) -> str:
    return f"{chain}:{seq}.{run}" if run else f"{chain}:{seq}"


def statement_row(chain: str, statement: Statement, details: Details | None, fate: Fate, run: int = 0) -> StatementRow:
    ended, verdict = fate.result or statement, fate.verdict
    refusal = verdict if verdict and not verdict.allowed else None
    rule, reason = statement.rule, statement.reason
    for later in (fate.result, refusal, fate.end):
        if later:
            rule, reason = later.rule or rule, later.reason or reason
    row = StatementRow(
        id=statement_id(chain, statement.seq, run),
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
        parameters=decoded_parameters(details.bound, details.types) if details else [],
        tables=statement.tables,
        rows=ended.rows,
        bytes=ended.size,
        tag=ended.tag,
        micros=ended.micros,
        policy=statement.policy,
        risk=min(round(sum((statement.risk or {}).values()), 2), 1.0),
        risk_factors=statement.risk or {},
        found=ended.found or {},
        claims=statement.claims or {},
        notes=_notes(details) if details else {},
        shadow=ended.shadow or (verdict.shadow if verdict else ""),
    )
    if statement.tables and statement.columns_read is None:  # recorded by a version that kept no columns
        row.columns_read = row.columns_written = None
    else:
        row.columns_read, row.columns_written = statement.columns_read or {}, statement.columns_written or {}
    if verdict:
        row.verdict, row.delta, row.changes = f"{chain}:{verdict.seq}", verdict.delta, verdict.changes
        row.pre, row.post, row.xid, row.grant = verdict.pre, verdict.post, verdict.xid, verdict.grant
        row.kept = verdict.kept if fate.outcome in ("committed", "unknown") else None
    return row


def _notes(details: Details) -> dict[str, Any]:
    """`sqlgate.reason` and `sqlgate.context`, and the tags of a sqlcommenter comment."""
    notes = {key: value for key, value in (details.content or {}).items() if key not in ("runs", "ran", "replay")}
    _, opened, comment = details.sql.rstrip("; \n").rpartition("/*")
    if opened and comment.endswith("*/") and (tags := _TAG.findall(comment[:_LONGEST_COMMENT])):
        notes["tags"] = {unquote(key): unquote(value.replace("\\'", "'")) for key, value in tags}
    return notes
