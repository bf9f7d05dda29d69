"""Which columns of a relation a statement reads.

Postgres's grammar gives the floor: a star or a column's name anywhere in the statement counts.
sqlglot's scopes then rule out references that cannot see the relation, but only if its tree
accounts for exactly the relations and column references that Postgres's grammar saw.
"""

import logging
from collections import Counter
from collections.abc import Collection, Iterable
from functools import cached_property
from typing import Final

from sqlgate.sql import grammar
from sqlgate.sql.facts import Facts, Mention, Name, RelationUse
from sqlgate.sql.grammar import strings
from sqlgate.sql.shape import COMMENT_TOKENS
from sqlgate.sql.source import nodes

logging.getLogger("sqlglot").disabled = True  # its warnings quote the agent's text

SYSTEM_COLUMNS: Final = frozenset({"tableoid", "ctid", "xmin", "xmax", "cmin", "cmax"})
_ROW_NAMES: Final = frozenset({"old", "new", "excluded"})
_LONGEST_REFINED: Final = 64 << 10


def mentions_in(tree: object) -> set[Mention]:
    return {Mention(*Name.of(strings(reference["fields"]))) for reference in nodes(tree, "ColumnRef")}


def columns_named(mentions: Iterable[Mention], names: Collection[str], columns: Collection[str]) -> set[str]:
    """The columns that these references may read from a relation that goes by one of `names`."""
    read = set()
    for qualifier, name in mentions:
        if qualifier is not None and qualifier not in names:
            continue
        # Under a join, and on a view, a system column's name can mean the row of that name.
        if name in columns or (name in SYSTEM_COLUMNS and (qualifier is not None or name not in names)):
            read.add(name)
        elif name == "*" or qualifier is not None or name in names:
            read.update(columns)  # the whole row; `t.f` passes it to a function
    return read


def target_names(use: RelationUse) -> set[str]:
    """What a writing statement's clauses can call its target."""
    options = (use.statement or {}).get("returningClause", {}).get("options", ())
    return {use.alias, *_ROW_NAMES, *(option["ReturningOption"]["value"] for option in options)}


class ColumnReads:
    def __init__(self, sql: bytes, facts: Facts) -> None:
        self._sql, self._facts = sql, facts

    def possibly(self, use: RelationUse, columns: Collection[str], guarded: Collection[str]) -> set[str]:
        """Those of the guarded columns that this use of the relation reads, on the floor."""
        if self._by_position(use):
            return set(guarded)
        if use.is_target:
            return columns_named(use.mentions, target_names(use), columns).intersection(guarded)
        return columns_named(self._facts.mentions, {use.alias}, columns).intersection(guarded)

    def in_scope(self, use: RelationUse, columns: Collection[str], guarded: Collection[str]) -> set[str]:
        """The same, less those whose every reference is out of the relation's sight."""
        read = self.possibly(use, columns, guarded)
        if read and not self._by_position(use) and self._visible is not None:
            read &= columns_named(self._visible[use.alias], {use.alias}, columns)
        return read

    def _by_position(self, use: RelationUse) -> bool:
        """Column aliases, NATURAL, a named join and COPY reach columns without naming them."""
        items = (item for items in self._facts.aliases.values() for item in items)
        joins = [item["JoinExpr"] for item in items if "JoinExpr" in item]
        if not use.is_target and any(join.get("isNatural") or "alias" in join for join in joins):
            return True
        copied = not use.is_target and (use.statement or {}).get("relation") is use.node
        return copied or "colnames" in use.node.get("alias", {})

    @cached_property
    def _visible(self) -> dict[str, list[Mention]] | None:
        """By table alias, the references in its scope or one nested there."""
        if len(self._sql) > _LONGEST_REFINED or any(use.is_target for use in self._facts.relations):
            return None
        try:
            return _scoped_mentions(_plainly(self._sql), self._facts)
        except Exception:  # whatever sqlglot cannot read is judged on the floor
            return None


def _plainly(sql: bytes) -> str:
    """Postgres's tokens, without the strings, comments and letters that another scanner could read otherwise."""
    tokens = (token for token in grammar.tokens(sql) if token.name not in COMMENT_TOKENS)
    words = (b"''" if name.endswith(("SCONST", "BCONST", "XCONST")) else sql[start:end] for start, end, name in tokens)
    return " ".join(word.decode() if word.startswith(b'"') else word.decode("ascii") for word in words)


def _scoped_mentions(sql: str, facts: Facts) -> dict[str, list[Mention]] | None:
    import sqlglot
    from sqlglot import exp
    from sqlglot.optimizer.normalize_identifiers import normalize_identifiers
    from sqlglot.optimizer.scope import traverse_scope

    tree = normalize_identifiers(sqlglot.parse_one(sql, read="postgres"), dialect="postgres")

    def mentions(select: exp.Expr) -> list[Mention]:
        return [Mention(column.table or None, column.name) for column in select.find_all(exp.Column)]

    def stars(select: exp.Expr) -> list[Mention]:
        items = select.expressions if isinstance(select, exp.Select) else ()
        return [Mention(None, "*") for item in items if isinstance(item, exp.Star)]

    visible: dict[str, list[Mention]] = {}
    tables: Counter[str] = Counter()
    for scope in traverse_scope(tree):
        # A parenthesised SELECT takes its ORDER BY from outside the parentheses.
        outermost = scope.expression
        while isinstance(outermost.parent, exp.Subquery):
            outermost = outermost.parent
        if not isinstance(scope.expression, exp.Select) and scope.tables:
            return None
        for alias, (_, source) in scope.selected_sources.items():
            if isinstance(source, exp.Table) and isinstance(source.this, exp.Identifier):
                tables[alias] += 1
                visible.setdefault(alias, []).extend(mentions(outermost) + stars(scope.expression))
    seen = mentions(tree) + [star for select in tree.find_all(exp.Select) for star in stars(select)]
    agree = Counter(seen) == Counter(facts.mentions) and tables == Counter(u.alias for u in facts.relations)
    return visible if agree else None
