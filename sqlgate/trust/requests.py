"""Holding a change for a person, and finding their answer when the agent tries again."""

import time
from collections.abc import Callable, Sequence
from typing import Any, Final, Protocol

from sqlgate.errors import HELD, OVER_LIMIT, Refusal
from sqlgate.store.grants import Allowance, Grant
from sqlgate.store.store import Store
from sqlgate.trust.request_rows import AskedRows

MAX_PENDING: Final = 100
SEND_AGAIN: Final = "Nothing was changed. Tell the user; once a person approves it, send the same again."


class Asked(Protocol):
    """The statements of a request."""

    @property
    def fingerprint(self) -> str: ...
    @property
    def fingerprints(self) -> Sequence[str]: ...
    def about(self) -> dict[str, Any]: ...


class Held(Refusal):
    def __init__(self, why: Refusal, request: Grant, *, is_new: bool, remark: str) -> None:
        message = f"held for review as request {request.id}: {why.message}"
        hint = SEND_AGAIN + f" Or: {why.hint}" * bool(why.rule.startswith("migration.") and why.hint)
        super().__init__(why.rule, f"{message}; {remark}" if remark else message, hint, HELD)
        self.request, self.is_new = request, is_new


def covers(allowance: Allowance, delta: Allowance) -> bool:
    return all(rows <= allowance.get(table, {}).get(op, 0) for table, ops in delta.items() for op, rows in ops.items())


def approval_for(
    store: Store,
    agent: str,
    proposal: Asked,
    delta: Allowance,
    why: Refusal,
    about: dict[str, Any],
    lasts: float,
    rows: AskedRows | None,
    why_outdated: Callable[[Grant], str] = lambda request: "",
) -> Grant | None:
    """An unspent approval of exactly this. Otherwise raises, after asking for one if nobody has.

    None if another connection made or superseded the request meanwhile.
    """
    grants, now, fingerprints = store.grants, time.time(), proposal.fingerprints
    # Comparing and sealing many rows takes too long to do under the lock.
    request = grants.standing(agent, fingerprints, now)
    remark = _why_outdated(store, request, delta, about["needs_totp"], rows) if request else ""
    if request and request.status != "rejected":
        remark = remark or why_outdated(request)
    if is_new := request is None or bool(remark):
        about = about | proposal.about() | {"rule": why.rule, "why": why.message, "again": remark}
        about, sealed = (about | rows.about(), rows.sealed(store)) if rows else (about, None)
        with store.exclusively(f"requests {agent}"):
            if grants.standing(agent, fingerprints, now) != request:
                return None
            if request:
                grants.supersede(request.id)
            request = None
            if grants.count_pending(agent, now) < MAX_PENDING:
                request = grants.add(agent, "pending", proposal.fingerprint, delta, about, now, lasts)
                if sealed:
                    grants.add_rows(request.id, sealed)
    if request is None:
        message = f"{why.message}, and {MAX_PENDING} of this agent's requests already await review"
        raise Refusal("review.full", message, "Wait until some are decided.", OVER_LIMIT)
    if request.status == "approved":
        return request
    if request.status == "rejected":
        raise rejected(request)
    raise Held(why, request, is_new=is_new, remark=remark)


def _why_outdated(store: Store, request: Grant, delta: Allowance, needs_totp: bool, rows: AskedRows | None) -> str:
    if request.status == "rejected":
        return ""
    if not covers(request.allowance, delta):
        return "it has grown since it was last held"
    if request.status == "approved" and needs_totp and not request.about["needs_totp"]:
        return "it was approved without the code that the policy now asks for"
    if "gaps" not in request.about:  # its reviewer is shown counts alone
        return ""
    return rows.not_covered_by(request, store) if rows else f"its rows cannot be compared with those of {request.id}"


def rejected(request: Grant) -> Refusal:
    message = f"permission denied: a reviewer rejected request {request.id}"
    if reason := request.about.get("rejection_reason"):
        message += f": {reason}"
    return Refusal("review.rejected", message, "Do not retry. Tell the user.")
