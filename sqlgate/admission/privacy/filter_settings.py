"""Makes a row filter mean what it does under the server's TimeZone, DateStyle and so on, whatever the agent has set.

A part that such a setting could change is evaluated with the server's value put in place, and the agent's put back
after it. Where that part has no column it is evaluated once, so an index still serves. Postgres reads a string when it
parses the statement, so one whose meaning could vary is turned into a cast that runs later.
"""

from collections.abc import Iterator, Sequence
from typing import Any, Final

from sqlgate.admission.privacy.filter_types import INSTANT, LOCAL_TIMES, FilterTypes, settings_to_read, text_of
from sqlgate.catalog import defaults
from sqlgate.catalog.model import Catalog, Relation
from sqlgate.sql import grammar
from sqlgate.sql.extents import extent
from sqlgate.sql.grammar import Node, quote_name, quote_text, strings
from sqlgate.sql.rewrite import Edit, Rewrite, Span
from sqlgate.sql.source import Source, nodes

_SELECT: Final = b"SELECT WHERE "
_COMPARES: Final = ("=", "<>", "<", ">", "<=", ">=")
_ORDERED: Final = "BDENSTV"  # categories of types
_FIRST_TWO_ARGUMENTS: Final = dict.fromkeys(("to_date", "to_timestamp", "concat", "format"), "text") | {
    "tstzrange": INSTANT,
    "tsrange": "timestamp",
    "daterange": "date",
    "date": "date",
}
_NOW: Final = ("now", "statement_timestamp", "transaction_timestamp", "clock_timestamp")


class _CannotFix(Exception):
    pass


def under_server_settings(catalog: Catalog, tables: list[Relation], predicate: str) -> str | None:
    """`tables`: all that the predicate reads. None if it has a time that the gate cannot put a cast on."""
    sql = _SELECT + predicate.encode()
    where = grammar.parse(sql)[0]["stmt"]["SelectStmt"]["whereClause"]
    types = FilterTypes(catalog, tables, where)
    if any(types.inlined_with_times(where)):
        return None
    try:
        edits = list(_Fixer(catalog, types, sql).condition(where))
    except _CannotFix:
        return None
    return Rewrite(sql, edits, for_shape=False).apply(sql).removeprefix(_SELECT).decode()


