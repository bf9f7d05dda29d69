"""The states of the server's transaction, and every way from one to another.

A session's default is read-only, so only a block that the gate opened or set READ WRITE can write. What the
agent sends outside a block therefore goes one of two ways. If it only reads, it runs in Postgres's implicit
transaction (IMPLICIT, then READING once there is a snapshot). If it may write, the gate first sends a BEGIN
of its own (WRAPPED), and commits where the implicit transaction would have ended. The agent's own BEGIN
makes a block EXPLICIT. Either kind passes through COMMITTING, where it is measured and judged, and where
nothing of the agent's is sent.

The end of a transaction changes what text means. Even a commit ends SET LOCAL and closes portals. A rollback
also restores the search path and the temporary tables, and drops the cursors made since. An implicit
transaction ends in more ways than Sync: COMMIT and ROLLBACK end it with only a warning, and DISCARD ALL commits
by itself. So each row of the table says how the transaction ends, and `Upstream` applies that in one place.

A pair that is not in the table is a bug in the gate, and ends the session.
"""

from enum import IntEnum, auto
from typing import Final


class State(IntEnum):
    IDLE = auto()
    IMPLICIT = auto()
    READING = auto()
    WRAPPED = auto()
    EXPLICIT = auto()
    FAILED = auto()
    COMMITTING = auto()


class Event(IntEnum):
    SEND = auto()  # a message of the agent's that takes no snapshot, such as SET
    SNAPSHOT = auto()  # any other
    OPEN = auto()  # a BEGIN is sent, the gate's or the agent's
    BEGIN = auto()  # the agent's succeeded
    SYNC = auto()  # a Sync or a Query ended with no error
    ERROR = auto()  # it ended with one
    SETTLE = auto()  # the gate starts to commit
    COMMIT = auto()
    ROLLBACK = auto()
    ROLLBACK_TO = auto()
    DISCARD_ALL = auto()


class Ending(IntEnum):
    NONE = 0
    KEPT = auto()
    UNDONE = auto()
    UNDONE_TO_SAVEPOINT = auto()


IDLE, IMPLICIT, READING, WRAPPED, EXPLICIT, FAILED, COMMITTING = State
_NONE, _KEPT, _UNDONE, _TO_SAVEPOINT = Ending

TRANSITIONS: Final[dict[State, dict[Event, tuple[State, Ending]]]] = {
    IDLE: {
        Event.SEND: (IMPLICIT, _NONE),
        Event.SNAPSHOT: (READING, _NONE),
        Event.OPEN: (WRAPPED, _NONE),
        Event.SYNC: (IDLE, _NONE),
        Event.ERROR: (IDLE, _UNDONE),
        Event.COMMIT: (IDLE, _KEPT),
    },
    IMPLICIT: {
        Event.SEND: (IMPLICIT, _NONE),
        Event.SNAPSHOT: (READING, _NONE),
        Event.OPEN: (WRAPPED, _NONE),
        Event.SYNC: (IDLE, _KEPT),
        Event.ERROR: (IDLE, _UNDONE),
        Event.COMMIT: (IDLE, _KEPT),
        Event.ROLLBACK: (IDLE, _UNDONE),
        Event.DISCARD_ALL: (IDLE, _KEPT),
    },
    READING: {
        Event.SEND: (READING, _NONE),
        Event.SNAPSHOT: (READING, _NONE),
        Event.OPEN: (WRAPPED, _NONE),  # too late for READ WRITE
        Event.SYNC: (IDLE, _KEPT),
        Event.ERROR: (IDLE, _UNDONE),
        Event.COMMIT: (IDLE, _KEPT),
        Event.ROLLBACK: (IDLE, _UNDONE),
        Event.DISCARD_ALL: (IDLE, _KEPT),
    },
    WRAPPED: {
        Event.SEND: (WRAPPED, _NONE),
        Event.SNAPSHOT: (WRAPPED, _NONE),
        Event.BEGIN: (EXPLICIT, _NONE),
        Event.SETTLE: (COMMITTING, _NONE),
        Event.ROLLBACK: (IDLE, _UNDONE),  # the agent's, or the gate's after an error
    },
    EXPLICIT: {
        Event.SEND: (EXPLICIT, _NONE),
        Event.SNAPSHOT: (EXPLICIT, _NONE),
        Event.BEGIN: (EXPLICIT, _NONE),
        Event.SYNC: (EXPLICIT, _NONE),
        Event.ERROR: (FAILED, _NONE),
        Event.SETTLE: (COMMITTING, _NONE),
        Event.ROLLBACK: (IDLE, _UNDONE),
        Event.ROLLBACK_TO: (EXPLICIT, _TO_SAVEPOINT),
    },
    FAILED: {
        Event.SEND: (FAILED, _NONE),
        Event.SNAPSHOT: (FAILED, _NONE),
        Event.SYNC: (FAILED, _NONE),
        Event.ERROR: (FAILED, _NONE),
        Event.ROLLBACK: (IDLE, _UNDONE),  # the agent's COMMIT too
        Event.ROLLBACK_TO: (EXPLICIT, _TO_SAVEPOINT),
    },
    COMMITTING: {
        Event.COMMIT: (IDLE, _KEPT),
        Event.ROLLBACK: (IDLE, _UNDONE),  # refused, failed, or a dry run
    },
}

STATUS_AT_REST: Final = {IDLE: b"I", EXPLICIT: b"T", FAILED: b"E"}
"""What ReadyForQuery must say. The agent is never told that it is ready in another state."""
