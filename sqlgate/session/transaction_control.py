"""Opens, seals and ends the server's transaction. It is part of `Upstream`, and sends none of the agent's text.

`commit` raises `BrokenInvariant` unless the transaction has been measured and judged, and its record is on disk.
"""

from typing import Final

from sqlgate.admission import settings
from sqlgate.admission.permit import Statement
from sqlgate.admission.verdict import Effects
from sqlgate.integrity import snapshot
from sqlgate.ledger.records import Durable
from sqlgate.session.block import Block
from sqlgate.session.context import Context
from sqlgate.session.exceptions import BrokenInvariant, Failed, Fatal
from sqlgate.session.execution import Execution
from sqlgate.session.internal import InternalStatement
from sqlgate.session.names import Names
from sqlgate.session.pipeline import Pipeline
from sqlgate.session.states import COMMITTING, FAILED, READING, Ending, Event
from sqlgate.session.transaction import Transaction
from sqlgate.sql.facts import Kind

_BEGIN: Final = {True: InternalStatement("BEGIN READ WRITE"), False: InternalStatement("BEGIN READ ONLY")}
_MODE: Final = {
    True: InternalStatement("SET TRANSACTION READ WRITE"),
    False: InternalStatement("SET TRANSACTION READ ONLY"),
}
_COMMIT: Final = {False: InternalStatement("COMMIT"), True: InternalStatement("COMMIT AND CHAIN")}
_ROLLBACK: Final = {False: InternalStatement("ROLLBACK"), True: InternalStatement("ROLLBACK AND CHAIN")}
_SETTLE: Final = InternalStatement("SET CONSTRAINTS ALL IMMEDIATE")
_BASELINE: Final = InternalStatement(snapshot.BASELINE)
_SNAPSHOT: Final = Event.SNAPSHOT


class TransactionControl:
    def __init__(self, context: Context, transaction: Transaction, names: Names, pipeline: Pipeline) -> None:
        self._context, self._transaction, self._names, self._pipeline = context, transaction, names, pipeline

    def advance(self, event: Event, to_portal: int = 0) -> None:
        """Moves the transaction along a row of the table, and takes up what its end means for names and settings."""
        if event is Event.ERROR and self._transaction.is_implicit:  # it may have come as that committed
            self._names.note_failed_commit()
        ending = self._transaction.advance(event)
        self._names.note_named(None)
        if ending is Ending.UNDONE_TO_SAVEPOINT:
            self._names.go_back(to_portal)
            self._context.transaction_ended(whole=False, undone=True)
        elif ending:
            self._names.end_transaction(committed=ending is Ending.KEPT)
            self._context.transaction_ended(whole=True, undone=ending is Ending.UNDONE)
        elif event is Event.BEGIN and (block := self._transaction.block):
            block.claim()

    def wrap(self) -> Block:
        """Opens the gate's own block, round what would have been an implicit transaction."""
        context, read_only = self._context, self._context.settings.wishes_read_only
        writable = context.may_write and not read_only and self._transaction.state is not READING
        block = self.open(writable=writable, read_only=read_only)
        self._pipeline.run(_BEGIN[writable])
        return block

    def chain(self, ended: Block, read_only: bool) -> None:
        """After AND CHAIN. The new transaction inherits the old one's seal, or the mode that it began in."""
        self.open(writable=ended.writable, chained=read_only)
        self.advance(Event.BEGIN)
        self._set_mode(read_only, as_asked=False)

    async def chain_again(self, block: Block) -> None:
        """An error of the gate's has failed a chained block before the agent used it. A new one takes its place."""
        self.roll_back(chain=True)
        self.advance(Event.ROLLBACK)
        self.chain(block, block.read_only)
        try:
            await self._pipeline.succeed()
        except Failed:
            raise Fatal("57014", "the transaction has ended, and the next one was interrupted as it began") from None

    def touch(self, by: Effects, *, is_measured: bool = False) -> None:
        """Comes before any message that could run the database's code, so that gate 2 counts what it does."""
        transaction = self._transaction
        transaction.advance(_SNAPSHOT)
        if (block := transaction.block) and (block.writable or is_measured) and transaction.state is not FAILED:
            self._start_counting(block, by)

    def _start_counting(self, block: Block, by: Effects | None) -> None:
        if block.tally.needs_baseline:
            block.tally.start_from(self._pipeline.run(_BASELINE))
        block.tally.touch(self._context.catalog, by)
        self._transaction.counters_may_have_moved()

    def settle(self, block: Block) -> None:
        """Fires the deferred triggers, which would otherwise run after the measurement."""
        self._start_counting(block, None)
        self._pipeline.run(_SETTLE)

    def seal(self, block: Block) -> None:
        """Anything that writes after this fails."""
        self._pipeline.run(_MODE[False])
        block.seal()

    async def commit(self, durable: Durable | None, execution: Execution | None, *, chain: bool) -> None:
        """The only COMMIT that the server is ever sent. The execution is the agent's COMMIT, if it sent one."""
        if block := self._transaction.block:
            tally, verdict = block.tally, block.verdict
            if self._transaction.state is not COMMITTING or tally.unmeasured or (tally.started and not block.is_sealed):
                raise BrokenInvariant("a transaction was to commit unmeasured")
            if block.needs_verdict and not (verdict and verdict.allowed):
                raise BrokenInvariant("a transaction was to commit unjudged")
            if block.needs_durable_verdict and not (verdict and durable and durable.seq >= verdict.seq):
                raise BrokenInvariant("a transaction was to commit before its record was on disk")
        not_run: list[bool] = []
        self._pipeline.end_transaction(_COMMIT[chain], execution, if_not_run=lambda: not_run.append(True))
        await self._pipeline.wait()
        if not_run:
            self._names.note_failed_commit()
            raise Failed
        self.advance(Event.COMMIT)

    def roll_back(self, execution: Execution | None = None, *, chain: bool = False) -> None:
        self._pipeline.close_portal(_ROLLBACK[chain])  # a cancel may have left the last try's
        self._pipeline.end_transaction(_ROLLBACK[chain], execution)

    def abort(self) -> None:
        """Fails the server's transaction as any error would. A syntax error works in every state."""
        self._pipeline.parse_once(b"sqlgate refused a statement")

    def open(self, *, writable: bool, read_only: bool = False, chained: bool | None = None) -> Block:
        return self._transaction.open(self._context.agent, self._context.catalog, writable, read_only, chained)

    def follow_mode(self, statement: Statement, is_new_block: bool) -> None:
        """Follows the agent's BEGIN or SET TRANSACTION with the mode that the policy allows."""
        admission = statement.admission
        if admission.read_only is not None and "session" in admission.options:
            wish = "on" if admission.read_only else "off"
            self._pipeline.run_once(f"SET {settings.WISHED_READ_ONLY} = {wish}".encode())
        elif admission.read_only is not None or (is_new_block and admission.kind is Kind.BEGIN):
            self._set_mode(admission.read_only)

    def _set_mode(self, read_only: bool | None, *, as_asked: bool = True) -> None:
        if block := self._transaction.block:
            wanted = self._context.settings.wishes_read_only if read_only is None else read_only
            writable = self._context.may_write and not wanted
            block.set_mode(read_only=wanted, writable=writable)
            if not as_asked or writable != (read_only is False):
                self._pipeline.run(_MODE[writable])
