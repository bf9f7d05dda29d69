"""Where the owner's triggers and rules can copy a hidden column, out of the reach of its mask.

The catalog keeps only the names in a function, so the code is read here, and kept nowhere.
"""

import asyncio
import contextlib
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache, partial
from typing import Final, NamedTuple

import msgspec

from sqlgate.admission.permissions import Permissions
from sqlgate.catalog import trigger_code
from sqlgate.catalog.document import decode_json
from sqlgate.catalog.model import FIRST_USER_OID, Catalog, Relation
from sqlgate.catalog.reader import CatalogReader
from sqlgate.catalog.trigger_code import Words, Write
from sqlgate.policy.model import Policy
from sqlgate.wire.conninfo import Upstream

_QUERY: Final = f"""SELECT convert_to(json_build_object(
    'triggers', ARRAY(SELECT json_build_object('name', 'trigger ' || tgname, 'table', tgrelid::int8,
            'function', tgfoid::int8, 'arguments', string_to_array(encode(tgargs, 'escape'), chr(92) || '000'),
            'rows', array_remove(ARRAY[tgoldtable, tgnewtable], NULL), 'text', '')
        FROM pg_trigger WHERE NOT tgisinternal AND tgenabled <> 'D' AND tgfoid >= {FIRST_USER_OID}
        UNION ALL SELECT json_build_object('name', 'rule ' || rulename, 'table', ev_class::int8,
            'text', substring(pg_get_ruledef(oid) FROM ' DO +(?:INSTEAD)?(.*)'))
        FROM pg_rewrite WHERE ev_class >= {FIRST_USER_OID} AND ev_type <> '1' AND ev_enabled <> 'D'),
    'bodies', (SELECT coalesce(json_object_agg(p.oid, coalesce(pg_get_function_sqlbody(p.oid), prosrc)), '{{}}')
        FROM pg_proc p JOIN pg_language l ON l.oid = prolang
        WHERE p.oid >= {FIRST_USER_OID} AND lanname NOT IN ('c', 'internal')),
    'opaque', ARRAY(SELECT p.oid::int8 FROM pg_proc p JOIN pg_language l ON l.oid = prolang
        WHERE p.oid IN (SELECT tgfoid FROM pg_trigger) AND lanname <> 'plpgsql')
    )::text, CASE getdatabaseencoding() WHEN 'SQL_ASCII' THEN 'SQL_ASCII' ELSE 'UTF8' END)"""
_ROWS: Final = ("new", "old")
_LOG: Final = re.compile(r"audit|histor|archive|journal|(^|_)(logs?|logged|changes|versions)($|_)")
_DEEPEST_CALL: Final = 50
_statements: Final = cache(trigger_code.statements)

HiddenIn = Callable[[Relation], Collection[str]]


class Trigger(msgspec.Struct):
    """Or a rule, which has text and no function."""

    name: str
    table: int
    text: str
    function: int = 0
    arguments: list[str] = []
    rows: list[str] = []
    """The names of its transition tables."""


class Code(msgspec.Struct):
    triggers: list[Trigger]
    bodies: dict[int, str]
    opaque: set[int]
    """Trigger functions in another language, which are taken to use the whole row."""


class Copy(NamedTuple):
    target: Relation
    column: str | None
    """None for any."""
    is_insert: bool
    cause: str
    """From which column, and by what."""


def read_code(upstream: Upstream) -> Code:
    async def read() -> Code:
        with contextlib.closing(CatalogReader(upstream)) as reader:
            ((document,),) = await reader.connection.fetch(_QUERY)
        return decode_json(document or b"", Code)

    return asyncio.run(read())


def copies(catalog: Catalog, code: Code, hidden: HiddenIn) -> Iterator[Copy]:
    """Those that end in a column which is not hidden itself."""
    for trigger in code.triggers:
        if table := catalog.relations.get(trigger.table):
            for copy in _Run(catalog, code, hidden, trigger, table).copies():
                filled = copy.target.column_names if copy.column is None else [copy.column]
                if set(filled).intersection(copy.target.column_names).difference(hidden(copy.target)):
                    yield copy


def published_copies(policy: Policy, catalog: Catalog, code: Code) -> Iterator[str]:
    """For `policy check`. The policy must fit the schema."""
    for name, agent in policy.agents.items():
        permissions = Permissions(agent, catalog)
        if not permissions.guards:
            continue
        granted = (relation for relation in catalog.defined.relations if "select" in permissions.on(relation))
        readable = {other.oid for relation in granted for other in catalog.reachable(relation, "source", "child")}
        found = copies(catalog, code, partial(_masked, permissions))
        for place, cause in {_place(copy): copy.cause for copy in found if copy.target.oid in readable}.items():
            yield f"agents.{name} may read {place}, which may be filled {cause}: mask it, or leave its table out"


def _masked(permissions: Permissions, table: Relation) -> Collection[str]:
    guard = permissions.guards.get(table.oid)
    return guard.masks if guard else ()


def _place(copy: Copy) -> str:
    return ".".join(filter(None, (copy.target.full_name, copy.column)))


