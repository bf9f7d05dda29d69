"""What can need a person in any statement of a migration: a backfill, `setval`, and a call of an unlisted function."""

from collections.abc import Iterator
from typing import Final

from sqlgate.admission import tables
from sqlgate.admission.calls import Calls
from sqlgate.admission.migrations.model import Concern
from sqlgate.catalog.model import TEMP, Relation
from sqlgate.policy.migrations import Migrations
from sqlgate.sql.equalities import equalities
from sqlgate.sql.facts import Call, Kind

_CHANGES: Final = frozenset({"update", "delete"})
_BATCHES: Final = (
    "To keep locks short and the WAL small, change a range of keys at a time, each in its own transaction."
)


def concerns_of_rows(calls: Calls, policy: Migrations, created: list[tuple[str, str]]) -> Iterator[Concern]:
    permissions, facts = calls.permissions, calls.facts
    if calls.unlisted:
        names = ", ".join(sorted({f"{function.schema}.{function.name}()" for function in calls.unlisted}))
        yield Concern("code", f"call {names}")
    for call, named in calls.resets:
        table = permissions.owner(named) or named  # `pg_get_serial_sequence` names a table
        if _is_migrated(policy, table.schema):
            unless = "" if facts.schema_change else _moves_forward(calls, call, named)
            words = f"set the sequence of {table.full_name}"
            yield Concern("destructive", words, named.oid, unless=unless, spares_new_table=not facts.schema_change)
    if not facts.only_plans:
        yield from _backfills(calls, policy, created)


def _is_migrated(policy: Migrations, schema: str) -> bool:
    return schema != TEMP and policy.covers(schema) and not policy.is_scratch(schema)


def _backfills(calls: Calls, policy: Migrations, created: list[tuple[str, str]]) -> Iterator[Concern]:
    permissions, facts, catalog = calls.permissions, calls.facts, calls.permissions.catalog
    written = [f"fill {'.'.join(new)}" for new in created if _is_migrated(policy, new[0])]
    written *= bool(facts.schema_change and facts.schema_change.runs_query)
    for use, relation in calls.relations if facts.kind is Kind.QUERY else ():
        query = (use.statement or {}).get("selectStmt", {}).get("SelectStmt", {})
        if use.is_target and not (use.operations == {"insert"} and (not query or "valuesLists" in query)):
            *_, table = tables.written(permissions, relation)
            changes = " or ".join(sorted(use.operations - {"select"}))
            written += [f"{changes} many rows of {relation.full_name}"] * _is_migrated(policy, table.schema)
    if written:
        read = (each for _, named in calls.relations for each in catalog.reachable(named, "source"))
        sources = tuple(dict.fromkeys(each.oid for each in read if each.kind in "rpm"))
        makes_rows = any(call.name.name == "generate_series" for call in facts.calls)
        words, bounds = " and ".join(written), tuple(_bounds(calls))
        yield Concern("blocking", words, backfill=() if makes_rows else sources, advice=_BATCHES, bounds=bounds)


def _bounds(calls: Calls) -> Iterator[tuple[str, int]]:
    catalog, targets = calls.permissions.catalog, [use for use, _ in calls.relations if use.is_target]
    inserts = bool(calls.facts.schema_change) or any("insert" in use.operations for use in targets)
    for use, relation in calls.relations:
        key = set(catalog.linked_columns("key", relation, relation))
        if key and key == {each.column for each in equalities(use, key) if each.is_required and not each.array}:
            continue
        operations = ["insert"] * inserts
        if use.is_target:  # an upsert changes no more rows than it is given
            operations = [] if "onConflictClause" in (use.statement or {}) else sorted(use.operations & _CHANGES)
        yield from ((op, each.oid) for op in operations for each in catalog.reachable(relation, "source"))


def _moves_forward(calls: Calls, call: Call, sequence: Relation) -> str:
    """The sequence has never been used, or the value is ahead of it and leaves it room."""
    value = calls.facts.constants.text(call.arguments[1]) or ""
    if sequence.kind != "S" or not (value.isascii() and value.isdecimal()):
        return ""
    return f"""(SELECT seqincrement > 0 AND {value} < seqmax / 2
        AND {value} > coalesce(pg_sequence_last_value(seqrelid), 0) FROM pg_sequence WHERE seqrelid = {sequence.oid})"""
