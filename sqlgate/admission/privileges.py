"""Makes `has_table_privilege` and its kin answer false for what the policy denies.

Postgres still answers first, so its errors and its NULLs stay. A question about another role is left to it.
In the SQL here, `f` is a row of the call's arguments, and `p.word` is one of the privileges that it lists.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Final

from sqlgate.admission import builtins
from sqlgate.admission.calls import JUDGED_BY_ARGUMENT
from sqlgate.admission.permissions import Permissions
from sqlgate.admission.pins import Pins, in_ascii
from sqlgate.admission.privacy.lookups import around_subquery
from sqlgate.admission.rights import COLUMN_OPERATIONS, allowed_columns, operations_on
from sqlgate.catalog.model import FIRST_USER_OID, TEMP
from sqlgate.sql.facts import Call, Facts
from sqlgate.sql.grammar import quote_text
from sqlgate.sql.rewrite import Edit

_EQUALS: Final = "OPERATOR(pg_catalog.=)"
_ARGUMENTS: Final = {
    **{f"has_{kind}_privilege": ("object", "asked") for kind in ("table", "any_column", "sequence")},
    **{f"has_{kind}_privilege": ("object", "asked") for kind in ("function", "schema", "database")},
    "has_column_privilege": ("object", "part", "asked"),
}
_ON_TABLES: Final = {name.upper(): {name} for name in ("select", "insert", "update", "delete", "truncate")}
_ON_SEQUENCES: Final = {"SELECT": {"select"}, "USAGE": {"insert", "alter"}, "UPDATE": {"alter"}}
_RELATION: Final = "f.object::pg_catalog.regclass::pg_catalog.oid"
_IS_THIS_ROLE: Final = (
    "EXISTS (SELECT FROM pg_catalog.pg_roles r"
    f" WHERE r.rolname {_EQUALS} ANY (ARRAY[current_user, session_user]) AND f.who::pg_catalog.text {_EQUALS} ANY"
    " (ARRAY[r.rolname::pg_catalog.text, r.oid::pg_catalog.text, r.oid::pg_catalog.regrole::pg_catalog.text]))"
)


def _among(value: str, oids: Iterable[int]) -> str:
    return f"{value} {_EQUALS} ANY ('{{{','.join(map(str, sorted(oids)))}}}'::pg_catalog.oid[])"


def _is(word: str) -> str:
    return f"p.word {_EQUALS} '{word}'"


class PrivilegeCalls:
    def __init__(self, permissions: Permissions, facts: Facts, pins: Pins) -> None:
        self._permissions, self._catalog, self._facts, self._pins = permissions, permissions.catalog, facts, pins

    def edits(self) -> Iterator[Edit]:
        catalog, change = self._catalog, self._facts.schema_change
        if change and not change.runs_query:  # it stores its expression, which must stay as it was written
            return
        for call in self._facts.calls:
            if (names := _ARGUMENTS.get(call.name.name)) and len(call.arguments) - len(names) in (0, 1):
                overloads = catalog.overloads(call.name, catalog.any_path)
                if overloads and all(function.oid < FIRST_USER_OID for function in overloads):
                    yield from self._instead(call, ("who", *names)[-len(call.arguments) :])

    def _instead(self, call: Call, names: tuple[str, ...]) -> Iterator[Edit]:
        function, source = call.name.name, self._pins.source
        opening, *commas, closing = (source.tokens[at] for at in source.delimiters(call.position))
        allowed = self._allowed(function)
        allowed = f"NOT {_IS_THIS_ROLE} OR {allowed}" if "who" in names else allowed
        held = f"pg_catalog.{function}({', '.join(f'f.{name}' for name in names[:-1])}, w)"
        words = "pg_catalog.unnest(pg_catalog.string_to_array(f.asked, ','))"
        each = f'SELECT {held}, pg_catalog.upper(pg_catalog.btrim(w) COLLATE pg_catalog."C") FROM {words} AS w'
        answer = f"pg_catalog.bool_or(CASE WHEN p.held THEN {allowed} ELSE p.held END)"
        before, after = around_subquery(function, call.position, self._facts)
        value = f"(SELECT {answer} FROM ({each}) AS p (held, word)) AS {function}"
        yield Edit(call.position, opening.end, [f"{before}(SELECT {value} FROM (SELECT ("])
        yield from (Edit(comma.start, comma.end, ["), ("]) for comma in commas)
        yield Edit(closing.start, closing.end, [f")) AS f ({', '.join(names)})){after}"])

    def _allowed(self, function: str) -> str:
        """Never true WITH GRANT OPTION, as no agent may grant."""
        permissions, agent = self._permissions, self._permissions.agent
        creatable = [pattern for pattern, operations in agent.rights.items() if "create" in operations]
        if function == "has_function_privilege":
            denied = (
                each.oid
                for each in self._catalog.functions.values()
                if not (permissions.may_call(each) or (each.oid < FIRST_USER_OID and each.name in JUDGED_BY_ARGUMENT))
            )
            return f"{_is('EXECUTE')} AND NOT {_among('f.object::pg_catalog.regprocedure::pg_catalog.oid', denied)}"
        if function == "has_database_privilege":
            has_temp = any(pattern.matches(TEMP, pattern.name) for pattern in creatable)
            return " OR ".join(map(_is, ["CONNECT", *["TEMP", "TEMPORARY"] * has_temp]))
        if function == "has_schema_privilege":
            schemas = (s for s in self._catalog.defined.schemas if any(p.matches(s, p.name) for p in creatable))
            spellings = (
                "n.nspname::pg_catalog.text, n.oid::pg_catalog.text, n.oid::pg_catalog.regnamespace::pg_catalog.text"
            )
            return (
                f"{_is('USAGE')} OR {_is('CREATE')} AND EXISTS (SELECT FROM pg_catalog.pg_namespace n"
                f" WHERE n.nspname {_EQUALS} ANY ({self._texts(schemas)})"
                f" AND f.object::pg_catalog.text {_EQUALS} ANY (ARRAY[{spellings}]))"
            )
        on_relation = self._on_relations(of_sequences=function == "has_sequence_privilege")
        return f"({on_relation}) AND NOT {self._denied_column()}" if function == "has_column_privilege" else on_relation

    def _on_relations(self, *, of_sequences: bool) -> str:
        permissions, catalog = self._permissions, self._catalog
        may_refer = any(operations & {"create", "alter"} for operations in permissions.agent.rights.values())
        holders: dict[str, list[int]] = defaultdict(list)
        for relation in catalog.defined.relations:
            operations = operations_on(permissions, catalog.relations[relation.oid])
            for word, enough in (_ON_SEQUENCES if of_sequences else _ON_TABLES).items():
                holders[word] += [relation.oid] * bool(operations & enough)
            if may_refer and "select" in operations and relation.oid not in permissions.guards:
                holders["REFERENCES"].append(relation.oid)
        secret = (relation.oid for relation in catalog.built_in.relations if builtins.is_secret(relation))
        is_open = f"{_RELATION} OPERATOR(pg_catalog.<) '{FIRST_USER_OID}' AND NOT {_among(_RELATION, secret)}"
        tests = [f"{_is(word)} AND {_among(_RELATION, oids)}" for word, oids in holders.items() if oids]
        return " OR ".join([f"{_is('SELECT')} AND {is_open}", *tests])

    def _denied_column(self) -> str:
        """A column is given by its name or by its number."""
        permissions, denied = self._permissions, list[str]()
        views = self._catalog.marked("source") & self._catalog.relations.keys()
        for oid in sorted({*permissions.guards, *permissions.insertable, *permissions.updatable, *views}):
            relation = self._catalog.relations[oid]
            for operation in COLUMN_OPERATIONS if permissions.on(relation) else ():
                allowed, start = set(allowed_columns(permissions, relation, operation)), f"{operation.upper()} {oid}"
                for column in (column for column in relation.columns if column.name not in allowed):
                    denied += f"{start} t {column.number}", f"{start} f {column.name}"
        is_number = f"pg_catalog.pg_typeof(f.part)::pg_catalog.text {_EQUALS} 'smallint'"
        return (
            f"pg_catalog.concat_ws(' ', p.word, {_RELATION}, {is_number}, f.part) {_EQUALS} ANY ({self._texts(denied)})"
        )

    def _texts(self, texts: Iterable[str]) -> str:
        return f"ARRAY[{', '.join(in_ascii(quote_text(text), self._catalog) for text in texts)}]::pg_catalog.text[]"
