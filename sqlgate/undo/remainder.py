"""What is still to be written to one table, given what the undo is for and what it has changed so far."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from sqlgate.errors import SqlgateError
from sqlgate.undo.plan import Derived, Reversal, RowPair
from sqlgate.undo.tables import UNKNOWN, Place, Row, Table, Tables, assign, filled, picker, taking


class Remainder:
    def __init__(self, tables: Tables, table: Table, reversals: Sequence[Reversal], derived: Derived | None) -> None:
        self._tables, self._table, self._derived = tables, table, derived
        self._goal = {one: replace(one) for one in reversals if not one.conflict}
        self._skipped = {table.key_of(one.row) for one in reversals if one.conflict}
        self._aimed: dict[Reversal, Row] = {}
        self._moved: Sequence[RowPair] = ()
        self._has_written = False
        """From then on a row may be in another place, if only because a trigger has set it to what it was."""
        self._overruled: list[RowPair] = []
        """How a row is and how it should be, where a trigger will not have it so."""

    def note(self, moved: Sequence[RowPair]) -> None:
        """Takes all that the undo has changed in the table. What triggers do to a row in conflict stands."""
        self._has_written = True
        if self._derived:
            moved = list(self._not_derived(moved, self._derived))
        table, expected = self._table, {one.expected for one in self._goal.values()} if self._skipped else ()
        self._moved = [
            (before, after)
            for before, after in moved
            if not (before and after and self._skipped)
            or before in expected
            or table.key_of(before) not in self._skipped
        ]
        if unknown := [one for one in self._goal.values() if one.wanted and UNKNOWN in one.wanted]:
            # A column that is newer than a deleted row keeps whatever the insert gave it.
            wanted, arrived = [one.wanted or () for one in unknown], [after for _, after in self._moved if after]
            by_key = {table.key_of(row): row for row in arrived if table.key}
            equal = assign(wanted, [(Place(None, b"%d" % at), row) for at, row in enumerate(arrived)])
            for one, row, match in zip(unknown, wanted, equal, strict=True):
                one.wanted = filled(row, match[1] if match else by_key.get(table.key_of(row), row))

    def aim(self, changes: Iterable[tuple[Row, Row]]) -> None:
        """Each of these rows, as the undo found it, is to end as given in place of as it was."""
        planned = {one.expected: one for one in self._goal}
        for found, wanted in changes:
            one = planned.get(found) or Reversal(self._table, found, wanted)
            self._aimed[one] = wanted
            self._goal[one] = replace(one, wanted=wanted)

    def _not_derived(self, moved: Sequence[RowPair], derived: Derived) -> Iterator[RowPair]:
        """Leaves out what is left to triggers, and moves the goal along with it."""
        table, planned = self._table, {one.expected: one for one in self._goal if one.expected}
        self._goal |= {one: replace(one, wanted=self._aimed.get(one, one.wanted)) for one in self._goal if one.derived}
        generated = {at for at, column in enumerate(table.columns) if column.is_generated}
        has_inserts = any(one.operation == "insert" for one in self._goal)
        wanted = {table.key_of(one.wanted) for one in self._goal if one.wanted}
        for before, after in moved:
            one = planned.get(before or ())
            if before and after:
                if columns := one.derived if one else derived.columns if derived.is_whole else None:
                    before = taking(before, after, columns := {*columns, *generated})
                    if one:
                        goal = taking(self._goal[one].wanted or (), after, columns)
                        self._goal[one] = replace(one, expected=before, wanted=goal)
                if before != after:
                    yield before, after
                continue
            key = table.key_of(before or after or ())
            is_skipped = bool(table.key and derived.columns) and key in self._skipped and key not in wanted
            is_new = bool(after and derived.is_whole and (table.key or not derived.columns))
            if one or not (is_skipped or before in derived.rows or (is_new and not has_inserts and key not in wanted)):
                yield before, after

    def to_write(self, written: Mapping[Place, Row]) -> list[Reversal]:
        surplus, lacking = self._balance(self._overruled)
        if self._has_written or self._derived:
            present = self._tables.fetch(self._table, surplus)
        else:
            present = [(one.place, one.row) for one in self._goal if one.place]
        # Among equal rows, take the ones just written.
        present.sort(key=lambda one: one[0] in written)
        changes = []
        for match in assign(surplus, present):
            if match is None:
                raise SqlgateError(f"a row of {self._table.name} changed while it was being put back: try again")
            place, row = match
            if (wanted := written.get(place)) is not None and lacking[wanted] > 0:
                lacking[wanted] -= 1
                self._overruled.append((row, wanted))
            else:
                changes.append(Reversal(self._table, row, None, place=place))
        return self._paired(changes, lacking)

    def left_over(self) -> list[tuple[Reversal, Reversal | None]]:
        """Each difference from the goal, with the planned reversal that it belongs to, if any."""
        surplus, lacking = self._balance(())
        table, changes = self._table, [Reversal(self._table, row, None) for row in surplus]
        if not (differences := self._paired(changes, lacking)):
            return []
        by_row = {row: one for one, goal in self._goal.items() for row in (goal.expected, goal.wanted) if row}
        by_key = {table.key_of(one.row): one for one in self._goal if table.key}
        return [(one, by_row.get(one.wanted or one.row) or by_key.get(table.key_of(one.row))) for one in differences]

    def _balance(self, accepted: Sequence[RowPair]) -> tuple[list[Row], Counter[Row]]:
        """The rows that are there and should not be, and those that should be and are not."""
        goal = [(one.expected, one.wanted) for one in self._goal.values()]
        plus, minus = Counter[Row](), Counter[Row]()
        for pairs, firsts, seconds in ((goal, plus, minus), (self._moved, minus, plus), (accepted, minus, plus)):
            firsts.update(first for first, _ in pairs if first is not None)
            seconds.update(second for _, second in pairs if second is not None)
        if plus.keys().isdisjoint(minus):  # as before the first write
            return list(plus.elements()), minus
        if plus.items() == minus.items():  # as after the last
            return [], Counter()
        return list((plus - minus).elements()), minus - plus

    def _paired(self, changes: list[Reversal], lacking: Counter[Row]) -> list[Reversal]:
        """Makes updates of as many deletes and inserts as it can, since an update sets off no cascade."""
        table = self._table

        def pair(of_present: Callable[[Row], Row | None], of_wanted: Callable[[Row], Row]) -> None:
            candidates = defaultdict(list)
            for row in lacking.elements():
                candidates[of_wanted(row)].append(row)
            for one in changes if candidates else ():
                if one.wanted is None and (found := candidates.get(of_present(one.row) or ())):
                    one.wanted = found.pop()
                    lacking[one.wanted] -= 1

        # By key first: then no key is both given up and taken, in whatever way the keys were shifted or swapped.
        if table.key:
            pair(table.key_of, table.key_of)
        if any(one.wanted is None for one in changes) and lacking.total():
            origins = {after: before for before, after in self._moved if before and after}
            goals = {one.expected: one.wanted for one in self._goal.values()}
            pair(lambda row: goals.get(origin := origins.get(row, row), origin), tuple)
            if self._moved and (alike := self._alike([one.row for one in changes if one.wanted is None], lacking)):
                pair(picker(alike), picker(alike))
        inserts = [Reversal(table, None, row) for row in lacking.elements()]
        return [one for one in changes if one.wanted is None or one.changed] + inserts

    def _alike(self, surplus: Sequence[Row], lacking: Counter[Row]) -> list[int]:
        """If these look like the same rows, of which a trigger has altered some columns: the other columns."""
        wanted, width = list(lacking.elements()), len(self._table.columns)
        same = [at for at in range(width) if Counter(r[at] for r in surplus) == Counter(r[at] for r in wanted)]
        return same if 2 * len(same) >= width or not self._table.key else []
