"""The facts of the schema changes that only `migrations` can allow: types, views, schemas, extensions and code."""

import re
from collections.abc import Callable
from typing import Final

from sqlgate.sql import ddl
from sqlgate.sql.facts import Facts, Kind, Name, ObjectUse, RelationUse, SchemaChange
from sqlgate.sql.grammar import Node, strings
from sqlgate.sql.source import nodes
from sqlgate.sql.walk import Walker

_TYPES: Final = ("OBJECT_TYPE", "OBJECT_DOMAIN")
_FUNCTIONS: Final = ("OBJECT_FUNCTION", "OBJECT_PROCEDURE", "OBJECT_ROUTINE")
_ON_A_TABLE: Final = ("OBJECT_TRIGGER", "OBJECT_RULE", "OBJECT_POLICY")
_OBJECTS: Final = (*_TYPES, *_FUNCTIONS, *_ON_A_TABLE, "OBJECT_SCHEMA", "OBJECT_EXTENSION")
_OBJECT_TYPE_KEYS: Final = {"DropStmt": "removeType", "RenameStmt": "renameType", "CommentStmt": "objtype"}
# A body is text, and can build more text. This spares the reviewer the plain cases; gate 2 catches changed roles.
_NEVER_IN_CODE: Final = re.compile(
    r"""(?:^|[;'$]|\b(?:begin|then|else|loop)\b)\s*(?P<command>(?:create|alter|drop)\s+(?:role|user|group|database|tablespace|server|subscription|event\s+trigger)\b
    |alter\s+system|set\s+(?:local\s+|session\s+)?(?:role(?!\s*=)|session\s+authorization)\b
    |copy\b[^;]*?\b(?:to|from)\s+(?:program\b|e?['$%]))
    |\b(?:pg_read_\w*file|pg_ls_\w+|pg_stat_file|pg_file_\w+|lo_(?:im|ex)port)(?=\W*\()""",
    re.IGNORECASE | re.VERBOSE,
)
_COMMENT: Final = re.compile(r"--[^\n']*$|/\*[^*']*\*/", re.MULTILINE)


def read(kind: str, node: Node, facts: Facts) -> bool:
    """False if this is none of them."""
    is_listed = kind in _READERS and (kind not in _OBJECT_TYPE_KEYS or node[_OBJECT_TYPE_KEYS[kind]] in _OBJECTS)
    if is_listed:
        facts.kind, facts.schema_change = Kind.DDL, SchemaChange(kind, node, needs_migrations=True)
        _READERS[kind](node, facts.schema_change, facts)
    return is_listed


def name_of(item: Node) -> Name:
    """Of an object, in whichever way the tree spells it."""
    ((kind, node),) = item.items()
    if kind == "String":
        return Name(None, node["sval"])
    return Name.of(strings(node[{"TypeName": "names", "ObjectWithArgs": "objname", "List": "items"}[kind]]))


def _use(object_type: str, item: Node, change: SchemaChange) -> None:
    if object_type in _ON_A_TABLE:
        change.changes.append((Name.of(strings(item["List"]["items"])[:-1]), ("alter",)))
    else:
        word = "type" if object_type in _TYPES else "function" if object_type in _FUNCTIONS else object_type[7:].lower()
        change.objects.append(ObjectUse(word, name_of(item)))


def _on_table(node: Node, change: SchemaChange, key: str = "relation") -> None:
    change.changes.append((ddl.take(change, node, key), ("alter",)))


def _drop(node: Node, change: SchemaChange, facts: Facts) -> None:
    for item in node["objects"]:
        _use(node["removeType"], item, change)


def _rename(node: Node, change: SchemaChange, facts: Facts) -> None:
    if node["renameType"] == "OBJECT_SCHEMA":
        raise ddl.never_allowed("ALTER SCHEMA ... RENAME")
    if "relation" in node:
        _on_table(node, change)
    else:
        _use(node["renameType"], node["object"], change)


def _type(key: str, *, is_new: bool) -> Callable[[Node, SchemaChange, Facts], None]:
    def read_type(node: Node, change: SchemaChange, facts: Facts) -> None:
        change.objects.append(ObjectUse("type", Name.of(strings(node[key])), is_new))
        Walker(facts).visit({other: child for other, child in node.items() if other != key})

    return read_type


def _composite(node: Node, change: SchemaChange, facts: Facts) -> None:
    change.creates.append(ddl.located(node["typevar"]))
    Walker(facts).visit(node.get("coldeflist"))


def _view(node: Node, change: SchemaChange, facts: Facts) -> None:
    change.creates.append(ddl.located(node["view"]))
    change.stores_query = True
    if node.get("replace"):
        change.replaces = Name.of_relation(node["view"])
    Walker(facts).visit(node["query"])


def _refresh(node: Node, change: SchemaChange, facts: Facts) -> None:
    _on_table(node, change)
    change.reads_rows = True


def _schema(node: Node, change: SchemaChange, facts: Facts) -> None:
    if "schemaElts" in node or "schemaname" not in node:
        raise ddl.never_allowed("this form of CREATE SCHEMA", "Name the schema, and create its objects one by one.")
    change.owner = node.get("authrole")
    change.objects.append(ObjectUse("schema", Name(None, node["schemaname"]), is_new=True))


def _extension(node: Node, change: SchemaChange, facts: Facts) -> None:
    change.objects.append(ObjectUse("extension", Name(None, node["extname"]), change.statement.startswith("Create")))


