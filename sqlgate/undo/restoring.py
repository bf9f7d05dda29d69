"""Carries a plan out, inside the caller's transaction.

The owner's triggers fire again, so writing the old rows is not enough. Each round writes what still differs from the
goal and then measures all that has changed, in any table. That puts right a counter that was changed twice, and takes
back what a trigger did to rows that the undo was not about.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Final

from sqlgate.errors import SqlgateError
from sqlgate.rows.model import ChangedRows
from sqlgate.sql.grammar import quote_name
from sqlgate.undo.database import NO_PRIVILEGE, Database, Refused, encode
from sqlgate.undo.plan import Plan, Reversal, RowPair, read_pairs
from sqlgate.undo.remainder import Remainder
from sqlgate.undo.summaries import Summaries
from sqlgate.undo.tables import Table, Tables
from sqlgate.undo.writing import Writer

Measure = Callable[[], ChangedRows]
_MAX_ROUNDS: Final = 12
_FOREIGN_KEY: Final = "23503"


class NewConflicts(Exception):
    """Some rows could not be written. They are now marked in the plan, and the attempt must be rolled back."""


@dataclass
class Restored:
    changed: ChangedRows
    """All that the undo changed, as measured."""
    inexact: list[Reversal] = field(default_factory=list)
    """What triggers left different: each row as it is, and as it was."""
    recomputed: list[Reversal] = field(default_factory=list)
    """Likewise, the summaries that triggers rightly left different."""


def restore(tables: Tables, plan: Plan, summaries: Summaries, measure: Measure) -> Restored:
    rounds, recomputed = _Rounds(tables, plan, measure), list[Reversal]()
    if summaries.sources:
        # The rows that summaries count go first, to see what the triggers make of those.
        rounds.run(lambda one, is_first: (is_first or one.table in summaries.sources) and not summaries.waits(one))
        for table, remainder in rounds.restoring():
            standing = list(summaries.review(table, rounds.moved.get(table, ())))
            remainder.aim((found, new) for found, _, new in standing)
            remainder.note(rounds.moved.get(table, ()))
            recomputed += [Reversal(table, new, old) for _, old, new in standing]
    rounds.run(lambda *_: True)
    differences = [pair for _, remainder in rounds.restoring() for pair in remainder.left_over()]
    return Restored(rounds.changed, _judged(differences, plan, rounds.writer), recomputed)


class _Rounds:
    def __init__(self, tables: Tables, plan: Plan, measure: Measure) -> None:
        self._tables, self._plan, self._measure = tables, plan, measure
        self._remainders = {
            table: Remainder(tables, table, its, plan.derived.get(table)) for table, its in plan.reversals.items()
        }
        self.writer = Writer(tables.database, plan.named, apart=plan.derived)
        self.changed = ChangedRows([])
        self.moved: dict[Table, Sequence[RowPair]] = {}

    def restoring(self) -> list[tuple[Table, Remainder]]:
        return [(table, its) for table, its in self._remainders.items() if table not in self._plan.left]

    def run(self, is_due: Callable[[Reversal, bool], bool]) -> None:
        """Until no change is left that `is_due`, which is told whether the round is the first, or none helps."""
        seen = set()
        for number in range(_MAX_ROUNDS):
            left = (one for _, its in self.restoring() for one in its.to_write(self.writer.written))
            changes = [one for one in left if is_due(one, not number)]
            # The first round is left out: that its rows need a second write is the usual effect of a counter's trigger.
            state = frozenset((r.table, r.wanted or r.expected, *r.changed) for r in changes) if number else None
            if not changes or state in seen:
                break
            seen.add(state)
            self.writer.write(changes)
            _leave_append_only(self._plan, self.writer)
            self._take_stock()

    def _take_stock(self) -> None:
        tables, plan = self._tables, self._plan
        self.changed = self._measure()
        moved = {tables[kept.oid]: kept for kept in self.changed.tables}
        for table, kept in moved.items():
            if table not in self._remainders:
                self._remainders[table] = Remainder(tables, table, [], plan.derived.get(table))
                plan.decide_on(table, is_appended_to=all(before is None for before, _ in kept.pairs))
            if kept.gap and table not in plan.left:
                raise SqlgateError(f"cannot tell what the undo would change in {table.name}: {kept.gap}")
        for table, remainder in self.restoring():
            self.moved[table] = read_pairs(moved[table], range(len(table.columns))) if table in moved else []
            remainder.note(self.moved[table])


def _leave_append_only(plan: Plan, writer: Writer) -> None:
    refusals = {one.table: error for one, error in writer.errors.items() if one.wanted is None}
    for table, error in refusals.items():
        if error.sqlstate != _FOREIGN_KEY and plan.is_only_appended_to(table):
            plan.left[table] = f"it refuses deletes: {error}"


def _judged(differences: list[tuple[Reversal, Reversal | None]], plan: Plan, writer: Writer) -> list[Reversal]:
    """Returns what can be reported and lived with. A planned row that did not come back at all is a conflict."""
    errors = {(one.table, one.wanted or one.expected): error for one, error in writer.errors.items()}
    failures: list[tuple[Reversal, Refused | None]] = []
    inexact: list[Reversal] = []
    lost: list[Reversal] = []
    for one, planned in differences:
        table, error = one.table, errors.get((one.table, one.wanted or one.expected))
        if error and error.sqlstate == NO_PRIVILEGE and planned:
            raise SqlgateError(f"{error}. Grant that to the role, or name another role with --url")
        is_back = one.operation == "update" and set(one.changed).isdisjoint(table.key)
        if planned is None:
            (inexact if is_back or one.wanted is None else lost).append(one)
        elif is_back and not error and one.expected != planned.expected:
            inexact.append(one)
        elif planned.wanted is None and not error and plan.is_only_appended_to(table):
            plan.left[table] = "a trigger or rule keeps its rows"
        else:
            failures.append((planned, error))
    # A foreign key mostly fails because of another failure, which alone may be the conflict.
    causes = [(one, error) for one, error in failures if not error or error.sqlstate != _FOREIGN_KEY]
    for planned, error in causes or failures:
        planned.conflict = f"the database refuses it: {error}" if error else "a trigger or rule keeps it as it is"
    if failures:
        raise NewConflicts
    if lost:
        raise SqlgateError(
            f"a trigger or rule would remove {len(lost):,} other rows, of {lost[0].table.name}, "
            "which cannot be put back. The tables' owner can undo --without-triggers"
        )
    return [one for one in inexact if one.table not in plan.left]


@contextmanager
def triggers_disabled(database: Database, tables: Iterable[Table]) -> Iterator[list[Table]]:
    """And rules. Other sessions never see that: their writes to these tables wait until the transaction ends.

    Yields the tables with rules, whose readers wait too.
    """
    tables = sorted(tables, key=lambda table: table.relation.oid)
    triggers = [trigger for table in tables for trigger in table.triggers]
    try:
        for trigger in triggers:
            database.ask(f"ALTER TABLE ONLY {trigger.table} DISABLE {trigger.kind} {quote_name(trigger.name)}")
    except Refused as error:
        raise SqlgateError(f"--without-triggers needs the tables' owner, whom --url can name: {error}") from None
    yield [table for table in tables if table.has_rules]
    for trigger in triggers:
        mode = "ALWAYS " if trigger.mode == "A" else ""
        database.ask(f"ALTER TABLE ONLY {trigger.table} ENABLE {mode}{trigger.kind} {quote_name(trigger.name)}")


def advance_sequences(database: Database, plan: Plan) -> None:
    """After RESTART IDENTITY, or in a table made again, new rows would collide with the restored ones."""
    for table in plan.restarted:
        for column in table.columns:
            if column.sequence and column.category == "N":
                _advance(database, table, column.quoted, column.sequence, plan)


def _advance(database: Database, table: Table, column: str, sequence: str, plan: Plan) -> None:
    sql = f"""SELECT setval($1::regclass, highest) FROM {sequence}, pg_sequence,
            (SELECT max({column})::int8 AS highest FROM {table.relation.only}) AS restored
        WHERE seqrelid = $1::regclass AND seqincrement > 0 AND highest >= last_value + is_called::int"""
    try:
        with database.savepoint():
            if database.ask(sql, [encode(sequence)]):
                plan.notes[f"The sequence {sequence} is moved past the restored rows."] = None
    except Refused as error:
        plan.notes[f"Check that the sequence {sequence} is past the restored rows: {error}."] = None
