"""One moment's catalog, and Postgres's rules for finding a name in it."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Set
from functools import cached_property
from typing import Final, NamedTuple

import msgspec
from msgspec import Struct

from sqlgate.catalog.routines import Routine
from sqlgate.sql.facts import Name
from sqlgate.sql.identifiers import split_identifiers
from sqlgate.sql.versions import GRAMMAR_VERSION

SearchPath = tuple[str, ...]
FIRST_USER_OID: Final = 16384
TEMP: Final = "pg_temp"


class Column(NamedTuple):
    name: str
    number: int
    type: int
    definition: str
    grants: str
    generated: bool


class Relation(Struct):
    oid: int
    schema: str
    name: str
    kind: str
    temporary: bool
    is_partition: bool
    """Or a chunk of a hypertable."""
    filenode: int
    row_type: int
    storage: str
    grants: str
    columns: list[Column]
    access_method: str = ""
    """Of a table that is not a heap."""

    @property
    def full_name(self) -> str:
        return f"{self.schema}.{self.name}"

    @property
    def is_system(self) -> bool:
        return self.oid < FIRST_USER_OID

    @property
    def column_names(self) -> list[str]:
        return [column.name for column in self.columns]


class Function(NamedTuple):
    oid: int
    schema: str
    name: str
    volatility: str
    fewest_arguments: int
    most_arguments: int
    first_argument: int
    returns: int
    extension: str
    is_part_of_type: bool  # a range's constructor
    # These are worked out for an extension's functions only.
    is_compiled: bool = True  # written in C, as are all the parts of an aggregate
    takes_text: bool = True  # an argument could hold SQL, or name a relation or a function
    takes_extension_type: bool = False


class Type(NamedTuple):
    oid: int
    schema: str
    name: str
    category: str
    base: int  # of a domain
    array: int


class Operator(NamedTuple):
    schema: str
    name: str
    function: int
    operands: list[int]


class Cast(NamedTuple):
    source: int
    target: int
    function: int


class Document(Struct):
    """The result of one of the two catalog queries."""

    relations: list[Relation]
    functions: list[Function]
    types: list[Type]
    operator_names: list[str] = []
    output_names: list[str] | None = None
    """Of the functions' OUT parameters. None in a record from before they were kept."""
    routines: list[Routine] = []
    version: int = GRAMMAR_VERSION
    encoding: str = "UTF8"
    role: str = ""
    temp_schema: str | None = None
    schemas: dict[str, bool] = {}
    toast: list[int] = []
    parts: list[tuple[int, str, str, int]] = []
    links: list[tuple[str, int, int, int]] = []
    objects: list[tuple[str, str | None, str]] = []
    operators: list[Operator] = []
    casts: list[Cast] = []
    configured: list[str] = []
    defers_triggers: bool = False
    defers_anything: bool = False
    catches_errors: bool = False
    has_citus: bool = False
    has_table_access_methods: bool = False
    """Other than heap."""

    def for_judging(self) -> "Document":
        """Without what only the digests need, for the ledger."""
        return msgspec.structs.replace(self, parts=[], objects=[], toast=[])

    @classmethod
    def decode(cls, text: bytes) -> "Document":
        document = msgspec.json.decode(text, type=cls)
        document.relations.sort(key=lambda relation: relation.oid)
        for relation in document.relations:
            if relation.temporary:
                relation.schema = TEMP
        names = {relation.name for relation in document.relations}
        for routine in document.routines:
            routine.scan(names)
        return document


