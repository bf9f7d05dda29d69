"""The flat form in which people and their tools get a statement or an event."""

import re
from datetime import UTC, datetime, timedelta
from functools import lru_cache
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
    return _second(at // 1_000_000) % (at % 1_000_000)


@lru_cache(maxsize=16)
def _second(second: int) -> str:
    """A format that takes the microseconds."""
    return (EPOCH + timedelta(seconds=second)).isoformat()[:-6] + ".%06dZ"


def event_row(chain: str, event: Event, details: Details | None) -> EventRow:
    name, content = f"{chain}:{event.seq}", details.content if details else None
    who = event.agent, event.connection
    return EventRow(name, timestamp(event.at), *who, event.event, event.facts or {}, content, event.kept)


def statement_id(chain: str, seq: int, run: int = 0) -> str:
    return f"{chain}:{seq}.{run}" if run else f"{chain}:{seq}"


def final_rule(statement: Statement, fate: Fate) -> tuple[str, str]:
    """With its reason. A later record's replace the statement's own."""
    rule, reason, verdict = statement.rule, statement.reason, fate.verdict
    if verdict or fate.result or fate.end:
        for later in (fate.result, verdict if verdict and not verdict.allowed else None, fate.end):
            if later:
                rule, reason = later.rule or rule, later.reason or reason
    return rule, reason


def exact_text(statement: Statement, details: Details | None) -> str:
    """Without its values, if the details were pruned."""
    return (details and details.sql) or statement.sql


def statement_row(chain: str, statement: Statement, details: Details | None, fate: Fate, run: int = 0) -> StatementRow:
    ended, verdict, (rule, reason) = fate.result or statement, fate.verdict, final_rule(statement, fate)
    # In the order of the fields: keywords would double the cost of an export's rows.
    row = StatementRow(
        statement_id(chain, statement.seq, run),
        timestamp(statement.at),
        statement.agent,
        statement.connection,
        statement.transaction,
        fate.outcome,
        rule,
        reason,
        ended.sqlstate,
        exact_text(statement, details),
        statement.sql,
        decoded_parameters(details.bound, details.types) if details and details.bound else [],
        statement.tables,
        ended.rows,
        ended.size,
        ended.tag,
        ended.micros,
        statement.policy,
        min(round(sum(statement.risk.values()), 2), 1.0) if statement.risk else 0,
        statement.risk or {},
        ended.found or {},
        _notes(details) if details and (details.content or "/*" in details.sql) else {},
        ended.shadow or (verdict.shadow if verdict else ""),
        statement.columns_read or {},
        statement.columns_written or {},
        statement.claims or {},
    )
    if statement.tables and statement.columns_read is None:  # recorded by a version that kept no columns
        row.columns_read = row.columns_written = None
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
