"""Shows a function's body, settings and defaults, and the arguments that a trigger gives it, only to an agent that may
call it: they can hold keys."""

from collections.abc import Iterable
from typing import Final

from sqlgate.admission.permissions import Permissions
from sqlgate.admission.privacy.guard import Guard
from sqlgate.catalog.model import FIRST_USER_OID
from sqlgate.scanning.markers import WITHHELD
from sqlgate.sql.grammar import quote_text

_EQUALS: Final = "OPERATOR(pg_catalog.=)"
_WITHHELD: Final = quote_text(WITHHELD.decode())
_STRING: Final = "'(?:[^']|'')*'"
_TRIGGER_ARGUMENTS: Final = quote_text(f"[(]{_STRING}(?:, {_STRING})*[)]$")
_OWN_FUNCTION: Final = "pg_catalog.split_part(specific_name::pg_catalog.text, '_', -1)::pg_catalog.oid"
_TRIGGERS_FUNCTION: Final = (
    "(SELECT t.tgfoid FROM pg_catalog.pg_trigger t"
    f" JOIN pg_catalog.pg_class c ON c.oid {_EQUALS} t.tgrelid"
    f" JOIN pg_catalog.pg_namespace n ON n.oid {_EQUALS} c.relnamespace"
    f" WHERE (n.nspname, c.relname, t.tgname) {_EQUALS} (event_object_schema, event_object_table, trigger_name))"
)


def _is_among(functions: Iterable[int], oid: str) -> str:
    """By those that may be seen, so that a function created since the catalog was read is not."""
    return (
        f"({oid} OPERATOR(pg_catalog.<) {FIRST_USER_OID}::pg_catalog.oid"
        f" OR {oid} {_EQUALS} ANY ('{{{','.join(map(str, functions))}}}'::pg_catalog.oid[]))"
    )


def is_shown(permissions: Permissions, oid: str) -> str:
    return _is_among(permissions.readable_functions, oid)


def _shows_arguments(permissions: Permissions, oid: str) -> str:
    """An extension's code is public, but what the owner passes to it is not."""
    catalog = permissions.catalog
    readable = (catalog.functions[each] for each in permissions.readable_functions)
    triggers = (f for f in readable if catalog.types[f.returns].name == "trigger")
    return _is_among((function.oid for function in triggers if permissions.may_call(function)), oid)


def trigger_text(permissions: Permissions, text: str, function: str) -> str:
    """Of SQL for a text that ends in a trigger's call, and for the OID of its function."""
    withheld = f"pg_catalog.regexp_replace({text}, {_TRIGGER_ARGUMENTS}, {quote_text(f'({_WITHHELD})')})"
    return f"CASE WHEN {_shows_arguments(permissions, function)} THEN {text} ELSE {withheld} END"


def arguments_of(permissions: Permissions, oid: str) -> str:
    """A function's identity has its arguments without their defaults."""
    whole, bare = (f"pg_catalog.pg_get_function_{part}({oid})" for part in ("arguments", "identity_arguments"))
    return f"CASE WHEN {is_shown(permissions, oid)} THEN {whole} ELSE {bare} END"


def mask_bodies(guard: Guard, permissions: Permissions) -> None:
    """Adds to the guard of a catalog."""
    name = guard.relation.name
    if name == "pg_proc":
        shown = is_shown(permissions, "oid")
        guard.masks |= {c: f"CASE WHEN {shown} THEN {c} END" for c in ("prosqlbody", "proconfig", "proargdefaults")}
        guard.masks["prosrc"] = f"CASE WHEN {shown} THEN prosrc ELSE {_WITHHELD} END"
    elif column := {"routines": "routine_definition", "parameters": "parameter_default"}.get(name):
        shown = is_shown(permissions, _OWN_FUNCTION)
        guard.masks[column] = f"CASE WHEN {shown} THEN {column} END::information_schema.character_data"
    elif name == "pg_trigger":
        withheld = f"pg_catalog.decode(pg_catalog.repeat('{WITHHELD.hex()}00', tgnargs), 'hex')"
        guard.masks["tgargs"] = f"CASE WHEN {_shows_arguments(permissions, 'tgfoid')} THEN tgargs ELSE {withheld} END"
    elif name == "triggers":
        text = trigger_text(permissions, "action_statement::pg_catalog.text", _TRIGGERS_FUNCTION)
        guard.masks["action_statement"] = f"{text}::information_schema.character_data"
