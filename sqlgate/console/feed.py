"""Follows the ledger's tail, which covers every worker at no cost to traffic."""

import logging
import time
from collections import Counter, deque
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing
from itertools import islice, takewhile
from pathlib import Path
from threading import Thread

import prometheus_client as prometheus

from sqlgate.console.summary import shortened
from sqlgate.errors import SqlgateError
from sqlgate.ledger.history import POLL_SECONDS, Filter, tail
from sqlgate.ledger.layout import Layout
from sqlgate.ledger.reader import ChainReader, Line
from sqlgate.ledger.records import Statement
from sqlgate.ledger.rows import Row, StatementRow, timestamp

log = logging.getLogger(__name__)
RECENT = 50
_RETRY_SECONDS = 5
_LINES_PER_TURN = 10_000
_ADMISSION_MICROS = (5, 10, 25, 50, 100, 250, 500, 1e3, 2500, 5e3, 1e4, 25e3, 5e4, 1e5, 1e6)


class Feed:
    """Counts from the moment that it starts, as Prometheus expects of a restarted process."""

    def __init__(self, state_dir: Path, registry: prometheus.CollectorRegistry) -> None:
        self.started = time.time()
        self.recent: deque[Row] = deque(maxlen=RECENT)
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
        self.recent.clear()
        began = timestamp(since)
        for row in tail(self._state_dir, Filter(), RECENT, follow=True):
            self.recent.append(shortened(row))
            if isinstance(row, StatementRow) and row.time >= began:
                self.outcomes[row.outcome] += 1
                self._decisions.labels(row.agent, row.outcome, row.rule).inc()

    def _follow_admissions(self, since: int) -> None:
        layout = Layout(self._state_dir)
        chains: dict[str, tuple[ChainReader, Generator[Line | None, None, None]]] = {}
        with ExitStack() as stack:
            while True:
                for chain in layout.segments().keys() - chains.keys():
                    reader = ChainReader(layout, chain)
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
