"""A connection to the shared store that an event loop can afford.

A session needs the store's answer in the middle of a verdict, so those calls block, under a short deadline. Nothing
else does: a heartbeat, sent and collected without waiting, brings the revision and shows whether the store is well.
While it is not, calls fail at once, and the last revision is trusted for a few seconds. A thread replaces a lost link.
"""

import asyncio
import contextlib
import math
import selectors
import threading
import time
from queue import Empty, SimpleQueue
from typing import Any, Final

import psycopg

from sqlgate.errors import SqlgateError
from sqlgate.store.model import StoreError
from sqlgate.wire.conninfo import Upstream

CHANNEL: Final = "sqlgate"

_SILENCE_SECONDS: Final = 3
_FIRST_RETRY_SECONDS: Final = 0.25
_LONGEST_PAUSE_SECONDS: Final = 2.0
_HEARTBEAT_SECONDS: Final = 1.0
_PROBE_SECONDS: Final = 0.005
_LONGEST_REST_SECONDS: Final = 4.0
_HEARTBEAT: Final = b"""SELECT value FROM revision;
    LOCK credentials, frozen, spending, grants, board, history IN ROW EXCLUSIVE MODE NOWAIT"""
_LOCK_NOT_AVAILABLE: Final = b"55P03"
# A gate that vanishes with a lock loses it before those who wait for it give up.
_SETUP: Final = f"""
    SET search_path = sqlgate; SET default_transaction_isolation = 'read committed';
    SET synchronous_commit = on; SET idle_in_transaction_session_timeout = '2s';
    SET statement_timeout = '2.5s'; LISTEN {CHANNEL}"""


class _Connection(psycopg.Connection[Any]):
    patience: float = _SILENCE_SECONDS

    def wait(self, gen: Any, *args: Any, **options: Any) -> Any:
        """psycopg would wait for a partitioned or frozen server for as long as TCP does."""

        def impatient() -> Any:
            ready, heard = None, time.monotonic()
            try:
                while True:
                    if ready := (yield gen.send(ready)):
                        heard = time.monotonic()
                    elif time.monotonic() - heard > self.patience:
                        raise psycopg.OperationalError(f"no answer in {self.patience:g} seconds")
            except StopIteration as done:
                return done.value

        return super().wait(impatient(), *args, **options)


