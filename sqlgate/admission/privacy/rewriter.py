"""Decides which relations of a statement need guarding, and collects the edits that guard them."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import cached_property

from sqlgate.admission.permissions import ROW_CHANGES, Permissions, side_effects
from sqlgate.admission.pins import Pins
from sqlgate.admission.privacy.barriers import Barrier, Barriers
from sqlgate.admission.privacy.definitions import Definitions
from sqlgate.admission.privacy.function_bodies import mask_bodies
from sqlgate.admission.privacy.guard import Guard, unsafe
from sqlgate.admission.privacy.hiding import catalog_guard, lists_tables, without_hidden
from sqlgate.admission.privacy.index_order import (
    IndexOrder,
    has_total_order,
    index_order,
    is_revealing_view,
    revealing_columns,
)
from sqlgate.admission.privacy.masked_values import MaskedValues
from sqlgate.admission.privacy.reads import Substitution, safe_columns
from sqlgate.admission.privacy.stored_masks import holds_no_mask
from sqlgate.admission.privacy.target_filter import TargetFilter
from sqlgate.admission.privacy.target_reads import check_copy_condition, judge_target_reads
from sqlgate.admission.privacy.upserts import judge_upsert
from sqlgate.admission.privacy.writable import check_written_columns
from sqlgate.admission.privacy.writes import Target
from sqlgate.admission.tables import column_denied
from sqlgate.admission.unknown_columns import bare_names, guard_target
from sqlgate.admission.verdict import Guesses
from sqlgate.catalog.model import Relation, SearchPath
from sqlgate.errors import Refusal
from sqlgate.sql.columns import ColumnReads
from sqlgate.sql.facts import Facts, Kind, RelationUse
from sqlgate.sql.grammar import Node, strings
from sqlgate.sql.rewrite import Edit
from sqlgate.sql.source import OPEN, Source, nodes
from sqlgate.sql.walk import returned


class Rewriter:
    def __init__(
        self, permissions: Permissions, path: SearchPath, tree: Node, facts: Facts, reads: ColumnReads, pins: Pins
    ) -> None:
        self._permissions, self._catalog = permissions, permissions.catalog
        self._path, self._tree, self._facts, self._reads, self._pins = path, tree, facts, reads, pins
        self._renamed: set[str] = set()
        self._barriers: Barriers | None = None
        self.fenced = self.needs_server_settings = False
        self.meets_masks = False
        """The statement may read or write a column that the policy masks."""
        self.fills_hidden_defaults = False
        """Its plan may hold the default of a hidden column."""
        self.edits: list[Edit] = []
        self.hides_rows = self.counts_rows = self.avoids_index_scans = False
        self.guesses: Guesses | None = None
        self.checked: dict[int, frozenset[str]] = {}
        self.rechecks: set[str] = set()
        self.replaced: set[int] = set()
        """The positions of the relations in whose place a subquery stands."""

    @property
    def _source(self) -> Source:
        return self._pins.source

    @cached_property
    def _bare_names(self) -> set[str]:
        return bare_names(self._facts)

    @cached_property
    def _guards(self) -> dict[int, Guard]:
        return self._permissions.guards

    def _guarded_with_indexes(self) -> list[int]:
        guarded = (guard.relation for guard in self._guards.values())
        return [other.oid for relation in guarded for other in self._catalog.reachable(relation, "owned")]

    def guard_schema_change(self, oids: Iterable[int]) -> None:
        """A new index, constraint, default or name could all reveal what is guarded."""
        for oid in oids:
            for relation in self._catalog.governors(self._catalog.relations[oid]):
                if relation.oid in {*self._guards, *self._permissions.insertable, *self._permissions.updatable}:
                    raise unsafe(f"a schema change to {relation.full_name}", "Ask the owner to make it.")

    def _catalog_guard(self, relation: Relation) -> Guard:
        permissions = self._permissions
        columns = permissions.hidden_columns if permissions.agent.columns or permissions.agent.masks else None
        hidden = permissions.hidden | columns.indexes if columns else permissions.hidden
        guard = catalog_guard(self._catalog, relation, hidden, self._guarded_with_indexes)
        if columns:
            columns.leave_out(guard)
        mask_bodies(guard, permissions)
        return guard

    def guard(self, relations: list[tuple[RelationUse, Relation]], values: MaskedValues) -> None:
        agent, searches = self._permissions.agent, values.searches
        self.edits += searches.edits
        self.guesses, self.avoids_index_scans = searches.guesses, searches.may_follow_hidden_index
        if agent.row_filters:
            self._place_barriers(relations, searches.found)
        for use, relation in relations:
            if use.is_target:
                self._guard_new_names(use, relation)
            is_written = use.is_target or (self._facts.kind is Kind.COPY_IN and "insert" in use.operations)
            if is_written and (agent.columns or agent.masks):
                guard = self._guards.get(relation.oid) or Guard(relation)
                self.meets_masks |= use.is_target and bool(guard.kinds)
                check_written_columns(self._permissions, use, relation)
            if relation.is_system:
                guard = self._catalog_guard(relation)
            elif self._guards or lists_tables(relation):
                self.avoids_index_scans |= self._may_follow_hidden_index(use, relation, values)
                guard = self._guards.get(relation.oid) or Guard(relation)
                self._refuse_view(use, guard)
                if lists_tables(relation) and not use.is_target:
                    guard = without_hidden(guard, self._catalog, self._permissions.hidden, self._guards)
            else:
                continue
            if guard.private or guard.conditions:
                self._guard(use, guard, relations, values)
        self.edits += Definitions(self._permissions, self._facts, self._pins, self._catalog_guard).edits()
        if self.avoids_index_scans:  # or a statement that was prepared before could keep its plan
            self.edits.append(Edit(0, 0, ["/* no index scans */ "]))
        if self._renamed:
            self._drop_schemas()
        if self.fills_hidden_defaults and self._facts.explains_verbosely:
            raise unsafe("EXPLAIN VERBOSE of a write that fills in defaults", "Use EXPLAIN without VERBOSE.")
        if self.fenced and self._facts.explains:
            self._hide_estimates()

    def _place_barriers(self, relations: list[tuple[RelationUse, Relation]], searches: Collection[int]) -> None:
        if any(not relation.is_system and relation.oid in self._guards for _, relation in relations):
            uses = [(use, self._guards.get(relation.oid) or Guard(relation)) for use, relation in relations]
            self._barriers = Barriers(self._catalog, uses, self._pins, self._tree, self._facts, searches)
            self.edits += self._barriers.edits

    def _guard_new_names(self, use: RelationUse, relation: Relation) -> None:
        guard = self._guards.get(relation.oid) or Guard(relation)
        private = guard.masks if "select" in self._permissions.on(relation) else relation.column_names
        self.edits += guard_target(use, guard, private, self._tree, self._facts, self._pins)

    def _guard(
        self, use: RelationUse, guard: Guard, relations: list[tuple[RelationUse, Relation]], values: MaskedValues
    ) -> None:
        self.fenced |= guard.fenced
        self.needs_server_settings |= any(condition.needs_server_settings for condition in guard.conditions)
        if use.statement and not all(rule.holds(self._path) for rule in guard.path_rules):
            hint = "Its row filter needs the schemas of its operators on the path, and no others that have them too."
            raise unsafe(f"{use.name} under this search path", f"{hint} Try RESET search_path.")
        if use.statement is None:  # LOCK, ANALYZE, or a reference in a schema change
            if self._facts.schema_change and not guard.relation.is_system:
                raise unsafe(f"a schema change that refers to {use.name}", "Ask the owner to make it.")
        elif self._facts.kind is Kind.COPY_IN:
            if guard.conditions:
                raise unsafe("COPY into a filtered table", "Use INSERT.")
            check_copy_condition(use, guard)
        elif use.is_target:
            self._target(use, guard, relations, values)
        else:
            columns = guard.possible_columns
            others = {other.name: table.column_names for other, table in relations} if guard.unlisted else {}
            if guard.unlisted and (denied := self._reads.by_name(use, columns, guard.unlisted, others)):
                raise column_denied(use, denied)
            if guard.denied and self._reads.possibly(use, columns, guard.denied):
                if denied := self._reads.in_scope(use, columns, guard.denied):
                    raise column_denied(use, denied)
                self._facts.constants.note_read()  # sqlglot may read a number where it cannot read a string
            # A name that the table is not known to have may be a masked column's new one.
            may_be_renamed = not (guard.relation.is_system or self._bare_names.issubset(columns))
            read = self._reads.possibly(use, columns, guard.private)
            self.meets_masks |= not read.isdisjoint(guard.kinds)
            revealing = revealing_columns(guard, self._catalog)
            if guard.conditions or may_be_renamed or read or revealing:
                barrier = self._barriers.of(use) if self._barriers else Barrier()
                order = self._index_order(use, guard, values, barrier, is_alone=len(relations) == 1)
                needs_masks = bool(read or (guard.private and may_be_renamed))
                searched = replace(guard, conditions=guard.conditions + values.searches.conditions[id(use.node)])
                self.edits += Substitution(
                    use, searched, self._catalog, self._source, self._facts, order, barrier, needs_masks=needs_masks
                ).edits()
                self._renamed.add(guard.relation.name)
                self.replaced.add(use.node["location"])

    def _index_order(
        self, use: RelationUse, guard: Guard, values: MaskedValues, barrier: Barrier, *, is_alone: bool
    ) -> IndexOrder:
        catalog = self._catalog
        if not revealing_columns(guard, catalog):
            return index_order(guard, catalog, set(), set())
        if has_total_order(use, self._key(guard.relation), self._facts, catalog):
            return IndexOrder()
        order = index_order(guard, catalog, values.searched(use), values.equated(use))
        # Under a sort, a join would read every row, and FOR UPDATE would lock more than LIMIT returns.
        if order.sorts and not barrier.is_fenced and (self._facts.locks_rows or not is_alone):
            self.avoids_index_scans = True
            return IndexOrder()
        return order

    def _key(self, relation: Relation) -> set[str]:
        return set(self._catalog.linked_columns("key", relation, relation))

    def _may_follow_hidden_index(self, use: RelationUse, relation: Relation, values: MaskedValues) -> bool:
        """For a view and for the target of a write, whose scans no subquery can sort."""
        statement = use.statement or {}
        if not statement or use.operations == {"insert"} or (use.is_target and "onConflictClause" in statement):
            return False
        if relation.kind == "v":
            return is_revealing_view(relation, self._guards, self._catalog)
        guard = self._guards.get(relation.oid)
        # An update stores its rows in the order in which it finds them.
        keeps_order = use.operations & {"update", "delete"} if returned(statement) else "update" in use.operations
        if not (guard and use.is_target and keeps_order and (revealing := revealing_columns(guard, self._catalog))):
            return False
        is_steered, key = guard.conditions or revealing & values.searched(use), self._key(relation)
        return bool(is_steered) and not (key and key <= values.fixed(use))

    def _target(
        self, use: RelationUse, guard: Guard, relations: list[tuple[RelationUse, Relation]], values: MaskedValues
    ) -> None:
        finders = [
            safe_columns(other, self._guards.get(relation.oid) or Guard(relation), self._catalog, alone=False)
            for other, relation in relations
            if other.statement is use.statement and other is not use and "colnames" not in other.node.get("alias", {})
        ]
        ctes = nodes(self._tree, "CommonTableExpr")
        cte = next((cte["ctename"] for cte in ctes if use.statement is next(iter(cte["ctequery"].values()))), None)

        def joined(parts: list[str]) -> str | None:
            return next(filter(None, (find(parts) for find in finders)), None)

        uses_defaults = "insert" in use.operations or any(True for _ in nodes(use.statement, "SetToDefault"))
        self.fills_hidden_defaults |= bool(guard.private) and uses_defaults
        if guesses := judge_upsert(use, guard, self._catalog):
            self.guesses = guesses.plus(self.guesses)
        searched = {id(search.reference) for search in values.searches.found.values()}
        self.edits += judge_target_reads(use, guard, relations, searched)
        no_masks = holds_no_mask(use.alias, values.computed_for_masked(use) if guard.kinds else ())
        changes, is_alone = use.operations.intersection(ROW_CHANGES), sum(u.is_target for u, _ in relations) == 1
        is_listed = changes <= side_effects(self._permissions.agent, self._permissions.lineage(guard.relation))
        # All of a statement's writes share one count, so rows that need no excuse must not add to it.
        needs_count = bool(guard.conditions and changes) and (is_alone or not is_listed)
        given = use, guard, self._catalog, self._source, no_masks
        target = Target(*given, needs_count=needs_count, is_alone=is_alone, in_with=bool(cte))
        self.edits += target.edits()
        if guard.conditions:
            self.edits += TargetFilter(use, guard, self._catalog, self._pins, joined).edits()
            earlier = self.checked.get(guard.relation.oid, frozenset())
            self.checked[guard.relation.oid] = earlier if is_listed else earlier | changes
            self.counts_rows |= target.counts_rows
            self.rechecks |= {target.recheck} - {""}
        self._renamed.add(guard.relation.name)
        if (
            target.adds_returning
            and cte
            and any(table["relname"] == cte and "schemaname" not in table for table in nodes(self._tree, "RangeVar"))
        ):
            raise Refusal("syntax", f'WITH query "{cte}" does not have a RETURNING clause', sqlstate="0A000")
        self.hides_rows |= target.adds_returning and not cte
        if self.hides_rows and self._facts.kind is Kind.COPY_OUT:
            raise unsafe("COPY of a write with no RETURNING", "Add RETURNING.")

    def _refuse_view(self, use: RelationUse, guard: Guard) -> None:
        if use.statement is None:
            return
        if guard.obstacle:
            problem = f"the view {use.name} {guard.obstacle.reason}"
            raise Refusal("privacy", problem, guard.obstacle.way_forward)
        if guard.guarded_source and (use.is_target or self._facts.kind is Kind.COPY_IN):
            problem = f"a write through the view {use.name} would pass the rules on {guard.guarded_source}"
            raise Refusal("privacy", problem, "Write to that table instead.")

    def _drop_schemas(self) -> None:
        """`schema.table.column` can mean only the table itself, never what now stands in its place."""
        source = self._source
        for reference in self._facts.long_references:
            parts = strings(reference["fields"])
            if parts[-2] in self._renamed:
                first = after = source.at(reference["location"])
                for _ in parts[:-2]:
                    after = source.after_word(after) + 1
                start = source.tokens[first].start
                if not any(edit.start == start < edit.end for edit in self.edits):  # an expanded star
                    self.edits.append(Edit(start, source.tokens[after].start, []))

    def _hide_estimates(self) -> None:
        """Row counts and estimates take in the rows that the filter removes."""
        if not self._facts.only_plans:
            raise unsafe("EXPLAIN ANALYZE on a filtered table", "Use EXPLAIN without ANALYZE.")
        source, options = self._source, self._tree["ExplainStmt"].get("options")
        first = next(i for i, token in enumerate(source.tokens) if token.name == "EXPLAIN")
        if options and source.name(first + 1) == OPEN:
            at = source.tokens[source.after_group(first + 1) - 1].start
            self.edits.append(Edit(at, at, [", COSTS OFF"]))
        else:
            verbose = ", VERBOSE" if options else ""
            self.edits.append(Edit(*source.span(first, first + 1 + bool(options)), [f"EXPLAIN (COSTS OFF{verbose})"]))
