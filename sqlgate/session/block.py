"""What the gate knows of one transaction block."""

from typing import Final, NamedTuple

from msgspec import Struct, field

from sqlgate.admission.risk import Risk
from sqlgate.admission.verdict import Effects
from sqlgate.integrity.migrations.steps import Steps
from sqlgate.integrity.tally import Mark, Tally
from sqlgate.integrity.values import RowFacts
from sqlgate.ledger.records import MAX_REPEATS, Verdict
from sqlgate.policy.model import Agent
from sqlgate.rows.model import ChangedRows
from sqlgate.rows.trail import Trail, TrailMark
from sqlgate.session.execution import Execution
from sqlgate.session.portal import Portal
from sqlgate.trust.proposal import Proposal

MAX_UNJUDGED: Final = MAX_REPEATS
_MAX_UNJUDGED_WEIGHT: Final = 32 << 20


class Savepoint(NamedTuple):
    name: str
    mark: Mark
    trail: TrailMark
    risk: Risk | None
    proposal: Proposal | None
    read_only: bool
    record: int
    portal: int
    """The serial number of the latest portal."""
    steps: int


class Block(Struct, eq=False):
    number: int
    agent: Agent
    """The policy when it began."""
    tally: Tally
    writable: bool
    """It may have been read-write at some point."""
    read_only: bool = False
    """The mode that the agent last asked for."""
    chained_read_only: bool | None = None
    """The mode that AND CHAIN gave it, which a failure does not undo."""
    by_agent: bool = False
    savepoints: list[Savepoint] = field(default_factory=list)
    unjudged: list[Execution] = field(default_factory=list)
    """Writes that gate 2 has not judged yet, and whose replies the agent has not seen."""
    executions: int = 0
    risk: Risk | None = None
    """That of its riskiest write."""
    proposal: Proposal | None = None
    """Its writes, if the policy has review."""
    migration: Steps | None = None
    """The same, if it has `migrations`."""
    is_dry_run: bool = False
    has_pending: bool = False
    asked_to_write: bool = False
    has_traces: bool = False
    is_sealed: bool = False
    commit: Execution | None = None
    """The agent's COMMIT, if it has come and waits for the Sync."""
    trail: Trail = field(default_factory=Trail)
    rows: ChangedRows | None = None
    """As last found: before a commit's verdict, and in a dry run. None if the policy has no need of them."""
    row_facts: RowFacts | None = None
    rows_shown: set[str] = field(default_factory=set)
    """The lines that a dry run has sent the agent."""
    verdict: Verdict | None = None
    """Once it allows the commit."""
    _unjudged_weight: int = 0

    @property
    def needs_verdict(self) -> bool:
        delta = self.tally.delta
        is_stopped = self.migration and self.migration.is_stopped
        return self.tally.started and bool(delta.rows or delta.schema_changes or self.asked_to_write or is_stopped)

    @property
    def needs_durable_verdict(self) -> bool:
        return self.needs_verdict and bool(self.tally.xid or self.has_traces)

    def steps(self) -> Steps:
        self.migration = self.migration or Steps()
        return self.migration

    def lower_risk(self, risk: Risk) -> None:
        """A person has approved its riskier writes."""
        self.risk = risk

    def claim(self) -> None:
        self.by_agent = True

    def set_mode(self, *, read_only: bool, writable: bool) -> None:
        self.read_only = read_only
        self.writable |= writable

    def enrol_read(self, execution: Execution) -> None:
        self.executions += 1
        execution.enrol(self.number)

    def enrol_write(self, execution: Execution, agent: Agent, *, is_measured: bool, dry_run: bool) -> None:
        effects, statement = execution.effects, execution.statement
        self.executions += 1
        execution.enrol(self.number, is_pending=True, is_measured=is_measured)
        self.has_pending = True
        self.asked_to_write |= bool(effects.writes) or effects.leaves_traces
        if migration := effects.migration:
            self.asked_to_write |= migration.changes_schema or bool(migration.concerns)
        self.has_traces |= effects.leaves_traces
        if is_measured:
            self.unjudged.append(execution)
            self._unjudged_weight += statement.weight
            if self.risk is None or execution.risk.score > self.risk.score:
                self.risk = execution.risk
            self._may_have_written(execution, agent, dry_run)

    def note_unmeasured(self, execution: Execution, agent: Agent, *, dry_run: bool) -> None:
        """For a read whose code may write. The next measurement finds what it did."""
        if self.writable:
            self._may_have_written(execution, agent, dry_run)

    def _may_have_written(self, execution: Execution, agent: Agent, dry_run: bool) -> None:
        self.is_dry_run |= dry_run
        if agent.review.is_on:
            self.proposal = self.proposal or Proposal()
            self.proposal.add(execution.statement, execution.named, execution.risk, execution.effects.tables)

    def enrol_ending(self, execution: Execution) -> None:
        """The agent's COMMIT or ROLLBACK of a transaction that wrote has that transaction's outcome."""
        self.has_pending = True
        execution.enrol(self.number, is_pending=True)

    def can_measure_together(self, effects: Effects, portal: Portal) -> bool:
        """Whether one measurement can serve the unjudged statements and the next."""
        last = self.unjudged[-1].effects
        # What these say of the counters holds only for a step that has nothing else in it.
        alike = last is effects or not any(each.overcounts or each.checked or each.copying for each in (last, effects))
        has_room = len(self.unjudged) < MAX_UNJUDGED and self._unjudged_weight < _MAX_UNJUDGED_WEIGHT
        # Only its reply tells whether a portal's first Execute has run the write.
        return effects.needs_measurement and alike and has_room and self.unjudged[-1].result is not portal

    def must_measure_before(self, effects: Effects) -> bool:
        """What is taken off the counts for an upsert or a moved row must not be another statement's doing. And rows
        that are about to be destroyed must be told from those that the transaction has written."""
        tally = self.tally
        if not (effects.overcounts or effects.destroys) or self.unjudged or not tally.unmeasured:
            return False
        return tally.is_mixed or tally.only_cause not in (effects, None)

    def forget_unjudged(self) -> None:
        """They have been judged."""
        self.unjudged, self._unjudged_weight = [], 0
        self.tally.forget_precounted()

    def drop_unjudged(self) -> None:
        """They have failed, or were refused."""
        for execution in self.unjudged:
            # Any other has failed by itself, or was skipped.
            if execution.claim or execution.refusal or execution.sqlstate == "25P02":
                execution.result.undo()
        self.forget_unjudged()

    def ask_to_commit(self, execution: Execution) -> None:
        self.commit = execution

    def note_rows(self, rows: ChangedRows) -> None:
        self.rows = rows

    def note_facts(self, facts: RowFacts) -> None:
        self.row_facts = facts

    def note_shown(self, line: str) -> None:
        self.rows_shown.add(line)

    def seal(self) -> None:
        self.is_sealed = True

    def allow(self, verdict: Verdict) -> None:
        self.verdict = verdict

    def save(self, name: str, record: int, portal: int) -> None:
        proposal = self.proposal and self.proposal.copy()
        marks = self.tally.mark(), self.trail.mark()
        steps = len(self.migration.all) if self.migration else 0
        self.savepoints.append(Savepoint(name, *marks, self.risk, proposal, self.read_only, record, portal, steps))

    def release(self, name: str) -> Savepoint:
        while (savepoint := self.savepoints.pop()).name != name:
            pass
        self.read_only = savepoint.read_only  # leaving a savepoint either way restores the access mode
        return savepoint

    def go_back(self, name: str) -> Savepoint:
        self.savepoints.append(savepoint := self.release(name))
        self.risk, self.proposal = savepoint.risk, savepoint.proposal and savepoint.proposal.copy()
        self.tally.go_back(savepoint.mark)
        self.trail.go_back(savepoint.trail)
        if self.migration:
            self.migration.go_back(savepoint.steps)
        return savepoint
