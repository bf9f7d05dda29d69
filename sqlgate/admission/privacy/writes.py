"""Guards the target of a writing statement, which no subquery can stand in for."""

from collections.abc import Iterator

from sqlgate.admission.privacy.guard import Guard, fails_with, unsafe
from sqlgate.admission.privacy.reads import safe_columns, select_list
from sqlgate.admission.privacy.target_reads import refuse_unlisted
from sqlgate.catalog.model import Catalog
from sqlgate.errors import Refusal
from sqlgate.sql.columns import SYSTEM_COLUMNS, columns_named, mentions_in, target_names
from sqlgate.sql.facts import Mention, RelationUse
from sqlgate.sql.grammar import Node, quote_name, strings
from sqlgate.sql.leakproof import ColumnFinder, Pieces, safe_copies
from sqlgate.sql.rewrite import Edit
from sqlgate.sql.source import COMMA, STAR, Source, nodes
from sqlgate.sql.walk import returned

OUTSIDE_FILTER = "sqlgate: row outside the filter"
"""A written row that fails its filter makes the server cast this to a number, and so fail."""
CHECKED_ROWS = "sqlgate.checked_rows"
"""A setting in which a write counts its own rows, since it may get no command tag. Each measurement resets it."""
_COUNT_ROW = (
    f"pg_catalog.set_config('{CHECKED_ROWS}', pg_catalog.int8inc(pg_catalog.concat('0',"
    f" pg_catalog.current_setting('{CHECKED_ROWS}', true))::pg_catalog.int8)::pg_catalog.text, true)"
)


