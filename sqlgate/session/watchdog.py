"""The timeouts that Postgres cannot keep: a risky statement's, work done at commit, a stalled batch,
and a transaction that keeps its locks by staying busy."""

from typing import Final

from sqlgate.session.exceptions import Fatal
from sqlgate.session.execution import Execution
from sqlgate.session.parts import Parts, Stage
from sqlgate.session.states import IDLE

_MARGIN: Final = 0.25  # the server's own timeout gets the first chance
_LAST_ANSWER: Final = 5.0  # seconds for which an agent that has lost its access is owed the answer to a COMMIT


class Watchdog(Stage):
    """It counts the seconds between ticks, so that setting the clock ends no session."""

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self._quiet = self._writing = self._running = self._evicted_for = 0.0
        self._has_cancelled_commit = False
        self._block = 0
        self._first: Execution | None = None

    def must_cancel(self, seconds: float, *, was_active: bool, agent_is_stuck: bool, gate_is_busy: bool) -> bool:
        """For a tick that many seconds after the last. Raises Fatal if the session must end."""
        if eviction := self._cancellation.eviction:
            return self._must_cancel_commit(eviction, seconds)
        upstream, timeouts = self._upstream, self._context.settings.timeouts
        self._quiet = 0.0 if was_active else self._quiet + seconds
        if not upstream.owed and self._transaction.state is IDLE:
            self._first = None
            return False
        self._time_transaction(seconds)
        queued = [expected.execution for expected in upstream.owed if expected.execution]
        if queued and self._has_timed_out(queued[0], seconds):
            return True
        if gate_is_busy and not (upstream.owed or agent_is_stuck):
            # Any message stops the server's idle timer. It runs on for a sync, so that a stuck disk keeps no locks.
            if (block := self._transaction.block) and not block.verdict:
                upstream.flush()
            return False
        if not upstream.owed or agent_is_stuck or upstream.is_copying:
            if 0 < timeouts["idle_in_transaction"] < self._quiet:
                raise Fatal("25P03", "terminating connection due to idle-in-transaction timeout")
            return False
        if self._quiet and queued:
            self._journal.started(queued[0])
        # The server holds back a pipeline's replies, so there is no telling which statement is running.
        if 0 < timeouts["statement"] * max(len(queued), 1) < self._quiet - _MARGIN:
            self._quiet = -seconds
            return True
        if self._quiet > 0 and upstream.is_unsynced:
            upstream.flush()
        return False

    def _must_cancel_commit(self, why: Fatal, seconds: float) -> bool:
        """A held cursor lets the agent choose how long its COMMIT takes, and one that does not read can stall it."""
        self._evicted_for += seconds
        if self._evicted_for > _LAST_ANSWER:
            raise why
        is_due = bool(self._upstream.owed) and not self._has_cancelled_commit
        self._has_cancelled_commit |= is_due
        return is_due

    def _time_transaction(self, seconds: float) -> None:
        block, longest = self._transaction.block, self._context.agent.timeouts.transaction
        if block and block.by_agent and block.has_pending and longest and not block.verdict:
            self._writing = seconds + (self._writing if block.number == self._block else 0)
            self._block = block.number
            if self._writing > longest:
                raise Fatal("25P04", "terminating connection due to transaction timeout")

    def _has_timed_out(self, first: Execution, seconds: float) -> bool:
        self._running = self._running + seconds if first is self._first else min(seconds, self._clock() - first.started)
        self._first, limit = first, self._context.agent.timeout_at(first.risk.score)
        if limit and self._running > limit and not first.timed_out:
            first.time_out()
            return True
        return False
