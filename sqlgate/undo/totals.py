"""Keeps a total true when only some of the rows that it counts are put back.

Its old value would then be wrong. Triggers make the right one as those rows are written, so the undo leaves to them
each value that only they changed. Where they cannot make it, nobody knows it, and the row is marked as in doubt.
"""

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from typing import Final

from sqlgate.undo.database import Parameters
from sqlgate.undo.plan import Derived, Plan, Reversal
from sqlgate.undo.tables import NUMBER, UNKNOWN, Table, Tables, all_hold, taking
from sqlgate.undo.triggers import EVENTS, Effect, Triggers

_AGENTS_EVENTS: Final = {"insert": ("delete",), "delete": ("insert",), "update": EVENTS}
"""What a row has been through, by the operation that would put it back."""
_WHY: Final = "triggers keep it in step with rows that are not put back"


class Totals:
    def __init__(self, tables: Tables, triggers: Triggers, plan: Plan, *, triggers_fire: bool) -> None:
        self._tables, self._triggers, self._plan, self._triggers_fire = tables, triggers, plan, triggers_fire

    def settle(self, dependents: Mapping[Reversal, Sequence[Reversal]]) -> None:
        """Again whenever there are more conflicts. A row's `dependents` cannot be put back without it."""
        plan, skipped = self._plan, defaultdict[Table, list[Reversal]](list)
        for table, reversals in plan.reversals.items():
            if table not in plan.derived or table not in plan.left:
                skipped[table] = [one for one in reversals if one.conflict or table in plan.left]
        causes, effects, one_way = defaultdict[Table, list[Table]](list), defaultdict[Table, Effect](Effect), set()
        for cause in dict.fromkeys([*plan.incomplete, *(table for table in skipped if skipped[table])]):
            operations = {one.operation for one in skipped[cause]} if cause not in plan.incomplete else {"update"}
            events = {event for operation in operations for event in _AGENTS_EVENTS[operation]}
            back = self._triggers.effects(cause, EVENTS if "update" in operations else operations)
            for table, effect in self._triggers.effects(cause, events).items():
                causes[table].append(cause)
                columns = effect.columns - self._triggers.accumulated(table)
                effects[table].columns |= columns
                effects[table].inserts |= effect.inserts
                if not (self._triggers_fire and columns <= back.get(table, Effect()).columns):
                    one_way.add(table)
        # A total can itself be in conflict for one transaction and not for another.
        for cause in plan.reversals if any(skipped.values()) else ():
            for table, effect in self._triggers.effects(cause, EVENTS).items():
                if table not in causes and skipped[table] and table.key and effect.columns:
                    effects[table].columns |= effect.columns - self._triggers.accumulated(table)
        plan.doubts.clear()
        for table, effect in effects.items():
            if table not in plan.left:
                its = plan.reversals.get(table, ())
                awaited = {one for one in its if any(other.table is not table for other in dependents.get(one, ()))}
                related = self._related(table, causes[table], skipped)
                self._settle(table, effect, bool(causes[table]), related, awaited, table in one_way)

    def _settle(
        self,
        table: Table,
        effect: Effect,
        is_whole: bool,
        related: Container[Reversal],
        awaited: Container[Reversal],
        is_one_way: bool,
    ) -> None:
        plan, reversals = self._plan, self._plan.reversals.get(table, [])
        can_leave = self._triggers_fire and not is_one_way
        can_stay = can_leave and not self._triggers.accumulated(table)
        derived = plan.derived.setdefault(table, Derived())
        derived.columns |= effect.columns
        derived.is_whole |= is_whole and can_leave
        is_rollup = derived.is_whole and can_stay and effect.columns and (effect.inserts or not table.key)
        has_others = table.key and any(set(one.changed) - effect.columns for one in reversals)
        if is_rollup and not has_others and not any(one.written or one in awaited for one in reversals):
            plan.left[table] = _WHY
            return
        for one in reversals:
            if one.conflict or not (one in related or (is_whole and one.operation == "update")):
                continue
            columns = effect.columns.intersection(one.changed) if _keeps_its_key(one) else effect.columns
            if one.operation == "delete" and can_stay and not one.written and one not in awaited:
                derived.rows.add(one.row)
                plan.notes[f"Some rows that triggers added to {table.name} stay: {_WHY}."] = None
            elif _keeps_its_key(one) and can_leave and columns.isdisjoint({*one.written, *table.constrained}):
                one.derived |= effect.columns
                one.wanted = taking(one.wanted or (), one.row, columns)
                for at in sorted(columns):
                    plan.notes[f"{table.name}.{table.names[at]} is not set to its old value: {_WHY}."] = None
            elif columns:
                names = ", ".join(table.names[at] for at in sorted(columns))
                plan.doubt(replace(one), f"{names} may be wrong: {_WHY}")
        reversals[:] = [
            one
            for one in reversals
            if one.conflict or (one.changed if one.derived else one.wanted or one.row not in derived.rows)
        ]

    def _related(self, table: Table, causes: Sequence[Table], skipped: dict[Table, list[Reversal]]) -> set[Reversal]:
        """The rows in which a skipped row may count: those that it refers to, or without a foreign key, all."""
        reversals = self._plan.reversals.get(table, [])
        keys = {table.key_of(one.row) for one in skipped[table] if table.key}
        related = {one for one in reversals if table.key_of(one.row) in keys}
        is_tree = any(key.parent.root == table.relation.oid for key in table.outgoing)
        for cause in causes:
            links = [key for key in cause.outgoing if key.parent.root == table.relation.oid]
            counted = [row for one in skipped[cause] for row in (one.expected, one.wanted) if row]
            rows = [one.wanted or one.row for one in reversals]
            if not links or is_tree or cause in self._plan.incomplete or any(UNKNOWN in r for r in (*counted, *rows)):
                return set(reversals)
            for key in links if rows else ():
                parameters = Parameters()
                totals = table.rows_sql(parameters, table.positions(key.parent_columns), rows)
                parts = cause.rows_sql(parameters, cause.positions(key.child_columns), counted)
                sides = table.compared("t", key.parent_columns), cause.compared("u", key.child_columns)
                test = all_hold(sides[0], key.operators, sides[1])
                sql = f"SELECT DISTINCT t.{NUMBER} FROM {totals} AS t JOIN {parts} AS u ON {test}"
                related.update(reversals[int(at or 0) - 1] for (at,) in self._tables.database.ask(sql, parameters))
        return related


def _keeps_its_key(one: Reversal) -> bool:
    return one.operation == "update" and bool(one.table.key) and set(one.changed).isdisjoint(one.table.key)
