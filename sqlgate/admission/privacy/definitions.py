"""Guards the functions that print an object's definition or comment, which they find by OID past any catalog's guard.

An object is visible if its row in its own catalog is. For any other they return NULL, as for one that does not exist.
"""

from collections.abc import Callable, Iterator
from typing import Final

from sqlgate.admission.permissions import Permissions
from sqlgate.admission.pins import Pins
from sqlgate.admission.privacy import function_bodies
from sqlgate.admission.privacy.guard import Guard
from sqlgate.admission.privacy.lookups import around_subquery
from sqlgate.catalog.model import Relation
from sqlgate.errors import Refusal
from sqlgate.sql.facts import Call, Facts, Name
from sqlgate.sql.rewrite import Edit

_EQUALS: Final = "OPERATOR(pg_catalog.=)"
_OF_A_BODY: Final = ("pg_get_functiondef", "pg_get_function_sqlbody", "pg_get_function_arg_default")
_CATALOGS: Final = {
    **dict.fromkeys(("pg_get_viewdef", "pg_get_indexdef", "pg_get_expr"), "pg_class"),
    **dict.fromkeys(("pg_get_partkeydef", "pg_get_partition_constraintdef"), "pg_class"),
    **{f"pg_get_statisticsobjdef{part}": "pg_statistic_ext" for part in ("", "_columns", "_expressions")},
    **dict.fromkeys(("obj_description", "col_description"), "pg_description"),
    "pg_get_ruledef": "pg_rewrite",
    "pg_get_constraintdef": "pg_constraint",
    "pg_get_triggerdef": "pg_trigger",
}
_GUARDED: Final = frozenset({*_CATALOGS, *_OF_A_BODY, "pg_get_function_arguments"})
_NEED_TWO_ARGUMENTS: Final = ("pg_get_expr", "col_description", "pg_get_function_arg_default")


class Definitions:
    """In the SQL here, `f` is a row of the call's arguments."""

    def __init__(
        self, permissions: Permissions, facts: Facts, pins: Pins, guard_of: Callable[[Relation], Guard]
    ) -> None:
        self._permissions, self._facts, self._pins, self._guard_of = permissions, facts, pins, guard_of

    def edits(self) -> Iterator[Edit]:
        self._refuse_field_notation()
        for call in self._facts.calls:
            if call.name.name in _GUARDED and call.name.schema in (None, "pg_catalog") and call.arguments:
                yield from self._guarded(call)

    def _guarded(self, call: Call) -> list[Edit]:
        name, permissions = call.name.name, self._permissions
        if name in _OF_A_BODY:
            return self._null_unless(call, 0, function_bodies.is_shown(permissions, "f.oid"))
        if name == "pg_get_function_arguments":
            return self._instead(call, function_bodies.arguments_of(permissions, "f.oid"))
        catalog = permissions.catalog.relation(Name("pg_catalog", _CATALOGS[name]))
        visible = self._guard_of(catalog).condition("g") if catalog else ""
        if name == "pg_get_triggerdef":
            text = f"pg_catalog.pg_get_triggerdef(g.oid{', f.second' * (len(call.arguments) > 1)})"
            shown = function_bodies.trigger_text(permissions, text, "g.tgfoid")
            row = f"FROM pg_catalog.pg_trigger g WHERE g.oid {_EQUALS} f.oid AND {visible or 'true'}"
            return self._instead(call, f"(SELECT {shown} {row})", "bool")
        if not visible:
            return []
        if name == "col_description":
            comment = "pg_catalog.col_description(f.oid, f.second)"
            return self._instead(call, f"CASE WHEN {_comment_is(visible, 'f.second')} THEN {comment} END", "int4")
        if name == "obj_description":
            return self._null_unless(call, 0, _comment_is(visible, "0"))
        if _CATALOGS[name] != "pg_class":
            row = f"FROM pg_catalog.{_CATALOGS[name]} g WHERE g.oid {_EQUALS} f.oid AND {visible}"
            return self._null_unless(call, 0, f"EXISTS (SELECT {row})")
        # pg_get_expr takes 0 for no relation, and pg_get_viewdef takes a name too.
        is_visible = f"(SELECT {visible} FROM (SELECT f.oid::pg_catalog.regclass::pg_catalog.oid) AS g (oid))"
        may_be_a_name = (
            name == "pg_get_viewdef" and not (self._facts.constants.text(call.arguments[-1]) or "").isdecimal()
        )
        return self._null_unless(call, int(name == "pg_get_expr"), is_visible, keeps_type=may_be_a_name)

    def _null_unless(self, call: Call, argument: int, condition: str, *, keeps_type: bool = False) -> list[Edit]:
        if argument >= len(call.arguments):
            return []
        before, after = (
            self._pins.source.tokens[at] for at in self._pins.source.delimiters(call.position)[argument : argument + 2]
        )
        cast = "" if keeps_type else "::pg_catalog.oid"
        return [
            Edit(before.end, before.end, ["(SELECT f.oid FROM (SELECT ("]),
            Edit(after.start, after.start, [f"){cast}) AS f (oid) WHERE {condition})"]),
        ]

    def _instead(self, call: Call, value: str, second_type: str = "") -> list[Edit]:
        """Puts an expression in the call's place."""
        opening, *commas, closing = (self._pins.source.tokens[at] for at in self._pins.source.delimiters(call.position))
        if len(commas) > bool(second_type) or (call.name.name in _NEED_TWO_ARGUMENTS and not commas):
            return []  # the built-in takes no such arguments
        before, after = around_subquery(call.name.name, call.position, self._facts)
        last = f"{second_type}) AS f (oid, second)" if commas else "oid) AS f (oid)"
        return [
            Edit(call.position, opening.end, [f"{before}(SELECT {value} AS {call.name.name} FROM (SELECT ("]),
            *(Edit(comma.start, comma.end, [")::pg_catalog.oid, ("]) for comma in commas),
            Edit(closing.start, closing.end, [f")::pg_catalog.{last}){after}"]),
        ]

    def _refuse_field_notation(self) -> None:
        """`(x).f` is a call too, and so is `t.f` where `t` is a function's result."""
        facts = self._facts
        called = set(_GUARDED.intersection(facts.fields))
        for qualifier, name in facts.mentions:
            if qualifier and name in _GUARDED:
                items = (*facts.aliases.get(qualifier, ()), *facts.aliases.get("", ()))
                called.update(name for item in items if "RangeFunction" in item)
        if called := called.difference(_NEED_TWO_ARGUMENTS):
            raise Refusal("function", f"permission denied for .{min(called)}", f"Write {min(called)}(oid).")


def _comment_is(visible: str, column: str) -> str:
    return f"(SELECT {visible} FROM (SELECT f.oid, {column}) AS g (objoid, objsubid))"
