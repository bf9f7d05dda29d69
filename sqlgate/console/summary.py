"""What the incident report says, gathered in one pass over the ledger in bounded memory."""

from collections import Counter, OrderedDict
from datetime import datetime
from pathlib import Path

from msgspec import structs

from sqlgate.console.budget_use import PeakUse
from sqlgate.console.chart import Activity
from sqlgate.console.rendering import clip
from sqlgate.ledger.rows import EventRow, Row, StatementRow

MAX_LISTED = 200
MAX_NAMES = 500
OTHERS = "(all others)"
_MAX_PARAMETERS = 20
_REMEMBERED_VERDICTS = 50_000
_ROUTINE_EVENTS = frozenset({"login", "session", "logout", "settings", "own_schema"})


class Listing:
    """The first and the latest rows of a kind, so that a flood at either end cannot fill the list."""

    def __init__(self) -> None:
        self.rows: list[Row] = []
        self.total = 0

    def add(self, row: Row) -> None:
        self.total += 1
        if len(self.rows) == MAX_LISTED:
            del self.rows[MAX_LISTED // 2]
        self.rows.append(shortened(row))


def shortened(row: Row) -> Row:
    """Without the parts that can run to megabytes."""
    if isinstance(row, EventRow):
        return structs.replace(row, content=None)
    parameters = [value and clip(value, 200) for value in row.parameters[:_MAX_PARAMETERS]]
    if left_out := len(row.parameters) - len(parameters):
        parameters.append(f"… ({left_out:,} more parameters)")
    notes = {key: clip(str(value), 500) for key, value in row.notes.items()}
    return structs.replace(row, sql=clip(row.sql), normalized="", parameters=parameters, notes=notes)


def is_refusal(row: StatementRow) -> bool:
    return row.outcome in ("denied", "held") or (row.outcome == "rolled_back" and bool(row.reason))


def _counts(groups: dict[str, Counter[str]], name: str) -> Counter[str]:
    if name not in groups and len(groups) >= MAX_NAMES:
        name = OTHERS
    if name not in groups:
        groups[name] = Counter()
    return groups[name]


class Summary:
    def __init__(self, state_dir: Path) -> None:
        self.first = self.last = ""
        self.outcomes: Counter[str] = Counter()
        self.agents: dict[str, Counter[str]] = {}
        self.tables: dict[str, Counter[str]] = {}
        self.rules: dict[str, Counter[str]] = {}
        self.activity = Activity()
        self.budgets = PeakUse(state_dir)
        self.refusals, self.changes, self.events = Listing(), Listing(), Listing()
        self._verdicts: OrderedDict[tuple[str, bool], None] = OrderedDict()

    def add(self, row: Row) -> None:
        self.first, self.last = self.first or row.time, row.time
        if isinstance(row, EventRow):
            if row.event not in _ROUTINE_EVENTS:
                self.events.add(row)
            return
        at = datetime.fromisoformat(row.time).timestamp()
        self.outcomes[row.outcome] += 1
        _counts(self.agents, row.agent)[row.outcome] += 1
        self.activity.add(at, row.outcome)
        if is_refusal(row):
            _counts(self.rules, row.rule)[row.outcome] += 1
            self.refusals.add(row)
        if row.outcome in ("committed", "unknown") and row.tables and (row.delta or row.changes):
            self.changes.add(row)
        read, changed = self._add_read(row), self._add_delta(row)
        if spent := read if row.grant else read | changed:  # what a person allowed takes no budget
            self.budgets.add(row, at, spent)

    def _add_read(self, row: StatementRow) -> dict[str, int]:
        if not (row.rows and row.tables):
            return {}
        for table in row.tables:
            _counts(self.tables, table)["select"] += row.rows
        return {"select": row.rows, "bytes": row.bytes}

    def _add_delta(self, row: StatementRow) -> dict[str, int]:
        """Every statement of a transaction carries its delta, which must count once."""
        spent: dict[str, int] = {}
        kept = row.outcome == "committed"
        if not row.delta or not (kept or is_refusal(row)) or (row.verdict, kept) in self._verdicts:
            return spent
        self._verdicts[row.verdict, kept] = None
        if len(self._verdicts) > _REMEMBERED_VERDICTS:
            self._verdicts.popitem(last=False)
        for table, operations in row.delta.items():
            for operation, rows in operations.items():
                _counts(self.tables, table)[operation if kept else "stopped"] += rows
                if kept and rows and operation in ("insert", "update", "delete"):
                    spent[operation] = spent.get(operation, 0) + rows
        return spent
