"""Gate 2's verdicts on the values in changed rows: checks, sums, and `undo.required`.

The rows are boiled down to `RowFacts`, which hold no row and go into the ledger. The verdict is given on those.
"""

import decimal
import hashlib
from collections.abc import Iterator
from decimal import Decimal
from functools import lru_cache
from typing import Final, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from sqlgate.admission.verdict import Limit
from sqlgate.catalog.model import TEMP
from sqlgate.errors import Refusal
from sqlgate.integrity.delta import Delta
from sqlgate.integrity.verdicts import rolled_back
from sqlgate.policy.model import SUM, SUM_DIGITS, Agent, Thresholds
from sqlgate.policy.names import NamePattern
from sqlgate.policy.units import format_sum
from sqlgate.rows.model import TableRows, fields_of

Names = tuple[tuple[str, str], ...]
"""The schemas and names under which a policy can speak of a table's rows."""
_EXACT: Final = decimal.Context(prec=decimal.MAX_PREC, Emax=decimal.MAX_EMAX, Emin=decimal.MIN_EMIN)
_NO_CURRENCY: Final = str.maketrans("", "", "$,")
_ASK: Final = "Do not retry. Ask the owner, who can run `sqlgate policy check`."


class CheckResult(Struct, frozen=True, omit_defaults=True, gc=False):
    check: str
    """The `check_id` of its condition."""
    problem: str = ""
    """Empty if every row passed. Otherwise it ends a sentence that begins with the check."""
    is_quotable: bool = False
    """The condition names nothing that is hidden from the agent."""


class SumResult(Struct, frozen=True, omit_defaults=True, gc=False):
    column: str
    amount: Decimal | None = None
    """None if the table lacks the column, and with a problem."""
    problem: str = ""
    is_hidden: bool = False
    """The agent may not read the values, of which the amount could be one."""


class TableFacts(Struct, frozen=True, omit_defaults=True, gc=False):
    name: str
    names: Names
    checks: tuple[CheckResult, ...] = ()
    sums: tuple[SumResult, ...] = ()


class RowFacts(Struct, frozen=True, omit_defaults=True, gc=False):
    gaps: tuple[tuple[str, str], ...] = ()
    """Each table whose rows are incomplete, and why."""
    tables: tuple[TableFacts, ...] = ()
    """Those that have a check or a sum."""
    lost: tuple[str, ...] = ()
    """The patterns of checks and sums that match no table, as after a rename."""

    def for_ledger(self) -> "RowFacts":
        if not self.tables:
            return self
        tables = (replace(table, sums=tuple(s for s in table.sums if not s.is_hidden)) for table in self.tables)
        return replace(self, tables=tuple(tables))


class Sum(NamedTuple):
    pattern: NamePattern
    column: str
    most: Decimal

    def as_budget(self) -> Limit:
        return Limit(SUM, _in_millionths(self.most), sum_key(self.pattern, self.column))


class ValueRules(NamedTuple):
    checks: list[tuple[NamePattern, str]]
    thresholds: list[Sum]
    budgets: list[Sum]


def sums_in(limits: Thresholds) -> Iterator[Sum]:
    for pattern, table in limits.tables.items():
        yield from (Sum(pattern, column, most) for column, most in table.sum.items() if most is not None)


@lru_cache(maxsize=256)
def all_rules(agent: Agent) -> ValueRules:
    return ValueRules(list(agent.checks.items()), list(sums_in(agent.thresholds)), list(sums_in(agent.budgets)))


def patterns_of(agent: Agent) -> list[NamePattern]:
    rules = all_rules(agent)
    return [*agent.checks, *(each.pattern for each in (*rules.thresholds, *rules.budgets))]


@lru_cache(maxsize=8192)
def rules_on(agent: Agent, names: Names) -> ValueRules:
    def covers(pattern: NamePattern) -> bool:
        return any(pattern.matches(*name) for name in names)

    checks, *sums = all_rules(agent)
    covering = ([each for each in limits if covers(each.pattern)] for limits in sums)
    return ValueRules([check for check in checks if covers(check[0])], *covering)


@lru_cache(maxsize=1024)
def ruled_tables(delta: Delta, agent: Agent) -> dict[str, Names]:
    """The changed tables that have a check or a sum. A partition's rows go under its topmost table."""
    found: dict[str, Names] = {}
    for table in delta.rows if agent.judges_values else ():
        if table.lineage[0][0] != TEMP and any(rules_on(agent, table.lineage)):
            found[table.shown_as] = joined(found.get(table.shown_as, ()), table.lineage)
    return found


def joined(*names: Names) -> Names:
    return tuple(dict.fromkeys(name for each in names for name in each))


def check_id(condition: str) -> str:
    return hashlib.sha256(condition.encode()).hexdigest()[:32]


def sum_key(table: object, column: str) -> str:
    return f"{table}.{column}"


