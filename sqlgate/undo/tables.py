"""Tables as they are now, and the SQL that hands rows to the server and finds them there."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from functools import cached_property
from importlib import resources
from operator import itemgetter
from types import EllipsisType
from typing import Final, NamedTuple

from msgspec import Struct, json

from sqlgate.rows.model import Pair, TableRows, fields_of
from sqlgate.sql.grammar import quote_name
from sqlgate.undo.database import Database, Parameters, decode, encode

UNKNOWN: Final = ...
"""The value of a column that was added after a row was kept."""
Row = tuple[str | EllipsisType | None, ...]
"""A value's text for each of the table's present columns."""
NUMBER: Final = '"sqlgate.number"'
"""The column that numbers the rows of `Table.rows_sql`, from 1."""


class Place(NamedTuple):
    """One version of one row. It tells apart rows that are equal, and matches nothing once the row has changed."""

    tableoid: bytes | None
    ctid: bytes | None


class Relation(Struct, frozen=True):
    oid: int
    root: int
    schema: str
    name: str
    is_partitioned: bool

    @property
    def quoted(self) -> str:
        return quote_name(self.schema, self.name)

    @property
    def only(self) -> str:
        """With its partitions, and without the tables that inherit from it."""
        return self.quoted if self.is_partitioned else f"ONLY {self.quoted}"


class Column(Struct):
    name: str
    type: str
    base_type: str
    """Without a domain or a length, since a cast to those would cut a value that no longer fits."""
    category: str
    is_nullable: bool
    is_generated: bool
    is_always_identity: bool
    sequence: str | None

    @property
    def quoted(self) -> str:
        return quote_name(self.name)


class Index(Struct):
    """A unique index or an exclusion constraint. Two rows collide if every operator holds between their keys."""

    name: str
    is_primary: bool
    columns: list[str]
    keys: list[str]
    operators: list[str]
    predicate: str


class ForeignKey(Struct):
    name: str
    child: Relation
    parent: Relation
    child_columns: list[str]
    parent_columns: list[str]
    operators: list[str]
    """With the parent's value on the left."""
    follows_updates: bool


class Trigger(Struct, eq=False):
    """Or a rule."""

    kind: str
    name: str
    table: str
    mode: str
    code: str
    events: list[str]
    is_after: bool
    """It sees the change that fires it."""


class Table(Struct, dict=True, eq=False):
    relation: Relation
    columns: list[Column]
    has_lost_columns: bool
    indexes: list[Index]
    foreign_keys: list[ForeignKey]
    """From it and to it."""
    triggers: list[Trigger]
    privileges: list[str]
    updatable_columns: list[str]
    hides_rows: bool

    @property
    def name(self) -> str:
        return f"{self.relation.schema}.{self.relation.name}"

    @property
    def has_rules(self) -> bool:
        return any(trigger.kind == "RULE" for trigger in self.triggers)

    @cached_property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    @cached_property
    def key(self) -> list[int]:
        return self.positions(name for index in self.indexes if index.is_primary for name in index.columns)

    @cached_property
    def key_of(self) -> Callable[[Row], Row]:
        return picker(self.key)

    @cached_property
    def outgoing(self) -> list[ForeignKey]:
        return [key for key in self.foreign_keys if key.child.root == self.relation.oid]

    @cached_property
    def incoming(self) -> list[ForeignKey]:
        return [key for key in self.foreign_keys if key.parent.root == self.relation.oid]

    @cached_property
    def constrained(self) -> frozenset[int]:
        """The columns whose change can depend on another row's."""
        lists = [*(index.columns for index in self.indexes), *(key.child_columns for key in self.outgoing)]
        return frozenset(self.positions(name for names in lists for name in names))

    def positions(self, names: Iterable[str]) -> list[int]:
        return [self.names.index(name) for name in names]

    def as_kept(self, pairs: list[Pair]) -> TableRows:
        relation, types = self.relation, tuple(column.type for column in self.columns)
        key = tuple(self.names[at] for at in self.key)
        return TableRows(relation.oid, relation.schema, relation.name, tuple(self.names), types, key, pairs)

    def differing(self, one: Row, other: Row) -> list[int]:
        """The columns that can be written, and have different known values."""
        return [
            at
            for at, (left, right) in enumerate(zip(one, other, strict=True))
            if left != right and UNKNOWN not in (left, right) and not self.columns[at].is_generated
        ]

    def rows_sql(
        self, parameters: Parameters, positions: Sequence[int], rows: Sequence[Row], places: Sequence[Place] = ()
    ) -> str:
        """A subquery with these columns of the rows, under their own names, and the rows' places if given."""
        arrays = [parameters.array(row[at] for row in rows) for at in positions]
        columns = [self.columns[at] for at in positions]
        outputs = [f"c{number}::{column.base_type} AS {column.quoted}" for number, column in enumerate(columns)]
        for at, (name, of) in enumerate([("tableoid", "oid"), ("ctid", "tid")] if places else []):
            outputs.append(f"c{len(arrays)} AS {name}")
            arrays.append(parameters.array((decode(place[at]) for place in places), of))
        sources = [f"pg_catalog.unnest({array})" for array in arrays] or [f"pg_catalog.generate_series(1, {len(rows)})"]
        names = "".join(f"c{number}, " for number in range(len(sources)))
        return (
            f"(SELECT {', '.join([f'number AS {NUMBER}', *outputs])}"
            f" FROM ROWS FROM ({', '.join(sources)}) WITH ORDINALITY AS given ({names}number))"
        )

    def compared(self, alias: str, names: Iterable[str]) -> list[str]:
        """The columns as an operator takes them: none is found for a domain over an enum."""
        return [f"{alias}.{self.columns[at].quoted}::{self.columns[at].base_type}" for at in self.positions(names)]


