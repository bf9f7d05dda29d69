"""Labels a result's values by the stored columns behind them, where an alias, an expression or COPY drops the name.

A bare number counts as a card only under a label. A value gets its own column's where that is known. Where it is not,
it gets that of a card column which the statement reads, unless the statement also reads one that may hold identifiers.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Final, NamedTuple

from sqlgate.catalog import model
from sqlgate.catalog.model import Catalog
from sqlgate.scanning import labels
from sqlgate.scanning.columns import Column
from sqlgate.sql import grammar
from sqlgate.sql.grammar import Node, strings
from sqlgate.sql.source import nodes

_WIDE_NUMBERS: Final = (20, 1700)  # bigint and numeric


class CopyLabels(NamedTuple):
    fields: list[bytes]
    other: bytes
    """For every field of a line that has another number of them."""


class Sources(NamedTuple):
    catalog: Catalog
    read: Mapping[str, Sequence[str]] | None
    """The columns that the statement reads, by table."""
    sql: bytes

    def of_row(self, columns: Sequence[Column]) -> Sequence[Column]:
        if not (cards := self._cards()):
            return columns
        own = [self._stored_name(column) for column in columns]
        shared = self._shared(cards, own, with_numbers=False)
        named = (
            name or ("" if _is_identifier(column.name) else shared) for column, name in zip(columns, own, strict=True)
        )
        return [c._replace(name=name.encode()) if name in cards else c for c, name in zip(columns, named, strict=True)]

    def of_copy(self) -> CopyLabels:
        if not (cards := self._cards()):
            return CopyLabels([], b"")
        fields = self._copied()
        own = [min(field) for field in fields if len(field) == 1]
        shared = self._shared(cards, own, with_numbers=True)
        named = ((min(field) if field <= cards else "") if field else shared for field in fields)
        return CopyLabels([name.encode() for name in named], self._shared(cards, [], with_numbers=True).encode())

    def _tables(self) -> list[tuple[model.Relation, Sequence[str]]]:
        return [
            (table, names)
            for full_name, names in (self.read or {}).items()
            for table in self.catalog.named(full_name.partition(".")[2])
            if table.full_name == full_name
        ]

    def _columns(self) -> list[model.Column]:
        return [column for table, names in self._tables() for column in table.columns if column.name in names]

    def _is_text(self, column: model.Column) -> bool:
        return self.catalog.base_type(column.type).category == "S"

    def _cards(self) -> set[str]:
        named = {name for names in (self.read or {}).values() for name in names if _is_card(name)}
        return named and {column.name for column in self._columns() if column.name in named and self._is_text(column)}

    def _stored_name(self, column: Column) -> str:
        """Empty for an expression, and for a view's column, which may be one."""
        table = self.catalog.relations.get(column.table)
        if not table or table.kind == "v":
            return ""
        return next((each.name for each in table.columns if each.number == column.number), "")

    def _shared(self, cards: set[str], placed: Sequence[str], *, with_numbers: bool) -> str:
        """`placed` have fields of their own. Only in COPY does a number look like text."""
        for column in self._columns():
            is_wide = with_numbers and self.catalog.base_type(column.type).oid in _WIDE_NUMBERS
            is_rival = is_wide or (self._is_text(column) and _is_identifier(column.name.encode()))
            if is_rival and column.name not in placed:
                return ""
        return min(cards)

    def _copied(self) -> list[set[str]]:
        """For each field of a COPY, the stored columns that it is made of: an empty set if they are not known."""
        copy, tables = _copy_in(self.sql), [table for table, _ in self._tables()]
        select = copy.get("query", {}).get("SelectStmt", {})
        sources = (
            [copy["relation"]] if "relation" in copy else [n.get("RangeVar") for n in select.get("fromClause", ())]
        )
        read = {column.name for column in self._columns()}
        stored = {name for table, names in self._tables() if table.kind != "v" for name in names}
        lone = [t for t in tables if len(sources) == 1 and sources[0] and t.name == sources[0]["relname"]]
        star = [c for c in lone[0].columns if c.name in read] if len(lone) == 1 else []
        if "relation" in copy:
            return [{name} for name in strings(copy.get("attlist", [])) or (c.name for c in star if not c.generated)]
        fields: list[set[str]] = []
        for target in select.get("targetList", ()):
            value = target["ResTarget"]["val"]
            names = {strings(reference["fields"])[-1] for reference in nodes(value, "ColumnRef")}
            if "ColumnRef" in value and names == {"*"}:
                if not star:
                    return []
                fields += [{column.name} & stored for column in star]
            else:
                fields.append(names if names <= stored else set())
        return fields


@lru_cache(maxsize=8)
def _copy_in(sql: bytes) -> Node:
    copy: Node = grammar.parse(sql)[0]["stmt"].get("CopyStmt", {})
    return copy


@lru_cache(maxsize=4096)
def _is_card(name: str) -> bool:
    return labels.says_card(b"", 0, 0, name.encode())


def _is_identifier(name: bytes) -> bool:
    return labels.says_identifier(b"", 0, name)
