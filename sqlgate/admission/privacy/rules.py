"""Turns the policy's masks and row filters into guards on the relations of one catalog."""

from collections import defaultdict
from typing import Final

from sqlgate.admission.privacy.guard import Condition, Guard
from sqlgate.catalog.model import Catalog, Column, Relation, SearchPath
from sqlgate.errors import Refusal, SqlgateError
from sqlgate.policy.fields import Mask, stronger
from sqlgate.policy.model import Agent, Policy
from sqlgate.policy.names import NamePattern
from sqlgate.sql import grammar
from sqlgate.sql.columns import SYSTEM_COLUMNS
from sqlgate.sql.facts import Name
from sqlgate.sql.grammar import quote_name, strings
from sqlgate.sql.rewrite import Edit, Rewrite
from sqlgate.sql.source import nodes
from sqlgate.sql.statements import facts_of

MASK_KEY: Final = "sqlgate.mask_key"
"""A setting of the upstream session that the agent cannot read, so the key is in no statement or plan."""

FILTER_PATH: Final[SearchPath] = ("pg_catalog", "public")
_SELECT: Final = b"SELECT WHERE "
_INTEGER_BITS: Final = {"int4": 32, "int8": 64}


def guards_for(agent: Agent, catalog: Catalog) -> dict[int, Guard]:
    """Raises SqlgateError for a rule that matches nothing: a renamed column must not lose its mask."""
    guards: dict[int, Guard] = {}
    masks: dict[tuple[int, str], list[Mask]] = defaultdict(list)
    for (pattern, column), mask in agent.masks.items():
        tables = [table for table in _matching(catalog, pattern) if column in table.column_names]
        if not tables:
            raise SqlgateError(f"the mask on {pattern}.{column} names a column that does not exist")
        for table in tables:
            for relative in _kin(catalog, table):
                masks[relative.oid, column].append(mask)
    for (oid, column), given in masks.items():
        relation, mask = catalog.relations[oid], stronger(*given)
        for found in relation.columns:
            if found.name == column:
                guard = guards.setdefault(oid, Guard(relation))
                guard.masks[column] = _masked(catalog, relation, found, mask)
                if mask == "deny":
                    guard.denied.add(column)
    for pattern, predicate in agent.row_filters.items():
        if not (tables := _matching(catalog, pattern)):
            raise SqlgateError(f"the row filter on {pattern} names a table that does not exist")
        for table in tables:
            _filter(guards, catalog, table, _condition(catalog, table, predicate))
    return guards


def check_rules(policy: Policy, catalog: Catalog) -> None:
    for name, agent in policy.agents.items():
        try:
            guards_for(agent, catalog)
        except SqlgateError as error:
            raise SqlgateError(f"agents.{name}: {error}") from None


def _matching(catalog: Catalog, pattern: NamePattern) -> list[Relation]:
    return [r for r in catalog.defined.relations if r.kind in "rpvmf" and pattern.matches(r.schema, r.name)]


def _filter(guards: dict[int, Guard], catalog: Catalog, table: Relation, condition: Condition) -> None:
    family = catalog.reachable(table, "child")
    oids = ",".join(str(relation.oid) for relation in family)
    others = f".tableoid <> ALL ('{{{oids}}}')"
    first, *rest = condition.pieces
    for relation in _kin(catalog, table):
        guard = guards.setdefault(relation.oid, Guard(relation))
        guard.fenced = True
        if relation in family:
            guard.conditions.append(condition)
        elif set(table.column_names) <= set(relation.column_names):
            guard.conditions.append(Condition(("", f"{others} OR {first}", *rest)))  # for this table's rows only
        else:
            guard.conditions.append(Condition(("", others)))  # it may lack the columns that the filter needs


def _kin(catalog: Catalog, table: Relation) -> list[Relation]:
    """Every relation through which some of a table's rows can be read."""
    family = catalog.reachable(table, "child")
    return list({other.oid: other for member in family for other in catalog.reachable(member, "parent")}.values())


