"""Sets what the startup packet could not carry, and sets it again whenever it has been reset.

Behind a pooler, RESET returns to the server's default, where it should return to the gate's setting or to the
agent's startup value. Whatever may reset one outdates the session's stamp, and a new stamp needs the settings read,
so `restore` runs before the agent's next message and in the same subtransaction. A rollback undoes both, or is
followed by another reading. Outside a transaction, `restore` ends its own, so the agent's next one starts read-only.

The policy's pinned settings and role are watched even if the packet carried them: the owner's code can set them.

SET takes no snapshot, so SET TRANSACTION may still follow. The mask key must stay out of statement text, and goes as
a parameter of `set_config`, which takes one.
"""

import re
from collections.abc import Mapping
from typing import Final

from sqlgate.admission import settings
from sqlgate.admission.privacy.rules import MASK_KEY
from sqlgate.session.context import PINNED, Context
from sqlgate.session.internal import InternalStatement
from sqlgate.session.states import IDLE, IMPLICIT
from sqlgate.session.transaction import Transaction
from sqlgate.session.upstream import INERT, Upstream
from sqlgate.sql.grammar import quote_name
from sqlgate.wire import startup
from sqlgate.wire.startup import literal

_MARK: Final = "sqlgate.settings_applied"
"""Nobody can name it, so it is gone exactly when everything was reset."""
_NEVER_EMPTY: Final = (settings.DRY_RUN, settings.WISHED_READ_ONLY)
_QUOTED_LISTS: Final = ("search_path", "temp_tablespaces")
_SET: Final = "SELECT pg_catalog.set_config($1, $2, false) IS NULL"
_MAY_ASK_SOURCES: Final = b"SELECT pg_catalog.has_function_privilege('pg_catalog.pg_show_all_settings()', 'EXECUTE')"
_SOURCES: Final = InternalStatement("SELECT name, source FROM pg_catalog.pg_show_all_settings()")


class LateSettings:
    def __init__(self, late: Mapping[str, str], context: Context, transaction: Transaction, upstream: Upstream) -> None:
        self._context, self._transaction, self._upstream = context, transaction, upstream
        # A transaction's own settings end with the login's transaction.
        self._wanted = {name: value for name, value in late.items() if not name.startswith("transaction_")}
        self._mask_key = self._wanted.pop(MASK_KEY, "")
        if self._mask_key:
            self._wanted[_MARK] = "on"
        self._pinned = {*context.agent.pinned_settings, *["role"] * bool(context.agent.database_role)}
        self._at_login: dict[str, str] = {}
        self._defaults: dict[str, str] = {}
        self._previous: dict[str, str] = {}
        self._may_ask_sources = False
        self.has_set_mask_key = False

    @property
    def names(self) -> list[str]:
        """Those whose values `restore` must be given."""
        return [*self._wanted, *[MASK_KEY] * self.has_set_mask_key]

    @property
    def are_pending(self) -> bool:
        return bool(self._wanted) and not self._at_login

    async def apply(self) -> None:
        """Once, after the login. It notes each setting's default, and its value in the server's spelling."""
        if not self.are_pending:
            return
        upstream, answers = self._upstream, {}
        for name, value in self._wanted.items():
            upstream.run_once(b"RESET " + _identifier(name))  # which also declares a custom one
            default = upstream.run_once(show(name))
            upstream.run_once(f"SELECT pg_catalog.set_config({literal(name)}, {literal(value)}, false)".encode())
            answers[name] = default, upstream.run_once(show(name))
        may_ask = upstream.run_once(_MAY_ASK_SOURCES)
        await upstream.succeed()
        self._may_ask_sources = may_ask == [[b"\1"]]
        for name, pair in answers.items():
            self._defaults[name], self._at_login[name] = (self._context.decode(rows[0][0]) for rows in pair)
        # A login trigger, or the pooler's previous client, may have changed rows in this backend.
        self._transaction.counters_may_have_moved()

    async def restore(self, values: Mapping[str, str]) -> bool:
        """Sends what puts the settings back, and does not wait for it. False if nothing was reset."""
        if not self._wanted:
            return False
        by, is_idle = self._context.changed_by, self._transaction.state is IDLE
        is_local = bool(by and by.effects.sets_locally)
        lost = [name for name in self._wanted if self._is_fixed(name) and values[name] != self._at_login[name]]
        reset = [] if is_local and is_idle else await self._reset(values, everything=_MARK in lost)
        reset += [name for name in _NEVER_EMPTY if name in self._wanted and not values[name]]
        for name in dict.fromkeys((*lost, *reset)):
            scope = b"LOCAL" if is_local and not (is_idle or lost) else b"SESSION"
            self._upstream.run_once(b"SET %b %b = %b" % (scope, _identifier(name), _value(name, self._wanted[name])))
        needs_key = bool(self._mask_key) and "hash" in self._context.agent.masks.values()
        if needs_key := needs_key and values.get(MASK_KEY) != self._mask_key:
            self._set_mask_key()
        return bool(lost or reset or needs_key)

    def saw(self, values: Mapping[str, str]) -> None:
        """With everything restored."""
        self._previous = {name: values[name] for name in self._wanted}

    def _set_mask_key(self) -> None:
        if self._transaction.state is IMPLICIT:
            self._upstream.wrap()  # after a snapshot, it could no longer become read-write
        self.has_set_mask_key = True
        self._upstream.run_internal(InternalStatement(_SET, (MASK_KEY.encode(), self._mask_key.encode())))

    def _is_fixed(self, name: str) -> bool:
        return name in PINNED or name in self._pinned or name == _MARK or name.startswith(settings.ASKED_AT_STARTUP)

    async def _reset(self, values: Mapping[str, str], *, everything: bool) -> list[str]:
        """Of those that the agent may change, the ones that were reset, and not just set to the server's default."""
        by, changeable = self._context.changed_by, [name for name in self._wanted if not self._is_fixed(name)]
        if by and by.kind in INERT:
            named = {setting.name for setting in by.settings if setting.resets}
            return [name for name in changeable if everything or name in named]
        doubtful = [name for name in changeable if self._at_login[name] != values[name] == self._defaults[name]]
        if everything or not doubtful:
            return doubtful
        sources: dict[str, bytes | None] = {}
        if self._may_ask_sources and (by or self._transaction.state is IDLE):  # a function has taken its snapshot
            rows = self._upstream.run_internal(_SOURCES)
            await self._upstream.succeed()
            sources = {self._context.decode(name).lower(): source for name, source in rows}
        # The server keeps no source for a custom setting, so a function that empties one is taken to reset it.
        return [
            name
            for name in doubtful
            if (sources[name] != b"session" if name in sources else by and values[name] != self._previous.get(name))
        ]


def show(name: str) -> bytes:
    return b"SHOW " + _identifier(name)


def _identifier(name: str) -> bytes:
    return startup.encode(quote_name(*name.split(".")))


def _value(name: str, value: str) -> bytes:
    if name not in _QUOTED_LISTS:
        return literal(value).encode()
    # SET would take one literal for one name.
    items = re.findall(r'"((?:[^"]|"")*)"|([^\s,]+)', value, re.ASCII)
    names = [quoted.replace('""', '"') or startup.decode(startup.encode(bare).lower()) for quoted, bare in items]
    return ", ".join(map(literal, names or [""])).encode()
