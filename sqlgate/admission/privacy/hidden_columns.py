"""Leaves the columns that a select list omits out of the catalogs, with their defaults, indexes and constraints."""

from collections.abc import Iterable
from typing import Final

from sqlgate.admission.pins import in_ascii
from sqlgate.admission.privacy.guard import Condition, Guard
from sqlgate.catalog.model import Catalog
from sqlgate.sql.grammar import quote_text

_EQUALS: Final = "OPERATOR(pg_catalog.=)"
_BY_NUMBER: Final = (("adrelid", "adnum"), ("objoid", "objsubid"), ("objid", "objsubid"), ("refobjid", "refobjsubid"))
# pg_dump needs every column number, so the row stays, as that of a dropped column.
_AS_DROPPED: Final = {
    "attname": "pg_catalog.concat('........pg.dropped.', attnum, '........')::pg_catalog.name",
    "attisdropped": "true",
    "atttypid": "0::pg_catalog.oid",
    **dict.fromkeys(("attnotnull", "atthasdef", "atthasmissing"), "false"),
    **dict.fromkeys(("attidentity", "attgenerated"), "''::pg_catalog.\"char\""),
    **dict.fromkeys(("attmissingval", "attacl"), "NULL"),
}


class HiddenColumns:
    def __init__(self, guards: Iterable[Guard], catalog: Catalog) -> None:
        hidden = [(g.relation, c) for g in guards for c in g.relation.columns if c.name in g.unlisted]
        self._is_empty = not hidden
        self._numbers = f"'{{{','.join(f'{table.oid}.{column.number}' for table, column in hidden)}}}'"
        names = (in_ascii(quote_text(f"{table.full_name}.{column.name}"), catalog) for table, column in hidden)
        self._names = f"ARRAY[{', '.join(names)}]"
        self.indexes = {
            index.oid
            for table, column in hidden
            for index in catalog.linked("owned", table)
            if column.name in catalog.linked_columns("indexed", index, table)
        }

    def _among(self, table: str, number: str) -> str:
        return f"pg_catalog.concat({table}, '.', {number}) {_EQUALS} ANY ({self._numbers}::pg_catalog.text[])"

    def _constrains(self, alias: str) -> str:
        pairs = (("conrelid", "conkey"), ("confrelid", "confkey"))
        return " OR ".join(
            f'EXISTS (SELECT FROM pg_catalog.unnest({alias}.{key}) AS "sqlgate.key"'
            f""" WHERE {self._among(f"{alias}.{table}", '"sqlgate.key"')})"""
            for table, key in pairs
        )

    def leave_out(self, guard: Guard) -> None:
        """Adds to the guard of a catalog."""
        if self._is_empty:
            return
        name, columns = guard.relation.name, set(guard.relation.column_names)
        tests = [
            self._among(f"\0.{table}", f"\0.{number}") for table, number in _BY_NUMBER if {table, number} <= columns
        ]
        if name == "pg_attribute":
            is_hidden = self._among("attrelid", "attnum")
            guard.masks |= {c: f"CASE WHEN {is_hidden} THEN {value} ELSE {c} END" for c, value in _AS_DROPPED.items()}
            guard.masks["attmissingval"] = f"CASE WHEN NOT {is_hidden} THEN attmissingval END"
        elif name == "pg_constraint":
            tests.append(self._constrains("\0"))
        elif name == "pg_class":  # pg_dump compares this count with the constraints that it finds
            shown = (
                f"SELECT k.conrelid FROM pg_catalog.pg_constraint k WHERE k.contype {_EQUALS} 'c'"
                f" AND NOT ({self._constrains('k')})"
            )
            counted = f"SELECT pg_catalog.count(*) FROM ({shown}) k WHERE k.conrelid {_EQUALS} oid"
            guard.masks["relchecks"] = f"({counted})::pg_catalog.int2"
        elif {"table_schema", "table_name", "column_name"} <= columns:
            full_name = "pg_catalog.concat_ws('.', \0.table_schema, \0.table_name, \0.column_name)"
            tests.append(f"{full_name} {_EQUALS} ANY ({self._names})")
        guard.conditions += [Condition(tuple(f"NOT ({test})".split("\0"))) for test in tests]
