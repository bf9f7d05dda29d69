"""Tells a row that a trigger only stamps, as with the time, a user or a version, from one whose data it changes."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Final

from sqlgate.undo.database import Database, Parameters, decode, encode
from sqlgate.undo.plan import Plan, Reversal
from sqlgate.undo.tables import Column, Table
from sqlgate.undo.triggers import Triggers

ALTERED: Final = "a trigger or rule changes"
_VERSION: Final = re.compile(r"version|revision|(^|_)(rev|ver)($|_)", re.IGNORECASE)


def warn(triggers: Triggers, plan: Plan) -> list[str]:
    """For a preview, which fires no trigger and so can only go by their code."""
    warnings = {}
    for table, operation in dict.fromkeys((one.table, one.operation) for one in plan.to_apply() if one.wanted):
        for trigger, write in triggers.assignments(table, operation):
            if not _is_stamp(triggers, table, table.names.index(write.column or "")):
                warnings[table, write.column] = (
                    f"The trigger {trigger.name} sets {table.name}.{write.column}. If that gives another value than the"
                    " old one, --commit stops; --without-triggers puts back the old one."
                )
    return list(warnings.values())


def altered(database: Database, triggers: Triggers, inexact: Sequence[Reversal]) -> dict[Reversal, str]:
    """The rows in which triggers have left more than a stamp different, and where."""
    cells = defaultdict[tuple[Table, int], list[Reversal]](list)
    for one in inexact:
        for at in one.changed:
            cells[one.table, at].append(one)
    names = defaultdict[Reversal, list[str]](list)
    for (table, at), rows in cells.items():
        if not _is_stamp(triggers, table, at):
            column = table.columns[at]
            stamps = _present_times(database, column, {one.row[at] for one in rows})
            for one in rows:
                if one.row[at] not in stamps:
                    names[one].append(column.name)
    return {one: f"{ALTERED} {', '.join(its)}" for one, its in names.items()}


def _is_stamp(triggers: Triggers, table: Table, at: int) -> bool:
    """What any update would overwrite is not the application's to keep."""
    column = table.columns[at]
    return (column.category == "N" and bool(_VERSION.search(column.name))) or column.name in triggers.overwritten(table)


def _present_times(database: Database, column: Column, values: set[object]) -> set[str]:
    """Those within the undo's transaction, in UTC or the role's time zone, to the second."""
    if not (type_ := column.base_type).startswith(("timestamp", "date")) or column.category != "D":
        return set()
    parameters = Parameters([encode(database.time_zone)])
    sql = f"""SELECT value FROM unnest({parameters.array(values)}) AS value, unnest(ARRAY['UTC', $1]) AS zone
        WHERE value::{type_} BETWEEN timezone(zone, now() - interval '1s')::{type_}
            AND timezone(zone, clock_timestamp() + interval '1s')::{type_}"""
    return {decode(value) for (value,) in database.ask(sql, parameters)}
