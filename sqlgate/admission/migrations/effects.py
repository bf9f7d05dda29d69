"""Adds to a statement's effects what an agent with `migrations` needs."""

from dataclasses import replace

from sqlgate.admission.calls import Calls
from sqlgate.admission.migrations.kinds import migration_of
from sqlgate.admission.migrations.model import Migration
from sqlgate.admission.migrations.privacy import guard_on
from sqlgate.admission.privacy.quoting import deferred_quoting
from sqlgate.admission.risk import NO_RISK
from sqlgate.admission.schema_changes import SchemaJudge
from sqlgate.admission.verdict import Effects, Quoting
from sqlgate.sql.facts import Kind
from sqlgate.sql.rewrite import Edit, Rewrite


def as_migration(effects: Effects, calls: Calls, schema: SchemaJudge, edits: list[Edit]) -> Effects:
    migration, change, permissions = migration_of(calls, schema), calls.facts.schema_change, calls.permissions
    if migration is None:
        is_write = effects.needs_measurement and calls.facts.kind is not Kind.SET_CONSTRAINTS
        return replace(effects, migration=Migration()) if is_write else effects
    if any(each.backfill is not None for each in migration.concerns):  # it is held on its estimate instead
        effects = replace(effects, sweeps=None)
    if not (change and migration.changes_schema):
        needs_measurement = effects.needs_measurement or bool(migration.concerns)  # an approval is spent at the commit
        return replace(effects, migration=migration, needs_measurement=needs_measurement)
    runs_code = change.statement == "DoStmt"
    is_guarded = any(guard_on(permissions, permissions.catalog.relations[oid]) for oid in schema.alters)
    effects = replace(
        effects,
        migration=migration,
        operations=effects.operations | (schema.operations or {"drop" if change.statement == "DropStmt" else "alter"}),
        risk=effects.risk if change.runs_query else NO_RISK.plus(mutating=True),  # its kind decides
        changes_settings=effects.changes_settings or runs_code,
        quoting=Quoting.ANY if is_guarded else deferred_quoting(permissions) if runs_code else effects.quoting,
    )
    if not change.outside_transaction:
        return effects
    migration = migration._replace(outside_transaction=Rewrite(calls.sql, edits, for_shape=False))
    effects = replace(effects, needs_write=False, needs_measurement=False, destroys=())
    return replace(effects, migration=migration, reads_catalog=True)  # so that the catalog is checked first
