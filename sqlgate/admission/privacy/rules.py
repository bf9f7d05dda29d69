"""Turns the policy's masks and row filters into guards on the relations of one catalog."""

from collections.abc import Mapping
from functools import partial
from types import MappingProxyType
from typing import Final, NamedTuple, TypeVar

from msgspec.structs import replace

from sqlgate.admission.carrying import Carried, Change
from sqlgate.admission.privacy.column_lists import Misfit, kin, listed_columns, matching
from sqlgate.admission.privacy.filters import row_filter
from sqlgate.admission.privacy.guard import Condition, Guard, PathRule
from sqlgate.admission.privacy.misfits import blocked_tables, closed
from sqlgate.catalog.model import Catalog, Column, Relation
from sqlgate.errors import SqlgateError
from sqlgate.policy.fields import Mask, stronger
from sqlgate.policy.model import Agent, Policy
from sqlgate.policy.names import NamePattern
from sqlgate.sql.grammar import quote_name

T = TypeVar("T")
MASK_KEY: Final = "sqlgate.mask_key"
"""A setting of the upstream session that the agent cannot read, so the key is in no statement or plan."""

_SEARCHABLE: Final = frozenset(
    {"text", "varchar", "bpchar", "citext", "int2", "int4", "int8", "uuid", "bytea", "date", "inet", "macaddr"}
)
_INTEGER_BITS: Final = {"int4": 32, "int8": 64}


class Rules(NamedTuple):
    """By relation."""

    guards: dict[int, Guard]
    insertable: dict[int, set[str]]
    updatable: dict[int, set[str]]
    misfits: tuple[Misfit, ...] = ()
    blocked: Mapping[int, Misfit] = MappingProxyType({})


_RULES: Final = Carried[Rules]()


def rules_for(agent: Agent, catalog: Catalog) -> Rules:
    if not (agent.columns or agent.masks or agent.row_filters):
        return Rules({}, {}, {})
    rules = _RULES.get(agent, catalog, partial(_afresh, agent, catalog), partial(_adjusted, agent))
    if not (blocked := blocked_tables(agent, catalog, rules.misfits)):
        return rules
    guards = {oid: closed(catalog.relations[oid], rules.guards.get(oid)) for oid in blocked}
    for oid, misfit in blocked.items():
        if misfit.rule == "column list" and oid not in rules.guards:  # under its new name, no list hides its columns
            guards[oid].unlisted = set(guards[oid].masks)
    return rules._replace(guards=rules.guards | guards, blocked=blocked)


def _afresh(agent: Agent, catalog: Catalog) -> Rules:
    misfits: list[Misfit] = []
    guards = _guards(agent, catalog, misfits)
    insertable, updatable = (listed_columns(agent, catalog, operation, misfits) for operation in ("insert", "update"))
    return Rules(guards, insertable, updatable, tuple(dict.fromkeys(misfits)))


def _adjusted(agent: Agent, earlier: Rules, change: Change) -> Rules | None:
    """A rule reaches no further than the inheritance family of the tables that it names."""
    if earlier.misfits:
        return None
    family = change.reachable("parent", "child")
    catalogs = change.before, change.after
    relations = [relation for each in catalogs for oid in family if (relation := each.relations.get(oid))]
    if change.redefines_a_type or (agent.row_filters and _may_change_a_filter(agent, change, relations)):
        return None
    names = {relation.name for relation in relations}

    def applies(pattern: NamePattern) -> bool:
        name = pattern.exact_parts[1]
        return (name is None or name in names) and any(pattern.matches(r.schema, r.name) for r in relations)

    narrowed = {
        "columns": {pattern: lists for pattern, lists in agent.columns.items() if applies(pattern)},
        "masks": {key: mask for key, mask in agent.masks.items() if applies(key[0])},
        "row_filters": {pattern: predicate for pattern, predicate in agent.row_filters.items() if applies(pattern)},
    }
    if not any(narrowed.values()):
        return earlier

    def merged(old: dict[int, T], new: dict[int, T]) -> dict[int, T]:
        kept = {oid: value for oid, value in old.items() if oid not in family}
        return dict(sorted((kept | {oid: value for oid, value in new.items() if oid in family}).items()))

    new = _afresh(agent.model_copy(update=narrowed), change.after)
    if new.misfits:
        return None
    return Rules(
        merged(earlier.guards, new.guards),
        merged(earlier.insertable, new.insertable),
        merged(earlier.updatable, new.updatable),
    )


