"""Keeps an agent's objects from standing in for the ones that the owner's code means.

A trigger that says `INSERT INTO audit_log` looks the name up in the agent's session, where a temporary table
comes first, and where the agent chooses the search path.
"""

from sqlgate.admission.permissions import Permissions
from sqlgate.catalog.model import TEMP, Catalog
from sqlgate.catalog.routines import Routine
from sqlgate.errors import Refusal
from sqlgate.sql.identifiers import split_identifiers

HINT = "Choose another name. The owner can free this one by qualifying it, or with SET search_path on the function."


def taken(name: str) -> str:
    """Says nothing of what else has the name, or where."""
    return f'the name "{name}" could change what the database\'s own functions mean'


def check_name(permissions: Permissions, schema: str, name: str, *, renamed: int = 0) -> None:
    """For a relation that is about to get this name. `renamed` is its OID, if it exists."""
    is_scratch = schema == TEMP and any(name in routine.temporary for routine in permissions.routines)
    if is_scratch or captures(permissions, schema, name, renamed):
        raise Refusal("name.capture", f"permission denied: {taken(name)}", HINT)


def captures(permissions: Permissions, schema: str, name: str, itself: int = 0) -> bool:
    """Whether the owner's code could find a relation or a type of this name in place of another."""
    catalog = permissions.catalog
    own_type = catalog.relations[itself].row_type if itself else 0
    others = {r.schema for r in catalog.named(name) if r.oid != itself and r.kind not in "iI"}
    others |= {catalog.canonical(kind.schema) for kind in catalog.types_named.get(name, ()) if kind.oid != own_type}
    others -= {schema, TEMP}
    for routine in permissions.routines if others else ():
        if name in routine.bare or (routine.is_dynamic and schema == TEMP):
            meant = others
        elif routine.is_dynamic:
            meant = others & _home_schemas(permissions, routine)
        else:
            continue
        if meant and _may_prefer(catalog, routine, schema, meant):
            return True
    return False


def _home_schemas(permissions: Permissions, routine: Routine) -> set[str]:
    """Where a bare name in dynamic SQL may be meant to be found. A table `auth.users` does not bar `public.users`."""
    catalog = permissions.catalog
    own = [catalog.functions[routine.oid].schema] if routine.oid in catalog.functions else []
    fixed = split_identifiers(routine.path or "", ",", catalog.version)
    return {"pg_catalog", "public", *own, *fixed, *(table.schema for table, _ in permissions.writes)}


def _may_prefer(catalog: Catalog, routine: Routine, schema: str, others: set[str]) -> bool:
    if routine.path is None:
        return True
    # Not `catalog.search_path`: a SECURITY DEFINER function may search schemas that the gate's role may not.
    listed = split_identifiers(routine.path, ",", catalog.version)
    path = [name for name in (TEMP, "pg_catalog") if name not in listed]
    path += [routine.user if name == "$user" else name for name in listed]
    return schema in path and not others.isdisjoint(path[path.index(schema) :])
