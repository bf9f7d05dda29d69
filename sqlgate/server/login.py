"""From an accepted socket to a running session."""

import asyncio
import contextlib
import logging
import secrets
import socket
import time
from functools import partial
from typing import Any, Final

from msgspec.structs import replace

from sqlgate.admission import settings
from sqlgate.admission.privacy.rules import MASK_KEY
from sqlgate.errors import Refusal, SqlgateError
from sqlgate.ledger.records import Details, Event
from sqlgate.policy.model import Agent
from sqlgate.policy.scope import Principal
from sqlgate.server import cancelling, floods
from sqlgate.server.access import Holder
from sqlgate.server.connection import Connection
from sqlgate.server.gate import Gate
from sqlgate.server.idling import Idling
from sqlgate.server.waiting_connection import WaitingConnection
from sqlgate.session.context import PINNED
from sqlgate.store.keyring import Keyring
from sqlgate.store.model import Credential
from sqlgate.wire import messages, startup
from sqlgate.wire.greeting import CancelRequest, Hello, LoginFailed, greet
from sqlgate.wire.link import ServerLink, UpstreamError
from sqlgate.wire.listener import allow_all_descriptors
from sqlgate.wire.poolers import UnfitPooler
from sqlgate.wire.tls import ServerTls

log: Final = logging.getLogger(__name__)
LOGIN_SECONDS: Final = 30.0
_TOLD_TO_AGENTS: Final = ("22", "42", "0A", "53", "57")  # classes of SQLSTATE


