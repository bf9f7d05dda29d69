"""What undoing some transactions comes to: for each row, how they left it and how it was before the first of them.

Composing them first means that a row is written once, however often it was changed, and that a trigger's `updated_at`
cannot make one step of the undo look like somebody's later change to the next.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Final, Literal, NamedTuple

from sqlgate.errors import SqlgateError
from sqlgate.policy.names import NamePattern
from sqlgate.rows.model import ChangedRows, TableRows, fields_of
from sqlgate.sql.grammar import quote_name
from sqlgate.undo.tables import UNKNOWN, Place, Row, Table, Tables, agree, filled, picker

Operation = Literal["insert", "update", "delete"]
RowPair = tuple[Row | None, Row | None]
_LOG_WORDS: Final = re.compile(
    r"(?<![a-z])(audit\w*|(change|event)?logs?|logged|hist|history|historical\w*|journal|trail|events|versions|outbox)"
    r"(?![a-z])",
    re.IGNORECASE,
)


class Source(NamedTuple):
    """One transaction's rows."""

    rows: ChangedRows
    named: Collection[str] = ()
    """The tables that its statements name. The others were changed by cascades, triggers and functions."""
    is_bridge: bool = False
    """It was undone already, or is that undo. It only accounts for what the two left different."""
    restarts_sequences: bool = False
    written: Mapping[str, Collection[str]] | None = None
    """The columns that its statements write, by table. If unknown, all those of the named tables."""
    appended_to: Collection[str] = ()
    """The tables in which only inserts were counted."""
    is_unfinished: bool = False
    """It is an undo of the same transactions, which skipped some rows."""
    xid: int = 0


@dataclass(slots=True, eq=False)
class Reversal:
    """One row. None stands for its absence."""

    table: Table
    expected: Row | None
    wanted: Row | None
    is_asked_for: bool = True
    place: Place | None = None
    conflict: str = ""
    """Why it is skipped."""
    written: frozenset[int] = frozenset()
    """The columns that statements may have set, as opposed to triggers."""
    derived: frozenset[int] = frozenset()
    """The columns that are left to triggers."""
    since: int = 0
    """The id of the first undone transaction that changed it."""
    until: int = 0
    """And of the last."""

    @property
    def operation(self) -> Operation:
        return "insert" if self.expected is None else "delete" if self.wanted is None else "update"

    @property
    def row(self) -> Row:
        return self.expected or self.wanted or ()

    @property
    def changed(self) -> list[int]:
        """The columns that an update sets."""
        return [] if self.expected is None or self.wanted is None else self.table.differing(self.expected, self.wanted)

    @property
    def is_plain_update(self) -> bool:
        """It touches no key, so no other row needs it done first."""
        return self.operation == "update" and self.table.constrained.isdisjoint(self.changed)


@dataclass
class Derived:
    """What triggers keep in one table, in step with rows that are not all put back."""

    columns: set[int] = field(default_factory=set)
    is_whole: bool = False
    """What they do to rows that the undo is not about stands too."""
    rows: set[Row] = field(default_factory=set)
    """They added these, and only they may remove them."""


