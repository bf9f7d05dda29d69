"""The rows that an agent is shown of its own dry run. They are a read, and are limited, scanned and recorded as one."""

from itertools import islice
from typing import Final

from msgspec.structs import replace

from sqlgate.admission.authorize import too_risky
from sqlgate.admission.effects import with_limits_on
from sqlgate.admission.privacy.row_masks import with_masks
from sqlgate.admission.risk import NO_RISK
from sqlgate.admission.schedule import judge_hours
from sqlgate.admission.verdict import Effects
from sqlgate.integrity.results import pay_for_result
from sqlgate.rows.model import TableRows, Values
from sqlgate.rows.showing import ShownRow, TableView, line
from sqlgate.session.block import Block
from sqlgate.session.capturing import Capturer
from sqlgate.session.parts import Parts, Stage

_MAX_ROWS: Final = 10  # of a table, in one notice
_MAY_READ: Final = """SELECT ''::text FROM pg_class WHERE oid = $2::text::oid
    AND has_table_privilege($1::text::name, oid, 'SELECT') AND has_schema_privilege($1::name, relnamespace, 'USAGE')"""


class DryRuns(Stage):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self._accounts, self._capturer = self._context.accounts, Capturer(parts)

    async def lines(self, block: Block) -> list[str]:
        """For the rows that no earlier notice of this transaction had."""
        agent, permissions = self._context.agent, self._context.judge.permissions
        as_read = (block.risk or NO_RISK).as_read().plus(sensitive_table=agent.hides_values or agent.risk.sensitive)
        if block.rows is None or too_risky(as_read, agent) or judge_hours(agent, ["select"], self._clock()):
            return []
        if self._context.has_lost_rights:
            return []
        # A schema change reaches rows that a filter hides.
        if agent.row_filters and block.tally.delta.schema_changes:
            return []
        masks, lines = with_masks(block.rows, permissions, block.tally.before).masks, []
        for table in block.rows.tables:
            view = TableView(table, masks, "agent")
            if view.is_visible and not table.gap and await self._role_may_read(table):
                lines += self._of_table(block, table, view)
        return lines

    async def _role_may_read(self, table: TableRows) -> bool:
        """The rows were found by the gate's own role, which can have more rights than the agent's."""
        role = self._context.agent.database_role
        return role is None or bool(await self._capturer.query(_MAY_READ, (role, str(table.oid))))

    def _of_table(self, block: Block, table: TableRows, view: TableView) -> list[str]:
        if (relation := self._context.catalog.relations.get(table.oid)) is None:
            return []
        limits = with_limits_on(self._context.judge.permissions, Effects(), [relation], spends=True)
        unseen = (row for row in view.rows() if line(row) not in block.rows_shown)
        rows, lines, size = list(islice(unseen, _MAX_ROWS)), list[str](), 0
        for row in rows:
            length = len(line(row).encode())
            if pay_for_result(limits, len(lines), size, 1, length, self._accounts, self._clock()):
                break
            block.note_shown(line(row))
            lines.append(line(self._scanned(row)))
            size += length
        if lines:
            self._journal.event("dry_run_rows", table=table.full_name, rows=len(lines), size=size)
        has_more = len(lines) < len(rows) or next(unseen, None)
        return [*lines, f"more rows of {table.full_name} are not shown"] if has_more else lines

    def _scanned(self, row: ShownRow) -> ShownRow:
        def scanned(values: Values) -> Values:
            return {name: text and self._filter.text(None, text.encode()).decode() for name, text in values.items()}

        before, after = (values and scanned(values) for values in (row.before, row.after))
        return replace(row, key=scanned(row.key), before=before, after=after)
