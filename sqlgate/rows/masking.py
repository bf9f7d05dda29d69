"""What an agent's policy hid in the tables that it changed. It is kept with the rows, and so outlasts that policy."""

from msgspec import Struct
from msgspec.structs import replace

from sqlgate.policy.fields import Mask, stronger
from sqlgate.policy.model import Agent
from sqlgate.policy.scan import Secret
from sqlgate.rows.model import ChangedRows, TableRows


class TableMasks(Struct, omit_defaults=True, frozen=True):
    """The defaults hide all of a table."""

    shown: tuple[str, ...] = ()
    """The columns that the agent may select, masked or not. A table that it may not read has them too."""
    masks: dict[str, Mask] = {}
    is_readable: bool = False
    has_hidden_rows: bool = False
    """A row that changed may be one that the agent cannot read."""
    may_hold_copies: bool = False
    """The agent may not read it, and a trigger, a rule or a function may fill it from any column: an audit log."""
    ancestors: tuple[tuple[str, str], ...] = ()
    """The schema and name of each table whose rules cover it too."""
    generated: dict[str, list[str]] = {}
    """The sources of each generated column."""


class Masks(Struct, omit_defaults=True, frozen=True):
    tables: dict[int, TableMasks] = {}
    """By OID. Nothing is known of a table that is left out."""
    hides_columns: bool = False
    """In any table, changed or not."""
    redact: frozenset[Secret] = frozenset()
    """The agent's `scan.redact`."""


def masks_of(agent: Agent, tables: dict[int, TableMasks]) -> Masks:
    has_lists = bool(agent.columns) and any(lists.select is not None for lists in agent.columns.values())
    return Masks(tables, bool(agent.masks) or has_lists, agent.scan.redact)


def combined(first: Masks, second: Masks) -> Masks:
    """Hides what either hides."""
    tables = first.tables | second.tables
    for oid in first.tables.keys() & second.tables.keys():
        one, other = first.tables[oid], second.tables[oid]
        tables[oid] = TableMasks(
            shown=tuple(name for name in one.shown if name in other.shown),
            masks=other.masks | {name: stronger(mask, other.masks.get(name, mask)) for name, mask in one.masks.items()},
            is_readable=one.is_readable and other.is_readable,
            has_hidden_rows=one.has_hidden_rows or other.has_hidden_rows,
            may_hold_copies=one.may_hold_copies or other.may_hold_copies,
            ancestors=tuple(dict.fromkeys(one.ancestors + other.ancestors)),
            generated=one.generated | other.generated,
        )
    return Masks(tables, first.hides_columns or second.hides_columns, first.redact | second.redact)


def tightened(masks: Masks, rows: ChangedRows, agent: Agent) -> Masks:
    """Adds what the agent's policy has come to hide since. It goes by names, and needs no database."""
    known = ((table, masks.tables[table.oid]) for table in rows.tables if table.oid in masks.tables)
    return combined(masks, masks_of(agent, {table.oid: _by_name(table, kept, agent) for table, kept in known}))


def _by_name(table: TableRows, kept: TableMasks, agent: Agent) -> TableMasks:
    names = [(table.schema, table.name), *kept.ancestors]
    masks: dict[str, Mask] = {}
    for (pattern, column), mask in agent.masks.items():
        if any(pattern.matches(*name) for name in names):
            masks[column] = stronger(mask, masks.get(column, mask))
    lists = [
        lists.select
        for pattern, lists in agent.columns.items()
        if lists.select is not None and any(pattern.matches(*name) for name in names)
    ]
    shown = tuple(column for column in kept.shown if not lists or any(column in each for each in lists))
    for column, sources in kept.generated.items():
        if any(source in masks or source not in shown for source in sources):
            masks[column] = "redact"
    return replace(kept, shown=shown, masks=masks)
