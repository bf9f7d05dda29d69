"""A person's decision on a held change, from the command line or the console."""

import hmac
import time
from pathlib import Path
from typing import Final

import pyotp

from sqlgate.errors import SqlgateError
from sqlgate.ledger.operator import record_action
from sqlgate.policy.model import Policy
from sqlgate.store.approvers import LOCKOUT_SECONDS, Approvers
from sqlgate.store.grants import Grant
from sqlgate.store.store import Store
from sqlgate.trust.forgiving import forgive_waste
from sqlgate.trust.freezing import record_done

_LONGEST_NAME: Final = 200
LONGEST_REASON: Final = 500


def request_named(store: Store, request_id: str) -> Grant:
    request = store.grants.get(request_id.strip().lower()) if request_id.isascii() else None
    if request is None or not request.fingerprint:
        raise SqlgateError(f"there is no request {request_id!r}; see `sqlgate review list`")
    return request


def status_of(request: Grant, now: float) -> str:
    return "expired" if request.status in ("pending", "approved") and request.expires <= now else request.status


def needs_code(request: Grant, policy: Policy | None) -> bool:
    """By the current policy while it is pending. Where that cannot tell, by the one that held it.

    The gate asks again before it spends an approval, so a stale copy of the policy lets nothing through.
    """
    agent = policy.agents.get(request.agent) if policy and request.status == "pending" else None
    return bool(agent.review.totp and request.about["critical"] if agent else request.about["needs_totp"])


def decide(
    store: Store,
    state_dir: Path,
    request_id: str,
    approve: bool,
    approver: str,
    *,
    policy: Policy | None = None,
    code: str | None = None,
    reason: str = "",
) -> Grant:
    """The request as decided. A rejection gives the agent nothing, so it needs no code; it can tell it a reason."""
    request, approver = _pending(store, request_id), _name(approver)
    with_code, reason = approve and needs_code(request, policy), "" if approve else _reason(reason)

    def record(action: str, **facts: object) -> None:
        record_action(state_dir, f"review {action}", request.agent, request=request.id, approver=approver, **facts)

    if with_code:
        try:
            _check_code(store.approvers, approver, code)
        except SqlgateError as error:
            record("code refused", why=str(error))
            raise
    # An approval is on disk before it can be spent, and a broken ledger blocks no rejection.
    if approve:
        record("approve", delta=request.allowance, totp=with_code)
        forgive_waste(store, request.agent, request.allowance)
    facts = {"needs_totp": with_code} if approve else {"rejection_reason": reason}
    if not store.grants.decide(request.id, "approved" if approve else "rejected", approver, time.time(), **facts):
        if approve:
            record("approval void")
        raise SqlgateError(f"request {request.id} was decided, superseded or expired just now")
    if not approve:
        record("reject", reason=reason)
    return request_named(store, request.id)


def withdraw(store: Store, state_dir: Path, request_id: str, operator: str) -> Grant:
    """Takes back an approval that the agent has not used. If it tries again, that is a new request."""
    request, operator = request_named(store, request_id), _name(operator)
    if not store.grants.withdraw(request.id, operator, time.time()):
        status = status_of(request_named(store, request.id), time.time())
        raise SqlgateError(f"request {request.id} has no unused approval to withdraw: it is {status}")
    record_done(state_dir, "review withdraw", request.agent, request=request.id, approver=operator)
    return request


def enroll(store: Store, state_dir: Path, approver: str) -> str:
    """A new secret, as the URI that authenticator apps take."""
    approver, secret = _name(approver), pyotp.random_base32()
    record_action(state_dir, "review enroll", approver=approver)
    store.approvers.enroll(approver, secret)
    return pyotp.TOTP(secret).provisioning_uri(approver, issuer_name="sqlgate")


def unenroll(store: Store, state_dir: Path, approver: str) -> None:
    if not store.approvers.remove(approver := _name(approver)):
        raise SqlgateError(f"{approver} is not enrolled")
    record_action(state_dir, "review unenroll", approver=approver)


def _pending(store: Store, request_id: str) -> Grant:
    request = request_named(store, request_id)
    if (status := status_of(request, time.time())) != "pending":
        by = f" (decided by {request.decided_by})" if request.decided_by else ""
        raise SqlgateError(f"request {request.id} is not pending: it is {status}{by}")
    return request


def _name(given: str) -> str:
    if not (name := given.strip()) or not name.isprintable() or len(name) > _LONGEST_NAME:
        raise SqlgateError(f"an approver's name is 1 to {_LONGEST_NAME} printable characters")
    return name


def _reason(given: str) -> str:
    """One line with nothing that could steer a terminal, since it becomes part of an error message."""
    reason = " ".join("".join(c if c.isprintable() else " " for c in given).split())
    if len(reason) > LONGEST_REASON:
        raise SqlgateError(f"a reason has at most {LONGEST_REASON} characters")
    return reason


def _check_code(approvers: Approvers, approver: str, code: str | None) -> None:
    if (secret := approvers.secret(approver)) is None:
        raise SqlgateError(
            f"this change needs a TOTP code, and {approver} is not enrolled: see `sqlgate review enroll`"
        )
    if not (given := "".join((code or "").split()).encode(errors="replace")):
        raise SqlgateError(f"this change needs {approver}'s TOTP code")
    now, totp = time.time(), pyotp.TOTP(secret)
    if not approvers.attempt(approver, now):
        raise SqlgateError(f"too many wrong codes for {approver}: wait {LOCKOUT_SECONDS // 60} minutes")
    current = int(now // totp.interval)
    for step in (current + 1, current, current - 1):  # clocks drift, and typing takes time
        if hmac.compare_digest(totp.generate_otp(step).encode(), given):
            if approvers.use(approver, step):
                return
            raise SqlgateError("that TOTP code has been used: wait for the next one")
    raise SqlgateError(f"that is not {approver}'s current TOTP code")
