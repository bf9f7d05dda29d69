"""One agent's tokens and approvals, as its sessions look them up and spend them."""

import time
from collections.abc import Callable
from typing import Any, Final

from sqlgate.errors import HELD, Refusal
from sqlgate.policy.conditions import Review
from sqlgate.store.grants import Allowance, Grant
from sqlgate.store.store import Store
from sqlgate.trust import tokens
from sqlgate.trust.migration_grants import MigrationGrants
from sqlgate.trust.proposal import Proposal
from sqlgate.trust.request_rows import AskedRows
from sqlgate.trust.requests import Held, approval_for, covers, rejected

_RACES: Final = 3


class AgentGrants:
    def __init__(self, store: Store, agent: str, announce: Callable[..., None]) -> None:
        self._store, self._agent, self._announce = store, agent, announce
        self.migrations = MigrationGrants(store, agent, announce)

    def token(self, text: str) -> Grant:
        """The grant behind a token. Raises a Refusal if that cannot be spent."""
        return tokens.grant_behind(self._store, self._agent, text)

    def spend_token(self, token: Grant) -> str:
        if not self._store.grants.spend(token.id, time.time()):
            raise tokens.already_spent()
        return token.id

    def open_requests(self, claims: dict[str, str]) -> list[Grant]:
        """Those that were made under these claims: no tenant hears of another's."""
        requests = self._store.grants.open_requests(self._agent, time.time())
        return [request for request in requests if request.about.get("claims", {}) == claims]

    def earlier_hold(self, proposal: Proposal, delta: Allowance, *, is_over_budget: bool) -> Refusal | None:
        """Why it was held, where that still matters though it would not be held now.

        A score falls with time, but what was held for its risk still needs its answer. And an approved change that
        has shrunk below its threshold is still one that no budget may refuse.
        """
        grants, now = self._store.grants, time.time()
        if not grants.has_standing(self._agent, now):
            return None
        if (request := grants.standing(self._agent, proposal.fingerprints, now)) is None:
            return None
        is_needed = is_over_budget and request.status == "approved" and covers(request.allowance, delta)
        rule = request.about["rule"]
        return Refusal(rule, request.about["why"]) if is_needed or rule == "risk" else None

    def preparation(self, proposal: Proposal, rows: AskedRows) -> Callable[[], None]:
        """The slow part of `spend_approval`, for another thread to do first."""
        return rows.preparation(
            self._store, self._store.grants.standing(self._agent, proposal.fingerprints, time.time())
        )

    def spend_approval(
        self,
        proposal: Proposal,
        delta: Allowance,
        why: Refusal,
        review: Review,
        about: dict[str, Any],
        rows: AskedRows | None,
    ) -> str:
        """Raises `Held` unless a person has approved this."""
        # A function or a trigger can delete rows for a statement that does not say so.
        critical = proposal.critical or any("delete" in operations for operations in delta.values())
        about = {"critical": critical, "needs_totp": review.totp and critical, **about}
        for _ in range(_RACES):
            try:
                approval = approval_for(self._store, self._agent, proposal, delta, why, about, review.expires, rows)
            except Held as held:
                if held.is_new:
                    self._announce("hold", self._agent, held.message, request=held.request.id, delta=delta)
                raise
            if approval and self._store.grants.spend(approval.id, time.time()):
                return approval.id
        raise Refusal("review.spent", "the approval has been spent", "Send the statement again.", HELD)

    def is_approved(self, held: Held) -> bool:
        """False while the request is pending. Raises what the agent should be told if it never will be approved."""
        request = self._store.grants.get(held.request.id)
        if request and request.status == "rejected":
            raise rejected(request)
        if request and (
            request.status == "approved" or (request.status == "pending" and request.expires > time.time())
        ):
            return request.status == "approved"
        raise held