@dataclass
class Plan:
    reversals: dict[Table, list[Reversal]] = field(default_factory=dict)
    named: set[str] = field(default_factory=set)
    leave: Sequence[NamePattern] = ()
    """The tables that the operator wants left alone."""
    left: dict[Table, str] = field(default_factory=dict)
    """The tables that stay as they are, or as triggers make them, and why."""
    restarted: set[Table] = field(default_factory=set)
    """Their sequences may have gone back to numbers that the restored rows have."""
    kept_as: dict[Table, int] = field(default_factory=dict)
    """The OID under which each table's rows were kept. One that was created again has another."""
    notes: dict[str, None] = field(default_factory=dict)
    incomplete: dict[Table, None] = field(default_factory=dict)
    """The transactions changed more of their rows than the plan has."""
    derived: dict[Table, Derived] = field(default_factory=dict)
    doubts: dict[Reversal, str] = field(default_factory=dict)
    """The rows that may come out wrong, and why."""
    xids: list[int] = field(default_factory=list)
    """Of the transactions, newest first."""
    _doubted: dict[tuple[Table, Row], Reversal] = field(default_factory=dict)

    def doubt(self, one: Reversal, why: str) -> None:
        """A row is listed once, with each reason."""
        one = self._doubted.setdefault((one.table, one.row), one)
        earlier = self.doubts.get(one, "")
        self.doubts[one] = earlier if why in earlier else f"{earlier}; {why}" if earlier else why

    def all(self) -> list[Reversal]:
        return [one for table, reversals in self.reversals.items() if table not in self.left for one in reversals]

    def to_apply(self) -> list[Reversal]:
        return [one for one in self.all() if not one.conflict]

    def conflicts(self) -> list[Reversal]:
        return [one for one in self.all() if one.conflict]

    def leaves(self, kept: TableRows) -> bool:
        is_named = any(pattern.matches(kept.schema, kept.name) for pattern in self.leave)
        return is_named or any(self.kept_as.get(table) == kept.oid for table in self.left if table not in self.derived)

    def is_only_appended_to(self, table: Table) -> bool:
        """Whether the transactions at most added rows to it, as a side effect, and nothing can refer to those."""
        is_side_effect = table.name not in self.named and any(other is not table for other in self.reversals)
        return is_side_effect and not table.incoming and all(r.wanted is None for r in self.reversals.get(table, ()))

    def decide_on(self, table: Table, is_appended_to: bool = True) -> None:
        """Removing rows from an audit trail would hide both the accident and its undo."""
        if any(pattern.matches(table.relation.schema, table.relation.name) for pattern in self.leave):
            self.left[table] = "--leave names it"
        elif is_appended_to and self.is_only_appended_to(table):
            if "DELETE" not in table.privileges:
                self.left[table] = "the role may not delete from it"
            elif _LOG_WORDS.search(table.name) and not self._loses_parents(table):
                self.left[table] = "it is a log"

    def _loses_parents(self, table: Table) -> bool:
        parents = {key.parent.root for key in table.outgoing}
        lists = (reversals for other, reversals in self.reversals.items() if other.relation.oid in parents)
        return any(one.wanted is None for reversals in lists for one in reversals)


def make_plan(tables: Tables, newest_first: Iterable[Source], leave: Sequence[NamePattern] = ()) -> Plan:
    plan, chains = Plan(leave=leave), defaultdict[Table, list[tuple[list[int | None], TableRows, Source]]](list)
    found: dict[tuple[int, str], Table | None] = {}
    to_recreate: dict[str, str] = {}
    lost_more_than_inserts: set[Table] = set()
    for source in newest_first:
        plan.named.update(source.named)
        plan.xids.append(source.xid)
        for kept in source.rows.tables:
            if (name := (kept.oid, kept.full_name)) not in found:
                found[name] = tables.find(kept)
            if table := found[name]:
                layout = _layout(table, kept)
                plan.kept_as[table] = kept.oid
                chains[table].append((layout, kept, source))
                if source.is_unfinished or (kept.gap and not source.is_bridge):
                    plan.incomplete[table] = None
                if kept.gap and not source.is_bridge and kept.full_name not in source.appended_to:
                    lost_more_than_inserts.add(table)
                if kept.full_name in source.named:
                    plan.named.add(table.name)
            if source.is_bridge or not kept.pairs:
                continue
            if table:
                if source.restarts_sequences or kept.dropped or kept.dropped_columns:
                    plan.restarted.add(table)
                to_recreate |= _columns_to_recreate(table, kept, layout, plan)
            elif not any(pattern.matches(kept.schema, kept.name) for pattern in leave):
                to_recreate.setdefault(kept.full_name, _definition(kept))
    if to_recreate:
        raise SqlgateError(
            "an undo restores rows, not the schema. First create these again, with their constraints, and with no"
            " default on a column until its values are back:\n  " + "\n  ".join(to_recreate.values())
        )
    for table, chain in chains.items():
        if reversals := _compose(table, chain):
            plan.reversals[table] = reversals
    for table, chain in chains.items():
        if table in plan.reversals or any(kept.gap for _, kept, _ in chain):
            plan.decide_on(table, is_appended_to=table not in lost_more_than_inserts)
    return plan


def _definition(kept: TableRows) -> str:
    parts = [f"{quote_name(name)} {type_}" for name, type_ in zip(kept.columns, kept.types, strict=True)]
    key = [f"PRIMARY KEY ({', '.join(map(quote_name, kept.key))})"] if kept.key else []
    return f"CREATE TABLE {quote_name(kept.schema, kept.name)} ({', '.join(parts + key)});"