def _may_change_a_filter(agent: Agent, change: Change, family: list[Relation]) -> bool:
    """A filter can read any relation. One that came or went matters only if it names that family, or calls code."""
    if not change.is_only_tables:
        return True
    for oid in change.relations:
        old, new = change.before.entry(oid), change.after.entry(oid)
        if old.relation and new.relation:
            emptied = replace(old, relation=replace(old.relation, filenode=new.relation.filenode))
            if emptied != new:
                return True
    text = " ".join(set(agent.row_filters.values())).lower()
    has_escapes = any(mark in text for mark in ("u&", "\\", '""', "''", "'\n"))
    tables, routines = {relation.name for relation in family}, change.after.defined.routines
    if has_escapes or not all(tables.isdisjoint((*routine.bare, *routine.qualified)) for routine in routines):
        return True  # a view or an operator can lead to code that the filter does not name
    return any(name.lower() in text for name in tables | {routine.name for routine in routines} if name)


def _guards(agent: Agent, catalog: Catalog, misfits: list[Misfit]) -> dict[int, Guard]:
    """A rule that matches nothing is a misfit too: a renamed column must not lose its mask."""
    guards: dict[int, Guard] = {}
    for oid, listed in listed_columns(agent, catalog, "select", misfits).items():
        relation = catalog.relations[oid]
        unlisted = set(relation.column_names) - listed
        guards[oid] = Guard(relation, dict.fromkeys(unlisted, "NULL"), has_select_list=True, unlisted=unlisted)
    for (oid, column), mask in _masks(agent, catalog, guards, misfits).items():
        relation = catalog.relations[oid]
        for found in relation.columns:
            if found.name == column and column not in (guard := guards.setdefault(oid, Guard(relation))).unlisted:
                try:
                    guard.masks[column], guard.kinds[column] = masked(catalog, relation, found, mask), mask
                except SqlgateError as error:
                    misfits.append(Misfit(relation.oid, f"mask on {column}", str(error)))
                if mask == "deny":
                    guard.denied.add(column)
    for pattern, predicate in agent.row_filters.items():
        if not (tables := matching(catalog, pattern)):
            misfits.append(
                Misfit(pattern, "row filter", f"the row filter on {pattern} names a table that does not exist")
            )
        for table in tables:
            try:
                _filter(guards, catalog, table, *row_filter(catalog, table, predicate))
            except SqlgateError as error:
                misfits.append(Misfit(table.oid, "row filter", str(error)))
    return dict(sorted(guards.items()))


def check_rules(policy: Policy, catalog: Catalog) -> None:
    for name, agent in policy.agents.items():
        if misfits := rules_for(agent, catalog).misfits:
            raise SqlgateError(f"agents.{name}: {misfits[0].problem}")


def _masks(
    agent: Agent, catalog: Catalog, with_lists: dict[int, Guard], misfits: list[Misfit]
) -> dict[tuple[int, str], Mask]:
    masks: dict[tuple[int, str], Mask] = {}

    def add(table: Relation, column: str, mask: Mask) -> None:
        for relative in kin(catalog, table):
            if column in relative.column_names:
                masks[relative.oid, column] = stronger(mask, masks.get((relative.oid, column), mask))

    for (pattern, name), mask in agent.masks.items():
        if not (tables := [table for table in matching(catalog, pattern) if name in table.column_names]):
            problem = f"the mask on {pattern}.{name} names a column that does not exist"
            misfits.append(Misfit(pattern, f"mask on {name}", problem))
        for table in tables:
            add(table, name, mask)
    for oid in sorted({*with_lists, *(oid for oid, _ in masks)}):
        table, unlisted = catalog.relations[oid], with_lists[oid].unlisted if oid in with_lists else set()
        for column in (column for column in table.columns if column.generated):
            sources = catalog.generated_from(table, column)
            inherited: list[Mask] = [masks[oid, name] for name in sources if (oid, name) in masks]
            if inherited or unlisted.intersection(sources):
                # The hash or the end of a computed value can show more of its source than the source's own does.
                add(table, column.name, stronger(masks.get((oid, column.name), "redact"), *inherited))
    return masks


