"""What a session asks the server to do for it. It awaits one at a time, and is resumed with the result."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any, Final, Generic, TypeVar

from sqlgate.admission.judge import Judge
from sqlgate.admission.verdict import Admission
from sqlgate.catalog.model import Catalog
from sqlgate.ledger.records import Durable
from sqlgate.rows.reading import Rows

Result = TypeVar("Result")


class Command(Generic[Result]):
    def __await__(self) -> Generator["Command[Result]", Result, Result]:
        return (yield self)


class SyncLedger(Command[Durable]):
    """Put every record so far on disk."""


class RefreshCatalog(Command[Catalog | None]):
    """Make the shared catalog no older than this request. None if the gate's own connection is down."""


class CheckAccess(Command[None]):
    """Take up a changed policy, and end the session if its agent was frozen or its credential revoked."""


class CancelQuery(Command[None]):
    """Send the server a CancelRequest, and wait until it has been delivered."""


class AwaitCancel(Command[None]):
    """Wait until the agent's own CancelRequest has been delivered."""


class GiveWay(Command[None]):
    """Send what is ready, and let other sessions have a turn."""


@dataclass
class Sleep(Command[None]):
    seconds: float


@dataclass
class AdmitElsewhere(Command[Admission]):
    """Judge a large statement in another process."""

    judge: Judge
    sql: bytes


@dataclass
class RunInThread(Command[Result]):
    """Do slow work that touches nothing shared, while other sessions go on."""

    work: Callable[[], Result]


@dataclass
class AskWitness(Command[Rows | None]):
    """Run a query on a second connection, which sees only what has been committed. None if it fails."""

    sql: str
    values: Sequence[str]


class _MoreInput(Command[None]):
    """Not for the server: the session goes on at the next bytes from either side."""


MORE_INPUT: Final[Command[Any]] = _MoreInput()
