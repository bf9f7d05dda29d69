"""Verifies the whole ledger again and again, so that a change to an old record is noticed without anyone asking."""

import logging
import time
from pathlib import Path
from threading import Thread
from typing import Final, NamedTuple

from sqlgate.errors import SqlgateError
from sqlgate.ledger.layout import Layout
from sqlgate.ledger.verify import verify

log: Final = logging.getLogger(__name__)
_SHORTEST_PAUSE: Final = 1.0
_SHARE: Final = 20  # verifying takes at most one part in this many of a core


class Finding(NamedTuple):
    at: float
    """When the pass began."""
    problem: str
    """Empty if the ledger verified. It may name a path."""


class Verifier:
    def __init__(self, state_dir: Path) -> None:
        self.latest: Finding | None = None
        self._state_dir = state_dir
        self._signed: dict[str, int] = {}
        """The furthest that each chain has been signed. An older copy of a ledger verifies too."""

    @property
    def problem(self) -> str:
        return self.latest.problem if self.latest else ""

    def start(self) -> None:
        Thread(target=self._repeat, daemon=True).start()

    def _repeat(self) -> None:
        while True:
            started = time.thread_time()
            self.check()
            time.sleep(max(_SHORTEST_PAUSE, (time.thread_time() - started) * _SHARE))

    def check(self) -> None:
        if not (self._signed or Layout(self._state_dir).public_key.exists() or Layout(self._state_dir).segments()):
            return  # no gate has started yet
        began = time.time()
        try:
            problem = self._first_problem()
        except Exception as error:
            problem = str(error) if isinstance(error, SqlgateError | OSError) else f"verifying failed: {error!r}"
        if problem and problem != self.problem:
            log.error("the ledger does not verify: %r", problem)
        self.latest = Finding(began, problem)

    def _first_problem(self) -> str:
        reports = verify(self._state_dir)
        if damage := next((report.damage for report in reports if report.damage), None):
            return str(damage)
        signed = {report.chain: report.last - report.unsigned for report in reports}
        for chain, earlier in self._signed.items():
            if signed.get(chain, 0) < earlier:
                return f"chain {chain} was signed up to record {earlier}, and has gone back to {signed.get(chain, 0)}"
        self._signed = signed
        return ""
