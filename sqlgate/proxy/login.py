"""From an accepted socket to a running session."""

import asyncio
import logging
import secrets
import socket
import time
from typing import Final

from sqlgate.errors import Refusal, SqlgateError
from sqlgate.policy import settings
from sqlgate.policy.model import Agent
from sqlgate.policy.privacy.rules import MASK_KEY
from sqlgate.policy.scope import Principal
from sqlgate.proxy import cancelling
from sqlgate.proxy.access import Holder
from sqlgate.proxy.connection import Connection
from sqlgate.proxy.context import PINNED
from sqlgate.proxy.gate import Gate
from sqlgate.proxy.journal import Journal
from sqlgate.sql.facts import Setting
from sqlgate.store.model import Credential
from sqlgate.wire import messages, startup
from sqlgate.wire.greeting import CancelRequest, Hello, LoginFailed, greet
from sqlgate.wire.link import ServerLink, UpstreamError
from sqlgate.wire.tls import ServerTls
from sqlgate.wire.upstream import connect

log: Final = logging.getLogger(__name__)
LOGIN_SECONDS: Final = 30.0


class Door:
    def __init__(self, gate: Gate, tls: ServerTls | None, require_tls: bool) -> None:
        self._gate, self._tls, self._require_tls = gate, tls, require_tls
        self.switchboard = cancelling.Switchboard(gate.store)

    async def welcome(self, sock: socket.socket) -> None:
        hello = None
        try:
            async with asyncio.timeout(LOGIN_SECONDS):
                greeting = await greet(sock, self._tls, self._require_tls)
                if isinstance(greeting, CancelRequest):
                    await self._cancel(greeting)
                else:
                    hello = greeting
                    await self._log_in(hello)
        except LoginFailed as failure:
            self._turn_away(hello, failure.sqlstate, failure.message)
        except SqlgateError as error:
            log.error("%s", error)
            self._turn_away(hello, "58030", "sqlgate cannot reach its ledger or its store, and so refuses")
        except TimeoutError:
            self._turn_away(hello, "57014", "the login took too long")
        except ConnectionError:
            pass  # a port probe, or psql going off to ask for the password

    async def _cancel(self, request: CancelRequest) -> None:
        try:
            await self.switchboard.cancel(request.key)
        finally:
            request.channel.close()

    def _turn_away(self, hello: Hello | None, sqlstate: str, message: str) -> None:
        if hello is None:
            log.info("turned a connection away: %r", message)
            return
        hello.channel.write(messages.error(sqlstate, message, severity="FATAL"))
        hello.channel.close()
        # A name that is no agent's may be a mistyped password, so it stays out of the chain.
        known = hello.user in self._gate.policy.policy.agents
        reason = startup.encode(message).decode(errors="replace") if known else "no such agent"
        try:
            journal = Journal(self._gate, Principal(hello.user if known else ""), "")
            journal.event("login_failed", peer=hello.peer, sqlstate=sqlstate, reason=reason)
        except SqlgateError as error:
            log.error("%s", error)

    async def _log_in(self, hello: Hello) -> None:
        gate = self._gate
        credential = await self._authenticate(hello)
        gate.poll()
        agent = gate.policy.policy.agents.get(hello.user)
        if agent is None:
            raise LoginFailed("28000", f'agent "{hello.user}" is not in the policy')
        if hello.user in gate.store.frozen():
            raise LoginFailed("28000", f'agent "{hello.user}" is frozen')
        if hello.database != gate.reader.upstream.dbname:
            raise LoginFailed("3D000", f'this gate guards database "{gate.reader.upstream.dbname}" only')
        link = await self._connect(
            startup_settings(agent, hello.settings) | {MASK_KEY: gate.store.secret("mask").hex()}
        )
        try:
            self._start(hello, credential, link)
        except BaseException:
            link.channel.close()
            raise

    async def _authenticate(self, hello: Hello) -> Credential:
        store, now = self._gate.store, time.time()
        name = startup.encode(hello.user).decode(errors="replace")
        credentials = [credential for credential in store.credentials(name) if credential.valid_at(now)]
        verifiers = [(credential.stored_key, credential.server_key) for credential in credentials]
        return credentials[await hello.authenticate(store.salt(name), verifiers)]

    async def _connect(self, wanted: dict[str, str]) -> ServerLink:
        try:
            return await connect(self._gate.reader.upstream, wanted)
        except UpstreamError as error:
            log.error("%s", error)
            # The server's word on a setting or on its own state helps the agent; its address and role do not.
            passes = error.server_message and error.sqlstate[:2] in ("22", "42", "0A", "53", "57")
            if passes:
                raise LoginFailed(error.sqlstate, error.server_message) from None
            raise LoginFailed("08006", "sqlgate cannot connect to the database") from None

    def _start(self, hello: Hello, credential: Credential, link: ServerLink) -> None:
        gate, key, connections = (
            self._gate,
            self.switchboard.new_key(link.process_id),
            self.switchboard.connections,
        )
        principal = Principal(hello.user, credential.read_only, credential.tables)
        journal = Journal(gate, principal, secrets.token_hex(6))
        gate.access.take_seat(
            journal.connection, hello.user, gate.policy.policy.agent(hello.user).max_connections
        )
        asked = {
            name: startup.encode(value).decode(errors="replace")
            for name, value in hello.settings.items()
            if name != settings.TOKEN
        }
        journal.event(
            "login",
            asked,
            peer=hello.peer,
            credential=credential.id,
            tls=hello.encrypted,
            read_only=principal.read_only,
            tables=principal.tables,
        )
        gate.ledger.flush()

        def on_close() -> None:
            connections.pop(cancelling.name(key), None)
            gate.access.leave(journal.connection)

        reported = link.parameters | {settings.READ_ONLY_DEFAULT.encode(): b"off"}
        greeting = [
            startup.authentication(startup.AUTH_OK, b""),
            *link.notices,
            *(messages.parameter_status(*item) for item in reported.items()),
            messages.message(startup.BACKEND_KEY, key),
        ]
        connection = connections[cancelling.name(key)] = Connection(gate, journal, link, on_close)
        gate.access.admit(journal.connection, Holder(credential, connection.close))
        try:
            connection.start(hello.channel, b"".join(greeting))
        except ConnectionError:
            on_close()
            hello.channel.close()
            raise


def startup_settings(agent: Agent, asked: dict[str, str]) -> dict[str, str]:
    """The gate's own go in the startup packet, so that RESET ALL and DISCARD ALL return to them."""
    wanted = dict(asked)
    wish = settings.boolean(wanted.pop(settings.READ_ONLY_DEFAULT, None))
    try:
        for name, value in wanted.items():
            settings.check_change(agent, Setting(name, value))
    except Refusal as refusal:
        raise LoginFailed(refusal.sqlstate, refusal.message) from None
    for name, key in settings.TIMEOUTS.items():
        wanted[name] = str(settings.clamped_timeout(wanted.get(name), getattr(agent.timeouts, key)))
    return settings.FOR_THE_GATE | wanted | PINNED | {settings.WISHED_READ_ONLY: "on" if wish else "off"}
