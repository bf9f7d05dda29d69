"""The facts of the schema changes that a policy can allow: tables, their indexes and sequences."""

from collections.abc import Callable
from typing import Any, Final

from sqlgate.errors import Refusal
from sqlgate.sql.facts import Facts, Kind, Loss, Name, NameList, RelationUse, SchemaChange
from sqlgate.sql.grammar import Node, strings
from sqlgate.sql.walk import Walker

_RELATION_TYPES: Final = {"OBJECT_TABLE", "OBJECT_INDEX", "OBJECT_SEQUENCE", "OBJECT_VIEW"}
_PART_TYPES: Final = {"OBJECT_COLUMN", "OBJECT_TABCONSTRAINT"}
_ALTER: Final = ("alter",)
_CREATE_OR_ALTER: Final = ("create", "alter")

# Ownership, row security, triggers, rules, inheritance, replication and durability are not here.
_ALTERATIONS: Final = frozenset(
    "AT_" + name
    for name in (
        *("AddColumn", "DropColumn", "AlterColumnType", "ColumnDefault", "DropNotNull", "SetNotNull"),
        *("SetExpression", "DropExpression", "AddIdentity", "SetIdentity", "DropIdentity"),
        *("AddConstraint", "AlterConstraint", "ValidateConstraint", "DropConstraint"),
        *("SetStatistics", "SetOptions", "ResetOptions", "SetStorage", "SetCompression"),
        *("SetRelOptions", "ResetRelOptions", "ClusterOn", "DropCluster"),
        *("AttachPartition", "DetachPartition"),
    )
)
# These evaluate stored rows, and quote them when they fail.
_READ_ROWS: Final = {"AT_AlterColumnType", "AT_AddConstraint", "AT_SetExpression", "AT_ValidateConstraint"}


def never_allowed(what: str, hint: str = "") -> Refusal:
    hint = hint or "No policy can allow this. Ask the database's owner to do it."
    return Refusal("statement", f"{what} is not allowed through sqlgate", hint)


def cannot_be_measured(what: str, hint: str = "Ask the database's owner to do it.") -> Refusal:
    message = f"{what} is not allowed: it cannot run inside a transaction, where sqlgate measures changes"
    return Refusal("statement.unmeasurable", message, hint)


def read(kind: str, node: Node, facts: Facts) -> bool:
    """False if this is no schema change that a policy can allow."""
    if kind not in _READERS:
        return False
    _refuse_concurrent(node)
    facts.kind, facts.schema_change = Kind.DDL, SchemaChange()
    _READERS[kind](node, facts.schema_change)
    _take_references(node, facts, facts.schema_change)
    Walker(facts).visit(node)
    facts.schema_change.reads_rows |= bool(facts.mentions)
    return True


def create_from_query(into: Node, facts: Facts) -> None:
    facts.kind, facts.schema_change = Kind.DDL, SchemaChange(creates=[_located(into["rel"])], runs_query=True)


def _refuse_concurrent(node: Node) -> None:
    if node.get("concurrent"):
        raise cannot_be_measured("CONCURRENTLY", "Run the statement without CONCURRENTLY.")


def _located(relation: Node) -> tuple[Name, int]:
    return Name.of_relation(relation), relation["location"]


def _take(change: SchemaChange, node: Node, key: str = "relation") -> Name:
    """Removes a name once it is accounted for: the walker refuses any that is left."""
    change.existing.append(_located(node.pop(key)))
    return change.existing[-1][0]


def _take_references(node: Any, facts: Facts, change: SchemaChange) -> None:
    if isinstance(node, list):
        for item in node:
            _take_references(item, facts, change)
    elif isinstance(node, dict):
        if relation := node.pop("pktable", None):
            change.references.append(RelationUse(Name.of_relation(relation), {"select"}, relation))
        if relation := node.get("TableLikeClause", {}).pop("relation", None):
            facts.relations.append(RelationUse(Name.of_relation(relation), {"select"}, relation))
        option = node.get("DefElem", {})
        if option.get("defname") == "owned_by" and "List" in option.get("arg", {}):
            *table, _column = strings(option["arg"]["List"]["items"])
            if table:
                change.changes.append((Name.of(table), _CREATE_OR_ALTER))
                change.lists.append(NameList([Name.of(table)], option["location"], 2))
        _take_references(list(node.values()), facts, change)


def _require_type(node: Node, key: str, verb: str, allowed: set[str]) -> None:
    if node[key] not in allowed:
        raise never_allowed(f"{verb} {node[key].removeprefix('OBJECT_').replace('_', ' ')}")


def _create_table(node: Node, change: SchemaChange) -> None:
    change.creates.append(_located(node.pop("relation")))
    change.changes += [(_take(change, parent, "RangeVar"), _ALTER) for parent in node.pop("inhRelations", ())]


