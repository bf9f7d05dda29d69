"""What the catalog tells of a row filter's values, and so which settings could change them. It errs towards more."""

import re
from collections.abc import Iterator
from typing import Any, Final

from sqlgate.catalog import defaults
from sqlgate.catalog.model import FIRST_USER_OID, Catalog, Function, Relation
from sqlgate.catalog.reach import Reach
from sqlgate.catalog.routines import Routine
from sqlgate.policy.claims import MARK
from sqlgate.sql.facts import Name
from sqlgate.sql.grammar import Node, constant, strings
from sqlgate.sql.source import nodes

INSTANT: Final = "timestamptz"
LOCAL_TIMES: Final = ("date", "timestamp")
_TIME: Final = re.compile(
    r"_?(date|time(stamp)?(tz)?|interval|(date|ts|tstz)(multi)?range)|current_(date|time(stamp)?)|localtime(stamp)?"
    r"|now|timeofday|(clock|statement|transaction)_timestamp|to_(date|timestamp)|make_timestamptz|jsonb_path_\w+_tz"
)
_LOCALE: Final = re.compile(r"_?money|to_(char|number|date|timestamp)")
_TO_TEXT: Final = re.compile(r"text|varchar|bpchar|\|\||concat(_ws)?|format|quote_\w+|\w*json\w*|array_to_string")
_TEXT_SEARCH: Final = re.compile(r"@@@?|\w*to_ts(vector|query)|ts_headline|get_current_ts_config")
_OF_THE_CLOCK: Final = {
    "CURRENT_DATE": "date",
    "CURRENT_TIME": "timetz",
    "CURRENT_TIMESTAMP": INSTANT,
    "LOCALTIME": "time",
    "LOCALTIMESTAMP": "timestamp",
}
_NO_ZONE: Final = re.compile(r"-?infinity|epoch|allballs|\d{4}-\d\d-\d\d([ t]\d\d:\d\d(:\d\d(\.\d+)?)?)?|[\d:.]+:\d\d")
_SIGN_MAY_SPREAD: Final = re.compile(r"@? ?-\d\S* .*\d.*")
_NULL_ELEMENT: Final = re.compile(r"[{,]\s*null\s*[,}]")


def has_trigrams(catalog: Catalog) -> bool:
    return bool(catalog.overloads(Name(None, "similarity_op"), catalog.any_path))


def text_of(node: Node) -> str | None:
    """Of a string that has no type yet."""
    return constant(node) if "sval" in node.get("A_Const", {}) else None


def settings_to_read(text: str, kind: str | None) -> tuple[str, ...]:
    """Those that decide what a string means as a value of that type, or of an unknown one."""
    text = text.strip().lower()
    found = ("array_nulls",) if (kind or "_").startswith("_") and _NULL_ELEMENT.search(text) else ()
    is_plain: object
    if text.startswith(MARK) and kind in (None, "interval"):  # a claim can have any value
        is_plain = False
    elif kind is None:
        is_plain = not (_SIGN_MAY_SPREAD.fullmatch(text) or defaults.may_be_local_time(text))
    elif kind == "interval":
        is_plain = not _SIGN_MAY_SPREAD.fullmatch(text)
    elif kind in (INSTANT, "time", *LOCAL_TIMES):
        is_plain = defaults.WITH_ZONE.fullmatch(text) or (kind != INSTANT and _NO_ZONE.fullmatch(text))
    else:
        is_plain = not _TIME.fullmatch(kind)
    return found + defaults.TIME * (not is_plain) + defaults.LOCALE * (kind in ("money", "_money"))


