"""The agent's transaction control, which must look the same whoever opened the server's block."""

from typing import Final

from sqlgate.admission import settings
from sqlgate.admission.verdict import Admission
from sqlgate.errors import Refusal
from sqlgate.proxy.backend import Backend
from sqlgate.proxy.block import Block
from sqlgate.proxy.context import Context
from sqlgate.proxy.journal import Journal
from sqlgate.proxy.names import Names
from sqlgate.proxy.statement import Execution, Expected, Statement
from sqlgate.proxy.transactions import Transactions
from sqlgate.proxy.waiting import Fatal
from sqlgate.sql.facts import Kind
from sqlgate.wire import messages

ENDINGS: Final = frozenset({Kind.COMMIT, Kind.ROLLBACK})
SAVEPOINTS: Final = {
    Kind.SAVEPOINT: "SAVEPOINT",
    Kind.RELEASE: "RELEASE SAVEPOINT",
    Kind.ROLLBACK_TO: "ROLLBACK TO SAVEPOINT",
}
_ALREADY_IN_TRANSACTION: Final = b"25001"
_NO_TRANSACTION: Final = "25P01"


class Control:
    def __init__(
        self, backend: Backend, context: Context, journal: Journal, names: Names, transactions: Transactions
    ) -> None:
        self._backend, self._context, self._journal = backend, context, journal
        self._names, self._transactions = names, transactions

    async def run(self, execution: Execution, request: bytes, expected: Expected) -> bool:
        """False if the server can be left to deal with it."""
        block, admission = self._transactions.block, execution.statement.admission
        if admission.kind is Kind.BEGIN:
            await self._begin(execution, request, expected)
        elif admission.kind in ENDINGS and block:
            await self._end(block, execution, request, expected)
        elif admission.kind in SAVEPOINTS and block:
            await self._savepoint(block, execution, request, expected)
        elif admission.kind is Kind.COMMIT:
            self._transactions.committer.commit_outside_block(execution, "chain" in admission.options)
            await self._backend.succeed()
        else:
            return False
        return True

    async def _begin(self, execution: Execution, request: bytes, expected: Expected) -> None:
        transactions = self._transactions
        block, read_only = transactions.block, execution.statement.admission.read_only
        is_new = block is None
        block = block or transactions.track(by_agent=False)
        if not (is_new or block.by_agent):
            execution.quiet = _ALREADY_IN_TRANSACTION
        execution.transaction = block.number
        self._backend.forward(request, expected)
        if is_new or read_only is not None:
            transactions.set_mode(block, read_only)
        await self._backend.succeed()
        block.by_agent = True

    async def _end(self, block: Block, execution: Execution, request: bytes, expected: Expected) -> None:
        transactions, admission = self._transactions, execution.statement.admission
        chain = "chain" in admission.options
        if not block.by_agent:
            if chain:
                raise _needs_block(f"{admission.kind.name} AND CHAIN")
            self._warn("there is no transaction in progress")
        if transactions.has_failed and not block.savepoints:
            inherited = block.chained_read_only  # the failure has undone any other mode
            block.read_only = self._context.wishes_read_only if inherited is None else inherited
        if admission.kind is Kind.COMMIT and not transactions.has_failed:
            await transactions.commit(block, execution, chain=chain)
        else:
            execution.pending = block.asked_to_write
            self._backend.forward(request, expected)  # the server was given a COMMIT as a ROLLBACK
            await self._backend.succeed()
            transactions.ended(block, "rolled_back" if block.asked_to_write else "read")
        if chain:
            # The new transaction inherits the old one's seal, or the mode that it began in.
            chained = transactions.track(by_agent=True, writable=block.writable)
            chained.chained_read_only = block.read_only
            transactions.set_mode(chained, block.read_only, as_asked=False)
            await self._backend.succeed()

    async def _savepoint(self, block: Block, execution: Execution, request: bytes, expected: Expected) -> None:
        transactions, admission = self._transactions, execution.statement.admission
        if not block.by_agent:
            raise _needs_block(SAVEPOINTS[admission.kind])
        if admission.kind is Kind.SAVEPOINT:
            await transactions.catch_up(exactly=True)
        self._backend.forward(request, expected)
        await self._backend.succeed()
        if not execution.tag or not SAVEPOINTS[admission.kind].startswith(execution.tag.decode()):
            raise Fatal("XX000", "sqlgate lost track of a savepoint, so the transaction is rolled back")
        name = admission.target or ""
        if admission.kind is Kind.SAVEPOINT:
            block.save(name, self._journal.latest, self._names.portals)
        elif admission.kind is Kind.RELEASE:
            block.release(name)
        else:
            savepoint = block.go_back(name)
            self._names.go_back(savepoint.portals)
            if block.has_pending:
                self._journal.ended(block.number, "rolled_back", after=savepoint.record)
            self._context.undone(transaction_over=False)

    def follow_mode(self, statement: Statement) -> None:
        admission = statement.admission
        if "session" in admission.options:
            wish = "on" if admission.read_only else "off"
            self._backend.run_once(f"SET {settings.WISHED_READ_ONLY} = {wish}".encode())
        elif block := self._transactions.block:
            self._transactions.set_mode(block, admission.read_only)

    def as_outside_block(self, admission: Admission) -> None:
        """The gate's own block must not let through what needs one of the agent's."""
        if admission.kind is Kind.LOCK:
            raise _needs_block("LOCK TABLE")
        if admission.kind is Kind.DECLARE and "hold" not in admission.options:
            raise _needs_block("DECLARE CURSOR")
        for word in admission.options & {"local", "transaction", "constraints"}:
            self._warn(_needs_block(f"SET {word.upper()}").message)

    def _warn(self, message: str) -> None:
        self._backend.replies.emit(messages.error(_NO_TRANSACTION, message, severity="WARNING"))


def _needs_block(command: str) -> Refusal:
    return Refusal("syntax", f"{command} can only be used in transaction blocks", sqlstate=_NO_TRANSACTION)
