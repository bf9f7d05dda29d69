"""A blocking connection to the shared store that an event loop can afford.

No call waits long for a silent server. Once the link is lost, calls fail at once until a thread has
made a new one.
"""

import contextlib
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
# A gate that vanishes with a lock loses it before those who wait for it give up.
_SETUP: Final = f"""
    SET search_path = sqlgate; SET default_transaction_isolation = 'read committed';
    SET synchronous_commit = on; SET idle_in_transaction_session_timeout = '2s';
    SET statement_timeout = '2.5s'; LISTEN {CHANNEL}"""


class _Connection(psycopg.Connection[Any]):
    def wait(self, gen: Any, *args: Any, **options: Any) -> Any:
        """psycopg would wait for a partitioned or frozen server for as long as TCP does."""

        def impatient() -> Any:
            ready, heard = None, time.monotonic()
            try:
                while True:
                    if ready := (yield gen.send(ready)):
                        heard = time.monotonic()
                    elif time.monotonic() - heard > _SILENCE_SECONDS:
                        raise psycopg.OperationalError(f"no answer in {_SILENCE_SECONDS} seconds")
            except StopIteration as done:
                return done.value

        return super().wait(impatient(), *args, **options)


class Link:
    def __init__(self, url: str) -> None:
        try:
            self.name = Upstream.parse(url).describe()  # unlike libpq's, its errors quote no password
        except SqlgateError as error:
            raise StoreError(f"store: {str(error).removeprefix('upstream: ')}") from None
        self.notified = False
        self._url, self._problem = url, ""
        self._fresh: SimpleQueue[_Connection] = SimpleQueue()
        self._closed = threading.Event()
        try:
            self._connection: _Connection | None = self._connect()
        except psycopg.Error as error:
            raise StoreError(f"cannot open the store {self.name}: {_cause(error)}") from None

    def execute(self, sql: str, parameters: tuple[object, ...] = ()) -> list[Any]:
        """Never reconnects, since the rest of a transaction must not run without its beginning."""
        if self._connection is None:
            raise self._unreachable()
        try:
            cursor = self._connection.execute(sql, parameters or None)
            return cursor.fetchall() if cursor.description else []
        except (psycopg.Error, UnicodeError) as error:
            status = self._connection.info.transaction_status.name
            # A store that is too slow may still connect readily, only to stall the caller again.
            timed_out = status == "ACTIVE" or isinstance(error, psycopg.errors.QueryCanceled)
            if timed_out or status == "UNKNOWN":
                self._lose(error, _LONGEST_PAUSE_SECONDS if timed_out else 0)
            raise StoreError(f"the store {self.name} failed: {_cause(error)}") from None

    def refresh(self) -> None:
        """Between transactions: reads what the server sent unasked, and takes up a new connection."""
        patience = 0.0
        if self._connection:
            try:
                pgconn = self._connection.pgconn
                for _ in range(2):  # a server that hangs up says why first
                    pgconn.consume_input()
                while pgconn.notifies():
                    self.notified = True
                return
            except psycopg.Error as error:
                self._lose(error)
                patience = _FIRST_RETRY_SECONDS  # it may only have dropped an idle connection
        try:
            self._connection, self.notified = self._fresh.get(timeout=patience), True
        except Empty:
            raise self._unreachable() from None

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
        connection.add_notify_handler(lambda _: setattr(self, "notified", True))
        try:
            connection.execute(_SETUP)
        except psycopg.Error:
            connection.close()
            raise
        return connection

    def _lose(self, error: Exception, pause: float = 0) -> None:
        if self._connection:
            self._connection.close()
        self._connection, self._problem = None, _cause(error)
        threading.Thread(target=self._reconnect, args=(pause,), name="store-reconnect", daemon=True).start()

    def _reconnect(self, pause: float) -> None:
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
