"""Where the value of an expression comes from, and the FROM items that carry such values."""

from dataclasses import dataclass, field, replace
from typing import Final, Literal, NamedTuple

from sqlgate.sql.grammar import Node


class Stored(NamedTuple):
    """A column of a relation."""

    use: int
    """The id of the RangeVar."""
    column: str
    via: int = 0
    """The id of the reference to a CTE through which it was read: two references give different rows."""
    is_exact: bool = True
    """The value is the column's own, not one computed from it."""
    depth: int = 0
    """How many rows, arrays or JSON values it lies within, at the least."""


@dataclass(frozen=True, slots=True)
class Given:
    """A constant or a parameter."""

    node: Node = field(compare=False)
    identity: int
    role: Literal["whole", "branch", "part"] = "whole"
    """It is the value itself, a branch of a CASE or a COALESCE, or something that the value is computed from."""


class Compared(NamedTuple):
    """The outcome of testing two values for equality."""

    left: "Value"
    right: "Value"


class NullTested(NamedTuple):
    """The outcome of testing a column for NULL."""

    column: Stored


Origin = Stored | Given | Compared | NullTested
Value = frozenset[Origin]
NOTHING: Final[Value] = frozenset()
_MAX_DEPTH: Final = 3  # so that a recursive query has a limited number of origins


def union(values: list[Value]) -> Value:
    return values[0] if len(values) == 1 else NOTHING.union(*values)


def computed(value: Value) -> Value:
    return frozenset(
        each._replace(is_exact=False)
        if isinstance(each, Stored)
        else replace(each, role="part")
        if isinstance(each, Given)
        else each
        for each in value
    )


def branches(value: Value) -> Value:
    return frozenset(
        replace(each, role="branch") if isinstance(each, Given) and each.role == "whole" else each for each in value
    )


def packed(value: Value, levels: int = 1) -> Value:
    return frozenset(
        each._replace(depth=max(min(each.depth + levels, _MAX_DEPTH), 0)) if isinstance(each, Stored) else each
        for each in value
    )


def unpacked_part(value: Value) -> Value:
    return frozenset(each for each in value if isinstance(each, Stored) and not each.depth)


def null_tested(value: Value) -> Value:
    return frozenset(NullTested(each) if isinstance(each, Stored) and each.is_exact else each for each in value)


def stored_in(value: Value) -> set[Stored]:
    """Every column that has a part in the value."""
    found = set()
    for origin in value:
        if isinstance(origin, Compared):
            found |= stored_in(origin.left) | stored_in(origin.right)
        elif not isinstance(origin, Given):
            found.add(origin.column if isinstance(origin, NullTested) else origin)
    return found


@dataclass(slots=True)
class Row:
    """A FROM item, or the result of a query."""

    name: str = ""
    columns: list[tuple[str, Value]] = field(default_factory=list)
    others: Value | None = None
    """Where it may have more columns than are known, the value of any of them."""

    @property
    def values(self) -> list[Value]:
        return [value for _, value in self.columns] + ([] if self.others is None else [self.others])

    def named(self, name: str) -> list[Value]:
        return [value for own, value in self.columns if own == name]

    def at(self, position: int) -> Value:
        """Columns of unknown number leave every position in doubt."""
        if self.others is not None:
            return union(self.values)
        return self.columns[position][1] if 0 <= position < len(self.columns) else NOTHING

    def renamed(self, name: str, columns: list[str]) -> "Row":
        first = [(column, self.at(position)) for position, column in enumerate(columns)]
        return Row(name or self.name, first + self.columns[len(columns) :], self.others)


@dataclass(slots=True)
class Names:
    """What a clause can refer to."""

    outer: "Names | None" = None
    ctes: dict[str, Row] = field(default_factory=dict)
    items: list[Row] = field(default_factory=list)
    """For qualified names."""
    star: list[Row] = field(default_factory=list)
    """For bare names. A join is one row here."""
    windows: dict[str, Node] = field(default_factory=dict)
    grouped: list[Value] = field(default_factory=list)

    def item(self, name: str) -> Row | None:
        found = next((item for item in self.items if item.name == name), None)
        return found or (self.outer.item(name) if self.outer else None)

    def cte(self, name: str) -> Row | None:
        return self.ctes.get(name) or (self.outer.cte(name) if self.outer else None)

    def column(self, name: str) -> list[Value]:
        """Each value that a bare name may mean."""
        if found := [value for row in self.star for value in row.named(name)]:
            return found
        unknown = [row.others for row in self.star if row.others is not None]
        return unknown + (self.outer.column(name) if self.outer else [])
