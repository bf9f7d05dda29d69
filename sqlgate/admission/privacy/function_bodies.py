"""Shows the body and the settings of the owner's functions only where the agent may call them: they can hold keys."""

from collections.abc import Iterator
from typing import Final

from sqlgate.admission.permissions import Permissions
from sqlgate.admission.pins import Pins
from sqlgate.admission.privacy.guard import Guard
from sqlgate.catalog.model import FIRST_USER_OID
from sqlgate.errors import Refusal
from sqlgate.scanning.markers import WITHHELD
from sqlgate.sql.facts import Facts
from sqlgate.sql.rewrite import Edit

_SHOW_A_BODY: Final = frozenset({"pg_get_functiondef", "pg_get_function_sqlbody"})


def _is_shown(permissions: Permissions, oid: str) -> str:
    """By those that may be seen, so that a function created since the catalog was read is not."""
    shown = ",".join(map(str, permissions.readable_functions))
    return (
        f"({oid} OPERATOR(pg_catalog.<) {FIRST_USER_OID}::pg_catalog.oid"
        f" OR {oid} OPERATOR(pg_catalog.=) ANY ('{{{shown}}}'::pg_catalog.oid[]))"
    )


def mask_bodies(guard: Guard, permissions: Permissions) -> None:
    """Adds to the guard of a catalog."""
    if guard.relation.name == "pg_proc":
        shown = _is_shown(permissions, "oid")
        guard.masks |= {name: f"CASE WHEN {shown} THEN {name} END" for name in ("prosqlbody", "proconfig")}
        guard.masks["prosrc"] = f"CASE WHEN {shown} THEN prosrc ELSE '{WITHHELD.decode()}' END"
    elif guard.relation.name == "routines":
        shown = _is_shown(permissions, "pg_catalog.split_part(specific_name::pg_catalog.text, '_', -1)::pg_catalog.oid")
        masked = f"CASE WHEN {shown} THEN routine_definition END::information_schema.character_data"
        guard.masks["routine_definition"] = masked


def guard_calls(permissions: Permissions, facts: Facts, pins: Pins) -> Iterator[Edit]:
    """Turns the argument into NULL, for which these functions return NULL."""
    for call in facts.calls:
        if call.name.name in _SHOW_A_BODY and call.name.schema in (None, "pg_catalog") and call.arguments:
            source = pins.source
            opening = source.after_name(source.at(call.position))
            start, end = source.tokens[opening].end, source.tokens[source.after_group(opening) - 1].start
            yield Edit(start, start, ["(SELECT f.oid FROM (SELECT ("])
            yield Edit(end, end, [f")::pg_catalog.oid) AS f (oid) WHERE {_is_shown(permissions, 'f.oid')})"])
    # `(x).f` is a call too, and so is `t.f` where `t` is a function's result.
    fields = set(facts.fields)
    if any("RangeFunction" in item for items in facts.aliases.values() for item in items):
        fields.update(name for qualifier, name in facts.mentions if qualifier)
    if called := fields & _SHOW_A_BODY:
        raise Refusal("function", f"permission denied for .{min(called)}", f"Write {min(called)}(oid).")
