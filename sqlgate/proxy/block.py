"""What the gate knows of one transaction block."""

from dataclasses import dataclass, field
from typing import Final, NamedTuple

from sqlgate.admission.verdict import Effects
from sqlgate.integrity.delta import Delta
from sqlgate.integrity.tally import Tally
from sqlgate.ledger.records import MAX_REPEATS, Verdict
from sqlgate.policy.model import Agent
from sqlgate.proxy.statement import Execution, Statement
from sqlgate.trust.requests import Proposal

MAX_HELD_EXECUTIONS: Final = MAX_REPEATS
_MAX_HELD_WEIGHT: Final = 32 << 20


class Savepoint(NamedTuple):
    name: str
    delta: Delta
    changed_objects: frozenset[int | str]
    record: int
    proposal: Proposal | None
    portals: dict[bytes, Statement]


@dataclass(slots=True)
class Block:
    number: int
    agent: Agent
    """The policy when it began."""
    portals: dict[bytes, Statement]
    """Those open when it began."""
    tally: Tally
    by_agent: bool
    writable: bool
    """It may have been read-write at some point."""
    read_only: bool = False
    """The mode that the agent last asked for."""
    chained_read_only: bool | None = None
    """The mode that AND CHAIN gave it, which a failure does not undo."""
    savepoints: list[Savepoint] = field(default_factory=list)
    held: list[Execution] = field(default_factory=list)
    """Executions whose replies the agent has not seen."""
    held_weight: int = 0
    executions: int = 0
    proposal: Proposal | None = None
    """Its writes, if the policy has review."""
    dry: bool = False
    has_pending: bool = False
    writing_since: float = 0.0
    asked_to_write: bool = False
    has_traces: bool = False
    commit: Execution | None = None
    """The agent's COMMIT, if it has come and waits for the Sync."""
    verdict: Verdict | None = None
    """Once it allows the commit."""

    def hold(self, execution: Execution, agent: Agent) -> None:
        execution.held = True
        self.held_weight = (self.held_weight if self.held else 0) + execution.statement.weight
        self.held.append(execution)
        if agent.review.is_on:
            statement, self.proposal = execution.statement, self.proposal or Proposal()
            self.proposal.add(
                statement.whole_text(), statement.types, statement.bound, execution.risk, execution.effects.tables
            )

    def can_also_hold(self, effects: Effects) -> bool:
        """Whether one measurement can serve the held statements and the next."""
        last = self.held[-1].effects
        alike = last is effects or not (last.overcounts or effects.overcounts)
        has_room = len(self.held) < MAX_HELD_EXECUTIONS and self.held_weight < _MAX_HELD_WEIGHT
        return effects.needs_measurement and alike and has_room

    def save(self, name: str, record: int, portals: dict[bytes, Statement]) -> None:
        tally, proposal = self.tally, self.proposal and self.proposal.copy()
        self.savepoints.append(Savepoint(name, tally.delta, tally.changed_objects, record, proposal, dict(portals)))

    def release(self, name: str) -> Savepoint:
        while (savepoint := self.savepoints.pop()).name != name:
            pass
        return savepoint

    def go_back(self, name: str) -> Savepoint:
        self.savepoints.append(savepoint := self.release(name))
        tally = self.tally
        tally.delta, self.proposal = savepoint.delta, savepoint.proposal and savepoint.proposal.copy()
        tally.changed_objects = savepoint.changed_objects
        tally.needs_baseline |= tally.started
        tally.baseline, tally.unmeasured = None, False
        tally.is_ordinary &= not tally.started
        return savepoint