class FilterTypes:
    def __init__(self, catalog: Catalog, tables: list[Relation], where: Node) -> None:
        self._catalog, self._tables = catalog, tables
        self._labels = {each.get("name") for each in nodes(where, "ResTarget")}
        renamed = (body.get("colnames") or body.get("aliascolnames") or [] for _, body in _walk(where, ()))
        self._labels.update(name for names in renamed for name in strings(names))
        self.has_times = defaults.TIME[0] in self.settings(where)

    def of(self, node: Node) -> str | None:
        """The name of an expression's base type, where that is certain."""
        ((tag, body),) = node.items()
        if tag == "ColumnRef":
            name = strings(body["fields"])[-1]
            return _only(set() if name in self._labels else self._of_columns(self._tables, {name}))
        if tag == "TypeCast":
            return self._named(body["typeName"])
        if tag == "SQLValueFunction":
            return _OF_THE_CLOCK.get(body["op"].removeprefix("SVFOP_").removesuffix("_N"), "name")
        if tag == "FuncCall":
            return self._of_call(body)
        if tag == "A_Expr" and strings(body["name"])[-1] in ("+", "-") and "lexpr" in body:
            left, right = self.of(body["lexpr"]), self.of(body["rexpr"])
            if left in (INSTANT, *LOCAL_TIMES) and right == "interval":
                return INSTANT if left == INSTANT else "timestamp"
            return "date" if (left, right) == ("date", "int4") else None
        if tag == "A_Expr" and strings(body["name"])[-1] in ("->>", "#>>"):
            return "text"
        if tag in ("CoalesceExpr", "MinMaxExpr"):
            return self.common(body["args"])
        if tag == "SubLink" and body["subLinkType"] == "EXPR_SUBLINK":
            outputs = body["subselect"]["SelectStmt"].get("targetList")
            return self.of(outputs[0]["ResTarget"]["val"]) if outputs else None
        return "int4" if tag == "A_Const" and text_of(node) is None and (constant(node) or "").isdigit() else None

    def common(self, values: list[Node]) -> str | None:
        """The type that the strings among them take."""
        return _only({self.of(value) for value in values if text_of(value) is None})

    def is_computed(self, node: Node) -> bool:
        """Whether it names a view's column that may be worked out from a time."""
        named = {strings(each["fields"])[-1] for each in nodes(node, "ColumnRef")}
        for view in (table for table in self._tables if table.kind == "v"):
            sources = self._catalog.reachable(view, "source")[1:]
            stored = {name for table in sources if table.kind != "v" for name in table.column_names}
            if named.intersection(view.column_names) - stored:
                return True
        return False

    def settings(self, node: Node, *, skip: tuple[str, ...] = ()) -> list[str]:
        """Those that could change the value of an expression, going by its names and by those in the code it calls."""
        words, columns = set[str](), set[str]()
        calls: list[Function] = []
        for tag, body in _walk(node, skip):
            if tag == "ColumnRef":
                columns.add(strings(body["fields"])[-1])
            elif tag in ("TypeCast", "SQLValueFunction"):
                words.add(self.of({tag: body}) or "")
            elif tag == "A_Expr":
                words.add(strings(body["name"])[-1])
            elif tag == "FuncCall":
                words.add(strings(body["funcname"])[-1])
                calls += (function for function in self._overloads(body) if function.oid >= FIRST_USER_OID)
            elif tag.startswith(("Xml", "Json")):
                words.add(tag.lower())
        kinds = self._of_columns(self._tables, columns | words if "*" not in columns else None)
        kinds.update(self._base(oid) for f in calls for oid in (f.returns, f.first_argument))
        if calls:
            tables, routines = Reach(self._catalog).of((), self._routines(calls))
            in_code = {word for routine in routines for word in (*routine.bare, *routine.qualified)}
            kinds |= self._of_columns(tables, in_code) | {INSTANT for routine in routines if routine.is_dynamic}
            words |= in_code
        return self._by_words(words | {INSTANT if self.is_computed(node) else ""}, kinds)

    def inlined_with_times(self, where: Node) -> Iterator[str]:
        """The SQL functions whose strings the planner may read, which is before any setting can be swapped."""
        todo = [function for call in nodes(where, "FuncCall") for function in self._overloads(call)]
        seen: set[int] = set()
        while routines := [r for r in self._routines(todo) if r.oid not in seen]:
            seen.update(routine.oid for routine in routines)
            inlined = [routine for routine in routines if routine.path is None and "begin" not in routine.bare]
            yield from (routine.name for routine in inlined if routine.has_local_time)
            names = (Name(None, word) for routine in inlined for word in (*routine.bare, *routine.qualified))
            todo = [function for name in names for function in self._catalog.overloads(name, self._catalog.any_path)]

    def _routines(self, functions: list[Function]) -> list[Routine]:
        oids = {function.oid for function in functions if function.oid >= FIRST_USER_OID}
        return [routine for routine in self._catalog.defined.routines if routine.oid in oids] if oids else []

    def _by_words(self, words: set[str], kinds: set[str]) -> list[str]:
        both, makes_text = words | kinds, any(map(_TO_TEXT.fullmatch, words))
        needs = [
            (defaults.TIME, any(map(_TIME.fullmatch, both))),
            (defaults.LOCALE, any(map(_LOCALE.fullmatch, both))),
            (defaults.XML, any("xml" in word for word in both)),
            (("extra_float_digits",), makes_text and any("float" in word for word in both)),
            (("bytea_output",), makes_text and any("bytea" in word or word.startswith("sha") for word in both)),
            (("quote_all_identifiers",), words & {"quote_ident", "format", "regclass"}),
            (("default_text_search_config",), any(map(_TEXT_SEARCH.fullmatch, words))),
            (
                tuple(defaults.TRIGRAMS),
                has_trigrams(self._catalog) and words & {"%", "<%", "%>", "<<%", "%>>", "show_limit"},
            ),
        ]
        return [name for names, is_needed in needs if is_needed for name in names]

    def _of_columns(self, tables: list[Relation], names: set[str] | None) -> set[str]:
        """A table's own name stands for its whole row."""
        return {
            self._base(column.type)
            for table in tables
            for column in table.columns
            if names is None or column.name in names or (table.name in names and tables is self._tables)
        }

    def _of_call(self, call: Node) -> str | None:
        name, arguments = strings(call["funcname"])[-1], call.get("args", [])
        last = self.of(arguments[-1]) if arguments else None
        if name == "date_trunc" and len(arguments) == 2:
            return INSTANT if last == "date" else last
        if name == "timezone" and len(arguments) == 2:
            return {INSTANT: "timestamp", "timestamp": INSTANT}.get(last or "")
        if name in ("min", "max") or (name in ("lower", "upper") and last in ("text", "varchar")):
            return last
        returned = _only({self._base(function.returns) for function in self._overloads(call)})
        return None if returned and returned.startswith("any") else returned

    def _overloads(self, call: Node) -> list[Function]:
        found = self._catalog.overloads(Name.of(strings(call["funcname"])), self._catalog.any_path)
        return [f for f in found if f.fewest_arguments <= len(call.get("args", ())) <= f.most_arguments]

    def _named(self, type_name: Node) -> str | None:
        kind = self._catalog.type(Name.of(strings(type_name["names"])), self._catalog.any_path)
        return kind and "_" * ("arrayBounds" in type_name) + self._base(kind.oid)

    def _base(self, oid: int) -> str:
        return self._catalog.base_type(oid).name


def _only(kinds: set[str] | set[str | None]) -> str | None:
    return next(iter(kinds)) if len(kinds) == 1 else None


def _walk(tree: Any, skip: tuple[str, ...]) -> Iterator[tuple[str, Node]]:
    """No setting changes whether a column is NULL."""
    for each in tree if isinstance(tree, list) else ():
        yield from _walk(each, skip)
    for key, child in tree.items() if isinstance(tree, dict) else ():
        if key not in skip and not (key == "NullTest" and "ColumnRef" in child["arg"]):
            if isinstance(child, dict):
                yield key, child
            is_exists = key == "SubLink" and child["subLinkType"] == "EXISTS_SUBLINK"
            yield from _walk(_without_outputs(child["subselect"]["SelectStmt"]) if is_exists else child, skip)


def _without_outputs(select: Node) -> Node:
    """EXISTS ignores them, unless a grouping can refer to them."""
    return select if "groupClause" in select else {key: each for key, each in select.items() if key != "targetList"}
