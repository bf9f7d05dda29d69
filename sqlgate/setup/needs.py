"""The privileges that the upstream role needs for a policy: the union over its agents, or over some."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Final

from sqlgate.admission import builtins
from sqlgate.admission.permissions import Permissions, side_effects
from sqlgate.admission.privacy.filters import FILTER_PATH
from sqlgate.catalog.model import FIRST_USER_OID, TEMP, Catalog, Relation
from sqlgate.integrity.values import patterns_of
from sqlgate.policy.claims import marked
from sqlgate.policy.model import Agent, Policy
from sqlgate.setup.survey import Survey, tables_of
from sqlgate.sql import grammar
from sqlgate.sql.statements import facts_of

_ON_ROWS: Final = frozenset({"select", "insert", "update", "delete", "truncate"})


def agents_by_role(policy: Policy) -> dict[str | None, list[str]]:
    """By `database_role`."""
    found: dict[str | None, list[str]] = {}
    for name, agent in policy.agents.items():
        found.setdefault(agent.database_role, []).append(name)
    return found


class Needs:
    def __init__(self, policy: Policy, catalog: Catalog, names: Iterable[str] | None = None) -> None:
        self.catalog = catalog
        self.relations: dict[int, set[str]] = defaultdict(set)
        self.functions: set[int] = set()
        self.schemas: dict[str, set[str]] = defaultdict(set)
        self.ownership: set[int] = set()
        """Postgres lets only an owner alter or drop."""
        self.temporary_tables = self.creates_schemas = False
        agents = policy.agents.values()
        self._reads_for_roles = (
            names is None and all(a.database_role for a in agents) and any(a.needs_rows for a in agents)
        )
        for agent in map(policy.agent, policy.agents if names is None else names):
            permissions = Permissions(agent, catalog)
            self._add_tables(permissions, finds_rows=names is None and agent.needs_rows)
            self._add_sequences(permissions)
            self._add_functions(permissions)
            self._add_conditions(agent)
            self._add_filtered_views(permissions)
            self._add_creation(agent)

    def must_bypass_row_security(self, survey: Survey) -> bool:
        """To read the rows that agents changed. Only if each has a role of its own, and so does not bypass it too."""
        written = (oid for oid, privileges in self.relations.items() if privileges - {"SELECT"})
        return self._reads_for_roles and not survey.row_secured.isdisjoint(written)

    def surplus(self, survey: Survey) -> dict[int, set[str]]:
        """What the role holds, and does not need, on the tables that it does not own."""
        found = {
            table.oid: survey.privileges.get(table.oid, set()) - self.relations.get(table.oid, set())
            for table in tables_of(self.catalog)
            if table.oid not in survey.owned and table.oid not in survey.in_extensions
        }
        return {oid: privileges for oid, privileges in found.items() if privileges}

    def _add_tables(self, permissions: Permissions, *, finds_rows: bool) -> None:
        """Changed rows are read as the role that the gate logs in as, never as a `database_role`."""
        for table in tables_of(self.catalog):
            asked = permissions.on(table)
            caused = side_effects(permissions.agent, permissions.lineage(table))
            if caused & {"update", "delete"}:
                caused.add("select")  # for the WHERE clause in a trigger or function
            if finds_rows and table.kind in "rp" and (asked | caused) & _ON_ROWS:
                caused.add("select")
            self._on_table(table, (asked | caused) & _ON_ROWS)
            if asked & {"alter", "drop"}:
                self.ownership.add(table.oid)
                self.schemas[table.schema].add("USAGE")
            if "truncate" in asked:
                # The gate locks and counts each table that is about to lose its rows.
                for part in self.catalog.reachable(table, "child"):
                    self._on_table(part, {"select", "truncate"})

    def _on_table(self, table: Relation, operations: Iterable[str]) -> None:
        wanted = {operation.upper() for operation in operations}
        todo = [table]
        while todo:
            table = todo.pop()
            if table.is_system or wanted <= self.relations.get(table.oid, set()):
                continue
            if table.kind not in "rpvmf":  # a view also depends on the composite types, indexes and sequences it names
                if table.kind == "S" and "SELECT" in wanted:
                    self._grant(table, {"SELECT"})
                continue
            self._grant(table, wanted)
            if "INSERT" in wanted:
                # A default runs as the inserting role, even behind a view.
                for filled in self.catalog.reachable(table, "source"):
                    for sequence in self.catalog.linked("sequence", filled):
                        self._grant(sequence, {"USAGE"})
            if "security_invoker=" in table.storage:
                todo += self.catalog.linked("source", table)

    def _grant(self, relation: Relation, privileges: set[str]) -> None:
        self.relations[relation.oid] |= privileges
        self.schemas[relation.schema].add("USAGE")

    def _add_sequences(self, permissions: Permissions) -> None:
        for sequence in (relation for relation in self.catalog.defined.relations if relation.kind == "S"):
            held = permissions.on(sequence)
            if "select" in held:
                self._grant(sequence, {"SELECT"})
            if "insert" in held:
                self._grant(sequence, {"USAGE"})
            if "alter" in held:  # setval
                self._grant(sequence, {"UPDATE"})

    def _add_functions(self, permissions: Permissions) -> None:
        for function in self.catalog.defined.functions:
            if permissions.may_call(function):
                self.schemas[function.schema].add("USAGE")
                if not builtins.is_harmless(function):
                    self.functions.add(function.oid)

    def _add_conditions(self, agent: Agent) -> None:
        """A row filter, a check and a sum read what the agent may not."""
        for pattern in (*agent.row_filters, *patterns_of(agent)):
            for table in tables_of(self.catalog):
                if pattern.matches(table.schema, table.name):
                    for part in self.catalog.reachable(table, "child"):
                        if part.oid in self.relations:
                            self._on_table(part, {"select"})
        for condition in (*agent.row_filters.values(), *agent.checks.values()):
            facts = facts_of(grammar.parse(f"SELECT WHERE {marked(condition)}".encode())[0]["stmt"])
            for use in facts.relations:
                if read := self.catalog.relation(use.name, FILTER_PATH):
                    self._on_table(read, {"select"})
            for call in facts.calls:
                for function in self.catalog.overloads(call.name, FILTER_PATH):
                    if function.oid >= FIRST_USER_OID:
                        self.functions.add(function.oid)
                        self.schemas[function.schema].add("USAGE")

    def _add_filtered_views(self, permissions: Permissions) -> None:
        """A view of a filtered table is replaced by its query, which then runs with this role's rights."""
        replaced = {oid: guard.relation for oid, guard in permissions.guards.items() if guard.query}
        todo = [view for view in replaced.values() if "select" in permissions.on(view)]
        while todo:
            view = todo.pop()
            replaced.pop(view.oid, None)
            for source in self.catalog.linked("source", view):
                self._on_table(source, {"select"})
                todo += [source] * (source.oid in replaced)
            for function in filter(None, map(self.catalog.functions.get, self.catalog.bound_to(view.oid))):
                if function.oid >= FIRST_USER_OID:
                    self.schemas[function.schema].add("USAGE")

    def _add_creation(self, agent: Agent) -> None:
        own_schemas = [
            name for name in self.catalog.defined.schemas if name not in ("pg_catalog", "information_schema")
        ]
        self.creates_schemas |= agent.migrations is not None
        for pattern, operations in agent.rights.items():
            if "create" in operations:
                self.temporary_tables |= pattern.matches(TEMP, pattern.name)
                for schema in own_schemas:
                    if pattern.matches(schema, pattern.name):
                        self.schemas[schema] |= {"USAGE", "CREATE"}
