"""The metrics that are read at each scrape. The counters are in `feed`."""

import time
from collections.abc import Iterator
from contextlib import suppress

from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.registry import Collector

from sqlgate.console import health
from sqlgate.console.budget_use import current_use
from sqlgate.console.site import Site
from sqlgate.ledger.files import Damage
from sqlgate.store.store import Store
from sqlgate.trust.approvals import status_of

_BUDGET_LABELS = ("agent", "quantity", "table")


class Gauges(Collector):
    def __init__(self, site: Site) -> None:
        self._site = site

    def collect(self) -> Iterator[Gauge]:
        answers = health.gate_answers(self._site.gate_address)
        yield Gauge("sqlgate_up", "1 if the gate accepts connections.", int(answers))
        yield from self._ledger()
        with self._site.open_store() as store:
            yield from self._agents(store)
            yield from self._holds(store)

    def _ledger(self) -> Iterator[Gauge]:
        records = Gauge("sqlgate_ledger_unsigned_records", "Records not yet signed.", labels=["chain"])
        age = Gauge("sqlgate_ledger_lag_seconds", "The age of the oldest unsigned record.", labels=["chain"])
        with suppress(Damage):  # `sqlgate_ledger_verified` says so
            for lag in health.lags(self._site.state_dir):
                records.add_metric([lag.chain], lag.records)
                age.add_metric([lag.chain], lag.seconds)
        yield from (records, age)
        if finding := self._site.verifier.latest:
            yield Gauge("sqlgate_ledger_verified", "1 if the whole ledger last verified.", int(not finding.problem))
            yield Gauge("sqlgate_ledger_checked_timestamp_seconds", "When that check began.", finding.at)

    def _agents(self, store: Store) -> Iterator[Gauge]:
        policy, frozen_agents = self._site.policy(), store.frozen()
        spent = Gauge("sqlgate_budget_spent", "Rows, bytes or a sum spent in the window.", labels=_BUDGET_LABELS)
        limit = Gauge("sqlgate_budget_limit", "Rows, bytes or a sum allowed per window.", labels=_BUDGET_LABELS)
        for use in current_use(policy, store):
            labels = (use.agent, use.quantity, use.table)
            spent.add_metric(labels, float(use.spent))
            if use.limit is not None:
                limit.add_metric(labels, float(use.limit))
        frozen = Gauge("sqlgate_agent_frozen", "1 if the agent is frozen.", labels=["agent"])
        for agent in policy.agents:
            frozen.add_metric([agent], int(agent in frozen_agents))
        yield from (spent, limit, frozen)

    def _holds(self, store: Store) -> Iterator[Gauge]:
        now = time.time()
        counts = dict.fromkeys(("pending", "approved", "rejected", "withdrawn", "undecided"), 0)
        for request in store.grants.requests(now, decided_too=True):
            if request.decided_by:
                counts[request.status if request.status in ("rejected", "withdrawn") else "approved"] += 1
            else:
                counts["pending" if status_of(request, now) == "pending" else "undecided"] += 1
        holds = Gauge("sqlgate_holds", "Review requests of the last 30 days.", labels=["decision"])
        for decision, count in counts.items():
            holds.add_metric([decision], count)
        yield holds
        if decided := counts["approved"] + counts["rejected"]:
            share = counts["approved"] / decided
            yield Gauge("sqlgate_holds_approved_ratio", "The share of decided holds that were approved.", share)
