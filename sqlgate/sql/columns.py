"""Which columns of a relation a statement reads and writes: those on which Postgres would demand a privilege.

Postgres's grammar gives the floor: a star or a column's name anywhere in the statement counts as a read.
sqlglot's tree then says which relation each reference means, but only if it accounts for exactly the
relations and column references that Postgres's grammar saw.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Final

from sqlgate.sql.facts import Facts, Mention, Name, RelationUse
from sqlgate.sql.grammar import strings
from sqlgate.sql.resolution import SYSTEM_COLUMNS, Reads, resolve
from sqlgate.sql.scopes import Scopes, TableKey, scopes_of
from sqlgate.sql.source import nodes
from sqlgate.sql.walk import arbiters

__all__ = ["SYSTEM_COLUMNS", "ColumnReads", "columns_named", "columns_written", "mentions_in", "target_names"]

_ROW_NAMES: Final = frozenset({"old", "new", "excluded"})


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


def columns_written(use: RelationUse, columns: Collection[str]) -> set[str]:
    """Those that INSERT, UPDATE, MERGE or COPY assigns. Without a column list, an insert assigns them all."""
    statement = use.statement or {}
    if _is_copied(use):
        return set(strings(statement.get("attlist", [])) or columns) if statement.get("is_from") else set()
    if not use.is_target:
        return set()
    assignments = [statement.get("targetList", []), statement.get("onConflictClause", {}).get("targetList", [])]
    inserts = [statement.get("cols")] if "insert" in use.operations and "mergeWhenClauses" not in statement else []
    for clause in (item["MergeWhenClause"] for item in statement.get("mergeWhenClauses", ())):
        (inserts if clause["commandType"] == "CMD_INSERT" else assignments).append(clause.get("targetList", []))
    if not all(inserts):
        return set(columns)
    return {target["ResTarget"]["name"] for targets in assignments + inserts for target in targets}


def _is_copied(use: RelationUse) -> bool:
    """It is the table of `COPY table`."""
    return not use.is_target and (use.statement or {}).get("relation") is use.node


class ColumnReads:
    def __init__(self, sql: bytes, facts: Facts) -> None:
        self._sql, self._facts = sql, facts
        self._resolved_alone: dict[Name, Reads] = {}

    @cached_property
    def scopes(self) -> Scopes | None:
        """From the one sqlglot pass. None where the floor is the answer."""
        return scopes_of(self._sql, self._facts)

    def possibly(self, use: RelationUse, columns: Collection[str], guarded: Collection[str]) -> set[str]:
        """Those of the guarded columns that this use of the relation reads, on the floor."""
        if self._by_position(use):
            return set(guarded)
        if use.is_target:
            return columns_named(use.mentions, target_names(use), columns).intersection(guarded)
        # Only the references that can matter, so that many relations and many references do not multiply.
        bare = self._names_by_qualifier[None].intersection((*columns, *SYSTEM_COLUMNS, use.alias, "*"))
        mentions = [Mention(None, name) for name in bare]
        qualified = self._names_by_qualifier[use.alias]
        known = qualified.intersection((*columns, *SYSTEM_COLUMNS))
        mentions += [Mention(use.alias, name) for name in (known if len(known) == len(qualified) else {*known, "*"})]
        return columns_named(mentions, {use.alias}, columns).intersection(guarded)

    def in_scope(self, use: RelationUse, columns: Collection[str], guarded: Collection[str]) -> set[str]:
        """The same, less those whose every reference means something else, whatever columns other tables have."""
        read = self.possibly(use, columns, guarded)
        if not read or _is_copied(use) or self.scopes is None:
            return read
        if use.name not in self._resolved_alone:
            self._resolved_alone[use.name] = resolve(self.scopes, {use.name: list(columns)})
        return read & _with_arbiters(use, columns, self._resolved_alone[use.name])

    def by_name(
        self, use: RelationUse, columns: Sequence[str], guarded: Collection[str], others: Mapping[Name, Sequence[str]]
    ) -> set[str]:
        """Those of the guarded columns that the statement names. A star and a whole row name none."""
        if _is_copied(use):
            return set(strings((use.statement or {}).get("attlist", []))).intersection(guarded)
        named = (self._names_by_qualifier[None] | self._names_by_qualifier[use.alias]).intersection(guarded)
        if not named or self.scopes is None:
            return named
        return named & resolve(self.scopes, {**others, use.name: columns}, stars=False).get(TableKey.of(use), set())

    def of_each(self, columns: Mapping[Name, Sequence[str]]) -> list[set[str]]:
        """What each of the facts' relations has read from it, given the columns of them all."""
        resolved = resolve(self.scopes, columns) if self.scopes else None
        return [self._read(use, columns[use.name], resolved) for use in self._facts.relations]

    def _read(self, use: RelationUse, columns: Sequence[str], resolved: Reads | None) -> set[str]:
        if use.statement is None:  # LOCK, ANALYZE, or a reference in a schema change
            return set()
        if _is_copied(use):
            return set() if use.statement.get("is_from") else set(strings(use.statement.get("attlist", [])) or columns)
        if resolved is not None:
            return _with_arbiters(use, columns, resolved)
        system = [name for name in SYSTEM_COLUMNS if name in self._names]
        return self.possibly(use, columns, [*columns, *system])

    def _by_position(self, use: RelationUse) -> bool:
        """Column aliases, NATURAL, a named join and COPY reach columns without naming them."""
        by_join = not use.is_target and self._joins_by_position
        return by_join or _is_copied(use) or "colnames" in use.node.get("alias", {})

    @cached_property
    def _joins_by_position(self) -> bool:
        joins = (item["JoinExpr"] for items in self._facts.aliases.values() for item in items if "JoinExpr" in item)
        return any(join.get("isNatural") or "alias" in join for join in joins)

    @cached_property
    def _names_by_qualifier(self) -> dict[str | None, set[str]]:
        found: dict[str | None, set[str]] = defaultdict(set)
        for qualifier, name in self._facts.mentions:
            found[qualifier].add(name)
        return found

    @cached_property
    def _names(self) -> set[str]:
        return {name for _, name in self._facts.mentions}


def _with_arbiters(use: RelationUse, columns: Collection[str], resolved: Reads) -> set[str]:
    """ON CONFLICT reads the columns that it lists, and a constraint that it names may be on any."""
    read = resolved.get(TableKey.of(use), set())
    if not use.is_target or use.statement is None:
        return read
    if "conname" in use.statement.get("onConflictClause", {}).get("infer", {}):
        return read.union(columns)
    return read | {name for _, name in arbiters(use.statement)}
