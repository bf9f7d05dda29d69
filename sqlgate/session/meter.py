"""Counts all that could carry data to the agent against its thresholds and budgets."""

from collections.abc import Callable
from typing import Final

from sqlgate.admission.verdict import Effects, Limit
from sqlgate.errors import Refusal
from sqlgate.integrity.budgets import read_usage
from sqlgate.integrity.results import pay_for_result, rows_granted
from sqlgate.session.context import Context
from sqlgate.session.execution import Execution
from sqlgate.session.host import Host
from sqlgate.session.journal import Journal
from sqlgate.session.transaction import Transaction

_LIFTED_BY_TOKEN: Final = ("threshold.select", "budget.select")


class Meter:
    def __init__(
        self, host: Host, context: Context, transaction: Transaction, journal: Journal, clock: Callable[[], float]
    ) -> None:
        self._context, self._transaction, self._journal, self._clock = context, transaction, journal, clock
        self._accounts, self._grants = context.accounts, host.grants(journal.agent)
        self._unowned_notices = self._unowned_size = 0

    def rows(self, execution: Execution, rows: int, size: int) -> Refusal | None:
        effects, result, now = execution.effects, execution.result, self._clock()
        refusal = pay_for_result(
            effects, result.rows, result.size, rows, size, self._accounts, now, result.granted_rows
        )
        needs_token = refusal and refusal.rule in _LIFTED_BY_TOKEN and not result.granted_rows
        if needs_token and (granted := self._spend_token(execution, result.rows + rows)):
            self._accounts.give_back(read_usage(effects.budgets, execution.rows, 0))  # it covers those too
            refusal = pay_for_result(effects, result.rows, result.size, rows, size, self._accounts, now, granted)
        if refusal is None:
            execution.count_rows(rows, size)
        return refusal

    def report(
        self, execution: Execution | None, limits: Effects | None, size: int, *, is_error: bool
    ) -> Refusal | None:
        """A notice counts as a row, apart from the result's own. So does an error for the budgets, unless it is
        that of a plain write.

        With no execution it came while a statement was parsed or bound, or from one of the gate's own.
        """
        effects = limits or self._context.judge.unknown_cursor().effects
        if deferred := self._transaction.deferred_limits():
            effects = effects.also_limited_by(deferred)
        result = execution and execution.result
        notices, before = (result.notices, result.size) if result else (self._unowned_notices, self._unowned_size)
        only_writes = bool(effects.operations) and "select" not in effects.operations
        rows = int(not (is_error and only_writes))
        if is_error:
            effects = effects.with_rows(notices + 1)
        if refusal := pay_for_result(effects, notices, before, rows, size, self._accounts, self._clock()):
            return refusal
        if execution:
            execution.count_report(rows, size)
        else:
            self._unowned_notices, self._unowned_size = notices + 1, before + size
        return None

    def notification(self, size: int) -> Refusal | None:
        """It belongs to no result, so only its own size meets a threshold."""
        effects = self._context.newest_judge.unknown_cursor().effects.with_rows(1)
        return pay_for_result(effects, 0, 0, 1, size, self._accounts, self._clock())

    def left(self, budget: Limit) -> int:
        return self._accounts.left(budget, self._clock())

    def end_request(self) -> None:
        self._unowned_notices = self._unowned_size = 0

    def _spend_token(self, execution: Execution, rows: int) -> int:
        """The rows that the session's token grants, if it covers a result of this many. Otherwise 0."""
        if not (offered := self._context.settings.token):
            return 0
        try:
            token = self._grants.token(offered)
            if rows > (granted := rows_granted(token.allowance, execution.effects, self._context.catalog)):
                return 0
            self._journal.event("grant_spent", grant=self._grants.spend_token(token))
        except Refusal:
            return 0
        execution.result.grant(granted)
        return granted
