"""Keeps a summary true, such as a maximum, a latest time or a flag, or else marks its row as in doubt.

A later row can count in a summary without moving it, so that an unchanged summary's old value may still be wrong. If a
trigger works the value out afresh as the undo writes, that value stands. Otherwise the old value comes back only if
no later row may count in it.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Final

from sqlgate.undo.database import Refused
from sqlgate.undo.later_rows import LaterRows
from sqlgate.undo.plan import Plan, Reversal, RowPair
from sqlgate.undo.tables import Row, Table, Tables, taking
from sqlgate.undo.triggers import Triggers
from sqlgate.undo.upkeep import Upkeep

_OPPOSITE: Final = {"insert": "delete", "delete": "insert", "update": "update"}
_LATER_ROW: Final = "a trigger keeps it from {}, where a row that is not put back may count in it"
_LATER_CHANGE: Final = "a trigger keeps it from {}, which may have changed since"


class Summaries:
    def __init__(self, tables: Tables, triggers: Triggers, plan: Plan, *, triggers_fire: bool) -> None:
        self._tables, self._triggers, self._plan = tables, triggers, plan
        self._later, self._triggers_fire = LaterRows(tables, plan), triggers_fire
        self._watched: dict[Table, dict[int | None, list[Upkeep]]] = {}
        """The summaries that a trigger may work out afresh as the undo writes."""
        self._trusted: set[tuple[Table, int | None]] = set()
        """Those of them that no trigger keeps in any other way."""
        self._suspected: dict[tuple[Reversal, int], str] = {}
        """The trusted values that are in doubt unless their trigger does run, and why."""
        self._operations: dict[Table, set[str]] = {}
        self.sources: set[Table] = set()
        """The tables whose rows count in a watched summary."""

    def settle(self) -> None:
        """Before any row is written, and after the totals. Again whenever there are more conflicts."""
        plan = self._plan
        self._watched, self._trusted, self._suspected, self.sources = {}, set(), {}, set()
        self._operations = defaultdict(set)
        for one in plan.to_apply():
            self._operations[one.table].add(one.operation)
        written = list(self._operations)
        reached = (table for cause in written for table in self._triggers.effects(cause, _OPPOSITE))
        for table in dict.fromkeys((*written, *reached)):
            by_column = defaultdict[int | None, list[Upkeep]](list)
            for upkeep in self._triggers.upkeep(table) if table not in plan.left else ():
                by_column[upkeep.column].append(upkeep)
            for column, its in by_column.items():
                self._settle(table, column, its)

    def waits(self, one: Reversal) -> bool:
        """Whether writing it would hide what the triggers make of a summary."""
        return (
            one.table in self._watched
            and one.is_plain_update
            and any(at in self._watched[one.table] for at in one.changed)
        )

    def review(self, table: Table, moved: Sequence[RowPair]) -> Iterator[tuple[Row, Row, Row]]:
        """Takes what the undo has changed so far, which is all but what `waits`.

        Yields each row in which a trigger's value stands: as the undo found it, as it was to be, and as it is to be.
        """
        if not (watched := self._watched.get(table)):
            return
        its = self._plan.reversals.get(table, [])
        planned = {one.expected: one for one in its if one.expected and not one.conflict}
        skipped = {table.key_of(one.row) for one in its if one.conflict and table.key}
        derived = self._plan.derived.get(table)
        # A row in a new place with the same values is one for which the trigger came to the same result.
        places = {one.row: one.place for one, _ in self._suspected if one.table is table}
        rewritten = {row: row for place, row in self._tables.fetch(table, places) if places.get(row, place) != place}
        rewritten |= {before: after for before, after in moved if before and after}
        for before in dict.fromkeys((*planned, *rewritten)):
            one = planned.get(before) or Reversal(table, before, before)
            if one.wanted is None or (before not in planned and table.key_of(before) in skipped):
                continue
            left = one.derived if before in planned else derived.columns if derived and derived.is_whole else ()
            after = rewritten.get(before)
            columns = (at for at in watched if at is not None and at not in left)
            if standing := [at for at in columns if self._stands(one, at, after)]:
                yield before, one.wanted, taking(one.wanted, after or before, self._with_dependents(table, standing))
        if None in watched and not (derived and derived.is_whole):
            self._review_rows(table, its, moved, watched[None])

    def _settle(self, table: Table, column: int | None, upkeep: list[Upkeep]) -> None:
        reading = [each for each in upkeep if each.reads_source]
        firing = [each for each in reading if self._fires(each)]
        if firing:
            self._watched.setdefault(table, {})[column] = upkeep
            self.sources.update(each.source for each in firing)
        missed = {each: rows for each in _one_for_each_source(reading) if (rows := self._missed(upkeep, each))}
        is_recomputed = firing and not missed and all(each.is_recomputed for each in upkeep)
        if is_recomputed and table.key and not self._feeds_others(table, column):
            self._trusted.add((table, column))
        reversals = [one for one in self._plan.reversals.get(table, ()) if not one.conflict and _sets(one, column)]
        suspects: dict[Reversal, str] = {}
        for each in _telling(upkeep) if reversals else ():
            suspects |= self._with_later_rows(table, reversals, each)
        for each in _one_for_each_source(reading) if column is not None and (missed or not firing) else ():
            why = _LATER_CHANGE.format(each.source.name)
            if reversals and "SELECT" in each.source.privileges:
                suspects = dict.fromkeys(self._later.rewritten(table, reversals, each.source), why) | suspects
            if each in missed:
                suspects = dict.fromkeys(self._left_behind(table, each, missed[each]), why) | suspects
        for one, why in suspects.items():
            if column is not None and (table, column) in self._trusted and one.is_plain_update:
                self._suspected[one, column] = why
                self._note(table, column)
            else:
                self._doubt(one, column, why)

    def _feeds_others(self, table: Table, column: int | None) -> bool:
        """Whether triggers keep something from it in turn, which would get its old value."""
        if column is None or not any(effect.columns for effect in self._triggers.effects(table, ["update"]).values()):
            return False
        names = {table.names[at] for at in self._with_dependents(table, [column])}
        return any(names.intersection(self._triggers.code_of(trigger).words) for trigger in table.triggers)

    def _fires(self, upkeep: Upkeep) -> bool:
        events = set(upkeep.trigger.events)
        return self._triggers_fire and not events.isdisjoint(self._operations.get(upkeep.source, ()))

    def _missed(self, upkeep: Iterable[Upkeep], one_of_them: Upkeep) -> list[Reversal]:
        """The source's rows whose change a trigger has counted, and whose undoing none will."""
        source = one_of_them.source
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

    def _with_later_rows(self, table: Table, reversals: list[Reversal], upkeep: Upkeep) -> dict[Reversal, str]:
        try:
            with self._tables.database.savepoint():
                found, why = self._later.counting_in(table, reversals, upkeep), _LATER_ROW.format(upkeep.source.name)
        except Refused as error:
            found, why = set(reversals), f"a trigger keeps it from {upkeep.source.name}, which cannot be read: {error}"
        return {one: why for one in reversals if one in found}

    def _left_behind(self, table: Table, upkeep: Upkeep, missed: Sequence[Reversal]) -> list[Reversal]:
        """A later change may have made a row count that did not move the summary when it was written."""
        if "SELECT" not in table.privileges or table.hides_rows:
            return []
        its = self._plan.reversals.get(table, ())
        planned = {one.expected: one for one in its if not one.conflict}
        skipped = {table.key_of(one.row) for one in its if one.conflict and table.key}
        is_rewritten, since = self._later.summaries_of(table, upkeep, missed), min(one.since for one in missed)
        rows = (row for row in is_rewritten if table.key_of(row) not in skipped)
        found = [one for row in rows if (one := planned.get(row) or Reversal(table, row, row, since=since)).wanted]
        with_later_rows = self._with_later_rows(table, found, upkeep._replace(bound=None)) if found else {}
        return [one for one in found if is_rewritten[one.row] or one in with_later_rows]

    def _stands(self, one: Reversal, at: int, after: Row | None) -> bool:
        """Whether the column is to keep the value that triggers have left in it, in place of its old one."""
        table, now = one.table, (after or one.row)[at]
        suspicion = self._suspected.get((one, at), "")
        if now == (one.wanted or ())[at] or (now == one.row[at] and not suspicion):
            return False
        if after and (table, at) in self._trusted:
            self._note(table, at)
            return True
        self._doubt(one, at, suspicion or _LATER_CHANGE.format(self._watched[table][at][0].source.name))
        return False

    def _review_rows(
        self, table: Table, reversals: Sequence[Reversal], moved: Sequence[RowPair], upkeep: Sequence[Upkeep]
    ) -> None:
        """A summary's row that a trigger has added or removed, and that the undo would take back."""
        identity = table.key_of if table.key else tuple
        planned = {identity(row) for one in reversals for row in (one.expected, one.wanted) if row}
        halves = [pair for pair in moved if None in pair or not table.key]
        gone, new = (Counter(row for pair in halves if (row := pair[side])) for side in (0, 1))
        for row in (*(gone - new), *(new - gone)):
            if identity(row) not in planned:
                one = Reversal(table, None, row) if row in gone else Reversal(table, row, None)
                self._doubt(one, None, _LATER_CHANGE.format(upkeep[0].source.name))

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


def _one_for_each_source(upkeep: Iterable[Upkeep]) -> list[Upkeep]:
    return list({(each.source, each.link): each for each in upkeep}.values())


def _telling(upkeep: Sequence[Upkeep]) -> list[Upkeep]:
    """Where one statement takes in a new row and another starts afresh, the first says which rows can count."""
    bounded = {each.source for each in upkeep if each.bound}
    return list(
        {
            (each.source, each.link, each.bound): each
            for each in upkeep
            if not (each.is_recomputed and each.source in bounded)
            and (each.reads_source or each.trigger.events != ["delete"])
        }.values()
    )