def _owner(node: Node, change: SchemaChange, facts: Facts) -> None:
    if node["objectType"] not in _OBJECTS:
        raise ddl.never_allowed("this change of owner")
    change.owner = node["newowner"]
    _use(node["objectType"], node["object"], change)


def _policy(node: Node, change: SchemaChange, facts: Facts) -> None:
    _on_table(node, change, "table")
    Walker(facts).visit([node.get("qual"), node.get("with_check")])
    # Its subqueries run with no masks.
    change.stores_query = bool(facts.relations)


def _code(node: Node, change: SchemaChange, facts: Facts) -> None:
    options = {each["defname"]: each.get("arg", {}) for each in nodes(node.get("options", node.get("args")), "DefElem")}
    language = options.get("language", {}).get("String", {}).get("sval", "plpgsql")
    if language.lower() not in ("sql", "plpgsql"):
        raise ddl.never_allowed(f"code in the language {language}")
    for text in nodes(node, "sval"):
        if isinstance(text, str) and (found := _NEVER_IN_CODE.search(_COMMENT.sub(" ", text))):
            what = " ".join((found["command"] or found[0]).split())
            raise ddl.never_allowed(f"code that reaches roles, server files or programs ({what})")
    for name in (strings(call["funcname"])[-1] for call in nodes(node, "FuncCall")):
        if _NEVER_IN_CODE.match(f"{name}("):
            raise ddl.never_allowed(f"code that reaches server files ({name})")
    if change.statement == "CreateFunctionStmt":
        change.objects.append(ObjectUse("function", Name.of(strings(node["funcname"])), is_new=True))
    elif change.statement == "AlterFunctionStmt":
        _use("OBJECT_FUNCTION", {"ObjectWithArgs": node["func"]}, change)
    elif "relation" in node:
        _on_table(node, change)


def _grant(node: Node, change: SchemaChange, facts: Facts) -> None:
    for item in node["objects"]:
        if node["targtype"] == "ACL_TARGET_ALL_IN_SCHEMA":
            _use("OBJECT_SCHEMA", item, change)
        elif "RangeVar" in item:
            _on_table(item, change, "RangeVar")
        elif node["objtype"] in _OBJECTS:
            _use(node["objtype"], item, change)
        else:
            raise ddl.never_allowed("GRANT or REVOKE on anything outside a schema")


def _default_privileges(node: Node, change: SchemaChange, facts: Facts) -> None:
    listed = [each["arg"]["List"]["items"] for each in nodes(node, "DefElem") if each["defname"] == "schemas"]
    if not listed:
        raise ddl.never_allowed("ALTER DEFAULT PRIVILEGES without IN SCHEMA")
    for item in listed[0]:
        _use("OBJECT_SCHEMA", item, change)


def _maintenance(node: Node, change: SchemaChange, facts: Facts) -> None:
    given = [item["DefElem"] for item in node.get("options") or node.get("params") or ()]
    options = {each["defname"] for each in given if facts.constants.option(each) not in ("0", "off", "false")}
    if "full" in options or "tablespace" in options:
        raise ddl.cannot_be_measured("VACUUM FULL" if "full" in options else "TABLESPACE")
    named = [item["VacuumRelation"] for item in node.get("rels", ())] or [node] * ("relation" in node)
    if not named:
        raise ddl.never_allowed("VACUUM or REINDEX of a whole database or schema", "Name the tables.")
    for item in named:
        _on_table(item, change)
    change.outside_transaction = change.statement == "VacuumStmt" or "concurrently" in options


def _statistics(node: Node, change: SchemaChange, facts: Facts) -> None:
    for item in node["relations"]:
        if "RangeVar" not in item:
            raise ddl.never_allowed("CREATE STATISTICS on a join")
        facts.relations.append(RelationUse(Name.of_relation(item["RangeVar"]), {"select"}, item["RangeVar"]))
        _on_table(dict(item), change, "RangeVar")
    Walker(facts).visit(node["exprs"])


CODE: Final = ("DoStmt", "CreateFunctionStmt", "AlterFunctionStmt", "CreateTrigStmt", "RuleStmt")
_READERS: Final[dict[str, Callable[[Node, SchemaChange, Facts], None]]] = {
    "DropStmt": _drop,
    "RenameStmt": _rename,
    "CommentStmt": lambda node, change, _: _use(node["objtype"], node["object"], change),
    "AlterOwnerStmt": _owner,
    "CreateEnumStmt": _type("typeName", is_new=True),
    "AlterEnumStmt": _type("typeName", is_new=False),
    "CreateDomainStmt": _type("domainname", is_new=True),
    "AlterDomainStmt": _type("typeName", is_new=False),
    "CompositeTypeStmt": _composite,
    "ViewStmt": _view,
    "RefreshMatViewStmt": _refresh,
    "CreateSchemaStmt": _schema,
    "CreateExtensionStmt": _extension,
    "AlterExtensionStmt": _extension,
    "CreatePolicyStmt": _policy,
    "AlterPolicyStmt": _policy,
    "GrantStmt": _grant,
    "AlterDefaultPrivilegesStmt": _default_privileges,
    "VacuumStmt": _maintenance,
    "ReindexStmt": _maintenance,
    "CreateStatsStmt": _statistics,
    **dict.fromkeys(CODE, _code),
}
