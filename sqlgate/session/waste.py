"""Charges the agent for what a rollback does not give back: rows that never commit, and ids that no row gets.

The backend's own counters tell both, and still do after an error: those of inserted tuples, and of the times that
it read a sequence's page, which is once for each id or cached run of ids.
"""

from collections import Counter
from contextlib import suppress
from operator import attrgetter
from typing import Final

from sqlgate.admission.pins import in_ascii
from sqlgate.admission.row_limits import wasted_with_token
from sqlgate.admission.verdict import Attempts, Limit
from sqlgate.integrity import snapshot
from sqlgate.integrity.delta import NO_CHANGE, Delta
from sqlgate.integrity.snapshot import Row
from sqlgate.integrity.waste import WasteTally, inserted
from sqlgate.session.block import Block
from sqlgate.session.deciding import Decider
from sqlgate.session.internal import InternalStatement
from sqlgate.session.parts import Parts, Stage
from sqlgate.sql.grammar import quote_name
from sqlgate.store.model import StoreError

_effects, _attempts = attrgetter("effects"), attrgetter("attempts")
_ALL_COUNTERS: Final = InternalStatement(snapshot.BASELINE)
_DRAWS: Final = """SELECT pg_catalog.concat_ws(' ', seqrelid, pg_catalog.pg_stat_get_xact_blocks_fetched(seqrelid),
    seqcache) FROM pg_catalog.pg_sequence WHERE seqrelid OPERATOR(pg_catalog.=) ANY ('{%s}'::pg_catalog.oid[])"""


class Waste(Stage):
    def __init__(self, parts: Parts, decider: Decider) -> None:
        super().__init__(parts)
        self._decider, self._accounts = decider, self._context.accounts
        self._tried: WasteTally | None = None
        self._draws: list[Row] = []
        self._page_reads: dict[int, int] = {}
        """By sequence, as last read. AND CHAIN carries the counters into the next transaction."""
        self._counter_resets = 0

    def request(self, block: Block) -> None:
        """Goes with each reading of the counters."""
        found = self.watch(block)
        if found and (sequences := {oid for attempts in found for oid in attempts.sequences}):
            self._draws = self._upstream.run_once((_DRAWS % ",".join(map(str, sequences))).encode())

    def measured(self, block: Block, before: Delta) -> None:
        if tried := self._tried:
            tried.add(max(inserted(block.tally.delta) - inserted(before), 0), self._new_draws())
            self._book(tried.take_due(block.tally.delta, is_final=False))

    async def after_error(self, block: Block) -> None:
        """Measures the statements that failed, or that a later failure left unjudged.

        A failed block answers nothing. So it is taken back as far as the error has undone it, and the caller fails it
        again or ends it.
        """
        upstream, tally = self._upstream, block.tally
        has_run = tally.unmeasured and tally.baseline != [] and upstream.status != b"I"
        if not (has_run and self.watch(block) and (tried := self._tried)):
            return
        if upstream.status == b"E" and block.savepoints:
            name = in_ascii(quote_name(block.savepoints[-1].name), self._context.catalog)
            upstream.run_once(f"ROLLBACK TO {name}".encode())
        elif upstream.status == b"E":
            upstream.roll_back(chain=True)
        self.request(block)
        rows = upstream.run_internal(_ALL_COUNTERS)
        await upstream.wait()
        if rows:
            self._transaction.counters_were_read()
            tried.add(tally.inserted_since(snapshot.reading_of(rows), self._context.catalog), self._new_draws())
            self._book(tried.take_due(tally.delta, is_final=False))
        else:
            self._assume_the_worst(block)
        block.drop_unjudged()

    def ended(self, block: Block, *, committed: bool) -> None:
        tried, self._tried = self._tried, None
        if tried:
            self._book(tried.take_due(block.tally.delta if committed else NO_CHANGE, is_final=True))

    def abandoned(self, block: Block) -> None:
        if block.tally.unmeasured:
            self._assume_the_worst(block)
        self.ended(block, committed=block.verdict is not None)

    def watch(self, block: Block) -> list[Attempts]:
        """Takes up the budgets that pay for the unjudged statements, and returns them."""
        found: list[Attempts] = list(filter(None, map(_attempts, set(map(_effects, block.unjudged)))))
        for attempts in found:
            self._tried = self._tried or WasteTally()
            self._tried.watch(attempts)
        return found

    def _new_draws(self) -> Counter[int]:
        if self._counter_resets != self._transaction.counter_resets:
            self._counter_resets, self._page_reads = self._transaction.counter_resets, {}
        rows, self._draws, ids = self._draws, [], Counter[int]()
        for oid, reads, cached in (map(int, (text or b"").split()) for (text,) in rows):
            earlier, self._page_reads[oid] = self._page_reads.get(oid, 0), reads
            if more := reads - earlier if reads >= earlier else reads:
                ids[oid] = (more - 1) * cached + 1  # the last run may be yet to use
        return ids

    def _assume_the_worst(self, block: Block) -> None:
        amounts = Counter[Limit]()
        for execution in block.unjudged:
            if attempts := execution.effects.attempts:
                amounts.update(dict.fromkeys(attempts.room, attempts.at_worst))
        # The counters are the transaction's, so many statements can do no worse than a few.
        self._book(+Counter({limit: min(amount, limit.amount // 2) for limit, amount in amounts.items()}))

    def _book(self, amounts: Counter[Limit]) -> None:
        if not amounts:
            return
        with suppress(StoreError):  # a rollback must go through; the next insert finds the store broken
            now, granted = self._clock(), self._decider.granted("insert")
            by_token = {wasted_with_token(granted): max(amounts.values())}
            self._accounts.overdraw(by_token if granted and not self._accounts.check(by_token, now) else amounts, now)
