"""A direct connection for an undo. Values travel as text, under the settings in which rows were kept."""

import asyncio
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Final

import psycopg
from psycopg import pq

from sqlgate.errors import SqlgateError
from sqlgate.rows.model import TEXT_SETTINGS
from sqlgate.wire.conninfo import Upstream
from sqlgate.wire.passwords import find_password

Result = list[list[bytes | None]]

_SETTINGS: Final = {
    **TEXT_SETTINGS,
    "standard_conforming_strings": "on",
    "array_nulls": "on",
    "xmloption": "content",
    "jit": "off",
    "lock_timeout": "10s",
    "statement_timeout": "0",
    "idle_in_transaction_session_timeout": "0",
    # A cascade reaches rows that row security hides, so seeing only some of a table must be an error.
    "row_security": "off",
}
_TRIGGERS_NEED: Final = ("search_path", "TimeZone")
_NOT_ABOUT_A_ROW: Final = ("08", "25", "40", "53", "55P03", "57", "58", "XX001", "XX002")
"""Classes of error that trying other rows would not cure."""
NO_PRIVILEGE: Final = "42501"
_QUOTES_NO_VALUE: Final = (*_NOT_ABOUT_A_ROW, "0A", "23", NO_PRIVILEGE, "42P01", "42883")


class Refused(SqlgateError):
    """The server refused a statement for what it would do."""

    def __init__(self, message: str, sqlstate: str) -> None:
        super().__init__(message)
        self.sqlstate = sqlstate


def encode(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def decode(value: bytes | None) -> str:
    return (value or b"").decode(errors="surrogateescape")


class Parameters(list[bytes]):
    """The values of one statement."""

    def array(self, values: Iterable[object], of: str = "text") -> str:
        """Adds an array, and returns the SQL that stands for it."""
        items = (
            "NULL" if one is None else '"' + str(one).replace("\\", "\\\\").replace('"', '\\"') + '"' for one in values
        )
        self.append(encode("{" + ",".join(items) + "}"))
        return f"${len(self)}::pg_catalog.{of}[]"


class Database:
    def __init__(self, url: str, password_command: str | None = None) -> None:
        upstream = Upstream.parse(url, password_command)
        password = asyncio.run(find_password(upstream, upstream.addresses[0])) if password_command else None
        try:
            self._connection = psycopg.connect(
                url,
                autocommit=True,
                client_encoding="UTF8",
                password=password,
                connect_timeout=upstream.connect_timeout,
                fallback_application_name="sqlgate undo",
            )
        except psycopg.Error as error:
            raise SqlgateError(f"cannot connect to {upstream.describe()}: {error}") from None
        self._link = self._connection.pgconn
        self._link.nonblocking = 0
        self.name = upstream.describe()
        self.shows_values = True
        """Otherwise an error that may quote a row's values is given by its code alone."""
        self.role = ""
        """As SQL spells it."""
        self.rollbacks = 0
        """How many times `savepoint` has rolled back."""
        self._own_settings: dict[str, str] = {}

    def close(self) -> None:
        self._connection.close()

    def begin(self, mode: str) -> None:
        """Settings last only for the transaction, so a pooler may hand the backend on."""
        self.ask(f"BEGIN ISOLATION LEVEL {mode}")
        self._own_settings = {name: self.value(f"SHOW {name}") for name in _TRIGGERS_NEED}
        self.role = self.value("SELECT pg_catalog.quote_ident(current_user)")
        is_unchecked = self._link.parameter_status(b"server_encoding") == b"SQL_ASCII"
        self._set(_SETTINGS | ({"client_encoding": "SQL_ASCII"} if is_unchecked else {}))

    @property
    def time_zone(self) -> str:
        """The one in which triggers run."""
        return self._own_settings["TimeZone"]

    def identity(self) -> tuple[str, str]:
        """The cluster's identifier and the database's OID, as the gate records them."""
        ((system, oid),) = self.ask(
            "SELECT (pg_catalog.pg_control_system()).system_identifier, oid FROM pg_catalog.pg_database"
            " WHERE datname = pg_catalog.current_database()"
        )
        return decode(system), decode(oid)

    @contextmanager
    def savepoint(self) -> Iterator[None]:
        self.ask("SAVEPOINT attempt")
        try:
            yield
        except Exception:
            if self._link.status == pq.ConnStatus.OK:
                self.rollbacks += 1
                self._roll_back_to("attempt")
            raise
        self.ask("RELEASE attempt")

    @contextmanager
    def using(self, settings: Mapping[str, str]) -> Iterator[None]:
        """For reading. After an error the transaction is of no further use."""
        self.ask("SAVEPOINT settings")
        self._set(settings)
        yield
        self._roll_back_to("settings")

    def write(self, sql: str, parameters: Parameters) -> Result:
        """All or nothing. The owner's triggers run with the role's own search path and time zone."""
        with self.savepoint():
            self._set(self._own_settings)
            result = self.ask(sql, parameters)
            self._set({name: _SETTINGS[name] for name in _TRIGGERS_NEED})
        return result

    def value(self, sql: str, parameters: Iterable[bytes] = ()) -> str:
        ((value,),) = self.ask(sql, parameters)
        return decode(value)

    def ask(self, sql: str, parameters: Iterable[bytes | None] = (), *, binary: bool = False) -> Result:
        try:
            result = self._link.exec_params(encode(sql), list(parameters), result_format=pq.Format(int(binary)))
        except psycopg.OperationalError as error:
            raise SqlgateError(f"lost the connection to the database: {error}") from None
        if result.status == pq.ExecStatus.FATAL_ERROR:
            raise self._error(result)
        get, columns = result.get_value, range(result.nfields)
        return [[get(row, column) for column in columns] for row in range(result.ntuples)]

    def _roll_back_to(self, savepoint: str) -> None:
        self.ask(f"ROLLBACK TO {savepoint}")
        self.ask(f"RELEASE {savepoint}")

    def _set(self, settings: Mapping[str, str]) -> None:
        calls = (f"pg_catalog.set_config('{name}', ${number}, true)" for number, name in enumerate(settings, 1))
        self.ask(f"SELECT {', '.join(calls)}", map(encode, settings.values()))

    def _error(self, result: pq.abc.PGresult) -> SqlgateError:
        field = pq.DiagnosticField
        sqlstate, message, source = (
            decode(result.error_field(name)) for name in (field.SQLSTATE, field.MESSAGE_PRIMARY, field.SOURCE_FUNCTION)
        )
        if not sqlstate:
            return SqlgateError(f"lost the connection to the database: {self._link.get_error_message()}")
        if not self.shows_values and (source == "exec_stmt_raise" or not sqlstate.startswith(_QUOTES_NO_VALUE)):
            message = f"error {sqlstate}, whose text --unmasked shows"
        if sqlstate.startswith(_NOT_ABOUT_A_ROW):
            return SqlgateError(f"the database stopped the undo: {message}")
        return Refused(message, sqlstate)
