"""What the store hands back. Times are seconds since the epoch."""

import hashlib
import math
import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from sqlgate.errors import SqlgateError

BUCKETS_PER_WINDOW = 240
PLAIN_ID_DIGITS, _ADDRESSED_ID_DIGITS = 12, 16
SHARE = ":@"
"""In a budget's key, before the digest of a claim's value."""
CLOCK_SKEW = 2.0
"""The seconds by which clocks may differ, or one go back, without that counting as a jump."""


class StoreError(SqlgateError):
    """The store could not be read or written."""


class Site(Protocol):
    """The part of a policy that says where the store is, and where it must not be."""

    @property
    def state_dir(self) -> Path: ...
    @property
    def store(self) -> str | None: ...
    @property
    def upstream(self) -> str: ...
    @property
    def password_command(self) -> str | None: ...


@dataclass(frozen=True, slots=True)
class Scratch:
    """The site of a store that belongs to no policy, such as a replay's."""

    state_dir: Path
    store: None = None
    upstream: str = ""
    password_command: None = None


@dataclass(frozen=True, slots=True)
class Credential:
    """A SCRAM verifier. The password itself is never stored."""

    id: str
    agent: str
    stored_key: bytes = field(repr=False)
    server_key: bytes = field(repr=False)
    created: float
    expires: float | None
    revoked: bool
    read_only: bool = False
    tables: tuple[str, ...] = ()  # none: all of the agent's
    exposed: bool = False  # it has read an injected instruction, and may not write until the owner says so
    claims: Mapping[str, Any] = field(default_factory=dict)

    def valid_at(self, now: float) -> bool:
        return not self.revoked and (self.expires is None or now < self.expires)


@dataclass(frozen=True, slots=True)
class Lease:
    amount: int  # what was granted; 0 if the budget could not cover the need
    bucket: int  # where it was booked, for a refund
    spent: int  # within the window, before this lease
    revision: int = 0  # the store's at the time, which tells a refund whether a reset came in between
    spare: int = 0  # the part of the amount that was not needed yet


def new_credential_id(*, is_addressed: bool) -> str:
    """An *addressed* credential logs in as `AGENT.ID`. A plain one logs in as the agent, and has to be searched for."""
    return secrets.token_hex((_ADDRESSED_ID_DIGITS if is_addressed else PLAIN_ID_DIGITS) // 2)


def login_name(agent: str, credential_id: str) -> str:
    return agent if len(credential_id) == PLAIN_ID_DIGITS else f"{agent}.{credential_id}"


def addressed_by(user: str) -> tuple[str, str]:
    """The agent and the credential's id in a user name. The id is empty if it has none."""
    found = re.fullmatch(rf"(.+)\.([0-9a-f]{{{_ADDRESSED_ID_DIGITS}}})", user)
    return (found[1], found[2]) if found else (user, "")


def budget_share(claim: str | None, value: str | None) -> str:
    """Names the budgets of one value of the claim in `budgets.per`. Empty without one."""
    return SHARE + hashlib.sha256(f"{claim}={value}".encode()).hexdigest()[:24] if claim else ""


def budget_key(quantity: str, table: object = None, share: str = "") -> str:
    """`delete` for an overall budget, `delete:public.orders` for a table pattern's. The rate has no shares."""
    return (quantity if table is None else f"{quantity}:{table}") + share * (quantity != "statements")


def expiry(bucket: int, window: float) -> float:
    """When the spending in a bucket stops counting."""
    return bucket / 1000 + window


def bucket_end(window: float, now: float) -> int:
    """A bucket is named by its end, in epoch milliseconds.

    Spending thus expires up to a bucket late, never early, and keeps its meaning when the window changes.
    Times are rounded to microseconds first, as the ledger keeps them, so that replay finds the same bucket.
    """
    width = math.ceil(window * 1000 / BUCKETS_PER_WINDOW)
    return (round(now * 1e6) // 1000 // width + 1) * width


def latest_bucket(window: float, now: float) -> int:
    """Spending in a later one was booked before the clock was set back."""
    return bucket_end(window, now + CLOCK_SKEW)


def horizon(window: float, now: float) -> int:
    """Buckets that end by then have expired."""
    return (round(now * 1e6) - round(window * 1e6)) // 1000
