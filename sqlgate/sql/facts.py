"""What a statement says, with names as written. Nothing here knows a catalog or a policy."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Final, Literal, NamedTuple

from sqlgate.sql.constants import Constants
from sqlgate.sql.grammar import Node


class Kind(Enum):
    __hash__ = object.__hash__  # Enum's own is slow, and kinds are looked up for every statement

    EMPTY = auto()
    SCRIPT = auto()  # several statements
    QUERY = auto()  # SELECT, the four writing statements, CALL, EXPLAIN
    COPY_IN = auto()
    COPY_OUT = auto()
    DDL = auto()
    NO_OP = auto()  # IF NOT EXISTS on what exists
    MAINTENANCE = auto()  # index work and VACUUM, which cannot run in a transaction
    BEGIN = auto()
    COMMIT = auto()
    ROLLBACK = auto()
    SAVEPOINT = auto()
    RELEASE = auto()
    ROLLBACK_TO = auto()
    SET = auto()
    SHOW = auto()
    LOCK = auto()
    SET_CONSTRAINTS = auto()
    PREPARE = auto()
    DEALLOCATE = auto()
    DECLARE = auto()
    FETCH = auto()
    CLOSE = auto()
    DISCARD = auto()
    DISCARD_ALL = auto()
    ANALYZE = auto()
    NOTIFY = auto()
    LISTEN = auto()
    UNLISTEN = auto()


STAND_INS: Final = frozenset({Kind.NO_OP, Kind.MAINTENANCE})
"""The server is given other text to parse and bind for these, and the gate itself carries them out."""


class Name(NamedTuple):
    schema: str | None
    name: str

    @classmethod
    def of(cls, parts: list[str]) -> "Name":
        return tuple.__new__(cls, (parts[-2] if len(parts) > 1 else None, parts[-1]))  # twice as fast as cls()

    @classmethod
    def of_relation(cls, node: Node) -> "Name":
        schema = "pg_temp" if node.get("relpersistence") == "t" else None
        return cls(node.get("schemaname", schema), node["relname"])

    def __str__(self) -> str:
        return f"{self.schema}.{self.name}" if self.schema else self.name


class Mention(NamedTuple):
    """A column reference. The name is `*` for a star."""

    qualifier: str | None
    name: str


@dataclass(slots=True)
class RelationUse:
    name: Name
    operations: set[str]
    """The policy's operations; `lock` asks for any that changes rows."""
    node: Node
    """The RangeVar."""
    statement: Node | None = None
    """The SELECT or writing statement whose FROM list or target this is."""
    is_target: bool = False
    sweeps: bool = False
    """An UPDATE or a DELETE whose WHERE clause, if it has one, is plainly true."""
    mentions: frozenset[Mention] = frozenset()
    """For a target: the column references in the clauses that can see it."""

    @property
    def alias(self) -> str:
        name: str = self.node.get("alias", {}).get("aliasname", self.name.name)
        return name


class Call(NamedTuple):
    name: Name
    arguments: list[Node]
    position: int


class Setting(NamedTuple):
    """A change of a setting. The value is None where it is not one constant."""

    name: str
    value: str | None = None
    resets: bool = False


class Loss(NamedTuple):
    """Rows that a schema change destroys or moves without the row counters seeing it."""

    relation: Name
    operation: Literal["insert", "update", "delete"]
    columns: tuple[str, ...] = ()  # only rows with a value in one of these
    if_rewritten: bool = False
    follows_keys: bool = False  # TRUNCATE ... CASCADE
    only: bool = False
    condition: str = ""  # only rows for which this SQL holds


class NameList(NamedTuple):
    """Names for which the tree has no positions. One token, such as a comma, stands between each two."""

    names: list[Name | None]
    start: int
    keywords: int
    """How many tokens lie between `start` and the first name."""


class ObjectUse(NamedTuple):
    kind: str
    """`type`, `function`, `schema` or `extension`."""
    name: Name
    is_new: bool = False


@dataclass(slots=True)
class SchemaChange:
    statement: str
    node: Node
    """The statement's own, less the relations that are listed below."""
    needs_migrations: bool = False
    """No entry in `tables` can allow it."""
    creates: list[tuple[Name, int]] = field(default_factory=list)
    """Each with its position."""
    existing: list[tuple[Name, int]] = field(default_factory=list)
    """Where the relations in `changes` are named, unless that is in one of the `lists`."""
    lists: list[NameList] = field(default_factory=list)
    references: list[RelationUse] = field(default_factory=list)
    """By foreign keys, which may mean the table that is being created."""
    changes: list[tuple[Name, tuple[str, ...]]] = field(default_factory=list)
    """Existing relations, each with the operations of which any one permits the change."""
    moves: list[tuple[Name, Name]] = field(default_factory=list)
    """Rows that become reachable under another name."""
    attaches: list[tuple[Name, Name]] = field(default_factory=list)
    losses: list[Loss] = field(default_factory=list)
    dropped_constraints: list[tuple[Name, str]] = field(default_factory=list)
    retyped: list[tuple[Name, str, Node]] = field(default_factory=list)
    """Columns, each with its table and its new definition."""
    parents: list[Name] = field(default_factory=list)
    """Of a new partition or inheriting table."""
    objects: list[ObjectUse] = field(default_factory=list)
    replaces: Name | None = None
    owner: Node | None = None
    """The role that it gives an object to."""
    only: list[Name] = field(default_factory=list)
    """The relations that it names with ONLY."""
    outside_transaction: bool = False
    stores_query: bool = False
    runs_query: bool = False
    reads_rows: bool = False


@dataclass(slots=True)
class Facts:
    kind: Kind
    relations: list[RelationUse] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    operators: set[Name] = field(default_factory=set)
    types: list[tuple[Name, int]] = field(default_factory=list)
    """Each with its position."""
    mentions: list[Mention] = field(default_factory=list)
    long_references: list[Node] = field(default_factory=list)
    """The column references that name a schema too."""
    sort_labels: list[str] = field(default_factory=list)
    """The mentions in ORDER BY that mean an output column, whatever columns the tables have."""
    fields: set[str] = field(default_factory=set)
    """Names in `(x).f`, which may be calls."""
    aliases: dict[str, list[Node]] = field(default_factory=dict)
    """FROM items other than tables, and CTEs, by the name that qualifies their columns."""
    casts: list[Node] = field(default_factory=list)
    """Casts to the types that look a relation up by name."""
    settings: list[Setting] = field(default_factory=list)
    schema_change: SchemaChange | None = None
    target: str | None = None
    """The savepoint, cursor, prepared statement or setting that a utility statement names."""
    executes: str | None = None
    """The prepared statement that EXECUTE runs."""
    only_plans: bool = False
    explains: bool = False
    explains_verbosely: bool = False
    locks_rows: bool = False
    upserts: bool = False
    constants: Constants = field(default_factory=Constants)
    command: str = ""
    is_call: bool = False
    read_only: bool | None = None
    """The access mode that BEGIN or SET TRANSACTION asks for."""
    options: frozenset[str] = frozenset()
    """`chain`, `hold`, `header`, `binary`; of a SET, `local`, `reset`, `session`, `transaction` or `constraints`."""