class Target:
    def __init__(
        self,
        use: RelationUse,
        guard: Guard,
        catalog: Catalog,
        source: Source,
        joined: ColumnFinder,
        no_masks: str,
        *,
        in_with: bool,
    ) -> None:
        """`no_masks` is a further condition to test on each written row, or empty."""
        self._no_masks, self._in_with = no_masks, in_with
        self._use, self._guard, self._catalog, self._source, self._joined = (use, guard, catalog, source, joined)
        self._statement = use.statement or {}
        self._first = source.relation(use.node)[1]
        self._returning = source.find(self._first, ("RETURNING",))
        self._checks_rows = bool(guard.conditions and use.operations & {"insert", "update"})
        may_lack_tag = in_with or returned(self._statement)  # a row limit can suspend it
        self.counts_rows = bool(guard.conditions and may_lack_tag and guard.relation.kind != "v")
        self.adds_returning = bool(self._checks_rows or self.counts_rows or no_masks) and not returned(self._statement)
        """The statement now returns rows that the agent did not ask for, and must not see."""

    def edits(self) -> Iterator[Edit]:
        if self._no_masks and "mergeWhenClauses" in self._statement:
            raise unsafe("a MERGE that computes a masked column", "Give it constants or parameters, or use UPDATE.")
        if self._guard.conditions:
            yield from self._filter()
        yield from self._guard_returning()

    def _masked_in(self, mentions: set[Mention], names: set[str]) -> set[str]:
        return columns_named(mentions, names, self._guard.possible_columns) & self._guard.private

    def _filter(self) -> Iterator[Edit]:
        statement, source = self._statement, self._source
        if "mergeWhenClauses" in statement:
            raise unsafe("MERGE into a filtered table", "Use INSERT ... ON CONFLICT, UPDATE or DELETE.")
        if not self._use.operations & {"update", "delete"}:
            return
        first, where = self._first, statement.get("whereClause")
        if upsert := statement.get("onConflictClause"):
            first, where = source.find(source.at(upsert["location"]), ("DO",)), upsert.get("whereClause")
        if where and "CurrentOfExpr" in where:
            raise unsafe("WHERE CURRENT OF on a filtered table", "Name the row by its key.")
        condition, end = self._guard.condition(self._use.alias), source.end_of(self._returning)
        if not where:
            yield Edit(end, end, [f" WHERE {condition}"])
            return
        own = safe_columns(self._use, self._guard, self._catalog, alone=True)
        safe: Pieces = [] if upsert else safe_copies(where, source, own, self._joined)
        start = source.tokens[source.find(first, ("WHERE",))].end
        yield Edit(start, start, [f" {condition}", *safe, f" AND CASE WHEN {condition} THEN ("])
        yield Edit(end, end, [") ELSE false END"])

    def _guard_returning(self) -> Iterator[Edit]:
        source, alias = self._source, quote_name(self._use.alias)
        # Naming the row makes the server count for each one, not once.
        check = f"pg_catalog.concat({alias}.ctid, {_COUNT_ROW}) IS NOT NULL" if self.counts_rows else ""
        if self._checks_rows:
            passed, failure = check or "true", fails_with(OUTSIDE_FILTER)
            check = f"CASE WHEN {self._guard.condition(self._use.alias)} THEN {passed} ELSE {failure} END"
        check = " AND ".join(filter(None, (check, self._no_masks)))
        if self.adds_returning:
            end = source.end_of(self._returning)
            yield Edit(end, end, [f" RETURNING {check}"], order=2)
        for item in returned(self._statement):
            first = source.at(item["location"])
            start, end = source.span(first, source.find(first, (COMMA,)))
            if (columns := self._star(item)) is not None:
                values = []
                for name in columns:
                    before, after = self._wrapping({Mention(self._use.alias, name)}, check)
                    values.append(f"{before}{alias}.{quote_name(name)}{after}")
                    check = ""
                yield Edit(start, end, [", ".join(values)])
            elif source.name(source.at(end) - 1) == STAR:  # several columns, which no scalar subquery can hold
                if self._wrapping(mentions_in(item), "") != ("", ""):
                    raise unsafe("this star in RETURNING", "Name the columns.")
            else:
                before, after = self._wrapping(mentions_in(item), check)
                calls = nodes(item, "FuncCall", skip=("SubLink",))
                if before and any("over" in call or "agg_star" in call for call in calls):  # a subquery would allow it
                    raise Refusal(
                        "syntax", "aggregate and window functions are not allowed in RETURNING", sqlstate="42803"
                    )
                yield Edit(start, start, [before])
                yield Edit(end, end, [after])
                check = ""
        if check and not self.adds_returning:
            if self._checks_rows or self._no_masks or self._in_with:
                raise unsafe("RETURNING only stars of other rows", "Return a column of the table too.")
            self.counts_rows = False

    def _star(self, item: Node) -> list[str] | None:
        parts = strings(item["val"].get("ColumnRef", {}).get("fields", []))
        if parts == ["*"] and {"fromClause", "usingClause", "sourceRelation"} & self._statement.keys():
            raise unsafe("RETURNING * with other tables", "Name the columns, or write alias.* for each table.")
        return self._guard.shown if parts[-2:] in (["*"], [self._use.alias, "*"]) else None

    def _wrapping(self, mentions: set[Mention], check: str) -> tuple[str, str]:
        """A scalar subquery keeps its column's name and type, and can put a masked row in front of the real one."""
        use, guard, alias = self._use, self._guard, quote_name(self._use.alias)
        if self._masked_in({m for m in mentions if m.qualifier not in (None, use.alias)}, target_names(use)) or (
            guard.private and any(Mention(None, name) in mentions for name in target_names(use) - {use.alias})
        ):
            raise unsafe("RETURNING a masked column of OLD or NEW", "Return it by its plain name.")
        refuse_unlisted(use, guard, mentions, {use.alias})
        masked = self._masked_in(mentions, {use.alias})
        if denied := masked & guard.denied:
            raise unsafe(f"RETURNING {', '.join(sorted(denied))}", "Name the other columns that you need.")
        if not (masked or check):
            return "", ""
        system = sorted(SYSTEM_COLUMNS & {mention.name for mention in mentions})
        row = select_list(guard, self._catalog, [*guard.shown, *system])
        names = ", ".join(f"{alias}.{quote_name(name)}" for name in [*guard.shown, *system])
        where = f" WHERE {check}" if check else ""
        if not masked:
            return "(SELECT ", f"{where})"
        return "(SELECT ", f" FROM (SELECT {row} FROM (SELECT {names}{where}) AS {alias}) AS {alias})"
