"""Fits checks and sums to a catalog, and writes the query with which Postgres evaluates a check."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Final, NamedTuple

from sqlgate.admission.permissions import Permissions
from sqlgate.admission.privacy.column_lists import matching
from sqlgate.admission.privacy.filters import FILTER_PATH
from sqlgate.admission.privacy.row_masks import masks_on
from sqlgate.catalog.model import TEMP, Catalog, Relation
from sqlgate.errors import Refusal, SqlgateError
from sqlgate.integrity.values import sums_in
from sqlgate.policy.claims import marked
from sqlgate.policy.model import Agent
from sqlgate.policy.names import NamePattern
from sqlgate.rows.masking import TableMasks
from sqlgate.sql import versions
from sqlgate.sql.grammar import quote_name, strings
from sqlgate.sql.source import nodes
from sqlgate.sql.statements import facts_of

_SIDES: Final = ("old", "new")
_NUMBERS: Final = ("int2", "int4", "int8", "numeric", "float4", "float8", "money")


class Check(NamedTuple):
    columns: frozenset[str]
    compares_versions: bool
    """It reads both `old` and `new`."""
    reads_more: bool
    """A whole row, or another table."""


@lru_cache(maxsize=256)
def _parsed(condition: str, version: int) -> dict[str, object]:
    try:
        (statement,) = versions.parse(b"SELECT WHERE %b" % condition.encode(), version)
        (_,) = versions.parse(b"SELECT (%b\n)" % condition.encode(), version)
        tree: dict[str, object] = statement["stmt"]
    except (Refusal, ValueError) as error:
        raise SqlgateError(f"it is not one SQL condition: {error}") from None
    if any(nodes(tree, "ParamRef")):
        raise SqlgateError("it has a parameter")
    return tree


def fit_check(catalog: Catalog, table: Relation, condition: str) -> Check:
    """Raises SqlgateError if it does not fit. Only Postgres can tell whether its types do."""
    tree = _parsed(marked(condition), catalog.version)
    for reference in nodes(tree, "ColumnRef", skip=("subselect",)):
        if (first := strings(reference["fields"])[0]) not in _SIDES:
            raise SqlgateError(f"it names {first}, where a column must be written as old.NAME or new.NAME")
    references = [strings(reference["fields"]) for reference in nodes(tree, "ColumnRef")]
    own = [(side, rest[0] if rest else "*") for side, *rest in references if side in _SIDES]
    columns = frozenset(column for _, column in own)
    if missing := columns.difference(table.column_names, "*"):
        raise SqlgateError(f"it names the column {min(missing)}, which {table.full_name} does not have")
    for use in facts_of(tree).relations:
        if catalog.relation(use.name, FILTER_PATH) is None:
            raise SqlgateError(f"it names the table {use.name}, which does not exist")
    has_subquery = any(nodes(tree, "SubLink"))
    return Check(columns, len({side for side, _ in own}) == len(_SIDES), has_subquery or "*" in columns)


def is_quotable(permissions: Permissions, table: Relation, condition: str) -> bool:
    """Whether a check fits, and names nothing that is hidden from the agent."""
    try:
        check = fit_check(permissions.catalog, table, condition)
    except SqlgateError:
        return False
    return not check.reads_more and all(knows_column(permissions, table, column) for column in check.columns)


def knows_column(permissions: Permissions, table: Relation, column: str) -> bool:
    masks = masks_on(permissions, table.oid)
    return bool(masks and permissions.on(table) and column in masks.shown)


def reads_column(permissions: Permissions, oid: int, column: str) -> bool:
    """Unmasked, in every row that the agent can change. What a role of its own may read, only Postgres knows."""
    masks = (not permissions.agent.database_role and masks_on(permissions, oid)) or TableMasks()
    return masks.is_readable and not masks.has_hidden_rows and column in masks.shown and column not in masks.masks


def failing_query(table: Relation, condition: str) -> str:
    """Gives a row if a pair makes the condition false. $1 is a JSON list of pairs, each row in a record's text."""
    sides = (
        f'unnest(ARRAY[("sqlgate.pair" ->> {place})::{quote_name(table.schema, table.name)}]) AS {side}'
        for place, side in enumerate(_SIDES)
    )
    pairs = 'json_array_elements($1::text::json) AS "sqlgate.pairs" ("sqlgate.pair")'
    return f"SELECT ''::text FROM {pairs}, {', '.join(sides)} WHERE ({marked(condition)}\n) IS FALSE LIMIT 1"


def search_path(catalog: Catalog, table: Relation) -> str:
    """A type's operators are in its schema. Temporary tables come last, so that none can stand in for another."""
    of_types = sorted({catalog.base_type(column.type).schema for column in table.columns} - {*FILTER_PATH, TEMP})
    return ", ".join(map(quote_name, (*FILTER_PATH, *of_types, TEMP)))


def tables_under(catalog: Catalog, pattern: NamePattern) -> list[Relation]:
    """Those whose rows a check or a sum is about. A partition's rows go under its topmost table."""
    return [r for r in matching(catalog, pattern) if r.kind in "rp" and not (r.temporary or r.is_partition)]


def is_number(catalog: Catalog, table: Relation, name: str) -> bool:
    types = (catalog.base_type(column.type) for column in table.columns if column.name == name)
    return any(kind.schema == "pg_catalog" and kind.name in _NUMBERS for kind in types)


def sum_problem(catalog: Catalog, pattern: NamePattern, column: str) -> str | None:
    """As with a mask, a glob stands for those of its tables that have the column."""
    if not (tables := [table for table in tables_under(catalog, pattern) if column in table.column_names]):
        return f"no table that {pattern} matches has the column {column}"
    wrong = (table for table in tables if not is_number(catalog, table, column))
    return next((f"{table.full_name}.{column} is not a number" for table in wrong), None)


def misfits(agent: Agent, catalog: Catalog) -> Iterator[str]:
    """Each begins with its key in the policy."""
    for pattern, condition in agent.checks.items():
        if not (tables := tables_under(catalog, pattern)):
            yield f"checks.{pattern}: it matches no table; for a view or a partition, name the table that it belongs to"
        for table in tables:
            try:
                fit_check(catalog, table, condition)
            except SqlgateError as error:
                yield f"checks.{pattern}: {error}"
    for section, limits in (("thresholds", agent.thresholds), ("budgets", agent.budgets)):
        for pattern, column, _ in sums_in(limits):
            if problem := sum_problem(catalog, pattern, column):
                yield f"{section}.tables.{pattern}.sum: {problem}"
