"""Holding a change for a person, and finding their answer when the agent tries again."""

import hashlib
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Final

from sqlgate.admission.permit import Statement
from sqlgate.admission.risk import NO_RISK, Risk
from sqlgate.errors import HELD, OVER_LIMIT, Refusal
from sqlgate.sql.shape import without_comments
from sqlgate.store.grants import Allowance, Grant
from sqlgate.store.store import Store
from sqlgate.wire.parameters import decoded_parameters

MAX_PENDING: Final = 100
_MAX_SHOWN: Final = 50
_LONGEST_SHOWN: Final = 20_000  # characters of a statement, and of its parameters together
_ALWAYS_SHOWN: Final = 40


@dataclass(slots=True)
class Proposal:
    """The statements that a transaction asks to keep."""

    digest: Any = field(default_factory=hashlib.sha256)
    first: list[tuple[bytes, bytes, bytes]] = field(default_factory=list)
    """Text, types and parameters of those that a reviewer is shown."""
    count: int = 0
    risk: Risk = NO_RISK
    critical: bool = False

    @property
    def fingerprint(self) -> str:
        return str(self.digest.hexdigest())

    def add_copy_data(self, data: bytes) -> None:
        self.digest.update(data)

    def copy(self) -> "Proposal":
        return Proposal(self.digest.copy(), list(self.first), self.count, self.risk, self.critical)

    def add(self, statement: Statement, named: Statement | None, risk: Risk, tables: Sequence[str]) -> None:
        types, bound = statement.described_types or statement.types, statement.bound
        # Comments are left out, since a retry's trace id differs, and they could push the rest out of sight.
        sql = without_comments(b"%b; %b" % (named.sql, statement.sql) if named else statement.sql)
        # Under another search path, the same text names other tables.
        for part in (sql, types, bound, "\0".join(tables).encode()):
            self.digest.update(b"%d:%b" % (len(part), part))
        self.count += 1
        self.risk = max(self.risk, risk, key=lambda risk: risk.score)
        self.critical |= "critical" in risk.factors
        if len(self.first) < _MAX_SHOWN:
            self.first.append((sql, types, bound))

    def about(self) -> dict[str, Any]:
        statements = [
            {"sql": _cut(sql.decode(errors="replace"), _LONGEST_SHOWN), "parameters": _shown(bound, types)}
            for sql, types, bound in self.first
        ]
        return {
            "statements": statements,
            "statement_count": self.count,
            "risk": self.risk.score,
            "risk_factors": self.risk.factors,
        }


def _shown(bound: bytes, types: bytes) -> list[str | None]:
    values = decoded_parameters(bound, types)
    return [value and _cut(value, max(_LONGEST_SHOWN // len(values), _ALWAYS_SHOWN)) for value in values]


def _cut(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[:most]}... ({len(text) - most} more characters)"


class Held(Refusal):
    def __init__(self, why: Refusal, request: Grant, *, is_new: bool, has_grown: bool) -> None:
        message = f"held for review as request {request.id}: {why.message}"
        hint = "Nothing was changed. Tell the user; once a person approves it, send exactly the same again."
        super().__init__(why.rule, message + "; it has grown since it was last held" * has_grown, hint, HELD)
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
    grants, now, fingerprint = store.grants, time.time(), proposal.fingerprint
    with store.exclusively(f"requests {agent}"):
        request, grown = grants.standing(agent, fingerprint, now), False
        if request and request.status != "rejected" and not covers(request.allowance, delta):
            grants.supersede(request.id)
            request, grown = None, True
        is_new = request is None
        if request is None and grants.count_pending(agent, now) < MAX_PENDING:
            about = about | proposal.about() | {"rule": why.rule, "why": why.message}
            request = grants.add(agent, "pending", fingerprint, delta, about, now, lasts)
    if request is None:
        message = f"{why.message}, and {MAX_PENDING} of this agent's requests already await review"
        raise Refusal("review.full", message, "Wait until some are decided.", OVER_LIMIT)
    if request.status == "approved":
        return request
    if request.status == "rejected":
        raise rejected(request)
    raise Held(why, request, is_new=is_new, has_grown=grown)


def rejected(request: Grant) -> Refusal:
    message = f"permission denied: a reviewer rejected request {request.id}"
    return Refusal("review.rejected", message, "Do not retry. Tell the user.")
