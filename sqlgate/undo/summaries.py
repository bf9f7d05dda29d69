"""Keeps a summary true, such as a maximum, a latest time or a flag, or else marks its row as in doubt.

Somebody else's change can count in a summary without moving it, so an unchanged summary's old value may be wrong.

1. Before writing, `settle` finds the *suspects*: the summaries for which `OtherWriters` cannot rule that out.
2. If triggers that read the counted rows will fire, a summary is *watched*: it is not written until they have run.
   Any other suspect is in doubt at once.
3. `review` then looks at what the triggers made of it. If they came to the old value, that clears it. Another value
   stands if they always work it out afresh. Otherwise the row is in doubt.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Final

from sqlgate.undo.other_writers import OtherWriters
from sqlgate.undo.plan import Plan, Reversal, RowPair
from sqlgate.undo.tables import Place, Row, Table, Tables, taking
from sqlgate.undo.triggers import Triggers
from sqlgate.undo.upkeep import Upkeep

_OPPOSITE: Final = {"insert": "delete", "delete": "insert", "update": "update"}


@dataclass
class _Watch:
    """One summary that triggers may work out afresh as the undo writes."""

    sources: list[Table]
    is_trusted: bool
    """No trigger keeps it in any other way, so whatever they come to is right."""
    suspects: dict[Reversal, str] = field(default_factory=dict)
    """Why each is in doubt unless the triggers clear it."""

    @property
    def surprise(self) -> str:
        """Why a row is in doubt that they changed against expectation."""
        return f"a trigger keeps it from {self.sources[0].name}, which may have changed since"


class Summaries:
    def __init__(self, tables: Tables, triggers: Triggers, plan: Plan, *, triggers_fire: bool) -> None:
        self._tables, self._triggers, self._plan, self._triggers_fire = tables, triggers, plan, triggers_fire
        self._operations: dict[Table, set[str]] = {}
        self._watches: dict[Table, dict[int | None, _Watch]] = {}
        """By column. None stands for the row's being there at all."""
        self._waiting: set[Table] = set()
        """The tables in which a suspect is to be inserted or deleted."""
        self.sources: set[Table] = set()
        """The tables whose rows count in a watched summary."""

    def settle(self) -> None:
        """Before any row is written, and after the totals. Again whenever there are more conflicts."""
        self._operations, self._watches, self._waiting, self.sources = defaultdict(set), {}, set(), set()
        for one in self._plan.to_apply():
            self._operations[one.table].add(one.operation)
        written = list(self._operations)
        reached = (table for cause in written for table in self._triggers.effects(cause, _OPPOSITE))
        for table in dict.fromkeys((*written, *reached)):
            by_column = defaultdict[int | None, list[Upkeep]](list)
            for upkeep in self._triggers.upkeep(table) if table not in self._plan.left else ():
                by_column[upkeep.column].append(upkeep)
            for column, its in by_column.items():
                self._settle(table, column, its)

    def waits(self, one: Reversal) -> bool:
        """Whether writing it would hide what the triggers make of a summary."""
        if one.table in self._waiting and one.table not in self.sources:
            return True
        watches = self._watches.get(one.table)
        return watches is not None and one.is_plain_update and any(at in watches for at in one.changed)

    def review(self, table: Table, moved: Sequence[RowPair]) -> Iterator[tuple[Row, Row, Row]]:
        """Takes what the undo has changed so far, which is all but what `waits`.

        Yields each row in which a trigger's value stands: as the undo found it, as it was to be, and as it is to be.
        """
        if not (watches := self._watches.get(table)):
            return
        derived = self._plan.derived.get(table)
        left_to_triggers = derived.columns if derived and derived.is_whole else set()
        rewritten = self._rewritten(table, moved)
        planned = [one.expected for one in self._plan.reversals.get(table, ()) if one.expected and not one.conflict]
        for one in self._reversals_of(table, dict.fromkeys((*planned, *rewritten))):
            after, left = rewritten.get(one.row), one.derived if one.is_asked_for else left_to_triggers
            standing = [at for at in watches if at is not None and at not in left and self._stands(one, at, after)]
            if standing and one.wanted:
                yield one.row, one.wanted, taking(one.wanted, after or one.row, self._with_dependents(table, standing))
        self._review_inserts_and_deletes(table, moved)
        if None in watches and not (derived and derived.is_whole):
            self._review_unplanned_rows(table, moved)

    def _settle(self, table: Table, column: int | None, upkeep: list[Upkeep]) -> None:
        readers = [each for each in upkeep if each.reads_source]
        missed = {each.source: self._missed(each.source, upkeep) for each in readers}
        watch = self._watch(table, column, upkeep, misses_rows=any(missed.values()))
        planned = [one for one in self._plan.reversals.get(table, ()) if not one.conflict and _sets(one, column)]
        for each in dict.fromkeys(upkeep):
            others = OtherWriters(self._tables, self._plan, table, each)
            unseen = missed.get(each.source, [])
            stale = self._left_behind(table, others, unseen) if unseen and column is not None else []
            for one, why in others.suspects(list(dict.fromkeys((*planned, *stale)))).items():
                if watch and each.source in watch.sources and not unseen and _can_wait(one):
                    self._defer(watch, one, column, why)
                else:
                    self._doubt(one, column, why)

    def _watch(self, table: Table, column: int | None, upkeep: list[Upkeep], *, misses_rows: bool) -> _Watch | None:
        if not (sources := [each.source for each in upkeep if each.reads_source and self._fires(each)]):
            return None
        is_recomputed = not misses_rows and all(each.is_recomputed for each in upkeep)
        watch = _Watch(sources, is_trusted=is_recomputed and bool(table.key) and not self._feeds_others(table, column))
        self._watches.setdefault(table, {})[column] = watch
        self.sources.update(sources)
        return watch

    def _defer(self, watch: _Watch, one: Reversal, column: int | None, why: str) -> None:
        watch.suspects.setdefault(one, why)
        if one.operation != "update":
            self._waiting.add(one.table)
        elif watch.is_trusted and column is not None:
            self._note(one.table, column)

    def _feeds_others(self, table: Table, column: int | None) -> bool:
        """Whether triggers keep something from it in turn, which would get its old value."""
        if column is None or not any(effect.columns for effect in self._triggers.effects(table, ["update"]).values()):
            return False
        names = {table.names[at] for at in self._with_dependents(table, [column])}
        return any(names.intersection(self._triggers.code_of(trigger).words) for trigger in table.triggers)

    def _fires(self, upkeep: Upkeep) -> bool:
        events = set(upkeep.trigger.events)
        return self._triggers_fire and not events.isdisjoint(self._operations.get(upkeep.source, ()))

    def _missed(self, source: Table, upkeep: Iterable[Upkeep]) -> list[Reversal]:
        """The source's rows whose change a trigger has counted, and whose undoing none will."""
        triggers = [each.trigger for each in upkeep if each.source is source]
        events = {event for trigger in triggers for event in trigger.events}
        unseen = {
            operation
            for operation in self._operations.get(source, ())
            if _OPPOSITE[operation] in events and not (self._triggers_fire and operation in events)
        }
        words = {word for trigger in triggers for word in self._triggers.code_of(trigger).words}
        used = {at for at, name in enumerate(source.names) if name in words}
        return [
            one
            for one in (self._plan.reversals.get(source, ()) if unseen else ())
            if not one.conflict
            and one.operation in unseen
            and (one.operation != "update" or used.intersection(one.changed))
        ]

    def _left_behind(self, table: Table, others: OtherWriters, missed: Sequence[Reversal]) -> list[Reversal]:
        """The summaries of these rows. One that moved nothing when it was written may have come to count since."""
        if "SELECT" not in table.privileges or table.hides_rows:
            return []
        return self._reversals_of(table, {row: place for place, row in others.summaries_of(missed)})

    def _reversals_of(self, table: Table, rows: Mapping[Row, Place | None]) -> list[Reversal]:
        """For each present row that is neither skipped nor to be deleted: its reversal, or one that changes nothing."""
        its = self._plan.reversals.get(table, ())
        planned = {one.expected: one for one in its if not one.conflict}
        skipped = {table.key_of(one.row) for one in its if one.conflict and table.key}
        found = (
            planned.get(row) or Reversal(table, row, row, is_asked_for=False, place=place)
            for row, place in rows.items()
            if row in planned or table.key_of(row) not in skipped
        )
        return [one for one in found if one.wanted]

    def _rewritten(self, table: Table, moved: Sequence[RowPair]) -> dict[Row, Row]:
        """What triggers have made of each row that they wrote."""
        # A row in a new place with the same values is one for which the trigger came to the same result.
        places = {one.row: one.place for watch in self._watches[table].values() for one in watch.suspects if one.place}
        same = {row: row for place, row in self._tables.fetch(table, places) if places.get(row, place) != place}
        return same | {before: after for before, after in moved if before and after}

    def _stands(self, one: Reversal, at: int, after: Row | None) -> bool:
        """Whether the column is to keep the value that triggers have left in it, in place of its old one."""
        watch, now = self._watches[one.table][at], (after or one.row)[at]
        suspicion, is_unmoved = watch.suspects.get(one), now == one.row[at]
        if now == (one.wanted or ())[at] or (is_unmoved and not suspicion):
            return False
        # If the agent set the value itself, a trigger that left it so may have written only other columns.
        if after and watch.is_trusted and not (is_unmoved and at in one.written):
            self._note(one.table, at)
            return True
        self._doubt(one, at, suspicion or watch.surprise)
        return False

    def _review_inserts_and_deletes(self, table: Table, moved: Sequence[RowPair]) -> None:
        """Such a suspect is cleared if the triggers have made or removed the row themselves."""
        identity = table.key_of if table.key else tuple
        made = {identity(after): after for _, after in moved if after}
        removed = {before for before, after in moved if after is None or not table.key}
        for column, watch in self._watches[table].items():
            for one, why in ((one, why) for one, why in watch.suspects.items() if one.operation != "update"):
                row = made.get(identity(one.row))
                is_done = one.row in removed if column is None else row and row[column] == one.row[column]
                if not is_done or table in self.sources:  # a source's rows did not wait, so the undo wrote them
                    self._doubt(one, column, why)

    def _review_unplanned_rows(self, table: Table, moved: Sequence[RowPair]) -> None:
        """A summary's row that a trigger has added or removed, and that the undo would take back."""
        identity = table.key_of if table.key else tuple
        its = self._plan.reversals.get(table, ())
        planned = {identity(row) for one in its for row in (one.expected, one.wanted) if row}
        halves = [pair for pair in moved if None in pair or not table.key]
        gone, new = (Counter(row for pair in halves if (row := pair[side])) for side in (0, 1))
        for row in (*(gone - new), *(new - gone)):
            if identity(row) not in planned:
                one = Reversal(table, None, row) if row in gone else Reversal(table, row, None)
                self._doubt(one, None, self._watches[table][None].surprise)

    def _with_dependents(self, table: Table, columns: Sequence[int]) -> set[int]:
        generated = (at for at, column in enumerate(table.columns) if column.is_generated)
        return {*columns, *generated, *self._triggers.set_from(table, columns)}

    def _note(self, table: Table, at: int) -> None:
        self._plan.notes[f"{table.name}.{table.names[at]} gets the value that its trigger works out afresh."] = None

    def _doubt(self, one: Reversal, column: int | None, why: str) -> None:
        what = "the row" if column is None else one.table.names[column]
        self._plan.doubt(replace(one), f"{what} may be wrong: {why}")


def _sets(one: Reversal, column: int | None) -> bool:
    if column is None:
        return one.operation == "delete"
    return one.operation == "insert" or column in one.changed


def _can_wait(one: Reversal) -> bool:
    """Whether the counted rows can be put back before it."""
    return one.is_plain_update or (one.operation != "update" and not one.table.incoming)
