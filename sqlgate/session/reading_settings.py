"""Reads the session's settings from the server, and keeps its timeouts and its role within the policy.

The server reports few settings, and only with ReadyForQuery. So after anything that may have changed
one, they are read with SHOW, which takes no snapshot.
"""

from functools import cache
from typing import Final

from sqlgate.admission import settings
from sqlgate.admission.row_guards import GRANTED_ROWS
from sqlgate.admission.verdict import UNLIMITED
from sqlgate.catalog.defaults import INTERPRETING
from sqlgate.errors import Refusal
from sqlgate.session.context import REQUIRED, Settings, watches_meaning
from sqlgate.session.exceptions import Failed, Fatal
from sqlgate.session.internal import InternalStatement
from sqlgate.session.late_settings import show
from sqlgate.session.parts import Parts, Stage
from sqlgate.session.states import IDLE
from sqlgate.trust.meaning import unusual_settings

_MEANING: Final = ("search_path", "client_encoding")
_READ: Final = (
    *_MEANING,
    "role",
    settings.WISHED_READ_ONLY,
    *settings.TIMEOUTS,
    *REQUIRED,
    *settings.FOR_THE_GATE,
)
_show: Final = cache(lambda name: InternalStatement(f"SHOW {name}"))
_LOCK: Final = "lock_timeout"
_LONGEST_NOTE: Final = 2000
_UNTRANSLATABLE: Final = "22P05"


