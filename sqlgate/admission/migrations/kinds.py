"""Sorts a statement of a migration by its text and the catalog. Whatever gives no concern is additive."""

from collections.abc import Iterator
from typing import Final

from sqlgate.admission.calls import Calls
from sqlgate.admission.migrations import blocking, maintenance, objects, privacy, side_doors
from sqlgate.admission.migrations.model import ACCESS_EXCLUSIVE, SHARE, SHARE_ROW_EXCLUSIVE, Concern, Migration
from sqlgate.admission.migrations.rows import concerns_of_rows
from sqlgate.admission.privacy.guard import unsafe
from sqlgate.admission.schema_changes import SchemaJudge
from sqlgate.admission.type_changes import changed_rows, keeps_values
from sqlgate.catalog.model import TEMP, Catalog, Column, Relation
from sqlgate.errors import Refusal
from sqlgate.policy.migrations import Migrations
from sqlgate.sql import ddl
from sqlgate.sql.facts import Kind, Name, SchemaChange
from sqlgate.sql.grammar import Node, quote_name, strings
from sqlgate.sql.source import nodes

# Each with the words for it, and the part of the table that it is about.
_DESTRUCTIVE: Final = {
    "AT_DropColumn": ("drop column {table}.{name}", "column {name}"),
    "AT_DropConstraint": ("drop constraint {name} of {table}", "constraint {name}"),
    "AT_DropNotNull": ("drop NOT NULL from {table}.{name}", "column {name}"),
    "AT_DropIdentity": ("drop the identity of {table}.{name}", "column {name}"),
    "AT_SetIdentity": ("change the identity of {table}.{name}", "column {name}"),
    "AT_DropExpression": ("stop generating {table}.{name}", "column {name}"),
    "AT_SetExpression": ("replace the values of {table}.{name}", "column {name}"),
    "AT_AlterConstraint": ("change how a constraint of {table} is enforced", ""),
    "AT_DetachPartition": ("detach a partition from {table}", ""),
    "AT_SetUnLogged": ("let a crash empty {table}", ""),
    "AT_ReplicaIdentity": ("change the replica identity of {table}", ""),
}
_TIGHTENS_ROW_SECURITY: Final = ("AT_EnableRowSecurity", "AT_ForceRowSecurity")
_BLOCKS_NOBODY: Final = {"AT_ValidateConstraint", "AT_SetStatistics", "AT_SetOptions", "AT_ResetOptions"}
_BLOCKS_NOBODY.update(("AT_ClusterOn", "AT_DropCluster", "AT_SetRelOptions", "AT_ResetRelOptions"))
_LOCKS: Final = {
    **dict.fromkeys(("CommentStmt", "GrantStmt", "CreateStatsStmt", "CreateSeqStmt", "AlterSeqStmt"), ""),
    **{"IndexStmt": SHARE, "ReindexStmt": SHARE, "CreateTrigStmt": SHARE_ROW_EXCLUSIVE},
}
_REWINDS: Final = {"restart", "increment", "minvalue", "maxvalue", "cycle", "cache"}
_NOUNS: Final = {"v": "view", "m": "materialized view", "i": "index", "I": "index", "S": "sequence", "c": "type"}


def described(relation: Relation) -> str:
    return f"{_NOUNS.get(relation.kind, 'table')} {relation.full_name}"


def is_disposable(catalog: Catalog, policy: Migrations, relation: Relation) -> bool:
    """Whether it is temporary or scratch, with all of its parents and children."""
    table = next(iter(catalog.linked("table", relation)), relation)
    family = catalog.reachable(table, "parent", "child")
    return all(each.temporary or policy.is_scratch(each.schema) for each in family)


def _destroys(words: str, relation: Relation, part: str = "") -> Concern:
    return Concern("destructive", words, relation.oid, part, may_run=True)


def migration_of(calls: Calls, schema: SchemaJudge) -> Migration | None:
    """None for an agent without `migrations`, and for a statement that is no part of one."""
    policy, facts = calls.permissions.agent.migrations, calls.facts
    if policy is None:
        return None
    concerns = list(concerns_of_rows(calls, policy, schema.created))
    if not (facts.schema_change and schema.is_migration):
        exclusive = facts.kind is Kind.LOCK and "exclusive" in facts.options
        locks = tuple((table.oid, ACCESS_EXCLUSIVE) for _, table in calls.relations if exclusive and table.kind != "v")
        only = frozenset(table.oid for use, table in calls.relations if locks and not use.node.get("inh"))
        migration = Migration(tuple(concerns), locks, may_block=bool(locks), only=only, runs_code=bool(calls.unlisted))
        return migration if concerns or locks else None
    return _Sorter(calls, policy, facts.schema_change, schema.created).sorted(concerns)


