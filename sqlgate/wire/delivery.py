"""How a session's settings get to the server, past a proxy that filters the startup packet or a pooler.

The startup packet is the best way, because RESET returns to what was in it. What cannot go there is *late*:
the session sets it after the login, and again after every reset.
"""

import dataclasses
import re
from collections.abc import Mapping
from enum import Enum
from typing import Final

from sqlgate.wire.conninfo import Upstream
from sqlgate.wire.link import ServerLink, UpstreamError
from sqlgate.wire.upstream import connect

_READ_ONLY_DEFAULT: Final = "default_transaction_read_only"
_WRITE_WHILE_READ_ONLY: Final = "25006"
_OWN_NAME: Final = {"application_name": "sqlgate"}
_PROBES: Final = ("sqlgate.sent_as_parameter", "sqlgate.sent_as_option")
# A pooler may pass a parameter on by SET, so this asks for the values that RESET returns to.
_ARRIVED: Final = "SELECT " + ", ".join(f"pg_catalog.set_config('{name}', NULL, true)" for name in _PROBES)


class Delivery(Enum):
    PARAMETERS = "as startup parameters"
    OPTIONS = "in the startup packet's options"
    LATE = "after the login, and after every reset"


class Logins:
    """Logs in to one upstream, and remembers what it has learnt about the way there."""

    def __init__(self, upstream: Upstream) -> None:
        self._upstream = upstream
        self.delivery = Delivery.PARAMETERS
        self.has_login_trigger = False
        """One that writes would fail the login of a session that starts read-only."""
        self.objection = ""
        """Why no session may start, if the pooler has become unfit."""
        self._rejects_probes = False

    async def own(self) -> ServerLink:
        """A connection with none of the gate's settings yet. It finds out the `delivery`."""
        if self._rejects_probes:
            return await connect(self._upstream, _OWN_NAME)
        try:
            link = await connect(_with_options(self._upstream, {_PROBES[1]: "on"}), _OWN_NAME | {_PROBES[0]: "on"})
        except UpstreamError as error:
            if error.sqlstate[:2] not in ("08", "0A", "XX") or not error.server_message:
                raise
            link = await connect(self._upstream, _OWN_NAME)
            self.delivery, self._rejects_probes = Delivery.LATE, True
            return link
        with link.closed_on_error():
            ((as_parameter, as_option),) = await link.fetch_soon(_ARRIVED)
        self.delivery = Delivery.PARAMETERS if as_parameter else Delivery.OPTIONS if as_option else Delivery.LATE
        return link

    async def session(self, settings: Mapping[str, str]) -> tuple[ServerLink, dict[str, str]]:
        """A connection for an agent, and those of the settings that are late."""
        if self.objection:
            raise UpstreamError(self.objection)
        if self.delivery is Delivery.LATE:
            named = {name: value for name, value in settings.items() if name in _OWN_NAME}
            link = await connect(self._upstream, named)
            if self.objection:  # found during the login
                link.close()
                raise UpstreamError(self.objection)
            return link, dict(settings)
        early = dict(settings)
        late = {_READ_ONLY_DEFAULT: early.pop(_READ_ONLY_DEFAULT)} if self.has_login_trigger else {}
        try:
            if self.delivery is Delivery.PARAMETERS:
                return await connect(self._upstream, early), late
            # Parameters win over options, and the connection string may give this one.
            named = {name: early.pop(name) for name in _OWN_NAME if name in early}
            return await connect(_with_options(self._upstream, early), named), late
        except UpstreamError as error:
            if late or error.sqlstate != _WRITE_WHILE_READ_ONLY:
                raise
        self.has_login_trigger = True
        return await self.session(settings)


def _with_options(upstream: Upstream, settings: Mapping[str, str]) -> Upstream:
    for name in settings:
        if re.search("[=-]", name):  # the server would read another name
            raise UpstreamError(text := f'invalid configuration parameter name "{name}"', "42602", text)
    words = (re.sub(r"[\s\\]", r"\\\g<0>", f"-c{name}={value}", flags=re.ASCII) for name, value in settings.items())
    return dataclasses.replace(upstream, options=" ".join(filter(None, (upstream.options, *words))))
