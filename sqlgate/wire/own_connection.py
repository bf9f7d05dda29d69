"""The gate's own read-only connection to the database, which is opened again whenever it is lost."""

import asyncio
import contextlib
import logging
import re
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Final

from sqlgate.errors import SqlgateError
from sqlgate.wire import poolers
from sqlgate.wire.conninfo import Upstream
from sqlgate.wire.delivery import Delivery, Logins
from sqlgate.wire.link import ServerLink, UpstreamError

if TYPE_CHECKING:
    from sqlgate.wire.asyncpg_link import AsyncpgLink

log: Final = logging.getLogger(__name__)
_OLDEST_SERVER: Final = 15
_PERMISSION_DENIED: Final = "42501"
_ON_ANOTHER_BACKEND: Final = ("26000", "42P05")  # a prepared statement is missing, or is there already
_SLOW_FAILURE_SECONDS: Final = 1.0
PROBE_SECONDS = 5.0
_PINNED: Final = {
    "client_encoding": "UTF8",
    "default_transaction_read_only": "on",
    "standard_conforming_strings": "on",
}
_SERVER: Final = """SELECT current_setting('track_counts'), extract(epoch FROM pg_postmaster_start_time())::text,
    extract(epoch FROM pg_stat_get_bgwriter_stat_reset_time())::text, (pg_control_system()).system_identifier::text,
    (SELECT oid::text FROM pg_database WHERE datname = current_database()),
    least(current_setting('max_connections')::int - current_setting('superuser_reserved_connections')::int
            - coalesce(current_setting('reserved_connections', true)::int, 0),
        (SELECT nullif(rolconnlimit, -1) FROM pg_roles WHERE rolname = session_user AND NOT rolsuper),
        (SELECT nullif(datconnlimit, -1) FROM pg_database WHERE datname = current_database()))::text,
    (SELECT min(evtname::text) FROM pg_event_trigger WHERE evtevent = 'login' AND evtenabled <> 'D')"""
_MISSING_GRANTS: Final = """SELECT string_agg(format('GRANT %s TO %I;', what, current_user), ' ' ORDER BY what)
    FROM unnest('{{{names}}}'::text[]) AS name, LATERAL (VALUES
        ('SELECT ON pg_catalog.' || name, has_table_privilege(to_regclass('pg_catalog.' || name), 'SELECT')),
        ('EXECUTE ON FUNCTION pg_catalog.' || name,
            has_function_privilege(to_regproc('pg_catalog.' || name), 'EXECUTE'))) AS needed (what, is_held)
    WHERE NOT is_held"""


