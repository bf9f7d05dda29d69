"""The timeouts that Postgres cannot keep: a risky statement's, work done at commit, a stalled batch,
and a transaction that keeps its locks by staying busy."""

import time
from enum import Enum, auto
from typing import Final

from sqlgate.proxy.session import Session

_MARGIN: Final = 0.25  # the server's own timeout gets the first chance


class Remedy(Enum):
    FLUSH = auto()
    CANCEL = auto()
    DISCONNECT = auto()
    END_TRANSACTION = auto()


class Watchdog:
    def __init__(self, session: Session) -> None:
        self._session = session
        self.saw_activity = True
        self._active_at = self._last_check = time.monotonic()

    def check(self, now: float, agent_is_stuck: bool) -> Remedy | None:
        session, previous, self._last_check = self._session, self._last_check, now
        replies, backend, timeouts = session.replies, session.backend, session.context.timeouts
        if self.saw_activity:
            self.saw_activity, self._active_at = False, now
        if not (replies.expected or backend.in_block or backend.implicit):
            return None
        block, longest = session.transactions.block, session.context.agent.timeouts.transaction
        if block and block.by_agent and block.has_pending and longest and not block.verdict:
            block.writing_since = block.writing_since or previous
            if now - block.writing_since > longest:
                return Remedy.END_TRANSACTION
        queued = [expected.execution for expected in replies.expected if expected.execution]
        if queued and (limit := session.context.agent.timeout_at(queued[0].risk.score)):
            first = queued[0]
            first.running_since = first.running_since or max(first.started, previous)
            if now - first.running_since > limit and not first.timed_out:
                first.timed_out = True
                return Remedy.CANCEL
        quiet = now - self._active_at
        if not replies.expected or agent_is_stuck or replies.copying:
            return Remedy.DISCONNECT if 0 < timeouts["idle_in_transaction"] < quiet else None
        if quiet and queued:
            session.journal.started(queued[0])
        # The server holds back a pipeline's replies, so there is no telling which statement is running.
        if 0 < timeouts["statement"] * max(len(queued), 1) < quiet - _MARGIN:
            self.saw_activity = True
            return Remedy.CANCEL
        return Remedy.FLUSH if quiet and backend.unsynced else None
