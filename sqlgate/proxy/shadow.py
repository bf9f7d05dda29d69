"""A second policy that is judged beside the live one. Where it would differ is recorded, and nothing more."""

import time

from sqlgate.admission.judge import LARGE, Judge
from sqlgate.admission.permissions import Permissions
from sqlgate.admission.schedule import judge_hours
from sqlgate.catalog.model import Catalog
from sqlgate.integrity.delta import Delta
from sqlgate.integrity.verdicts import judge_rows
from sqlgate.policy.file import LoadedPolicy
from sqlgate.policy.model import Agent
from sqlgate.proxy.reloading import PolicyWatcher

_MAX_JUDGES = 64


class Shadow:
    def __init__(self, policy: LoadedPolicy) -> None:
        self.policy, self.watcher = policy, PolicyWatcher(policy)
        self._judges: dict[tuple[str, Catalog, str], Judge] = {}

    def _agent(self, name: str) -> Agent:
        return self.policy.policy.agents.get(name) or Agent()

    def on_statement(self, agent: str, live: Judge, sql: bytes, rows: int, size: int) -> str | None:
        """The rule that would refuse it, or "allowed". None if it is too large to judge twice."""
        if len(sql) > LARGE:
            return None
        if (key := (agent, live.catalog, live.search_path)) not in self._judges:
            if len(self._judges) >= _MAX_JUDGES:
                self._judges.clear()
            self._judges[key] = Judge(Permissions(self._agent(agent), live.catalog), live.search_path)
        judge = self._judges[key]
        admission = judge.known(sql) or judge.admit(sql)
        if refusal := admission.refusal or judge_hours(judge.agent, admission.effects.operations, time.time()):
            return refusal.rule
        for limit, amount in ((admission.effects.rows, rows), (admission.effects.size, size)):
            if amount > limit.amount:
                return f"threshold.{limit.quantity}"
        return "allowed"

    def on_change(self, agent: str, delta: Delta) -> str:
        refusal = judge_rows(delta, self._agent(agent))
        return refusal.rule if refusal else "allowed"
