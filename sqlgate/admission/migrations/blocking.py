"""The schema changes that keep a table locked while they read or rewrite it, each with the safe way to do the same."""

import re
from collections.abc import Iterator
from typing import Final

from sqlgate.admission.calls import Calls
from sqlgate.admission.migrations.model import Concern
from sqlgate.catalog.model import Column, Relation
from sqlgate.sql.facts import Name
from sqlgate.sql.grammar import Node, constant, quote_name, quote_text, strings
from sqlgate.sql.shape import without_comments
from sqlgate.sql.source import nodes

_LONGEST_QUOTED: Final = 600
_SERIALS: Final = {"serial", "serial2", "serial4", "serial8", "smallserial", "bigserial"}
_KEYS: Final = {"CONSTR_PRIMARY": "PRIMARY KEY", "CONSTR_UNIQUE": "UNIQUE"}
_VALIDATED: Final = ("CONSTR_CHECK", "CONSTR_FOREIGN")
_IN_BATCHES: Final = "fill it in batches, each in a transaction of its own"


def blocking(table: Relation, does: str, advice: str, unless: str = "") -> Concern:
    words = f"{does} {table.full_name}"
    return Concern("blocking", words, table.oid, unless=unless, spares_new_table=True, advice=advice)


def of_index(table: Relation, sql: bytes, statement: str) -> Concern:
    if table.kind == "p":
        advice = "Create it ON ONLY the table, then CONCURRENTLY on each partition, and attach those."
    else:
        safe = re.sub(r"(?i)\b(INDEX|TABLE)\b", r"\1 CONCURRENTLY", _text(sql), count=1)
        advice = f"To block nobody, run this outside a transaction: {safe};"
    return blocking(
        table, f"block writes while it {'builds an index on' if statement == 'IndexStmt' else 'reindexes'}", advice
    )


def of_command(table: Relation, command: Node, calls: Calls, *, is_alone: bool) -> Iterator[Concern]:
    """For one command of an ALTER TABLE."""
    subtype, name, definition = command["subtype"], command.get("name", ""), command.get("def", {})
    alter = f"ALTER TABLE {quote_name(table.schema, table.name)}"
    if subtype == "AT_AddColumn":
        yield from _new_column(table, definition["ColumnDef"], calls, alter)
    elif subtype == "AT_AddConstraint":
        yield from _constraint(table, definition["Constraint"], alter, _text(calls.sql) if is_alone else "")
    elif subtype == "AT_SetNotNull":
        yield _not_null(table, name, alter)
    elif subtype == "AT_AlterColumnType":
        column = next((each for each in table.columns if each.name == name), None)
        if column and _rewrites(column, definition["ColumnDef"], calls):
            yield blocking(table, "lock and rewrite", f"Add a column of the new type, {_IN_BATCHES}, and swap the two.")
    elif subtype in ("AT_SetExpression", "AT_SetLogged", "AT_SetUnLogged"):
        yield blocking(table, "lock and rewrite", f"Make a new column or table, and {_IN_BATCHES}.")
    elif subtype == "AT_ValidateConstraint":
        unlocked = f"""NOT EXISTS (SELECT FROM pg_locks WHERE pid = pg_backend_pid() AND relation = {table.oid}
            AND mode IN ('AccessExclusiveLock', 'ExclusiveLock', 'ShareRowExclusiveLock', 'ShareLock'))"""
        advice = f"Commit first, then run: {alter} VALIDATE CONSTRAINT {quote_name(name)};"
        yield blocking(table, "keep its lock while it scans", advice, unlocked if is_alone else "")


def _new_column(table: Relation, column: Node, calls: Calls, alter: str) -> Iterator[Concern]:
    catalog, name = calls.permissions.catalog, quote_name(column["colname"])
    constraints = [item["Constraint"] for item in column.get("constraints", ())]
    kinds, type_name = {each["contype"] for each in constraints}, Name.of(strings(column["typeName"]["names"]))
    defaults = [each for each in constraints if each["contype"] == "CONSTR_DEFAULT"]
    called = (Name.of(strings(call["funcname"])) for call in nodes(defaults, "FuncCall"))
    is_volatile = any(f.volatility == "v" for each in called for f in catalog.overloads(each, calls.path))
    is_stored = any(each["contype"] == "CONSTR_GENERATED" and each.get("generated_kind") != "v" for each in constraints)
    if is_volatile or is_stored or "CONSTR_IDENTITY" in kinds or type_name.name in _SERIALS:
        advice = f"Add the column with no default, run {alter} ALTER {name} SET DEFAULT ..., and {_IN_BATCHES}."
        yield blocking(table, "lock and rewrite", advice)
    elif (kind := catalog.type(type_name, calls.path)) and kind.base:
        unchecked = f"""NOT EXISTS (SELECT FROM pg_constraint WHERE contypid = {kind.oid}) AND (SELECT
            NOT typnotnull AND typdefault IS NULL AND typbasetype < 16384 FROM pg_type WHERE oid = {kind.oid})"""
        yield blocking(
            table, "lock and rewrite", "Use the domain's base type, and a CHECK that is NOT VALID.", unchecked
        )
    elif kinds & {*_KEYS, "CONSTR_CHECK"} or (defaults and "CONSTR_FOREIGN" in kinds):
        yield blocking(table, "lock and scan", "Add the column by itself, and its constraints in later statements.")


