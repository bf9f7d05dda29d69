"""Changes that only add, and yet would let an agent read, write or run more than its policy says."""

from collections.abc import Collection, Iterator
from typing import Final

from sqlgate.admission import builtins
from sqlgate.admission.calls import Calls
from sqlgate.admission.migrations.model import Concern
from sqlgate.admission.permissions import Permissions
from sqlgate.admission.privacy.writable import unwritable
from sqlgate.catalog.model import TEMP, Relation
from sqlgate.catalog.routines import tokens_of
from sqlgate.policy.migrations import Migrations
from sqlgate.sql.facts import Name, SchemaChange
from sqlgate.sql.grammar import Node, quote_text, strings
from sqlgate.sql.source import nodes

_WRITING_ACTIONS: Final = {"fk_upd_action": "cnd", "fk_del_action": "nd"}  # CASCADE, SET NULL and SET DEFAULT
_LIKE_COPIES_CODE: Final = 0b11100  # INCLUDING GENERATED, DEFAULTS and CONSTRAINTS
_STORES_EXPRESSIONS: Final = ("CreateStmt", "AlterTableStmt", "CreateDomainStmt", "IndexStmt")
# Each schema on the default search path and on those set for a role or a database, with its place there.
_PATHS: Final = r"""WITH paths AS (SELECT path, place, btrim(name, '" ') AS name FROM (
        SELECT '$user,public' UNION SELECT substr(setting, 13) FROM pg_db_role_setting, unnest(setconfig) AS setting
        WHERE setting ^@ 'search_path=') AS known (path),
    string_to_table(path, ',') WITH ORDINALITY AS _ (name, place))"""


def of_command(permissions: Permissions, table: Relation, command: Node) -> Iterator[Concern]:
    """For one command of an ALTER TABLE."""
    subtype, name, definition = command["subtype"], command.get("name", ""), command.get("def")
    if subtype in ("AT_ColumnDefault", "AT_AddIdentity") and definition and table.kind != "v":
        if "insert" not in permissions.on(table) or unwritable(permissions, table, "insert", [name]):
            words = f"set the default of {table.full_name}.{name}, which you may not insert into"
            yield Concern("destructive", words, table.oid, f"column {name}", may_run=True, spares_new_table=True)
    elif subtype == "AT_AddConstraint":
        key = command["def"]["Constraint"]
        writes = any(key.get(action, "a") in kinds for action, kinds in _WRITING_ACTIONS.items())
        for column in unwritable(permissions, table, "update", strings(key["fk_attrs"])) if writes else ():
            words = f"let a foreign key write {table.full_name}.{column}, which you may not update"
            yield Concern("destructive", words, table.oid, f"column {column}", spares_new_table=True)
    elif subtype == "AT_AddColumn":
        yield from _of_new_column(permissions, table, command["def"]["ColumnDef"]["colname"])


def _of_new_column(permissions: Permissions, table: Relation, column: str) -> Iterator[Concern]:
    """A bare name means the nearest column that has it, before an outer query's or a parameter."""
    tables = {each.name for each in permissions.catalog.reachable(table, "child") if column not in each.column_names}
    if any(column in bare and not tables.isdisjoint((*bare, *others)) for bare, others in _owners_words(permissions)):
        words = f"add {table.full_name}.{column}, which could change what a row filter or a function means"
        yield Concern("code", words, table.oid, spares_new_table=True)


def _owners_words(permissions: Permissions) -> Iterator[tuple[Collection[str], Collection[str]]]:
    """Of the row filters, and the functions that may decide what the agent sees: the bare words, and the others."""
    catalog, routines = permissions.catalog, list(permissions.routines)
    for predicate in permissions.agent.row_filters.values():
        words = [text for kind, text in tokens_of(predicate) if kind == "word"]
        routines += (routine for word in words for routine in catalog.routines_known_as(word))
        yield words, ()
    for routine in routines:
        if (function := catalog.functions.get(routine.oid)) and catalog.types[function.returns].name != "trigger":
            yield routine.bare, routine.qualified


