"""Tokens: a grant that an orchestrator hands to an agent, as a signed, short-lived JWT."""

import time
from typing import Final

import jwt

from sqlgate.errors import Refusal
from sqlgate.store.grants import Allowance, Grant
from sqlgate.store.store import Store

_ALGORITHM: Final = "HS256"


def issue(store: Store, agent: str, allowance: Allowance, lasts: float) -> tuple[Grant, str]:
    with store.durably():
        grant = store.grants.add(agent, "approved", "", allowance, {}, time.time(), lasts)
    claims = {
        "iss": "sqlgate",
        "sub": agent,
        "jti": grant.id,
        "exp": int(grant.expires) + 1,
        "rows": allowance,
    }
    return grant, jwt.encode(claims, store.secret("token"), _ALGORITHM)


def grant_behind(store: Store, agent: str, token: str) -> Grant:
    """Raises a Refusal unless the agent could spend it now."""
    try:
        # The store has the expiry too, by the same clock as everything else.
        claims = jwt.decode(token.strip(), store.secret("token"), [_ALGORITHM], options={"verify_exp": False})
    except jwt.InvalidTokenError:
        raise _refused("forged", "was not issued by this gate") from None
    grant = store.grants.get(str(claims.get("jti")))
    if claims.get("sub") != agent:
        raise _refused("foreign", "was issued to another agent")
    if grant is None or grant.expires <= time.time():
        raise _refused("expired", "has expired")
    if grant.status != "approved":
        raise already_spent()
    return grant


def already_spent() -> Refusal:
    return _refused("spent", "has been spent")


def _refused(rule: str, why: str) -> Refusal:
    return Refusal(f"token.{rule}", f"the token {why}", "Ask for a new one, or RESET sqlgate.token and do without.")