def _layout(table: Table, kept: TableRows) -> list[int | None]:
    """For each present column, where its value is in a kept row."""
    layout = [kept.columns.index(name) if name in kept.columns else None for name in table.names]
    if kept.oid == table.relation.oid and not table.has_lost_columns:  # so a name that is gone was renamed
        return [at if at < len(kept.columns) else None for at in range(len(layout))]
    return layout


def _columns_to_recreate(table: Table, kept: TableRows, layout: list[int | None], plan: Plan) -> dict[str, str]:
    needed = {}
    for at, (name, type_) in enumerate(zip(kept.columns, kept.types, strict=True)):
        if at in layout:
            if (present := table.columns[layout.index(at)].type) != type_:
                plan.notes[f"{table.name}.{name} was {type_} and is {present}, so its values are converted."] = None
        elif name in kept.dropped_columns:
            needed[f"{table.name}.{name}"] = f"ALTER TABLE {table.relation.quoted} ADD {quote_name(name)} {type_};"
        else:
            plan.notes[f"{table.name} no longer has a column {name}, so its values are not restored."] = None
    return needed


def read_pairs(kept: TableRows, layout: Sequence[int | None]) -> list[RowPair]:
    is_unchanged = list(layout) == list(range(len(kept.columns))) and bool(layout)

    def read(text: bytes | None) -> Row | None:
        if text is None:
            return None
        fields = fields_of(text)
        return tuple(fields) if is_unchanged else tuple(UNKNOWN if at is None else fields[at] for at in layout)

    return [(read(before), read(after)) for before, after in kept.pairs]


def _written(source: Source, kept: TableRows, layout: Sequence[int | None]) -> frozenset[int]:
    unrecorded = kept.columns if kept.full_name in source.named else ()
    names = unrecorded if source.written is None else source.written.get(kept.full_name, ())
    return frozenset(at for at, kept_at in enumerate(layout) if kept_at is not None and kept.columns[kept_at] in names)


def _compose(table: Table, chain: Sequence[tuple[list[int | None], TableRows, Source]]) -> list[Reversal]:
    always_kept = [at for at in range(len(table.columns)) if all(layout[at] is not None for layout, *_ in chain)]
    content: Callable[[Row], Row] = tuple if len(always_kept) == len(table.columns) else picker(always_kept)
    identity = table.key_of if table.key and set(table.key) <= set(always_kept) else content
    reversals: list[Reversal] = []
    by_wanted: dict[Row, list[Reversal]] = defaultdict(list)
    inserted: dict[Row, list[Reversal]] = defaultdict(list)
    for number, (layout, kept, source) in enumerate(chain, 1):
        touched, is_bridge, written = [], source.is_bridge, _written(source, kept, layout)
        # Deletes go last, to meet the inserts that took their keys.
        for before, after in sorted(read_pairs(kept, layout), key=lambda pair: pair[1] is None):
            later = by_wanted.get(content(after)) if after is not None else inserted.get(identity(before or ()))
            if later and agree(later[-1].wanted or (), (after or ()) if later[-1].wanted else ()):
                reversal = later.pop()
                if reversal.expected is not None and after is not None and reversal.wanted is not None:
                    # A column that only this earlier transaction knew of was not changed by the later ones.
                    reversal.expected = filled(reversal.expected, after)
                    before = before and filled(before, reversal.wanted)
                reversal.wanted, reversal.is_asked_for = before, reversal.is_asked_for or not is_bridge
                reversal.written |= written
            else:
                reversals.append(
                    reversal := Reversal(table, after, before, is_asked_for=not is_bridge, written=written)
                )
            if not is_bridge:
                reversal.since, reversal.until = source.xid, reversal.until or source.xid
            if before is None:
                inserted[identity(after or ())].append(reversal)
            touched.append(reversal)
        # One transaction's rows changed all at once, so none of them leads to another.
        for reversal in touched if number < len(chain) else ():
            if reversal.wanted is not None:
                by_wanted[content(reversal.wanted)].append(reversal)
    return [one for one in reversals if one.is_asked_for and one.expected != one.wanted]