class OwnConnection:
    def __init__(self, upstream: Upstream, settings: Mapping[str, str]) -> None:
        from sqlgate.wire.liveness import Liveness  # asyncpg is slow to import, and most commands never connect

        self.upstream = upstream
        self.logins = Logins(upstream)
        self.generation = 0
        """Any `fetch` moves it if the answer is another server's, or the same one's after a restart or promotion."""
        self.run = ""
        """Differs after every restart or crash of the server."""
        self.is_standby = False
        self.timeline = 0
        """A promotion starts a new one. 0 on a standby, and on a server that will not say."""
        self.identity = {"system": "", "oid": "", "server_started": ""}
        """Tells this database from any copy of it."""
        self.slots = 0
        """The most connections that the server gives the gate's role."""
        self.on_unfit_pooler: Callable[[], None] = lambda: None
        """Called on finding that sessions which are already open can no longer count on their backends."""
        self._next_probe = 0.0
        self._settings = {**settings, **_PINNED}
        self._link: AsyncpgLink | None = None
        self._pid = 0
        self._liveness = Liveness(upstream)
        self._slow_failure: tuple[float, UpstreamError] | None = None
        self._lock = asyncio.Lock()

    @property
    def server_started(self) -> str:
        """What a transaction id is relative to: the run, and the history of the data."""
        return f"{self.run} on {self.identity['system']}/{self.timeline}"

    @property
    def is_open(self) -> bool:
        return self._link is not None

    @property
    def is_unreachable(self) -> bool:
        """The latest login timed out, so the next may well take as long."""
        return self._slow_failure is not None

    async def fetch(self, sql: str, *values: str) -> list[list[bytes | None]]:
        """Runs one statement, whose columns must be text or bytea. Raises UpstreamError."""
        async with self._lock:
            if self._link and self._link.is_standby != self.is_standby:
                self.close()  # what was learnt at the login is of the standby
            # A connection that has lain idle may be dead, as after a restart: that gets one more try.
            if self._link:
                with contextlib.suppress(UpstreamError):
                    return await self._ask(self._link, sql, *values)
            return await self._explained(self._link or await self._connect_unless_hopeless(), sql, *values)

    async def probe_pooler(self) -> None:
        """In a quiet pool all clients can take turns on this connection's backend, which then never changes."""
        link, now = self._link, time.monotonic()
        if not link or self.logins.delivery is not Delivery.LATE or now < self._next_probe:
            return
        self._next_probe = now + PROBE_SECONDS
        with contextlib.suppress(UpstreamError), contextlib.closing(await self.logins.own()) as other:
            if await poolers.backend_of(other) == self._pid and link is self._link:
                async with self._lock:
                    raise self._object(poolers.shares_backends(self.upstream))

    def _object(self, error: poolers.UnfitPooler) -> poolers.UnfitPooler:
        """Until a new connection finds the pooler fit."""
        self.close()
        self.logins.objection = str(error)
        self.on_unfit_pooler()
        return error

    async def hang_up(self) -> None:
        """Until the next `fetch`."""
        async with self._lock:
            self.close()

    def close(self) -> None:
        if self._link:
            self._link.close()
        self._link = None

    async def _ask(self, link: "AsyncpgLink", sql: str, *values: str) -> list[list[bytes | None]]:
        """A pooler's mode can be changed under its clients, and another backend lacks this connection's settings."""
        try:
            rows = await self._answer(link, sql, *values)
            if self.logins.delivery is not Delivery.LATE:
                return rows
            if await self._answer(link, "SELECT pg_catalog.pg_backend_pid()::text") == [[b"%d" % self._pid]]:
                return rows
        except UpstreamError as error:
            if error.sqlstate not in _ON_ANOTHER_BACKEND:
                raise
        raise self._object(poolers.shares_backends(self.upstream))

    async def _answer(self, link: "AsyncpgLink", sql: str, *values: str) -> list[list[bytes | None]]:
        answer = asyncio.ensure_future(link.fetch(sql, *values))
        try:
            if await self._liveness.wait(answer, link, self._pid, self.identity["server_started"]):
                return answer.result()
            log.warning("the gate's own connection to %s has stopped answering", self.upstream.describe())
            raise UpstreamError(f"lost the connection to {self.upstream.describe()}")
        finally:
            if link.is_closed or not answer.done():
                self.close()
                answer.add_done_callback(lambda done: done.cancelled() or done.exception())

    async def _explained(self, link: "AsyncpgLink", sql: str, *values: str) -> list[list[bytes | None]]:
        """A catalog that has been revoked is named, with the cure."""
        try:
            return await self._ask(link, sql, *values)
        except UpstreamError as error:
            if error.sqlstate != _PERMISSION_DENIED or not (grants := await self._missing_grants(link, sql)):
                raise
            cure = f"{error}, which sqlgate must read. As a superuser, in this database, run: {grants}"
            raise UpstreamError(cure, error.sqlstate, error.server_message) from None

    async def _missing_grants(self, link: "AsyncpgLink", sql: str) -> str:
        names = ",".join(sorted(set(re.findall(r"\bpg_[a-z_]+\b", sql))))
        return ((await self._ask(link, _MISSING_GRANTS.format(names=names)))[0][0] or b"").decode()

    async def _connect_unless_hopeless(self) -> "AsyncpgLink":
        """Those who queued behind a login that timed out do not each wait as long again."""
        began = time.monotonic()
        if self._slow_failure and began < self._slow_failure[0]:
            raise self._slow_failure[1].with_traceback(None)
        try:
            link = await self._connect()
        except BaseException as error:
            self.close()
            self._slow_failure = None
            if isinstance(error, poolers.UnfitPooler):
                self._object(error)
            elif isinstance(error, UpstreamError) and (now := time.monotonic()) > began + _SLOW_FAILURE_SECONDS:
                self._slow_failure = now + _SLOW_FAILURE_SECONDS / 10, error
            raise
        self._slow_failure, self.logins.objection = None, ""
        return link

    async def _connect(self) -> "AsyncpgLink":
        from sqlgate.wire.asyncpg_link import AsyncpgLink

        login = await self.logins.own()
        with login.closed_on_error():
            if float(login.parameters.get(b"server_version", b"0")[:2]) < _OLDEST_SERVER:
                raise SqlgateError(f"sqlgate needs PostgreSQL {_OLDEST_SERVER} or newer")
            await self._check_pooler(login)
            await login.configure(self._settings)
            self._link = link = await AsyncpgLink.over(login)
        self.is_standby = link.is_standby
        await self._identify(link)
        return link

    async def _check_pooler(self, login: ServerLink) -> None:
        is_late = self.logins.delivery is Delivery.LATE
        self._pid = await poolers.backend_of(login)
        # A pooler makes up its own cancel key. So does a proxy, which is cleared once and for all.
        is_cleared = bool(self.generation) and not self.logins.objection
        if not is_late and (is_cleared or self._pid == int.from_bytes(login.process_id)):
            return
        try:
            await poolers.require_own_backend(login, self.logins.own, self.upstream)
            if is_late and not self.generation:
                await poolers.require_reset(self.logins.own, self.upstream)
        except UpstreamError as error:
            if not is_cleared:  # later, a pool that is full must not cost the gate this connection too
                raise UpstreamError(f"cannot open a second connection beside the first: {error}") from None
        if is_late:
            await poolers.require_options(login, self.upstream)

    async def _identify(self, link: "AsyncpgLink") -> None:
        (row,) = await self._explained(link, _SERVER)
        counts, started, recovered, system, oid, slots, login_trigger = ((value or b"").decode() for value in row)
        if counts != "on":
            raise SqlgateError("track_counts is off in Postgres, so changes cannot be measured: turn it on")
        timeline = 0 if link.is_standby else await self._timeline(link)
        earlier, self.timeline = (self.server_started, self.identity), timeline
        # The postmaster outlives the crash of one backend, but the statistics do not.
        self.run = f"{started} {recovered}".strip()
        self.identity, self.slots = {"system": system, "oid": oid, "server_started": started}, int(slots)
        self.generation += earlier != (self.server_started, self.identity)
        self.logins.has_login_trigger = bool(login_trigger)

    async def _timeline(self, link: "AsyncpgLink") -> int:
        try:
            return int((await self._ask(link, "SELECT left(pg_walfile_name('0/1'), 8)"))[0][0] or b"", 16)
        except UpstreamError:
            if link.is_closed:
                raise
            return 0  # not every host has a WAL of the usual kind
