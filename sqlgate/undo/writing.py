"""Writes one round of changes in an order that the constraints accept.

Each table's inserts, updates and deletes are a statement. One that fails is tried again after the others. What is
still stuck then is tried as a single statement, which gets round a cycle of foreign keys; with spare values, which gets
round swapped unique ones; and at last in halves, which finds the rows at fault.
"""

from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from contextlib import suppress
from typing import Final, NamedTuple

from sqlgate.undo.database import NO_PRIVILEGE, Database, Parameters, Refused
from sqlgate.undo.plan import Operation, Reversal
from sqlgate.undo.tables import NUMBER, Column, Place, Row, Table, known

_COLLISIONS: Final = ("23505", "23P01")
_MAX_HALVINGS: Final = 2000
"""In one round. Beyond, rows that fail together are not told apart."""
_SAME_PLACE: Final = "t.ctid OPERATOR(pg_catalog.=) u.ctid AND t.tableoid OPERATOR(pg_catalog.=) u.tableoid"


class Step(NamedTuple):
    table: Table
    operation: Operation
    changes: Sequence[Reversal]

    def sql(self, parameters: Parameters) -> str:
        table, changes = self.table, self.changes
        rows, places = [one.wanted or () for one in changes], [one.place for one in changes if one.place]
        if self.operation == "delete":
            given = table.rows_sql(parameters, [], rows, places)
            return f"DELETE FROM {table.relation.only} AS t USING {given} AS u WHERE {_SAME_PLACE}"
        if self.operation == "update":
            positions = self.changed()
            settings = ", ".join("{0} = u.{0}".format(table.columns[at].quoted) for at in positions)
            given = table.rows_sql(parameters, positions, rows, places)
            return f"UPDATE {table.relation.only} AS t SET {settings} FROM {given} AS u WHERE {_SAME_PLACE}"
        positions = [at for at in known(rows[0]) if not table.columns[at].is_generated]
        names = ", ".join(table.columns[at].quoted for at in positions)
        target = f"{table.relation.quoted} ({names}) OVERRIDING SYSTEM VALUE" if names else table.relation.quoted
        return f"INSERT INTO {target} SELECT {names} FROM {table.rows_sql(parameters, positions, rows)} AS u"

    def changed(self) -> list[int]:
        return sorted({at for one in self.changes for at in one.changed})

    def as_replacement(self) -> list["Step"]:
        return [self._replace(operation="delete"), self._replace(operation="insert")]


