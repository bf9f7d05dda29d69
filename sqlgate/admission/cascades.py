"""The rows and columns that a migration's DROP ... CASCADE destroys without naming their tables."""

from collections.abc import Iterator

from sqlgate.admission.permissions import Permissions
from sqlgate.catalog.dependents import dropped_with, holding_rows_of
from sqlgate.catalog.model import Catalog, Function, Relation, SearchPath
from sqlgate.errors import Refusal
from sqlgate.sql.facts import Loss, Name, SchemaChange
from sqlgate.sql.grammar import Node, strings


def losses(permissions: Permissions, path: SearchPath, change: SchemaChange) -> Iterator[tuple[Relation, Loss]]:
    """Raises if one is in a table that `migrations` does not cover."""
    catalog, policy = permissions.catalog, permissions.agent.migrations
    gone, columns = dropped_with(catalog, _named(catalog, path, change))
    # With no columns listed, every row counts.
    reached = {**columns, **{table.oid: [] for table in holding_rows_of(catalog, columns)}, **{oid: [] for oid in gone}}
    for oid, lost in sorted(reached.items()):
        if (table := catalog.relations.get(oid)) and table.kind in "rp":
            if not (policy and policy.covers(table.schema) and "drop" in permissions.on(table)):
                message = "permission denied: CASCADE would drop a table or a column outside your migrations"
                raise Refusal("table", message, "Do not retry; ask the owner.")
            name = Name(table.schema, table.name)
            yield table, Loss(name, "delete" if oid in gone else "update", tuple(lost), only=True)


def _named(catalog: Catalog, path: SearchPath, change: SchemaChange) -> Iterator[int]:
    defined = catalog.defined
    yield from (relation.oid for loss in change.losses if (relation := catalog.relation(loss.relation, path)))
    for use, item in zip(change.objects, change.node["objects"], strict=False):
        name = use.name.name
        if use.kind == "schema":
            yield from (each.oid for each in defined.types if each.schema == name)
            yield from (each.oid for each in defined.functions if each.schema == name)
        elif use.kind == "extension":
            yield from catalog.marked(f"in extension {name}")
            yield from (each.oid for each in defined.functions if each.extension == name)
        elif use.kind == "function":
            overloads = catalog.overloads(use.name, path)
            yield from (each.oid for each in overloads if _may_be(catalog, path, each, item["ObjectWithArgs"]))
        elif kind := catalog.type(use.name, path):
            yield kind.oid


def _may_be(catalog: Catalog, path: SearchPath, function: Function, written: Node) -> bool:
    """As far as the catalog tells overloads apart: by how many arguments they take, and by the first."""
    arguments = [each["TypeName"] for each in written.get("objargs", ())]
    if not arguments:
        return bool(written.get("args_unspecified")) or not function.fewest_arguments
    first = catalog.type(Name.of(strings(arguments[0]["names"])), path)
    fits = first is None or function.first_argument in (first.oid, first.array)
    return fits and function.fewest_arguments <= len(arguments) <= function.most_arguments