def from_millionths(amount: int) -> Decimal:
    return Decimal(amount) / Decimal(10) ** SUM_DIGITS


def _in_millionths(amount: Decimal) -> int:
    """Rounded up, so that many small changes cannot add up to nothing."""
    return int(_EXACT.scaleb(amount, SUM_DIGITS).to_integral_value(decimal.ROUND_CEILING))


def number_in(text: str) -> Decimal | None:
    try:
        number = Decimal(text.translate(_NO_CURRENCY))
    except decimal.InvalidOperation:
        return None
    return number if number.is_finite() else None


def total_change(table: TableRows, column: str) -> Decimal | None:
    """Of a column of numbers, row by row and without sign. None if a change is from or to no finite number."""
    at, total = table.columns.index(column), Decimal(0)
    for pair in table.pairs:
        texts = [(row and fields_of(row)[at]) or "0" for row in pair]
        if texts[0] != texts[1]:
            before, after = map(number_in, texts)
            if before is None or after is None:
                return None
            total = _EXACT.add(total, _EXACT.subtract(after, before).copy_abs())
    return total


def judge_values(agent: Agent, facts: RowFacts) -> Refusal | None:
    """No person and no token can overrule it. It quotes no amount, which could be a value that is hidden."""
    if agent.undo.required and facts.gaps:
        table, why = facts.gaps[0]
        message = f"the policy requires that changes can be undone, and not all rows of {table} could be kept: {why}"
        return rolled_back("undo.required", message, "Change fewer rows at a time, or ask the owner.")
    if facts.lost and any(str(pattern) in facts.lost for pattern in patterns_of(agent)):
        message = "a check or a sum in the policy names a table that is gone, and may have been meant for these rows"
        return rolled_back("check.misfit", message, _ASK)
    if not facts.tables:
        return None
    if refusal := next((refusal for table in facts.tables for refusal in _judge_table(table, agent)), None):
        return refusal
    for (pattern, column, most), amount in _totals(agent, facts, budgets=False).items():
        if amount > most:
            message = f"the transaction would change {pattern}.{column} by over its threshold of {format_sum(most)}"
            hint = "Increases and decreases both count. If the task needs more, ask the owner."
            return rolled_back(f"threshold.{SUM}", message, hint)
    return None


def is_unexamined(delta: Delta, agent: Agent, facts: RowFacts | None) -> bool:
    """Whether the policy asks something that the facts do not tell, as when they were gathered for another."""
    ruled = ruled_tables(delta, agent)
    if facts is None:
        return bool(ruled or (agent.undo.required and delta.rows))
    tables = {table.name: table for table in facts.tables}
    for name, names in ruled.items():
        rules, table = rules_on(agent, names), tables.get(name, TableFacts(name, ()))
        checks = {check_id(condition) for _, condition in rules.checks} - {each.check for each in table.checks}
        sums = {each.column for each in (*rules.thresholds, *rules.budgets)} - {each.column for each in table.sums}
        if checks or sums or not set(names) <= set(table.names):
            return True
    return False


def unexamined() -> Refusal:
    return rolled_back("check.unexamined", "the policy needs the changed rows, and they were not found", "Try again.")


def sum_charges(agent: Agent, facts: RowFacts) -> dict[Limit, int]:
    """An amount can have any number of digits, so one that is over a whole budget counts as just over it."""
    return {
        limit.as_budget(): _in_millionths(min(amount, limit.most + 1))
        for limit, amount in _totals(agent, facts, budgets=True).items()
        if amount
    }


def _judge_table(table: TableFacts, agent: Agent) -> Iterator[Refusal]:
    rules = rules_on(agent, table.names)
    checks, problems = {each.check: each for each in table.checks}, {each.column: each.problem for each in table.sums}
    for pattern, condition in rules.checks:
        if (result := checks.get(check_id(condition))) and result.problem:
            quoted = f" ({' '.join(condition.split())})" if result.is_quotable else ""
            hint = "Cascades and triggers count too. Keep within the check; if the task needs more, ask the owner."
            yield rolled_back("check", f"the check on {pattern}{quoted} {result.problem}", hint)
    for _, column, _ in (*rules.thresholds, *rules.budgets):
        if problem := problems.get(column):
            message = f"the changes to {table.name}.{column} cannot be added up: {problem}"
            yield rolled_back("check.sum", message, "The policy limits their sum. Ask the owner.")


def _totals(agent: Agent, facts: RowFacts, *, budgets: bool) -> dict[Sum, Decimal]:
    totals: dict[Sum, Decimal] = {}
    for table in facts.tables:
        rules, amounts = rules_on(agent, table.names), {each.column: each.amount for each in table.sums}
        for limit in rules.budgets if budgets else rules.thresholds:
            totals[limit] = _EXACT.add(totals.get(limit, 0), amounts.get(limit.column) or 0)
    return totals