def _masked(catalog: Catalog, relation: Relation, column: Column, mask: Mask) -> str:
    kind = catalog.base_type(column.type)
    name, is_text = quote_name(column.name), kind.category == "S" and kind.name != "char"
    text = f"{name}::pg_catalog.text"
    key = f"pg_catalog.current_setting('{MASK_KEY}')"
    digest = f"pg_catalog.sha256(pg_catalog.convert_to(pg_catalog.textcat({key}, {text}), 'UTF8'))"
    hexadecimal = f"pg_catalog.left(pg_catalog.encode({digest}, 'hex'), 32)"
    if mask == "partial" and is_text:
        shown = f"CASE WHEN pg_catalog.length({text}) > 7 THEN 4 ELSE 0 END"
        value = f"pg_catalog.textcat('****', pg_catalog.right({text}, {shown}))"
    elif mask == "hash" and (is_text or kind.name in ("uuid", "bytea")):
        value = hexadecimal
    elif mask == "hash" and kind.name in _INTEGER_BITS:
        value = f"pg_catalog.textcat('x', {hexadecimal})::bit({_INTEGER_BITS[kind.name]})"
    elif mask in ("partial", "hash"):
        message = f"`{mask}` cannot keep the type of {relation.full_name}.{column.name}, which is {kind.name}"
        raise SqlgateError(f"{message}: use `redact`, `null` or `deny`")
    elif mask == "redact" and (is_text or kind.name in ("json", "jsonb")):
        value = "'[REDACTED]'" if is_text else """'"[REDACTED]"'"""
    else:
        value = "NULL"  # a made-up number or date would pass for a real one
    return f"{value}::{quote_name(kind.schema, kind.name)}"


def _condition(catalog: Catalog, table: Relation, predicate: str) -> Condition:
    """Qualifies the filter's names, so that no CTE, alias or search path of the agent's can capture one."""
    sql = _SELECT + predicate.encode()
    problem = f"the row filter on {table.full_name}"
    try:
        (statement,) = grammar.parse(sql)
        (_,) = grammar.parse(b"SELECT (%b\n)" % predicate.encode())
        facts = facts_of(statement["stmt"])
        where = statement["stmt"]["SelectStmt"]["whereClause"]
    except (Refusal, ValueError, KeyError) as error:
        raise SqlgateError(f"{problem} is not one SQL condition: {error}") from None
    if any(nodes(where, "ParamRef")) or statement["stmt"]["SelectStmt"]["op"] != "SETOP_NONE":
        raise SqlgateError(f"{problem} is not one SQL condition")

    edits, known = [], {*table.column_names, *SYSTEM_COLUMNS}
    for reference in nodes(where, "ColumnRef", skip=("subselect",)):
        *qualifier, column = strings(reference["fields"])
        if column not in known or qualifier not in ([], [table.name]):
            raise SqlgateError(f"{problem} names the column {column}, which the table does not have")
        edits += [Edit(reference["location"], reference["location"], [quote_name(table.name) + "."])] * (not qualifier)
    for use in facts.relations:
        if (relation := catalog.relation(use.name, FILTER_PATH)) is None:
            raise SqlgateError(f"{problem} names the table {use.name}, which does not exist")
        edits += _qualified(use.name, relation.schema, use.node["location"])
    for cast in nodes(where, "typeName"):
        name = Name.of(strings(cast["names"]))
        if kind := catalog.type(name, FILTER_PATH):
            edits += _qualified(name, kind.schema, cast["location"])
    for call in facts.calls:
        if len(schemas := {function.schema for function in catalog.overloads(call.name, FILTER_PATH)}) == 1:
            edits += _qualified(call.name, schemas.pop(), call.position)
    text = Rewrite(sql, edits, for_shape=False).apply(sql).removeprefix(_SELECT).decode()
    return _for_any_alias(table, text, has_subquery=any(nodes(where, "SubLink")))


def _qualified(name: Name, schema: str, position: int) -> list[Edit]:
    return [] if name.schema else [Edit(position, position, [quote_name(schema) + "."])]


def _for_any_alias(table: Relation, text: str, *, has_subquery: bool) -> Condition:
    if has_subquery:
        # Which names in a subquery are the table's, only the server knows; so give it the table's name.
        return Condition(("EXISTS (SELECT FROM (SELECT ", f".*) AS {quote_name(table.name)} WHERE {text}\n)"))
    sql = _SELECT + text.encode()
    ends = {token.start: token.end for token in grammar.tokens(sql)}
    starts = sorted(reference["location"] for reference in nodes(grammar.parse(sql), "ColumnRef"))
    bounds = zip([len(_SELECT), *(ends[start] for start in starts)], [*starts, len(sql)], strict=True)
    return Condition(tuple(sql[start:end].decode() for start, end in bounds))