class Catalog:
    def __init__(self, built_in: Document, defined: Document) -> None:
        self.built_in, self.defined = built_in, defined
        self.version = built_in.version
        self.relations = {relation.oid: relation for relation in built_in.relations + defined.relations}
        self._by_name = {(relation.schema, relation.name): relation for relation in self.relations.values()}
        self.functions = {function.oid: function for function in built_in.functions + defined.functions}
        self._overloads: dict[str, list[Function]] = defaultdict(list)
        for function in self.functions.values():
            self._overloads[function.name].append(function)
        self.types = {type_.oid: type_ for type_ in built_in.types + defined.types}
        self.types_named: dict[str, list[Type]] = defaultdict(list)
        for type_ in self.types.values():
            self.types_named[type_.name].append(type_)
        self._links: dict[tuple[str, int], list[tuple[int, int]]] = defaultdict(list)
        self._marked: dict[str, set[int]] = defaultdict(set)
        for kind, oid, other, number in defined.links:
            self._marked[kind].add(oid)
            self._links[kind, oid].append((other, number))
            if kind in ("parent", "table"):
                self._links["child" if kind == "parent" else "owned", other].append((oid, 0))
        self._ancestry: dict[int, tuple[tuple[tuple[str, str], ...], str]] = {}
        self.toast = frozenset(defined.toast)
        self.has_temporary = any(relation.temporary for relation in defined.relations)

    def search_path(self, setting: str) -> SearchPath:
        """The schemas that Postgres searches, in order, the implicit ones included."""
        path = self._named_schemas(setting)
        return tuple([name for name in (TEMP, "pg_catalog") if name not in path] + path)

    @cached_property
    def any_path(self) -> SearchPath:
        """Every schema in which some search path would find a function or an operator."""
        return tuple({"pg_catalog": True} | {name: True for name, usable in self.defined.schemas.items() if usable})

    def creation_schema(self, setting: str) -> str | None:
        return next(iter(self._named_schemas(setting)), None)

    def _named_schemas(self, setting: str) -> list[str]:
        written = split_identifiers(setting, ",", self.version)
        names = (self.defined.role if name == "$user" else name for name in written)
        schemas = map(self.canonical, names)
        return [name for name in schemas if name == TEMP or self.defined.schemas.get(name)]

    def canonical(self, schema: str) -> str:
        return TEMP if schema == self.defined.temp_schema else schema

    def relation(self, name: Name, path: SearchPath = ()) -> Relation | None:
        if name.name.startswith("pg_toast_"):  # not listed here, so the server might find one first
            return None
        for schema in (self.canonical(name.schema),) if name.schema else path:
            if found := self._by_name.get((schema, name.name)):
                return found
        return None

    def name_in(self, text: str) -> Name | None:
        """The relation that a string names, as in `nextval('s')`. None for an OID, and for what is no name."""
        parts = [] if text.isdigit() or text == "-" else split_identifiers(text, ".", self.version)
        return Name.of(parts) if 0 < len(parts) <= 3 else None

    def type(self, name: Name, path: SearchPath) -> Type | None:
        found = {self.canonical(t.schema): t for t in self.types_named.get(name.name, ())}
        schemas = (self.canonical(name.schema),) if name.schema else path
        return next((found[schema] for schema in schemas if schema in found), None)

    def base_type(self, oid: int) -> Type:
        return self.base_type(self.types[oid].base) if self.types[oid].base else self.types[oid]

    def types_within(self, oids: Iterable[int]) -> set[int]:
        """These types, and all that their values can yield: base types, fields, elements and arrays."""
        rows = {relation.row_type: relation for relation in self.relations.values()}
        elements = {kind.array: kind.oid for kind in self.defined.types}
        found: set[int] = set()
        todo = list(oids)
        while todo:
            if (kind := self.types.get(todo.pop())) and kind.oid not in found:
                found.add(kind.oid)
                fields = rows[kind.oid].columns if kind.oid in rows else ()
                todo += [kind.base, kind.array, elements.get(kind.oid, 0), *(column.type for column in fields)]
        return found

    def overloads(self, name: Name, path: SearchPath) -> list[Function]:
        schemas = (name.schema,) if name.schema else path
        return [function for function in self._overloads.get(name.name, ()) if function.schema in schemas]

    def linked(self, kind: str, relation: Relation) -> list[Relation]:
        """`parent`, `child`, `table` (of an index or sequence), `owned`, `referenced_by`, `cascades_update`,
        `cascades_delete`, `sequence` (that a default draws from) or `source` (of a view); and see `extension_links`."""
        oids = dict.fromkeys(oid for oid, _ in self._links.get((kind, relation.oid), ()))
        return [self.relations[oid] for oid in oids if oid in self.relations]

    def marked(self, kind: str) -> Set[int]:
        """The relations or functions that have a link of this kind."""
        return self._marked.get(kind, frozenset())

    def is_marked(self, kind: str, oid: int) -> bool:
        return (kind, oid) in self._links

    def linked_columns(self, kind: str, relation: Relation, other: Relation) -> list[str]:
        """The columns of `other` that are this relation's `key`, a view's `source`, or `indexed` by an index."""
        numbers = {number for oid, number in self._links.get((kind, relation.oid), ()) if oid == other.oid}
        return [column.name for column in other.columns if column.number in numbers]

    def generated_from(self, relation: Relation, column: Column) -> list[str]:
        """The columns that a generated column is computed from."""
        numbers = {
            source for own, source in self._links.get(("generated_from", relation.oid), ()) if own == column.number
        }
        return [other.name for other in relation.columns if other.number in numbers]

    def columns_read_by(self, view: Relation, table: Relation) -> list[str]:
        """Postgres records no dependency on the columns of a whole-row reference."""
        whole = self.is_marked("whole_rows", view.oid)
        return table.column_names if whole else self.linked_columns("source", view, table)

    def reachable(self, relation: Relation, *kinds: str) -> list[Relation]:
        """The relation, then everything that a chain of such links leads to."""
        found = {relation.oid: relation}
        todo = [relation]
        while todo:
            current = todo.pop()
            fresh = [r for kind in kinds for r in self.linked(kind, current) if r.oid not in found]
            found.update((other.oid, other) for other in fresh)
            todo += fresh
        return list(found.values())

    def governors(self, relation: Relation) -> Iterator[Relation]:
        """The relations whose rules cover this one: itself, its table, the tables it is a partition of.

        None for an extension's internal storage, which would show a table's values past its masks and limits.
        """
        if self.is_marked("internal", relation.oid) or self.is_marked("raw_storage", relation.oid):
            return
        yield relation
        for other in self.linked("table", relation) or self.linked("parent", relation) * relation.is_partition:
            yield from self.governors(other)

    def ancestry(self, relation: Relation) -> tuple[tuple[tuple[str, str], ...], str]:
        """The schema and name of a table and of its ancestors; and the name that its changes are shown under."""
        if relation.oid not in self._ancestry:
            *_, top = relation, *self.governors(relation)
            lineage = tuple((other.schema, other.name) for other in self.reachable(relation, "parent"))
            self._ancestry[relation.oid] = lineage, top.full_name
        return self._ancestry[relation.oid]

    def may_be_field(self, name: str) -> bool:
        """Whether any relation, composite type or function's result has a column of this name."""
        return self.defined.output_names is None or name in self._field_names

    @cached_property
    def _field_names(self) -> set[str]:
        outputs = (*(self.built_in.output_names or ()), *(self.defined.output_names or ()))
        return {*outputs, *(column.name for relation in self.relations.values() for column in relation.columns)}

    def bound_to(self, oid: int) -> list[int]:
        """The functions and relations behind a relation's triggers and rules, a view's calls or a parsed body."""
        return [other for other, _ in self._links.get(("runs", oid), ())]

    def triggers_may_skip(self, relation: Relation) -> bool:
        return any(self.is_marked("may_skip", other.oid) for other in self.reachable(relation, "child"))

    def triggers_may_write(self, relation: Relation) -> bool:
        return any(self.is_marked("may_write", other.oid) for other in self.reachable(relation, "child"))

    @cached_property
    def parts(self) -> dict[int, dict[str, str]]:
        """For each lasting relation, the definition of each thing that it consists of."""
        parts = {
            relation.oid: {
                "name": relation.full_name,
                "storage": f"{relation.kind} {relation.storage}",
                **{f"column {column.name}": column.definition for column in relation.columns},
                **{f"parent {parent.full_name}": "" for parent in self.linked("parent", relation)},
            }
            for relation in self.defined.relations
            if not relation.temporary
        }
        for oid, part, digest, _ in self.defined.parts:
            parts[oid][part] = digest
        return parts

    def grants(self, relation: Relation) -> list[str]:
        policies = [item for item in self.parts[relation.oid].items() if item[0].startswith("policy ")]
        columns = sorted(column.grants for column in relation.columns if column.grants)
        return [relation.grants, *columns, *(digest for _, digest in policies)]

    @cached_property
    def schema_digest(self) -> str:
        objects = {name: digest for name, digest, _ in self.defined.objects if digest is not None}
        return digest_of([objects, {parts["name"]: parts for parts in self.parts.values()}])

    @cached_property
    def permission_digest(self) -> str:
        relations = {parts["name"]: self.grants(self.relations[oid]) for oid, parts in self.parts.items()}
        return digest_of([{name: grants for name, _, grants in self.defined.objects}, relations])


def digest_of(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()
