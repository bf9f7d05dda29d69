"""The reads that a person has been asked about. A score falls with time, but what was held still needs its answer."""

import time

from sqlgate.admission.permit import Permit
from sqlgate.errors import HELD, Refusal
from sqlgate.store.grants import Grant
from sqlgate.store.store import Store
from sqlgate.trust.proposal import Proposal


class HeldReads:
    def __init__(self, store: Store, agent: str) -> None:
        self._store, self._agent = store, agent
        self.tables: set[tuple[str, ...]] = set()
        """Those of each. Only a read of just these tables is compared, which takes a parse."""
        self._fingerprints: set[str] = set()
        self._requests: dict[str, Grant | None] = {}

    def refresh(self) -> bool:
        """True if there are new tables to watch."""
        grants, known = self._store.grants, self._requests
        ids = grants.standing_without_rows(self._agent, time.time())
        self._requests = {each: known.get(each) or grants.get(each) for each in ids}
        reads = [request for request in self._requests.values() if request and "reads" in request.about]
        earlier, self.tables = self.tables, {tuple(request.about["reads"]) for request in reads}
        self._fingerprints = {request.fingerprint for request in reads}
        return not self.tables <= earlier

    def hold_on(self, permit: Permit) -> Refusal | None:
        if permit.effects.needs_measurement or permit.statement.stamp.judge.agent.review.risk is None:
            return None
        fingerprint = Proposal.of_read(permit.statement, permit.named, permit.risk).fingerprint
        if fingerprint not in self._fingerprints:
            return None
        request = self._store.grants.standing(self._agent, [fingerprint], time.time())
        return Refusal("risk", request.about["why"], sqlstate=HELD) if request else None
