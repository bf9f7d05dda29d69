"""Which of a statement's concerns hold in the database as it is now. The session and `check` both ask here."""

from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Final, Literal, NamedTuple

from sqlgate.admission.migrations.model import Concern, Made
from sqlgate.admission.permissions import Permissions, table_limits
from sqlgate.catalog.model import Relation
from sqlgate.policy.migrations import Migrations
from sqlgate.policy.units import format_size
from sqlgate.rows.reading import Rows
from sqlgate.sql.grammar import quote_name

_LARGE_BYTES: Final = 100 << 20  # so that a table of few but wide rows counts as large too
_APART: Final = "Send each transaction as a query of its own, so that its rows are counted."
_SIZE: Final = """
    SELECT coalesce(sum(greatest(reltuples, 0)::int8), 0)::text, coalesce(sum(pg_table_size(oid)), 0)::text
    FROM pg_class WHERE oid = ANY ('{{{}}}'::oid[]) AND relkind <> 'p'"""
_COUNT: Final = "SELECT count(*)::text FROM (SELECT 1 FROM {} LIMIT {}) AS first"


class Size(NamedTuple):
    rows: int
    bytes: int
    precision: Literal["", "about ", "at least "]

    def __str__(self) -> str:
        unit = 1 << 20 if self.bytes >= 10 << 20 else 1 << 10
        rows = f"{self.precision}{self.rows:,} row{'s' * (self.rows != 1)}"
        return f"{rows}, {format_size(self.bytes // unit * unit)}"


@dataclass
class Scales:
    permissions: Permissions
    policy: Migrations
    ask: Callable[[str], Awaitable[Rows | None]]
    """Runs a query as the gate's own role. None if it fails."""
    made: Made
    new_tables: Collection[int] = ()
    assumes_worst: bool = False
    """A write to or from a large table counts as a backfill if it cannot be planned."""

    async def standing(
        self, concerns: Iterable[Concern], plan: Callable[[], Awaitable[Any]] | None = None
    ) -> list[Concern]:
        """`plan` gives the statement's, as JSON. Planning can run functions, so it is not asked for if code is held."""
        found: list[Concern] = []
        for concern in concerns:
            if self._is_about_new(concern) or (concern.unless and await self._holds(concern.unless)):
                continue
            if concern.backfill is not None:
                may_plan = not any(each.kind == "code" for each in found)
                found += await self._backfill(concern, await plan()) if plan and may_plan else []
            elif concern.kind == "blocking":
                found += await self._blocking(concern)
            else:
                found.append(concern)
        return found

    async def unbounded(self, concerns: Iterable[Concern]) -> list[Concern]:
        """For a write that cannot be tried: its backfill, if its tables have more rows than could pass unapproved."""
        for concern in concerns:
            for operation, oid in concern.bounds:
                size = await self.size(table := self.permissions.catalog.relations[oid])
                limits = table_limits(self.permissions.agent.thresholds, operation, [(table.schema, table.name)])
                if self.is_large(size) or any(size and size.rows > limit.amount for limit in limits):
                    words = f"{concern.words} (if it matches that many) after the script's first COMMIT"
                    return [concern._replace(words=words, advice=_APART)]
        return []

    async def size(self, table: Relation) -> Size | None:
        """With its partitions. Statistics can be missing or old, so a table that seems small is counted."""
        family = ",".join(str(each.oid) for each in self.permissions.catalog.reachable(table, "child"))
        if not (answer := await self.ask(_SIZE.format(family))):
            return None
        size, most = Size(int(answer[0][0] or 0), int(answer[0][1] or 0), "about "), self.policy.large_table
        if not size.bytes:
            return Size(0, 0, "")
        if self.is_large(size) or table.has_row_security:
            return size
        counted = await self.ask(_COUNT.format(quote_name(table.schema, table.name), most))
        if not counted:
            return size
        return Size(rows := int(counted[0][0] or 0), size.bytes, "" if rows < most else "at least ")

    def is_large(self, size: Size | None) -> bool:
        most = self.policy.large_table
        return size is None or size.rows >= most or size.bytes >= max(most << 10, _LARGE_BYTES)

    def _is_about_new(self, concern: Concern) -> bool:
        catalog, subject = self.permissions.catalog, concern.subject
        if concern.backfill is not None or not subject:
            return False
        # A change to a table reaches its partitions, which may be older than it is.
        table = catalog.relations.get(subject) if isinstance(subject, int) else None
        if table is None:
            return subject in self.made
        return all(
            each.oid in self.made
            or (each.oid, concern.part) in self.made
            or (concern.spares_new_table and each.oid in self.new_tables)
            for each in catalog.reachable(table, "child")
        )

    async def _holds(self, condition: str) -> bool:
        answer = await self.ask(f"SELECT ({condition})::text")
        return bool(answer and answer[0][0] == b"true")

    async def _blocking(self, concern: Concern) -> list[Concern]:
        table = self.permissions.catalog.relations[int(concern.subject)]
        if not self.is_large(size := await self.size(table)):
            return []
        return [concern._replace(words=f"{concern.words} ({size})") if size and self._may_see(table) else concern]

    async def _backfill(self, concern: Concern, plan: Any) -> list[Concern]:
        rows, is_unknown = max(_written_rows(plan), default=0), self.assumes_worst and not plan and concern.backfill
        if rows < self.policy.large_table and not is_unknown:
            return []
        # The planner takes a table with no statistics to have thousands of rows, and multiplies those in a join.
        sources = [self.permissions.catalog.relations[oid] for oid in concern.backfill or ()]
        if sources and not any([self.is_large(await self.size(table)) for table in sources]):
            return []
        estimate = f" (about {rows:,}, by the planner's estimate)" * all(map(self._may_see, sources))
        return [concern._replace(words=concern.words + (" (if it matches that many)" if is_unknown else estimate))]

    def _may_see(self, table: Relation) -> bool:
        """Whether the agent could count its rows."""
        guard = self.permissions.guards.get(table.oid)
        return "select" in self.permissions.on(table) and not (table.has_row_security or (guard and guard.fenced))


def _written_rows(plans: Any) -> Iterator[int]:
    """What each writing node is fed. CREATE TABLE AS has none, and writes all that its query gives."""
    tops = [each["Plan"] for each in plans or () if isinstance(each, dict)]
    todo, has_writer = list(tops), False
    while todo:
        node = todo.pop()
        todo += node.get("Plans", ())
        if node["Node Type"] == "ModifyTable":
            has_writer = True
            for fed in (each for each in node["Plans"] if each["Parent Relationship"] == "Outer"):
                # The planner expects the gate's own counter to let half of the rows through.
                yield round(fed["Plan Rows"]) * (2 if "sqlgate.counted_rows" in fed.get("Filter", "") else 1)
    if not has_writer:
        yield from (round(top["Plan Rows"]) for top in tops)
