"""What a transaction of an agent with `migrations` has done, a statement at a time.

A person approves statements, and not the whole transaction, since tools add a bookkeeping row with a new timestamp.
So each statement's rows are kept apart. Those of an approved one are *excused* from thresholds and budgets.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from operator import mul
from typing import Final

from sqlgate.admission.migrations.model import Concern, Made, Migration
from sqlgate.admission.permissions import is_scratch
from sqlgate.admission.permit import Statement
from sqlgate.admission.risk import NO_RISK, Risk
from sqlgate.admission.verdict import Effects
from sqlgate.integrity.delta import NONE, Delta, Table
from sqlgate.integrity.snapshot import Counts

RowCounts = Mapping[Table, Counts]
_MAX_STEPS: Final = 20_000  # the rows of later ones must pass by themselves
_NO_MIGRATION: Final = Migration()


def added(*parts: RowCounts) -> dict[Table, Counts]:
    total: dict[Table, Counts] = {}
    for part in parts:
        for table, counts in part.items():
            total[table] = total.get(table, NONE).plus(counts)
    return total


@dataclass(eq=False)
class Step:
    statement: Statement
    effects: Effects
    concerns: list[Concern] = field(default_factory=list)
    named: Statement | None = None
    risk: Risk = NO_RISK
    is_approved: bool = False
    """Its text was, when it came. What it reached and its rows are compared at the commit."""
    is_put_off: bool = False
    """It was not run, and its transaction cannot commit."""
    loads_new_table: bool = False
    is_measured: bool = False
    rows: RowCounts = field(default_factory=dict)
    """Those that count towards thresholds."""
    free_rows: RowCounts = field(default_factory=dict)
    """Those that go by the kind of the change instead, such as a dropped table's."""
    changes: list[str] = field(default_factory=list)
    """To the schema, in words."""
    losses: list[str] = field(default_factory=list)
    """Those among them that need a person."""
    harmed: set[str] = field(default_factory=set)
    """The older tables that it dropped, or took a column from."""
    rewritten: list[int] = field(default_factory=list)
    made: Made = field(default_factory=set)
    unmade: Made = field(default_factory=set)
    """Names that the transaction had made, and that older parts have now taken."""

    @property
    def migration(self) -> Migration:
        return self.effects.migration or _NO_MIGRATION

    @property
    def needs_person(self) -> bool:
        return bool(self.concerns or self.losses or self.is_put_off)

    @property
    def unnamed_harm(self) -> set[str]:
        """The tables that lost or changed rows though its text does not name them."""
        agent, rows = self.statement.stamp.judge.agent, added(self.rows, self.free_rows)
        changed = (table for table, counts in rows.items() if counts.update or counts.delete)
        names = {".".join(table.lineage[0]) for table in changed if not is_scratch(agent, table.lineage)}
        return (names | self.harmed) - {*self.effects.tables}

    @property
    def lost_rows(self) -> dict[str, dict[str, int]]:
        """By table: those that its change of the schema deleted, or took a value from."""
        rows = self.free_rows if self.effects.destroys else {}
        lost = {table: counts._replace(insert=0) for table, counts in rows.items() if counts.update or counts.delete}
        return Delta(lost).by_name

    @property
    def must_wait(self) -> bool:
        """Whether it may not even run before a person has approved it."""
        return not self.is_approved and any(not each.may_run for each in self.concerns)

    def add_concerns(self, concerns: Iterable[Concern]) -> None:
        self.concerns += concerns

    def put_off(self) -> None:
        self.is_put_off = True

    def take_rows(self, before: Delta, after: Delta) -> None:
        catalog, effects = self.statement.stamp.judge.catalog, self.effects
        by_kind = {(each.oid, str(each.operation)) for each in effects.destroys if each.operation != "insert"}
        by_kind |= {(oid, op) for oid in effects.alters if catalog.relations[oid].kind == "m" for op in Counts._fields}
        if self.loads_new_table:
            loaded = (catalog.relations[oid] for oid, _ in effects.writes)
            by_kind |= {(each.oid, "insert") for table in loaded for each in catalog.reachable(table, "child")}
        unlimited = {(Table.of(catalog.relations[oid], catalog), operation) for oid, operation in by_kind}
        rows, free = {}, {}
        for table, counts in after.rows.items():
            if any(gained := counts.plus(before.rows.get(table, NONE), -1)):
                is_free = [self.migration.installs or (table, op) in unlimited for op in Counts._fields]
                free[table] = Counts(*map(mul, gained, is_free))
                rows[table] = gained.plus(free[table], -1)
        self.rows, self.free_rows = ({t: counts for t, counts in each.items() if any(counts)} for each in (rows, free))
        self.is_measured = True


class Steps:
    def __init__(self) -> None:
        self.all: list[Step] = []
        self.made: Made = set()
        self.changes_schema = False
        self.has_unapproved = False
        self.is_stopped = False
        """Nothing more may run until a person has been asked."""
        self.locks_out = False
        """It holds a lock that stops the application."""
        self.may_lock_out = False
        """It has run a statement that can take one, so its waits for locks are kept short."""

    def current(self, statement: Statement) -> Step | None:
        step = self.all[-1] if self.all else None
        return step if step and step.statement is statement and not (step.is_measured or step.is_put_off) else None

    def add(self, step: Step) -> None:
        """All that ran before it has been measured, so a step that has not was never sent."""
        if self.all and not (self.all[-1].is_measured or self.all[-1].is_put_off):
            self.go_back(len(self.all) - 1)
        self.all.append(step)
        self._take_up(step)

    def measured(self, step: Step) -> None:
        self._take_up(step)
        agent = step.statement.stamp.judge.agent
        has_rows = len(self.all) < _MAX_STEPS and not all(is_scratch(agent, table.lineage) for table in step.rows)
        if not (step.needs_person or step.is_approved or has_rows or step.free_rows or step.migration.changes_schema):
            self.all.pop()

    def go_back(self, length: int) -> None:
        kept, self.all, self.made = self.all[:length], [], set()
        self.changes_schema = self.has_unapproved = self.is_stopped = self.locks_out = self.may_lock_out = False
        for step in kept:
            self.all.append(step)
            self._take_up(step)

    def excused(self, steps: Iterable[Step]) -> dict[Table, Counts]:
        """The rows that count towards no limit, if these steps' are among them."""
        return added(*(step.free_rows for step in self.all), *(step.rows for step in steps))

    def _take_up(self, step: Step) -> None:
        self.made |= step.made
        self.made -= step.unmade
        self.changes_schema |= step.migration.changes_schema
        self.has_unapproved |= step.needs_person and not step.is_approved
        self.is_stopped |= step.is_put_off or (not step.is_approved and any(not c.may_run for c in step.concerns))
        self.may_lock_out |= not step.is_put_off and bool(step.migration.locks or step.migration.may_block)
        self.locks_out |= step.is_measured and any(oid not in self.made for oid, _ in step.migration.locks)
