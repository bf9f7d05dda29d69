"""Holding a change for a person, and finding their answer when the agent tries again."""

import hashlib
import time
from dataclasses import dataclass, field
from typing import Any, Final

from sqlgate.errors import Refusal
from sqlgate.integrity.verdicts import HELD, OVER_LIMIT
from sqlgate.policy.risk import NO_RISK, Risk
from sqlgate.sql.shape import without_comments
from sqlgate.store.grants import Allowance, Grant
from sqlgate.store.sqlite import Store
from sqlgate.wire.parameters import decoded_parameters

MOST_PENDING: Final = 100
_MOST_SHOWN: Final = 50
_LONGEST_SHOWN: Final = 20_000


@dataclass(slots=True)
class Proposal:
    """The statements that a transaction asks to keep."""

    digest: Any = field(default_factory=hashlib.sha256)
    shown: list[dict[str, Any]] = field(default_factory=list)
    count: int = 0
    risk: Risk = NO_RISK
    critical: bool = False

    def copy(self) -> "Proposal":
        return Proposal(self.digest.copy(), list(self.shown), self.count, self.risk, self.critical)

    def add(self, sql: bytes, types: bytes, bound: bytes, risk: Risk) -> None:
        # Comments are left out, since a retry's trace id differs.
        for part in (without_comments(sql), types, bound):
            self.digest.update(b"%d:%b" % (len(part), part))
        self.count += 1
        self.risk = max(self.risk, risk, key=lambda risk: risk.score)
        self.critical |= "critical" in risk.factors
        if len(self.shown) < _MOST_SHOWN:
            text = sql[:_LONGEST_SHOWN].decode(errors="replace") + "..." * (len(sql) > _LONGEST_SHOWN)
            self.shown.append({"sql": text, "parameters": decoded_parameters(bound, types)})


class Held(Refusal):
    request: Grant
    is_new: bool = False


def covers(allowance: Allowance, delta: Allowance) -> bool:
    return all(
        rows <= allowance.get(table, {}).get(op, 0)
        for table, ops in delta.items()
        for op, rows in ops.items()
    )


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
    grants, now, fingerprint = store.grants, time.time(), proposal.digest.hexdigest()
    with store.exclusively():
        request, grown = grants.standing(agent, fingerprint, now), False
        if request and request.status != "rejected" and not covers(request.allowance, delta):
            grants.supersede(request.id)
            request, grown = None, True
        is_new = request is None
        if request is None and grants.count_pending(agent, now) < MOST_PENDING:
            about = about | {
                **{"rule": why.rule, "why": why.message, "critical": proposal.critical},
                **{"statements": proposal.shown, "statement_count": proposal.count},
                **{"risk": proposal.risk.score, "risk_factors": proposal.risk.factors},
            }
            request = grants.add(agent, "pending", fingerprint, delta, about, now, lasts)
    if request is None:
        message = f"{why.message}, and {MOST_PENDING} of this agent's requests already await review"
        raise Refusal("review.full", message, "Wait until some are decided.", OVER_LIMIT)
    if request.status == "approved":
        return request
    if request.status == "rejected":
        raise rejected(request)
    held = Held(
        why.rule,
        f"held for review as request {request.id}: {why.message}"
        + "; it has grown since it was last held" * grown,
        "Nothing was changed. Tell the user; once a person approves it, send exactly the same again.",
        HELD,
    )
    held.request, held.is_new = request, is_new
    raise held


def rejected(request: Grant) -> Refusal:
    message = f"permission denied: a reviewer rejected request {request.id}"
    return Refusal("review.rejected", message, "Do not retry. Tell the user.")
