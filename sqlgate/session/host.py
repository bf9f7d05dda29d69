"""What sessions share, and are given by the server. Nothing here waits: what does is a command."""

from collections.abc import Collection
from contextlib import AbstractContextManager
from typing import Protocol

from sqlgate.admission.judge import Judge
from sqlgate.catalog.model import Catalog
from sqlgate.integrity.budgets import Accounts
from sqlgate.ledger.records import Details, Kept, Record, Statement, Verdict
from sqlgate.policy.file import LoadedPolicy
from sqlgate.policy.model import Agent
from sqlgate.policy.scope import Principal
from sqlgate.replay.shadow import Shadow
from sqlgate.trust.agent_grants import AgentGrants
from sqlgate.trust.history import AgentHistory
from sqlgate.trust.injection import CredentialExposure


class LedgerBuffer(Protocol):
    chain: str

    def append(self, record: Record, details: Details | None = None, at: int = 0) -> int: ...
    def keep_rows(self, content: bytes, now: float, keep: float, gaps: dict[str, str]) -> Kept: ...


class ExpectedChanges(Protocol):
    """An agent's schema changes are no drift."""

    def expect(self, catalog: Catalog) -> None: ...
    def maintaining(self, tables: Collection[int]) -> AbstractContextManager[None]: ...


class Host(Protocol):
    policy: LoadedPolicy
    catalog: Catalog
    epoch: int
    """Moves whenever the policy or the catalog does."""
    catalog_doubt: float
    """0 while the shared catalog is being followed. Otherwise it moves, with the epoch, whenever sessions must look."""
    shadow: Shadow | None

    @property
    def ledger(self) -> LedgerBuffer: ...
    @property
    def expected_changes(self) -> ExpectedChanges: ...
    @property
    def server_started(self) -> str: ...

    def agent(self, principal: Principal) -> Agent: ...
    def judge(self, principal: Principal, search_path: str) -> Judge: ...
    def accounts(self, agent: str, share: str) -> Accounts: ...
    def history(self, agent: str) -> AgentHistory: ...
    def grants(self, agent: str) -> AgentGrants: ...
    def exposure(self, connection: str) -> CredentialExposure: ...

    def catalog_check_is_due(self) -> bool: ...

    def measures_by_scan(self) -> bool:
        """Whether reading every table's counters is now cheaper than reading the locks."""

    def settle_later(self, verdict: Verdict) -> None:
        """A COMMIT may have been sent, and its answer will not come."""

    def refused(self, agent: str) -> None:
        """Counts a refusal towards the agent's risk and its breaker."""

    def refusal_delay(self, agent: str) -> float:
        """The seconds that a refused connection must wait, in a flood of refusals."""

    def shorten_refusal(self, record: Statement, details: Details) -> None: ...
    def anomaly(self, agent: str, text: str) -> None: ...
