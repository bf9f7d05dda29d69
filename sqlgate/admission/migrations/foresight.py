"""Judges a script without running it, each statement against a sketch of what the earlier ones would leave.

The sketch has names, columns and types, and no more. It serves `check`, and tells the session what the rest of a
script will need. No statement ever runs on its word.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from itertools import count
from typing import Any, Final

from msgspec.structs import replace

from sqlgate.admission.judge import Judge
from sqlgate.admission.migrations.kinds import is_disposable
from sqlgate.admission.migrations.model import Concern, Made, Migration
from sqlgate.admission.permissions import Permissions
from sqlgate.admission.verdict import Admission
from sqlgate.catalog.document import NO_ENTRY, REST, Entry
from sqlgate.catalog.model import TEMP, Column, Function, Relation, Type
from sqlgate.sql import grammar
from sqlgate.sql.ddl import command_tag
from sqlgate.sql.ddl_objects import name_of
from sqlgate.sql.facts import Kind, Name
from sqlgate.sql.grammar import Node, strings
from sqlgate.sql.source import nodes

_FIRST_OID: Final = (1 << 32) - (1 << 20)  # a real one is seldom as high
_TEXT: Final = 25
_SERIALS: Final = {"serial": "int4", "serial4": "int4", "bigserial": "int8", "serial8": "int8", "smallserial": "int2"}
_ADD_PARTS: Final = ("CreateStmt", "AlterTableStmt", "IndexStmt", "CreatePolicyStmt")
_RELATIONS: Final = ("OBJECT_TABLE", "OBJECT_VIEW", "OBJECT_MATVIEW", "OBJECT_INDEX", "OBJECT_SEQUENCE")


def path_after(tree: Node, path: str, default: str) -> str:
    """The search path after a statement that was sent under `path`."""
    change = tree.get("VariableSetStmt", {})
    if change.get("name", "").lower() == "search_path" or change.get("kind") == "VAR_RESET_ALL":
        schemas = (grammar.quote_name(grammar.constant(item) or "") for item in change.get("args", ()))
        return ", ".join(schemas) or default
    for call in nodes(tree.get("SelectStmt"), "FuncCall"):
        if strings(call["funcname"])[-1] == "set_config" and len(call.get("args", ())) == 3:
            name, value = map(grammar.constant, call["args"][:2])
            path = value or "" if name == "search_path" else path
    return path


class Foresight:
    def __init__(self, judge: Judge, default_path: str, made: Made | None = None) -> None:
        self.judge, self._default_path = judge, default_path
        self._lasting_path = default_path
        """The search path without what SET LOCAL has done to it."""
        self.has_ended_transaction = False
        self._reshaped: set[int] = set()
        """The tables that the current transaction has created or altered."""
        self._incomplete: set[int] = set()
        """Those of earlier ones. The sketch lacks their constraints, defaults, policies and unnamed indexes."""
        self.made: Made = set(made or ())
        """In the current transaction."""
        self.new_tables: set[int] = set()
        """On this connection."""
        self._is_blind = False
        self._oids = count(_FIRST_OID)

    def admit(self, sql: bytes) -> Admission | None:
        """None if the sketch lacks what judging it takes."""
        try:
            admission = self.judge.admit(sql)
        except (LookupError, ValueError):
            return None
        may_drop = self._incomplete and self.judge.agent.migrations and command_tag(sql).startswith(("ALTER", "DROP"))
        if not may_drop or (admission.refusal and not admission.refusal.rule.endswith(".unknown")):
            return admission
        migration = admission.effects.migration or Migration()
        concerns = tuple(dict.fromkeys((*migration.concerns, *self._unseen_drops(grammar.parse(sql)[0]["stmt"]))))
        effects = dataclasses.replace(admission.effects, migration=migration._replace(concerns=concerns))
        return dataclasses.replace(admission, effects=effects) if concerns else admission

    def _unseen_drops(self, tree: Node) -> Iterator[Concern]:
        """Gate 1 has no concern about dropping what does not exist, but here it may only be missing from the sketch."""
        parts, alter, drop = list[tuple[Name, str]](), tree.get("AlterTableStmt", {}), tree.get("DropStmt", {})
        for command in (item["AlterTableCmd"] for item in alter.get("cmds", ())):
            if command["subtype"] == "AT_DropConstraint":
                parts.append((Name.of_relation(alter["relation"]), f"constraint {command['name']}"))
            elif command["subtype"] == "AT_ColumnDefault" and "def" not in command:
                parts.append((Name.of_relation(alter["relation"]), f"default of {command['name']}"))
        for item in drop.get("objects", ()):
            if drop["removeType"] == "OBJECT_POLICY":
                *names, policy = strings(item["List"]["items"])
                parts.append((Name.of(names), f"policy {policy}"))
            elif drop["removeType"] == "OBJECT_INDEX" and not (drop.get("missing_ok") or self._relation(name_of(item))):
                yield Concern("destructive", f"drop index {name_of(item)}", may_run=True)
        for name, part in parts:
            table = self._relation(name)
            if table and table.oid in self._incomplete and part not in self._parts_of(table):
                yield Concern("destructive", f"drop {part} of {table.full_name}", table.oid, part, may_run=True)

    def _parts_of(self, table: Relation) -> dict[str, str]:
        return self.judge.catalog.entry(table.oid).definitions(table)

    def is_in_doubt(self, admission: Admission) -> bool:
        """It was refused for a name that code or an extension may have made."""
        return self._is_blind and bool(admission.refusal and admission.refusal.rule.endswith(".unknown"))

    def follow(self, sql: bytes, admission: Admission) -> None:
        """Takes up a statement that was judged by `self.judge`."""
        if admission.kind in (Kind.COMMIT, Kind.ROLLBACK, Kind.MAINTENANCE):
            self.end_transaction()
        changes = admission.kind in (Kind.DDL, Kind.MAINTENANCE) or admission.effects.changes_settings
        if not (changes or (self.is_in_doubt(admission) and command_tag(sql))) or admission.explains:
            return
        tree = grammar.parse(sql)[0]["stmt"]
        ((kind, node),) = tree.items()
        self._take_path(path_after(tree, self.judge.search_path, self._default_path))
        if not admission.effects.sets_locally:
            self._lasting_path = path_after(tree, self._lasting_path, self._default_path)
        if sketch := _SKETCHES.get(kind):
            sketch(self, node)
        target = node.get("table" if kind == "CreatePolicyStmt" else "relation") if kind in _ADD_PARTS else None
        table = self._relation(Name.of_relation(target)) if target else None
        if table and (policy := self.judge.agent.migrations) and not is_disposable(self.judge.catalog, policy, table):
            self._reshaped.add(table.oid)
        self._is_blind |= kind in ("DoStmt", "CreateExtensionStmt", "CallStmt")

    def end_transaction(self) -> None:
        self.new_tables |= {oid for oid in self.made if isinstance(oid, int)}
        self._incomplete |= self._reshaped
        self.made, self._reshaped, self.has_ended_transaction = set(), set(), True
        self._take_path(self._lasting_path)

    def _take_path(self, path: str) -> None:
        if path != self.judge.search_path:
            self.judge = Judge(self.judge.permissions, path)

    def _put(self, entries: dict[int, Entry], **rest: Any) -> None:
        catalog = self.judge.catalog.changed(entries, rest)
        self.judge = Judge(Permissions(self.judge.agent, catalog), self.judge.search_path)

    def _relation(self, name: Name) -> Relation | None:
        return self.judge.catalog.relation(name, self.judge.path)

    def _schema_for(self, name: Name) -> str:
        judge = self.judge
        return name.schema or judge.catalog.creation_schema(judge.search_path, judge.agent.database_role) or ""

    def _new_oid(self) -> int:
        self.made.add(oid := next(self._oids))
        return oid

    def _set(self, relation: Relation, **fields: Any) -> None:
        entry = self.judge.catalog.entry(relation.oid)
        self._put({relation.oid: replace(entry, relation=replace(relation, **fields))})

    def _create(self, name: Name, kind: str, columns: Iterable[Column] = (), table: Relation | None = None) -> Relation:
        schema = table.schema if table else self._schema_for(name)
        if existing := self._relation(Name(schema, name.name)):
            return existing
        oid, row_type = self._new_oid(), self._create_type(Name(schema, name.name), "C") if kind in "rvmc" else 0
        numbered = [column._replace(number=number) for number, column in enumerate(columns, 1)]
        grants = f"{self.judge.catalog.defined.role} f f"  # its owner, and no row security
        new = Relation(oid, schema, name.name, kind, schema == TEMP, False, 0, row_type, "", grants, numbered)
        self._put({oid: Entry(relation=new, links=(("table", oid, table.oid, 0),) if table else ())})
        return new

    def _create_type(self, name: Name, category: str) -> int:
        oid, array, schema = self._new_oid(), self._new_oid(), self._schema_for(name)
        types = Type(oid, schema, name.name, category, 0, array), Type(array, schema, f"_{name.name}", "A", 0, 0)
        self._put({each.oid: Entry(type=each) for each in types})
        return oid

    def _column(self, definition: Node, number: int = 0) -> Column:
        name = Name.of(strings(definition["typeName"]["names"])) if "typeName" in definition else Name(None, "text")
        kind = self.judge.catalog.type(Name(name.schema, _SERIALS.get(name.name, name.name)), self.judge.path)
        modifiers = ",".join(grammar.constant(each) or "" for each in definition.get("typeName", {}).get("typmods", ()))
        spelt = f"{name.name}({modifiers})" if modifiers else name.name
        return Column(definition["colname"], number, kind.oid if kind else _TEXT, spelt, "", False)

    def _table(self, node: Node) -> None:
        definitions = list(nodes(node.get("tableElts"), "ColumnDef"))[::-1]
        sources = [*nodes(node.get("inhRelations"), "RangeVar"), *nodes(node.get("tableElts"), "relation")]
        copied = [c for each in sources if (t := self._relation(Name.of_relation(each))) for c in t.columns]
        table = self._create(Name.of_relation(node["relation"]), "r", [*copied, *map(self._column, definitions)])
        for each in definitions:
            is_identity = "CONSTR_IDENTITY" in map(str, nodes(each, "contype"))
            if is_identity or strings(each.get("typeName", {}).get("names", []))[-1:] in ([n] for n in _SERIALS):
                self._create(Name(None, f"{table.name}_{each['colname']}_seq"), "S", table=table)

    def _from_query(self, target: Node, kind: str, names: list[Node], query: Node) -> None:
        select = query.get("SelectStmt", {})
        while "larg" in select:
            select = select["larg"]
        found: list[str] = []
        for item in (each["ResTarget"] for each in select.get("targetList", ())):
            fields = next(nodes(item["val"], "fields"), None) or next(nodes(item["val"], "funcname"), None)
            name = item.get("name") or (strings(list[Any](fields))[-1] if fields else "?column?")
            sources = (self._relation(Name.of_relation(each)) for each in nodes(select.get("fromClause"), "RangeVar"))
            found += [c for table in sources if table for c in table.column_names] if name == "*" else [name]
        # A star over a subquery has columns that only the server can list.
        has_subquery = any(nodes(query, "withClause")) or any(nodes(query, "RangeSubselect"))
        self._is_blind |= has_subquery and bool(list(nodes(query, "A_Star")))
        found[: len(names)] = strings(names)
        self._create(Name.of_relation(target), kind, (Column(name, 0, _TEXT, "text", "", False) for name in found))

    def _table_as(self, node: Node) -> None:
        into, kind = node["into"], "m" if node.get("objtype") == "OBJECT_MATVIEW" else "r"
        self._from_query(into["rel"], kind, into.get("colNames", []), node["query"])

    def _index(self, node: Node) -> None:
        if (table := self._relation(Name.of_relation(node["relation"]))) and "idxname" in node:
            self._create(Name(None, node["idxname"]), "i", table=table)

    def _alter_table(self, node: Node) -> None:
        if not (table := self._relation(Name.of_relation(node["relation"]))):
            return
        columns, parts = {column.name: column for column in table.columns}, list[str]()
        for command in (item["AlterTableCmd"] for item in node["cmds"]):
            subtype, name, definition = command["subtype"], command.get("name", ""), command.get("def", {})
            if subtype == "AT_AddColumn" and (name := definition["ColumnDef"]["colname"]) not in columns:
                number = 1 + max((column.number for column in columns.values()), default=0)
                columns[name] = self._column(definition["ColumnDef"], number)
                parts += f"column {name}", f"default of {name}"
            elif subtype == "AT_DropColumn":
                columns.pop(name, None)
            elif subtype == "AT_AlterColumnType" and name in columns:
                columns[name] = self._column(definition["ColumnDef"] | {"colname": name}, columns[name].number)
        self.made.update((table.oid, part) for part in parts)
        self._set(table, columns=list(columns.values()))

    def _rename(self, node: Node) -> None:
        kind, new = node["renameType"], node["newname"]
        if kind in ("OBJECT_TYPE", "OBJECT_DOMAIN"):
            self._change_type(name_of(node["object"]), new)
        elif "relation" in node and (relation := self._relation(Name.of_relation(node["relation"]))):
            if kind in _RELATIONS:
                self._set(relation, name=new)
            elif kind == "OBJECT_COLUMN":
                columns = [
                    each._replace(name=new) if each.name == node["subname"] else each for each in relation.columns
                ]
                self._set(relation, columns=columns)

    def _change_type(self, name: Name, new: str | None) -> None:
        """One that is dropped only loses its name, since columns may still have it in the sketch."""
        if kind := self.judge.catalog.type(name, self.judge.path):
            entry = self.judge.catalog.entry(kind.oid)
            self._put({kind.oid: replace(entry, type=kind._replace(name=new or f"dropped {kind.oid}"))})

    def _set_schema(self, node: Node) -> None:
        if "relation" in node and (relation := self._relation(Name.of_relation(node["relation"]))):
            self._set(relation, schema=node["newschema"])

    def _drop(self, node: Node) -> None:
        for item in node["objects"]:
            if node["removeType"] in ("OBJECT_TYPE", "OBJECT_DOMAIN"):
                self._change_type(name_of(item), None)
            elif node["removeType"] in _RELATIONS and (relation := self._relation(name_of(item))):
                gone = self.judge.catalog.reachable(relation, "owned")
                self._change_type(Name(relation.schema, relation.name), None)
                self._put({each.oid: NO_ENTRY for each in gone})

    def _schema(self, node: Node) -> None:
        self._put({}, schemas=self.judge.catalog.defined.schemas | {node["schemaname"]: True})

    def _extension(self, node: Node) -> None:
        rest = self.judge.catalog.entry(REST)
        self.made.add(name := f"extension {node['extname']}")
        self._put({REST: replace(rest, objects=(*rest.objects, (name, "", "", REST)))})

    def _function(self, node: Node) -> None:
        name = Name.of(strings(node["funcname"]))
        if not self.judge.catalog.overloads(name := Name(self._schema_for(name), name.name), ()):
            new = Function(self._new_oid(), name.schema or "", name.name, "v", 0, 1 << 30, _TEXT, _TEXT, "", False)
            self._put({new.oid: Entry(function=new)})


_SKETCHES: Final[dict[str, Callable[[Foresight, Node], object]]] = {
    "CreateStmt": Foresight._table,
    "CreateTableAsStmt": Foresight._table_as,
    "ViewStmt": lambda self, node: self._from_query(node["view"], "v", node.get("aliases", []), node["query"]),
    "CreateSeqStmt": lambda self, node: self._create(Name.of_relation(node["sequence"]), "S"),
    "IndexStmt": Foresight._index,
    "AlterTableStmt": Foresight._alter_table,
    "RenameStmt": Foresight._rename,
    "AlterObjectSchemaStmt": Foresight._set_schema,
    "DropStmt": Foresight._drop,
    "CreateEnumStmt": lambda self, node: self._create_type(Name.of(strings(node["typeName"])), "E"),
    "CreateDomainStmt": lambda self, node: self._create_type(Name.of(strings(node["domainname"])), "U"),
    "CompositeTypeStmt": lambda self, node: self._create(Name.of_relation(node["typevar"]), "c"),
    "CreateSchemaStmt": Foresight._schema,
    "CreateExtensionStmt": Foresight._extension,
    "CreateFunctionStmt": Foresight._function,
}
