"""Refuses a statement whose answer would be decided by masks, in place of the values behind them.

`hash` and `partial` keep which values are NULL, and `hash` keeps which are equal. Nothing else stays true.
"""

from collections.abc import Iterable
from typing import Final

from sqlgate.admission.privacy.masked_columns import MaskedColumns
from sqlgate.admission.privacy.value_checks import ValueChecks
from sqlgate.admission.verdict import ValueCheck
from sqlgate.errors import Refusal
from sqlgate.sql.expressions import Decision, Purpose
from sqlgate.sql.lineage import Lineage
from sqlgate.sql.origins import Compared, Given, NullTested, Origin, Stored, Value, stored_in

_DOING: Final[dict[Purpose, tuple[str, str]]] = {
    "filter": ("filtering by", "find the rows by another column"),
    "join": ("joining on", "join on another column"),
    "sort": ("sorting by", "sort by another column"),
    "group": ("grouping or DISTINCT on", "put its table's primary key beside it, or leave it out"),
    "combine": ("UNION, INTERSECT or EXCEPT on", "leave it out, or use UNION ALL"),
    "test": ("a test of", "select the column itself, or test another"),
    "compute": ("computing with", "select the column itself, or leave it out"),
    "cut": ("taking a part of", "select the column itself, or leave it out"),
    "default": ("COALESCE or concat on", "select the column itself, or leave it out"),
    "aggregate": ("an aggregate of", "use count(*) or another column"),
}
_HOW_TO_SEARCH: Final = (
    "It is searchable: test the bare column with =, IN or = ANY against constants or parameters,"
    " in the WHERE of the query that names its table."
)


class Meaning:
    def __init__(self, lineage: Lineage, columns: MaskedColumns, checks: ValueChecks) -> None:
        self._lineage, self._columns, self._checks = lineage, columns, checks

    def judge(self) -> None:
        for decision in (*self._lineage.decisions, *self._lineage.tests):
            for column in sorted(self._spoilers(decision.value), key=self._columns.name):
                if not self._is_harmless(column, decision):
                    doing, advice = _DOING[decision.purpose]
                    message = f"{self._columns.name(column)} is masked, so {doing} it would give a wrong answer"
                    hint = "You may select it. A hashed column can also be grouped, and compared with a hash."
                    if self._columns.is_searchable(column):
                        hint = _HOW_TO_SEARCH
                    raise Refusal("mask", f"{message}: {advice}", hint)

    def _spoilers(self, value: Value) -> set[Stored]:
        """The masked columns that make the value differ from the true one."""
        found = set()
        for origin in value:
            if isinstance(origin, Stored) and self._columns.mask(origin):
                found.add(origin)
            elif isinstance(origin, NullTested) and self._columns.mask(origin.column) in ("redact", "null"):
                found.add(origin.column._replace(is_exact=False))
            elif isinstance(origin, Compared) and not self._compares_hashes(origin):
                found |= {each._replace(is_exact=False) for each in self._spoilers(origin.left | origin.right)}
        return found

    def _compares_hashes(self, test: Compared) -> bool:
        both = test.left | test.right
        if not self._holds_only_hashes(both):
            return False
        self._expect_hashes(both, both)
        return True

    def _expect_hashes(self, value: Value, among: Iterable[Origin]) -> None:
        column = min(stored_in(value), key=self._columns.name)
        check = ValueCheck("compare", self._columns.mask(column) or "", self._columns.name(column))
        for given in among:
            if isinstance(given, Given):
                self._checks.add(given, check)

    def _holds_only_hashes(self, value: Value) -> bool:
        columns = [origin for origin in value if not isinstance(origin, Given)]
        hashes = [column for column in columns if isinstance(column, Stored) and self._columns.is_hash(column)]
        return len(hashes) == len(columns) and len(set(map(self._columns.mask, hashes))) == 1

    def _is_harmless(self, column: Stored, decision: Decision) -> bool:
        mask = self._columns.mask(column) or ""
        if decision.purpose == "cut":  # a part of any other mask still looks like one
            return not mask.endswith("hash")
        if decision.purpose == "default":
            return mask != "null"
        if decision.purpose in ("group", "combine") and self._holds_only_hashes(decision.value):
            # A branch is a label for the rows that have no hash.
            met = (each for each in decision.value if isinstance(each, Given) and each.role != "branch")
            self._expect_hashes(decision.value, met)
            return True
        if decision.purpose == "combine":  # the key settles it only among the rows of one table
            others = {self._columns.name(each) for each in stored_in(decision.value)} - {self._columns.name(column)}
            if others or any(isinstance(origin, Given) for origin in decision.value):
                return False
        key = self._columns.key(column)
        return bool(key) and key <= self._told_apart_by(decision)

    def _told_apart_by(self, decision: Decision) -> set[Stored]:
        found = {column for value in decision.beside for column in self._plain_columns(value)}
        for test in self._lineage.equal:
            left, right = self._plain_columns(test.left), self._plain_columns(test.right)
            if left and right and not found.isdisjoint(left | right):
                found |= (left | right) & self._lineage.fills.get(test, left | right)
        return found

    def _plain_columns(self, value: Value) -> set[Stored]:
        """Empty unless the value is a column, and equal only where the stored values are."""
        columns = {
            origin
            for origin in value
            if isinstance(origin, Stored)
            and origin.is_exact
            and (self._columns.is_hash(origin) or not self._columns.mask(origin))
        }
        return columns if len(columns) == len(value) else set()
