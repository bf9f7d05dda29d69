"""A catalog as the server sends it and the ledger keeps it, and the same sorted by the OID that owns each row."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any, Final, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from sqlgate.catalog.objects import TEMP, Cast, Function, Operator, Relation, Type
from sqlgate.catalog.overlay import LazyList
from sqlgate.catalog.routines import Routine
from sqlgate.sql.versions import GRAMMAR_VERSION

T = TypeVar("T")
Part = tuple[int, str, str, int]
"""A relation, the name of something that it consists of, a digest of that, and its xmin."""
Link = tuple[str, int, int, int]
"""A kind, two OIDs, and a column's number."""
Object = tuple[str, str | None, str, int]
"""Anything but a relation: its name, a digest of its definition, its grants, and its owner."""
REST: Final = 0
"""The owner of all that belongs to no relation, type or function."""
_FOREIGN_KEY_LINKS: Final = frozenset({"referenced_by", "cascades_update", "cascades_delete"})
_JUDGED_FIELDS: Final = ("relations", "functions", "types", "routines", "links")
_ROW_FIELDS: Final = (*_JUDGED_FIELDS, "toast", "parts", "objects")


class Document(Struct):
    """The result of one of the two catalog queries."""

    relations: Sequence[Relation] = ()
    functions: Sequence[Function] = ()
    types: Sequence[Type] = ()
    operator_names: list[str] = []
    output_names: list[str] | None = None
    """Of the functions' OUT parameters. None in a record from before they were kept."""
    routines: Sequence[Routine] = ()
    version: int = GRAMMAR_VERSION
    encoding: str = "UTF8"
    role: str = ""
    roles: dict[str, tuple[bool, bool, list[str]]] = {}
    """Whether each is a superuser, and bypasses row security; and the roles whose rights it inherits."""
    temp_schema: str | None = None
    schemas: dict[str, bool] = {}
    schemas_by_role: dict[str, list[str]] = {}
    """Those that the gate's role may use only after SET ROLE, since it does not inherit from that role."""
    toast: Sequence[int] = ()
    parts: Sequence[Part] = ()
    links: Sequence[Link] = ()
    objects: Sequence[Object] = ()
    operators: list[Operator] = []
    casts: list[Cast] = []
    configured: list[str] = []
    defers_triggers: bool = False
    defers_anything: bool = False
    catches_errors: bool = False
    has_citus: bool = False
    has_table_access_methods: bool = False
    """Other than heap."""
    defaults: dict[str, str] = {}
    """The server's values of the settings that change what SQL means."""
    views: dict[int, str] = {}
    """The query of each, as far as it is known; see `catalog.views`."""

    def for_judging(self) -> "Document":
        """Without what only the digests need, for the ledger."""
        lists: dict[str, Any] = {field: list(getattr(self, field)) for field in _JUDGED_FIELDS}
        return replace(self, **lists, parts=[], objects=[], toast=[])

    @property
    def rest(self) -> dict[str, Any]:
        """The fields that are not lists of what relations, types and functions own."""
        return {field: getattr(self, field) for field in self.__struct_fields__ if field not in _ROW_FIELDS}

    @classmethod
    def decode(cls, text: bytes) -> "Document":
        document = decode_json(text, cls)
        names = {relation.name for relation in document.relations}
        relations = sorted(document.relations, key=attrgetter("oid"))
        routines = [routine.scanned(routine.words(), names.__contains__) for routine in document.routines]
        return replace(document, relations=relations, routines=routines)

    def entries(self) -> "dict[int, Entry]":
        """By owner."""
        entries = defaultdict[int, Entry](Entry)
        for relation in self.relations:
            entries[relation.oid].relation = replace(relation, schema=TEMP) if relation.temporary else relation
        for function in self.functions:
            entries[function.oid].function = function
        for type_ in self.types:
            entries[type_.oid].type = type_
        for routine in self.routines:
            entries[routine.oid].routines += (routine,)
        for oid in self.toast:
            entries[oid].is_toast = True
        for part in self.parts:
            entries[part[0]].parts += (part,)
        for link in sorted(self.links):
            entries[link[2] if link[0] in _FOREIGN_KEY_LINKS else link[1]].links += (link,)
        for each in self.objects:
            entries[each[3]].objects += (each,)
        return dict(entries)


def decode_json(text: bytes, kind: type[T]) -> T:
    """A byte that is not UTF-8 becomes U+FFFD and its value in hex, so that names which differ still do."""
    try:
        return msgspec.json.decode(text, type=kind)
    except (UnicodeDecodeError, msgspec.DecodeError):
        escaped = text.decode(errors="surrogateescape")
        repaired = re.sub("[\udc80-\udcff]", lambda byte: f"\ufffd{ord(byte[0]) & 0xFF:02x}", escaped)
        return msgspec.json.decode(repaired, type=kind)


class Entry(Struct, gc=False):
    """All that one OID owns. It is the unit in which a catalog is read again, compared and recorded."""

    relation: Relation | None = None
    function: Function | None = None
    type: Type | None = None
    is_toast: bool = False
    routines: tuple[Routine, ...] = ()
    parts: tuple[Part, ...] = ()
    links: tuple[Link, ...] = ()
    objects: tuple[Object, ...] = ()

    @property
    def lasting(self) -> Relation | None:
        return self.relation if self.relation and not self.relation.temporary else None

    def definitions(self, relation: Relation) -> dict[str, str]:
        """Of each thing that its relation consists of."""
        return {
            "name": relation.full_name,
            "storage": f"{relation.kind} {relation.storage}",
            **{f"column {column.name}": column.definition for column in relation.columns},
            **{part: digest for _, part, digest, _ in self.parts},
        }

    def grants(self, relation: Relation) -> list[str]:
        columns = sorted(column.grants for column in relation.columns if column.grants)
        return [relation.grants, *columns, *(digest for _, part, digest, _ in self.parts if part.startswith("policy "))]


NO_ENTRY: Final = Entry()


def rows_of(entries: Mapping[int, Entry]) -> dict[str, Any]:
    """A document's lists, each of which is made only if it is used."""
    ordered = LazyList(lambda: sorted(entries.items()))

    def one(field: str) -> LazyList[Any]:
        return LazyList(lambda: [row for _, entry in ordered if (row := getattr(entry, field))])

    def many(field: str) -> LazyList[Any]:
        return LazyList(lambda: [row for _, entry in ordered for row in getattr(entry, field)])

    return {
        **{f"{field}s": one(field) for field in ("relation", "function", "type")},
        **{field: many(field) for field in ("routines", "parts", "links", "objects")},
        "toast": LazyList(lambda: [oid for oid, entry in ordered if entry.is_toast]),
    }
