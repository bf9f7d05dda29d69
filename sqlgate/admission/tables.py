"""Judges the relations that a statement names."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import NoReturn

from sqlgate.admission.permissions import ROW_CHANGES, Permissions
from sqlgate.catalog.model import Relation, SearchPath
from sqlgate.catalog.storage import uncounted
from sqlgate.errors import Refusal
from sqlgate.sql.columns import columns_named, target_names
from sqlgate.sql.facts import Facts, Name, RelationUse

_LOCKING_OUT_READERS = {"truncate", "alter", "drop"}  # as those statements do
_LOCKING = {"insert", "update", "delete", *_LOCKING_OUT_READERS}


def denied(name: Name | str, operation: str, held: Collection[str] = (), position: int | None = None) -> Refusal:
    """Says the same of a table that is not in the policy whether or not it exists."""
    if held:
        hint = f"On this table you may: {', '.join(sorted(held))}. Ask the owner if you need more."
    else:
        hint = "There is no such table in your policy. Check the name, or ask the owner for access."
    return Refusal("table", f"permission denied: {operation} on {name}", hint, position=position)


def is_listed(permissions: Permissions, path: SearchPath, name: Name) -> bool:
    """Whether the policy speaks of a name, so that the agent may learn that it does not exist."""
    schemas = [name.schema] if name.schema else [schema for schema in path if not schema.startswith("pg_")]
    return any(permissions.on_name(schema, name.name) for schema in schemas) or not schemas


def missing(permissions: Permissions, path: SearchPath, name: Name, operation: str, at: int | None) -> NoReturn:
    # Never forwarded: by now the name might mean something that this catalog has not seen.
    if is_listed(permissions, path, name) or name.schema in ("pg_catalog", "information_schema"):
        raise Refusal("table.unknown", f'relation "{name}" does not exist', sqlstate="42P01", position=at)
    raise denied(name, operation, position=at)


def resolve_all(permissions: Permissions, path: SearchPath, facts: Facts) -> list[tuple[RelationUse, Relation]]:
    """Each use with its relation. A table that is only read is judged once, however often it is named."""
    read: dict[Name, Relation] = {}
    found = []
    for use in facts.relations:
        if use.operations != {"select"}:
            relation = resolve(permissions, path, use, facts)
        elif use.name in read:
            relation = read[use.name]
        else:
            relation = read[use.name] = resolve(permissions, path, use, facts)
        found.append((use, relation))
    return found


def resolve(permissions: Permissions, path: SearchPath, use: RelationUse, facts: Facts) -> Relation:
    position = use.node.get("location")
    relation = permissions.catalog.relation(use.name, path)
    if relation is None:
        missing(permissions, path, use.name, min(use.operations), position)
    held = permissions.on(relation)
    locking = _LOCKING - {"insert"} if facts.locks_rows else _LOCKING  # such a lock stops other writers
    if "exclusive" in facts.options and held & locking and not held & _LOCKING_OUT_READERS:
        message = f"permission denied: an ACCESS EXCLUSIVE lock on {use.name} stops its readers; name a weaker mode"
        raise Refusal("table", message, "EXCLUSIVE mode already keeps other writers out.", position=position)
    for operation in sorted(use.operations):
        if not (held & locking if operation == "lock" else operation in held):
            raise denied(use.name, operation, held, position)
    if blocked := permissions.blocked(relation):
        raise blocked
    if "select" not in held and columns_named(use.mentions, target_names(use), relation.column_names):
        refusal = denied(use.name, "select", held, position)
        refusal.hint = "WHERE, RETURNING and ON CONFLICT read the table, and you may not. " + refusal.hint
        raise refusal
    changes = use.operations - {"select"} if relation.kind == "f" else use.operations.intersection(ROW_CHANGES)
    if changes and (kind := uncounted(permissions.catalog, relation)):
        message = f"changes to the {kind} {use.name} cannot be measured"
        raise Refusal("table.unmeasurable", message, "Ask the owner to make the change.", position=position)
    return relation


@contextmanager
def naming_guarded(permissions: Permissions, relations: list[tuple[RelationUse, Relation]]) -> Iterator[None]:
    """Has a refusal for the sake of a mask or a filter say which of the statement's tables has one."""
    try:
        yield
    except Refusal as refusal:
        if refusal.rule != "privacy":
            raise
        guards, reachable = permissions.guards, permissions.catalog.reachable
        guarded = (named for _, named in relations if any(r.oid in guards for r in reachable(named, "source")))
        raise refusal.naming(relation.full_name for relation in guarded) from None


def column_denied(use: RelationUse, columns: Collection[str]) -> Refusal:
    message = f"permission denied for column {', '.join(sorted(columns))} of {use.name}"
    hint = "Leave it out, and name the other columns that you need."
    return Refusal("column", message, hint, position=use.node.get("location"))


def written(permissions: Permissions, relation: Relation) -> Iterator[Relation]:
    """The relation, and the table that a write lands in if it is a view of just one."""
    yield relation
    sources = permissions.catalog.linked("source", relation)
    if relation.kind == "v" and len(sources) == 1:
        yield from written(permissions, sources[0])
