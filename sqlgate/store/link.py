"""The connections to the shared store. They live on a thread of their own, where every wait has a short deadline.

One sends heartbeats, which bring the revision, and listens for changes to it. So the read path only looks at memory,
and no locked table holds up a freeze. A few more do the work.
"""

import asyncio
import contextlib
import dataclasses
import math
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Coroutine, Iterator
from concurrent.futures import CancelledError
from typing import Any, Final, TypeVar

import asyncpg

from sqlgate.errors import SqlgateError
from sqlgate.store.model import StoreError
from sqlgate.store.waiting import wait
from sqlgate.wire import upstream
from sqlgate.wire.asyncpg_link import AsyncpgLink
from sqlgate.wire.conninfo import Upstream

T = TypeVar("T")
CHANNEL: Final = "sqlgate"

_SILENCE_SECONDS: Final = 3
_RECENT_SECONDS: Final = 1.0
_HEARTBEAT_SECONDS: Final = 0.5
_RETRY_SECONDS: Final = 0.25
_LONGEST_PAUSE_SECONDS: Final = 2.0
_MAX_AT_WORK: Final = 3
_FAILURES: Final = (
    *(asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError),
    *(OSError, UnicodeError, SqlgateError),
)
_SETTINGS: Final = {
    "search_path": "sqlgate",
    "default_transaction_isolation": "read committed",
    "synchronous_commit": "on",
    # A gate that vanishes with a lock loses it before those who wait for it give up.
    "idle_in_transaction_session_timeout": "2s",
    "statement_timeout": "2.5s",
}


