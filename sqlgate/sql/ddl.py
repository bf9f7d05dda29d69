"""The facts of the schema changes that a policy can allow: tables, their indexes and sequences."""

from collections.abc import Callable
from itertools import islice
from typing import Any, Final

from sqlgate.errors import Refusal
from sqlgate.sql import grammar
from sqlgate.sql.facts import Facts, Kind, Loss, Name, NameList, RelationUse, SchemaChange
from sqlgate.sql.grammar import Node, strings
from sqlgate.sql.shape import COMMENT_TOKENS
from sqlgate.sql.walk import Walker

_RELATION_TYPES: Final = {"OBJECT_TABLE", "OBJECT_INDEX", "OBJECT_SEQUENCE", "OBJECT_VIEW", "OBJECT_MATVIEW"}
_PART_TYPES: Final = {"OBJECT_COLUMN", "OBJECT_TABCONSTRAINT"}
_ALTER: Final = ("alter",)
_CREATE_OR_ALTER: Final = ("create", "alter")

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
SWITCHES: Final = frozenset(
    f"AT_{verb}{what}"
    for verb in ("Enable", "Disable", "EnableAlways", "EnableReplica")
    for what in ("Trig", "TrigAll", "TrigUser", "Rule")
)
_FOR_MIGRATIONS: Final = SWITCHES | {
    *(f"AT_{verb}RowSecurity" for verb in ("Enable", "Disable", "Force", "NoForce")),
    *("AT_SetLogged", "AT_SetUnLogged", "AT_ReplicaIdentity", "AT_ChangeOwner"),
}
_NOT_IN_TAGS: Final = {"OR", "REPLACE", "UNIQUE", "CONSTRAINT", "RECURSIVE", "ASCII_59"}
_NOT_IN_TAGS.update(("TEMP", "TEMPORARY", "UNLOGGED", "LOCAL", "GLOBAL"))
_TAGS: Final = {
    **{verb: verb for verb in ("DO", "GRANT", "REVOKE", "COMMENT", "REINDEX", "VACUUM")},
    **{"TRUNCATE": "TRUNCATE TABLE", "REFRESH": "REFRESH MATERIALIZED VIEW"},
}
# These evaluate stored rows, and quote them when they fail.
_READ_ROWS: Final = {"AT_AlterColumnType", "AT_AddConstraint", "AT_SetExpression", "AT_ValidateConstraint"}


def never_allowed(what: str, hint: str = "") -> Refusal:
    hint = hint or "No policy can allow this. Ask the database's owner to do it."
    return Refusal("statement", f"{what} is not allowed through sqlgate", hint)


def only_for_migrations(what: str) -> Refusal:
    return never_allowed(what, "Ask the owner, who can allow it by listing this schema under `migrations`.")


def cannot_be_measured(what: str, hint: str = "Ask the database's owner to do it.") -> Refusal:
    message = f"{what} is not allowed: it cannot run inside a transaction, where sqlgate measures changes"
    return Refusal("statement.unmeasurable", message, hint)


def command_tag(sql: bytes) -> str:
    """What Postgres answers to a schema change that fills no table. Empty for other text."""
    names = [token.name for token in islice(grammar.tokens_if_any(sql), 200) if token.name not in COMMENT_TOKENS]
    verb, *rest = [name.removesuffix("_P") for name in names if name not in _NOT_IN_TAGS] or [""]
    if verb in ("CREATE", "ALTER", "DROP") and rest:
        return " ".join([verb, *rest[: 2 if rest[0] in ("MATERIALIZED", "DEFAULT") else 1]])
    return _TAGS.get(verb, "")


def read(kind: str, node: Node, facts: Facts) -> bool:
    """False if this is no schema change that a policy can allow."""
    if kind not in _READERS:
        return False
    is_concurrent = bool(node.get("concurrent"))
    facts.kind, facts.schema_change = Kind.DDL, SchemaChange(kind, node, outside_transaction=is_concurrent)
    facts.schema_change.needs_migrations = is_concurrent or "OBJECT_MATVIEW" in node.values()
    _READERS[kind](node, facts.schema_change)
    _take_references(node, facts, facts.schema_change)
    Walker(facts).visit(node)
    facts.schema_change.reads_rows |= bool(facts.mentions)
    return True


def create_from_query(into: Node, facts: Facts, node: Node) -> None:
    is_view = node.get("objtype") == "OBJECT_MATVIEW"
    change = SchemaChange("CreateTableAsStmt", node, is_view, [located(into["rel"])])
    change.stores_query, change.runs_query = is_view, True
    facts.kind, facts.schema_change = Kind.DDL, change


def located(relation: Node) -> tuple[Name, int]:
    return Name.of_relation(relation), relation["location"]


