"""The columns that the owner's triggers and functions fill with a new id or a random value, told from their words."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Final, NamedTuple

from sqlgate.admission.permissions import Permissions
from sqlgate.catalog import trigger_code
from sqlgate.catalog.trigger_code import Words
from sqlgate.catalog.walk import BODY
from sqlgate.integrity.examination import Query
from sqlgate.rows.model import TableRows
from sqlgate.sql.assignments import ID_GENERATORS

_DRAWING: Final = ID_GENERATORS | {"random", "gen_random_bytes", "gen_salt"}
_SOURCES: Final = f"SELECT oid::text, {BODY} FROM pg_proc WHERE oid = ANY ($1::text::oid[])"
_ID_TYPES: Final = ("smallint", "integer", "bigint", "uuid")


class _Write(NamedTuple):
    table: Words
    """Empty for the row that the trigger is about to store."""
    column: str | None
    is_drawn: bool
    fields: set[str]
    """Those of the new row that the value is made of, as `'T-' || new.id` is. None count if it may be looked up."""


async def drawn_by_code(
    tables: Collection[TableRows], defaulted: Mapping[int, set[str]], permissions: Permissions, query: Query
) -> dict[int, set[str]]:
    """By OID. `defaulted` has the columns of each table that a default draws."""
    catalog, found = permissions.catalog, defaultdict[int, set[str]](set)
    words = {routine.oid: set(routine.names) for routine in permissions.routines}
    # Calls are followed one step only: each column that counts as drawn is one that an approval does not pin.
    drawing = {routine.name for routine in permissions.routines if words[routine.oid] & _DRAWING} | _DRAWING
    triggers = {table.oid: catalog.bound_to(table.oid) for table in tables}
    near = {oid for oid in words for table in tables if oid in triggers[table.oid] or table.name in words[oid]}
    sources = await query(_SOURCES, [f"{{{','.join(map(str, near))}}}"], {}) if near else ()
    lookups = {"select", *(routine.name for routine in permissions.routines)}
    for function, source in sources or ():
        oid = int(function or 0)
        writes = list(_writes((source or b"").decode(errors="replace"), drawing, lookups))
        for table in tables:
            is_trigger, drawn = oid in triggers[table.oid], found[table.oid]
            here = [each for each in writes if (each.table[-1] == table.name if each.table else is_trigger)]
            is_new = all(before is None for before, _ in table.pairs)
            for write in here:
                is_from_id = is_new and not (write.table or write.fields.isdisjoint(drawn | defaulted[table.oid]))
                if write.column in table.columns and (write.is_drawn or is_from_id):
                    drawn.add(write.column)
            # A key can be drawn in ways that the words do not show, as into a record that is then inserted whole.
            if words[oid] & ID_GENERATORS and (is_trigger or table.name in words[oid]):
                drawn |= _id_key(table).difference(each.column for each in here)
    return found


def _id_key(table: TableRows) -> set[str]:
    is_id = len(table.key) == 1 and table.types[table.columns.index(table.key[0])] in _ID_TYPES
    return set(table.key) if is_id else set()


def _writes(source: str, drawing: set[str], lookups: set[str]) -> Iterator[_Write]:
    """`drawing` names the functions that draw a value, and `lookups` the words through which one may be looked up."""
    variables, drawn = set[str](), set[str]()

    def is_drawn(value: Words) -> bool:
        return not (
            drawing.isdisjoint(trigger_code.calls_in(value)) and drawn.isdisjoint(trigger_code.variables_in(value))
        )

    for statement in trigger_code.statements(source):
        for table, column, value, *_ in trigger_code.writes(statement):
            is_plain = lookups.isdisjoint(value) and variables.isdisjoint(value)
            yield _Write(table, column, is_drawn(value), trigger_code.new_fields_in(value) if is_plain else set())
        for name, value in trigger_code.assigned(statement):
            if len(name) == 1:
                variables.add(name[0])
                drawn.update(name if is_drawn(value) else ())
