"""Follows the ledger's tail, which covers every worker at no cost to traffic."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing
from itertools import islice, takewhile
from operator import attrgetter
from pathlib import Path
from threading import Thread

import prometheus_client as prometheus

from sqlgate.console.listing import Entry, Listing, is_change, is_refusal
from sqlgate.errors import SqlgateError
from sqlgate.ledger.history import POLL_SECONDS, Filter, tail
from sqlgate.ledger.layout import Layout
from sqlgate.ledger.proof import Proof, ProvingReader
from sqlgate.ledger.reader import Line
from sqlgate.ledger.records import Statement
from sqlgate.ledger.rows import StatementRow, timestamp

log = logging.getLogger(__name__)
RECENT = 200
_READ_AT_START = 2000
_RETRY_SECONDS = 5
_LINES_PER_TURN = 10_000
_ADMISSION_MICROS = (5, 10, 25, 50, 100, 250, 500, 1e3, 2500, 5e3, 1e4, 25e3, 5e4, 1e5, 1e6)


class Feed:
    """Counts from the moment that it starts, as Prometheus expects of a restarted process."""

    def __init__(self, state_dir: Path, registry: prometheus.CollectorRegistry) -> None:
        self.started = time.time()
        self.proof = Proof()
        self._recent: dict[tuple[str, str], Listing] = {}
        """By group and outcome, so that no amount of reading pushes out a refusal."""
        self.outcomes: Counter[str] = Counter()
        self.problems: dict[str, str] = {}
        self._state_dir = state_dir
        self._decisions = prometheus.Counter(
            "sqlgate_decisions",
            "Statements, by final outcome and the rule that decided it.",
            ("agent", "outcome", "rule"),
            registry=registry,
        )
        self._admission = prometheus.Histogram(
            "sqlgate_admission_seconds",
            "How long gate 1 took to judge a statement.",
            buckets=[micros / 1e6 for micros in _ADMISSION_MICROS],
            registry=registry,
        )

    def start(self) -> None:
        for follow in (self._follow_outcomes, self._follow_admissions):
            Thread(target=self._keep_up, args=(follow,), daemon=True).start()

    def recent(self, group: str = "", outcome: str = "") -> list[Entry]:
        """Newest first. The groups are `refused`, `changed` and `other`."""
        kinds = self._recent.copy().items()
        listings = (each for key, each in kinds if group in ("", key[0]) and outcome in ("", key[1]))
        return sorted((entry for each in listings for entry in each.entries()), key=attrgetter("time"), reverse=True)

    def _keep_up(self, follow: Callable[[int], None]) -> None:
        since, logged = self.started, ""
        while True:
            try:
                follow(int(since * 1e6))
            except Exception as error:
                self.problems[follow.__name__] = problem = str(error)
                if problem != logged:
                    expected = isinstance(error, SqlgateError | OSError)
                    log.error("the console cannot follow the ledger: %r", problem, exc_info=not expected)
                since, logged = time.time(), problem
            time.sleep(_RETRY_SECONDS)
            del self.problems[follow.__name__]

    def _follow_outcomes(self, since: int) -> None:
        began, earlier = timestamp(since), 0 if self._recent else _READ_AT_START
        for row in tail(self._state_dir, Filter(), earlier, True, self.proof):
            if not isinstance(row, StatementRow):
                continue
            group = "refused" if is_refusal(row) else "changed" if is_change(row) else "other"
            if (key := (group, row.outcome)) not in self._recent:
                self._recent[key] = Listing(self.proof, first=0, latest=RECENT)
            is_new = self._recent[key].add(row)
            if row.time >= began:
                self.outcomes[row.outcome] += is_new or group != "refused"
                self._decisions.labels(row.agent, row.outcome, row.rule).inc()

    def _follow_admissions(self, since: int) -> None:
        layout = Layout(self._state_dir)
        chains: dict[str, tuple[ProvingReader, Generator[Line | None, None, None]]] = {}
        with ExitStack() as stack:
            while True:
                for chain in layout.segments().keys() - chains.keys():
                    reader = ProvingReader(layout, chain, Proof())
                    chains[chain] = (
                        reader,
                        stack.enter_context(closing(reader.lines(reader.segment_at(since)))),
                    )
                taken = 0
                for reader, lines in chains.values():
                    for line in filter(None, takewhile(bool, islice(lines, _LINES_PER_TURN))):
                        taken += 1
                        if isinstance(record := reader.decode(line), Statement) and record.at >= since:
                            self._admission.observe(record.admitted / 1e6)
                if taken < _LINES_PER_TURN:
                    time.sleep(POLL_SECONDS)