def take(change: SchemaChange, node: Node, key: str = "relation") -> Name:
    """Removes a name once it is accounted for: the walker refuses any that is left."""
    name, position = located(relation := node.pop(key))
    change.existing.append((name, position))
    if not relation.get("inh"):
        change.only.append(name)
    return name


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
    change.creates.append(located(node.pop("relation")))
    change.parents = [take(change, parent, "RangeVar") for parent in node.pop("inhRelations", ())]
    change.changes += [(parent, _ALTER) for parent in change.parents]


def _create_index(node: Node, change: SchemaChange) -> None:
    change.changes.append((take(change, node), _CREATE_OR_ALTER))
    change.reads_rows = bool(node.get("unique"))


def _alter_table(node: Node, change: SchemaChange) -> None:
    _require_type(node, "objtype", "ALTER", _RELATION_TYPES)
    change.needs_migrations |= node["objtype"] == "OBJECT_VIEW"
    table = take(change, node)
    change.changes.append((table, _ALTER))
    commands = [item["AlterTableCmd"] for item in node["cmds"]]
    if dropped := tuple(command["name"] for command in commands if command["subtype"] == "AT_DropColumn"):
        change.changes.append((table, ("drop",)))
        change.losses.append(Loss(table, "update", columns=dropped))
    for command in commands:
        subtype = command["subtype"]
        if subtype in _FOR_MIGRATIONS:
            change.needs_migrations, change.owner = True, command.get("newowner", change.owner)
            if sum(each["subtype"] == "AT_ChangeOwner" for each in commands) > 1:
                raise never_allowed("more than one OWNER TO", "Keep the last.")
        elif subtype not in _ALTERATIONS:
            raise never_allowed(f"this form of ALTER TABLE ({subtype.removeprefix('AT_')})")
        change.reads_rows |= subtype in _READ_ROWS
        if subtype == "AT_DropConstraint":
            change.dropped_constraints.append((table, command["name"]))
        elif subtype in ("AT_AlterColumnType", "AT_SetExpression"):
            change.losses.append(Loss(table, "update", if_rewritten=True))
            if subtype == "AT_AlterColumnType":
                change.retyped.append((table, command["name"], command["def"]["ColumnDef"]))
        elif subtype in ("AT_AttachPartition", "AT_DetachPartition"):
            if command["def"]["PartitionCmd"].get("concurrent"):
                raise cannot_be_measured("DETACH PARTITION CONCURRENTLY")
            partition = take(change, command["def"]["PartitionCmd"], "name")
            change.changes.append((partition, _ALTER))
            attaches = subtype == "AT_AttachPartition"
            change.losses.append(Loss(partition, "insert" if attaches else "delete"))
            if attaches:
                change.attaches.append((partition, table))


def _rename(node: Node, change: SchemaChange) -> None:
    _require_type(node, "renameType", "ALTER", _RELATION_TYPES | _PART_TYPES)
    relation = take(change, node)
    change.changes.append((relation, _ALTER))
    if node["renameType"] in _RELATION_TYPES:
        change.moves.append((relation, Name(None, node["newname"])))


def _set_schema(node: Node, change: SchemaChange) -> None:
    _require_type(node, "objectType", "ALTER", _RELATION_TYPES)
    relation = take(change, node)
    change.changes.append((relation, _ALTER))
    change.moves.append((relation, Name(node["newschema"], relation.name)))


def _drop(node: Node, change: SchemaChange) -> None:
    _require_type(node, "removeType", "DROP", _RELATION_TYPES)
    names = [Name.of(strings(item["List"]["items"])) for item in node["objects"]]
    keywords = 2 + 2 * bool(node.get("missing_ok")) + change.needs_migrations  # CONCURRENTLY or MATERIALIZED
    change.lists.append(NameList([*names], 0, keywords))
    for name in names:
        change.changes.append((name, ("drop", "alter") if node["removeType"] == "OBJECT_INDEX" else ("drop",)))
        change.losses.append(Loss(name, "delete"))


def _truncate(node: Node, change: SchemaChange) -> None:
    for item in node.pop("relations"):
        only = not item["RangeVar"].get("inh")
        name = take(change, item, "RangeVar")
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
    change.lists.append(NameList([*constraint, Name.of(parts)], 0, 3 + change.needs_migrations))
    change.changes.append((Name.of(parts), _CREATE_OR_ALTER))


_READERS: Final[dict[str, Callable[[Node, SchemaChange], None]]] = {
    "CreateStmt": _create_table,
    "CreateSeqStmt": lambda node, change: change.creates.append(located(node.pop("sequence"))),
    "AlterSeqStmt": lambda node, change: change.changes.append((take(change, node, "sequence"), _ALTER)),
    "IndexStmt": _create_index,
    "AlterTableStmt": _alter_table,
    "RenameStmt": _rename,
    "AlterObjectSchemaStmt": _set_schema,
    "DropStmt": _drop,
    "TruncateStmt": _truncate,
    "CommentStmt": _comment,
}
