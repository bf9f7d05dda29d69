"""`Committer.check` for the decoders: judges an ordinary write in the agent's own transaction as its reply arrives.

It can only let a reply go. Anything but a pass changes nothing, and the session then measures and judges as usual.

Where the catalog shows nothing but the statement itself at work, its command tag stands in for the measurement. That
is only a forecast. The next measurement corrects it, and there is always one before COMMIT. So as to add no round
trip, a write goes by its tag only if, the last time, its transaction had to be measured again anyway.
"""

from collections.abc import Callable
from typing import Final

from sqlgate.admission.verdict import Effects
from sqlgate.integrity.forecast import has_exact_tag
from sqlgate.integrity.snapshot import Row
from sqlgate.session.block import Block
from sqlgate.session.deciding import Decider
from sqlgate.session.measuring import Measurer
from sqlgate.session.parts import Parts, Stage
from sqlgate.session.waste import Waste

_MAX_REMEMBERED: Final = 256


class QuickChecks(Stage):
    def __init__(
        self, parts: Parts, measurer: Measurer, decider: Decider, waste: Waste, request: Callable[[Block], list[Row]]
    ) -> None:
        """`request` asks the server for a measurement."""
        super().__init__(parts)
        self._measurer, self._decider, self._waste, self._request = measurer, decider, waste, request
        self._rows: list[Row] | None = None
        self._never_last: set[Effects] = set()
        self._latest: tuple[int, Effects] | None = None
        """A write with an exact tag, and its transaction, until that is next measured or written to."""

    def begin(self, block: Block) -> bool:
        """After the write has been sent. False, with nothing more sent, if it is not an ordinary one."""
        effects = block.unjudged[-1].effects
        if block.is_dry_run or effects.checked or effects.copying or not block.tally.is_ordinary:
            return False
        is_exact = has_exact_tag(effects, self._context.catalog)
        if is_exact and effects in self._never_last and not block.proposal:
            self.note_sequel(block)
            self._waste.watch(block)
            self._rows = None
        else:
            self._rows = self._request(block)
        if is_exact:
            self._latest = block.number, effects
        self._upstream.sync()
        return True

    def note_sequel(self, block: Block) -> None:
        """Learns whether the latest write is all that this measurement is for."""
        latest, self._latest = self._latest, None
        if latest and latest[0] == block.number:
            if not block.unjudged and block.tally.only_cause is latest[1]:
                self._never_last.discard(latest[1])
                return
            if len(self._never_last) >= _MAX_REMEMBERED:
                self._never_last.clear()
            self._never_last.add(latest[1])

    def finish(self, block: Block) -> bool:
        """Once every reply is in, with no error. True if the write has passed."""
        tally, before, execution = block.tally, block.tally.delta, block.unjudged[-1]
        reading = None if self._rows is None else self._measurer.take(self._rows)
        outcome = self._measurer.ordinary_outcome(tally, reading, (((execution.effects, execution.claim), 1),))
        if not (outcome and execution.tag) or not self._context.is_current:
            return False
        if self._decider.judge(block, is_final=False, delta=outcome[0]).refusal:
            return False
        tally.take(outcome, reading)
        self._decider.listed_settings.add_to(block)
        self._waste.measured(block, before)
        block.forget_unjudged()
        self._upstream.note_answered()
        return True
