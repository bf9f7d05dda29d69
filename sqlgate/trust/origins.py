"""Which values of a changed table would differ if the same statements ran again on the same rows."""

from collections.abc import Collection, Mapping
from types import MappingProxyType
from typing import Final, NamedTuple

from sqlgate.admission.permissions import Permissions
from sqlgate.catalog.model import Relation
from sqlgate.integrity.delta import Delta
from sqlgate.integrity.examination import Query
from sqlgate.rows.model import ChangedRows
from sqlgate.sql.assignments import Assignment
from sqlgate.trust.drawn_by_code import drawn_by_code

# A column with no table has a default that differs each time. One with a table is in a foreign key to it.
_COLUMNS: Final = r"""SELECT attrelid::text, attnum::text, NULL::text FROM pg_attribute
    JOIN pg_type t ON t.oid = atttypid LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
    WHERE attrelid = ANY ($1::text::oid[]) AND (attidentity <> '' OR EXISTS (
        SELECT FROM regexp_matches(coalesce(adbin, typdefaultbin)::text, ':funcid (\d+)', 'g') AS call
        JOIN pg_proc p ON p.oid = call[1]::oid
        WHERE provolatile = 'v' OR proname IN ('txid_current', 'pg_current_xact_id', 'pg_backend_pid')))
    UNION SELECT conrelid::text, unnest(conkey)::text, coalesce(pg_partition_root(confrelid), confrelid)::oid::text
    FROM pg_constraint WHERE contype = 'f' AND conrelid = ANY ($1::text::oid[])"""

_SESSION: Final = "SELECT pg_backend_pid()::text, inet_client_port()::text"


class Origins(NamedTuple):
    generated: frozenset[str] = frozenset()
    """The columns that get a new id, or another value that a volatile default or the owner's code draws."""
    derived: frozenset[str] = frozenset()
    """Postgres's generated columns, which follow from the others."""
    references: Mapping[str, set[int]] = MappingProxyType({})
    """The tables that each column's foreign keys lead to."""
    is_by_code: bool = False
    """No statement writes it: a trigger, a cascade or a function does."""
    has_counters: bool = False
    """It changes as a side effect of the rows that statements write."""


async def origins_of(
    rows: ChangedRows, delta: Delta, assigned: Collection[Assignment], permissions: Permissions, query: Query
) -> dict[int, Origins]:
    """By OID. If the server does not answer, no value is excused."""
    catalog = permissions.catalog
    tables = [(table, relation) for table in rows.tables if (relation := catalog.relations.get(table.oid))]
    oids = ",".join(str(table.oid) for table, _ in tables)
    links: dict[int, dict[int, set[int]]] = {}
    for oid, number, other in (await query(_COLUMNS, [f"{{{oids}}}"], {}) or ()) if tables else ():
        links.setdefault(int(oid or 0), {}).setdefault(int(number or 0), set()).add(int(other or 0))
    named = {name for name, _ in delta.asked}
    written = {table.shown_as for table in delta.rows if not named.isdisjoint(table.lineage)}
    uses = [(r, op) for table, r in tables if table.full_name in written for op in delta.by_name[table.full_name]]
    reached = {relation.oid for relation in permissions.reach.of(uses)[0]}
    names, found = {table.name for table, _ in tables}, {}
    linked = {
        table.oid: {
            c.name: links[table.oid][c.number] for c in relation.columns if c.number in links.get(table.oid, ())
        }
        for table, relation in tables
    }
    defaulted = {oid: {name for name, others in own.items() if not any(others)} for oid, own in linked.items()}
    drawn = await drawn_by_code([table for table, _ in tables], defaulted, permissions, query)
    for table, relation in tables:
        own = linked[table.oid]
        references = {name: others - {0} for name, others in own.items() if any(others)}
        is_by_code = table.full_name not in written
        # What goes to a view or a partition may end in any table.
        mine = [] if is_by_code else [each for each in assigned if each.table == table.name or each.table not in names]
        generated = defaulted[table.oid] | drawn[table.oid]
        generated |= _columns(relation, [each for each in mine if each.generates_id and each.table == table.name])
        generated -= {*references, *_columns(relation, [each for each in mine if not each.generates_id])}
        derived = frozenset(column.name for column in relation.columns if column.generated)
        found[table.oid] = Origins(
            frozenset(generated), derived, references, is_by_code, has_counters=is_by_code and table.oid in reached
        )
    return found


async def session_ids(query: Query) -> list[str]:
    """What an audit trigger may record of the connection, which a retry need not share."""
    return [value.decode() for row in await query(_SESSION, [], {}) or () for value in row if value]


def _columns(relation: Relation, assigned: Collection[Assignment]) -> set[str]:
    meant = {each.column for each in assigned}
    return {name for place, name in enumerate(relation.column_names) if not meant.isdisjoint((name, place, None))}
