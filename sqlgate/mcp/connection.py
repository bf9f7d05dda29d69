"""The connection to the gate, which is opened when needed and gives each tool call a clean transaction.

There is one, and calls take turns on it. The gate raises the risk of a connection that has read an injected
instruction, so a write must come through the connection that did the reading.
"""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace
from typing import Any, Final

import anyio
import asyncpg
from asyncpg.protocol.protocol import BUILTIN_TYPE_OID_MAP

_LOGIN_SECONDS: Final = 15
_CLEANUP_SECONDS: Final = 5
_DRIVER_ERRORS: Final = (asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError, OSError)
_ENDS_SESSION: Final = (asyncpg.PostgresConnectionError, asyncpg.StatementCompletionUnknownError, OSError)


class ToolError(Exception):
    """A call that failed. The message is for the model, and says what to do."""


class ConnectionLost(ToolError):
    pass


class TextConnection(asyncpg.Connection):  # type: ignore[misc]
    """Returns every value as Postgres prints it.

    asyncpg's own decoders lose months, infinities and years BC. Its public hook for replacing them refuses arrays,
    ranges and composite types, so this uses the protocol's.
    """

    def read_as_text(self, types: Iterable[int]) -> None:
        for oid in types:
            self._protocol.get_settings().set_builtin_type_codec(oid, "text", "pg_catalog", "scalar", "text", "text")

    async def _introspect_types(self, typeoids: Iterable[int], timeout: float | None) -> tuple[list[Any], Any]:
        self.read_as_text(typeoids)
        return [], SimpleNamespace(name="none")  # a name tells asyncpg that the unnamed statement is intact

    async def value(self, sql: str) -> str:
        """Unlike `fetchval`, it caches no statement that DISCARD ALL would drop."""
        return str(await (await self.prepare(sql, name="")).fetchval())


class GateClient:
    def __init__(self, url: str) -> None:
        self._url = url
        self._connection: TextConnection | None = None
        self._turn = asyncio.Lock()

    @asynccontextmanager
    async def transaction(self, begin: str, notices: list[str]) -> AsyncIterator[TextConnection]:
        """Starts with `begin`, and is rolled back unless the caller commits. Notices are added to `notices`."""

        def listen(_: object, notice: Any) -> None:
            notices.append(notice.message)

        async with self._turn:
            try:
                connection = await self._begin(begin)
                connection.add_log_listener(listen)
                yield connection
            except _DRIVER_ERRORS as error:
                if _has_ended(self._connection, error):
                    self.close()
                    raise ConnectionLost(f"The connection to the gate was lost: {error}") from None
                raise
            finally:
                if self._connection:
                    self._connection.remove_log_listener(listen)
                await self._reset()

    def close(self) -> None:
        if self._connection:
            self._connection.terminate()
        self._connection = None

    async def _begin(self, begin: str) -> TextConnection:
        if connection := self._connection:
            try:
                await connection.execute(begin)
                return connection
            except _DRIVER_ERRORS as error:
                if not _has_ended(connection, error):
                    raise
                self.close()  # it ended between calls, so nothing is lost
        connection = self._connection = await self._connect()
        await connection.execute(begin)
        return connection

    async def _connect(self) -> TextConnection:
        try:
            connection: TextConnection = await asyncpg.connect(
                self._url,
                connection_class=TextConnection,
                timeout=_LOGIN_SECONDS,
                server_settings={"application_name": "sqlgate mcp"},
            )
        except asyncpg.InvalidAuthorizationSpecificationError as error:
            raise ToolError(f"Nothing ran: the gate refused the login ({error}). Tell the user.") from None
        except _DRIVER_ERRORS as error:
            raise ToolError(
                f"Nothing ran: cannot connect to the gate ({str(error) or 'timed out'}). "
                "Try again shortly. If it lasts, ask the user whether `sqlgate serve` is running."
            ) from None
        except ValueError:  # its message could quote the password
            raise ToolError("Nothing ran: SQLGATE_URL is not a valid connection URL. Tell the user.") from None
        connection.read_as_text(BUILTIN_TYPE_OID_MAP)
        return connection

    async def _reset(self) -> None:
        """Nothing reaches the next call, such as a lock or a dry-run setting. It runs after a cancelled call too."""
        if connection := self._connection:
            with anyio.move_on_after(_CLEANUP_SECONDS, shield=True), suppress(*_DRIVER_ERRORS):
                if connection.is_in_transaction():
                    await connection.execute("ROLLBACK")
                await connection.execute("DISCARD ALL")
                return
            self.close()


def _has_ended(connection: TextConnection | None, error: Exception) -> bool:
    is_fatal = isinstance(error, _ENDS_SESSION) or getattr(error, "severity", "") == "FATAL"
    return is_fatal or connection is None or connection.is_closed()
