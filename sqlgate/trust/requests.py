"""Holding a change for a person, and finding their answer when the agent tries again."""

import time
from typing import Any, Final

from sqlgate.errors import HELD, OVER_LIMIT, Refusal
from sqlgate.store.grants import Allowance, Grant
from sqlgate.store.store import Store
from sqlgate.trust.proposal import Proposal

MAX_PENDING: Final = 100


class Held(Refusal):
    def __init__(self, why: Refusal, request: Grant, *, is_new: bool, remark: str) -> None:
        message = f"held for review as request {request.id}: {why.message}"
        hint = "Nothing was changed. Tell the user; once a person approves it, send the same again."
        super().__init__(why.rule, message + remark, hint, HELD)
        self.request, self.is_new = request, is_new


def covers(allowance: Allowance, delta: Allowance) -> bool:
    return all(rows <= allowance.get(table, {}).get(op, 0) for table, ops in delta.items() for op, rows in ops.items())


def approval_for(
    store: Store,
    agent: str,
    proposal: Proposal,
    delta: Allowance,
    why: Refusal,
    about: dict[str, Any],
    lasts: float,
) -> Grant:
    """An unspent approval of exactly this. Otherwise raises, after asking for one if nobody has."""
    grants, now, fingerprints = store.grants, time.time(), proposal.fingerprints
    with store.exclusively(f"requests {agent}"):
        request = grants.standing(agent, fingerprints, now)
        remark = _why_outdated(request, delta, about["needs_totp"]) if request else ""
        if request and remark:
            grants.supersede(request.id)
            request = None
        is_new = request is None
        if request is None and grants.count_pending(agent, now) < MAX_PENDING:
            about = about | proposal.about() | {"rule": why.rule, "why": why.message}
            request = grants.add(agent, "pending", proposal.fingerprint, delta, about, now, lasts)
    if request is None:
        message = f"{why.message}, and {MAX_PENDING} of this agent's requests already await review"
        raise Refusal("review.full", message, "Wait until some are decided.", OVER_LIMIT)
    if request.status == "approved":
        return request
    if request.status == "rejected":
        raise rejected(request)
    raise Held(why, request, is_new=is_new, remark=remark)


def _why_outdated(request: Grant, delta: Allowance, needs_totp: bool) -> str:
    if request.status != "rejected" and not covers(request.allowance, delta):
        return "; it has grown since it was last held"
    if request.status == "approved" and needs_totp and not request.about["needs_totp"]:
        return "; it was approved without the code that the policy now asks for"
    return ""


def rejected(request: Grant) -> Refusal:
    message = f"permission denied: a reviewer rejected request {request.id}"
    if reason := request.about.get("rejection_reason"):
        message += f": {reason}"
    return Refusal("review.rejected", message, "Do not retry. Tell the user.")
