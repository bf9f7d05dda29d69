"""The two sockets of a session. All of its I/O, and its back-pressure, is here."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from typing import Any, Final

from sqlgate.catalog.model import Catalog
from sqlgate.errors import SqlgateError
from sqlgate.policy.claims import Claims
from sqlgate.policy.scope import Principal
from sqlgate.server.gate import Gate
from sqlgate.server.peer import Peer
from sqlgate.session import commands
from sqlgate.session.commands import Command
from sqlgate.session.exceptions import Failed, Fatal, Goodbye
from sqlgate.session.session import ANSWERED, SENT_WHOLE, WAITING, Outcome, Session
from sqlgate.wire import messages
from sqlgate.wire.channel import Channel
from sqlgate.wire.link import ServerLink, UpstreamError
from sqlgate.wire.messages import ProtocolViolation

log: Final = logging.getLogger(__name__)
_MAX_UNREAD: Final = 4 << 20
_MAX_UNDELIVERABLE: Final = 1 << 16
_ONE_TURN: Final = 1 << 16  # bytes
_BACK_TO_BACK_SECONDS: Final = 0.002
_REJECTED: Final = "08004"
_FORGET_SETTINGS: Final = messages.query(b"ROLLBACK; RESET ALL")  # whatever a pooler does before its next client
_FLUSH_SECONDS: Final = 0.02  # a timer that is due before the kernel's next tick costs as much as a write


class Connection:
    def __init__(
        self,
        gate: Gate,
        principal: Principal,
        claims: Claims,
        name: str,
        link: ServerLink,
        late: Mapping[str, str],
        on_close: Callable[[], object],
    ) -> None:
        self._gate, self._name, self._link, self._on_close = gate, name, link, on_close
        self._session = Session(gate, principal, name, link.parameters, time.time, late, claims)
        self.context_events = self._session.context_events
        self._agent = Peer(self._from_agent, self._agent_lost, self._throttle, self._agent_finished)
        self._server = Peer(self._from_server, self._server_lost, self._throttle)
        self._outbox, self._ledger = gate.outbox, gate.ledger
        self._unread = self._undeliverable = 0
        self._cancels: set[asyncio.Future[None]] = set()
        self._last_read, self._last_tick = 0.0, time.monotonic()
        self._is_closed = self._recorded_ahead = self._flush_is_due = False

    def start(self, agent: Channel, greeting: bytes) -> None:
        from_server = self._server.take_over(self._link.channel)
        from_agent = self._agent.take_over(agent)
        self._outbox.join()
        self._agent.write(greeting)
        self._handle(self._begin, from_server)
        self._from_agent(from_agent)

    def _begin(self, from_server: bytes) -> Outcome:
        self._gate.access.confirm(self._name)  # it may have been revoked while it logged in
        return WAITING if self._is_closed else self._session.server_sent(from_server)

    def _poll(self) -> None:
        self._gate.poll()

    @property
    def is_busy(self) -> bool:
        return self._session.is_busy

    def interrupt(self) -> "asyncio.Future[None]":
        """The agent's own CancelRequest."""
        self._session.agent_cancelled()
        self._cancels.add(cancel := self._cancel())
        cancel.add_done_callback(self._cancels.discard)
        return cancel

    def evict(self, reason: str, sqlstate: str) -> None:
        """For a freeze, or a credential that is no longer valid."""
        if self._session.evicted(Fatal(sqlstate, reason)):
            self.close(reason, sqlstate)

    def check_stalls(self, now: float) -> None:
        seconds, self._last_tick = now - self._last_tick, now
        try:
            if self._session.must_cancel(seconds, agent_is_stuck=self._agent.is_full):
                self._cancel()
        except Exception as error:
            self._stop_for(error)
        self._send()

    def _from_agent(self, data: bytes) -> None:
        try:
            if (now := time.monotonic()) > self._gate.next_poll:
                self._poll()
            if self._is_closed:
                return
            if (outcome := self._session.agent_sent(data)) is SENT_WHOLE:
                self._send_requests()  # at once, so that the server works while the gate does
                if self._outbox.is_alone:
                    self._record_ahead(now)
                return
            self._carry_out(outcome)
        except Exception as error:
            self._stop_for(error)
            return
        if len(data) > _ONE_TURN:
            self._give_others_a_turn(self._agent)
        if self._session.has_unread or self._agent.is_full:  # the gate answers some requests without the server
            self._unread += len(data)
            self._throttle()

    def _record_ahead(self, now: float) -> None:
        """With one busy connection, write the record while the server runs the query."""
        previous, self._last_read = self._last_read, now
        if now - previous < _BACK_TO_BACK_SECONDS and not self._is_closed:
            self._recorded_ahead = True
            self._session.record_ahead()
            self._ledger.flush()

    def _record_behind(self) -> None:
        """The next read's flush will most likely take the result's record along."""
        self._recorded_ahead = False
        self._session.record_behind()
        if not self._flush_is_due:
            self._flush_is_due = True
            asyncio.get_running_loop().call_later(_FLUSH_SECONDS, self._flush_late)

    def _flush_late(self) -> None:
        self._flush_is_due = False
        if not self._is_closed:
            self._flush()

    def _from_server(self, data: bytes) -> None:
        if self._is_closed:
            return
        try:
            outcome = self._session.server_sent(data)
            if outcome is ANSWERED and not self._agent.is_lost:
                self._outbox.add(self, self._send_replies)
                if self._recorded_ahead:
                    self._record_behind()
            elif outcome is not WAITING:
                self._carry_out(outcome)
            elif self._outbox.is_alone:
                self._ledger.flush()  # while the server is still at work
        except Exception as error:
            self._stop_for(error)
        if len(data) > _ONE_TURN:
            self._give_others_a_turn(self._server)

    def _handle(self, event: Callable[..., Outcome], *arguments: Any) -> None:
        try:
            if time.monotonic() > self._gate.next_poll:
                self._poll()
            if not self._is_closed:
                self._carry_out(event(*arguments))
        except Exception as error:
            self._stop_for(error)

    def _carry_out(self, outcome: Outcome) -> None:
        session = self._session
        while isinstance(outcome, Command):
            result = self._perform(outcome)
            if self._is_closed:
                return
            if isinstance(result, asyncio.Future):
                result.add_done_callback(self._command_done)
                break
            outcome = session.command_done(result)
        if self._agent.is_lost:
            self._run_without_agent()
        elif session.has_output:
            self._outbox.add(self, self._send)
        if self._unread and not session.has_unread:
            self._throttle()

    def _perform(self, command: Command[Any]) -> Any:
        """The command's result, or a future of it."""
        gate = self._gate
        match command:
            case commands.CheckAccess():
                gate.store.require_recent()
                return self._poll()
            case commands.SyncLedger():
                return (self._outbox.is_alone and self._ledger.commit_now()) or self._ledger.commit()
            case commands.RefreshCatalog():
                return None if gate.cannot_check_catalog else gate.spawn(self._current_catalog())
            case commands.AskWitness(sql, values):
                return gate.spawn(gate.witness.ask(sql, values))
            case commands.CancelQuery():
                return self._cancel()
            case commands.AwaitCancel():
                return asyncio.gather(*self._cancels) if self._cancels else None
            case commands.AdmitElsewhere(judge, sql):
                return gate.admission_pool.admit(judge, sql)
            case commands.RunInThread(work):
                return gate.spawn(asyncio.to_thread(work))
            case commands.Sleep(seconds):
                return gate.spawn(asyncio.sleep(seconds))
            case commands.GiveWay():
                (turn := asyncio.get_running_loop().create_future()).set_result(None)
                return turn
        raise TypeError(f"unknown command {command!r}")

    async def _current_catalog(self) -> Catalog | None:
        try:
            return await self._gate.refresh_catalog()
        except UpstreamError:  # the gate's own regular check logs it
            return None

    def _command_done(self, future: "asyncio.Future[Any]") -> None:
        if future.cancelled():
            self.close("terminating connection because sqlgate is shutting down", "57P01")
        elif isinstance(error := future.exception(), Exception):
            self._stop_for(error)
        else:
            self._handle(self._session.command_done, future.result())

    def _run_without_agent(self) -> None:
        """As in Postgres, what the agent sent before it left still runs."""
        session = self._session
        self._undeliverable += len(session.take_for_agent())
        self._send()
        is_done = not (session.has_unread or (session.is_busy and not session.is_copying))
        if is_done or self._undeliverable > _MAX_UNDELIVERABLE:
            self.close("the agent left")

    def _send(self) -> None:
        if self._session.is_copying:
            self._flush()  # no reply is due that would empty the ledger's buffer
        self._send_requests()
        self._send_replies()

    def _send_requests(self) -> None:
        if requests := self._session.take_for_server():
            self._server.write(requests)

    def _send_replies(self) -> None:
        # No row reaches the agent before its record reaches the OS.
        if replies := self._session.take_for_agent():
            try:
                self._ledger.flush()
            except SqlgateError as error:
                self._stop_for(error)
            else:
                self._agent.write(replies)

    def _flush(self) -> None:
        try:
            self._ledger.flush()
        except SqlgateError as error:
            self._stop_for(error)

    def _cancel(self) -> "asyncio.Future[None]":
        return self._gate.spawn(self._link.cancel())

    def _stop_for(self, error: Exception) -> None:
        if isinstance(error, Goodbye):
            self.close("the agent said goodbye")
        elif isinstance(error, Fatal):
            self.close(str(error), error.sqlstate)
        elif isinstance(error, Failed):
            self.close("the server did not take the gate's settings; a pooler may have dropped them", _REJECTED)
        elif isinstance(error, ProtocolViolation):
            self.close(str(error), "08P01")
        elif isinstance(error, SqlgateError):
            log.error("%s", error)
            self.close("sqlgate cannot reach its ledger, its store or the catalog, and so refuses", "58030")
        else:
            log.error("a session failed", exc_info=error)
            self.close("internal error in sqlgate; the transaction is rolled back", "XX000")

    def _throttle(self) -> None:
        if not self._is_closed:
            if not (self._session.has_unread or self._agent.is_full):
                self._unread = 0
            self._server.set_paused(self._agent.is_full)
            self._agent.set_paused(self._server.is_full or self._unread > _MAX_UNREAD)

    def _give_others_a_turn(self, peer: Peer) -> None:
        """The loop would go on reading megabytes from a socket that stays full."""
        if self._outbox.connections > 1:
            peer.set_paused(True)
            asyncio.get_running_loop().call_soon(self._throttle)

    def _agent_finished(self) -> None:
        self._handle(self._session.agent_finished)

    def _agent_lost(self) -> None:
        self._session.agent_left()
        self._throttle()
        self._handle(self._session.advance)

    def _server_lost(self) -> None:
        self.close("the connection to the database was lost", "08006")

    def close(self, reason: str, sqlstate: str = "") -> None:
        """With a SQLSTATE, the agent is told."""
        if self._is_closed:
            return
        self._is_closed, session = True, self._session
        self._outbox.leave()
        if sqlstate == _REJECTED or (sqlstate.startswith("08") and session.is_logging_in):
            log.error("a login to the database failed: %r", reason)
        if session.awaits_server and not self._server.is_lost:
            self._cancel()
        try:
            session.close(reason, sqlstate)
            self._ledger.flush()
        except SqlgateError as error:
            log.error("%s", error)
            session.take_for_agent()  # replies that have no record
        self._agent.write(session.last_words(reason, sqlstate))
        if not (session.take_for_server() or session.awaits_server):
            self._server.write(_FORGET_SETTINGS * session.has_set_mask_key + messages.message(messages.TERMINATE))
        self._agent.close()
        self._server.close()
        self._on_close()