class _Sorter:
    def __init__(self, calls: Calls, policy: Migrations, change: SchemaChange, created: list[tuple[str, str]]) -> None:
        self._calls, self._policy, self._change, self._node = calls, policy, change, change.node
        self._created = created
        self._permissions, self._catalog = calls.permissions, calls.permissions.catalog
        found = (self._catalog.relation(name, calls.path) for name, _ in change.changes)
        self._named = list({each.oid: each for each in found if each}.values())

    def sorted(self, concerns: list[Concern]) -> Migration:
        change, calls = self._change, self._calls
        if change.stores_query and calls.moves_sequence:
            raise ddl.never_allowed("a stored query that moves a sequence", "Call it in the query that reads it.")
        if change.statement in ("CreatePolicyStmt", "AlterPolicyStmt"):
            self._check_policy()
        elif change.stores_query:
            privacy.check_view(self._permissions, change, calls.facts, calls.relations)
        self._check_family()
        if change.outside_transaction and change.statement != "DropStmt":
            maintenance.check(calls, self._named)
        concerns += objects.concerns_of(calls, self._policy, change)
        concerns += self._of_references()
        concerns += side_doors.of_names(self._permissions, self._policy, change, self._created)
        concerns += (each for each in side_doors.of_expressions(calls, change, self._named) if not self._is_free(each))
        for relation in self._named:
            concerns += self._of_privacy(relation)
            concerns += (each for each in self._of_relation(relation) if not self._is_free(each))
        mode = "" if change.outside_transaction else self._lock_mode()
        return Migration(
            tuple(dict.fromkeys(concerns)),
            () if change.outside_transaction else tuple(self._locks(mode).items()),
            may_block=bool(mode),
            only=frozenset(each.oid for name in change.only if (each := self._catalog.relation(name, calls.path))),
            changes_schema=True,
            runs_code=change.statement == "DoStmt" or bool(calls.unlisted),
            installs=change.statement != "CommentStmt" and any(each.kind == "extension" for each in change.objects),
            renames=change.statement == "RenameStmt",
            tag="" if change.runs_query else ddl.command_tag(calls.sql),
        )

    def _is_free(self, concern: Concern) -> bool:
        relation = self._catalog.relations.get(int(concern.subject))
        return bool(relation and is_disposable(self._catalog, self._policy, relation))

    def _area(self, schema: str) -> tuple[bool, bool]:
        return schema == TEMP, self._policy.is_scratch(schema)

    def _check_family(self) -> None:
        """A change to a table reaches its children, and their rows are its own."""
        if self._change.parents or self._change.attaches:
            schemas = {*(each.schema for each in self._named), *(schema for schema, _ in self._created)}
            if len(set(map(self._area, schemas))) > 1:
                message = "permission denied: a scratch or temporary table cannot be a lasting one's parent or child"
                raise Refusal("table", message, "Copy the rows instead.")

    def _of_references(self) -> Iterator[Concern]:
        """A foreign key can stop the application from deleting the rows that it refers to."""
        own = self._created[0][0] if self._created else self._named[0].schema if self._named else ""
        for table in self._referenced():
            privacy.check_reference(self._permissions, self._change, table)
            is_foreign = not self._policy.covers(table.schema) or any(self._area(own))
            if is_foreign and not is_disposable(self._catalog, self._policy, table):
                words = f"add a foreign key to {table.full_name}, which can stop its rows from being deleted"
                yield Concern("destructive", words, may_run=True)

    def _referenced(self) -> list[Relation]:
        """Not the table that is being created."""
        references = {id(use) for use in self._change.references}
        return [table for use, table in self._calls.relations if id(use) in references]

    def _check_policy(self) -> None:
        for _, table in self._calls.relations:
            if table.is_system or table.oid in self._permissions.guards:
                raise unsafe(f"a row security policy that reads {table.full_name}", "Ask the owner to make it.")

    def _of_privacy(self, relation: Relation) -> Iterator[Concern]:
        guard = privacy.guard_on(self._permissions, relation)
        if guard and privacy.tests_hidden_values(guard, relation, self._change, self._calls.facts.mentions):
            yield Concern("code", f"test values of {relation.full_name} that are hidden from you")
        yield from side_doors.of_row_security(self._permissions, self._change, relation)

    def _of_relation(self, relation: Relation) -> Iterator[Concern]:
        statement, node, name = self._change.statement, self._node, relation.full_name
        if statement == "AlterTableStmt" and relation is self._named[0]:
            for item in node["cmds"]:
                yield from self._of_command(relation, item["AlterTableCmd"])
                yield from side_doors.of_command(self._permissions, relation, item["AlterTableCmd"])
        elif statement == "AlterTableStmt" and self._change.attaches:
            advice = "First give it a valid CHECK that matches the partition's bounds."
            yield blocking.blocking(relation, "lock and scan", advice)
        elif statement in ("IndexStmt", "ReindexStmt") and not self._change.outside_transaction:
            if not self._change.only or relation.kind != "p":
                yield blocking.of_index(self._permissions.owner(relation) or relation, self._calls.sql, statement)
        elif statement == "RefreshMatViewStmt" and node.get("skipData"):
            yield _destroys(f"empty {described(relation)}", relation)
        elif statement == "RefreshMatViewStmt" and not node.get("concurrent"):
            yield blocking.blocking(relation, "lock and refill", "Use REFRESH MATERIALIZED VIEW CONCURRENTLY.")
        elif statement == "DropStmt":
            yield from self._of_drop(relation)
        elif statement == "TruncateStmt":
            links = ["child", *["referenced_by"] * (node["behavior"] == "DROP_CASCADE")]
            reached = (each for each in self._catalog.reachable(relation, *links) if self._permissions.on(each))
            yield from (_destroys(f"empty {described(each)}", each) for each in reached)
        elif statement == "RenameStmt" and "subname" in node:
            part = f"{node['renameType'].removeprefix('OBJECT_').removeprefix('TAB').lower()} {node['subname']}"
            yield _destroys(f"rename {part} of {name} to {node['newname']}", relation, part)
        elif self._change.moves:
            yield self._of_move(relation, self._change.moves[0][1])
        elif statement == "ViewStmt":
            yield _destroys(f"replace {described(relation)}", relation)
        elif statement == "AlterSeqStmt" and relation.kind == "S":
            narrows = any(strings(each["names"])[-1] != "int8" for each in nodes(node["options"], "TypeName"))
            if narrows or _REWINDS & {item["DefElem"]["defname"] for item in node["options"]}:
                yield _destroys(f"restart or redefine {described(relation)}", relation)
        elif statement.endswith("PolicyStmt"):
            words = f"change row security on {name} (policy {node['policy_name']})"
            yield Concern("destructive", words, relation.oid, spares_new_table=True)

    def _of_move(self, relation: Relation, new: Name) -> Concern:
        if new.schema and self._area(new.schema) != self._area(relation.schema):
            where = "into a scratch schema" if self._policy.is_scratch(new.schema) else "out of a scratch schema"
            return Concern("destructive", f"move {described(relation)} {where}, to {new}")
        return _destroys(f"rename {described(relation)} to {new}", relation)

    def _of_drop(self, relation: Relation) -> Iterator[Concern]:
        kind = self._node["removeType"].removeprefix("OBJECT_").lower()
        if kind not in ("trigger", "rule", "policy"):
            # What a failed CREATE INDEX CONCURRENTLY leaves behind serves no query.
            unless = f"SELECT NOT indisvalid FROM pg_index WHERE indexrelid = {relation.oid}" * (relation.kind == "i")
            yield _destroys(f"drop {described(relation)}{self._cascade(relation)}", relation)._replace(unless=unless)
            return
        for item in self._node["objects"]:
            part = f"{kind} {strings(item['List']['items'])[-1]}"
            if self._has(relation, part):
                yield Concern("destructive", f"drop {part} of {relation.full_name}", relation.oid, part)

    def _of_command(self, table: Relation, command: Node) -> Iterator[Concern]:
        subtype, name, oid, calls = command["subtype"], command.get("name", ""), table.oid, self._calls
        if subtype in _DESTRUCTIVE:
            words, part = (text.format(table=table.full_name, name=name) for text in _DESTRUCTIVE[subtype])
            if self._has(table, part):
                cascade = self._cascade(table, name) if subtype == "AT_DropColumn" else ""
                # Set-up code, such as LangGraph's, replays its history one statement at a time.
                yield _destroys(words + cascade, table, part)._replace(spares_new_table=subtype == "AT_DropNotNull")
        elif subtype == "AT_ColumnDefault" and self._has(table, part := f"default of {name}"):
            if "def" not in command or command["def"].get("A_Const", {}).get("isnull"):
                yield _destroys(f"drop the default of {table.full_name}.{name}", table, part)
        elif subtype == "AT_AlterColumnType":
            if column := next((each for each in table.columns if each.name == name), None):
                yield from self._of_new_type(table, column, command["def"]["ColumnDef"])
        elif subtype.endswith("RowSecurity"):
            tightens = subtype in _TIGHTENS_ROW_SECURITY
            if not (subtype == "AT_EnableRowSecurity" and table.has_row_security):
                words = f"{'enforce' if tightens else 'lift'} row security on {table.full_name}"
                yield Concern("destructive", words, oid, spares_new_table=tightens)
        elif subtype in ddl.SWITCHES:
            yield Concern("code", f"switch a trigger or a rule of {table.full_name} on or off")
        elif subtype.endswith("RelOptions") and table.kind == "v":
            yield Concern("destructive", f"change the options of {described(table)}", oid)
        if not (subtype == "AT_AddColumn" and command["def"]["ColumnDef"]["colname"] in table.column_names):
            yield from blocking.of_command(table, command, calls, is_alone=len(self._node["cmds"]) == 1)

    def _of_new_type(self, table: Relation, column: Column, definition: Node) -> Iterator[Concern]:
        path, constants, most = self._calls.path, self._calls.facts.constants, self._policy.large_table
        words = f"change the type of {table.full_name}.{column.name} in a way that may lose values"
        concern = _destroys(words, table, f"column {column.name}")
        if not keeps_values(self._catalog, path, column, definition, constants):
            yield concern
        elif changed := changed_rows(self._permissions, path, table, column, definition, constants):
            # A large table is not read to its end: its rewrite is held anyway. An old snapshot would miss rows.
            rows = f"SELECT {changed} AS is_changed FROM {quote_name(table.schema, table.name)} LIMIT {most}"
            unless = f"""SELECT count(*) < {most} AND bool_or(is_changed) IS NOT TRUE
                AND starts_with(current_setting('transaction_isolation'), 'read ')
                AND NOT row_security_active({table.oid}::oid) FROM ({rows}) AS first"""
            yield concern._replace(unless=unless)

    def _has(self, relation: Relation, part: str) -> bool:
        return not part or part in self._catalog.entry(relation.oid).definitions(relation)

    def _cascade(self, relation: Relation, column: str = "") -> str:
        """For a reviewer who is asked before it has run. Afterwards the catalog's diff tells all."""
        if "DROP_CASCADE" not in map(str, nodes(self._node, "behavior")):
            return ""
        catalog, reached = self._catalog, [relation]
        views = [catalog.relations[oid] for oid in sorted(catalog.marked("source")) if oid in catalog.relations]
        for each in reached:
            over = (view for view in views if view not in reached and each in catalog.linked("source", view))
            reached += [
                v for v in over if each is not relation or not column or column in catalog.columns_read_by(v, each)
            ]
        names = [described(view) for view in reached[1:] if self._permissions.on(view)]
        referring = () if column else catalog.linked("referenced_by", relation)
        names += [f"a foreign key of {table.full_name}" for table in referring if self._permissions.on(table)]
        return f" (and by CASCADE {', '.join(names)})" if names else ""

    def _lock_mode(self) -> str:
        change, mode = self._change, _LOCKS.get(self._change.statement, ACCESS_EXCLUSIVE)
        if change.statement == "AlterTableStmt":
            commands = [item["AlterTableCmd"] for item in self._node["cmds"]]
            strong = [each for each in commands if each["subtype"] not in _BLOCKS_NOBODY]
            kinds = {each.get("def", {}).get("Constraint", {}).get("contype") for each in strong}
            mode = "" if not strong or change.attaches else SHARE_ROW_EXCLUSIVE if kinds == {"CONSTR_FOREIGN"} else mode
        return mode

    def _locks(self, mode: str) -> dict[int, str]:
        change = self._change
        locks = {table.oid: SHARE_ROW_EXCLUSIVE for table in self._referenced() if table.kind in "rp"}
        for relation in self._named if mode else ():
            goes_to_table = relation.kind in "iI" and change.statement in ("DropStmt", "ReindexStmt")
            table = self._permissions.owner(relation) if goes_to_table else relation
            if table and table.kind in "rpvm" and not table.temporary:
                locks[table.oid] = mode
        for loss in change.losses if change.statement == "DropStmt" else ():
            if loss.columns and (table := self._catalog.relation(loss.relation)) and not table.temporary:
                locks[table.oid] = mode
        if change.statement == "DropStmt" and self._node["removeType"] == "OBJECT_TABLE":
            # Each end of a foreign key has triggers, which go with it.
            catalog = self._catalog
            for table in filter(None, map(catalog.relations.get, catalog.marked("referenced_by"))):
                if any(each in self._named for each in catalog.linked("referenced_by", table)):
                    locks[table.oid] = mode
        return dict(sorted(locks.items()))