class SettingsReader(Stage):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self._late = parts.late_settings
        self._imposed: dict[str, int] = {}
        self._login_role = ""
        self._wants_dry_run = self._has_granted = False
        self._owners = [
            name for name, since in settings.OWNERS_TIMEOUTS.items() if self._context.server_version >= since
        ]
        self._owners_limits: dict[str, int] = {}

    async def read(self) -> None:
        context, upstream = self._context, self._upstream
        await self._apply_late_settings()
        values = await self._show()
        if was_reset := await self._late.restore(values):
            values = await self._show()
        self._late.saw(values)
        for name in REQUIRED:
            context.saw_setting(name, values[name], is_restored=True)
        self._journal.settings({name: values[name] for name in _MEANING})
        timeouts, in_force = self._timeouts(values)
        corrections = {
            name: str(allowed)
            for name, allowed in in_force.items()
            if allowed != settings.clamped_timeout(values[name], None)
        }
        # The owner's role can hold row security in force, and some servers drop it at DISCARD ALL.
        self._login_role = self._login_role or values["role"]
        if values["role"] == "none" != self._login_role:
            corrections["role"] = "DEFAULT"
        for name, value in corrections.items():
            upstream.run_once(f"SET {'LOCAL' * bool(self._transaction.block)} {name} = {value}".encode())
        dry_run = settings.boolean(values[settings.DRY_RUN]) is not False
        lasting = self._owners_timeouts(values) | self._granted_rows(values[settings.TOKEN])
        if self._dry_run_was_undone(dry_run):
            lasting[settings.DRY_RUN], dry_run = "on", True
        for name, value in lasting.items():
            upstream.run_once(f"SET {name} = {value}".encode())
        await upstream.succeed()
        notes = {name.removeprefix("sqlgate."): values[name] for name in (settings.REASON, settings.CONTEXT)}
        read = Settings(
            search_path=values["search_path"],
            token=values[settings.TOKEN],
            dry_run=dry_run,
            wishes_read_only=bool(settings.boolean(values[settings.WISHED_READ_ONLY])),
            notes={name: value[:_LONGEST_NOTE] for name, value in notes.items() if value},
            timeouts={settings.TIMEOUTS[name]: allowed / 1000 for name, allowed in timeouts.items()},
            interpreting=unusual_settings(values, context.catalog) if watches_meaning(context.agent) else (),
        )
        if read.wishes_read_only != context.settings.wishes_read_only:
            wish = b"on" if read.wishes_read_only else b"off"
            self._downstream.parameter_status(settings.READ_ONLY_DEFAULT.encode(), wish)
        has_set = bool(corrections or lasting or was_reset)
        context.adopt_settings(read, provisional=has_set and self._transaction.state is not IDLE)

    async def _apply_late_settings(self) -> None:
        try:
            await self._late.apply()
        except Failed:
            raise Fatal(self._downstream.sqlstate, "the server refused one of the startup parameters") from None

    async def _show(self) -> dict[str, str]:
        context, upstream = self._context, self._upstream
        at_login = [] if self._owners_limits else [settings.ASKED_AT_STARTUP + name for name in self._owners]
        answers = {name: upstream.run_internal(_show(name)) for name in (*_READ, *self._owners, *at_login)}
        answers |= {name: upstream.run_internal(_show(name)) for name in INTERPRETING if watches_meaning(context.agent)}
        answers |= {name: upstream.run_once(show(name)) for name in self._late.names if name not in answers}
        try:
            await upstream.succeed()
        except Failed:
            if self._downstream.sqlstate == _UNTRANSLATABLE:  # it would fail again before every statement
                raise Fatal(_UNTRANSLATABLE, "a setting holds a character that the client encoding lacks") from None
            raise
        context.saw_setting("client_encoding", context.decode(answers["client_encoding"][0][0]))
        return {name: context.decode(rows[0][0]) for name, rows in answers.items()}

    def _owners_timeouts(self, values: dict[str, str]) -> dict[str, str]:
        """Those that are looser than at login, each with the value to go back to."""
        corrections = {}
        for name in self._owners:
            current = settings.clamped_timeout(values[name], None)
            if name not in self._owners_limits:
                self._owners_limits[name] = current
                values = values | {name: values[settings.ASKED_AT_STARTUP + name]}
            allowed = settings.clamped_timeout(values[name], self._owners_limits[name] / 1000 or None)
            if allowed != current:
                corrections[name] = str(allowed)
        return corrections

    def _granted_rows(self, token: str) -> dict[str, str]:
        """A token raises the bound at which an insert is stopped."""
        try:
            allowance = self._host.grants(self._journal.agent).token(token).allowance if token else {}
        except Refusal:
            allowance = {}
        rows = min(sum(operations.get("insert", 0) for operations in allowance.values()), UNLIMITED // 2)
        self._has_granted |= bool(rows)
        return {GRANTED_ROWS: str(rows)} if self._has_granted else {}

    def _dry_run_was_undone(self, is_on: bool) -> bool:
        """Only the agent's own statement turns a dry run off. A rollback must not, or the next write would be real."""
        by = self._context.changed_by
        if by and not by.effects.sets_locally:
            names_it = any(setting.name == settings.DRY_RUN for setting in by.settings)
            if names_it or is_on != self._context.settings.dry_run:
                self._wants_dry_run = is_on
        self._wants_dry_run |= is_on and self._transaction.state is IDLE
        return self._wants_dry_run and not is_on and by is None

    def _timeouts(self, values: dict[str, str]) -> tuple[dict[str, int], dict[str, int]]:
        """In milliseconds: the session's own, and those for now, since a migration keeps its waits for locks short."""
        block, policy = self._transaction.block, self._context.agent.migrations
        most = policy.lock_wait if policy and block and block.migration and block.migration.may_lock_out else None
        earlier = str(round(self._context.settings.timeouts["lock"] * 1000))
        if most and settings.clamped_timeout(values[_LOCK], None) == settings.clamped_timeout(earlier, most):
            values = values | {_LOCK: earlier}
        own = {name: self._allowed_timeout(name, values[name]) for name in settings.TIMEOUTS}
        return own, own | {_LOCK: settings.clamped_timeout(str(own[_LOCK]), most)}

    def _allowed_timeout(self, name: str, value: str) -> int:
        """A value that the policy once imposed follows the policy; the agent's own choice stands."""
        limit = getattr(self._context.agent.timeouts, settings.TIMEOUTS[name])
        was_imposed = settings.clamped_timeout(value, None) == self._imposed.get(name)
        self._imposed[name] = settings.clamped_timeout(None, limit)
        return settings.clamped_timeout(None if was_imposed else value, limit)