def _constraint(table: Relation, constraint: Node, alter: str, whole: str) -> Iterator[Concern]:
    kind, name = constraint["contype"], constraint.get("conname")
    if kind in (*_VALIDATED, "CONSTR_NOTNULL") and not constraint.get("skip_validation"):
        add = f"run: {whole} NOT VALID;" if whole else "add it as NOT VALID,"
        validate = f"{alter} VALIDATE CONSTRAINT {quote_name(name) if name else '...'};"
        yield blocking(table, "lock and scan", f"To block nobody, {add} and in a later transaction: {validate}")
    elif kind in _KEYS and "indexname" not in constraint:
        columns = strings(constraint["keys"])
        index = quote_name(
            name or "_".join([table.name, *(["pkey"] if kind == "CONSTR_PRIMARY" else [*columns, "key"])])
        )
        advice = (
            f"To block nobody, run outside a transaction: CREATE UNIQUE INDEX CONCURRENTLY {index} ON"
            f" {quote_name(table.schema, table.name)} ({', '.join(map(quote_name, columns))});"
            f" then: {alter} ADD CONSTRAINT {index} {_KEYS[kind]} USING INDEX {index};"
        )
        yield blocking(table, "lock out readers while it builds an index on", advice)
    elif kind == "CONSTR_EXCLUSION":
        yield blocking(table, "lock out readers while it builds an index on", "Postgres has no other way to add it.")


def _not_null(table: Relation, column: str, alter: str) -> Concern:
    """Postgres skips the scan if a valid CHECK already proves it."""
    name, check = quote_name(column), quote_name(f"{column}_not_null")
    is_proved = f"""EXISTS (SELECT FROM pg_attribute WHERE attrelid = {table.oid} AND attname = {quote_text(column)}
        AND (attnotnull OR EXISTS (SELECT FROM pg_constraint WHERE conrelid = attrelid AND convalidated
            AND conkey = ARRAY[attnum] AND conbin::text LIKE '{{NULLTEST :arg {{VAR %:nulltesttype 1 %')))"""
    advice = (
        f"To block nobody, first run: {alter} ADD CONSTRAINT {check} CHECK ({name} IS NOT NULL) NOT VALID;"
        f" and in a later transaction: {alter} VALIDATE CONSTRAINT {check};"
    )
    return blocking(table, "lock and scan", advice, is_proved)


def _rewrites(column: Column, definition: Node, calls: Calls) -> bool:
    """False only for what Postgres is known to do in the catalog alone: lifting or raising a type's limit."""
    catalog, written = calls.permissions.catalog, definition["typeName"]
    using = definition.get("raw_default", {})
    if "TypeCast" in using and strings(using["TypeCast"]["typeName"]["names"]) == strings(written["names"]):
        using = using["TypeCast"]["arg"]
    target = catalog.type(Name.of(strings(written["names"])), calls.path)
    is_itself = not using or strings(using.get("ColumnRef", {}).get("fields", []))[-1:] == [column.name]
    if not (target and is_itself) or "collClause" in definition or "arrayBounds" in written:
        return True
    source = catalog.types[column.type]
    if source is not target and not {source.name, target.name} <= {"text", "varchar"}:
        return True
    new = [constant(each) or "" for each in written.get("typmods", ())]
    old = re.findall(r"\d+", column.definition.partition("(")[2].partition(")")[0])
    if not new or new == old:
        return target.name in ("bpchar", "bit") and new != old
    is_wider = (
        bool(old) and new[0].isdecimal() and int(new[0]) >= int(old[0]) and (new[1:] or ["0"]) == (old[1:] or ["0"])
    )
    return not is_wider or target.name in ("bpchar", "bit")


def _text(sql: bytes) -> str:
    text = without_comments(sql).decode(errors="replace").strip("; \t\r\n")
    return text if len(text) <= _LONGEST_QUOTED else f"{text[:_LONGEST_QUOTED]}..."
