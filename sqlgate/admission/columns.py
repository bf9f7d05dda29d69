"""The columns that a statement reads and writes, for the ledger."""

from sqlgate.admission.verdict import ColumnsByTable
from sqlgate.catalog.model import Catalog, Relation
from sqlgate.sql.columns import ColumnReads
from sqlgate.sql.facts import Facts, RelationUse


def columns_used(
    catalog: Catalog, facts: Facts, relations: list[tuple[RelationUse, Relation]], reads: ColumnReads
) -> tuple[ColumnsByTable | None, ColumnsByTable | None]:
    found: dict[str, set[str]] = {}
    for use, relation in relations:
        if not relation.is_system and (read := reads.possibly(use, relation.column_names, relation.column_names)):
            found.setdefault(relation.full_name, set()).update(read)
    return {table: tuple(sorted(columns)) for table, columns in found.items()} or None, None
