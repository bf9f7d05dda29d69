"""What one agent's policy says about the objects of one catalog."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache, cached_property, lru_cache
from typing import Final, NamedTuple

from sqlgate.admission import builtins
from sqlgate.admission.carrying import Carried, Change
from sqlgate.admission.privacy.guard import Guard
from sqlgate.admission.privacy.hidden_columns import HiddenColumns
from sqlgate.admission.privacy.rules import Rules, rules_for
from sqlgate.admission.privacy.views import with_views
from sqlgate.admission.verdict import UNLIMITED, Limit
from sqlgate.catalog.model import Catalog, Function, Relation
from sqlgate.catalog.overlay import overlaid
from sqlgate.catalog.reach import Reach, Use
from sqlgate.catalog.routines import Routine
from sqlgate.errors import Refusal
from sqlgate.policy.model import Agent, Operation, Quantity, Thresholds
from sqlgate.policy.names import NamePattern, PatternIndex

ROW_CHANGES: Final[tuple[Quantity, ...]] = ("insert", "update", "delete")


class _Rights:
    """Operations by table, indexed."""

    def __init__(self, rules: Mapping[NamePattern, frozenset[Operation]]) -> None:
        self._rules, self._index = rules, PatternIndex(rules)
        self.has_writes = any(operations - {"select"} for operations in rules.values())

    def on(self, names: Iterable[tuple[str, str]], *, exactly: bool = False) -> set[str]:
        patterns = (pattern for name in names for pattern in self._index.matching(*name))
        return {op for pattern in patterns if not (exactly and pattern.is_glob) for op in self._rules[pattern]}


class _Indexed(NamedTuple):
    tables: _Rights
    side_effects: _Rights


@lru_cache(maxsize=256)
def _indexed(agent: Agent) -> _Indexed:
    return _Indexed(_Rights(agent.rights), _Rights(agent.side_effects))


@cache
def _shared(operations: frozenset[str]) -> frozenset[str]:
    """One object for all the tables that have these."""
    return operations


def _with_types(catalog: Catalog, relations: Iterable[Relation]) -> set[int]:
    """Their OIDs, and those of their row types and of arrays of these."""
    found: set[int] = set()
    for relation in relations:
        found |= {relation.oid, relation.row_type, catalog.types[relation.row_type].array if relation.row_type else 0}
    return found - {0}


def may_write(agent: Agent) -> bool:
    return any(rights.has_writes for rights in _indexed(agent))


_OPERATIONS: Final = Carried[Mapping[int, frozenset[str]]]()
_HIDDEN: Final = Carried[frozenset[int]]()
_ROUTINES: Final = Carried[list[Routine]]()
_LEADS_TO_CODE: Final = ("runs", "source", "child", "referenced_by")


class Permissions:
    def __init__(self, agent: Agent, catalog: Catalog) -> None:
        self.agent, self.catalog = agent, catalog
        self._tables = _indexed(agent).tables
        self._operations: dict[int, frozenset[str]] = {}

    @cached_property
    def misfit(self) -> frozenset[str]:
        """What is wrong with each mask, filter or column list that no longer fits the schema."""
        return frozenset(misfit.problem for misfit in self._rules.misfits)

    def blocked(self, relation: Relation) -> Refusal | None:
        """Set if such a rule may have been meant for this table, or for one under this view."""
        if not (blocked := self._rules.blocked):
            return None
        for table in self.catalog.reachable(relation, "source"):
            if table.oid in blocked:
                problem = f"a {blocked[table.oid].rule} that may cover {relation.full_name} no longer fits the schema"
                hint = "Other tables still work. Ask the owner to update the policy."
                return Refusal("privacy", f"refusing until the policy is put right: {problem}", hint)
        return None

    @cached_property
    def guards(self) -> dict[int, Guard]:
        """Masks and row filters, by relation."""
        return with_views(self.agent, self._rules.guards, self.catalog, self.names_function)

    @cached_property
    def _rules(self) -> Rules:
        return rules_for(self.agent, self.catalog)

    @property
    def insertable(self) -> dict[int, set[str]]:
        """The columns of each relation that has an insert list."""
        return self._rules.insertable

    @property
    def updatable(self) -> dict[int, set[str]]:
        """The same for update lists."""
        return self._rules.updatable

    @cached_property
    def hidden_columns(self) -> HiddenColumns:
        return HiddenColumns(self.guards.values(), self.catalog)

    @cached_property
    def readable_functions(self) -> list[int]:
        """The OIDs of those whose bodies the agent may see. An extension's are public anyway."""
        return sorted(f.oid for f in self.catalog.defined.functions if f.extension or self.may_call(f))

    @cached_property
    def hidden(self) -> frozenset[int]:
        """The OIDs of the relations that are not in the policy, and of their row types."""

        def closed(oids: Iterable[int]) -> set[int]:
            relations = (self.catalog.relations[oid] for oid in oids if self._on_all.get(oid) == frozenset())
            return _with_types(self.catalog, (relation for relation in relations if relation.kind != "c"))

        def adjusted(earlier: frozenset[int], change: Change) -> frozenset[int] | None:
            oids = change.reachable("child", "owned")
            old = earlier & _with_types(change.before, filter(None, map(change.before.relations.get, oids)))
            new = closed(oids)
            return None if change.redefines_a_type else earlier if old == new else earlier - old | new

        return _HIDDEN.get(self.agent, self.catalog, lambda: frozenset(closed(self._on_all)), adjusted)

    @cached_property
    def _on_all(self) -> Mapping[int, frozenset[str]]:
        """The operations on each of the owner's relations."""

        def on(oid: int) -> frozenset[str] | None:
            relation = self.catalog.entry(oid).relation
            return _shared(frozenset(self._look_up(relation))) if relation else None

        return _OPERATIONS.get(
            self.agent,
            self.catalog,
            lambda: overlaid({}, {relation.oid: on(relation.oid) for relation in self.catalog.defined.relations}),
            lambda earlier, change: overlaid(earlier, {oid: on(oid) for oid in change.reachable("child", "owned")}),
        )

    @cached_property
    def reach(self) -> Reach:
        return Reach(self.catalog)

    @cached_property
    def writes(self) -> list[Use]:
        """Every change that the agent may ask for."""
        tables = (relation for relation in self.catalog.defined.relations if relation.kind in "rpvf")
        changes = (*ROW_CHANGES, "truncate")
        return [(table, change) for table in tables for change in changes if change in self._on_all[table.oid]]

    @cached_property
    def routines(self) -> list[Routine]:
        """The owner's code that may run in this agent's session."""
        catalog = self.catalog

        def afresh() -> list[Routine]:
            calls = (r for r in catalog.defined.routines if r.is_attached or self.may_call(catalog.functions[r.oid]))
            return sorted(self.reach.of(self.writes, calls)[1])

        def unless_code_is_near(earlier: list[Routine], change: Change) -> list[Routine] | None:
            marked = (each.marked(kind) for each in (change.before, change.after) for kind in _LEADS_TO_CODE)
            is_far = change.is_only_tables and all(each.isdisjoint(change.relations) for each in marked)
            return earlier if is_far else None

        return _ROUTINES.get(self.agent, catalog, afresh, unless_code_is_near) if catalog.has_routines else []

    def on_name(self, schema: str, name: str) -> set[str]:
        if schema in ("pg_catalog", "information_schema", "pg_toast"):
            return set()
        return self._tables.on([(schema, name)])

    def on(self, relation: Relation) -> frozenset[str]:
        """The operations that the agent may ask for."""
        if relation.oid not in self._operations:
            self._operations[relation.oid] = _shared(frozenset(self._look_up(relation)))
        return self._operations[relation.oid]

    def _look_up(self, relation: Relation) -> set[str]:
        if relation.is_system:
            return set() if builtins.is_secret(relation) else {"select"}
        # An index, and a sequence that a table owns, go by the table's name alone.
        governors = [other for other in self.catalog.governors(relation) if not self.owner(other)]
        found = self._tables.on((other.schema, other.name) for other in governors)
        if relation.kind == "S" or relation.name == "pg_stat_statements":
            named = self._tables.on([(relation.schema, relation.name)], exactly=True)
            return found | named if relation.kind == "S" else named  # it shows other connections' statements
        if relation.kind == "v" and (migrations := self.agent.migrations) and migrations.covers(relation.schema):
            # The agent may have made this view, so a write through it needs the same right on what lies under it.
            for table in self.catalog.reachable(relation, "source")[1:]:
                found -= set(ROW_CHANGES) - self._tables.on((t.schema, t.name) for t in self.catalog.governors(table))
        return found

    def owner(self, relation: Relation) -> Relation | None:
        return next(iter(self.catalog.linked("table", relation)), None)

    def lineage(self, relation: Relation) -> tuple[tuple[str, str], ...]:
        """A change to a partition or an inheriting table is a change to its ancestors."""
        return self.catalog.ancestry(relation)[0]

    def names_function(self, function: Function) -> bool:
        if builtins.reaches_the_server(function):
            return False
        if self.agent.migrations and builtins.is_advisory_lock(function):  # migration tools take turns with these
            return True
        exactly = builtins.needs_its_own_name(function)
        return any(
            pattern.matches(function.schema, function.name)
            or (function.schema == "pg_catalog" and not pattern.has_schema and pattern.name == function.name)
            for pattern in self.agent.functions
            if not (exactly and pattern.is_glob)
        )

    def may_call(self, function: Function) -> bool:
        # An index's counters would tell whether a guess matched a row that the filter then removed.
        counts_rows = self.agent.row_filters and function.name.startswith("pg_stat_get_")
        return (builtins.is_harmless(function) and not counts_rows) or self.names_function(function)