class Link:
    def __init__(self, url: str) -> None:
        try:
            self.name = Upstream.parse(url).describe()  # unlike libpq's, its errors quote no password
        except SqlgateError as error:
            raise StoreError(f"store: {str(error).removeprefix('upstream: ')}") from None
        self._patience: float = _SILENCE_SECONDS
        self._revision, self._notified = 0, False
        self._heard = -math.inf
        """When the heartbeat was sent that brought the revision."""
        self._unlocked_at = -math.inf
        """When the last heartbeat was sent that found no table locked."""
        self._asked = self._locked_since = math.inf
        """When the heartbeat under way was sent, and the first of those that found a table locked."""
        self._rest = self._resting_until = 0.0
        """A store that was too slow may still connect readily, only to stall the loop again."""
        self._url, self._problem = url, ""
        self._fresh: SimpleQueue[_Connection] = SimpleQueue()
        self._closed = threading.Event()
        try:
            self._connection: _Connection | None = self._connect()
        except psycopg.Error as error:
            raise StoreError(f"cannot open the store {self.name}: {_cause(error)}") from None

    def hurry(self, seconds: float) -> None:
        self._patience = seconds

    def execute(self, sql: str, parameters: tuple[object, ...] = ()) -> list[Any]:
        """Never reconnects, since the rest of a transaction must not run without its beginning."""
        connection, now = self._await_heartbeat(), time.monotonic()
        is_unwell = now < self._resting_until or now > self._locked_since + self._patience
        if is_unwell and connection.info.transaction_status.name == "IDLE":  # an open transaction must be ended
            raise StoreError(f"the store {self.name} is too slow, or its tables are locked")
        try:
            connection.patience = self._patience
            cursor = connection.execute(sql, parameters or None)
            return cursor.fetchall() if cursor.description else []
        except (psycopg.Error, UnicodeError) as error:
            status = connection.info.transaction_status.name
            if timed_out := status == "ACTIVE" or isinstance(error, psycopg.errors.QueryCanceled):
                is_repeat = now < self._resting_until + 2 * _LONGEST_REST_SECONDS
                self._rest = min(2 * self._rest, _LONGEST_REST_SECONDS) if is_repeat else _FIRST_RETRY_SECONDS
                self._resting_until = time.monotonic() + self._rest
            if timed_out or status == "UNKNOWN":
                self._lose(_cause(error), is_slow=timed_out)
            raise StoreError(f"the store {self.name} failed: {_cause(error)}") from None

    def revision(self, recent: bool = False) -> int:
        """Waits only if it is known to have changed, or is too old to trust."""
        with contextlib.suppress(StoreError):
            self.refresh()
        age = time.monotonic() - self._heard
        if self._notified or age > (_HEARTBEAT_SECONDS if recent else _SILENCE_SECONDS):
            self._await_heartbeat()  # which may have left before the change
            self._notified, self._heard = False, -math.inf
            self._send_heartbeat()
            self._await_heartbeat()
        elif age > _HEARTBEAT_SECONDS:
            self._send_heartbeat()
        return self._revision

    async def probe(self) -> None:
        began = time.monotonic()
        with contextlib.suppress(StoreError):
            while True:
                self.refresh()
                if self._unlocked_at >= began:
                    return
                self._send_heartbeat()
                if time.monotonic() > min(self._asked, self._locked_since) + self._patience:
                    return
                await asyncio.sleep(_PROBE_SECONDS)

    def refresh(self) -> None:
        """Between transactions: reads what the server has sent, and takes up a new connection."""
        patience = 0.0
        if self._connection:
            self._collect(self._connection.pgconn)
            if self._connection:
                return
            patience = _FIRST_RETRY_SECONDS * (self._heard == -math.inf)  # it may only have dropped an idle connection
        try:
            self._connection = self._fresh.get(timeout=patience)
        except Empty:
            raise self._unreachable() from None
        self._send_heartbeat()  # notifications may have been missed

    def _send_heartbeat(self) -> None:
        if self._connection and self._asked == math.inf:
            try:
                self._connection.pgconn.send_query(_HEARTBEAT)
                self._asked = time.monotonic()
            except psycopg.Error as error:
                self._lose(_cause(error))

    def _await_heartbeat(self) -> _Connection:
        while self._connection and self._asked < math.inf:
            with selectors.PollSelector() as selector:
                selector.register(self._connection.pgconn.socket, selectors.EVENT_READ)
                if not selector.select(self._asked + self._patience - time.monotonic()):
                    raise StoreError(f"the store {self.name} failed: no answer in {self._patience:g} seconds")
            self._collect(self._connection.pgconn)
        if self._connection is None:
            raise self._unreachable()
        return self._connection

    def _collect(self, pgconn: psycopg.pq.abc.PGconn) -> None:
        try:
            for _ in range(2):  # a server that hangs up says why first
                pgconn.consume_input()
            while self._asked < math.inf and not pgconn.is_busy():
                self._take(pgconn.get_result())
            while pgconn.notifies():
                self._notified = True
        except psycopg.Error as error:
            self._lose(_cause(error))
        if time.monotonic() > self._asked + _SILENCE_SECONDS:
            self._lose(f"no answer in {_SILENCE_SECONDS} seconds", is_slow=True)

    def _take(self, result: psycopg.pq.abc.PGresult | None) -> None:
        """One part of a heartbeat's answer."""
        if result is None:
            self._asked = math.inf
        elif result.ntuples:
            self._revision, self._heard = int(result.get_value(0, 0) or 0), self._asked
        elif self._heard != self._asked:
            raise psycopg.OperationalError(result.get_error_message())
        elif result.error_field(psycopg.pq.DiagnosticField.SQLSTATE) == _LOCK_NOT_AVAILABLE:
            self._locked_since = min(self._locked_since, self._asked)
        else:
            self._locked_since, self._unlocked_at = math.inf, self._asked

    def close(self) -> None:
        self._closed.set()
        if self._connection:
            self._connection.close()
        with contextlib.suppress(Empty):
            self._fresh.get_nowait().close()

    def _unreachable(self) -> StoreError:
        return StoreError(f"the store {self.name} is unreachable: {self._problem}")

    def _connect(self) -> _Connection:
        connection = _Connection.connect(
            self._url,
            autocommit=True,
            cursor_factory=psycopg.RawCursor,
            connect_timeout=_SILENCE_SECONDS,
            client_encoding="UTF8",
            fallback_application_name="sqlgate store",
        )
        connection.add_notify_handler(lambda _: setattr(self, "_notified", True))
        try:
            connection.execute(_SETUP)
        except psycopg.Error:
            connection.close()
            raise
        return connection

    def _lose(self, problem: str, is_slow: bool = False) -> None:
        if self._connection:
            self._connection.close()
        self._connection, self._problem, self._asked = None, problem, math.inf
        if not is_slow:
            self._heard = -math.inf
        threading.Thread(target=self._reconnect, name="store-reconnect", daemon=True).start()

    def _reconnect(self) -> None:
        pause = 0.0
        while not self._closed.wait(pause):
            try:
                self._fresh.put(self._connect())
                return
            except psycopg.Error as error:
                self._problem = _cause(error)
                pause = min(2 * pause or _FIRST_RETRY_SECONDS, _LONGEST_PAUSE_SECONDS)


def _cause(error: Exception) -> str:
    """The first line only, since DETAIL can quote a row."""
    return str(error).partition("\n")[0]