def _create_index(node: Node, change: SchemaChange) -> None:
    change.changes.append((_take(change, node), _CREATE_OR_ALTER))
    change.reads_rows = bool(node.get("unique"))


def _alter_table(node: Node, change: SchemaChange) -> None:
    _require_type(node, "objtype", "ALTER", _RELATION_TYPES - {"OBJECT_VIEW"})
    table = _take(change, node)
    change.changes.append((table, _ALTER))
    commands = [item["AlterTableCmd"] for item in node["cmds"]]
    if dropped := tuple(command["name"] for command in commands if command["subtype"] == "AT_DropColumn"):
        change.changes.append((table, ("drop",)))
        change.losses.append(Loss(table, "update", columns=dropped))
    for command in commands:
        subtype = command["subtype"]
        if subtype not in _ALTERATIONS:
            raise never_allowed(f"this form of ALTER TABLE ({subtype.removeprefix('AT_')})")
        change.reads_rows |= subtype in _READ_ROWS
        if subtype == "AT_DropConstraint":
            change.dropped_constraints.append((table, command["name"]))
        elif subtype in ("AT_AlterColumnType", "AT_SetExpression"):
            change.losses.append(Loss(table, "update", if_rewritten=True))
            if subtype == "AT_AlterColumnType":
                change.retyped.append((table, command["name"], command["def"]["ColumnDef"]))
        elif subtype in ("AT_AttachPartition", "AT_DetachPartition"):
            _refuse_concurrent(command["def"]["PartitionCmd"])
            partition = _take(change, command["def"]["PartitionCmd"], "name")
            change.changes.append((partition, _ALTER))
            attaches = subtype == "AT_AttachPartition"
            change.losses.append(Loss(partition, "insert" if attaches else "delete"))
            if attaches:
                change.attaches.append((partition, table))


def _rename(node: Node, change: SchemaChange) -> None:
    _require_type(node, "renameType", "ALTER", _RELATION_TYPES | _PART_TYPES)
    relation = _take(change, node)
    change.changes.append((relation, _ALTER))
    if node["renameType"] in _RELATION_TYPES:
        change.moves.append((relation, Name(None, node["newname"])))


def _set_schema(node: Node, change: SchemaChange) -> None:
    _require_type(node, "objectType", "ALTER", _RELATION_TYPES)
    relation = _take(change, node)
    change.changes.append((relation, _ALTER))
    change.moves.append((relation, Name(node["newschema"], relation.name)))


def _drop(node: Node, change: SchemaChange) -> None:
    _require_type(node, "removeType", "DROP", _RELATION_TYPES)
    names = [Name.of(strings(item["List"]["items"])) for item in node["objects"]]
    change.lists.append(NameList([*names], 0, 4 if node.get("missing_ok") else 2))
    for name in names:
        change.changes.append((name, ("drop", "alter") if node["removeType"] == "OBJECT_INDEX" else ("drop",)))
        change.losses.append(Loss(name, "delete"))


def _truncate(node: Node, change: SchemaChange) -> None:
    for item in node.pop("relations"):
        only = not item["RangeVar"].get("inh")
        name = _take(change, item, "RangeVar")
        change.changes.append((name, ("truncate",)))
        change.losses.append(Loss(name, "delete", follows_keys=node["behavior"] == "DROP_CASCADE", only=only))


def _comment(node: Node, change: SchemaChange) -> None:
    _require_type(node, "objtype", "COMMENT ON", _RELATION_TYPES | _PART_TYPES)
    parts = strings(node["object"]["List"]["items"])
    if node["objtype"] in _PART_TYPES:
        parts.pop()
    if not parts:
        raise Refusal("syntax", "column name must be qualified", sqlstate="42601")
    constraint = [None] * (node["objtype"] == "OBJECT_TABCONSTRAINT")  # its name comes first
    change.lists.append(NameList([*constraint, Name.of(parts)], 0, 3))
    change.changes.append((Name.of(parts), _CREATE_OR_ALTER))


_READERS: Final[dict[str, Callable[[Node, SchemaChange], None]]] = {
    "CreateStmt": _create_table,
    "CreateSeqStmt": lambda node, change: change.creates.append(_located(node.pop("sequence"))),
    "AlterSeqStmt": lambda node, change: change.changes.append((_take(change, node, "sequence"), _ALTER)),
    "IndexStmt": _create_index,
    "AlterTableStmt": _alter_table,
    "RenameStmt": _rename,
    "AlterObjectSchemaStmt": _set_schema,
    "DropStmt": _drop,
    "TruncateStmt": _truncate,
    "CommentStmt": _comment,
}
