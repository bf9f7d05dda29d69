"""What the incident report says, gathered in one pass over the ledger in bounded memory."""

from collections import Counter
from datetime import datetime
from pathlib import Path

from sqlgate.console.budget_use import PeakUse
from sqlgate.console.chart import Activity
from sqlgate.console.listing import Listing, Seen, is_change, is_refusal
from sqlgate.ledger.proof import Proof
from sqlgate.ledger.rows import EventRow, Row, StatementRow

MAX_LISTED = 200
MAX_NAMES = 500
OTHERS = "(all others)"
_ROUTINE_EVENTS = frozenset({"login", "session", "logout", "settings", "own_schema"})


def _counts(groups: dict[str, Counter[str]], name: str) -> Counter[str]:
    if name not in groups and len(groups) >= MAX_NAMES:
        name = OTHERS
    if name not in groups:
        groups[name] = Counter()
    return groups[name]


class Summary:
    """Its figures count only what is proven, and a refused transaction once."""

    def __init__(self, state_dir: Path, public_key: Path | None = None) -> None:
        self.proof = Proof(public_key)
        self.first = self.last = ""
        self.outcomes: Counter[str] = Counter()
        self.agents: dict[str, Counter[str]] = {}
        self.tables: dict[str, Counter[str]] = {}
        self.rules: dict[str, Counter[str]] = {}
        self.activity = Activity()
        self.budgets = PeakUse(state_dir)
        self.refusals, self.changes, self.events, self.unproven = (
            Listing(self.proof, first=MAX_LISTED // 2, latest=MAX_LISTED // 2) for _ in range(4)
        )
        self._verdicts = Seen()

    def add(self, row: Row) -> None:
        if self.proof.is_unproven(row.id):
            self.unproven.add(row)
            return
        self.first, self.last = self.first or row.time, row.time
        if isinstance(row, EventRow):
            if row.event not in _ROUTINE_EVENTS:
                self.events.add(row)
            return
        at = datetime.fromisoformat(row.time).timestamp()
        if not is_refusal(row):
            self._count(row, at)
        elif self.refusals.add(row):
            self._count(row, at)
            _counts(self.rules, row.rule)[row.outcome] += 1
        if is_change(row):
            self.changes.add(row)
        read, changed = self._add_read(row), self._add_delta(row)
        if spent := read if row.grant else read | changed:  # what a person allowed takes no budget
            self.budgets.add(row, at, spent)

    def _count(self, row: StatementRow, at: float) -> None:
        self.outcomes[row.outcome] += 1
        _counts(self.agents, row.agent)[row.outcome] += 1
        self.activity.add(at, row.outcome)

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
        if not row.delta or not (kept or is_refusal(row)) or not self._verdicts.is_new((row.verdict, kept)):
            return spent
        for table, operations in row.delta.items():
            for operation, rows in operations.items():
                _counts(self.tables, table)[operation if kept else "stopped"] += rows
                if kept and rows and operation in ("insert", "update", "delete"):
                    spent[operation] = spent.get(operation, 0) + rows
        return spent
