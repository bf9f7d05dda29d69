"""Boils a transaction's changed rows down to the facts that checks, sums and `undo.required` are judged by."""

import json
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from itertools import islice, product
from typing import Final

from sqlgate.admission.permissions import Permissions
from sqlgate.catalog.model import Relation
from sqlgate.errors import SqlgateError
from sqlgate.integrity.checks import failing_query, fit_check, is_quotable, reads_column, search_path, tables_under
from sqlgate.integrity.delta import Delta
from sqlgate.integrity.values import (
    CheckResult,
    Names,
    RowFacts,
    Sum,
    SumResult,
    TableFacts,
    check_id,
    joined,
    patterns_of,
    ruled_tables,
    rules_on,
    total_change,
)
from sqlgate.policy.model import Agent
from sqlgate.rows.model import ChangedRows, Pair, TableRows
from sqlgate.rows.reading import Rows

Query = Callable[[str, Sequence[str], Mapping[str, str]], Awaitable[Rows | None]]
"""Runs a statement in the transaction, with parameters, under `TEXT_SETTINGS` and further ones. None if it fails."""
_NOTHING: Final = RowFacts()
_UNCHANGED: Final = TableRows(0, "", "", (), (), (), [])
"""For a table whose writes left every row as it was."""
_PAIRS_AT_ONCE: Final = 2000
_MAX_GUESSED_PAIRS: Final = 10_000
_FAILS: Final = "fails for a row that the transaction would change"
_MAY_FAIL: Final = "may fail, and there is no telling which of the rows that moved became which"
_ERROR: Final = "could not be evaluated: Postgres raised an error"


async def examine(
    rows: ChangedRows, delta: Delta, permissions: Permissions, agents: Sequence[Agent], query: Query
) -> RowFacts:
    """For the rules of all these policies. `permissions` are those of the one in force."""
    gaps = tuple(rows.gaps.items())
    if not (agents := [agent for agent in agents if agent.judges_values]):
        return RowFacts(gaps) if gaps else _NOTHING
    catalog, found, names = permissions.catalog, dict[str, list[TableRows]](), dict[str, Names]()
    for table in rows.tables:
        found.setdefault(table.full_name, []).append(table)
        relation = catalog.relations.get(table.oid)
        names[table.full_name] = permissions.lineage(relation) if relation else ((table.schema, table.name),)
    for name, lineage in (each for agent in agents for each in ruled_tables(delta, agent).items()):
        names[name] = joined(names.get(name, ()), lineage)
    tables = []
    for name, lineage in names.items():
        rules = [rules_on(agent, lineage) for agent in agents]
        conditions = dict.fromkeys(condition for each in rules for _, condition in each.checks)
        sums = [limit for each in rules for limit in (*each.thresholds, *each.budgets)]
        for table in found.get(name, [_UNCHANGED]) if conditions or sums else ():
            examiner = _Examiner(table, permissions, query)
            checks = tuple([await examiner.check(condition) for condition in conditions])
            tables.append(TableFacts(name, lineage, checks, examiner.sums(sums)))
    patterns = (pattern for agent in agents for pattern in patterns_of(agent) if names)
    lost = sorted({str(pattern) for pattern in patterns if not tables_under(catalog, pattern)})
    return RowFacts(gaps, tuple(tables), tuple(lost))


class _Examiner:
    """Of one table."""

    def __init__(self, table: TableRows, permissions: Permissions, query: Query) -> None:
        self._table, self._catalog, self._query = table, permissions.catalog, query
        self._permissions = permissions
        self._gap = table.gap and f"not all of the changed rows were found, as {table.gap}"

    async def check(self, condition: str) -> CheckResult:
        table, name = self._table, check_id(condition)
        if self._gap or not table.pairs:
            return CheckResult(name, self._gap and f"could not be evaluated: {self._gap}")
        if (relation := self._catalog.relations.get(table.oid)) is None:
            return CheckResult(name, "cannot be evaluated for a table that is dropped: delete its rows first")
        try:
            check = fit_check(self._catalog, relation, condition)
        except SqlgateError:
            return CheckResult(name, "no longer fits the schema")
        problem = await self._problem(relation, condition, table.pairs, _FAILS)
        if check.compares_versions and table.has_unpaired and not problem:
            deleted = [before for before, after in table.pairs if after is None]
            inserted = [after for before, after in table.pairs if before is None]
            if len(deleted) * len(inserted) > _MAX_GUESSED_PAIRS:
                problem = _MAY_FAIL
            else:
                problem = await self._problem(relation, condition, product(deleted, inserted), _MAY_FAIL)
        return CheckResult(name, problem, bool(problem) and is_quotable(self._permissions, relation, condition))

    async def _problem(self, relation: Relation, condition: str, pairs: Iterable[Pair], if_false: str) -> str:
        sql, columns = failing_query(relation, condition), tuple(relation.column_names)
        # A notice from one of its functions could quote a value, and a subquery deserves an ordinary plan.
        settings = {
            "search_path": search_path(self._catalog, relation),
            "client_min_messages": "error",
            "enable_seqscan": "on",
        }
        texts = ([row and self._as_record(row, columns) for row in pair] for pair in pairs)
        while some := list(islice(texts, _PAIRS_AT_ONCE)):
            if (failing := await self._query(sql, [json.dumps(some, ensure_ascii=False)], settings)) is None:
                return _ERROR
            if failing:
                return if_false
        return ""

    def _as_record(self, row: bytes, columns: tuple[str, ...]) -> str:
        """The transaction may have dropped a column that the row still has."""
        if columns == self._table.columns:
            return row.decode(errors="surrogateescape")
        fields = map(self._table.values(row).get, columns)
        quoted = ("" if f is None else '"' + f.replace("\\", "\\\\").replace('"', '""') + '"' for f in fields)
        return f"({','.join(quoted)})"

    def sums(self, limits: Sequence[Sum]) -> tuple[SumResult, ...]:
        columns = dict.fromkeys(limit.column for limit in limits)
        return tuple(self._sum(column, [each for each in limits if each.column == column]) for column in columns)

    def _sum(self, column: str, limits: Sequence[Sum]) -> SumResult:
        table = self._table
        if table.columns and column not in table.columns:
            # A glob stands for those of its tables that have the column.
            others = (tables_under(self._catalog, limit.pattern) for limit in limits)
            is_elsewhere = all(any(column in other.column_names for other in each) for each in others)
            return SumResult(column, problem="" if is_elsewhere else "there is no such column")
        if self._gap or not table.pairs:
            return SumResult(column, problem=self._gap)
        if (amount := total_change(table, column)) is None:
            return SumResult(column, problem="one is not a finite number")
        return SumResult(column, amount, is_hidden=not reads_column(self._permissions, table.oid, column))