def picker(positions: Sequence[int]) -> Callable[[Row], Row]:
    if len(positions) > 1:
        return itemgetter(*positions)
    return itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


def all_hold(lefts: Iterable[str], operators: Iterable[str], rights: Iterable[str]) -> str:
    return " AND ".join(map(" ".join, zip(lefts, operators, rights, strict=True)))


def known(row: Row) -> tuple[int, ...]:
    return tuple(at for at, value in enumerate(row) if value is not UNKNOWN)


def agree(one: Row, other: Row) -> bool:
    """Whether they are equal wherever both are known."""
    return one == other or all(a == b or a is UNKNOWN or b is UNKNOWN for a, b in zip(one, other, strict=True))


def filled(row: Row, source: Row) -> Row:
    """With its unknown values taken from the source."""
    return tuple(b if a is UNKNOWN else a for a, b in zip(row, source, strict=True)) if UNKNOWN in row else row


def taking(row: Row, source: Row, positions: Container[int]) -> Row:
    """With these columns' values taken from the source."""
    return tuple(source[at] if at in positions else value for at, value in enumerate(row))


class Tables:
    """Reads each table's definition once."""

    def __init__(self, database: Database, *, locks: bool) -> None:
        self.database, self._locks = database, locks
        self._query = resources.files("sqlgate.undo").joinpath("tables.sql").read_text()
        self._described: dict[int, Table] = {}

    def __getitem__(self, oid: int) -> Table:
        if oid not in self._described:
            text = self.database.value(self._query, [b"%d" % oid])
            self._described[oid] = json.decode(text.encode(errors="replace"), type=Table)
        return self._described[oid]

    def find(self, kept: TableRows) -> Table | None:
        """The same table under whatever name it has now, or else the one that has taken its name."""
        found = self.database.ask(
            """SELECT coalesce(pg_partition_root(c.oid), c.oid)::oid
            FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
            WHERE (c.oid = $1::oid OR (nspname = $2 AND relname = $3)) AND relkind IN ('r', 'p')
            ORDER BY c.oid <> $1::oid""",
            [b"%d" % kept.oid, encode(kept.schema), encode(kept.name)],
        )
        return self[int(decode(found[0][0]))] if found else None

    def keep_writers_out(self, table: Table) -> None:
        """Waits for the transactions that have written to it, and makes others wait. A preview does neither."""
        if self._locks:
            self.database.ask(f"LOCK TABLE {table.relation.only} IN SHARE MODE")

    def fetch(self, table: Table, rows: Iterable[Row]) -> list[tuple[Place, Row]]:
        """The present rows that have these rows' keys, or without a key, their known values. Locks them if asked to."""
        has_key = bool(table.key)
        groups: dict[Sequence[int], list[Row]] = defaultdict(list)
        for row in rows:
            groups[tuple(table.key) if has_key and UNKNOWN not in table.key_of(row) else known(row)].append(row)
        found: dict[Place, Row] = {}
        for positions, group in groups.items():
            parameters = Parameters()
            names = [table.names[at] for at in positions]
            if has_key and list(positions) == table.key:
                test = all_hold(table.compared("t", names), table.indexes[0].operators, table.compared("u", names))
                condition = f"EXISTS (SELECT FROM {table.rows_sql(parameters, positions, group)} AS u WHERE {test})"
            else:  # as text, since json, point and others have no equality
                arrays = ", ".join(f"unnest({parameters.array(row[at] for row in group)})" for at in positions)
                own = ", ".join(f"t.{quote_name(name)}" for name in names)
                condition = f"ROW({own})::text IN (SELECT ROW(u.*)::text FROM ROWS FROM ({arrays}) AS u)"
            lock = " FOR UPDATE OF t" if self._locks and table.updatable_columns else ""
            sql = f"SELECT t.tableoid, t.ctid, ROW(t.*)::text FROM {table.relation.only} AS t"
            for tableoid, ctid, text in self.database.ask(
                f"{sql} WHERE {condition if positions else 'true'}{lock}", parameters
            ):
                found[Place(tableoid, ctid)] = tuple(fields_of(text or b"")[: len(table.columns)])
        return list(found.items())


def assign(rows: Sequence[Row], present: Sequence[tuple[Place, Row]]) -> list[tuple[Place, Row] | None]:
    """For each row, a present one that equals it where it is known. None is given out twice."""
    by_shape: dict[tuple[int, ...] | None, dict[Row, list[tuple[Place, Row]]]] = {}
    taken: set[Place] = set()
    assigned: list[tuple[Place, Row] | None] = []
    for row in rows:
        shape = known(row) if UNKNOWN in row else None
        pick = picker(shape) if shape is not None else tuple
        if shape not in by_shape:
            by_shape[shape] = defaultdict(list)
            for one in present:
                by_shape[shape][pick(one[1])].append(one)
        equal = by_shape[shape].get(pick(row), [])
        while equal and equal[-1][0] in taken:
            equal.pop()
        assigned.append(equal.pop() if equal else None)
        if match := assigned[-1]:
            taken.add(match[0])
    return assigned
