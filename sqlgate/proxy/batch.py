"""What the session remembers from one ReadyForQuery to the next."""

from dataclasses import dataclass

from sqlgate.proxy.statement import Statement


@dataclass(slots=True)
class Batch:
    message: bytes = b""
    """The latest."""
    statement: Statement | None = None
    """The one that the latest message is about."""
    bind: bytes = b""
    """The latest Bind."""
    has_portal: bool = False
    """A portal has been bound or run, so ending the transaction early would lose something."""
    only_reads: bool = False
    """Looking ahead has shown that the batch needs no block."""
    in_flight: bool = False
    """Statements have been sent and not waited for."""
    is_implicit_block: bool = False
    """As Postgres has for the statements of one Query and, from 18, for a pipeline."""
    is_repeated: bool = False
    """Its statement is being sent again, after a review."""
    probed: tuple[int, str] | None = None
    """The sweep that was found small enough to run."""

    def clear(self) -> None:
        self.message = self.bind = b""
        self.statement = self.probed = None
        self.has_portal = self.only_reads = self.in_flight = self.is_implicit_block = self.is_repeated = False