def side_effects(agent: Agent, lineage: Sequence[tuple[str, str]]) -> set[str]:
    return _indexed(agent).side_effects.on(lineage)


def may_cause(agent: Agent, lineage: Sequence[tuple[str, str]]) -> set[str]:
    """The changes that may be found in a table afterwards, whoever made them."""
    return _indexed(agent).tables.on(lineage) | side_effects(agent, lineage)


def charged_budgets(agent: Agent, quantity: str, names: Collection[tuple[str, str]]) -> list[Limit]:
    """With the overall one even if it has no limit, since its use is still shown."""
    found = table_limits(agent.budgets, quantity, names)
    return found if agent.budgets.limit(quantity) is not None else [*found, Limit(quantity, UNLIMITED)]


def is_scratch(agent: Agent, lineage: Collection[tuple[str, str]]) -> bool:
    """Whether writes to a table have no limits. Under a mask they do, or it would hash any number of guesses."""
    if not (agent.migrations and agent.migrations.are_scratch(lineage)):
        return False
    return not any(table.matches_anywhere(*name) for table, _ in agent.masks for name in lineage)


def table_limits(limits: Thresholds, quantity: str, names: Collection[tuple[str, str]]) -> list[Limit]:
    """The limits that cover any of these tables: their own first, then the overall one."""
    amounts = [
        (table.limit(quantity), str(pattern))
        for pattern, table in limits.tables.items()
        if any(pattern.matches(*name) for name in names)
    ]
    return [Limit(quantity, n, table) for n, table in (*amounts, (limits.limit(quantity), None)) if n is not None]