def _filter(
    guards: dict[int, Guard], catalog: Catalog, table: Relation, condition: Condition, rules: list[PathRule]
) -> None:
    family = catalog.reachable(table, "child")
    oids = ",".join(str(relation.oid) for relation in family)
    others = f".tableoid OPERATOR(pg_catalog.<>) ALL ('{{{oids}}}')"
    first, *rest = condition.pieces
    for relation in kin(catalog, table):
        guard = guards.setdefault(relation.oid, Guard(relation))
        guard.fenced = True
        guard.path_rules += rules
        guard.conditions += [rule.checked_by_the_server(catalog) for rule in rules]
        if relation in family:
            guard.conditions.append(condition)
        elif set(table.column_names) <= set(relation.column_names):
            pieces = "", f"{others} OR {first}", *rest  # for this table's rows only
            guard.conditions.append(Condition(pieces, condition.needs_server_settings))
        else:
            guard.conditions.append(Condition(("", others)))  # it may lack the columns that the filter needs


def masked(catalog: Catalog, relation: Relation, column: Column, mask: Mask) -> str:
    kind = catalog.base_type(column.type)
    name, is_text = quote_name(column.name), kind.category == "S" and kind.name != "char"
    text = f"{name}::pg_catalog.text"
    # A key that was reset reads as empty, and a hash without one could be guessed. The second name is an error.
    has_key = f"pg_catalog.texteq(pg_catalog.current_setting('{MASK_KEY}'), '') IS FALSE"
    key = f"pg_catalog.current_setting(CASE WHEN {has_key} THEN '{MASK_KEY}' ELSE '{MASK_KEY} is missing' END)"
    encoding = "SQL_ASCII" if catalog.built_in.encoding == "SQL_ASCII" else "UTF8"  # a stray byte must not be an error
    digest = f"pg_catalog.sha256(pg_catalog.convert_to(pg_catalog.textcat({key}, {text}), '{encoding}'))"
    hexadecimal = f"pg_catalog.left(pg_catalog.encode({digest}, 'hex'), 32)"
    if mask == "partial" and is_text:
        shown = f"CASE WHEN pg_catalog.length({text}) OPERATOR(pg_catalog.>) 7 THEN 4 ELSE 0 END"
        value = f"pg_catalog.textcat('****', pg_catalog.right({text}, {shown}))"
    elif mask == "hash" and (is_text or kind.name == "bytea"):
        value = hexadecimal
    # A hash must be told from a real value when the agent sends it back: no UUID has version f, and keys are positive.
    elif mask == "hash" and kind.name == "uuid":
        value = f"pg_catalog.overlay({hexadecimal}, 'f', 13, 1)"
    elif mask == "hash" and kind.name in _INTEGER_BITS:
        value = f"pg_catalog.set_bit(pg_catalog.textcat('x', {hexadecimal})::bit({_INTEGER_BITS[kind.name]}), 0, 1)"
    elif mask in ("partial", "hash"):
        message = f"`{mask}` cannot keep the type of {relation.full_name}.{column.name}, which is {kind.name}"
        raise SqlgateError(f"{message}: use `redact`, `null` or `deny`")
    elif mask == "searchable" and not (kind.name in _SEARCHABLE and (is_text or kind.schema == "pg_catalog")):
        message = f"`searchable` cannot compare {relation.full_name}.{column.name}, which is {kind.name}"
        raise SqlgateError(f"{message}: use `redact`, `null` or `deny`")
    elif mask in ("redact", "searchable") and (is_text or kind.name in ("json", "jsonb")):
        value = "'[REDACTED]'" if is_text else """'"[REDACTED]"'"""
    else:
        value = "NULL"  # a made-up number or date would pass for a real one
    return f"{value}::{quote_name(kind.schema, kind.name)}"
