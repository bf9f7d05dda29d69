"""One agent's connection. Events go in; bytes for either side, and commands for the server, come out."""

from collections.abc import Callable, Mapping
from enum import Enum, auto
from typing import Any, Final

from sqlgate.admission.verdict import Routine
from sqlgate.policy.claims import NO_CLAIMS, Claims
from sqlgate.policy.scope import Principal
from sqlgate.session.block import Block
from sqlgate.session.commands import MORE_INPUT, Command
from sqlgate.session.conversation import Conversation
from sqlgate.session.exceptions import Fatal, Goodbye
from sqlgate.session.host import Host
from sqlgate.session.parts import Parts, Stage
from sqlgate.session.watchdog import Watchdog
from sqlgate.wire import messages


class Progress(Enum):
    """What an event came to, if not to a command."""

    SENT_WHOLE = auto()  # a request is ready for the server, and needs only its reply
    ANSWERED = auto()  # that reply is ready for the agent
    WAITING = auto()  # there is nothing to send
    ADVANCED = auto()  # there may be bytes for either side


SENT_WHOLE, ANSWERED, WAITING, ADVANCED = Progress
Outcome = Progress | Command[Any]
_NEED_ONLY_REPLIES: Final = (Routine.READ, Routine.BEGIN)


class Session(Stage):
    """An event raises Goodbye, Fatal or ProtocolViolation to end the session, which must then be closed."""

    def __init__(
        self,
        host: Host,
        principal: Principal,
        name: str,
        parameters: dict[bytes, bytes],
        clock: Callable[[], float],
        late: Mapping[str, str] | None = None,
        claims: Claims = NO_CLAIMS,
    ) -> None:
        """`late`: the settings that the startup packet could not carry, and those that the policy pins."""
        super().__init__(parts := Parts(host, principal, claims, name, parameters, clock, late or {}))
        self._late_settings = parts.late_settings
        self._conversation, self._watchdog = Conversation(parts), Watchdog(parts)
        self._decode = self._conversation.decoders.whole_request
        self._checks = self._conversation.decoders.checks
        self._coroutine = self._conversation.run()
        self._is_decoded = self._awaits_command = False
        self._writing: Block | None = None
        """Set while the decoded request is a write that awaits its quick check."""
        self._was_active = True
        self.take_for_server, self.take_for_agent = self._upstream.take, self._downstream.take
        self.context_events = self._journal.context_events

    @property
    def has_output(self) -> bool:
        return self._upstream.has_output or self._downstream.has_output

    @property
    def has_unread(self) -> bool:
        return bool(self._inbox)

    @property
    def awaits_server(self) -> bool:
        return bool(self._upstream.owed)

    @property
    def is_copying(self) -> bool:
        return self._upstream.is_copying

    @property
    def is_logging_in(self) -> bool:
        """A pooler accepts a client at once, and looks for a server connection only at its first statement."""
        return self._late_settings.are_pending

    @property
    def has_set_mask_key(self) -> bool:
        return self._late_settings.has_set_mask_key

    @property
    def is_busy(self) -> bool:
        block = self._transaction.block  # with a verdict, its COMMIT is about to be sent
        return bool(self._upstream.owed or self._awaits_command or (block and block.verdict))

    def agent_sent(self, data: bytes) -> Outcome:
        is_at_rest = self._conversation.is_at_rest and not self._is_decoded and self._inbox.is_clear()
        if is_at_rest and (routine := self._decode(data)):
            self._is_decoded = self._was_active = True
            if routine in _NEED_ONLY_REPLIES:
                return SENT_WHOLE
            block = self._transaction.block
            if routine is Routine.WRITE and block and block.by_agent and self._checks.begin(block):
                self._writing = block
                return SENT_WHOLE
            return self.advance()
        self._inbox.feed(data)
        return self.advance()

    def server_sent(self, data: bytes) -> Outcome:
        upstream, downstream, self._was_active = self._upstream, self._downstream, True
        if self._is_decoded and not self._writing and upstream.receive_whole(data):
            self._is_decoded = False
            return ANSWERED
        upstream.receive(data)
        if self._is_decoded and not downstream.failed:
            if upstream.owed and self._writing and not downstream.has_output:
                return WAITING
            if not upstream.owed and (not self._writing or self._checks.finish(self._writing)):
                downstream.ready(upstream.status)
                self._is_decoded, self._writing = False, None
                return ANSWERED
        if upstream.owed and upstream.is_waiting and not (downstream.has_output or downstream.dropped_bytes):
            return WAITING
        return self.advance()

    def command_done(self, result: Any) -> Outcome:
        self._awaits_command = False
        return self.advance(result)

    def agent_finished(self) -> Outcome:
        """It will send no more, and is still owed its replies."""
        self.agent_left()
        self._inbox.append(messages.message(messages.TERMINATE))
        return self.advance()

    def agent_left(self) -> None:
        self._cancellation.agent_left()

    def agent_cancelled(self) -> None:
        self._cancellation.request()

    def evicted(self, why: Fatal) -> bool:
        """Whether it can be closed now. If not, it ends itself once the agent has heard how its COMMIT went."""
        self._cancellation.evict(why)
        return not self._batch.is_committing

    def must_cancel(self, seconds: float, *, agent_is_stuck: bool) -> bool:
        """A tick of the server's timer, that many seconds after the last."""
        was_active, self._was_active = self._was_active, False
        return self._watchdog.must_cancel(
            seconds, was_active=was_active, agent_is_stuck=agent_is_stuck, gate_is_busy=self._awaits_command
        )

    def advance(self, result: Any = None) -> Outcome:
        self._was_active = True
        if self._is_decoded:
            # The conversation takes over, as if it had sent the request itself and now reached its Sync.
            self._is_decoded, self._writing = False, None
            self._inbox.appendleft(messages.SYNC_MESSAGE)
            self._journal.record_behind()
        if self._awaits_command:
            return ADVANCED
        try:
            command: Command[Any] = self._coroutine.send(result)
        except StopIteration:
            raise Goodbye from None
        self._awaits_command = command is not MORE_INPUT
        return command if self._awaits_command else ADVANCED

    def record_ahead(self) -> None:
        """After SENT_WHOLE: writes the statement's record while the server runs it."""
        if not self._writing and (execution := self._upstream.owed[0].execution):
            self._journal.record_ahead(execution)

    def record_behind(self) -> None:
        """After ANSWERED, and after the reply has gone: writes the record of the result."""
        self._journal.record_behind()

    def close(self, reason: str, sqlstate: str) -> None:
        """Records how everything under way ended."""
        self._coroutine.close()
        self._journal.record_behind()
        block = self._transaction.block
        for expected in self._upstream.owed:
            if expected.execution:
                if not (block and block.verdict):  # or else it is the COMMIT, whose fate the server will be asked
                    expected.execution.fail(sqlstate or "08006")
                self._journal.finished(expected.execution)
        self._conversation.abandon()
        self._journal.event("logout", reason=reason)

    def last_words(self, reason: str, sqlstate: str) -> bytes:
        """What is left for the agent. With a SQLSTATE, it is told why the session ends."""
        if sqlstate:
            self._downstream.fatal(sqlstate, reason)
        return self._downstream.take()
