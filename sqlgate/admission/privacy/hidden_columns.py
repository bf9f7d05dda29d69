"""Leaves out of the catalogs what would tell of hidden columns.

A column that a select list omits goes, with all that is defined on it. A masked column stays, but not the definitions
on it that hold a constant: a default is the value of many rows, and a CHECK can list those that the rest have.
"""

from collections.abc import Collection, Iterable
from typing import Final

from sqlgate.admission.pins import in_ascii
from sqlgate.admission.privacy.guard import Condition, Guard
from sqlgate.catalog.model import Catalog, Column, Relation
from sqlgate.sql.grammar import quote_text

_EQUALS: Final = "OPERATOR(pg_catalog.=)"
_BY_NUMBER: Final = (("objoid", "objsubid"), ("objid", "objsubid"), ("refobjid", "refobjsubid"))
# pg_dump needs every column number, so the row stays, as that of a dropped column.
_AS_DROPPED: Final = {
    "attname": "pg_catalog.concat('........pg.dropped.', attnum, '........')::pg_catalog.name",
    "attisdropped": "true",
    "atttypid": "0::pg_catalog.oid",
    **dict.fromkeys(("attnotnull", "atthasdef", "atthasmissing"), "false"),
    **dict.fromkeys(("attidentity", "attgenerated"), "''::pg_catalog.\"char\""),
    "attacl": "NULL",
}
_EXPRESSIONS: Final = {
    "pg_attrdef": ("adbin",),
    "pg_constraint": ("conbin",),
    "pg_trigger": ("tgqual",),
    "pg_policy": ("polqual", "polwithcheck"),
    "pg_statistic_ext": ("stxexprs",),
}
"""The catalogs of definitions, each with its columns of parsed expressions."""
_CONSTANT: Final = "'CONST :consttype (?!2205 )'"  # that type is regclass, in which a serial column names its sequence
# The views that show those definitions by name: the catalog, its columns for the table and the name, and the view's.
_TRIGGERS: Final = "pg_trigger", "tgrelid", "tgname", ("event_object_schema", "event_object_table", "trigger_name")
_BY_NAME: Final = {
    "triggers": _TRIGGERS,
    "triggered_update_columns": _TRIGGERS,
    "pg_policies": ("pg_policy", "polrelid", "polname", ("schemaname", "tablename", "policyname")),
    "table_constraints": ("pg_constraint", "conrelid", "conname", ("table_schema", "table_name", "constraint_name")),
    "check_constraints": ("pg_constraint", "conrelid", "conname", ("constraint_schema", "constraint_name")),
}
_WITH_NAMES: Final = (
    f"JOIN pg_catalog.pg_class c ON c.oid {_EQUALS} k.{{}}"
    f" JOIN pg_catalog.pg_namespace n ON n.oid {_EQUALS} c.relnamespace"
)


class _ColumnSet:
    """Writes SQL that tests whether a column is among these."""

    def __init__(self, columns: Collection[tuple[Relation, Column]]) -> None:
        self.columns = columns
        self._numbers = f"'{{{','.join(f'{table.oid}.{column.number}' for table, column in columns)}}}'"

    def has(self, table: str, number: str) -> str:
        return f"pg_catalog.concat({table}, '.', {number}) {_EQUALS} ANY ({self._numbers}::pg_catalog.text[])"

    def is_used_by(self, catalog: str, row: str) -> str:
        """By that row of a catalog of definitions."""
        if catalog == "pg_attrdef":
            return self.has(f"{row}.adrelid", f"{row}.adnum")
        if catalog == "pg_constraint":
            return " OR ".join(
                f'EXISTS (SELECT FROM pg_catalog.unnest({row}.{key}) AS "sqlgate.key"'
                f""" WHERE {self.has(f"{row}.{table}", '"sqlgate.key"')})"""
                for table, key in (("conrelid", "conkey"), ("confrelid", "confkey"))
            )
        link = '"sqlgate.link"'
        return (
            f"EXISTS (SELECT FROM pg_catalog.pg_depend {link} WHERE {link}.objid {_EQUALS} {row}.oid"
            f" AND {link}.classid {_EQUALS} 'pg_catalog.{catalog}'::pg_catalog.regclass::pg_catalog.oid"
            f" AND {self.has(f'{link}.refobjid', f'{link}.refobjsubid')})"
        )


