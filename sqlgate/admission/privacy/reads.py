"""Joins a relation to its filter, or puts a subquery in its place, so that expressions see only what the agent may."""

from collections.abc import Collection, Iterator
from typing import Final

from sqlgate.admission.pins import full_name
from sqlgate.admission.privacy.barriers import Barrier, comparable_columns
from sqlgate.admission.privacy.guard import Guard, unsafe
from sqlgate.admission.privacy.index_order import IndexOrder
from sqlgate.catalog.model import Catalog, Column
from sqlgate.errors import Refusal
from sqlgate.sql.columns import SYSTEM_COLUMNS, columns_named, mentions_in
from sqlgate.sql.facts import Facts, RelationUse
from sqlgate.sql.grammar import Node, quote_name, strings
from sqlgate.sql.leakproof import ColumnFinder, Pieces, safe_copies
from sqlgate.sql.rewrite import Edit
from sqlgate.sql.source import CLOSE, COMMA, OPEN, Source, nodes
from sqlgate.sql.walk import from_items, returned

_CANNOT_BE_GROUPED: Final = frozenset({"json", "xml", "jsonpath", "anyarray"})
_PLAIN_SAMPLE: Final = frozenset({OPEN, CLOSE, COMMA, "ICONST", "FCONST", "SCONST", "PARAM", "REPEATABLE"})


def select_list(guard: Guard, catalog: Catalog, names: list[str], opaque: Collection[str] = ()) -> str:
    """The planner finds neither an index nor statistics for an `opaque` column."""

    def shown(column: Column) -> str:
        name = quote_name(column.name)
        if column.name in guard.masks:
            return f"{guard.masks[column.name]} AS {name}"
        return f"COALESCE({name}) AS {name}" if column.name in opaque else name

    columns = {column.name: column for column in guard.relation.columns}
    return ", ".join(shown(columns[name]) if name in columns else quote_name(name) for name in names)


def safe_columns(use: RelationUse, guard: Guard, catalog: Catalog, *, alone: bool) -> ColumnFinder:
    """`alone`: no other FROM item could have a column of the same name."""
    safe = comparable_columns(guard, catalog)

    def find(parts: list[str]) -> str | None:
        is_own = parts[:-1] == [use.alias] or (len(parts) == 1 and alone)
        return quote_name(use.alias, parts[-1]) if is_own and parts[-1] in safe else None

    return find