def of_expressions(calls: Calls, change: SchemaChange, named: list[Relation]) -> Iterator[Concern]:
    """A default or a CHECK runs in the session of whoever writes the row."""
    catalog = calls.permissions.catalog
    if change.statement in _STORES_EXPRESSIONS and (named or change.statement == "CreateDomainStmt"):
        for call in calls.facts.calls:
            overloads = catalog.overloads(call.name, calls.path)
            if call.name.name == "current_setting" or any(map(builtins.is_advisory_lock, overloads)):
                words = f"call {call.name.name}() in the application's sessions"
                yield Concern("code", words, named[0].oid if named else 0, spares_new_table=True)
    copied = (catalog.functions[oid] for owner in _copied_from(calls, change) for oid in catalog.run_on_write(owner))
    if unlisted := {f"{each.schema}.{each.name}()" for each in copied if not calls.permissions.may_call(each)}:
        yield Concern("code", f"take over a default or a constraint that calls {', '.join(sorted(unlisted))}")


def _copied_from(calls: Calls, change: SchemaChange) -> set[int]:
    """The tables and domains whose expressions a new table or column gets, though the text does not spell them."""
    catalog = calls.permissions.catalog
    if not catalog.marked("runs_on_write") or change.statement not in (*_STORES_EXPRESSIONS, "CreateTableAsStmt"):
        return set()
    keys = {id(use) for use in change.references}
    sources = [table for use, table in calls.relations if id(use) not in keys]
    types = [kind.oid for name, _ in calls.facts.types if (kind := catalog.type(name, calls.path))]
    types += [column.type for table in sources for column in table.columns]
    copies = any(like.get("options", 0) & _LIKE_COPIES_CODE for like in nodes(change.node, "TableLikeClause"))
    return catalog.types_within(types) | {table.oid for table in sources if copies}


def of_names(
    permissions: Permissions, policy: Migrations, change: SchemaChange, created: list[tuple[str, str]]
) -> Iterator[Concern]:
    """The application would write its rows to a table that comes before the real one on its search path."""
    catalog = permissions.catalog
    for schema, name in created:
        if schema == TEMP or policy.is_scratch(schema) or catalog.relation(Name(schema, name)):
            continue
        for other in (each for each in catalog.named(name) if each.kind not in "iI" and not each.temporary):
            words = f"create {schema}.{name}, which the application could take for another relation of that name"
            yield Concern("destructive", words, unless=_never_precedes(schema, other.schema))
    for use in change.objects:
        if use.kind == "schema" and use.is_new and policy.is_scratch(schema := use.name.name):
            words = f"create the scratch schema {schema}, which comes before others on a role's search path"
            yield Concern("destructive", words, unless=_never_precedes(schema, None))


def _never_precedes(schema: str, other: str | None) -> str:
    name, later = quote_text(schema), quote_text(other) if other else "later.name"
    return f"""{_PATHS} SELECT NOT EXISTS (SELECT FROM paths AS own JOIN paths AS later USING (path)
        WHERE own.place < later.place AND later.name = {later} AND (own.name = {name}
            OR (own.name = '$user' AND EXISTS (SELECT FROM pg_roles WHERE rolname = {name}))))"""


def of_row_security(permissions: Permissions, change: SchemaChange, table: Relation) -> Iterator[Concern]:
    """Postgres leaves it out when it scans a table for a schema change, and when a child is read by its own name."""
    defined = permissions.catalog.defined
    is_exempt = any(defined.roles.get(permissions.agent.database_role or defined.role, (False, False))[:2])
    if table.forces_row_security and not is_exempt and (change.parents or _computes_with_rows(change)):
        words = f"reach rows of {table.full_name} past its row security"
        yield Concern("code", words, table.oid, spares_new_table=True)


def _computes_with_rows(change: SchemaChange) -> bool:
    return change.statement in ("AlterTableStmt", "IndexStmt") and any(nodes(change.node, "ColumnRef"))


def may_show_more(permissions: Permissions, tables: tuple[str, ...]) -> bool:
    """Whether what a read of these shows depends on rules that an unapproved change may have bent."""
    catalog, guards = permissions.catalog, permissions.guards
    named = filter(None, (catalog.relation(Name(*name.split(".", 1))) for name in tables))
    for table in named:
        for each in catalog.reachable(table, "source", "child"):
            is_behind_view = table.kind in "vm" and "select" not in permissions.on(each)
            if is_behind_view or each.has_row_security or (each.oid in guards and guards[each.oid].conditions):
                return True
    return False