class _Run:
    """Follows hidden values through one trigger: into variables, into the functions that it calls, and into tables."""

    def __init__(self, catalog: Catalog, code: Code, hidden: HiddenIn, trigger: Trigger, table: Relation) -> None:
        self._catalog, self._code, self._hidden, self._trigger, self._table = catalog, code, hidden, trigger, table
        self._writes: list[tuple[Write, Words, str]] = []
        self._returns: dict[tuple[int, str], str] = {}
        self._depth = 0
        self._put_off: list[tuple[int, str]] = []
        """Calls that lie too deep to follow by recursion."""

    def copies(self) -> Iterator[Copy]:
        trigger = self._trigger
        source = self._code.bodies.get(trigger.function, trigger.text)
        whole = self._whole_row(self._table) if trigger.function in self._code.opaque else ""
        self._follow(source, whole)
        while self._put_off:
            self._call(*self._put_off.pop())
        if whole:  # as temporal_tables does, which is told its history table
            self._writes += [(Write(name.split("."), None, (), True), (), whole) for name in trigger.arguments if name]
        for write, words, origin in self._writes:
            cause = f"from {origin} by {trigger.name} on {self._table.full_name}"
            for target in self._targets(write, words):
                for table in self._catalog.reachable(target, "source") if target.kind == "v" else [target]:
                    yield Copy(table, write.column if table is target else None, write.is_insert, cause)

    def _follow(self, source: str, given: str) -> str:
        """`given` is what its arguments may hold. Returns what it may return."""
        statements, variables = _statements(source), dict[str, str]()
        known = -1
        while known < len(variables):  # a loop can use a variable before the line that sets it
            known = len(variables)
            for words in statements:
                for name, value in trigger_code.assigned(words):
                    if name and name[0] not in _ROWS and (origin := self._origin(value, variables)):
                        variables.setdefault(name[0], origin)
        everything = [word for words in statements for word in words]
        returned = given
        for words in statements:
            for write in trigger_code.writes(words):
                if origin := given or self._origin(write.value, variables):
                    self._writes.append((write, everything, origin))
            origin = given or self._origin(words, variables)
            if words[0] in ("return", "select", "with"):
                returned = returned or origin
            for oid in self._called(words) if origin else ():
                self._call(oid, origin)
        return returned

    def _called(self, words: Words) -> list[int]:
        names = (word for at, word in enumerate(words) if words[at + 1 : at + 2] == ["("])
        routines = (routine for name in names for routine in self._catalog.routines_known_as(name))
        return [routine.oid for routine in routines if routine.oid in self._code.bodies]

    def _call(self, oid: int, given: str) -> str:
        if (oid, given) not in self._returns:
            if self._depth == _DEEPEST_CALL:
                self._put_off.append((oid, given))
                return given or self._whole_row(self._table) or "a deeply nested call"
            self._returns[oid, given] = ""  # it may call itself
            self._depth += 1
            self._returns[oid, given] = self._follow(self._code.bodies[oid], given)
            self._depth -= 1
        return self._returns[oid, given]

    def _origin(self, words: Words, variables: dict[str, str]) -> str:
        """A hidden column whose value these words may yield, or an empty string."""
        return next(filter(None, self._origins(words, variables)), "")

    def _origins(self, words: Words, variables: dict[str, str]) -> Iterator[str]:
        table, padded = self._table, ["", "", *words, "", "", ""]
        for at, word in enumerate(words, 2):
            before, after = padded[at - 1], padded[at + 1 : at + 4]
            if word in _ROWS and before != ".":
                field = after[1] if after[0] == "." else after[2] if after[:2] == [")", "."] else "*"
                if field in self._hidden(table):
                    yield f"{table.full_name}.{field}"
                elif field == "*" and after[0] != "is" and padded[at - 2 : at] != ["distinct", "from"]:
                    yield self._whole_row(table)
            elif word in variables and before != ".":
                yield variables[word]
            elif word in self._trigger.rows:
                yield self._read_from(table, word, words)
            elif before in ("from", "join", "table", "only", ",", ".") and padded[at - 2] not in _ROWS:
                yield from (self._read_from(other, word, words) for other in self._catalog.named(word))
        yield from (self._call(oid, "") for oid in self._called(words))

    def _read_from(self, table: Relation, name: str, words: Words) -> str:
        padded, hidden = ["", "", *words, "", ""], self._hidden(table)
        if named := [c for at, c in enumerate(words) if c in hidden and padded[at] not in _ROWS]:
            return f"{table.full_name}.{named[0]}"
        aliases = {name, *(padded[at + 3 + (padded[at + 3] == "as")] for at, word in enumerate(words) if word == name)}
        for at, word in enumerate(words, 2):
            is_star = word == "*" and padded[at - 1] in ("select", "distinct", "returning", ",", ".")
            is_row = word in aliases and padded[at - 1] in ("(", ",", "select") and padded[at + 1] != "."
            if is_star or word == "table" or (is_row and word.isidentifier()):
                return self._whole_row(table)
        return ""

    def _whole_row(self, table: Relation) -> str:
        return f"{table.full_name}.{min(self._hidden(table))}" if self._hidden(table) else ""

    def _named(self, parts: Sequence[str]) -> list[Relation]:
        found = self._catalog.named(parts[-1]) if parts else ()
        return [r for r in found if r.kind in "rpvf" and not r.is_system and list(parts[-2:-1]) in ([], [r.schema])]

    def _targets(self, write: Write, words: Words) -> list[Relation]:
        if not write.table:
            return [self._table]
        if (named := self._named(write.table)) or "execute" not in words:
            return named
        # A name that is put together as it runs: one that is passed in, one made from the table's, or any log.
        own, strings = self._table, [word[1:] for word in words if word.startswith("'")]
        given = [table for text in (*self._trigger.arguments, *strings) for table in self._named(text.split("."))]
        others = [r for r in self._catalog.defined.relations if r.kind in "rpf" and not r.is_partition and r is not own]
        derived = [other for other in others if own.name in other.name and _is_a_twin(other, own, strings)]
        passed = [table for table in given if table is not own]
        return passed + derived or [other for other in others if _LOG.search(f"{other.schema}_{other.name}")]


def _is_a_twin(other: Relation, table: Relation, strings: list[str]) -> bool:
    affix = other.name.replace(table.name, "", 1)
    return not affix or any(affix in text for text in strings) or set(table.column_names) <= set(other.column_names)
