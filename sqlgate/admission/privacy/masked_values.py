"""Judges what one statement does with masked and redacted values."""

from functools import cached_property
from itertools import permutations

from sqlgate.admission.permissions import Permissions
from sqlgate.admission.privacy.masked_columns import MaskedColumns
from sqlgate.admission.privacy.meaning import Meaning
from sqlgate.admission.privacy.searches import Searches
from sqlgate.admission.privacy.value_checks import ValueChecks, has_marker, scan_markers, written_back
from sqlgate.admission.privacy.write_back import (
    check_assignment,
    check_copied,
    is_computed,
    markers_for_copy,
    may_replace_rows,
)
from sqlgate.admission.verdict import ValueCheck
from sqlgate.catalog.model import Relation
from sqlgate.sql.columns import mentions_in
from sqlgate.sql.facts import Facts, Kind, RelationUse
from sqlgate.sql.grammar import Node, strings, too_deep
from sqlgate.sql.leakproof import conjuncts
from sqlgate.sql.lineage import Lineage
from sqlgate.sql.origins import Compared, Stored, stored_in
from sqlgate.sql.shape import is_sound, shape_of
from sqlgate.sql.source import nodes


class MaskedValues:
    def __init__(
        self,
        permissions: Permissions,
        sql: bytes,
        tree: Node,
        facts: Facts,
        uses: list[tuple[RelationUse, Relation]],
        searches: Searches,
    ) -> None:
        self.searches = searches
        self._permissions, self._sql, self._tree, self._facts, self._uses = permissions, sql, tree, facts, uses

    @cached_property
    def _columns(self) -> MaskedColumns:
        return MaskedColumns(self._permissions, self._uses)

    @cached_property
    def _lineage(self) -> Lineage:
        try:
            return Lineage(self._tree, self._columns.visible, self._facts.constants, self.searches.found)
        except RecursionError:
            raise too_deep() from None

    def searched(self, use: RelationUse) -> set[str]:
        """The columns of a relation by which the statement filters, joins, groups or sorts."""
        deciding = (column for decision in self._lineage.decisions for column in stored_in(decision.value))
        return {column.column for column in deciding if column.use == id(use.node)}

    def equated(self, use: RelationUse) -> set[str]:
        """Those that a filter or a join compares."""
        deciding = (each.value for each in self._lineage.decisions if each.purpose in ("filter", "join"))
        compared = frozenset(origin for value in deciding for origin in value if isinstance(origin, Compared))
        return {column.column for column in stored_in(compared) if column.use == id(use.node)}

    def computed_for_masked(self, use: RelationUse) -> list[tuple[str, ValueCheck]]:
        """The masked columns to which a write gives anything but a constant or a parameter."""
        found = set()
        for each in self._lineage.assignments:
            target = Stored(each.use, each.column)
            if each.use == id(use.node) and (mask := self._columns.mask(target)) and is_computed(each):
                action = "update" if each.overwrites else "insert"
                found.add((each.column, ValueCheck(action, mask, self._columns.name(target))))
        return sorted(found)

    def fixed(self, use: RelationUse) -> set[str]:
        """The columns of a write's target that its own condition holds to one value."""
        statement, found = use.statement or {}, set()
        for test in conjuncts(statement.get("whereClause")):
            compared = test.get("A_Expr", {})
            if compared.get("kind") == "AEXPR_OP" and strings(compared["name"]) == ["="] and "lexpr" in compared:
                for one, other in permutations((compared["lexpr"], compared["rexpr"])):
                    *table, column = strings(one.get("ColumnRef", {}).get("fields", [])) or [""]
                    if table in ([], [use.alias]) and not (mentions_in(other) or any(nodes(other, "FuncCall"))):
                        found.add(column)
        return found

    def not_in_copy(self) -> tuple[bytes, ...]:
        return markers_for_copy(self._permissions, *self._uses[0]) if self._facts.kind is Kind.COPY_IN else ()

    def judge(self, *, meets_masks: bool) -> tuple[tuple[int, ValueCheck], ...]:
        """Returns the parameters that can be judged only at Bind."""
        facts, markers = self._facts, scan_markers(self._permissions.agent.scan)
        if markers and facts.executes:
            facts.constants.note_read()
            if has_marker(self._sql, markers):
                raise written_back("an argument of EXECUTE")
        overwrites = markers and any(
            "update" in use.operations or ("insert" in use.operations and may_replace_rows(self._permissions, table))
            for use, table in self._uses
            if use.is_target
        )
        # Escapes can spell a marker, but only in text that has no sound shape.
        marked = bool(overwrites) and (has_marker(self._sql, markers) or not is_sound(shape_of(self._sql)))
        if not (meets_masks or marked or (overwrites and b"$" in self._sql)):
            return ()
        checks = ValueChecks(facts.constants)
        for assignment in self._lineage.assignments:
            check_assignment(assignment, self._permissions, self._columns, checks, has_marker=marked)
        if meets_masks:
            if facts.schema_change and not _has_no_data(self._tree):
                check_copied(self._lineage.result, self._columns, "the new table")
            Meaning(self._lineage, self._columns, checks).judge()
        return tuple(sorted(checks.parameters))


def _has_no_data(tree: Node) -> bool:
    return any(statement["into"].get("skipData") for statement in nodes(tree, "CreateTableAsStmt"))
