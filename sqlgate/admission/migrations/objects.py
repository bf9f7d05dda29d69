"""Judges a migration's use of what is not a relation: types, functions, schemas, extensions and owners."""

from collections.abc import Iterator
from typing import Final

from sqlgate.admission import capture
from sqlgate.admission.calls import Calls
from sqlgate.admission.migrations.model import Concern
from sqlgate.admission.migrations.no_ops import has_extension
from sqlgate.catalog.model import TEMP
from sqlgate.errors import Refusal
from sqlgate.policy.migrations import Migrations
from sqlgate.sql import ddl
from sqlgate.sql.facts import ObjectUse, SchemaChange
from sqlgate.sql.grammar import Node

_CODE: Final = {
    "CreateFunctionStmt": "define function {name}",
    "AlterFunctionStmt": "change function {name}",
    "CreateTrigStmt": "define a trigger on {name}",
    "RuleStmt": "define a rule on {name}",
    "GrantStmt": "change privileges on {name}",
    "AlterDefaultPrivilegesStmt": "change default privileges in {name}",
}


def outside(what: str, key: str = "schemas") -> Refusal:
    hint = f"Ask the owner, who can add it to `migrations.{key}` in the policy."
    return Refusal("table", f"permission denied: your migrations may not change {what}", hint)


def concerns_of(calls: Calls, policy: Migrations, change: SchemaChange) -> Iterator[Concern]:
    """Raises for an object that `migrations` does not cover."""
    catalog = calls.permissions.catalog
    if change.owner and not _is_own_role(calls, change.owner):
        raise ddl.never_allowed("giving an object to another role", "Leave the owner out, as with --no-owner.")
    for use in change.objects:
        schema = _schema_of(calls, use)
        if use.kind == "extension" and use.name.name not in policy.extensions:
            if not (change.statement == "CommentStmt" and has_extension(catalog, use.name.name)):
                raise outside(f"the extension {use.name}", "extensions")
        elif use.kind != "extension" and schema is not None and (schema == TEMP or not policy.covers(schema)):
            raise outside(f"the {use.kind} {use.name}")
        if use.kind == "type" and schema and (use.is_new or change.statement == "RenameStmt"):
            capture.check_name(calls.permissions, schema, change.node.get("newname", use.name.name))
        if schema is not None and not use.is_new:
            yield from _of_existing(calls, policy, change, use, schema)
    if change.statement == "DoStmt":
        _check_shadows(calls)
        yield Concern("code", "run a DO block")
    elif words := _CODE.get(change.statement):
        names = [str(use.name) for use in change.objects] + [str(name) for name, _ in change.changes]
        yield Concern("code", words.format(name=", ".join(names)))


def _check_shadows(calls: Calls) -> None:
    """A person approves a block for what its names mean to them, and a temporary table would come first."""
    catalog = calls.permissions.catalog
    for table in (catalog.relations[oid] for oid in catalog.marked("temporary")):
        if table.kind not in "iI" and len(catalog.named(table.name)) > 1:
            message = f'permission denied: your temporary "{table.name}" could change what a DO block means'
            raise Refusal("name.capture", message, "Drop or rename it first.")


def _is_own_role(calls: Calls, role: Node) -> bool:
    own = calls.permissions.agent.database_role or calls.permissions.catalog.defined.role
    return role["roletype"] in ("ROLESPEC_CURRENT_USER", "ROLESPEC_CURRENT_ROLE") or role.get("rolename") == own


def _schema_of(calls: Calls, use: ObjectUse) -> str | None:
    """None if there is no such object, which is left to the server. Gate 2 checks where the change landed."""
    catalog, name = calls.permissions.catalog, use.name
    if use.kind in ("schema", "extension"):
        return name.name
    if name.schema:
        return catalog.canonical(name.schema)
    if use.is_new:
        return next((each for each in calls.path if each not in (TEMP, "pg_catalog")), None)
    found = catalog.overloads(name, calls.path) if use.kind == "function" else [catalog.type(name, calls.path)]
    return min((each.schema for each in found if each), key=lambda schema: schema == "pg_catalog", default=None)


def _of_existing(
    calls: Calls, policy: Migrations, change: SchemaChange, use: ObjectUse, schema: str
) -> Iterator[Concern]:
    catalog, statement, node = calls.permissions.catalog, change.statement, change.node
    name = f"{use.kind} {schema}.{use.name.name}"
    subject: int | str = 0
    if use.kind in ("schema", "extension"):
        name = f"{use.kind} {schema}"
        subject = name if use.kind == "extension" else 0  # an older table may have been moved into a new schema
        exists = schema in catalog.defined.schemas if use.kind == "schema" else has_extension(catalog, schema)
        is_free = use.kind == "schema" and policy.is_scratch(schema)
    elif use.kind == "function":
        exists, is_free = bool(catalog.overloads(use.name, calls.path)), False
    else:
        kind = catalog.type(use.name, calls.path)
        exists, subject = kind is not None, kind.oid if kind else 0
        used = {subject, kind.array if kind else 0}
        users = (table for table in catalog.defined.relations if any(column.type in used for column in table.columns))
        is_free = policy.is_scratch(schema) and all(policy.is_scratch(table.schema) for table in users)
    if not exists or is_free:
        return
    if statement == "DropStmt":
        cascade = " and all that depends on it" * (node["behavior"] == "DROP_CASCADE")
        yield Concern("destructive", f"drop {name}{cascade}", subject, may_run=True)
    elif statement == "RenameStmt":
        words = f"rename {name} to {node['newname']}"
        yield Concern("destructive", words, subject, may_run=use.kind != "function")
    elif statement == "AlterEnumStmt" and "oldVal" in node:
        yield Concern("destructive", f"rename the value {node['oldVal']} of {name} to {node['newVal']}", subject)
    elif statement in ("AlterDomainStmt", "AlterExtensionStmt"):  # each reaches into tables that it does not name
        yield Concern("code", f"change {name}", subject)
