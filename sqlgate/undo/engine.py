"""An undo in the database: planned in a read-only transaction, or carried out in one that is left open."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Final, NamedTuple

from sqlgate.errors import SqlgateError
from sqlgate.policy.names import NamePattern
from sqlgate.undo import stamps
from sqlgate.undo.conflicts import Conflicts
from sqlgate.undo.database import Database
from sqlgate.undo.measuring import Measurement
from sqlgate.undo.plan import Plan, Reversal, Source, make_plan
from sqlgate.undo.restoring import NewConflicts, Restored, restore, triggers_disabled
from sqlgate.undo.summaries import Summaries
from sqlgate.undo.tables import Table, Tables
from sqlgate.undo.totals import Totals
from sqlgate.undo.triggers import Triggers

_MAX_ATTEMPTS: Final = 8


class Choices(NamedTuple):
    skip_conflicts: bool = False
    without_triggers: bool = False
    leave: Sequence[NamePattern] = ()
    allow_inexact: bool = False

    def stop(self, plan: Plan) -> bool:
        """Whether its conflicts or its doubts stop the undo."""
        return bool((not self.skip_conflicts and plan.conflicts()) or (not self.allow_inexact and plan.doubts))


class Undo:
    """Begins a transaction, and makes the plan. One that `writes` locks each row before comparing it."""

    def __init__(self, database: Database, newest_first: Iterable[Source], choices: Choices, *, writes: bool) -> None:
        self._database, self._choices = database, choices
        database.begin("READ COMMITTED READ WRITE" if writes else "REPEATABLE READ READ ONLY")
        self._tables = Tables(database, locks=writes)
        self.plan: Plan = make_plan(self._tables, newest_first, choices.leave)
        self._require(self._to_read())
        self._triggers = triggers = Triggers(self._tables, self.plan.reversals)
        totals = Totals(self._tables, triggers, self.plan, triggers_fire=not choices.without_triggers)
        self._conflicts = Conflicts(self._tables, self.plan, totals)
        self._summaries = Summaries(self._tables, triggers, self.plan, triggers_fire=not choices.without_triggers)
        self._conflicts.find()
        self._summaries.settle()
        if not (writes or choices.without_triggers or choices.allow_inexact):
            self.plan.notes |= dict.fromkeys(stamps.warn(triggers, self.plan))

    def require_rights_to_write(self) -> None:
        needs: dict[tuple[str, Table], None] = {}
        for one in self.plan.to_apply():
            table, operation = one.table, one.operation.upper()
            if operation in table.privileges or (operation, table) in needs:
                continue
            if operation != "UPDATE" or not {table.names[at] for at in one.changed} <= {*table.updatable_columns}:
                needs[operation, table] = None
        self._require(needs)

    def carry_out(self, witness: Database) -> Restored | None:
        """Gives None, with nothing to commit, if conflicts or doubts stop it. Some show only when rows are written."""
        self.require_rights_to_write()
        database, plan = self._database, self.plan
        measurement = Measurement(database, witness)
        # So that a violation is that of the statement which caused it, and no trigger fires after the measurement.
        database.ask("SET CONSTRAINTS ALL IMMEDIATE")
        for _ in range(_MAX_ATTEMPTS):
            if self._choices.stop(plan):
                return None
            silenced = self._reached(plan.to_apply()) if self._choices.without_triggers else []
            with suppress(NewConflicts), database.savepoint(), triggers_disabled(database, silenced) as locked:
                measurement.restart(locked)
                restored = restore(self._tables, plan, self._summaries, measurement.changed_rows)
                if not self._choices.allow_inexact:
                    plan.doubts |= stamps.altered(database, self._triggers, restored.inexact)
                return None if self._choices.stop(plan) else restored
            self._conflicts.spread()
            self._summaries.settle()
        raise SqlgateError(f"new conflicts came up in each of {_MAX_ATTEMPTS} attempts, so nothing is undone")

    def _reached(self, reversals: Sequence[Reversal]) -> list[Table]:
        """Their tables, and those on which a foreign key's action would run a statement."""
        losing = dict.fromkeys(one.table for one in reversals if one.expected is not None and not one.is_plain_update)
        children = (self._tables[key.child.root] for table in losing for key in table.incoming)
        return list(dict.fromkeys((*(one.table for one in reversals), *children)))

    def _to_read(self) -> list[tuple[str, Table]]:
        tables = self._reached(self.plan.all())
        if hiding := [table.name for table in tables if table.hides_rows]:
            raise SqlgateError(
                f"row security applies to {self._database.role} on {', '.join(hiding)}, so later changes could go"
                " unseen. Name the tables' owner, or a role with BYPASSRLS, with --url"
            )
        return [("SELECT", table) for table in tables if "SELECT" not in table.privileges]

    def _require(self, needs: Iterable[tuple[str, Table]]) -> None:
        role = self._database.role
        if grants := [f"GRANT {privilege} ON {table.relation.quoted} TO {role};" for privilege, table in needs]:
            raise SqlgateError(
                f"the role {role} lacks rights that this undo needs. Name another role with --url, or run:\n  "
                + "\n  ".join(grants)
            )
