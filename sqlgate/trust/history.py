"""An agent's own history, which is the part of its risk score that the statement does not show."""

import hashlib
import time
from typing import Final

from sqlgate.admission.risk import Risk
from sqlgate.admission.verdict import UNLIMITED, Admission, Effects
from sqlgate.policy.conditions import Breaker
from sqlgate.store.store import Store
from sqlgate.trust.held_reads import HeldReads

RECENT_SECONDS: Final = 600.0
WARM_UP_SHAPES: Final = 20
"""With a shorter history than this, nothing counts as a departure from it."""
_MAX_REMEMBERED: Final = 20_000
_MAX_FAMILIAR: Final = 2048
_ORDINARY_ROWS_PER_MINUTE: Final = 1024
_VOLUME_FACTOR: Final = 4


def _shape(admission: Admission) -> str:
    return "shape " + hashlib.sha256(admission.normalized.encode()).hexdigest()[:16]


class AgentHistory:
    def __init__(self, store: Store, agent: str) -> None:
        self._store, self._agent = store, agent
        self._known = store.history(agent)
        self._unsaved: list[str] = []
        self._shapes = sum(item.startswith("shape ") for item in self._known)
        volumes = [int(item.split()[1]) for item in self._known if item.startswith("volume ")]
        self._busiest_minute = max(volumes, default=_ORDINARY_ROWS_PER_MINUTE)
        self._minute = int(time.time() // 60)
        self.familiar: set[Effects] = set()
        """Of the verdicts whose shapes and tables have been learnt, so that they need no second look."""
        self._rows = 0
        """Read or changed in this minute."""
        self.refusals = store.spent(agent, "refusals", RECENT_SECONDS, time.time())
        self.unusual_volume = False
        self.held_reads = HeldReads(store, agent)
        self.follow_holds()

    def follow_holds(self) -> None:
        if self.held_reads.refresh():
            self.familiar.clear()

    def assess(self, admission: Admission, effects: Effects, injection: bool) -> Risk:
        risk = effects.risk
        if not (effects.tables or risk.score):
            return risk  # nothing is at stake, and a driver's own queries must always work
        is_familiar = effects in self.familiar
        if is_familiar and not (self.refusals or self.unusual_volume or injection):
            return risk
        compares = not is_familiar and self._shapes >= WARM_UP_SHAPES
        return risk.plus(
            self.refusals,
            injection=injection,
            unusual_volume=self.unusual_volume,
            new_table=compares and any(f"table {name}" not in self._known for name in effects.tables),
            new_shape=compares and _shape(admission) not in self._known,
        )

    def learn(self, admission: Admission, effects: Effects) -> None:
        if len(self.familiar) >= _MAX_FAMILIAR:
            self.familiar.clear()
        if effects.tables not in self.held_reads.tables:
            self.familiar.add(effects)
        if effects.tables:
            self._shapes += self._remember(_shape(admission))
            for name in effects.tables:
                self._remember(f"table {name}")

    def count_rows(self, rows: int) -> None:
        self._rows += rows

    def _remember(self, item: str) -> bool:
        is_new = item not in self._known and (len(self._known) < _MAX_REMEMBERED or not item.startswith("shape "))
        if is_new:
            self._known.add(item)
            self._unsaved.append(item)
        return is_new

    def refused(self, breaker: Breaker | None) -> bool:
        """True if that trips the breaker."""
        self.refusals = self._count("refusals", RECENT_SECONDS)
        return breaker is not None and self._count("breaker", breaker.window) >= breaker.refusals

    def _count(self, key: str, window: float) -> int:
        lease = self._store.reserve(self._agent, key, need=1, want=1, limit=UNLIMITED, window=window, now=time.time())
        return lease.spent + 1

    def tick(self) -> bool:
        """Saves what was learnt. True when the volume has just become unusual."""
        now, was_unusual = time.time(), self.unusual_volume
        if int(now // 60) != self._minute:
            if self._rows > self._busiest_minute:
                self._busiest_minute = 1 << self._rows.bit_length()
                self._remember(f"volume {self._busiest_minute}")
            self._minute, self._rows = int(now // 60), 0
        self.unusual_volume = self._shapes >= WARM_UP_SHAPES and self._rows > _VOLUME_FACTOR * self._busiest_minute
        self.refusals = self._store.spent(self._agent, "refusals", RECENT_SECONDS, now)
        self.follow_holds()
        if learnt := self._unsaved[:]:  # sessions add more while the store answers
            self._store.add_history(self._agent, learnt)
            del self._unsaved[: len(learnt)]
        return self.unusual_volume and not was_unusual