class Writer:
    def __init__(self, database: Database, named: Iterable[str], apart: Container[Table]) -> None:
        """In the tables that are `apart`, an update sets no column just because another row's does."""
        self._database, self._named, self._apart = database, set(named), apart
        self._parked: set[Table] = set()
        self._halvings = 0
        self.written: dict[Place, Row] = {}
        """What each version that an update made should be. If it is not, a BEFORE trigger has overruled it."""
        self.errors: dict[Reversal, Refused] = {}
        """Of the latest round."""

    def write(self, changes: Iterable[Reversal]) -> None:
        self.errors, self._halvings = {}, 0
        waiting = self._in_order(changes)
        failed: list[tuple[list[Step], Refused]] = []
        while waiting:
            failed, stuck = [], list[list[Step]]()
            for unit in waiting:
                if _would_cascade_into(unit, stuck):
                    stuck.append(unit)
                elif error := self._try(unit):
                    stuck.append(unit)
                    failed.append((unit, error))
            if len(stuck) == len(waiting):
                break
            waiting = stuck
        if len(waiting) > 1 and not self._try([step for unit in waiting for step in unit]):
            return
        for unit, error in failed:
            if not (error.sqlstate in _COLLISIONS and self._park(unit[0])):
                self._halve(unit, error)

    def _in_order(self, changes: Iterable[Reversal]) -> list[list[Step]]:
        """Plain updates go last: a counter that is set before its trigger has fired could overshoot a CHECK."""
        groups: dict[tuple[Table, str, tuple[int, ...]], list[Reversal]] = defaultdict(list)
        for one in changes:
            kind: str = one.operation
            if kind == "update":
                changed = one.changed
                if any(one.table.columns[at].is_always_identity for at in changed):
                    kind = "replace"  # such a column can only be updated to its default
                elif one.table.constrained.isdisjoint(changed):
                    kind = "plain"
            columns = known(one.row) if kind == "insert" else tuple(one.changed) if one.table in self._apart else ()
            groups[one.table, kind, columns].append(one)
        depth = _depths({table: None for table, *_ in groups})

        def order(group: tuple[Table, str, tuple[int, ...]]) -> tuple[int, bool, int]:
            table, kind, _ = group
            if kind in ("delete", "plain"):
                return 1 + (kind == "plain"), kind == "plain" and table.name not in self._named, -depth[table]
            return 0, False, depth[table]

        units = []
        for group in sorted(groups, key=order):
            step = Step(group[0], groups[group][0].operation, groups[group])
            units.append(step.as_replacement() if group[1] == "replace" else [step])
        return units

    def _try(self, steps: Sequence[Step]) -> Refused | None:
        """Runs the steps as one statement, so that foreign keys are checked after all of them."""
        parameters, first = Parameters(), steps[0]
        if len(steps) == 1:
            is_watched = first.operation == "update" and not first.table.has_rules
            sql = first.sql(parameters) + f" RETURNING u.{NUMBER}, t.tableoid, t.ctid" * is_watched
        else:
            # Reading each one in turn fixes their order, and frees unique values before they are taken.
            ordered = sorted(steps, key=lambda step: ("delete", "update", "insert").index(step.operation))
            parts = ", ".join(f"s{at} AS ({step.sql(parameters)} RETURNING 1)" for at, step in enumerate(ordered))
            counts = " UNION ALL ".join(f"SELECT pg_catalog.count(*) FROM s{at}" for at in range(len(ordered)))
            sql = f"WITH {parts} {counts}"
        try:
            result = self._database.write(sql, parameters)
        except Refused as error:
            return error
        if len(steps) == 1:
            for number, tableoid, ctid in result:
                self.written[Place(tableoid, ctid)] = first.changes[int(number or 0) - 1].wanted or ()
        return None

    def _park(self, step: Step) -> bool:
        """Moves the rows off their unique values, once. The next round finds the wanted ones free."""
        table = step.table
        if step.operation != "update" or table in self._parked:
            return False
        self._parked.add(table)
        unique = {at for index in table.indexes for at in table.positions(index.columns)} - set(table.key)
        columns = [table.columns[at] for at in step.changed() if at in unique]
        if settings := [f"{column.quoted} = {spare}" for column in columns if (spare := _spare(table, column))]:
            parameters = Parameters()
            given = table.rows_sql(parameters, [], [], [one.place for one in step.changes if one.place])
            sql = f"UPDATE {table.relation.only} AS t SET {', '.join(settings)} FROM {given} AS u WHERE {_SAME_PLACE}"
            with suppress(Refused):
                self._database.write(sql, parameters)
                return True
        return False

    def _halve(self, unit: list[Step], error: Refused) -> None:
        colliding: list[Reversal] = []
        for changes, refusal in self._failing(unit, error):
            self.errors.update(dict.fromkeys(changes, refusal))
            if refusal.sqlstate in _COLLISIONS and unit[0].operation == "update":
                colliding += changes
        if len(colliding) > 1 and not self._try(unit[0]._replace(changes=colliding).as_replacement()):
            for one in colliding:
                del self.errors[one]

    def _failing(self, unit: list[Step], error: Refused) -> list[tuple[Sequence[Reversal], Refused]]:
        changes = unit[0].changes
        if len(changes) == 1 or error.sqlstate == NO_PRIVILEGE or self._halvings >= _MAX_HALVINGS:
            return [(changes, error)]
        self._halvings += 1
        failing = []
        for half in (changes[: len(changes) // 2], changes[len(changes) // 2 :]):
            part = [step._replace(changes=half) for step in unit]
            if refusal := self._try(part):
                failing += self._failing(part, refusal)
        return failing


def _spare(table: Table, column: Column) -> str | None:
    if column.is_nullable:
        return "NULL"
    if column.category == "N":
        return f"(SELECT pg_catalog.max({column.quoted}) FROM {table.relation.only}) OPERATOR(pg_catalog.+) u.{NUMBER}"
    return f"pg_catalog.concat('~', u.{NUMBER})" if column.category == "S" else None


def _would_cascade_into(unit: Sequence[Step], stuck: Iterable[Sequence[Step]]) -> bool:
    """A delete waits for the rows that have yet to stop referring to its table."""
    children = {key.child.root for key in unit[0].table.incoming} if unit[0].operation == "delete" else ()
    return any(other[0].operation != "insert" and other[0].table.relation.oid in children for other in stuck)


def _depths(tables: Iterable[Table]) -> dict[Table, int]:
    """A table is deeper than those that it refers to, except round a cycle."""
    by_oid = {table.relation.oid: table for table in tables}
    depths: dict[Table, int] = {}

    def depth(table: Table) -> int:
        if table not in depths:
            depths[table] = 0
            parents = (by_oid[key.parent.root] for key in table.outgoing if key.parent.root in by_oid)
            depths[table] = 1 + max(map(depth, parents), default=0)
        return depths[table]

    return {table: depth(table) for table in by_oid.values()}
