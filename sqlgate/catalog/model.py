"""One moment's catalog, and Postgres's rules for finding a name in it."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence, Set
from copy import copy
from functools import cached_property
from typing import Any, Final

from msgspec.structs import replace

from sqlgate.catalog.bookmark import Bookmark
from sqlgate.catalog.digests import Digest, members_of
from sqlgate.catalog.document import NO_ENTRY, Document, Entry, rows_of
from sqlgate.catalog.objects import FIRST_USER_OID, TEMP, Column, Function, Relation, Type
from sqlgate.catalog.overlay import differing, overlaid, regrouped
from sqlgate.catalog.routines import Routine
from sqlgate.sql.facts import Name
from sqlgate.sql.identifiers import split_identifiers

# With what its methods take and return.
__all__ = ["FIRST_USER_OID", "TEMP", "Catalog", "Column", "Function", "Relation", "SearchPath", "Type"]

SearchPath = tuple[str, ...]
_REVERSED_LINKS: Final = {"parent": "child", "table": "owned"}
_NOTHING: Final[Mapping[Any, Any]] = {}


def _index_rows(entries: Iterable[Entry]) -> dict[str, list[tuple[Hashable, Any]]]:
    """For each index, the keys and values that these entries put in it. Each kind of link is an index."""
    rows = defaultdict[str, list[tuple[Hashable, Any]]](list)
    for entry in entries:
        if relation := entry.relation:
            rows["relations named"].append((relation.name, relation))
            if relation.row_type:
                rows["relation of type"].append((relation.row_type, relation))
            if relation.temporary:
                rows["temporary"].append((relation.oid, (relation.oid, 0)))
            if relation.kind == "f":
                rows["foreign"].append((relation.oid, (relation.oid, 0)))
        if function := entry.function:
            rows["functions named"].append((function.name, function))
        if type_ := entry.type:
            rows["types named"].append((type_.name, type_))
            if type_.array and type_.oid >= FIRST_USER_OID:
                rows["element of array"].append((type_.array, type_.oid))
        for routine in entry.routines:
            rows["routines"] += (routine.oid, routine), (routine.name, routine)
        for kind, oid, other, number in entry.links:
            rows[kind].append((oid, (other, number)))
            if kind in _REVERSED_LINKS:
                rows[_REVERSED_LINKS[kind]].append((other, (oid, 0)))
    return rows


class Catalog:
    """It never changes. One that is made from another shares all that is the same in both."""

    def __init__(self, built_in: Document, defined: Document) -> None:
        self.built_in, self.version = built_in, built_in.version
        self.bookmark: Bookmark | None = None
        """Kept by the reader, for the shared catalog: a moment at which it was the server's."""
        self.entries: Mapping[int, Entry] = {}
        self.relations: Mapping[int, Relation] = {}
        self.functions: Mapping[int, Function] = {}
        self.types: Mapping[int, Type] = {}
        self._toast: Mapping[int, bool] = {}
        self._indexes: dict[str, Mapping[Any, tuple[Any, ...]]] = {}
        self._digests: tuple[Digest, Digest] | None = None
        self._index({}, built_in.entries())
        self._take(defined.entries(), defined)

    def changed(self, entries: Mapping[int, Entry], rest: Mapping[str, Any]) -> "Catalog":
        """With these entries, of which an empty one removes, and these fields. Itself, if that changes nothing."""
        entries = {oid: entry for oid, entry in entries.items() if entry != self.entry(oid)}
        if not entries and all(value == getattr(self.defined, field) for field, value in rest.items()):
            return self
        other = copy(self)
        other.bookmark = None
        for cached in ("any_path", "_field_names", "_by_schema"):
            vars(other).pop(cached, None)
        other._take(entries, replace(self.defined, **rest))
        return other

    def _take(self, new: Mapping[int, Entry], rest: Document) -> None:
        old = {oid: self.entries[oid] for oid in new if oid in self.entries}
        self.entries = overlaid(self.entries, {oid: None if e == NO_ENTRY else e for oid, e in new.items()})
        self.defined = replace(rest, **rows_of(self.entries))
        self._index(old, new)
        if self._digests:
            schema, permissions = map(Digest.changed, self._digests, members_of(old), members_of(new))
            self._digests = schema, permissions
        self._ancestry: dict[int, tuple[tuple[tuple[str, str], ...], str]] = {}
        self.toast: Set[int] = self._toast.keys()
        self.types_named: Mapping[str, Sequence[Type]] = self._indexes.get("types named", _NOTHING)
        self.has_temporary = bool(self.marked("temporary"))

    def _index(self, old: Mapping[int, Entry], new: Mapping[int, Entry]) -> None:
        def column(field: str) -> dict[int, Any]:
            gone = {oid: None for oid, entry in old.items() if getattr(entry, field)}
            return gone | {oid: value for oid, entry in new.items() if (value := getattr(entry, field))}

        self.relations = overlaid(self.relations, column("relation"))
        self.functions = overlaid(self.functions, column("function"))
        self.types = overlaid(self.types, column("type"))
        self._toast = overlaid(self._toast, column("is_toast"))
        removed, added = _index_rows(old.values()), _index_rows(new.values())
        self._indexes = self._indexes | {
            name: regrouped(self._indexes.get(name, _NOTHING), removed[name], added[name])
            for name in {*removed, *added}
        }

    def _look_up(self, index: str, key: Hashable) -> tuple[Any, ...]:
        found: tuple[Any, ...] = self._indexes.get(index, _NOTHING).get(key, ())
        return found

    def entry(self, oid: int) -> Entry:
        return self.entries.get(oid, NO_ENTRY)

    def differs_at(self, other: "Catalog") -> list[int]:
        """The owners whose entries differ, in order. It costs as much as the difference, if one came from the other."""
        return sorted(differing(self.entries, other.entries))

    def named(self, name: str) -> Sequence[Relation]:
        """In any schema."""
        return self._look_up("relations named", name)

    def relations_in(self, schema: str | None, name: str | None) -> Sequence[Relation]:
        """None stands for any. The system's own are among them."""
        if name is not None:
            return [relation for relation in self.named(name) if schema in (None, relation.schema)]
        return self._by_schema.get(schema, ())

    @cached_property
    def _by_schema(self) -> Mapping[str | None, Sequence[Relation]]:
        found = defaultdict[str | None, list[Relation]](list)
        for relation in (*self.built_in.relations, *self.defined.relations):
            found[relation.schema].append(relation)
            found[None].append(relation)
        return found

    def routines_known_as(self, key: int | str) -> Sequence[Routine]:
        """By OID or by name."""
        return self._look_up("routines", key)

    @property
    def has_routines(self) -> bool:
        return bool(self._indexes.get("routines"))

    def search_path(self, setting: str, role: str | None = None) -> SearchPath:
        """The schemas that Postgres searches, in order, the implicit ones included. `role` is a `database_role`."""
        path = self._named_schemas(setting, role)
        return tuple([name for name in (TEMP, "pg_catalog") if name not in path] + path)

    @cached_property
    def any_path(self) -> SearchPath:
        """Every schema in which some search path would find a function or an operator."""
        own = [name for name, usable in self.defined.schemas.items() if usable]
        of_roles = [name for names in self.defined.schemas_by_role.values() for name in names]
        return tuple(dict.fromkeys(["pg_catalog", *own, *of_roles]))

    def creation_schema(self, setting: str, role: str | None = None) -> str | None:
        return next(iter(self._named_schemas(setting, role)), None)

    def _named_schemas(self, setting: str, role: str | None) -> list[str]:
        written = split_identifiers(setting, ",", self.version)
        names = ((role or self.defined.role) if name == "$user" else name for name in written)
        schemas = map(self.canonical, names)
        of_role = self.defined.schemas_by_role.get(role or "", ())
        return [name for name in schemas if name == TEMP or self.defined.schemas.get(name) or name in of_role]

    def canonical(self, schema: str) -> str:
        return TEMP if schema == self.defined.temp_schema else schema

    def relation(self, name: Name, path: SearchPath = ()) -> Relation | None:
        if name.name.startswith("pg_toast_"):  # not listed here, so the server might find one first
            return None
        found = {relation.schema: relation for relation in self.named(name.name)}
        schemas = (self.canonical(name.schema),) if name.schema else path
        return next((found[schema] for schema in schemas if schema in found), None)

    def name_in(self, text: str) -> Name | None:
        """The relation that a string names, as in `nextval('s')`. None for an OID, and for what is no name."""
        parts = [] if text.isdigit() or text == "-" else split_identifiers(text, ".", self.version)
        return Name.of(parts) if 0 < len(parts) <= 3 else None

    def type(self, name: Name, path: SearchPath) -> Type | None:
        found = {self.canonical(t.schema): t for t in self.types_named.get(name.name, ())}
        schemas = (self.canonical(name.schema),) if name.schema else path
        return next((found[schema] for schema in schemas if schema in found), None)

    def base_type(self, oid: int) -> Type:
        kind = self.types[oid]
        while kind.base:
            kind = self.types[kind.base]
        return kind

    def relations_of_type(self, oid: int) -> Sequence[Relation]:
        """The one whose row type this is, if any."""
        return self._look_up("relation of type", oid)

    def is_missing_row_type(self, oid: int) -> bool:
        """Whether a relation is left whose row type, with this OID, has gone."""
        return oid not in self.types and bool(self.relations_of_type(oid))

    def types_within(self, oids: Iterable[int]) -> set[int]:
        """These types, and all that their values can yield: base types, fields, elements and arrays."""
        found: set[int] = set()
        todo = list(oids)
        while todo:
            if (kind := self.types.get(todo.pop())) and kind.oid not in found:
                found.add(kind.oid)
                todo += [kind.base, kind.array, *self._look_up("element of array", kind.oid)]
                todo += [column.type for row in self.relations_of_type(kind.oid) for column in row.columns]
        return found

    def overloads(self, name: Name, path: SearchPath) -> list[Function]:
        schemas = (name.schema,) if name.schema else path
        return [function for function in self._look_up("functions named", name.name) if function.schema in schemas]

    def linked(self, kind: str, relation: Relation) -> list[Relation]:
        """`parent`, `child`, `table` (of an index or sequence), `owned`, `referenced_by`, `cascades_update`,
        `cascades_delete`, `sequence` (that a default draws from) or `source` (of a view); and see `extension_links`."""
        if not (links := self._look_up(kind, relation.oid)):
            return []
        return [self.relations[oid] for oid in dict(links) if oid in self.relations]

    def marked(self, kind: str) -> Set[int]:
        """The relations or functions that have a link of this kind, or are `temporary` or `foreign`."""
        return self._indexes.get(kind, _NOTHING).keys()

    def is_marked(self, kind: str, oid: int) -> bool:
        return oid in self._indexes.get(kind, _NOTHING)

    def linked_columns(self, kind: str, relation: Relation, other: Relation) -> list[str]:
        """The columns of `other` that are this relation's `key`, a view's `source`, or `indexed` by an index."""
        numbers = {number for oid, number in self._look_up(kind, relation.oid) if oid == other.oid}
        return [column.name for column in other.columns if column.number in numbers]

    def generated_from(self, relation: Relation, column: Column) -> list[str]:
        """The columns that a generated column is computed from."""
        numbers = {source for own, source in self._look_up("generated_from", relation.oid) if own == column.number}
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
        todo = [relation]
        while todo:
            current = todo.pop()
            if not (self.is_marked("internal", current.oid) or self.is_marked("raw_storage", current.oid)):
                yield current
                todo += reversed(self.linked("table", current) or self.linked("parent", current) * current.is_partition)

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
        return [other for other, _ in self._look_up("runs", oid)]

    def run_on_read(self, oid: int) -> list[int]:
        """The functions behind a table's row security or a domain's checks."""
        return [function for function, _ in self._look_up("runs_on_read", oid)]

    def run_on_write(self, oid: int) -> list[int]:
        """The functions behind a table's or a domain's defaults and constraints."""
        return [function for function, _ in self._look_up("runs_on_write", oid)]

    def run_on_analyze(self, oid: int) -> list[int]:
        """The functions and types in the expressions of a table's extended statistics."""
        return [other for other, _ in self._look_up("runs_on_analyze", oid)]

    def needs(self, oid: int) -> Sequence[tuple[int, int]]:
        """The types and functions without which it is dropped, each with 0 or with the generated column that is.

        A partitioned table is listed itself, with each column of its key.
        """
        return self._look_up("needs", oid)

    def deferring(self, oid: int) -> Sequence[tuple[int, int]]:
        """The function and the flags of each of a table's deferrable triggers."""
        return self._look_up("defers", oid)

    def triggers_may_skip(self, relation: Relation) -> bool:
        return any(self.is_marked("may_skip", other.oid) for other in self.reachable(relation, "child"))

    def triggers_may_write(self, relation: Relation) -> bool:
        return any(self.is_marked("may_write", other.oid) for other in self.reachable(relation, "child"))

    @property
    def schema_digest(self) -> str:
        return self._kept_digests()[0].text

    @property
    def permission_digest(self) -> str:
        return self._kept_digests()[1].text

    @property
    def digests(self) -> tuple[str, str]:
        schema, permissions = self._kept_digests()
        return schema.text, permissions.text

    def _kept_digests(self) -> tuple[Digest, Digest]:
        if self._digests is None:
            schema, permissions = members_of(self.entries)
            self._digests = Digest.of(schema), Digest.of(permissions)
        return self._digests
