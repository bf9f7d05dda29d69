"""Logging in to the database: which hosts and which encryption to try, in libpq's order."""

import asyncio
import dataclasses
import ssl
from collections.abc import Mapping
from typing import Final

from sqlgate.errors import SqlgateError
from sqlgate.wire import messages, startup
from sqlgate.wire.authentication import MAX_LOGIN_MESSAGE, authenticate
from sqlgate.wire.channel import Channel
from sqlgate.wire.conninfo import Address, Upstream
from sqlgate.wire.link import Route, ServerLink, UpstreamError, server_error
from sqlgate.wire.messages import ProtocolViolation
from sqlgate.wire.passwords import find_password

__all__ = ["ServerLink", "UpstreamError", "connect"]

REJECTED_BY_HBA: Final = "28000"
CANNOT_CONNECT_NOW: Final = "57P03"
# Whether each attempt asks for TLS. The other modes make one attempt, with it.
_ATTEMPTS: Final = {"disable": (False,), "allow": (False, True), "prefer": (True, False)}


class _OtherEncryptionMayWork(UpstreamError):
    pass


async def connect(upstream: Upstream, settings: Mapping[str, str]) -> ServerLink:
    """Log in, with `settings` as startup parameters: they win over the connection string's `options`."""
    hello = _startup_message(upstream, settings)
    failures: list[tuple[Address, UpstreamError]] = []
    for address in upstream.addresses:
        for encrypt in (False,) if address.socket_path else _ATTEMPTS.get(upstream.tls.mode, (True,)):
            try:
                return await _attempt(Route(upstream, address, encrypt), hello)
            except UpstreamError as failure:
                failures.append((address, failure))
                if not isinstance(failure, _OtherEncryptionMayWork):
                    break
        last = failures[-1][1]
        if last.server_message and last.sqlstate != CANNOT_CONNECT_NOW:
            break  # a server's refusal is final
    causes = "; ".join(f"{at}: {why}" if len(upstream.addresses) > 1 else str(why) for at, why in failures)
    said = next((why for _, why in reversed(failures) if why.server_message), failures[-1][1])
    raise UpstreamError(f"cannot connect to {upstream.describe()}: {causes}", said.sqlstate, said.server_message)


def _startup_message(upstream: Upstream, settings: Mapping[str, str]) -> bytes:
    if not all(map(startup.is_setting, settings)):
        raise ProtocolViolation("a setting has the name of a startup parameter")
    own = {
        "user": upstream.user,
        "database": upstream.dbname,
        "options": upstream.options,
        "application_name": upstream.application_name,
    }
    return startup.startup_message({name: value for name, value in own.items() if value} | dict(settings))


async def _attempt(route: Route, hello: bytes) -> ServerLink:
    seconds = route.upstream.connect_timeout
    try:
        async with asyncio.timeout(seconds) as deadline:
            channel = await route.open()
            try:
                return await _log_in(channel, route, hello, deadline)
            except BaseException:
                channel.abort()
                raise
    except UpstreamError:
        raise
    except ssl.SSLError as error:
        cause = getattr(error, "verify_message", None) or error.reason or error
        raise _OtherEncryptionMayWork(f"the TLS handshake failed: {cause}") from None
    except TimeoutError:
        raise UpstreamError(f"timed out (connect_timeout is {seconds or 0} seconds)") from None
    except OSError as error:
        raise UpstreamError(error.strerror or str(error) or "the connection was closed") from None
    except ProtocolViolation as error:
        raise UpstreamError(f"the server does not speak the Postgres protocol: {error}") from None
    except (SqlgateError, UnicodeError) as error:  # UnicodeError: a host name that cannot be one
        raise UpstreamError(str(error)) from None


async def _log_in(channel: Channel, route: Route, hello: bytes, deadline: asyncio.Timeout) -> ServerLink:
    async def ask_password() -> str:
        # password_command has a time limit of its own, and the server is not to blame for it.
        clock = asyncio.get_running_loop().time
        due, began = deadline.when(), clock()
        deadline.reschedule(None)
        password = await find_password(route.upstream, route.address)
        deadline.reschedule(None if due is None else due + clock() - began)
        return password

    link = ServerLink(channel, _route_taken(route, channel))
    as_asked = route.encrypt == (channel.tls is not None)
    channel.write(hello)
    try:
        await authenticate(channel, route.upstream, ask_password)
    except UpstreamError as error:
        if error.sqlstate == REJECTED_BY_HBA and as_asked:
            raise _OtherEncryptionMayWork(str(error), error.sqlstate, error.server_message) from None
        raise
    while (whole := await channel.read_message(MAX_LOGIN_MESSAGE))[0] != messages.READY:
        if whole[0] == messages.ERROR:
            raise server_error(whole)
        link.note(whole)
    _check_role(route.upstream.target_session_attrs, link.parameters.get(b"in_hot_standby") == b"on")
    return link


def _route_taken(route: Route, channel: Channel) -> Route:
    """The route back to this very server, though its name may resolve to several."""
    if route.address.socket_path:
        return route
    peer = channel.transport.get_extra_info("peername")
    if channel.closed or not peer:
        raise ConnectionResetError
    return Route(route.upstream, dataclasses.replace(route.address, hostaddr=peer[0]), channel.tls is not None)


def _check_role(wanted: str, standby: bool) -> None:
    # read-write can mean only "not a standby" here: the gate makes its own sessions read-only by default.
    if wanted != "any" and standby != (wanted == "standby"):
        found = "a standby" if standby else "a primary"
        raise UpstreamError(f"the server is {found}, and target_session_attrs is {wanted}")
