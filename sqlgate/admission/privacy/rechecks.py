"""Tests written rows against their filter right after the statement, where RETURNING cannot.

Each query returns a row if a written row fails the filter. No reply is released before that.
"""

from typing import Final

from sqlgate.admission.pins import full_name
from sqlgate.admission.privacy.guard import Guard
from sqlgate.catalog.model import Catalog
from sqlgate.sql.grammar import quote_name

_EQUALS: Final = "OPERATOR(pg_catalog.=)"
# Until its savepoint is released, the backend holds a lock on the transaction id that a statement's rows bear.
_OWN_IDS: Final = """SELECT transactionid FROM pg_catalog.pg_lock_status()
    WHERE transactionid IS NOT NULL AND granted AND pg_catalog.int4eq(pid, pg_catalog.pg_backend_pid())"""
_MAX_NOTED_BYTES: Final = 200_000  # some 10,000 rows; each one copies the list


def recheck_by_scan(guard: Guard, catalog: Catalog) -> str:
    """For a MERGE on a server that gives it no RETURNING."""
    is_own = f"t.xmin {_EQUALS} ANY (ARRAY({_OWN_IDS}))"
    is_outside = f"CASE WHEN {is_own} THEN ({guard.condition('t')}) IS NOT TRUE END"
    return f"(SELECT 1 FROM {full_name(guard.relation, catalog)} AS t WHERE {is_outside} LIMIT 1)"


def note_row(guard: Guard, alias: str) -> str:
    """A condition for RETURNING that keeps the row's place for `recheck_noted`. False if there is no room.

    The writes of one statement do not see each other, so an order's new items may fail their filter only for now.
    """
    row, setting = quote_name(alias), _setting(guard)
    places = f"pg_catalog.concat(pg_catalog.current_setting({setting}, true), ' ', {row}.tableoid, ':', {row}.ctid)"
    size = f"pg_catalog.octet_length(pg_catalog.set_config({setting}, {places}, true))"
    return f"pg_catalog.int4lt({size}, {_MAX_NOTED_BYTES})"


def recheck_noted(guard: Guard, catalog: Catalog) -> str:
    """It empties the list. A row that is no longer in its place counts as failing."""
    setting = _setting(guard)
    taken = f"SELECT pg_catalog.current_setting({setting}, true), pg_catalog.set_config({setting}, '', true)"
    return f"""(SELECT 1 FROM ({taken}) AS taken (places),
        pg_catalog.string_to_table(pg_catalog.ltrim(taken.places), ' ') AS noted (place)
        WHERE NOT EXISTS (SELECT FROM {full_name(guard.relation, catalog)} AS t WHERE {guard.condition("t")}
            AND t.tableoid {_EQUALS} pg_catalog.split_part(noted.place, ':', 1)::pg_catalog.oid
            AND t.ctid {_EQUALS} pg_catalog.split_part(noted.place, ':', 2)::pg_catalog.tid OFFSET 0) LIMIT 1)"""


def _setting(guard: Guard) -> str:
    return f"'sqlgate.noted_rows_{guard.relation.oid}'"
