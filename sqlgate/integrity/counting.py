"""Queries that count rows before a statement runs. They run in the agent's session, so every name is qualified.

Citus cannot run a subquery that has no columns.
"""

from collections.abc import Iterable

from sqlgate.admission.verdict import Destruction
from sqlgate.catalog.model import Relation
from sqlgate.sql.grammar import quote_name


def count_queries(relation: Relation, destruction: Destruction, most: int | None) -> Iterable[str]:
    """Locks a table and counts, up to a bound, the rows that a schema change would destroy.

    The second column says whether the count can be believed.
    """
    table = quote_name(relation.schema, relation.name)
    columns = ", ".join(map(quote_name, destruction.columns))
    filled = f"WHERE pg_catalog.num_nonnulls({columns}) OPERATOR(pg_catalog.>) 0" if columns else ""
    filled = f"WHERE {destruction.condition}" if destruction.condition else filled
    yield f"LOCK TABLE ONLY {table} IN ACCESS EXCLUSIVE MODE"
    yield f"""SELECT pg_catalog.count(*), NOT pg_catalog.row_security_active({relation.oid}::pg_catalog.oid)
            AND pg_catalog.starts_with(pg_catalog.current_setting('transaction_isolation'), 'read ')
        FROM (SELECT 1 FROM ONLY {table} {filled} LIMIT {"ALL" if most is None else most}) AS lost"""


def size_query(relation: Relation, most: int) -> str:
    """Counts a table's rows up to a bound; or none, if row security could keep a write from some."""
    return f"""SELECT pg_catalog.count(*) FROM (SELECT 1 FROM {quote_name(relation.schema, relation.name)}
        WHERE NOT pg_catalog.row_security_active({relation.oid}::pg_catalog.oid) LIMIT {most}) AS swept"""
