"""What the store hands back. Times are seconds since the epoch."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from sqlgate.errors import SqlgateError

BUCKETS_PER_WINDOW = 240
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

    def valid_at(self, now: float) -> bool:
        return not self.revoked and (self.expires is None or now < self.expires)


@dataclass(frozen=True, slots=True)
class Lease:
    amount: int  # what was granted; 0 if the budget could not cover the need
    bucket: int  # where it was booked, for a refund
    spent: int  # within the window, before this lease
    revision: int = 0  # the store's at the time, which tells a refund whether a reset came in between


def budget_key(quantity: str, table: object = None) -> str:
    """`delete` for an overall budget, `delete:public.orders` for a table pattern's."""
    return quantity if table is None else f"{quantity}:{table}"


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
