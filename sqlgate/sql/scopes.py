"""Sorts the column references in sqlglot's tree into scopes, each with the FROM items that Postgres lets it see.

sqlglot finds what belongs to each query. What a clause can see is stated here, since sqlglot's `traverse_scope`
differs from Postgres: it gives a write's target no scope, and shows a join's condition the whole FROM list.

A reference stops at the first scope that can answer it. So an item must never be listed where it is out of
sight, nor be given a column that it may not have: the relation that was really read would be missed.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Final, NamedTuple

from sqlglot import exp
from sqlglot.optimizer.scope import walk_in_scope

from sqlgate.sql.facts import Facts, Name, RelationUse
from sqlgate.sql.grammar import KEYWORDS
from sqlgate.sql.sqlglot_tokens import BETWEEN_NAMES, BETWEEN_PARTS, OPERAND, Reference, parts_in, reference_in
from sqlgate.sql.sqlglot_tree import Unresolved, parsed

MAX_FROM_ITEMS: Final = 300
MAX_JOINED: Final = 64
"""In one FROM list, where each join's scope repeats the items before it."""
_QUERIES: Final = frozenset({exp.Subquery, exp.Select, exp.Union, exp.Intersect, exp.Except})
_WRITES: Final = frozenset({exp.Insert, exp.Update, exp.Delete, exp.Merge})
_AROUND_QUERY: Final = frozenset({"this", "alias", "with_", "order", "limit", "offset", "locks"})
_FUNCTIONS_IN_FROM: Final = frozenset({"RangeFunction", "RangeTableFunc", "JsonTable"})
_OF_PARENTHESES: Final = _AROUND_QUERY | {"joins"}
_NOT_EXPRESSIONS: Final = _AROUND_QUERY | {"expressions", "from_", "joins", "into"}


class TableKey(NamedTuple):
    """How a relation is written. Uses that are written alike share their reads."""

    name: Name
    alias: str
    is_target: bool

    @classmethod
    def of(cls, use: RelationUse) -> "TableKey":
        return cls(use.name, use.alias, use.is_target)


@dataclass(slots=True, eq=False)
class Item:
    """A FROM item, or the result of a query."""

    name: str = ""
    table: TableKey | None = None
    columns: list[str | None] = field(default_factory=list)
    """The names of its first columns, where known. For a table, its column aliases."""
    starred: list["Item"] = field(default_factory=list)
    """It also has all the columns of these."""
    is_complete: bool = False
    """It has no columns but those."""


@dataclass(slots=True, eq=False)
class Scope:
    items: list[Item]
    outer: "Scope | None"
    references: set[Reference] = field(default_factory=set)


@dataclass(slots=True)
class Scopes:
    scopes: list[Scope] = field(default_factory=list)
    """Each comes after its outer one."""
    natural_joins: list[tuple[list[Item], list[Item]]] = field(default_factory=list)
    with_schema: set[tuple[str, str]] = field(default_factory=set)
    """The table and column of each `schema.table.column`, which no nearer item of that name hides."""


Ctes = dict[str, Item]
Result = Callable[[], Item]
"""Works out a query's columns. That is put off, as only those of a FROM item or a CTE have readers."""


def scopes_of(sql: bytes, facts: Facts) -> Scopes | None:
    try:
        return checked_scopes(sql, facts)
    except Exception:  # whatever sqlglot cannot read is judged on the floor
        return None


def checked_scopes(sql: bytes, facts: Facts) -> Scopes:
    """Raises unless sqlglot saw exactly the relations and the references that Postgres's grammar did."""
    mentions = Counter(facts.mentions)
    tables = Counter(TableKey.of(use) for use in facts.relations if use.statement is not None)
    names = {name for mention in mentions for name in mention}
    names.update(facts.aliases, *((table.name.name, table.alias) for table in tables))
    builder = _Builder()
    # Folded into an operand, a function in FROM would be taken for a table.
    can_fold = all(_FUNCTIONS_IN_FROM.isdisjoint(item) for items in facts.aliases.values() for item in items)
    with parsed(sql, names, mentions if can_fold else None) as tree:
        builder.query(tree, None, {})
    if dict(Counter(builder.tables)) != dict(tables):
        raise Unresolved("other relations")
    if dict(Counter(builder.mentions)) != dict(mentions):
        raise Unresolved("other column references")
    return builder.found


def _parts(identifier: exp.Expr) -> list[str]:
    return parts_in(identifier.args["this"])


def _name(node: exp.Expr) -> str:
    return _parts(node if type(node) is exp.Identifier else node.args["this"])[-1]


def _plain_reference(node: exp.Expr) -> list[str]:
    """The parts of its name, if the expression is a column reference and no more."""
    if type(node) is not exp.Column or node.args["this"].args["this"][0] == OPERAND:
        return []
    return _parts(node.args["this"])


