"""IF NOT EXISTS on what exists. Any agent may send it: the gate answers, and the server runs a stand-in."""

from typing import Final

from sqlgate.admission.migrations.model import NoOp
from sqlgate.admission.permissions import Permissions
from sqlgate.admission.rights import allowed_columns
from sqlgate.catalog.document import REST
from sqlgate.catalog.model import Catalog
from sqlgate.sql.facts import Name
from sqlgate.sql.grammar import Node
from sqlgate.sql.rewrite import Edit

STAND_IN: Final = 'UNLISTEN "sqlgate.nothing"'
"""It changes nothing, takes no snapshot, and runs in a read-only transaction."""
_CREATES: Final = {"CreateStmt": ("relation", "CREATE TABLE"), "CreateSeqStmt": ("sequence", "CREATE SEQUENCE")}


def stand_in(sql: bytes) -> list[Edit]:
    return [Edit(0, len(sql), [STAND_IN])]


def has_extension(catalog: Catalog, name: str) -> bool:
    return any(each[0] == f"extension {name}" for each in catalog.entry(REST).objects)


def no_op(permissions: Permissions, search_path: str, tree: Node) -> NoOp | None:
    """None for a table or a column that is hidden from the agent, who must not learn that it exists."""
    ((kind, node),) = tree.items()
    catalog = permissions.catalog
    if kind == "AlterTableStmt":
        return _added_columns(permissions, search_path, node)
    if not node.get("if_not_exists"):
        return None
    if kind == "CreateExtensionStmt" and has_extension(catalog, node["extname"]):
        return _skipping("CREATE EXTENSION", "42710", f'extension "{node["extname"]}"')
    if kind == "CreateSchemaStmt" and node.get("schemaname") in catalog.defined.schemas:
        return _skipping("CREATE SCHEMA", "42P06", f'schema "{node["schemaname"]}"')
    if kind == "IndexStmt":
        table = catalog.relation(Name.of_relation(node["relation"]), catalog.search_path(search_path))
        name, tag = table and permissions.on(table) and Name(table.schema, node["idxname"]), "CREATE INDEX"
    elif kind in _CREATES:
        key, tag = _CREATES[kind]
        written = Name.of_relation(node[key])
        name = Name(
            written.schema or catalog.creation_schema(search_path, permissions.agent.database_role), written.name
        )
    else:
        return None
    existing = catalog.relation(name) if name else None
    return _skipping(tag, "42P07", f'relation "{existing.name}"') if existing and permissions.on(existing) else None


def _added_columns(permissions: Permissions, search_path: str, node: Node) -> NoOp | None:
    catalog, commands = permissions.catalog, [item["AlterTableCmd"] for item in node["cmds"]]
    if not all(command["subtype"] == "AT_AddColumn" and command.get("missing_ok") for command in commands):
        return None
    table = catalog.relation(Name.of_relation(node["relation"]), catalog.search_path(search_path))
    names = [command["def"]["ColumnDef"]["colname"] for command in commands]
    if table and permissions.on(table) and {*names} <= {*allowed_columns(permissions, table, "select")}:
        return _skipping("ALTER TABLE", "42701", f'column "{names[0]}" of relation "{table.name}"')
    return None


def _skipping(tag: str, sqlstate: str, what: str) -> NoOp:
    return NoOp(tag, sqlstate, f"{what} already exists, skipping")
