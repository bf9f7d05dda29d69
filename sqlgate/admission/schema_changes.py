"""Judges a schema change before it runs. Gate 2 judges what it did, CASCADE included, afterwards."""

from collections.abc import Iterator

from sqlgate.admission import capture, cascades, tables
from sqlgate.admission.permissions import Permissions
from sqlgate.admission.pins import Pins
from sqlgate.admission.type_changes import changed_rows, keeps_values
from sqlgate.admission.verdict import Destruction
from sqlgate.catalog.model import TEMP, Relation, SearchPath
from sqlgate.errors import Refusal
from sqlgate.sql import ddl
from sqlgate.sql.constants import Constants
from sqlgate.sql.facts import Loss, Name, NameList, RelationUse, SchemaChange
from sqlgate.sql.source import SEMICOLON, Source
from sqlgate.sql.statements import title


class SchemaJudge:
    def __init__(self, permissions: Permissions, path: SearchPath, search_path: str, pins: Pins) -> None:
        self._permissions, self._catalog = permissions, permissions.catalog
        self._path, self._search_path, self._pins = path, search_path, pins
        self.tables: list[str] = []
        self.created: list[tuple[str, str]] = []
        self.operations: set[str] = set()
        self.alters: set[int] = set()
        self.destroys: dict[Destruction, None] = {}
        self.is_migration = False
        """`migrations` covers it, so it goes by its kind."""

    def place(self, change: SchemaChange) -> None:
        """Finds out whether `migrations` covers all that it names."""
        if policy := self._permissions.agent.migrations:
            schemas = [self._schema_for(name) for name, _ in change.creates]
            schemas += [name.schema or self._schema_of(name, change) for name, _ in change.changes]
            schemas += [new.schema for _, new in change.moves if new.schema]
            covered = {policy.covers(self._catalog.canonical(schema)) for schema in schemas}
            self.is_migration = False not in covered
            if len(covered) > 1:
                message = "permission denied: the statement names relations both inside and outside your migrations"
                raise Refusal("table", message, "Split it, or ask the owner.")
        if change.needs_migrations and not self.is_migration:
            raise ddl.only_for_migrations(title(change.statement))

    def references(self, change: SchemaChange) -> Iterator[RelationUse]:
        """The foreign keys' tables, but for the one that is being created."""
        created = {(self._schema_for(name), name.name) for name, _ in change.creates}
        for use in change.references:
            for schema in (self._catalog.canonical(use.name.schema),) if use.name.schema else self._path:
                if (schema, use.name.name) in created:
                    self._pins.name(use.name, use.node["location"], schema)
                    break
                if self._catalog.relation(Name(schema, use.name.name)):
                    yield use
                    break
            else:
                yield use

    def needing_guards(
        self, change: SchemaChange, relations: list[tuple[RelationUse, Relation]]
    ) -> list[tuple[RelationUse, Relation]]:
        """A migration's views and foreign keys are stored as they are written; see `migrations.privacy`."""
        if not self.is_migration:
            return relations
        references = {id(use) for use in change.references}
        return [] if change.stores_query else [each for each in relations if id(each[0]) not in references]

    def judge(self, change: SchemaChange, constants: Constants) -> None:
        if change.replaces and (
            old := self._catalog.relation(Name(self._schema_for(change.replaces), change.replaces.name))
        ):
            change.changes.append((Name(old.schema, old.name), ("alter",)))
        for name, position in change.creates:
            self._may_create(schema := self._schema_for(name), name.name)
            self._pins.name(name, position, schema)
        listed = (found for names in change.lists for found in _positions(names, self._pins.source))
        for name, position in (*change.existing, *listed):
            self._pins.name(name, position, self._schema_of(name, change))
        for name, operations in change.changes:
            self._may_change(name, operations, change.reads_rows)
        self._check_losses(change, constants)
        for name, new in change.moves:
            if relation := self._catalog.relation(name, self._path):
                self._may_move(relation, new.schema or relation.schema, new.name)
        for names in change.attaches:
            partition, parent = (self._catalog.relation(name, self._path) for name in names)
            if partition and parent:
                self._gains_nothing(partition, self._permissions.on(parent))
        for parent in filter(
            None, (self._catalog.relation(name, self._path) for name in change.parents if self.is_migration)
        ):
            self._gains_nothing(parent, self._permissions.on_name(*self.created[0]))  # a child's rows are its parent's
        for use in change.objects if change.statement == "DropStmt" else ():
            within = self._catalog.relations_in(use.name.name, None) if use.kind == "schema" else ()
            change.losses += [Loss(Name(table.schema, table.name), "delete") for table in within if table.kind == "r"]
        if self.is_migration and change.statement == "DropStmt" and change.node["behavior"] == "DROP_CASCADE":
            for table, loss in cascades.losses(self._permissions, self._path, change):
                self.alters.add(table.oid)
                change.losses.append(loss)
        self.destroys = dict.fromkeys(found for loss in change.losses for found in self._destroyed(loss))

    def _check_losses(self, change: SchemaChange, constants: Constants) -> None:
        """`alter` alone destroys nothing."""
        for name, constraint in change.dropped_constraints:
            table = self._catalog.relation(name, self._path)
            if table and any(index.name == constraint for index in self._catalog.linked("primary_key", table)):
                self._may_change(name, ("drop",), reads_rows=False)
        for name, column_name, definition in change.retyped:
            table = self._catalog.relation(name, self._path)
            column = next((c for c in table.columns if c.name == column_name), None) if table else None
            if column and not keeps_values(self._catalog, self._path, column, definition, constants):
                self._may_change(name, ("update", "drop"), reads_rows=False)
            elif self.is_migration:  # it loses few rows or none, and is judged by its size
                change.losses.remove(loss := Loss(name, "update", if_rewritten=True))
                if table and column:
                    changed = changed_rows(self._permissions, self._path, table, column, definition, constants)
                    change.losses += [loss._replace(condition=changed)] * bool(changed)

    def _schema_for(self, new: Name) -> str:
        role = self._permissions.agent.database_role
        return self._catalog.canonical(new.schema or self._catalog.creation_schema(self._search_path, role) or "")

    def _schema_of(self, name: Name, change: SchemaChange) -> str:
        """A missing name is looked for only where the change would be allowed, or else where nothing can appear."""
        if relation := self._catalog.relation(name, self._path):
            return relation.schema
        needed = [{*operations} for changed, operations in change.changes if changed == name]
        for schema in self._path:
            if schema != TEMP and all(self._permissions.on_name(schema, name.name) & one for one in needed):
                return schema
        return "pg_catalog"

    def _may_create(self, schema: str, name: str, renamed: int = 0) -> None:
        schema = self._catalog.canonical(schema)
        held = self._permissions.on_name(schema, name)
        if "create" not in held:
            raise tables.denied(f"{schema}.{name}", "create", held)
        if not self._catalog.relation(Name(schema, name)):  # or else nothing is created
            capture.check_name(self._permissions, schema, name, renamed=renamed)
        self.tables.append(f"{schema}.{name}")
        self.created.append((schema, name))
        self.operations.add("create")

    def _may_change(self, name: Name, operations: tuple[str, ...], reads_rows: bool) -> None:
        relation = self._catalog.relation(name, self._path)
        if relation is None:
            # Left to the server, for IF EXISTS. An index's name is in no policy, but its table's is.
            listed = self._permissions.agent.rights.values()
            for_index = operations == ("drop", "alter") and any(ops & {*operations} for ops in listed)
            if not (for_index or tables.is_listed(self._permissions, self._path, name)):
                raise tables.denied(name, operations[0])
            return
        held = self._permissions.on(relation)
        if not held & {*operations}:
            raise tables.denied(name, operations[0], held)
        if reads_rows and "select" not in held:
            raise tables.denied(name, "select", held)
        self.tables.append(relation.full_name)
        self.alters.add(relation.oid)
        self.operations.add("alter" if self._permissions.owner(relation) else operations[0])

    def _may_move(self, relation: Relation, schema: str, name: str) -> None:
        if self._permissions.owner(relation):
            return
        self._may_create(schema, name, relation.oid)
        self._gains_nothing(relation, self._permissions.on_name(schema, name))
        agent = self._permissions.agent
        for pattern in (*agent.thresholds.tables, *agent.budgets.tables):
            if pattern.matches(relation.schema, relation.name) and not pattern.matches(schema, name):
                raise _escapes(relation, f"the limits on {pattern}")

    def _gains_nothing(self, relation: Relation, new: set[str] | frozenset[str]) -> None:
        if gained := new - self._permissions.on(relation) - {"create"}:
            raise _escapes(relation, f"the rule against {', '.join(sorted(gained))}")

    def _destroyed(self, loss: Loss) -> Iterator[Destruction]:
        relation = self._catalog.relation(loss.relation, self._path)
        if relation is None:
            return
        links = ["child"] * (not loss.only) + ["referenced_by"] * loss.follows_keys
        for reached in self._catalog.reachable(relation, *links):
            if loss.follows_keys and "truncate" not in self._permissions.on(reached):
                message = f"permission denied: CASCADE from {loss.relation} reaches a table that you may not truncate"
                raise Refusal("table", message, "Use DELETE, or ask the owner.")
            columns = tuple(column for column in loss.columns if column in reached.column_names)
            if reached.kind == "r" and (columns or not loss.columns):
                yield Destruction(reached.oid, loss.operation, columns, loss.if_rewritten, loss.condition)


def _positions(listed: NameList, source: Source) -> Iterator[tuple[Name, int]]:
    index = source.at(listed.start)
    while source.name(index) == SEMICOLON:
        index += 1
    index += listed.keywords
    for name in listed.names:
        if name:
            yield name, source.tokens[index].start
        index = source.after_name(index) + 1


def _escapes(relation: Relation, rule: str) -> Refusal:
    message = f"permission denied: under another name, {relation.full_name} would escape {rule}"
    return Refusal("rename", message, "Choose a name that the same rules cover, or ask the owner.")