class Substitution:
    def __init__(
        self,
        use: RelationUse,
        guard: Guard,
        catalog: Catalog,
        source: Source,
        facts: Facts,
        order: IndexOrder,
        barrier: Barrier,
        *,
        needs_masks: bool,
    ) -> None:
        self._order, self._is_fenced, self._needs_masks = order, barrier.is_fenced, needs_masks
        # Only these can make an operator fail, or quote them.
        quotable = (c.name for c in guard.relation.columns if catalog.base_type(c.type).category in "SUAC")
        self._opaque = {*order.unindexed, *barrier.opaque.intersection(quotable)}
        self._use, self._guard, self._catalog = use, guard, catalog
        self._source, self._facts = source, facts
        self._select = use.statement or {}
        self._through_text: dict[str, str] = {}
        """For a column that is grouped by its text, the SQL that gives its value."""

    def edits(self) -> Iterator[Edit]:
        source, use = self._source, self._use
        first, after = source.relation(use.node)
        if self._select.get("relation") is use.node:
            yield self._copy(first, after)
            return
        if self._stays_in_place(first, after):
            yield from self._joined_to_conditions(first, after)
            return
        system: list[str] = []
        if self._guard.relation.kind != "v" and any(name in SYSTEM_COLUMNS for _, name in self._facts.mentions):
            system = sorted(columns_named(mentions_in(self._select), {use.alias}, ()) & SYSTEM_COLUMNS)
        sample: Pieces = []
        if edit := self._sample(after):
            yield edit
            sample = [" ", source.span(source.at(edit.start), source.at(edit.end))]
        subquery = self._subquery([*self._guard.shown, *system], not use.node.get("inh"), sample)
        if "alias" not in use.node:
            subquery.append(f" AS {quote_name(use.alias)}")
        if source.name(first - 1) == "TABLE":
            listed = ", ".join(map(quote_name, self._guard.shown))
            first, subquery, system = first - 1, [f"SELECT {listed} FROM ", *subquery], []
        yield Edit(*source.span(first, after), subquery)
        if "groupClause" in self._select:
            read = columns_named(self._facts.mentions, {use.alias}, self._guard.shown)
            yield from self._complete_grouping(read - SYSTEM_COLUMNS, system)
        if system or self._through_text:
            yield from self._expand_stars(has_system_columns=bool(system))

    def _after_alias(self, after: int) -> int:
        source = self._source
        if "alias" in self._use.node:
            after = source.after_word(after + (source.name(after) == "AS"))
            after = source.after_group(after) if source.name(after) == OPEN else after
        return after

    def _stays_in_place(self, first: int, after: int) -> bool:
        """A table that only loses rows keeps its key, its row type and its system columns."""
        relation, is_renamed = self._guard.relation, "colnames" in self._use.node.get("alias", {})
        names_system = any(name in SYSTEM_COLUMNS for qualifier, name in self._facts.mentions if not qualifier)
        if is_renamed or names_system or self._sample(after) or self._source.name(first - 1) == "TABLE":
            return False
        if relation.is_system:  # its `aclitem` columns could not be sorted for grouping
            return relation.kind == "r" and "groupClause" in self._select and not self._guard.private
        needs_subquery = self._needs_masks or self._is_fenced or self._opaque or any(self._order)
        return relation.kind in "rpm" and bool(self._guard.conditions) and not needs_subquery

    def _joined_to_conditions(self, first: int, after: int) -> Iterator[Edit]:
        source, use = self._source, self._use
        table = "ONLY " * (not use.node.get("inh")) + full_name(self._guard.relation, self._catalog)
        nothing = f'(SELECT) AS "sqlgate.{first}"'
        joined = f"({table} AS {quote_name(use.alias)} JOIN {nothing} ON {self._guard.condition(use.alias)})"
        yield Edit(*source.span(first, self._after_alias(after)), [joined])

    def _subquery(self, columns: list[str], only: bool, sample: Pieces) -> Pieces:
        guard, alias = self._guard, self._use.alias
        table = f"({guard.query}\n)" if guard.query else "ONLY " * only + full_name(guard.relation, self._catalog)
        listed = select_list(guard, self._catalog, columns, self._opaque)
        pieces: Pieces = [f"(SELECT {listed} FROM {table} AS {quote_name(alias)}", *sample]
        conditions = [guard.condition(alias)] if guard.conditions else []
        if self._order.visits_table:  # true of every row, but no index can tell
            conditions.append(f"{quote_name(alias)}.ctid OPERATOR(pg_catalog.<>) '(0,0)'::pg_catalog.tid")
        if conditions:
            pieces.append(f" WHERE {' AND '.join(conditions)}")
        if self._is_fenced:
            pieces += self._safe_conditions()
        if self._order.sorts:
            pieces.append(f" ORDER BY {quote_name(alias)}.tableoid, {quote_name(alias)}.ctid")
        return [*pieces, " OFFSET 0" * self._is_fenced + ")"]

    def _safe_conditions(self) -> Pieces:
        """Each rejects a row of NULLs too, so applying it early changes no outer join's answer."""
        select, use = self._select, self._use
        listed = select.get("fromClause") or select.get("usingClause") or []
        items = [node for _, node in from_items(listed)]
        joins = [item["JoinExpr"] for items in self._facts.aliases.values() for item in items if "JoinExpr" in item]
        if "colnames" in use.node.get("alias", {}) or any("alias" in join for join in joins):
            return []
        merges = any(join.get("isNatural") or "usingClause" in join for join in joins)
        own = safe_columns(use, self._guard, self._catalog, alone=len(items) == 1 or not merges)
        types = comparable_columns(self._guard, self._catalog)
        return safe_copies(select.get("whereClause"), self._source, own, lambda _: None, types) if items else []

    def _copy(self, first: int, after: int) -> Edit:
        relation = self._guard.relation
        stored = [c.name for c in relation.columns if not (c.generated or c.name in self._guard.unlisted)]
        columns = strings(self._select.get("attlist", [])) or stored
        for name in set(columns) - set(relation.column_names):
            message = f'column "{name}" of relation "{relation.name}" does not exist'
            raise Refusal("column.unknown", message, sqlstate="42703")
        if self._source.name(after) == OPEN:
            after = self._source.after_group(after)
        if self._source.name(first - 1) == "BINARY":
            raise unsafe("COPY BINARY", "Write COPY ... TO STDOUT (FORMAT binary).")
        return Edit(*self._source.span(first, after), self._subquery(columns, relation.kind == "r", []))

    def _sample(self, after: int) -> Edit | None:
        """Only a table can be sampled, so the clause moves inside."""
        source, after = self._source, self._after_alias(after)
        if source.name(after) != "TABLESAMPLE":
            return None
        end = source.after_group(source.after_name(after + 1))
        end = source.after_group(end + 1) if source.name(end) == "REPEATABLE" else end
        if any(source.name(index) not in _PLAIN_SAMPLE for index in range(source.after_name(after + 1), end)):
            raise unsafe("TABLESAMPLE with an expression", "Give it a number.")
        return Edit(*source.span(after, end), [])

    def _expand_stars(self, *, has_system_columns: bool) -> Iterator[Edit]:
        """A star must not show the system columns that the subquery has gained, nor a column that is not grouped."""
        use, select = self._use, self._select
        items = select.get("fromClause", [])
        if has_system_columns and mentions_in(returned(select)) & {(None, "*"), (use.alias, "*"), (None, use.alias)}:
            raise unsafe("a star or a whole row in RETURNING beside a system column", "Name the columns.")
        values = [target["ResTarget"]["val"] for target in select.get("targetList", ())]
        stars = [v for v in values if strings(v.get("ColumnRef", {}).get("fields", []))[-1:] == ["*"]]
        others = mentions_in([value for value in values if value not in stars])
        if has_system_columns and others & {(None, use.alias), (use.alias, "*")}:
            raise unsafe("a whole row beside a system column", "Name the columns.")
        for target in select.get("targetList", ()):
            reference = target["ResTarget"]["val"].get("ColumnRef")
            parts = strings(reference["fields"]) if reference else []
            if parts not in (["*"], [use.alias, "*"]):
                continue
            covers_others = parts == ["*"] and (len(items) > 1 or "JoinExpr" in items[0])
            if covers_others or "colnames" in use.node.get("alias", {}):
                beside = "a system column" if has_system_columns else f"GROUP BY the key of {use.name}"
                raise unsafe(f"a star beside {beside}", "Name the columns.")
            first = self._source.at(reference["location"])
            columns = ", ".join(self._through_text.get(name, quote_name(use.alias, name)) for name in self._guard.shown)
            yield Edit(*self._source.span(first, self._source.after_name(first)), [columns])

    def _complete_grouping(self, read: set[str], system: list[str]) -> Iterator[Edit]:
        """Grouping by a primary key lets a query use the table's other columns. A subquery has no key."""
        relation, alias = self._guard.relation, self._use.alias
        key = set(self._catalog.linked_columns("key", relation, relation))
        grouped = {}
        items = self._select.get("groupClause", [])
        in_sets = {m.name for item in items if "GroupingSet" in item for m in mentions_in(item)}
        for item in (inner for outer in items for inner in outer.get("RowExpr", {}).get("args", [outer])):
            parts = strings(self._grouped_column(item).get("fields", []))
            if parts and parts[:-1] in ([], [alias]) and parts[-1] in key:
                grouped[parts[-1]] = next(iter(item.values()))["location"]
        if any(self._guard.masks[name].startswith(("NULL", "'")) for name in key & self._guard.masks.keys()):
            return  # the mask has made the key a constant
        if not key or grouped.keys() != key or "colnames" in self._use.node.get("alias", {}):
            return
        added = [quote_name(alias, name) for name in system]
        for column in (column for column in relation.columns if column.name in read - key - in_sets):
            added.append(quote_name(alias, column.name) + "::pg_catalog.text" * (not self._can_be_grouped(column)))
            if not self._can_be_grouped(column):
                kind = self._catalog.base_type(column.type)
                self._through_text[column.name] = f"({added[-1]}::{quote_name(kind.schema, kind.name)})"
        yield from self._read_through_text()
        if (None, alias) in mentions_in(self._select) and alias not in relation.column_names:
            added += [quote_name(alias)] * all(  # the whole row
                self._can_be_grouped(c) for c in relation.columns if c.name not in self._guard.unlisted
            )
        end = self._source.end_of(self._source.after_name(self._source.at(max(grouped.values()))))
        yield Edit(end, end, [f", {name}" for name in added])

    def _read_through_text(self) -> Iterator[Edit]:
        keys = [item["SortBy"]["node"] for item in self._select.get("sortClause", ())]
        clauses = [self._select.get(name) for name in ("targetList", "havingClause", "windowClause")]
        # A bare sort key may be an output's label.
        for reference in nodes([clauses, [k for k in keys if "ColumnRef" not in k]], "ColumnRef", skip=("subselect",)):
            *qualifier, name = strings(reference["fields"])
            if name in self._through_text and qualifier in ([], [self._use.alias]):
                first = self._source.at(reference["location"])
                yield Edit(*self._source.span(first, self._source.after_name(first)), [self._through_text[name]])

    def _grouped_column(self, item: Node) -> Node:
        """GROUP BY can name an output column by its number or its label."""
        targets = [target["ResTarget"] for target in self._select.get("targetList", ())]
        written = self._facts.constants.text(item) or ""
        number = int(written) if written.isdecimal() and len(written) < 10 else 0
        parts = strings(item.get("ColumnRef", {}).get("fields", []))
        labelled = [t for t in targets if [t.get("name")] == parts and parts[0] not in self._guard.shown]
        first = strings(targets[0]["val"].get("ColumnRef", {}).get("fields", [])) if targets else []
        if first == [self._use.alias, "*"] and 0 < number <= len(names := self._guard.shown):
            return {"fields": [{"String": {"sval": names[number - 1]}}]}
        chosen = targets[number - 1 : number] if number > 0 else labelled
        column: Node = (chosen[0]["val"] if chosen else item).get("ColumnRef", {})
        return column

    def _can_be_grouped(self, column: Column) -> bool:
        kind = self._catalog.base_type(column.type)
        return kind.category != "G" and kind.name.removeprefix("_") not in _CANNOT_BE_GROUPED
