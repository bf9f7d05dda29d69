"""The policy file's model."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict

from sqlgate.policy.names import NamePattern

Operation = Literal["select", "insert", "update", "delete", "truncate", "create", "alter", "drop"]
Quantity = Literal["insert", "update", "delete", "select", "bytes"]
Limit = int | None  # inclusive; None is "unlimited"


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class TableLimits(Section):
    insert: Limit = None
    update: Limit = None
    delete: Limit = None
    select: Limit = None
    bytes: Limit = None

    def limit(self, quantity: Quantity) -> Limit:
        found: Limit = getattr(self, quantity)
        return found


class Thresholds(TableLimits):
    insert: Limit = 1_000
    update: Limit = 100
    delete: Limit = 100
    select: Limit = 10_000
    bytes: Limit = 16 << 20
    tables: dict[NamePattern, TableLimits] = {}


class Budgets(Thresholds):
    window: float = 3600.0
    insert: Limit = 10_000
    update: Limit = 1_000
    delete: Limit = 1_000
    select: Limit = 100_000
    bytes: Limit = 160 << 20


class Timeouts(Section):
    """Seconds; None is "unlimited"."""

    statement: float | None = 30.0
    lock: float | None = 10.0
    idle_in_transaction: float | None = 60.0


class Agent(Section):
    tables: dict[NamePattern, frozenset[Operation]] = {}
    functions: tuple[NamePattern, ...] = ()
    side_effects: dict[NamePattern, frozenset[Operation]] = {}
    settings: tuple[str, ...] = ()
    thresholds: Thresholds = Thresholds()
    budgets: Budgets = Budgets()
    timeouts: Timeouts = Timeouts()


class Tls(Section):
    cert: Path
    key: Path


class Policy(Section):
    version: Literal[1] = 1
    listen: str = "127.0.0.1:6543"
    upstream: str
    password_command: str | None = None
    state_dir: Path = Path(".sqlgate")
    tls: Tls | None = None
    allow_plaintext: bool = False
    max_statement_size: int = 64 << 20
    agents: dict[str, Agent] = {}
