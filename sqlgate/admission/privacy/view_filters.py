"""Puts the row filters of a view's tables into the view's own query."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Final, NamedTuple

from sqlgate.admission.pins import full_name
from sqlgate.admission.privacy.barriers import Barriers
from sqlgate.admission.privacy.filters import OwnersNames
from sqlgate.admission.privacy.guard import Condition, Guard, Obstacle
from sqlgate.admission.privacy.index_order import IndexOrder
from sqlgate.admission.privacy.reads import Substitution
from sqlgate.catalog.model import Catalog, Relation, SearchPath
from sqlgate.errors import Refusal, SqlgateError
from sqlgate.sql import versions
from sqlgate.sql.facts import Facts, RelationUse
from sqlgate.sql.grammar import Node
from sqlgate.sql.rewrite import Rewrite
from sqlgate.sql.statements import facts_of

_PRINTED_UNDER: Final[SearchPath] = ("pg_catalog",)
_IS_INVOKER: Final = re.compile(r"security_invoker=(t|y|on|1)", re.IGNORECASE)
_MAX_BYTES: Final = 1 << 20  # views that each read the one below twice double at every level
_WAY_FORWARD: Final = "Query its tables instead, or ask the owner to give the view a row filter of its own."


class ViewQuery(NamedTuple):
    sql: bytes
    tree: Node
    facts: Facts
    relations: list[tuple[RelationUse, Relation]]

    @classmethod
    def of(cls, view: Relation, catalog: Catalog) -> "ViewQuery | None":
        """None if its text is not known, or is of another moment than the catalog."""
        sql = catalog.defined.views.get(view.oid, "").rstrip(";").encode()
        try:
            (statement,) = versions.parse(sql, catalog.version)
            facts = facts_of(statement["stmt"])
        except (Refusal, ValueError):
            return None
        found = [(use, table) for use in facts.relations if (table := catalog.relation(use.name, _PRINTED_UNDER))]
        expected = {table.oid for table in catalog.linked("source", view) if table.kind in "rpvmf"}
        named = {table.oid for _, table in found}
        is_current = len(found) == len(facts.relations) and (named >= expected or facts.casts)
        return cls(sql, statement["stmt"], facts, found) if is_current else None


def filter_through(guard: Guard, query: ViewQuery, guards: Mapping[int, Guard], catalog: Catalog) -> Obstacle | None:
    """Gives the view's guard the query that stands in for it."""
    view = guard.relation
    uses = [(use, _rows_only(guards.get(table.oid) or Guard(table))) for use, table in query.relations]
    filtered = [(use, source) for use, source in uses if source.fenced]
    if not filtered:  # it only names the table, as a regclass
        return None
    reads = f"reads {filtered[0][1].guarded_source or filtered[0][1].relation.name}, which has a row filter,"
    if view.kind == "m":
        return Obstacle(f"{reads} and was filled from all of its rows", _WAY_FORWARD, is_of_filter=True)
    secured = [table for _, table in query.relations if table.has_row_security]
    if secured and not _IS_INVOKER.search(view.storage):
        reason = f"{reads} and meets the row security of {secured[0].name} as its owner"
        return Obstacle(reason, _WAY_FORWARD, is_of_filter=True)
    names = OwnersNames(catalog, query.sql, query.facts, _PRINTED_UNDER)
    try:
        barriers = Barriers(catalog, uses, names.pins, query.tree, query.facts)
        edits = list(barriers.edits)
        for use, source in filtered:
            parts = catalog, names.pins.source, query.facts, IndexOrder(), barriers.of(use)
            edits += Substitution(use, source, *parts, needs_masks=False).edits()
        names.pin_relations(view, "", skip=[use for use, _ in filtered])
        names.pin_types()
        names.pin_calls()
        edits += names.pin_operators() + names.pins.edits
        text = Rewrite(query.sql, edits, for_shape=False).apply(query.sql)
    except (Refusal, SqlgateError, ValueError):
        text = b""
    if not 0 < len(text) <= _MAX_BYTES:
        return Obstacle(f"{reads} in a way that the gate cannot follow", _WAY_FORWARD, is_of_filter=True)
    guard.query = text.decode()
    guard.path_rules += sorted(names.rules.union(*(source.path_rules for _, source in filtered)))
    guard.conditions += [rule.checked_by_the_server(catalog) for rule in sorted(names.rules)]
    # Naming the view keeps Postgres's own check of the right to read it.
    may_read = f"(SELECT true FROM {full_name(view, catalog)} WHERE false) IS NULL"
    needs_settings = any(each.needs_server_settings for _, source in filtered for each in source.conditions)
    guard.conditions.append(Condition((may_read,), needs_settings))
    return None


def _rows_only(guard: Guard) -> Guard:
    """Masks are put on the view's own columns instead."""
    return replace(guard, masks={}, kinds={}, denied=set(), unlisted=set(), has_select_list=False)
