"""The two sockets of a session. All of its I/O, and its back-pressure, is here."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Any, Final

from sqlgate.admission.verdict import Routine
from sqlgate.errors import Refusal, SqlgateError
from sqlgate.proxy.gate import Gate
from sqlgate.proxy.journal import Journal
from sqlgate.proxy.session import READY, Session
from sqlgate.proxy.waiting import GIVE_WAY, Failed, Fatal
from sqlgate.proxy.watchdog import Remedy, Watchdog
from sqlgate.wire import messages
from sqlgate.wire.channel import Channel
from sqlgate.wire.link import ServerLink
from sqlgate.wire.messages import ProtocolViolation

log: Final = logging.getLogger(__name__)
_MAX_UNREAD: Final = 4 << 20
_MAX_UNDELIVERABLE: Final = 1 << 16
_ONE_TURN: Final = 1 << 16  # bytes
_CLOSE_SECONDS: Final = 5.0
_BACK_TO_BACK_SECONDS: Final = 0.002


class _Side(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(
        self, received: Callable[[bytes], None], lost: Callable[[], None], throttle: Callable[[], None]
    ) -> None:
        self.data_received = received  # type: ignore[method-assign, assignment]
        self._lost, self._throttle = lost, throttle
        self.on_eof: Callable[[], bool] = lambda: False
        self.is_full = self.is_paused = self.is_lost = False

    def connection_lost(self, exc: Exception | None) -> None:
        self.is_lost, self.is_full = True, False
        self._lost()

    def eof_received(self) -> bool:
        """A peer that has only stopped sending is still owed its replies. TLS cannot be half closed."""
        return self.transport.get_extra_info("ssl_object") is None and self.on_eof()

    def pause_writing(self) -> None:
        self.is_full = True
        self._throttle()

    def resume_writing(self) -> None:
        self.is_full = False
        self._throttle()

    def write(self, pieces: list[bytes]) -> None:
        if not self.transport.is_closing():
            self.transport.write(b"".join(pieces))
        pieces.clear()

    def set_paused(self, paused: bool) -> None:
        if paused != self.is_paused and not self.transport.is_closing():
            self.is_paused = paused
            (self.transport.pause_reading if paused else self.transport.resume_reading)()

    def close(self) -> None:
        if not self.is_lost:
            self.transport.close()
            # A peer that has stopped reading would keep the socket, and its buffer, for good.
            asyncio.get_running_loop().call_later(_CLOSE_SECONDS, self.transport.abort)


class Connection:
    def __init__(self, gate: Gate, journal: Journal, link: ServerLink, on_close: Callable[[], object]) -> None:
        self._gate, self._link, self._on_close = gate, link, on_close
        self._session = session = Session(gate, journal, link.parameters, self.cancel)
        self._inbox, self._replies, self._requests = session.inbox, session.replies, session.backend.out
        self._conversation = session.run()
        self._awaited: asyncio.Future[Any] | None = None
        self._agent = _Side(self._from_agent, self._agent_lost, self._throttle)
        self._server = _Side(self._from_server, self._server_lost, self._throttle)
        self._agent.on_eof = self._agent_done
        self._unread = self._undeliverable = 0
        self._watchdog = Watchdog(session)
        self._closed = self._on_shortcut = False
        self._last_read = 0.0
        self._outbox, self._sender = gate.outbox, self._send

    def start(self, agent: Channel, greeting: bytes) -> None:
        self._server.transport, from_server = self._link.channel.detach(self._server)
        self._agent.transport, from_agent = agent.detach(self._agent)
        self._outbox.connections += 1
        self._replies.out.append(greeting)
        self._inbox.feed(from_agent)
        self._from_server(from_server)

    @property
    def is_busy(self) -> bool:
        block = self._session.transactions.block  # with a verdict, its COMMIT is about to be sent
        waits = self._awaited and not self._awaited.done()
        return bool(self._replies.expected or waits or (block and block.verdict))

    def cancel(self) -> "asyncio.Future[None]":
        return self._gate.spawn(self._link.cancel())

    def interrupt(self) -> "asyncio.Future[None]":
        """The agent's own CancelRequest."""
        self._session.reviews.waiting = False
        return self.cancel()

    def _from_agent(self, data: bytes) -> None:
        if self._session.at_rest and self._inbox.is_clear and not self._closed:
            try:
                routine = self._session.shortcut.take(data)
            except Refusal:
                routine = None
            except Exception as error:
                self._stop_for(error)
                return
            if routine:
                self._session.at_rest, self._on_shortcut, self._watchdog.saw_activity = False, True, True
                if routine is Routine.READ or routine is Routine.BEGIN:
                    self._outbox.add(self._sender)
                    if self._outbox.is_alone:
                        self._use_the_wait()
                else:
                    self._advance()
                return
        if len(data) > _ONE_TURN:
            self._give_others_a_turn(self._agent)
        self._inbox.feed(data)
        self._advance()
        if self._inbox:
            self._unread += len(data)
            self._throttle()

    def _use_the_wait(self) -> None:
        """A lone agent that reads back to back leaves the gate idle by turns, so its records are written then."""
        previous, self._last_read = self._last_read, time.monotonic()
        if self._last_read - previous < _BACK_TO_BACK_SECONDS:
            try:
                self._replies.record_ahead()
                self._gate.ledger.flush()
            except Exception as error:
                self._stop_for(error)

    def _from_server(self, data: bytes) -> None:
        if self._closed:
            return
        if len(data) > _ONE_TURN:
            self._give_others_a_turn(self._server)
        replies = self._replies
        try:
            on_shortcut = self._on_shortcut and not self._agent.is_lost
            if not (is_answered := on_shortcut and replies.receive_whole(data)):
                replies.receive(data)
                if is_answered := on_shortcut and not (replies.expected or replies.failed):
                    replies.out.append(READY[replies.status])
            if is_answered:
                self._session.at_rest, self._on_shortcut = True, False
                self._outbox.add(self._sender)
                if replies.recorded_ahead:
                    replies.record_behind()
                    self._gate.ledger.flush()
                return
            if replies.expected and self._session.backend.is_waiting and not (replies.out or replies.dropped_bytes):
                self._watchdog.saw_activity = True
                if self._outbox.is_alone:
                    self._gate.ledger.flush()  # while the server is still at work
                return
        except Exception as error:
            self._stop_for(error)
            return
        self._advance()

    def _send(self) -> None:
        if self._closed:
            return
        if self._requests:
            self._server.write(self._requests)
        if out := self._replies.out:
            try:
                self._gate.ledger.flush()  # no row reaches the agent before its record reaches the OS
            except SqlgateError as error:
                self._stop_for(error)
            else:
                self._agent.write(out)

    def _advance(self, _: object = None) -> None:
        if self._closed:
            return
        self._watchdog.saw_activity = True
        replies = self._replies
        if self._on_shortcut:
            # The session takes over, as if it had sent the request itself and now reached its Sync.
            self._on_shortcut = False
            self._inbox.appendleft(messages.SYNC_MESSAGE)
        try:
            if replies.recorded_ahead:
                replies.record_behind()
            awaited = self._conversation.send(None)
            if awaited is GIVE_WAY:
                asyncio.get_running_loop().call_soon(self._advance)
            elif awaited is not None and awaited is not self._awaited:
                self._awaited = awaited
                awaited.add_done_callback(self._advance)
        except Exception as error:
            self._stop_for(error)
            return
        if self._agent.is_lost:
            self._undeliverable += sum(map(len, replies.out))
            self._send()
        elif self._requests or replies.out:
            self._outbox.add(self._sender)
        if self._unread and not self._inbox:
            self._unread = 0
            self._throttle()
        if self._agent.is_lost:
            # As in Postgres, what the agent sent before it left still runs.
            idle = not (self._inbox or replies.expected or awaited)
            if idle or (replies.copying and not self._inbox) or self._undeliverable > _MAX_UNDELIVERABLE:
                self.close("the agent left")

    def _stop_for(self, error: Exception) -> None:
        if isinstance(error, StopIteration):
            self.close("the agent said goodbye")
        elif isinstance(error, Fatal):
            self.close(str(error), error.sqlstate)
        elif isinstance(error, Failed):
            self.close("the server did not take the gate's settings; a pooler may have dropped them", "08004")
        elif isinstance(error, ProtocolViolation):
            self.close(str(error), "08P01")
        elif isinstance(error, SqlgateError):
            log.error("%s", error)
            self.close("sqlgate cannot reach its ledger, its store or the catalog, and so refuses", "58030")
        else:
            log.error("a session failed", exc_info=error)
            self.close("internal error in sqlgate; the transaction is rolled back", "XX000")

    def _throttle(self) -> None:
        if not self._closed:
            self._server.set_paused(self._agent.is_full)
            self._agent.set_paused(self._server.is_full or self._unread > _MAX_UNREAD)

    def _give_others_a_turn(self, side: _Side) -> None:
        """The loop would go on reading megabytes from a socket that stays full."""
        if self._outbox.connections > 1:
            side.set_paused(True)
            asyncio.get_running_loop().call_soon(self._throttle)

    def _agent_done(self) -> bool:
        self._session.reviews.waiting = False
        self._inbox.append(messages.message(messages.TERMINATE))
        self._advance()
        return True

    def _agent_lost(self) -> None:
        self._session.reviews.waiting = False
        self._throttle()
        self._advance()

    def _server_lost(self) -> None:
        self.close("the connection to the database was lost", "08006")

    def check_stalls(self, now: float) -> None:
        remedy = self._watchdog.check(now, self._agent.is_full)
        if remedy is Remedy.FLUSH:
            self._requests.append(messages.FLUSH_MESSAGE)
            self._send()
        elif remedy is Remedy.CANCEL:
            self.cancel()
        elif remedy is Remedy.DISCONNECT:
            self.close("terminating connection due to idle-in-transaction timeout", "25P03")
        elif remedy is Remedy.END_TRANSACTION:
            self.close("terminating connection due to transaction timeout", "25P04")

    def close(self, reason: str, sqlstate: str = "") -> None:
        """With a SQLSTATE, the agent is told."""
        if self._closed:
            return
        self._closed = self._session.journal.is_closed = True
        self._outbox.connections -= 1
        session, replies = self._session, self._replies
        if not self._conversation.cr_running:  # type: ignore[attr-defined]
            self._conversation.close()
        if replies.expected and not self._server.is_lost:
            self.cancel()
        try:
            replies.record_behind()
            for expected in replies.expected:
                if expected.execution:
                    expected.execution.sqlstate = sqlstate or "08006"
                    session.journal.finished(expected.execution)
            session.transactions.abandon()
            session.journal.event("logout", reason=reason)
            self._gate.ledger.flush()
        except SqlgateError as error:
            log.error("%s", error)
            replies.out.clear()
        if sqlstate and not replies.unfinished:
            replies.out.append(messages.error(sqlstate, reason, severity="FATAL", codec=session.journal.codec))
        self._agent.write(replies.out)
        if not (replies.expected or self._requests):
            self._server.write([messages.message(messages.TERMINATE)])
        self._agent.close()
        self._server.close()
        self._on_close()