class LoginHandler:
    def __init__(self, gate: Gate, tls: ServerTls | None, require_tls: bool) -> None:
        self._gate, self._tls, self._require_tls = gate, tls, require_tls
        self.cancel_router = cancelling.CancelRouter(gate.store)
        self._keyring = Keyring(gate.store)
        self.idling = Idling(gate, self.cancel_router.connections)
        allow_all_descriptors()
        self._lobby = floods.PendingLogins()
        self._wrong_passwords = floods.Bucket(floods.FAILURES_AT_ONCE, 1 / floods.SUMMARY_SECONDS)
        self._recorded = floods.Sampler(lambda agent, count: self._record_failure(agent, more=count))
        self._logged = floods.Sampler(lambda kind, count: log.warning("%s: %d more", kind, count))

    def close(self) -> None:
        """Tells of the failures that have only been counted so far."""
        self._recorded.sum_up()
        self._logged.sum_up()

    async def welcome(self, sock: socket.socket) -> None:
        hello = None
        try:
            async with asyncio.timeout(LOGIN_SECONDS) as deadline:
                with self._lobby.waiting(_address(sock), deadline):
                    greeting = await greet(sock, self._tls, self._require_tls)
                    if isinstance(greeting, CancelRequest):
                        await self._cancel(greeting)
                        return
                    hello = greeting
                    credential = await self._authenticate(hello)
                await self._log_in(hello, credential)
        except LoginFailed as failure:
            self._turn_away(hello, failure.sqlstate, failure.message)
        except (UpstreamError, UnfitPooler) as error:
            self._log_error(error)
            self._turn_away(hello, *_for_agent(error))
        except SqlgateError as error:
            self._log_error(error)
            self._turn_away(hello, "58030", "sqlgate cannot reach its ledger or its store, and so refuses")
        except TimeoutError:
            self._turn_away(hello, "57014", "the login took too long")
        except ConnectionError:
            pass  # a port probe, or psql going off to ask for the password

    async def _cancel(self, request: CancelRequest) -> None:
        try:
            await self.cancel_router.cancel(request.key)
        finally:
            request.channel.close()

    def _turn_away(self, hello: Hello | None, sqlstate: str, message: str) -> None:
        if hello is None:
            if self._logged.admits("connections turned away"):
                log.info("turned a connection away: %r", message[: floods.KEPT_CHARACTERS])
            return
        hello.channel.write(messages.error(sqlstate, message, severity="FATAL"))
        hello.channel.close()
        # A name that is no agent's may be a mistyped password, so it stays out of the chain.
        agent = hello.user if hello.user in self._gate.policy.policy.agents else ""
        reason = startup.encode(message).decode(errors="replace") if agent else "no such agent"
        if self._recorded.admits(agent):
            self._record_failure(agent, peer=hello.peer, sqlstate=sqlstate, reason=reason[: floods.KEPT_CHARACTERS])

    def _record_failure(self, agent: str, **facts: Any) -> None:
        try:
            self._gate.ledger.append(Event(event="login_failed", agent=agent, facts=facts))
        except SqlgateError as error:
            self._log_error(error)

    def _log_error(self, error: SqlgateError) -> None:
        if self._logged.admits("errors at login"):
            log.error("%s", error)

    async def _log_in(self, hello: Hello, credential: Credential) -> None:
        gate = self._gate
        await self.idling.wake_for_login()
        gate.poll()
        agent = gate.policy.policy.agents.get(hello.user)
        if agent is None:
            raise LoginFailed("28000", f'agent "{hello.user}" is not in the policy')
        if hello.user in gate.store.frozen():
            raise LoginFailed("28000", f'agent "{hello.user}" is frozen')
        if hello.database != gate.reader.connection.upstream.dbname:
            raise LoginFailed("3D000", f'this gate guards database "{gate.reader.connection.upstream.dbname}" only')
        wanted = startup_settings(agent, hello.settings) | {MASK_KEY: gate.store.secret("mask").hex()}
        name = secrets.token_hex(6)
        # The seat comes first, or a burst of logins could fill the server before any of them was counted.
        if agent.max_connections is not None:
            gate.access.take_seat(name, hello.user, agent.max_connections)
        elif len(gate.policy.policy.agents) > 1:
            gate.access.keep_room_for_others(hello.user, gate.reader.connection.slots)
        with contextlib.ExitStack() as undo:
            undo.callback(gate.access.leave, name)
            gate.access.admit(name, Holder(credential, lambda *_: None))  # there is no session to end yet
            link, late = await gate.reader.connection.logins.session(wanted)
            undo.callback(link.channel.close)
            self._start(name, hello, credential, link, late)
            undo.pop_all()

    async def _authenticate(self, hello: Hello) -> Credential:
        name = startup.encode(hello.user).decode(errors="replace")
        return await self._keyring.identify(name, time.time(), partial(hello.authenticate, penalty=self._penalty))

    def _penalty(self) -> float:
        """The same for every name, so that it does not show which are agents."""
        return 0.0 if self._wrong_passwords.take() else floods.FAILURE_DELAY_SECONDS

    def _start(self, name: str, hello: Hello, credential: Credential, link: ServerLink, late: dict[str, str]) -> None:
        gate, router = self._gate, self.cancel_router
        key, principal = router.new_key(link.process_id), Principal(hello.user, credential.read_only, credential.tables)
        asked = {
            setting: startup.encode(value).decode(errors="replace")
            for setting, value in hello.settings.items()
            if setting != settings.TOKEN
        }
        facts = {
            "peer": hello.peer,
            "credential": credential.id,
            "tls": hello.encrypted,
            "read_only": principal.read_only,
            "tables": principal.tables,
        }
        login = Event(event="login", agent=hello.user, connection=name, facts=facts)
        gate.ledger.append(login, Details(content=asked) if asked else None)
        gate.ledger.flush()

        def on_close() -> None:
            router.remove(key)
            gate.forget(name)

        def record_session() -> None:
            again = replace(login, event="session")
            for event, details in ((again, Details(content=asked) if asked else None), *connection.context_events()):
                gate.ledger.append_preamble(event, details)

        reported = link.parameters | {settings.READ_ONLY_DEFAULT.encode(): b"off"}
        greeting = [
            startup.authentication(startup.AUTH_OK, b""),
            *link.notices,
            *(messages.parameter_status(*item) for item in reported.items()),
            messages.message(startup.BACKEND_KEY, key),
        ]
        kind = WaitingConnection if gate.store.is_shared else Connection
        connection = kind(gate, principal, name, link, late, on_close)
        router.add(key, connection)
        gate.on_each_segment(name, record_session)
        gate.access.admit(name, Holder(credential, connection.evict))
        try:
            connection.start(hello.channel, b"".join(greeting))
        except ConnectionError:
            on_close()
            hello.channel.close()
            raise


def _for_agent(error: SqlgateError) -> tuple[str, str]:
    """The server's word on a setting or on its own state helps the agent; its address and role do not."""
    if isinstance(error, UpstreamError) and error.server_message and error.sqlstate[:2] in _TOLD_TO_AGENTS:
        return error.sqlstate, error.server_message
    return "08006", "sqlgate cannot connect to the database"


def _address(sock: socket.socket) -> str:
    try:
        return str(sock.getpeername()[0])
    except OSError:
        return ""  # it has hung up already, as the greeting will find


def startup_settings(agent: Agent, asked: dict[str, str]) -> dict[str, str]:
    """What the session starts with, and what RESET ALL and DISCARD ALL return to."""
    wanted = dict(asked)
    wish = settings.boolean(wanted.pop(settings.READ_ONLY_DEFAULT, None))
    try:
        wanted = settings.checked_at_startup(agent, wanted)
    except Refusal as refusal:
        raise LoginFailed(refusal.sqlstate, refusal.message) from None
    for name, key in settings.TIMEOUTS.items():
        wanted[name] = str(settings.clamped_timeout(wanted.get(name), getattr(agent.timeouts, key)))
    return settings.FOR_THE_GATE | wanted | PINNED | {settings.WISHED_READ_ONLY: "on" if wish else "off"}