class _Fixer:
    def __init__(self, catalog: Catalog, types: FilterTypes, sql: bytes) -> None:
        self._catalog, self._types, self._sql = catalog, types, sql
        self._source = Source(sql)

    def condition(self, node: Node) -> Iterator[Edit]:
        if "BoolExpr" in node:
            for each in node["BoolExpr"]["args"]:
                yield from self.condition(each)
        elif (edits := self._comparison(node)) is not None:
            yield from edits
        elif not self._types.settings(node, skip=("whereClause",)) and not any(self._strings(node, ("whereClause",))):
            for inner in _conditions_within(node):
                yield from self.condition(inner)
        else:
            text, names = self._deferred(node)
            same = " AND ".join(self._is_default(name, defaults.value_of(name)) for name in names)
            if names:
                text = f"(CASE WHEN {same} THEN ({text}) ELSE {self._swapped(text, names)} END)"
            yield Edit(*self._extent(node), [text])

    def _comparison(self, node: Node) -> list[Edit] | None:
        """For a column against values that have none. None for anything else."""
        test, types = node.get("A_Expr", {}), self._types
        if not test or not (strings(test["name"])[-1] in _COMPARES or "BETWEEN" in test["kind"]) or "lexpr" not in test:
            return None
        column, *values = _operands(test)
        if test["kind"] == "AEXPR_OP" and "ColumnRef" not in column:
            column, values = values[0], [column]
        kind = types.of(column) if "ColumnRef" in column and not types.is_computed(column) else None
        if kind is None or test["kind"] == "AEXPR_NULLIF" or not self._is_ordered(kind):
            return None
        edits, is_list = [], test["kind"] in ("AEXPR_OP_ANY", "AEXPR_OP_ALL")
        for value in values:
            wanted, own = "_" * is_list + kind, types.of(value)
            if own == kind and ("ColumnRef" in value or _is_now(value)):
                continue
            # Beside an instant, it is the column that is converted.
            is_converted = kind in (*LOCAL_TIMES, "time") and own not in LOCAL_TIMES and text_of(value) is None
            if is_converted or any(nodes(value, "ColumnRef")):
                return None
            text, names = self._deferred(value, wanted)
            is_constant = text_of(value.get("TypeCast", {}).get("arg", value)) is not None and own in (None, wanted)
            if is_constant and not any(self._strings(value, (), wanted)):
                continue
            if kind == INSTANT:
                text, names = f"({text})::pg_catalog.{wanted}", sorted({*names, *defaults.TIME})
            if names:
                edits.append(Edit(*self._extent(value), [f"COALESCE((SELECT {self._swapped(text, names)}))"]))
        return edits

    def _is_ordered(self, kind: str) -> bool:
        return kind == "uuid" or all(each.category in _ORDERED for each in self._catalog.types_named[kind])

    def _deferred(self, node: Node, kind: str | None = None) -> tuple[str, list[str]]:
        """Its text, with no string left that the parser would read by a setting; and the settings that it needs."""
        (start, end), names, edits = self._extent(node), set(self._types.settings(node)), []
        for string, text, needed in self._strings(node, (), kind):
            first, last = self._extent(string)
            edits.append(Edit(first - start, last - start, [text]))
            names.update(needed)
        own = self._sql[start:end]
        return Rewrite(own, edits, for_shape=False).apply(own).decode(), sorted(names)

    def _strings(
        self, node: Any, skip: tuple[str, ...], kind: str | None = None
    ) -> Iterator[tuple[Node, str, Sequence[str]]]:
        """Each that must be read later, with the SQL that does so and its settings. `kind` is the type it would get."""
        if not isinstance(node, dict):
            for each in node if isinstance(node, list) else ():
                yield from self._strings(each, skip, kind)
            return
        cast, test, call = node.get("TypeCast"), node.get("A_Expr"), node.get("FuncCall")
        if (text := text_of(cast["arg"] if cast else node)) is not None:
            kind = self._types.of(node) if cast else kind
            if needed := settings_to_read(text, kind if kind or self._types.has_times else "_text"):
                yield node, self._read_later(text, kind, cast), needed
        elif cast and "A_ArrayExpr" in cast["arg"]:
            elements = cast["arg"]["A_ArrayExpr"].get("elements")
            yield from self._strings(elements, skip, (self._types.of(node) or "").removeprefix("_") or None)
        elif test and (strings(test["name"])[-1] in (*_COMPARES, "&&") or "BETWEEN" in test["kind"]):
            operands, is_list = _operands(test), test["kind"] in ("AEXPR_OP_ANY", "AEXPR_OP_ALL")
            common = self._types.common(operands[:1] if is_list else operands)
            yield from self._strings(operands, skip, common and "_" * is_list + common)
        elif test and (strings(test["name"])[-1] in ("||", "->", "->>") or "LIKE" in test["kind"]):
            yield from self._strings(_operands(test), skip, "text")
        elif body := node.get("CoalesceExpr") or node.get("MinMaxExpr"):
            yield from self._strings(body["args"], skip, self._types.common(body["args"]))
        elif call and (name := strings(call["funcname"])[-1]) in _FIRST_TWO_ARGUMENTS:
            yield from self._strings(call.get("args", [])[:2], skip, _FIRST_TWO_ARGUMENTS[name])
            yield from self._strings(call.get("args", [])[2:], skip, "text")
        else:
            if call:
                yield from self._named_in(name, call.get("args", []))
            yield from self._strings([child for key, child in node.items() if key not in skip], skip)

    def _named_in(self, function: str, arguments: list[Node]) -> Iterator[tuple[Node, str, Sequence[str]]]:
        named = text_of(arguments[0]) if arguments else None
        if function == "timezone" and named:  # the planner would look it up among the session's abbreviations
            yield arguments[0], f"pg_catalog.concat({quote_text(named)})", defaults.TIME

    def _read_later(self, text: str, kind: str | None, cast: Node | None) -> str:
        if kind is None or (cast and kind == "interval" and "typmods" in cast["typeName"]):
            raise _CannotFix
        modifiers = [grammar.constant(each) or "0" for each in cast["typeName"].get("typmods", ())] if cast else []
        (schema, *_), precision = (each.schema for each in self._catalog.types_named[kind]), ", ".join(modifiers)
        return f"({quote_text(text)}::pg_catalog.text::{quote_name(schema, kind)}{precision and f'({precision})'})"

    def _swapped(self, text: str, names: Sequence[str]) -> str:
        """GREATEST evaluates both of its arguments, in order, and the second is always NULL."""
        before, after = [], []
        for name in names:
            saved, own = f"'sqlgate.own_{name.replace('.', '_')}'", quote_text(self._default(name))
            kept, was = f"pg_catalog.set_config({saved}, {defaults.value_of(name)}, true)", _setting(saved)
            before.append(f"CASE WHEN NOT {self._is_default(name, kept)} THEN {_set(name, own)} END")
            after.append(f"CASE WHEN NOT {self._is_default(name, was)} THEN {_set(name, was)} END")
        enter, leave = (f"pg_catalog.concat({', '.join(steps)})" for steps in (before, after))
        return f"GREATEST(CASE WHEN {enter} IS NOT NULL THEN ({text}) END, CASE WHEN {leave} IS NULL THEN ({text}) END)"

    def _is_default(self, name: str, value: str) -> str:
        return f"pg_catalog.texteq({value}, {quote_text(self._default(name))})"

    def _default(self, name: str) -> str:
        return self._catalog.built_in.defaults.get(name, "")  # an older record has none, and is never run

    def _extent(self, node: Node) -> Span:
        try:
            return extent(self._sql, self._source, node)
        except ValueError:
            raise _CannotFix from None


def _setting(name: str) -> str:
    return f"pg_catalog.current_setting({name})"


def _set(name: str, value: str) -> str:
    return f"pg_catalog.set_config('{name}', {value}, true)"


def _operands(test: Node) -> list[Node]:
    right = test["rexpr"]
    return [*filter(None, [test.get("lexpr")]), *(right["List"]["items"] if "List" in right else [right])]


def _is_now(node: Node) -> bool:
    function = strings(node.get("FuncCall", {}).get("funcname", [])) or [""]
    return function[-1] in _NOW or "CURRENT_TIMESTAMP" in node.get("SQLValueFunction", {}).get("op", "")


def _conditions_within(node: Any) -> Iterator[Node]:
    """The outermost WHERE clauses of its subqueries."""
    for key, child in node.items() if isinstance(node, dict) else enumerate(node if isinstance(node, list) else ()):
        yield from [child] if key == "whereClause" else _conditions_within(child)
