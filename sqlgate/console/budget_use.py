"""How much of each budget is used: now, from the store, or at its peak, from the ledger."""

import time
import tomllib
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache
from pathlib import Path

from sqlgate.integrity.budgets import spent_by
from sqlgate.integrity.values import from_millionths, sum_key
from sqlgate.ledger.files import Damage
from sqlgate.ledger.layout import Layout
from sqlgate.ledger.reader import ChainReader
from sqlgate.ledger.records import Event
from sqlgate.ledger.rows import StatementRow
from sqlgate.policy.model import QUANTITIES, SUM, Agent, Limit, Policy
from sqlgate.store.model import BUCKETS_PER_WINDOW
from sqlgate.store.store import Store


@dataclass
class Use:
    agent: str
    quantity: str
    table: str  # empty for an overall budget
    window: float
    limit: Limit | Decimal
    spent: int | Decimal

    @property
    def share(self) -> float:
        if self.limit is None:
            return 0.0
        return float(self.spent) / float(self.limit) if self.limit else float(self.spent > 0)


def current_use(policy: Policy, store: Store) -> Iterator[Use]:
    now = time.time()
    for name, agent in policy.agents.items():
        window = agent.budgets.window
        for table, limits in ((None, agent.budgets), *agent.budgets.tables.items()):
            for quantity in agent.quantities if table is None else QUANTITIES:
                if (limit := limits.limit(quantity)) is not None or table is None:
                    spent = spent_by(store, name, agent, (quantity, table), now)
                    yield Use(name, quantity, str(table or ""), window, limit, spent)
        for table, own in agent.budgets.tables.items():
            for column, amount in own.sum.items():
                spent = spent_by(store, name, agent, (SUM, key := sum_key(table, column)), now)
                yield Use(name, SUM, key, window, amount, from_millionths(spent))


class _Window:
    def __init__(self) -> None:
        self._buckets: deque[tuple[float, int]] = deque()
        self._total = 0

    def add(self, at: float, amount: int, seconds: float) -> int:
        """The total over the last so many seconds."""
        buckets = self._buckets
        self._total += amount
        if buckets and at - buckets[-1][0] < seconds / BUCKETS_PER_WINDOW:
            at, earlier = buckets.pop()
            amount += earlier
        buckets.append((at, amount))
        while buckets[0][0] <= at - seconds:
            self._total -= buckets.popleft()[1]
        return self._total


class PeakUse:
    """The fullest that each overall budget got, under the policy recorded for the time."""

    def __init__(self, state_dir: Path) -> None:
        self.peaks: dict[tuple[str, str], Use] = {}
        self.policy_missing = False
        self._layout = Layout(state_dir)
        self._windows = defaultdict[tuple[str, str, str], _Window](_Window)
        self._agents = lru_cache(maxsize=64)(self._recorded_agents)

    def add(self, row: StatementRow, at: float, amounts: Mapping[str, int]) -> None:
        agent = self._agents(row.id.partition(":")[0], row.policy).get(row.agent)
        if agent is None:
            self.policy_missing = True
            return
        window = agent.budgets.window
        for quantity, amount in amounts.items():
            key = row.agent, quantity
            spent = self._windows[*key, row.claims.get(agent.budgets.per or "", "")].add(at, amount, window)
            use = Use(row.agent, quantity, "", window, agent.budgets.limit(quantity), spent)
            peak = self.peaks.get(key)
            if peak is None or (use.share, use.spent) > (peak.share, peak.spent):
                self.peaks[key] = use

    def _recorded_agents(self, chain: str, digest: str) -> dict[str, Agent]:
        # Pruned, damaged or of another version: the report says that the policy is missing.
        with suppress(Damage, ValueError):
            document = tomllib.loads(_policy_text(ChainReader(self._layout, chain), digest))
            rules = {key: value for key, value in document.items() if key.lower() in ("agents", "roles")}
            return Policy.model_validate(rules | {"upstream": "postgresql://"}).agents
        return {}


def _policy_text(reader: ChainReader, digest: str) -> str:
    """It may have been loaded long before the period that is reported."""
    wanted = digest.encode()
    for segment in reversed(reader.segments()):
        with closing(reader.lines(segment)) as lines:
            for line in lines:
                if line is None or line[0] != segment:
                    break
                if line[2].startswith(b'{"kind":"event"') and wanted in line[2]:
                    event = reader.decode(line)
                    if isinstance(event, Event) and event.event == "policy":
                        details = reader.details(segment, event)
                        return str(details.content) if details else ""
    return ""
