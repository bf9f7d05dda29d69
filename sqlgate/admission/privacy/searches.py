"""Lets a statement find rows by the value of a `searchable` column, which it still cannot read.

The agent's own comparison never meets the stored value. It is switched off, and the gate writes one of its own, with
the type's own operator, where the stored value is in reach.
"""

from collections import defaultdict
from typing import Final

from sqlgate.admission.permissions import Permissions
from sqlgate.admission.pins import Pins
from sqlgate.admission.privacy.barriers import comparable_columns
from sqlgate.admission.privacy.guard import Condition, Guard, unsafe
from sqlgate.admission.privacy.guessing import values_in_array
from sqlgate.admission.privacy.index_order import shares_an_index
from sqlgate.admission.verdict import Guesses
from sqlgate.catalog.model import Relation, SearchPath, Type
from sqlgate.errors import Refusal
from sqlgate.sql.equalities import Equality, equalities, given, spelt
from sqlgate.sql.extents import conjunct_extent
from sqlgate.sql.facts import Facts, Name, RelationUse
from sqlgate.sql.grammar import Node, quote_name, strings
from sqlgate.sql.rewrite import Edit

_EQUALS: Final = "OPERATOR(pg_catalog.=)"
_ALIAS: Final = "\0"  # no statement holds it
_SEARCHED: Final = "sqlgate.searched"
_MAX_SEARCHES: Final = 200  # finding where each one ends takes a parse


class Searches:
    def __init__(
        self,
        permissions: Permissions,
        path: SearchPath,
        facts: Facts,
        pins: Pins,
        relations: list[tuple[RelationUse, Relation]],
    ) -> None:
        self._catalog, self._path, self._facts, self._pins = permissions.catalog, path, facts, pins
        self.edits: list[Edit] = []
        self.guesses: Guesses | None = None
        self.found: dict[int, Equality] = {}
        """By the id of the comparison."""
        self.conditions: dict[int, list[Condition]] = defaultdict(list)
        """For the subquery in a relation's place, by the id of its RangeVar."""
        self.may_follow_hidden_index = False
        for use, relation in relations if permissions.agent.masks else ():
            if (guard := permissions.guards.get(relation.oid)) and guard.searchable:
                for equality in equalities(use, guard.searchable):
                    if id(equality.node) not in self.found:  # or the server will call the name ambiguous
                        self._add(use, guard, equality)

    def _add(self, use: RelationUse, guard: Guard, equality: Equality) -> None:
        name = f"{guard.relation.name}.{equality.column}"
        span = conjunct_extent(self._pins.sql, self._pins.source, equality.node, also_before="OR")
        if span is None or len(self.found) >= _MAX_SEARCHES:
            raise Refusal("mask", f"the search on {name} is too involved", "Write one IN list for the column.")
        condition = self._condition(guard, equality)
        if use.is_target:
            outcome = condition.on(use.alias)
        elif equality.is_required:
            self.conditions[id(use.node)].append(condition)
            outcome = "true"
        else:
            outcome = self._by_key(use, guard, condition, name)
        self.edits += [
            Edit(span.start, span.start, [f" ({outcome} OR false AND "], order=1),
            Edit(span.end, span.end, [") "], order=-2),
        ]
        self.found[id(equality.node)] = equality
        self.guesses = self._guesses_in(equality, name).plus(self.guesses)
        self.may_follow_hidden_index |= shares_an_index(guard, equality.column, self._catalog)

    def _guesses_in(self, equality: Equality, name: str) -> Guesses:
        array = given(equality.array, self._facts.constants) if equality.array else None
        if isinstance(array, int):
            return Guesses(frozenset({name}), 0, (array,))
        return Guesses(frozenset({name}), values_in_array(array.encode()) if array else len(equality.values))

    def _condition(self, guard: Guard, equality: Equality) -> Condition:
        kind = next(self._catalog.base_type(c.type) for c in guard.relation.columns if c.name == equality.column)
        column, values = quote_name(_ALIAS, equality.column), [equality.array] if equality.array else equality.values
        text = " OR ".join(f"{column} {self._test(kind, value, is_array=bool(equality.array))}" for value in values)
        if guard.fenced and equality.column not in guard.stored_under_masks:  # it could fail on a hidden row
            if guard.query:
                raise unsafe(f"a search on the computed column {equality.column}", "Search the view's tables instead.")
            text = f"CASE WHEN {guard.condition(_ALIAS)} THEN {text} END"
        return Condition(tuple(text.split(quote_name(_ALIAS))))

    def _test(self, kind: Type, value: Node, *, is_array: bool) -> str:
        """What follows the column."""
        text, cast = spelt(value, self._facts.constants)
        if written := cast and self._catalog.type(Name.of(strings(cast["names"])), self._path):
            kind = written if written.schema == "pg_catalog" else kind  # citext is compared with text as text
            text += f"::{quote_name(written.schema, written.name)}" + "[]" * ("arrayBounds" in (cast or ()))
        if kind.schema != "pg_catalog":  # an extension's operator takes no other type of string
            text += f"::{quote_name(kind.schema, kind.name)}" + "[]" * is_array
        return f"OPERATOR({quote_name(kind.schema)}.=) {'ANY ' * is_array}({text})"

    def _by_key(self, use: RelationUse, guard: Guard, condition: Condition, name: str) -> str:
        """The subquery in the table's place may lose no row, so another one finds the keys of those that match."""
        table, catalog = guard.relation, self._catalog
        key = catalog.linked_columns("key", table, table)
        is_unique = table.kind == "p" or not (use.node.get("inh") and catalog.linked("child", table))
        if not (key and is_unique and comparable_columns(guard, catalog).keys() >= set(key)):
            message = f"{name} cannot be searched under OR, in ON or in an outer join without a readable primary key"
            raise Refusal("mask", message, "Search it in the WHERE of a subquery, and join that or use UNION ALL.")
        own, found = (", ".join(quote_name(alias, column) for column in key) for alias in (use.alias, _SEARCHED))
        source = "ONLY " * (not use.node.get("inh")) + self._pins.full_name(table)
        keys = f"SELECT {found} FROM {source} AS {quote_name(_SEARCHED)} WHERE {condition.on(_SEARCHED)}"
        # Under OR, only an array lets the key's index serve.
        return f"{own} {_EQUALS} ANY (ARRAY({keys}))" if len(key) == 1 else f"({own}) {_EQUALS} ANY ({keys})"