class HiddenColumns:
    """In the SQL here, a NUL stands for the name of the catalog that is guarded."""

    def __init__(self, guards: Iterable[Guard], catalog: Catalog) -> None:
        self._catalog = catalog
        hidden = [
            (guard, column) for guard in guards for column in guard.relation.columns if column.name in guard.masks
        ]
        self._unlisted = _ColumnSet([(g.relation, column) for g, column in hidden if column.name in g.unlisted])
        self._masked = _ColumnSet([(g.relation, column) for g, column in hidden if column.name not in g.unlisted])
        self.indexes = {
            index.oid
            for table, column in self._unlisted.columns
            for index in catalog.linked("owned", table)
            if column.name in catalog.linked_columns("indexed", index, table)
        }

    def leave_out(self, guard: Guard) -> None:
        """Adds to the guard of a catalog."""
        tests = self._leave_out_unlisted(guard) if self._unlisted.columns else []
        if self._unlisted.columns or self._masked.columns:
            tests += self._leave_out_definitions(guard)
        guard.conditions += [Condition(tuple(f"NOT ({test})".split("\0"))) for test in tests]

    def _leave_out_unlisted(self, guard: Guard) -> list[str]:
        """Masks what must stay, and gives the tests for the rows that must go."""
        unlisted, columns = self._unlisted, set(guard.relation.column_names)
        if guard.relation.name == "pg_attribute":
            is_hidden = unlisted.has("attrelid", "attnum")
            guard.masks |= {c: f"CASE WHEN {is_hidden} THEN {value} ELSE {c} END" for c, value in _AS_DROPPED.items()}
        if {"table_schema", "table_name", "column_name"} <= columns:
            full_name = "pg_catalog.concat_ws('.', \0.table_schema, \0.table_name, \0.column_name)"
            names = (in_ascii(quote_text(f"{t.full_name}.{c.name}"), self._catalog) for t, c in unlisted.columns)
            return [f"{full_name} {_EQUALS} ANY (ARRAY[{', '.join(names)}])"]
        pairs = (pair for pair in _BY_NUMBER if {*pair} <= columns)
        return [unlisted.has(f"\0.{table}", f"\0.{number}") for table, number in pairs]

    def _leave_out_definitions(self, guard: Guard) -> list[str]:
        """Masks what must stay, and gives the tests for the rows that must go."""
        name = guard.relation.name
        if name in _EXPRESSIONS:
            return [self._is_hidden(name, "\0")]
        if name in _BY_NAME:
            catalog, table, own_name, columns = _BY_NAME[name]
            hidden = (
                f"SELECT n.nspname, {'c.relname, ' * (len(columns) > 2)}k.{own_name} FROM pg_catalog.{catalog} k"
                f" {_WITH_NAMES.format(table)} WHERE {self._is_hidden(catalog, 'k')}"
            )
            row = ", ".join(f"\0.{column}" for column in columns)
            return [f"({row}) {_EQUALS} ANY ({hidden})"]
        if name == "pg_attribute":  # what the rows hold that are older than their column
            is_hidden = " OR ".join(each.has("attrelid", "attnum") for each in (self._unlisted, self._masked))
            guard.masks["attmissingval"] = f"CASE WHEN NOT ({is_hidden}) THEN attmissingval END"
        elif name == "pg_class":  # pg_dump compares this count with the constraints that it finds
            shown = (
                f"SELECT k.conrelid FROM pg_catalog.pg_constraint k WHERE k.contype {_EQUALS} 'c'"
                f" AND NOT ({self._is_hidden('pg_constraint', 'k')})"
            )
            counted = f"SELECT pg_catalog.count(*) FROM ({shown}) k WHERE k.conrelid {_EQUALS} oid"
            guard.masks["relchecks"] = f"({counted})::pg_catalog.int2"
        elif name == "columns":
            hidden = (
                f"SELECT n.nspname, c.relname, k.adnum::pg_catalog.int4 FROM pg_catalog.pg_attrdef k"
                f" {_WITH_NAMES.format('adrelid')} WHERE {self._is_hidden('pg_attrdef', 'k')}"
            )
            is_hidden = f"(table_schema, table_name, ordinal_position) {_EQUALS} ANY ({hidden})"
            for column in ("column_default", "generation_expression"):
                guard.masks[column] = f"CASE WHEN NOT {is_hidden} THEN {column} END::information_schema.character_data"
        return []

    def _is_hidden(self, catalog: str, row: str) -> str:
        """Of a row of a catalog of definitions."""
        tests = [self._unlisted.is_used_by(catalog, row)] if self._unlisted.columns else []
        if self._masked.columns:
            expressions = f"pg_catalog.concat({', '.join(f'{row}.{column}' for column in _EXPRESSIONS[catalog])})"
            has_constant = f"{expressions} OPERATOR(pg_catalog.~) {_CONSTANT}"
            tests.append(f"{has_constant} AND ({self._masked.is_used_by(catalog, row)})")
        return " OR ".join(tests)
