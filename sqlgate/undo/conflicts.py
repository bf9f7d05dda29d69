"""Finds the rows that cannot be put back without harm to later work. It only reads, and may lock."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Final

from sqlgate.undo.database import Parameters
from sqlgate.undo.plan import Plan, Reversal
from sqlgate.undo.tables import (
    NUMBER,
    UNKNOWN,
    ForeignKey,
    Index,
    Place,
    Relation,
    Row,
    Table,
    Tables,
    agree,
    all_hold,
    assign,
    filled,
    picker,
)
from sqlgate.undo.totals import Totals

_AS_IT_WAS: Final = "it is already as it was"


class Conflicts:
    """Marks the plan's conflicts, and knows which other reversals each one takes with it."""

    def __init__(self, tables: Tables, plan: Plan, totals: Totals) -> None:
        self._tables, self._plan, self._totals = tables, plan, totals
        self._dependents: dict[Reversal, list[Reversal]] = defaultdict(list)
        self._at: dict[Place, Reversal] = {}
        self._reversals = {table: its for table, its in plan.reversals.items() if table not in plan.left}

    def find(self) -> None:
        for table, reversals in self._reversals.items():
            self._locate(table, reversals)
        for table in self._reversals:
            for index in table.indexes:
                self._check_index(table, index)
            for key in table.incoming:
                self._check_children(table, key)
            for key in table.outgoing:
                self._check_parents(table, key)
        self.spread()

    def spread(self) -> None:
        waiting = self._plan.conflicts()
        while waiting:
            cause = waiting.pop()
            for one in self._dependents.pop(cause, ()):
                if not one.conflict:
                    one.conflict = f"it depends on a row of {cause.table.name} that is in conflict"
                    waiting.append(one)
        self._totals.settle(self._dependents)

    def _locate(self, table: Table, reversals: Sequence[Reversal]) -> None:
        existing = [one for one in reversals if one.expected is not None]
        present = self._tables.fetch(table, (one.row for one in (reversals if table.key else existing)))
        by_key = {table.key_of(row): row for _, row in present} if table.key else {}
        for one, match in zip(existing, assign([one.row for one in existing], present), strict=True):
            if match:
                one.place, one.expected = match
                one.wanted = one.wanted and filled(one.wanted, match[1])
                self._at[match[0]] = one
            elif not table.key:
                one.conflict = "it has changed or gone since"
            elif (row := by_key.get(table.key_of(one.row))) is None:
                one.conflict = "it is gone"
            else:
                columns = ", ".join(table.names[at] for at in table.differing(row, one.row))
                one.conflict = f"it has changed since, in {columns}" if columns else "it has changed since"
        staying = {table.key_of(row): row for place, row in present if table.key and place not in self._at}
        for one in reversals if staying else ():
            if (
                one.wanted
                and not one.place
                and (row := staying.get(table.key_of(one.wanted)))
                and agree(row, one.wanted)
            ):
                one.conflict = _AS_IT_WAS

    def _check_index(self, table: Table, index: Index) -> None:
        positions = table.positions(index.columns)
        arriving = [one for one in self._changing(table, positions) if _has(one.wanted, positions, may_be_null=True)]
        if not arriving:
            return
        parameters, moving = Parameters(), set(self._changing(table, positions))
        keys = ", ".join(f"{key} AS k{number}" for number, key in enumerate(index.keys))
        given = table.rows_sql(parameters, positions, [one.wanted or () for one in arriving])
        collide = all_hold(
            (f"t.k{at}" for at in range(len(index.keys))),
            index.operators,
            (f"u.k{at}" for at in range(len(index.keys))),
        )
        sql = f"""WITH u AS MATERIALIZED (SELECT {NUMBER}, {keys} FROM {given} AS given WHERE {index.predicate})
            SELECT u.{NUMBER}, t.tableoid, t.ctid FROM u
                JOIN (SELECT tableoid, ctid, {keys} FROM {table.relation.only} WHERE {index.predicate}) AS t
                ON {collide}"""
        if all(operator.endswith(".=)") for operator in index.operators):  # any other join would be quadratic
            sql += (
                f" UNION ALL SELECT u.{NUMBER}, NULL, NULL FROM u JOIN u AS t ON {collide} AND t.{NUMBER} < u.{NUMBER}"
            )
        what = "its key" if index.is_primary else f"its value in {index.name}"
        for one, place in self._matches(sql, parameters, arriving):
            if (holder := self._at.get(place)) in moving:
                self._dependents[holder].append(one)
            else:
                one.conflict = one.conflict or f"another row has taken {what}"

    def _check_children(self, table: Table, key: ForeignKey) -> None:
        """A row that refers to a value which the undo removes would be cascaded into, or would stop it."""
        positions = table.positions(key.parent_columns)
        pick, changing = picker(positions), self._changing(table, positions)
        refilled = {pick(one.wanted): one for one in changing if one.wanted}
        leaving = []
        for one in changing:
            if one.place and _has(one.expected, positions):
                # Where a cascade would have followed the key, a row that stayed behind must be a later one.
                successor = None if key.follows_updates and one.wanted else refilled.get(pick(one.row))
                if successor:
                    self._dependents[successor].append(one)
                else:
                    leaving.append(one)
        if not leaving:
            return
        child, parameters = self._tables[key.child.root], Parameters()
        moving = set(self._changing(child, child.positions(key.child_columns)))
        given = table.rows_sql(parameters, positions, [one.row for one in leaving])
        test = all_hold(table.compared("u", key.parent_columns), key.operators, child.compared("t", key.child_columns))
        for one, place in self._matches(_join(given, key.child, test), parameters, leaving):
            if (referrer := self._at.get(place)) in moving:
                self._dependents[referrer].append(one)
            elif not one.conflict:
                one.conflict = f"a later row of {child.name} refers to it, through {key.name}"

    def _check_parents(self, table: Table, key: ForeignKey) -> None:
        positions = table.positions(key.child_columns)
        arriving = [one for one in self._changing(table, positions) if _has(one.wanted, positions)]
        # A key that only one partition has is left to the server.
        if not arriving or key.child.oid != table.relation.oid:
            return
        parent, parameters = self._tables[key.parent.root], Parameters()
        referenced = parent.positions(key.parent_columns)
        changing = self._changing(parent, referenced, in_conflict_too=True)
        providers = [one for one in changing if _has(one.wanted, referenced) and one.conflict != _AS_IT_WAS]
        given = table.rows_sql(parameters, positions, [one.wanted or () for one in arriving])
        test = all_hold(parent.compared("t", key.parent_columns), key.operators, table.compared("u", key.child_columns))
        has_parent = set()
        if providers:
            both = Parameters(parameters)
            provided = parent.rows_sql(both, referenced, [one.wanted or () for one in providers])
            sql = f"SELECT u.{NUMBER}, min(t.{NUMBER}) FROM {given} AS u JOIN {provided} AS t ON {test} GROUP BY 1"
            for number, provider in self._tables.database.ask(sql, both):
                has_parent.add(one := arriving[int(number or 0) - 1])
                self._dependents[providers[int(provider or 0) - 1]].append(one)
        if len(has_parent) < len(arriving) and "SELECT" in parent.privileges:
            leaving = {one for one in changing if not one.conflict}
            present = self._matches(_join(given, key.parent, test), parameters, arriving)
            has_parent.update(one for one, place in present if self._at.get(place) not in leaving)
            for one in arriving:
                if one not in has_parent:
                    one.conflict = one.conflict or f"the row of {parent.name} that it refers to is gone"

    def _changing(self, table: Table, positions: Sequence[int], in_conflict_too: bool = False) -> list[Reversal]:
        """The reversals that add, remove or alter a value in these columns."""
        pick = picker(positions)
        return [
            one
            for one in self._reversals.get(table, ())
            if (in_conflict_too or one.place or not one.conflict)
            and (one.expected is None or one.wanted is None or pick(one.expected) != pick(one.wanted))
        ]

    def _matches(self, sql: str, parameters: Parameters, among: Sequence[Reversal]) -> Iterator[tuple[Reversal, Place]]:
        for number, tableoid, ctid in self._tables.database.ask(sql, parameters):
            yield among[int(number or 0) - 1], Place(tableoid, ctid)


def _join(given: str, relation: Relation, test: str) -> str:
    return f"SELECT u.{NUMBER}, t.tableoid, t.ctid FROM {given} AS u JOIN {relation.only} AS t ON {test}"


def _has(row: Row | None, positions: Iterable[int], may_be_null: bool = False) -> bool:
    return row is not None and all(row[at] is not UNKNOWN and (may_be_null or row[at] is not None) for at in positions)
