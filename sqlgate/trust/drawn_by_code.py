"""The columns that the owner's triggers and functions fill with a new id or a random value, told from their words."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Final

from sqlgate.admission.permissions import Permissions
from sqlgate.catalog import trigger_code
from sqlgate.catalog.trigger_code import Words, Write
from sqlgate.integrity.examination import Query
from sqlgate.rows.model import TableRows
from sqlgate.sql.assignments import ID_GENERATORS

_DRAWING: Final = ID_GENERATORS | {"random", "gen_random_bytes", "gen_salt"}
_SOURCES: Final = """SELECT oid::text, coalesce(pg_get_function_sqlbody(oid), prosrc) FROM pg_proc
    WHERE oid = ANY ($1::text::oid[])"""


async def drawn_by_code(
    tables: Collection[TableRows], defaulted: Mapping[int, set[str]], permissions: Permissions, query: Query
) -> dict[int, set[str]]:
    """By OID. `defaulted` has the columns of each table that a default draws."""
    catalog, found = permissions.catalog, defaultdict[int, set[str]](set)
    words = {routine.oid: {*routine.bare, *routine.qualified} for routine in permissions.routines}
    drawing = {routine.name for routine in permissions.routines if words[routine.oid] & _DRAWING} | _DRAWING
    triggers = {table.oid: catalog.bound_to(table.oid) for table in tables}
    near = {oid for oid in words for table in tables if oid in triggers[table.oid] or table.name in words[oid]}
    sources = await query(_SOURCES, [f"{{{','.join(map(str, near))}}}"], {}) if near else ()
    for function, source in sources or ():
        oid = int(function or 0)
        writes = list(_writes((source or b"").decode(errors="replace"), drawing))
        for table in tables:
            is_trigger = oid in triggers[table.oid]
            # A key can be drawn in ways that the words do not show, as into a record that is then inserted whole.
            if len(table.key) == 1 and words[oid] & ID_GENERATORS and (is_trigger or table.name in words[oid]):
                found[table.oid].update(table.key)
            is_new = all(before is None for before, _ in table.pairs)
            for write, is_drawn in writes:
                ids = found[table.oid] | defaulted[table.oid] if is_new and not write.table else ()
                is_here = write.table[-1] == table.name if write.table else is_trigger
                if is_here and write.column in table.columns and (is_drawn or _is_made_of(write.value, ids)):
                    found[table.oid].add(write.column)
    return found


def _writes(source: str, drawing: set[str]) -> Iterator[tuple[Write, bool]]:
    """Each with whether its value comes from one of these functions, perhaps through variables."""
    variables = set[str]()

    def is_drawn(value: Words) -> bool:
        places = zip(["", *value], value, [*value[1:], ""], strict=False)
        return any(
            word in drawing if after == "(" else word in variables and before != "." for before, word, after in places
        )

    for statement in trigger_code.statements(source):
        yield from ((write, is_drawn(write.value)) for write in trigger_code.writes(statement))
        variables.update(
            name[0] for name, value in trigger_code.assigned(statement) if len(name) == 1 and is_drawn(value)
        )


def _is_made_of(value: Words, ids: Collection[str]) -> bool:
    """As `'T-' || new.id` is. What a query finds by an id is not."""
    fields = (value[at + 2] for at in range(len(value) - 2) if tuple(value[at : at + 2]) == ("new", "."))
    return "select" not in value and any(field in ids for field in fields)
