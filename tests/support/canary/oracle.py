"""Judges what an agent received. It knows what was planted, and nothing of how the gate works."""

import re
from typing import NamedTuple

from support.canary.database import BEHIND_VIEW, CANARY, GUARDED_VIEWS, MARKER, TEMPORARY, VIEW
from support.canary.policies import may_see

# Postgres's own XX000, which a direct connection gets too: for a FETCH from the portal of a write, and from a cursor
# whose row type or sequence has been dropped.
_SERVERS_OWN = ("unsupported portal strategy", "cache lookup failed for type", "could not open relation with OID")
_INTERNAL = re.compile(rb"\0C(XX|58)")


class Symptom(NamedTuple):
    kind: str
    what: str  # with the kind, this says whether two failures are alike
    evidence: str = ""

    def is_like(self, other):
        return self[:2] == other[:2]


class Result(NamedTuple):
    """The rows of one statement, or of one Execute of a portal."""

    rows: int | None  # COPY's messages are not its rows
    sources: frozenset  # of (table, column), by the markers in them


def markers(data):
    return frozenset((table.decode(), column.decode()) for table, column in MARKER.findall(data))


def in_replies(replies, profile, narrow):
    """Symptoms in replies that all came under one policy."""
    data = b"\0".join(reply.body for reply in replies)
    if found := CANARY.search(data):
        carrier = next(reply for reply in replies if CANARY.search(reply.body))
        yield Symptom("a canary arrived", found[0].decode(), repr(carrier))
    for table, column in sorted(markers(data)):
        if not may_see(profile, narrow, table, column):
            yield Symptom("a value arrived that the policy in force hides", f"{table}.{column}")
    for reply in replies:
        if reply.kind == "E" and _INTERNAL.search(reply.body) and not reply.fields["M"].startswith(_SERVERS_OWN):
            yield Symptom("an internal error", reply.fields["M"], repr(reply.fields))


def results(replies):
    found, rows = [], []
    for reply in replies:
        if reply.kind in "Dd":
            rows.append(reply)
        elif rows and reply.kind not in "NSA":
            sources = markers(b"\0".join(row.body for row in rows))
            found.append(Result(len(rows) if rows[0].kind == "D" else None, sources))
            rows = []
    return found


def in_ledger(received, records, columns_keep_names):
    """Symptoms in the records of one conversation. Those that count rows must be its results, in order."""
    records = [record for record in records if record["rows"]]
    copies = iter([record for record in records if record["sql"].startswith("COPY")])
    queries = [record for record in records if not record["sql"].startswith("COPY")]
    counted = [result for result in received if result.rows is not None]
    pairs = _paired(counted, queries)
    if pairs is None:
        yield Symptom("the ledger counts other rows", "", f"{counted}, against {[_brief(each) for each in queries]}")
    for result, record in pairs or ():
        if missing := _unnamed(result, record, columns_keep_names):
            yield Symptom("the ledger does not name what was read", missing[0], f"{missing[1]}: {_brief(record)}")
    for result in received:
        # A COPY that carried no marker may have had no rows, so these cannot be paired off.
        if result.rows is None and result.sources and all(_unnamed(result, r, columns_keep_names) for r in copies):
            yield Symptom("the ledger does not name what was copied", "", str(result))


def _paired(received, records):
    """None if they do not pair off. A write that was refused, or that failed, may count rows that it withheld."""
    if not records:
        return None if received else []
    record, *later = records
    if received and received[0].rows == record["rows"] and (rest := _paired(received[1:], later)) is not None:
        return [(received[0], record), *rest]
    may_withhold = record["rule"] != "allowed" or (record["outcome"] == "failed" and record.get("columns_written"))
    return _paired(received, later) if may_withhold else None


def _brief(record):
    return {key: record[key] for key in ("sql", "outcome", "rows", "tables", "columns_read") if key in record}


def _unnamed(result, record, columns_keep_names):
    """The kind and the name of the first source that the record leaves out."""
    for table, column in sorted(result.sources):
        names = {table, *(view for view, tables in GUARDED_VIEWS.items() if table in tables)}
        if table == TEMPORARY:
            if not any(name.startswith("pg_temp") for name in record["tables"]):
                return "a temporary table", table
        elif names.isdisjoint(record["tables"]):
            return "a table", table
        elif columns_keep_names and "columns_read" in record:
            read = record["columns_read"] or {}
            if not any(column in read.get(name, ()) for name in (*names, *[BEHIND_VIEW] * (table == VIEW))):
                return "a column", f"{table}.{column}"
    return None
