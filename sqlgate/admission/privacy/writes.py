"""Guards the target of a writing statement, which no subquery can stand in for."""

from collections.abc import Iterator
from typing import Final

from sqlgate.admission.privacy.guard import Guard, fails_with, unsafe
from sqlgate.admission.privacy.reads import select_list
from sqlgate.admission.privacy.rechecks import note_row, recheck_by_scan, recheck_noted
from sqlgate.admission.privacy.target_reads import refuse_unlisted
from sqlgate.catalog.model import Catalog
from sqlgate.errors import Refusal
from sqlgate.sql.columns import SYSTEM_COLUMNS, columns_named, mentions_in, target_names
from sqlgate.sql.facts import Mention, RelationUse
from sqlgate.sql.flow import called_in
from sqlgate.sql.grammar import Node, quote_name, strings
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
_MERGE_RETURNS_SINCE: Final = 170_000


class Target:
    def __init__(
        self,
        use: RelationUse,
        guard: Guard,
        catalog: Catalog,
        source: Source,
        no_masks: str,
        *,
        needs_count: bool,
        is_alone: bool,
        in_with: bool,
    ) -> None:
        """`no_masks` is a further condition to test on each written row, or empty. `is_alone`: the statement has no
        other write."""
        self._no_masks, self._may_use_tag = no_masks, is_alone and not in_with
        self._use, self._guard, self._catalog, self._source = use, guard, catalog, source
        self._statement = use.statement or {}
        self._is_merge = "mergeWhenClauses" in self._statement
        self._returning = source.find(source.relation(use.node)[1], ("RETURNING",))
        self._checks_rows = bool(guard.conditions and use.operations & {"insert", "update"})
        self.recheck = ""
        """See `rechecks`."""
        if guard.conditions and self._is_merge and catalog.version < _MERGE_RETURNS_SINCE:
            self._scan_instead(is_alone=is_alone)
        elif self._checks_rows and not is_alone and guard.relation.kind != "v":
            self.recheck = recheck_noted(guard, catalog)
        may_lack_tag = not self._may_use_tag or returned(self._statement)  # a row limit can suspend it
        self.counts_rows = bool(needs_count and may_lack_tag and guard.relation.kind != "v")
        self.adds_returning = bool(self._checks_rows or self.counts_rows or no_masks) and not returned(self._statement)
        """The statement now returns rows that the agent did not ask for, and must not see."""

    def edits(self) -> Iterator[Edit]:
        if self._no_masks and self._is_merge:
            raise unsafe("a MERGE that computes a masked column", "Give it constants or parameters, or use UPDATE.")
        yield from self._guard_returning()

    def _scan_instead(self, *, is_alone: bool) -> None:
        """For a MERGE that can have no RETURNING."""
        what = f"MERGE into {self._use.name} before PostgreSQL 17"
        if not is_alone:  # its rows could not be counted
            raise unsafe(f"{what}, beside a write in WITH,", "Make it a statement of its own.")
        if self._checks_rows:
            if self._guard.relation.has_row_security:  # which could hide a failing row from the scan
                raise unsafe(f"{what}, under row security,", "Use INSERT ... ON CONFLICT or UPDATE.")
            self._checks_rows, self.recheck = False, recheck_by_scan(self._guard, self._catalog)

    def _masked_in(self, mentions: set[Mention], names: set[str]) -> set[str]:
        return columns_named(mentions, names, self._guard.possible_columns) & self._guard.private

    def _guard_returning(self) -> Iterator[Edit]:
        source, alias = self._source, quote_name(self._use.alias)
        # Naming the row makes the server count for each one, not once.
        check = f"pg_catalog.concat({alias}.ctid, {_COUNT_ROW}) IS NOT NULL" if self.counts_rows else ""
        if self._checks_rows:
            passed, failure = check or "true", fails_with(OUTSIDE_FILTER)
            later = f"WHEN {note_row(self._guard, self._use.alias)} THEN {passed} " if self.recheck else ""
            check = f"CASE WHEN {self._guard.condition(self._use.alias)} THEN {passed} {later}ELSE {failure} END"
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
                if strings(item["val"]["ColumnRef"]["fields"]) == ["*"]:
                    others = [f"{quote_name(name)}.*" for name in _names_in_star(self._other_items)]
                    values = [*others, *values] if self._is_merge else [*values, *others]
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
            if self._checks_rows or self._no_masks or not self._may_use_tag:
                raise unsafe("RETURNING only stars of other rows", "Return a column of the table too.")
            self.counts_rows = False

    @property
    def _other_items(self) -> list[Node]:
        statement = self._statement
        listed: list[Node] = statement.get("fromClause") or statement.get("usingClause", [])
        return [statement["sourceRelation"]] if self._is_merge else listed

    def _star(self, item: Node) -> list[str] | None:
        parts = strings(item["val"].get("ColumnRef", {}).get("fields", []))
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


def _names_in_star(items: list[Node]) -> Iterator[str]:
    """The FROM items whose columns, one after another, are those of a bare star."""
    for item in items:
        ((kind, node),) = item.items()
        if "alias" in node:
            yield node["alias"]["aliasname"]
        elif kind == "RangeVar":
            yield node["relname"]
        elif kind == "RangeTableSample":
            yield from _names_in_star([node["relation"]])
        elif kind == "JoinExpr" and not node.keys() & {"usingClause", "isNatural"}:
            yield from _names_in_star([node["larg"], node["rarg"]])
        elif len(calls := called_in(node)) == len(node.get("functions", ())) > 0:
            yield calls[0][-1]
        else:
            raise unsafe("RETURNING * beside a USING join or a subquery with no name", "Give it an alias.")
