"""Finds the relation that each column reference means, by Postgres's rules. In doubt, every candidate counts."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Final, NamedTuple

from sqlgate.sql.facts import Name
from sqlgate.sql.scopes import Item, Scope, Scopes, TableKey
from sqlgate.sql.sqlglot_tokens import Reference

SYSTEM_COLUMNS: Final = frozenset({"tableoid", "ctid", "xmin", "xmax", "cmin", "cmax"})

Reads = dict[TableKey, set[str]]
_References = set[Reference]


class _Columns(NamedTuple):
    stored_as: dict[str, list[str]]
    """Each name that an item is certain to have, with the table's own names for it."""
    is_complete: bool


def resolve(scopes: Scopes, columns: Mapping[Name, Sequence[str]], *, stars: bool = True) -> Reads:
    """The reads of the relations in `columns`. Any other may have any column, and so hides none.

    Without `stars`, a star or a whole row reads nothing.
    """
    return _Resolver(columns, stars).resolve(scopes)


class _Resolver:
    def __init__(self, tables: Mapping[Name, Sequence[str]], stars: bool) -> None:
        self._tables, self._stars = tables, stars
        self._known: dict[Item | Name, _Columns] = {}
        """A table's uses share one entry, unless they rename its columns."""
        self._reads: Reads = defaultdict(set)

    def resolve(self, scopes: Scopes) -> Reads:
        passed_out: dict[Scope | None, _References] = defaultdict(set)
        for scope in reversed(scopes.scopes):
            references = scope.references | passed_out.pop(scope, set())
            if references:
                passed_out[scope.outer] |= self._answer(scope.items, references)
        for left, right in scopes.natural_joins:
            self._read_common(left, right)
            self._read_common(right, left)
        if scopes.with_schema:
            tables = {item.table: item for scope in scopes.scopes for item in scope.items if item.table}
            for key, item in tables.items():
                self._read_qualified([item], {name for table, name in scopes.with_schema if table == key.name.name})
        return dict(self._reads)

    def _answer(self, items: list[Item], references: _References) -> _References:
        """Notes what these references read from the items, and returns those that may mean something further out."""
        by_qualifier: dict[str | None, set[str]] = defaultdict(set)
        for qualifier, name in references:
            by_qualifier[qualifier].add(name)
        bare = by_qualifier.pop(None, set())
        unanswered = bare - {"*"}
        by_name: dict[str, list[Item]] = defaultdict(list)
        for item in items:
            by_name[item.name].append(item)
            if bare:
                unanswered -= self._read(item, bare)
        # A name is a whole row only if no scope has such a column, so it is still passed out.
        for name in unanswered.intersection(by_name):
            self._read_qualified(by_name[name], {"*"})
        further: _References = {(None, name) for name in unanswered}
        for qualifier, names in by_qualifier.items():
            if qualifier in by_name:
                self._read_qualified(by_name[qualifier], names)
            else:
                further.update((qualifier, name) for name in names)
        return further

    def _read_qualified(self, items: list[Item], names: set[str]) -> None:
        """A join's members all go by its alias. `t.f`, where `f` is no column, passes the whole row to a function."""
        if names.difference(SYSTEM_COLUMNS, *[self._read(item, names) for item in items]):
            for item in items:
                self._read(item, {"*"})

    def _read(self, item: Item, names: set[str]) -> set[str]:
        """Notes a read of those that the item has, and returns them."""
        stored_as = self._columns(item).stored_as
        found = stored_as.keys() & names
        if item.table:
            read = self._reads[item.table]
            for name in stored_as if self._stars and "*" in names else found:
                read.update(stored_as[name])
            read |= SYSTEM_COLUMNS & names
        return found

    def _read_common(self, items: list[Item], others: list[Item]) -> None:
        """One side of a NATURAL join."""
        theirs = [self._columns(other) for other in others]
        names = {name for each in theirs for name in each.stored_as}
        for item in items:
            self._read(item, names if all(each.is_complete for each in theirs) else {"*"})

    def _columns(self, item: Item) -> _Columns:
        key = item.table.name if item.table and not item.columns else item
        if key not in self._known:
            stored_as: dict[str, list[str]] = {name: [] for name in item.columns if name}
            is_complete = item.is_complete
            if item.table:
                is_complete = item.table.name in self._tables
                for number, column in enumerate(self._tables.get(item.table.name, ())):
                    alias = item.columns[number] if number < len(item.columns) else None
                    stored_as.setdefault(alias or column, []).append(column)
            for other in map(self._columns, item.starred):
                stored_as.update({name: [] for name in other.stored_as})
                is_complete &= other.is_complete
            self._known[key] = _Columns(stored_as, is_complete)
        return self._known[key]
