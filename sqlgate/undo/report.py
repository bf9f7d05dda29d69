"""What an operator is told of an undo, under the masks of the agents whose work it is about."""

import hmac
import secrets
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Final, NamedTuple

from msgspec import structs

from sqlgate.ledger.rows import timestamp
from sqlgate.rows.masking import Masks
from sqlgate.rows.model import Change, Values
from sqlgate.rows.showing import ShownRow, TableView, line
from sqlgate.undo.engine import Choices
from sqlgate.undo.history import History, facts_of
from sqlgate.undo.plan import Plan, Reversal
from sqlgate.undo.stamps import ALTERED
from sqlgate.undo.tables import Row, Table

_FINGERPRINT_KEY: Final = secrets.token_bytes()
"""Without a key, a masked value could be found by trying each one against a fingerprint."""


class Summary(NamedTuple):
    """Of one transaction."""

    id: str
    time: str
    by: str
    statements: list[str]


class Line(NamedTuple):
    text: str
    conflict: str


@dataclass
class Report:
    history: History
    plan: Plan
    choices: Choices
    unmasked: bool
    obstacle: str = ""
    """What the preview found that would stop the undo from running."""
    record: str = ""
    """The undo's own, once it has committed."""
    inexact: list[Reversal] = field(default_factory=list)

    @property
    def is_blocked(self) -> bool:
        return self.choices.stop(self.plan)

    def transactions(self) -> list[Summary]:
        """Newest first."""
        summaries = []
        for one in reversed(self.history.asked):
            time, rows = timestamp(one.record.at), self.history.statements.get(one.id, ())
            if facts := facts_of(one):
                summaries.append(Summary(one.id, time, facts["operator"], [f"undo {' '.join(facts['undoes'])}"]))
            else:
                summaries.append(Summary(self.history.name_of(one), time, one.agent, [row.sql for row in rows]))
        return summaries

    def notes(self) -> list[str]:
        left = [f"{table.name} is not restored: {reason}." for table, reason in self.plan.left.items()]
        return [*self.history.notes, *self.plan.notes, *left]

    def outcome(self) -> str:
        """Of one that has committed."""
        parts = [f"Put back {amount(len(self.plan.to_apply()))}, recorded as {self.record}."]
        if conflicts := len(self.plan.conflicts()):
            parts.append(f"Skipped {amount(conflicts)} in conflict.")
        if self.inexact:
            tables = ", ".join(dict.fromkeys(one.table.name for one in self.inexact))
            parts.append(f"Triggers left {amount(len(self.inexact))} of {tables} different.")
        if self.plan.doubts:
            parts.append(f"Check the {amount(len(self.plan.doubts))} in doubt.")
        return " ".join(parts)

    def refusal(self) -> str:
        """Of one that its doubts stop."""
        remedy = "--allow-inexact goes ahead, for you to correct by hand."
        is_altered = all(why.startswith(ALTERED) for why in self.plan.doubts.values())
        if is_altered and not self.plan.derived and not self.choices.without_triggers:
            remedy = f"--without-triggers puts back the old values, and needs the tables' owner; {remedy}"
        return f"Nothing has changed, as {amount(len(self.plan.doubts))} could come out wrong. {remedy}"

    def counts(self) -> dict[str, dict[str, int]]:
        counts = defaultdict[str, Counter[str]](Counter)
        for one in self.plan.to_apply():
            counts[one.table.name][one.operation] += 1
        return {table: dict(operations) for table, operations in counts.items()}

    def masks(self) -> Masks:
        """By the tables' present OIDs."""
        masks, kept_as = self.history.masks, self.plan.kept_as
        present = {table.relation.oid: masks.tables[oid] for table, oid in kept_as.items() if oid in masks.tables}
        return structs.replace(masks, tables=masks.tables | present)

    def fingerprint(self) -> str:
        """Equal, within one process, for plans that would do the same."""
        reversals = (one for its in self.plan.reversals.values() for one in its)
        rows = sorted(ascii((one.table.name, one.expected, one.wanted, bool(one.conflict))) for one in reversals)
        return hmac.digest(_FINGERPRINT_KEY, "\n".join(rows).encode(), "sha256").hex()

    def lines(self, reversals: Sequence[Reversal], most: int | None) -> list[Line]:
        return [Line(line(row), self._reason(one)) for one, row in self._shown(reversals, most)]

    def as_json(self) -> Iterator[dict[str, Any]]:
        done = "restored" if self.record else "planned"
        problems = (("conflict", self.plan.conflicts()), ("doubt", list(self.plan.doubts)))
        for status, reversals in (*problems, (done, self.plan.to_apply()), ("inexact", self.inexact)):
            for one, row in self._shown(reversals):
                yield {"status": status, "reason": self._reason(one), **structs.asdict(row), "record": self.record}

    def _reason(self, one: Reversal) -> str:
        return one.conflict or self.plan.doubts.get(one, "")

    def _shown(self, reversals: Sequence[Reversal], most: int | None = None) -> Iterator[tuple[Reversal, ShownRow]]:
        masks, views = self.masks(), dict[Table, TableView]()
        for one in sorted(reversals, key=self._order)[:most]:
            if (table := one.table) not in views:
                views[table] = TableView(table.as_kept([]), masks, "unmasked" if self.unmasked else "operator")
            yield one, views[table].row(_change(one))

    def _order(self, one: Reversal) -> tuple[bool, str, list[tuple[int, str]]]:
        """The statements' own tables come first. Keys go by length, so that 9 is before 10."""
        table = one.table
        key = [(len(text := str(value)), text) for value in table.key_of(one.row)]
        return table.name not in self.plan.named, table.name, key


def _change(one: Reversal) -> Change:
    """Leaves out the columns that are newer than the kept row."""
    table = one.table

    def values(row: Row | None) -> Values | None:
        if row is None:
            return None
        fields = zip(table.names, row, one.expected or row, one.wanted or row, strict=True)
        return {name: value for name, value, *sides in fields if value is not ... and ... not in sides}

    before, after = values(one.expected), values(one.wanted)
    latest = after or before or {}
    return Change(one.operation, {table.names[at]: latest.get(table.names[at]) for at in table.key}, before, after)


def amount(rows: int) -> str:
    return f"{rows:,} row{'s' * (rows != 1)}"
