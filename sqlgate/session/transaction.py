"""Where the server's transaction stands. Only `Upstream` moves it."""

from functools import reduce
from typing import Final

from sqlgate.admission.permit import Permit
from sqlgate.admission.verdict import Effects
from sqlgate.catalog.model import Catalog
from sqlgate.integrity.tally import Tally
from sqlgate.policy.model import Agent
from sqlgate.session.block import Block
from sqlgate.session.exceptions import BrokenInvariant
from sqlgate.session.portal import Portal
from sqlgate.session.states import FAILED, IDLE, IMPLICIT, READING, TRANSITIONS, Ending, Event, State
from sqlgate.sql.facts import Kind

_MAX_DEFERRED: Final = 64


class Transaction:
    def __init__(self) -> None:
        self.state: State = IDLE
        self.block: Block | None = None
        self._deferred: set[Effects] = set()
        self._blocks = 0
        self._counters_are_zero = True
        self._flush_is_due = False
        self.counter_resets = 0

    @property
    def has_failed(self) -> bool:
        return self.state is FAILED

    @property
    def number(self) -> int:
        """For the ledger: counted per connection, and 0 outside a block."""
        return self.block.number if self.block else 0

    @property
    def is_implicit(self) -> bool:
        return self.state is IMPLICIT or self.state is READING

    def has_begun(self) -> bool:
        return self.state is not IDLE

    def advance(self, event: Event) -> Ending:
        if (row := TRANSITIONS[self.state].get(event)) is None:
            raise BrokenInvariant(f"{event.name} cannot happen to a transaction that is {self.state.name}")
        self.state, ending = row
        if self.state is IDLE:
            self.block = None
            self._deferred.clear()
        return ending

    def open(self, agent: Agent, catalog: Catalog, writable: bool, read_only: bool, chained: bool | None) -> Block:
        self.advance(Event.OPEN)
        self._blocks += 1
        tally = Tally(catalog, needs_baseline=not self._counters_are_zero)
        self.block = Block(self._blocks, agent, tally, writable, read_only, chained)
        return self.block

    def must_measure(self, permit: Permit, portal: Portal) -> bool:
        if (portal.rows or portal.was_fetched) and permit.effects.writes:
            return False  # a write runs to its end at the first Execute; later ones only fetch what it returned
        if permit.statement.admission.kind is Kind.SET_CONSTRAINTS:
            # Before any other statement no trigger can be waiting, and measuring would take a snapshot.
            return bool(self.block and self.block.tally.started)
        return permit.effects.needs_measurement

    def defer(self, effects: Effects) -> None:
        """For a statement whose triggers or cursor may run at commit, and report data then."""
        self._deferred.add(effects)
        if len(self._deferred) > _MAX_DEFERRED:
            self.deferred_limits()

    def deferred_limits(self) -> Effects | None:
        if len(self._deferred) > 1:
            self._deferred = {reduce(Effects.also_limited_by, self._deferred)}
        return next(iter(self._deferred), None)

    def counters_may_have_moved(self) -> None:
        self._counters_are_zero = False

    def counters_were_read(self) -> None:
        """The reading also has the server reset them when it is next idle."""
        self._flush_is_due = True

    def server_is_idle(self) -> None:
        self._counters_are_zero |= self._flush_is_due
        self.counter_resets += self._flush_is_due
        self._flush_is_due = False