def _alias(node: exp.Expr) -> tuple[str, list[str | None]]:
    alias = node.args.get("alias")
    if not alias:
        return "", []
    return _name(alias) if alias.this else "", [_name(column) for column in alias.args.get("columns") or ()]


def _renamed(result: Item, name: str, columns: list[str | None]) -> Item:
    if not columns:
        return Item(name, starred=[result], is_complete=True)
    if result.is_complete and not result.starred:
        return Item(name, columns=columns + result.columns[len(columns) :], is_complete=True)
    return Item(name, columns=columns)


def _output_name(node: exp.Expr) -> str | None:
    """None where that is not certain, and `*` for a star in any form."""
    kind = type(node)
    if kind is exp.Column:
        return parts[-1] if (parts := _plain_reference(node)) else None
    if (kind is not exp.Alias and kind is not exp.Subquery) or not (label := node.args.get("alias")):
        return None
    value = node.args["this"]
    while type(value) is exp.Paren:
        value = value.this
    if (type(value) is exp.Dot and value.is_star) or _plain_reference(value)[-1:] == ["*"]:
        return "*"  # Postgres ignores its label
    name = _name(label)
    # A keyword may be the end of some syntax that sqlglot does not know.
    return None if name in KEYWORDS and not label.args.get("quoted") else name


def _result(outputs: list[exp.Expr], scope: Scope) -> Item:
    result, stars = Item(is_complete=True), set()
    for node in outputs:
        if type(node) is exp.Star:
            stars.add("")
        elif (name := _output_name(node)) == "*":
            stars.add((_plain_reference(node) or ["*", "*"])[-2])
        else:
            result.is_complete &= name is not None
            result.columns.append(name)
    if stars:
        result.starred = [item for item in scope.items if "" in stars or item.name in stars - {"*"}]
        result.is_complete &= stars <= {"", *(item.name for item in scope.items)} - {"*"}
    return result


def _is_wrapped_values(select: exp.Expr) -> bool:
    """sqlglot puts a `SELECT * FROM` of its own before some VALUES."""
    clause = select.args.get("from_")
    return clause is not None and type(clause.this) is exp.Values and clause.this.alias == "_values"


def _has_outside_clauses(subquery: exp.Expr) -> bool:
    """In `EXISTS ((SELECT ...) ORDER BY x)`, sqlglot takes the ORDER BY for an aggregate's."""
    own = any(value for key, value in subquery.args.items() if key not in ("this", "alias"))
    return own or type(subquery.parent) is exp.Order