class Link:
    def __init__(self, url: str) -> None:
        try:
            server = Upstream.parse(url)
        except SqlgateError as error:
            raise StoreError(f"store: {str(error).removeprefix('upstream: ')}") from None
        self._server = dataclasses.replace(server, application_name=server.application_name or "sqlgate store")
        self.name = server.describe()
        self._patience: float = _SILENCE_SECONDS
        self._revision, self._problem = 0, ""
        self._heard = self._changed = -math.inf
        """When the heartbeat was sent that brought the revision, and when that was last put in doubt."""
        self._heartbeats: asyncio.Task[None] | None = None
        self._is_wanted, self._has_beaten, self._is_closed = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._idle: list[asyncpg.Connection] = []
        self._slots = asyncio.Semaphore(_MAX_AT_WORK)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run, name="store", daemon=True)
        self._thread.start()
        try:
            self._idle.append(self._call(self._connect(), f"cannot open the store {self.name}"))
        except StoreError:
            self.close()
            raise

    def hurry(self, seconds: float) -> None:
        self._patience = seconds

    @contextlib.contextmanager
    def connection(self) -> Iterator[asyncpg.Connection]:
        """A transaction that is still open at the end is rolled back."""
        connection = self._call(self._acquire())
        try:
            yield connection
        finally:
            with contextlib.suppress(RuntimeError):  # closed meanwhile
                self._loop.call_soon_threadsafe(self._release, connection)

    def execute(self, connection: asyncpg.Connection, sql: str, parameters: tuple[object, ...]) -> list[Any]:
        return self._call(self._execute(connection, sql, parameters))

    def revision(self, recent: bool = False) -> int:
        """Waits only if it may have changed, or is too old to trust."""
        since = max(self._changed, time.monotonic() - (_RECENT_SECONDS if recent else _SILENCE_SECONDS))
        if self._heard <= since:
            self._call(self._hear(since))
        return self._revision

    def doubt_revision(self) -> None:
        self._changed = time.monotonic()

    def close(self) -> None:
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._is_closed.set)
        self._thread.join(_SILENCE_SECONDS)

    def _call(self, work: Coroutine[Any, Any, T], failure: str = "") -> T:
        try:
            if self._is_closed.is_set():
                work.close()
                raise CancelledError("it is closed")
            return wait(asyncio.run_coroutine_threadsafe(work, self._loop))
        except (*_FAILURES, CancelledError) as error:
            raise StoreError(f"{failure or f'the store {self.name} failed'}: {_cause(error)}") from None

    # All that follows runs on the link's thread.

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._is_closed.wait())
            self._drop_idle()

    async def _connect(self) -> asyncpg.Connection:
        async def connect() -> asyncpg.Connection:
            login = await upstream.connect(self._server, {"client_encoding": "UTF8"})
            with login.closed_on_error():
                await login.configure(_SETTINGS)
                return (await AsyncpgLink.over(login)).connection

        return await _within(_SILENCE_SECONDS, connect())

    async def _acquire(self) -> asyncpg.Connection:
        try:
            async with asyncio.timeout(max(_SILENCE_SECONDS, self._patience)):
                await self._slots.acquire()
        except TimeoutError:
            raise TimeoutError("it is too slow for all who wait") from None
        try:
            self._idle = [each for each in self._idle if not each.is_closed()]
            return self._idle.pop() if self._idle else await self._connect()
        except BaseException:
            self._slots.release()
            raise

    def _release(self, connection: asyncpg.Connection) -> None:
        self._slots.release()
        if self._is_closed.is_set() or connection.is_closed() or connection.is_in_transaction():
            connection.terminate()
        else:
            self._idle.append(connection)

    def _drop_idle(self) -> None:
        while self._idle:
            self._idle.pop().terminate()

    async def _execute(self, connection: asyncpg.Connection, sql: str, parameters: tuple[object, ...]) -> list[Any]:
        try:
            return [tuple(row) for row in await _within(self._patience, connection.fetch(sql, *parameters))]
        except (TimeoutError, asyncio.CancelledError):
            connection.terminate()
            raise

    async def _hear(self, since: float) -> None:
        self._heartbeats = self._heartbeats or asyncio.create_task(self._keep_listening())

        async def hear() -> None:
            while self._heard <= since:
                self._is_wanted.set()
                self._has_beaten.clear()
                await self._has_beaten.wait()

        try:
            await _within(self._patience, hear())
        except TimeoutError as silence:
            raise TimeoutError(self._problem or str(silence)) from None

    async def _keep_listening(self) -> None:
        pause = 0.0
        while True:
            try:
                async with self._listening() as connection:
                    while True:
                        await self._beat(connection)
                        pause = 0.0
            except _FAILURES as error:
                self._problem = _cause(error)
                self._drop_idle()  # they may be as dead, without having been told
            await asyncio.sleep(pause)
            pause = min(2 * pause or _RETRY_SECONDS, _LONGEST_PAUSE_SECONDS)

    @contextlib.asynccontextmanager
    async def _listening(self) -> AsyncIterator[asyncpg.Connection]:
        def doubt(*_: object) -> None:
            self.doubt_revision()
            self._is_wanted.set()

        connection = await self._connect()
        try:
            connection.add_termination_listener(doubt)
            await _within(_SILENCE_SECONDS, connection.add_listener(CHANNEL, doubt))
            yield connection
        finally:
            connection.terminate()

    async def _beat(self, connection: asyncpg.Connection) -> None:
        self._is_wanted.clear()
        asked = time.monotonic()
        self._revision = await _within(_SILENCE_SECONDS, connection.fetchval("SELECT value FROM revision"))
        self._heard, self._problem = asked, ""
        self._has_beaten.set()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_HEARTBEAT_SECONDS):
                await self._is_wanted.wait()


async def _within(seconds: float, work: Awaitable[T]) -> T:
    """Unlike `asyncio.timeout`, it takes an answer that came in time while this process was not running."""
    task = asyncio.ensure_future(work)
    try:
        if not (await asyncio.wait([task], timeout=seconds))[0]:
            raise TimeoutError(f"no answer in {seconds:g} seconds")
        return task.result()
    finally:
        task.cancel()


def _cause(error: BaseException) -> str:
    """Without what could quote a row or a parameter."""
    if isinstance(error.__cause__, UnicodeError | TypeError | OverflowError):
        return "a value does not suit its column"
    return str(error).partition("\n")[0]
