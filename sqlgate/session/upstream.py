"""The one door to the server. It owns the send buffer, the replies that are owed, and the agent's names.

The agent's text reaches the server only as a judged statement, and runs only under a permit. Each method
raises `Outdated` unless the verdict's stamp is current, and `BrokenInvariant` unless the verdict is the one on
that very statement or portal, a write has a measured transaction, and a COMMIT has its record on disk.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Final

from sqlgate.admission import settings
from sqlgate.admission.authorize import check_input
from sqlgate.admission.migrations.no_ops import STAND_IN
from sqlgate.admission.permit import Permit, Statement
from sqlgate.admission.pins import in_ascii
from sqlgate.admission.verdict import Effects, Routine
from sqlgate.errors import Refusal
from sqlgate.integrity.snapshot import Row
from sqlgate.ledger.records import Durable
from sqlgate.session import planner
from sqlgate.session.context import Context
from sqlgate.session.downstream import Downstream
from sqlgate.session.exceptions import BrokenInvariant, Failed, Outdated
from sqlgate.session.execution import Execution
from sqlgate.session.host import Host
from sqlgate.session.internal import ONCE, InternalStatement
from sqlgate.session.journal import Journal
from sqlgate.session.names import Names, Undo
from sqlgate.session.pipeline import Pipeline
from sqlgate.session.portal import Portal, Prepared
from sqlgate.session.replies import BOUND, CLOSED, DESCRIBED, EXECUTED, PARSED, QUERIED, Expected, Replies
from sqlgate.session.states import FAILED, IDLE, Event
from sqlgate.session.transaction import Transaction
from sqlgate.session.transaction_control import TransactionControl
from sqlgate.sql.facts import STAND_INS, Kind
from sqlgate.sql.grammar import quote_name, tokens
from sqlgate.wire import messages
from sqlgate.wire.messages import ALL_ROWS, FLUSH_MESSAGE, PORTAL, STATEMENT
from sqlgate.wire.trimming import with_more_formats, with_no_formats

# These run none of the database's code and take no snapshot, so SET TRANSACTION may still follow.
INERT: Final = frozenset(
    {Kind.BEGIN, Kind.COMMIT, Kind.ROLLBACK, Kind.SAVEPOINT, Kind.RELEASE, Kind.ROLLBACK_TO, Kind.EMPTY}
    | {Kind.SET, Kind.SHOW, Kind.LOCK, Kind.UNLISTEN, Kind.DISCARD_ALL, Kind.SET_CONSTRAINTS}
)
_TAKE_NO_SNAPSHOT: Final = INERT | STAND_INS
_DEFAULT_MODE: Final = {
    True: InternalStatement(f"SET {settings.READ_ONLY_DEFAULT} = off"),
    False: InternalStatement(f"SET {settings.READ_ONLY_DEFAULT} = on"),
}
# As bytes, since the client's encoding may lack a character.
_CURSORS: Final = InternalStatement(
    """SELECT pg_catalog.convert_to(name, bytes), pg_catalog.convert_to(statement, bytes), is_holdable
    FROM pg_catalog.pg_cursor(), (SELECT CASE WHEN pg_catalog.getdatabaseencoding() OPERATOR(pg_catalog.=) 'SQL_ASCII'
        THEN 'SQL_ASCII' ELSE 'UTF8' END::pg_catalog.name) AS encoding (bytes)"""
)
_BARE_BEGIN: Final = {True: messages.query(b"BEGIN READ WRITE"), False: messages.query(b"BEGIN")}
_SEND, _READ = Event.SEND, Routine.READ


def takes_snapshot(statement: Statement) -> bool:
    """Even to parse, describe or bind it."""
    return statement.admission.kind not in _TAKE_NO_SNAPSHOT or bool(statement.types)


def _bound(statement: Statement, added: Effects | None) -> bytes:
    if added and added.hides_rows:
        return with_no_formats(statement.bound)
    if added and added.returning:
        return with_more_formats(statement.bound, len(added.returning.sides))
    return statement.bound


def _unnamed_ending(describes: bool, row_limit: bytes) -> bytes:
    return messages.DESCRIBE_UNNAMED * describes + messages.execute(b"", row_limit)


class WholeEnding:
    """What may follow the Bind in a request that is sent whole."""

    def __init__(self, describes: bool, row_limit: bytes) -> None:
        self.describes, self.row_limit = describes, row_limit
        self.messages = _unnamed_ending(describes, row_limit) + messages.SYNC_MESSAGE
        self.describing = _unnamed_ending(True, row_limit) + messages.SYNC_MESSAGE


_ENDINGS: Final = [WholeEnding(describes, limit) for describes in (False, True) for limit in (ALL_ROWS, b"\0\0\0\1")]
WHOLE_ENDINGS: Final = {ending.messages: ending for ending in _ENDINGS}


class Upstream:
    def __init__(
        self,
        host: Host,
        context: Context,
        transaction: Transaction,
        downstream: Downstream,
        journal: Journal,
        clock: Callable[[], float],
    ) -> None:
        self._host, self._context, self._transaction, self._downstream = host, context, transaction, downstream
        self._names = names = Names(context)
        self._replies = replies = Replies(host, context, transaction, downstream, journal, clock)
        self._pipeline = pipeline = Pipeline(replies, transaction, downstream)
        self.owed = replies.owed
        self.receive, self.receive_whole, self.take = replies.receive, replies.receive_whole, pipeline.take
        self.key, self.forget_unnamed, self.has_bound_write = names.key, names.forget_unnamed, names.has_bound_write
        self._forget_unnamed_portal: Undo = names.forget_unnamed_portal
        self.prepared, self.find_prepared, self.named_by = names.prepared, names.find_prepared, names.named_by
        self.portal, self.find_portal = names.portal, names.find_portal
        # The gate's own statements, whose text is none of the agent's or is only parsed or planned.
        self.run_internal, self.run_once, self.parse_once = pipeline.run, pipeline.run_once, pipeline.parse_once
        self.try_internal, self.note_answered = pipeline.attempt, pipeline.note_answered
        self.sync, self.wait, self.succeed = pipeline.sync, pipeline.wait, pipeline.succeed
        self._control = control = TransactionControl(context, transaction, names, pipeline)
        self.advance, self.wrap, self.chain, self.touch = control.advance, control.wrap, control.chain, control.touch
        self.settle, self.seal, self.commit = control.settle, control.seal, control.commit
        self.roll_back, self.abort, self.chain_again = control.roll_back, control.abort, control.chain_again

    @property
    def status(self) -> bytes:
        """As of the server's latest ReadyForQuery."""
        return self._replies.status

    @property
    def has_output(self) -> bool:
        return self._pipeline.has_output

    @property
    def is_full(self) -> bool:
        return self._pipeline.is_full

    @property
    def is_waiting(self) -> bool:
        return self._pipeline.is_waiting

    @property
    def is_caught_up(self) -> bool:
        return self._pipeline.is_caught_up

    @property
    def is_unsynced(self) -> bool:
        return self._pipeline.is_unsynced

    @property
    def has_unsynced_run(self) -> bool:
        return self._pipeline.has_unsynced_run

    @property
    def is_copying(self) -> bool:
        return self._replies.is_copying

    @property
    def may_yet_refuse(self) -> bool:
        """Whether a statement that the server has been sent could still be refused."""
        block = self._transaction.block
        return self._pipeline.in_flight or bool(block and block.unjudged)

    @property
    def latest_portal(self) -> int:
        return self._names.latest_portal

    # The agent's messages.

    def check_statement(self, statement: Statement) -> None:
        """Raises the refusal of text that the server must not even parse."""
        check_input(statement)
        if name := statement.admission.target or statement.admission.executes:
            self._names.check_sql_name(name)

    def parse(self, name: bytes, statement: Statement, *, describe: bool = True) -> Prepared:
        key, prepared = self.key(name), self._as_parsed(statement)
        self.check_statement(statement)
        if key:
            self._names.check_room(statement, as_portal=False)
        request = messages.parse(name, statement.encoded(), statement.types or b"\0\0")
        self._before_naming(statement)
        undo = self._names.set_prepared(key, prepared)
        on_error = None if key else partial(self.forget_prepared, key)  # the server drops the old one first
        self._pipeline.send(request, Expected(PARSED, True, statement=statement, undo=undo, on_error=on_error))
        self._names.note_named(statement)
        if describe and statement.admission.kind is Kind.QUERY and not statement.admission.runs_another:
            self._pipeline.describe(name, prepared)  # if it must be prepared again, its columns must stay the same
        return prepared

    def try_prepare(self, key: bytes, statement: Statement) -> Prepared:
        """Has the server describe new text for a prepared statement, and leaves that statement as it is."""
        prepared, trial = self.prepared(key), self._as_parsed(statement)
        self._before_naming(statement)
        if statement.admission.runs_another:
            self._before_describing(statement)
        if not prepared.parameter_types:  # it has not been described
            self._pipeline.describe(statement.stamp.encode(key), prepared)
        text, types = statement.stamp.encode(statement.query()), prepared.parameter_types or statement.types
        self._pipeline.parse_once(text, statement, types)
        self._pipeline.describe(ONCE, trial)
        return trial

    def prepare_again(self, key: bytes, trial: Prepared) -> None:
        statement = trial.statement
        name, text = statement.stamp.encode(key), statement.stamp.encode(statement.query())
        self._before_naming(statement)
        self._pipeline.send(messages.close(STATEMENT, name), Expected(CLOSED, undo=self._names.set_prepared(key, None)))
        expected = Expected(PARSED, statement=statement, undo=self._names.set_prepared(key, trial))
        self._pipeline.send(messages.parse(name, text, trial.parameter_types), expected)

    def bind(self, portal_name: bytes, name: bytes, statement: Statement, *, for_agent: bool = True) -> Portal:
        key = self.key(portal_name) if portal_name else b""
        self._require_prepared(name, statement)
        check_input(statement)
        if key:
            self._names.check_room(statement, as_portal=True)
        self._before_naming(statement)
        portal, undo = self._names.open_portal(key, portal_name, statement)
        request = messages.bind(portal_name, name, _bound(statement, portal.added))
        is_steered = statement.admission.effects.avoids_index_scans and self._avoid_index_scans()
        # A Bind that fails may have left an empty portal in the unnamed one's place.
        on_error = None if key else self._forget_unnamed_portal
        self._pipeline.send(request, Expected(BOUND, for_agent, statement=statement, undo=undo, on_error=on_error))
        if is_steered:
            self._pipeline.run(planner.AS_BEFORE)
        self._names.note_named(statement)
        return portal

    def describe(self, subject: bytes, name: bytes) -> None:
        key, prepared = self.key(name), None
        if subject == STATEMENT:
            prepared = self.prepared(key)
            statement: Statement | None = prepared.statement
            self._before_naming(prepared.statement)
            added = prepared.added or prepared.statement.admission.effects.if_adding_columns
        else:
            portal = self.find_portal(key) if key else self.portal(key)
            statement, added = (portal.statement, portal.added) if portal else (None, None)
            self._transaction.advance(_SEND)
        if statement and statement.admission.runs_another:
            self._before_describing(statement)
        if added and added.hides_rows and self._transaction.state is FAILED:
            self._describe_as_empty(prepared)
            return
        expected = Expected(DESCRIBED, for_agent=True, statement=statement, described=prepared, added=added)
        self._pipeline.send(messages.describe(subject, name), expected)

    def _as_parsed(self, statement: Statement) -> Prepared:
        """An EXECUTE or a FETCH keeps the columns that it was parsed with, whatever its name later stands for."""
        admission = statement.admission
        named = self._names.find_named(statement) if admission.runs_another and not admission.explains else None
        return Prepared(statement, named.statement.admission.effects.if_adding_columns if named else None)

    def _describe_as_empty(self, prepared: Prepared | None) -> None:
        """A failed block describes only what has no columns, which the agent's text has and the gate's has not."""
        if prepared:
            self._pipeline.parse_once(b"", types=prepared.parameter_types or prepared.statement.types)
            self._pipeline.send(messages.describe(STATEMENT, ONCE), Expected(DESCRIBED, for_agent=True))
        else:
            self._pipeline.send(messages.close(STATEMENT, ONCE), Expected(CLOSED, owes_no_data=True))

    def _before_describing(self, statement: Statement) -> None:
        """Postgres follows an EXECUTE or a FETCH to what it names, and crashes if that ends at a closed cursor."""
        admission, named = statement.admission, self._names.find_named(statement)
        inner = named.statement.admission if named else None
        # A statement that executes itself has no columns, so the server stops there.
        if inner and inner.runs_another and not (admission.executes and inner.executes == admission.executes):
            raise Refusal("statement", "EXECUTE, FETCH and MOVE can name only a query", "Send the statement itself.")
        is_just_named = statement is self._names.just_named
        if admission.kind is Kind.FETCH and not is_just_named and self._transaction.state is not FAILED:
            self._pipeline.send(
                messages.describe(PORTAL, statement.stamp.encode(admission.named_key)), Expected(DESCRIBED)
            )

    def close(self, subject: bytes, name: bytes) -> None:
        """It begins no transaction."""
        key = self.key(name)
        self._names.note_named(None)
        undo = self._names.set_prepared(key, None) if subject == STATEMENT else self._names.close_portal(key)
        self._pipeline.send(messages.close(subject, name), Expected(CLOSED, for_agent=True, undo=undo))

    def run(self, permit: Permit, portal: Portal, row_limit: bytes = ALL_ROWS) -> Execution:
        """Sends the Execute or, for a portal with no name, the Query."""
        statement, effects, context = permit.statement, permit.effects, self._context
        if portal.name is None:
            request, ends = messages.query(statement.encoded()), QUERIED
        else:
            # A row limit would suspend the portal on rows that nobody sees.
            request, ends = messages.execute(portal.name, ALL_ROWS if effects.hides_rows else row_limit), EXECUTED
            if permit.risk.score and context.agent.timeout_at(permit.risk.score):
                request = FLUSH_MESSAGE + request + FLUSH_MESSAGE  # so that it can be timed
        is_new_block, added = self._transaction.block is None, effects.if_adding_columns
        if context.scanner and portal.name is not None and statement.admission.runs_another:
            self._before_describing(statement)
        is_noted = effects.hides_rows or not statement.admission.plain
        undo = portal.reset if is_noted and not portal.has_run else None  # the server may skip it
        execution = self.stand_in(permit, portal)
        if context.scanner and portal.name is not None:
            # The agent need not ask for a portal's column types, but scanning needs them.
            self._pipeline.send(messages.describe(PORTAL, portal.name), Expected(DESCRIBED, added=added))
        is_planned = (portal.name is not None and statement.admission.plain) or statement.admission.kind is Kind.FETCH
        is_steered = effects.avoids_index_scans and not is_planned and self._avoid_index_scans()
        self._pipeline.send_run(request, Expected(ends, True, execution, undo=undo, added=added))
        if is_steered:
            self._pipeline.run(planner.AS_BEFORE)
        if not statement.admission.plain:
            self._control.follow_mode(statement, is_new_block)
            if effects.changes_settings:
                context.settings_may_have_changed(statement.admission)
        return execution

    def explain(self, permit: Permit, query: bytes) -> list[Row]:
        """It is planned as it would run, since the server may keep the plan."""
        if not permit.statement.bound and b"$" in query and (unbound := tokens(query, only={"PARAM"})):
            name = query[unbound[0].start : unbound[0].end].decode()
            raise Refusal("syntax", f"there is no parameter {name}", sqlstate="42P02")
        is_steered = permit.effects.avoids_index_scans and self._avoid_index_scans()
        rows = self._pipeline.explain(permit.statement, query)
        if is_steered:
            self._pipeline.run(planner.AS_BEFORE)
        return rows

    def _avoid_index_scans(self) -> bool:
        if self._transaction.state is not FAILED:
            self._pipeline.run(planner.NO_INDEX_SCANS)
        return self._transaction.state is not FAILED

    def stand_in(self, permit: Permit, portal: Portal) -> Execution:
        """Takes the permit and sends nothing, for a COMMIT, which the gate's own will stand in for."""
        statement, transaction = permit.statement, self._transaction
        admission, result = statement.admission, portal
        self._names.note_named(None)
        self._require_current(statement)
        if portal.statement is not statement or not self._names.holds(portal):
            raise BrokenInvariant("a permit was offered for another portal")
        is_measured, block = transaction.must_measure(permit, portal), transaction.block
        if is_measured and not block:
            raise BrokenInvariant("a write has no transaction to be measured in")
        if not block and self._replies.status != b"I":
            raise BrokenInvariant("the server is in a block that the gate has ended")
        if not admission.plain:
            result = self._start_alone(permit, portal)
            block = transaction.block
        elif permit.effects.hides_rows:
            portal.start(None)
        if portal.name or result is not portal:
            portal.permit()
            result.permit()
        if admission.kind in _TAKE_NO_SNAPSHOT and not is_measured:
            transaction.advance(_SEND)
        else:
            self.touch(admission.effects, is_measured=is_measured)
        unnamed = self.find_prepared(b"")
        execution = Execution(statement, permit.effects, result, permit.issued, permit.risk, permit.named, unnamed)
        if is_measured or "hold" in admission.options:
            transaction.defer(permit.effects)
        if block and permit.effects.may_write_unmeasured:
            block.note_unmeasured(execution, self._context.agent, dry_run=self._context.settings.dry_run)
        if block and permit.effects.needs_write and transaction.state is not FAILED:
            context = self._context
            if is_measured or not permit.effects.needs_measurement:
                block.enrol_write(execution, context.agent, is_measured=is_measured, dry_run=context.settings.dry_run)
                return execution
        if block:
            block.enrol_read(execution)
        return execution

    def answer(self, permit: Permit, portal: Portal, tag: str) -> Execution:
        """Runs nothing, and gives the agent this tag."""
        execution = self.stand_in(permit, portal)
        execution.answer_as(tag.encode())
        self._pipeline.run_once_as(STAND_IN.encode(), execution)
        return execution

    async def maintain(self, execution: Execution, durable: Durable) -> None:
        """Runs index work or VACUUM, which changes no row and cannot run in a transaction."""
        statement, migration, context = execution.statement, execution.effects.migration, self._context
        if not (migration and migration.outside_transaction and 0 < execution.record <= durable.seq):
            raise BrokenInvariant("a statement was to run unmeasured, and is no recorded maintenance")
        text = statement.encoded()
        self.sync()
        await self.succeed()
        self.advance(Event.SYNC)
        with context.writable_by_default():
            self._pipeline.run(_DEFAULT_MODE[True])
            await self.succeed()
            self._pipeline.run_once_as(text, execution)
            self.sync()
            self._pipeline.run(_DEFAULT_MODE[False])
            await self.wait()

    def _start_alone(self, permit: Permit, portal: Portal) -> Portal:
        """For a statement that is not plain. Returns the portal whose totals its rows add to."""
        self._names.check_target(portal)
        admission, named = permit.statement.admission, self._names.named_by(portal)
        if (named.statement if named else None) is not permit.named:
            raise BrokenInvariant("a permit was offered for another prepared statement or cursor")
        if named:
            self._require_current(named.statement)
        if admission.kind in (Kind.PREPARE, Kind.DECLARE):
            self._names.check_room(permit.statement, as_portal=admission.kind is Kind.DECLARE)
        if self._transaction.block is None:
            if admission.kind is Kind.BEGIN:
                self._control.open(writable=False)
            elif admission.read_only is False and "session" not in admission.options:
                raise BrokenInvariant("an implicit transaction was to be made read-write")
        portal.start(named)
        return named if named and admission.kind is Kind.FETCH else portal

    def named_statement(self, portal: Portal) -> Statement | None:
        named = self._names.named_by(portal)
        return named.statement if named else None

    def follow(self, portal: Portal) -> None:
        """Takes up what a statement that succeeded did to the session."""
        admission = portal.statement.admission
        kind = admission.kind
        if kind is Kind.FETCH and portal.named:
            portal.named.note_fetch()
        if stored := self._names.follow(portal):
            self._pipeline.describe(portal.statement.stamp.encode((admission.target or "").encode()), stored)
        if kind is Kind.DISCARD_ALL or (kind is Kind.DEALLOCATE and admission.target is None):
            self._pipeline.forget_prepared()
        if kind in (Kind.DISCARD, Kind.DISCARD_ALL) and self._context.catalog.has_temporary:
            self._context.own_catalog_may_have_changed()
            self._transaction.counters_may_have_moved()
        if kind is Kind.DISCARD_ALL:
            self.advance(Event.DISCARD_ALL)

    def forget_prepared(self, key: bytes) -> None:
        self._names.set_prepared(key, None)

    async def close_strays(self) -> None:
        """Or they would pass for cursors that a function opened, and shed their verdicts."""
        if strays := self._names.take_strays():
            for name in strays:
                self._pipeline.send(messages.close(PORTAL, name), Expected(CLOSED))
            await self.wait()

    async def close_functions_cursors(self) -> None:
        """Those that they declared WITH HOLD, or opened in the place of one of the agent's."""
        cursors = self._pipeline.run(_CURSORS)
        await self.succeed()
        for key, text, is_held in cursors:
            known = (
                (portal := self.find_portal(key or b""))
                and portal.statement.sql
                and (portal.opened_as or portal.statement)
            )
            if key and (text not in (known.sent(), known.query()) if known else is_held == b"\1"):
                name = in_ascii(quote_name(key.decode(errors="surrogateescape")), self._context.catalog)
                self._pipeline.run_once(f"CLOSE {name}".encode(errors="surrogateescape"))
        await self.succeed()
        self._context.lost.cursors_closed()

    def copy_data(self, whole: bytes) -> None:
        if not self._replies.is_copying or whole[0] not in b"dcf":
            raise BrokenInvariant("data was to be sent outside a COPY")
        self._pipeline.send_unanswered(whole)
        if whole[0] != messages.COPY_DATA:
            self._replies.end_copy()

    def flush(self) -> None:
        self._pipeline.send_unanswered(FLUSH_MESSAGE)

    # Whole requests, which a decoder has recognised. Each has one entry in the queue of replies.

    def run_whole_query(self, permit: Permit) -> None:
        statement = permit.statement
        self._require_current(statement)
        request = messages.query(statement.encoded())
        self.forget_unnamed()
        self._send_read(permit, request, Portal(statement), None, False)

    def run_whole_bind(self, permit: Permit, name: bytes, parsed: Prepared | None, ending: WholeEnding) -> None:
        """With `parsed`, it begins with a Parse of the unnamed statement."""
        statement, undo = permit.statement, self._forget_unnamed_portal
        adds_describe = not ending.describes and self._context.scanner is not None  # scanning needs the column types
        request = messages.bind(b"", name, statement.bound) + (ending.describing if adds_describe else ending.messages)
        if parsed:
            request = messages.parse(b"", statement.encoded(), statement.types or b"\0\0") + request
            undo = self.forget_unnamed
            self._names.replace_unnamed(parsed)
        self._require_prepared(name, statement)
        # Outside a block the portal ends with the request.
        portal = self._names.open_portal(b"", b"", statement)[0] if self._transaction.block else Portal(statement)
        self._send_read(permit, request, portal, undo, adds_describe)

    def _send_read(
        self, permit: Permit, request: bytes, portal: Portal, undo: Undo | None, adds_describe: bool
    ) -> None:
        statement = permit.statement
        if statement.admission.routine is not _READ or self.owed:
            raise BrokenInvariant("only a lone read can be sent whole")
        unnamed = self.find_prepared(b"")
        execution = Execution(statement, permit.effects, portal, permit.issued, permit.risk, None, unnamed)
        if block := self._transaction.block:
            self.touch(permit.effects)
            block.enrol_read(execution)
            if permit.effects.may_write_unmeasured:
                block.note_unmeasured(execution, self._context.agent, dry_run=self._context.settings.dry_run)
        expected = Expected(QUERIED, True, execution, None, undo, self._forget_unnamed_portal, adds_describe)
        self._pipeline.send_whole(request, expected)

    def run_whole_begin(self, permit: Permit) -> None:
        """BEGIN in the session's default mode, as one Query."""
        statement, context = permit.statement, self._context
        self._require_current(statement)
        if statement.admission.routine is not Routine.BEGIN or self._transaction.state is not IDLE:
            raise BrokenInvariant("only a bare BEGIN can be sent whole")
        self._names.forget_unnamed()
        read_only = context.settings.wishes_read_only
        block = self._control.open(writable=context.may_write and not read_only, read_only=read_only)
        self.advance(Event.BEGIN)
        execution = Execution(statement, permit.effects, Portal(statement), permit.issued, permit.risk)
        block.enrol_read(execution)
        self._pipeline.send(_BARE_BEGIN[block.writable], Expected(QUERIED, True, execution))

    def run_rows(self, name: bytes, permits: Sequence[Permit], *, describes: bool, row_limit: bytes) -> None:
        """A Bind of the unnamed portal, perhaps a Describe, and an Execute for each of one write's permits."""
        first, context, block = permits[0], self._context, self._transaction.block
        own, effects, risk = first.statement, first.effects, first.risk
        self._require_prepared(name, own)
        if not block or own.admission.routine is not Routine.WRITE or context.scanner:
            raise BrokenInvariant("only the rows of a routine write in a block can be sent together")
        self.touch(effects, is_measured=True)
        self._transaction.defer(effects)
        added, owes_no_data = effects.if_adding_columns, describes and effects.hides_rows
        ending = _unnamed_ending(describes and not owes_no_data, ALL_ROWS if effects.hides_rows else row_limit)
        ending += FLUSH_MESSAGE * bool(context.agent.timeout_at(risk.score))
        unnamed = self.find_prepared(b"")
        for permit in permits:
            statement = permit.statement
            if statement.admission is not own.admission or statement.sql is not own.sql:
                raise BrokenInvariant("a permit for another statement was among the rows")
            is_last = permit is permits[-1]
            portal = self._names.open_portal(b"", b"", statement)[0] if is_last else Portal(statement)
            if is_last and effects.hides_rows:
                portal.start(None)
            execution = Execution(statement, effects, portal, permit.issued, permit.risk, None, unnamed)
            expected = Expected(EXECUTED, True, execution, added=added, repeats=True, owes_no_data=owes_no_data)
            block.enrol_write(execution, context.agent, is_measured=True, dry_run=context.settings.dry_run)
            self._pipeline.send_run(messages.bind(b"", name, _bound(statement, added)) + ending, expected)

    # The checks.

    def _require_current(self, statement: Statement) -> None:
        context = self._context
        if self._downstream.failed:  # an error came in while the session waited, so this message is skipped
            raise Failed
        if statement.stamp is not context.stamp or context.policy is not self._host.policy:
            raise Outdated

    def _require_prepared(self, name: bytes, statement: Statement) -> None:
        self._require_current(statement)
        held = (self.find_prepared(name) or self.prepared(self.key(name))).statement
        if held.sql is not statement.sql or held.admission is not statement.admission:
            raise BrokenInvariant("a Bind was to carry the verdict on another statement")

    def _before_naming(self, statement: Statement) -> None:
        """Before the server parses, describes or binds a statement."""
        self._require_current(statement)
        if statement.admission.refusal:
            raise BrokenInvariant("a refused statement was to be sent")
        if takes_snapshot(statement):
            self.touch(statement.admission.effects)
        else:
            self._transaction.advance(_SEND)
