"""From an accepted socket to a running session."""

import asyncio
import contextlib
import json
import logging
import secrets
import socket
from typing import Any, Final

from msgspec.structs import replace

from sqlgate.admission import settings
from sqlgate.admission.pinned import pinned_values
from sqlgate.admission.privacy.rules import MASK_KEY
from sqlgate.errors import Refusal, SqlgateError
from sqlgate.ledger.records import Details, Event
from sqlgate.policy.claims import Claims
from sqlgate.policy.model import Agent, Policy
from sqlgate.policy.scope import Principal
from sqlgate.replay.recorded_context import WHOLE_CLAIMS
from sqlgate.server import cancelling, floods
from sqlgate.server.access import Holder
from sqlgate.server.authenticating import Authenticator, Proven, agent_of, require_claims
from sqlgate.server.connection import Connection
from sqlgate.server.gate import Gate
from sqlgate.server.idling import Idling
from sqlgate.server.waiting_connection import WaitingConnection
from sqlgate.session.context import PINNED
from sqlgate.trust.jwts import KeysUnavailable
from sqlgate.wire import messages, startup
from sqlgate.wire.encodings import codec_of
from sqlgate.wire.greeting import CancelRequest, Hello, LoginFailed, greet
from sqlgate.wire.link import ServerLink, UpstreamError
from sqlgate.wire.listener import allow_all_descriptors
from sqlgate.wire.poolers import UnfitPooler
from sqlgate.wire.tls import ServerTls

log: Final = logging.getLogger(__name__)
LOGIN_SECONDS: Final = 30.0
_MAX_PINNED_AT_STARTUP: Final = 3000  # bytes
_TOLD_TO_AGENTS: Final = ("22", "42", "0A", "53", "57")  # classes of SQLSTATE


class LoginHandler:
    def __init__(self, gate: Gate, tls: ServerTls | None, require_tls: bool) -> None:
        self._gate, self._tls, self._require_tls = gate, tls, require_tls
        self.cancel_router = cancelling.CancelRouter(gate.store)
        self._authenticator = Authenticator(gate.store)
        self.idling = Idling(gate, self.cancel_router.connections)
        allow_all_descriptors()
        self._lobby = floods.PendingLogins()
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
                    self._gate.poll()  # the policy says how the agent logs in
                    policy = self._gate.policy.policy
                    proven = await self._authenticator.authenticate(hello, policy)
                await self._log_in(hello, proven, policy)
        except LoginFailed as failure:
            self._turn_away(hello, failure.sqlstate, failure.message)
        except (UpstreamError, UnfitPooler) as error:
            self._log_error(error)
            self._turn_away(hello, *_for_agent(error))
        except KeysUnavailable as error:
            self._log_error(error)
            self._turn_away(hello, "28000", "sqlgate cannot get the keys to check the token, and so refuses")
        except SqlgateError as error:
            self._log_error(error)
            self._turn_away(hello, "58030", "sqlgate cannot reach its ledger or its store, and so refuses")
        except TimeoutError:
            self._turn_away(hello, "57014", "the login took too long")
        except ConnectionError:
            pass  # a port probe, or psql going off to ask for the password
        except Exception:
            log.exception("a login failed")
            self._turn_away(hello, "XX000", "internal error in sqlgate")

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
        policy = self._gate.policy.policy
        agent = name if (name := agent_of(hello.user, policy)) in policy.agents else ""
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

    async def _log_in(self, hello: Hello, proven: Proven, proven_under: Policy) -> None:
        gate, (credential, claims) = self._gate, proven
        await self.idling.wake_for_login()
        gate.poll()
        agent = gate.policy.policy.agents.get(credential.agent)
        if agent is None:
            raise LoginFailed("28000", f'agent "{credential.agent}" is not in the policy')
        if agent.jwt != proven_under.agents.get(credential.agent, agent).jwt:
            raise LoginFailed("57P01", "the policy changed during the login: connect again")
        require_claims(agent, claims)
        if credential.agent in gate.store.frozen():
            raise LoginFailed("28000", f'agent "{credential.agent}" is frozen')
        if hello.database != gate.reader.connection.upstream.dbname:
            raise LoginFailed("3D000", f'this gate guards database "{gate.reader.connection.upstream.dbname}" only')
        wanted = startup_settings(agent, hello.settings) | {MASK_KEY: gate.store.secret("mask").hex()}
        pinned = _pinned(agent, claims, gate.catalog.built_in.encoding)
        # In the startup packet they are also what RESET returns to, but it has little room.
        wanted |= pinned if len(json.dumps(pinned)) <= _MAX_PINNED_AT_STARTUP else {}
        name = secrets.token_hex(6)
        # The seat comes first, or a burst of logins could fill the server before any of them was counted.
        if agent.max_connections is not None:
            gate.access.take_seat(name, credential.agent, agent.max_connections)
        elif len(gate.policy.policy.agents) > 1:
            gate.access.keep_room_for_others(credential.agent, gate.reader.connection.slots)
        with contextlib.ExitStack() as undo:
            undo.callback(gate.access.leave, name)
            gate.access.admit(name, Holder(credential, agent.terms_of_login, lambda *_: None))  # no session to end yet
            link, late = await gate.reader.connection.logins.session(wanted)
            undo.callback(link.channel.close)
            self._start(name, hello, agent, proven, link, late | pinned)
            undo.pop_all()

    def _start(
        self, name: str, hello: Hello, agent: Agent, proven: Proven, link: ServerLink, late: dict[str, str]
    ) -> None:
        gate, router, (credential, claims) = self._gate, self.cancel_router, proven
        key, principal = (
            router.new_key(link.process_id),
            Principal(credential.agent, credential.read_only, credential.tables),
        )
        asked = {
            setting: startup.encode(value).decode(errors="replace")
            for setting, value in hello.settings.items()
            if setting != settings.TOKEN
        }
        facts: dict[str, Any] = {
            "peer": hello.peer,
            "credential": credential.id,
            "tls": hello.encrypted,
            "read_only": principal.read_only,
            "tables": principal.tables,
        }
        if identity := claims.identity(agent.claims):
            facts["claims"] = identity
        if claims.given:  # a token can hold personal data, and details can be pruned
            asked[WHOLE_CLAIMS] = json.dumps(claims.given)
        login = Event(event="login", agent=credential.agent, connection=name, facts=facts)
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
        connection = kind(gate, principal, claims, name, link, late, on_close)
        router.add(key, connection)
        gate.on_each_segment(name, record_session)
        gate.access.admit(name, Holder(credential, agent.terms_of_login, connection.evict))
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


def _pinned(agent: Agent, claims: Claims, server_encoding: str) -> dict[str, str]:
    """The server converts nothing in a startup packet, so the values are put in its own encoding."""
    values, codec = pinned_values(agent, claims), codec_of(server_encoding) or "utf-8"
    try:
        return {name: startup.decode(value.encode(codec)) for name, value in values.items()}
    except UnicodeError:
        raise LoginFailed("22P05", "a pinned setting holds a character that the database's encoding lacks") from None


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
