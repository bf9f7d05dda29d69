"""The columns that a statement reads and writes, for the ledger: those that it names, and those behind them."""

from collections import defaultdict
from os.path import commonprefix
from typing import Final

from sqlgate.admission.verdict import ColumnsByTable
from sqlgate.catalog.model import Catalog, Relation
from sqlgate.sql.columns import ColumnReads, columns_written
from sqlgate.sql.facts import Facts, RelationUse

MAX_LISTED_PARTITIONS: Final = 16
"""Of one table. More are recorded under one name, their common beginning and a star, to keep records small."""

_Found = dict[tuple[int, bool], set[str]]
"""By the relation's OID, and whether its partitions and other children are included."""


def columns_used(
    catalog: Catalog, facts: Facts, relations: list[tuple[RelationUse, Relation]], reads: ColumnReads
) -> tuple[ColumnsByTable | None, ColumnsByTable | None]:
    """The first is None only if the statement names no table, so that readers can tell "none" from "not recorded"."""
    columns = {name: relation.column_names for name, relation in {u.name: r for u, r in relations}.items()}
    read: _Found = defaultdict(set)
    written: _Found = defaultdict(set)
    for (use, relation), names in zip(relations, reads.of_each(columns), strict=True):
        if not relation.is_system:
            key = relation.oid, bool(use.node.get("inh"))
            if use.statement is not None and (names or not use.is_target or use.operations != {"insert"}):
                read[key] |= names
            if assigned := columns_written(use, columns[use.name]):
                written[key] |= assigned
    if not facts.schema_change and all(relation.is_system for _, relation in relations):
        return None, None
    return _listed(catalog, read), _listed(catalog, written) or None


def _listed(catalog: Catalog, found: _Found) -> ColumnsByTable:
    listed: dict[str, set[str]] = defaultdict(set)
    for (oid, with_children), names in _with_view_sources(catalog, found).items():
        if not names:
            continue
        relation = catalog.relations[oid]
        listed[relation.full_name] |= names
        for parent in catalog.reachable(relation, "parent")[1:]:
            if shared := names.intersection(parent.column_names):
                listed[parent.full_name] |= shared
        children = [child.full_name for child in catalog.reachable(relation, "child")[1:]] if with_children else []
        if len(children) > MAX_LISTED_PARTITIONS:
            children = [commonprefix(children) + "*"]  # noqa: RUF071 - names, not paths
        for child in children:
            listed[child] |= names
    return {table: tuple(sorted(listed[table])) for table in sorted(listed)}


def _with_view_sources(catalog: Catalog, found: _Found) -> _Found:
    """The catalog does not say which of a view's columns comes from which source, so any use counts for them all."""
    expanded: _Found = defaultdict(set, {key: set(names) for key, names in found.items()})
    for oid, _ in found:
        for view in catalog.reachable(catalog.relations[oid], "source"):
            for source in catalog.linked("source", view):
                if not source.is_system:
                    expanded[source.oid, True].update(catalog.columns_read_by(view, source))
    return expanded