class _Builder:
    def __init__(self) -> None:
        self.found = Scopes()
        self.tables: list[TableKey] = []
        self.mentions: list[Reference] = []
        self._references: dict[str, Reference] = {}
        """By their text, since most recur."""
        self._items = 0

    def query(self, node: exp.Expr, outer: Scope | None, ctes: Ctes) -> Result:
        """Of a query or a write."""
        around = [node]  # ORDER BY and WITH can stand outside any of a query's parentheses
        while type(node) is exp.Subquery:
            node = node.this
            around.append(node)
        for wrapper in around:
            if wrapper is not node and any(v for k, v in wrapper.args.items() if k not in _OF_PARENTHESES):
                raise Unresolved("clauses outside a query's parentheses")
            if clause := wrapper.args.get("with_"):
                ctes = self._with(clause, outer, ctes)
        if type(node) in _WRITES:
            return self._write(node, outer, ctes)
        if type(node) is exp.Select and not _is_wrapped_values(node):
            scope = self._scope(self._from(node.args.get("from_"), node.args.get("joins"), outer, ctes), outer)
            result = self._outputs(node.expressions, scope, ctes)
            self._clauses(node, _NOT_EXPRESSIONS, scope, ctes)
        elif isinstance(node, exp.SetOperation):
            result = self.query(node.this, outer, ctes)
            self.query(node.expression, outer, ctes)
            scope = self._scope([], outer)
        elif type(node) in (exp.Select, exp.Values):
            values = node if type(node) is exp.Values else node.args["from_"].this
            result, scope = Item, self._scope([], outer)
            self._expressions(values.expressions, scope, ctes)
        else:
            raise Unresolved("not a query")
        for wrapper in around:
            self._order(wrapper, result, scope, ctes)
        return result

    def _order(self, node: exp.Expr, result: Result, scope: Scope, ctes: Ctes) -> None:
        if order := node.args.get("order"):
            outputs = set(result().columns)
            for key in order.expressions:
                parts = _plain_reference(key.this)
                if len(parts) == 1 and parts[0] in outputs:
                    self.mentions.append((None, parts[0]))  # ORDER BY looks among the outputs first
                else:
                    self._expressions(key, scope, ctes)
        for clause in ("limit", "offset"):
            if node.args.get(clause):
                self._expressions(node.args[clause], self._scope([], scope.outer), ctes)

    def _scope(self, items: list[Item], outer: Scope | None) -> Scope:
        scope = Scope(items, outer)
        self.found.scopes.append(scope)
        return scope

    def _with(self, clause: exp.Expr, outer: Scope | None, ctes: Ctes) -> Ctes:
        ctes = dict(ctes)
        recursive = clause.args.get("recursive")
        if recursive:
            ctes.update((name, Item(columns=columns)) for name, columns in map(_alias, clause.expressions))
        for cte in clause.expressions:
            self._count_item()
            name, columns = _alias(cte)
            result = _renamed(self.query(cte.this, outer, ctes)(), name, columns)
            ctes[name] = replace(result, is_complete=False) if recursive else result  # SEARCH and CYCLE add columns
        return ctes

    def _count_item(self) -> None:
        self._items += 1
        if self._items > MAX_FROM_ITEMS:
            raise Unresolved("too many FROM items")

    def _outputs(self, expressions: list[exp.Expr], scope: Scope, ctes: Ctes) -> Result:
        for node in expressions:
            if type(node) is exp.Star:
                self.mentions.append((None, "*"))
                scope.references.add((None, "*"))
            else:
                self._expression(node.args["this"] if type(node) is exp.Alias else node, scope, ctes)
        return partial(_result, expressions, scope)

    def _clauses(self, node: exp.Expr, others: frozenset[str], scope: Scope, ctes: Ctes) -> None:
        for key, clause in node.args.items():
            if clause and key not in others:
                self._expressions(clause, scope, ctes)

    def _expressions(self, nodes: object, scope: Scope, ctes: Ctes, assigned: frozenset[int] = frozenset()) -> None:
        for root in nodes if type(nodes) is list else (nodes,):
            if isinstance(root, exp.Expr):
                self._expression(root, scope, ctes, assigned)

    def _expression(self, root: exp.Expr, scope: Scope, ctes: Ctes, assigned: frozenset[int] = frozenset()) -> None:
        """`assigned` has the ids of column nodes that only name what is written."""
        if type(root) in _QUERIES:
            self.query(root, scope, ctes)
            return
        for node in (root,) if type(root) is exp.Column else walk_in_scope(root):
            if (kind := type(node)) is exp.Column:
                if not assigned or id(node) not in assigned:
                    for text in node.args["this"].args["this"].split(BETWEEN_NAMES):
                        self.mentions.append(reference := self._references.get(text) or self._new_reference(text))
                        scope.references.add(reference)
            elif kind in _QUERIES:
                if kind is not exp.Subquery:
                    self.query(node, scope, ctes)
                elif _has_outside_clauses(node):
                    raise Unresolved("clauses outside a query's parentheses")

    def _new_reference(self, text: str) -> Reference:
        self._references[text] = qualifier, name = reference = reference_in(text)
        if qualifier and text.count(BETWEEN_PARTS) > 1:
            self.found.with_schema.add((qualifier, name))
        return reference

    def _from(
        self, clause: exp.Expr | None, joins: list[exp.Expr] | None, outer: Scope | None, ctes: Ctes
    ) -> list[Item]:
        if clause is None:
            return []
        first = clause.this if type(clause) is exp.From else clause
        return self._joined(first, (first.args.get("joins") or []) + (joins or []), [], outer, ctes)

    def _joined(
        self, first: exp.Expr, joins: list[exp.Expr], earlier: list[Item], outer: Scope | None, ctes: Ctes
    ) -> list[Item]:
        """`earlier` items are in sight only of LATERAL ones. sqlglot lists a comma as a join with no condition."""
        listed: list[Item] = []
        left = self._item(first, earlier, outer, ctes)
        for join in joins:
            if len(earlier) + len(listed) + len(left) >= MAX_JOINED:
                raise Unresolved("too many FROM items")
            on, using = join.args.get("on"), join.args.get("using")
            natural, cross = join.text("method").upper() == "NATURAL", join.text("kind").upper() == "CROSS"
            if (natural or cross) and (on or using):
                raise Unresolved("a condition on the wrong join")
            right = self._joined(join.this, join.this.args.get("joins") or [], earlier + listed + left, outer, ctes)
            if natural:
                self.found.natural_joins.append((left, right))
            elif on:
                self._expressions(on, self._scope(left + right, outer), ctes)
            elif using:
                for side in (self._scope(left, None), self._scope(right, None)):
                    side.references.update((None, _name(column)) for column in using)
                self.mentions += [(None, _name(column)) for column in using]
            elif not cross:
                listed, left = listed + left, []
            left = left + right
        return listed + left

    def _item(self, node: exp.Expr, earlier: list[Item], outer: Scope | None, ctes: Ctes) -> list[Item]:
        self._count_item()
        name, columns = _alias(node)
        inner = node.args.get("this")
        if type(node) is exp.Table and type(inner) is exp.Identifier:
            if node.args.get("sample"):
                self._expressions(node.args["sample"], self._scope([], outer), ctes)
            if len(parts := _parts(inner)) == 1 and parts[0] in ctes:
                return [_renamed(ctes[parts[0]], name or parts[0], columns)]
            return [self._table(parts, name, columns, is_target=False)]
        if type(node) is exp.Subquery and _holds_join(node):
            items = self._joined(node.this, node.this.args.get("joins") or [], earlier, outer, ctes)
            if columns:
                self._scope(items, None).references.add((None, "*"))
                return [Item(name, columns=columns)]
            return [replace(item, name=name) for item in items] if name else items
        if type(node) in (exp.Subquery, exp.Values):
            return [_renamed(self.query(node, outer, ctes)(), name, columns)]
        lateral = self._scope(earlier, outer)
        if type(node) is exp.Lateral and type(inner) is exp.Subquery:
            return [_renamed(self.query(inner, lateral, ctes)(), name, columns)]
        self._clauses(node, frozenset({"alias", "joins"}), lateral, ctes)  # a function
        return [Item(name, columns=columns)]

    def _table(self, parts: list[str], alias: str, columns: list[str | None], *, is_target: bool) -> Item:
        key = TableKey(Name.of(parts), alias or parts[-1], is_target)
        self.tables.append(key)
        return Item(key.alias, key, columns)

    def _write(self, node: exp.Expr, outer: Scope | None, ctes: Ctes) -> Result:
        table = node.this.this if type(node.this) is exp.Schema else node.this
        target = self._table(_parts(table.this), _alias(table)[0], [], is_target=True)
        sources = node.args.get("from_") or node.args.get("using") or []
        others = [
            item
            for source in (sources if isinstance(sources, list) else [sources])
            for item in self._from(source, None, outer, ctes)
        ]
        scope = self._scope([target, *others], outer)
        self._assignments(node.expressions, scope, ctes)
        self._expressions([node.args.get("where"), node.args.get("on")], scope, ctes)
        if type(node) is exp.Insert and node.expression:
            self.query(node.expression, outer, ctes)
        if conflict := node.args.get("conflict"):
            self._conflict(conflict, self._scope([target, replace(target, name="excluded")], outer), ctes)
        for when in node.args["whens"].expressions if type(node) is exp.Merge else ():
            unmatched = [target] if when.args.get("source") else others
            self._when(when, scope if when.args.get("matched") else self._scope(unmatched, outer), ctes)
        if not (returning := node.args.get("returning")):
            return Item
        taken = {item.name for item in scope.items}
        versions = [replace(target, name=name) for name in ("old", "new") if name not in taken]
        return self._outputs(returning.expressions, self._scope(scope.items + versions, outer), ctes)

    def _conflict(self, conflict: exp.Expr, scope: Scope, ctes: Ctes) -> None:
        keys = [key.this if type(key) is exp.Ordered else key for key in conflict.args.get("conflict_keys") or ()]
        # To Postgres's grammar a plain column there is no reference. The caller takes those from its tree.
        self._expressions([key for key in keys if type(key) is not exp.Column], scope, ctes)
        self._assignments(conflict.expressions, scope, ctes)
        self._clauses(conflict, frozenset({"conflict_keys", "expressions"}), scope, ctes)

    def _when(self, when: exp.Expr, scope: Scope, ctes: Ctes) -> None:
        self._expressions(when.args.get("condition"), scope, ctes)
        action = when.args["then"]
        if type(action) is exp.Update:
            self._assignments(action.expressions, scope, ctes)
        elif type(action) is exp.Insert:
            self._expressions(action.expression, scope, ctes)

    def _assignments(self, assignments: list[exp.Expr], scope: Scope, ctes: Ctes) -> None:
        targets = map(_leftmost, assignments)
        columns = (_leftmost(each) for t in targets for each in (t.expressions if type(t) is exp.Tuple else (t,)))
        self._expressions(assignments, scope, ctes, frozenset(map(id, columns)))


def _leftmost(node: exp.Expr) -> exp.Expr:
    while type(node) not in (exp.Column, exp.Tuple):
        node = node.this
    return node


def _holds_join(node: exp.Expr) -> bool:
    """sqlglot has one kind of node for parentheses around a query and around a join."""
    while type(node) is exp.Subquery:
        node = node.this
        if node.args.get("joins") and type(node) is not exp.Select:
            return True
    return False
