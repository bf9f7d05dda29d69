"""The restored copy: one connection on which recorded transactions are run and measured as the gate does."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Final, NamedTuple

import psycopg
from psycopg import pq

from sqlgate.admission.permissions import Permissions
from sqlgate.admission.verdict import Effects
from sqlgate.catalog import queries
from sqlgate.catalog.document import Document
from sqlgate.catalog.model import FIRST_USER_OID, Catalog
from sqlgate.errors import SqlgateError
from sqlgate.integrity import counting, snapshot
from sqlgate.integrity.delta import Ran
from sqlgate.integrity.snapshot import Row
from sqlgate.integrity.tally import Tally
from sqlgate.policy.model import Agent
from sqlgate.sql.grammar import quote_text
from sqlgate.wire import messages
from sqlgate.wire.encodings import codec_of

_CATALOG_SETTINGS: Final = {**queries.SETTINGS, "quote_all_identifiers": "off", "bytea_output": "hex"}
_MAX_SETTLING_ROUNDS: Final = 16
_CHECKED_AT_ONCE: Final = """
    SELECT DISTINCT pg_catalog.format('%s.%I', connamespace::pg_catalog.regnamespace, conname)
    FROM pg_catalog.pg_constraint WHERE condeferrable AND NOT condeferred"""


class Failure(Exception):
    """The copy refused a statement."""


class Request(NamedTuple):
    sql: bytes  # UTF-8
    bound: bytes = b""
    types: bytes = b""
    data: Iterable[bytes] = ()
    stored: str | None = None
    """The prepared statement to bind in place of the text."""


class Copy:
    """Without `keeps`, everything happens inside one transaction, which is never committed."""

    def __init__(self, url: str, keeps: bool) -> None:
        try:
            self._connection = psycopg.connect(url, autocommit=True, client_encoding="UTF8")
        except psycopg.ProgrammingError:  # its message would quote the password
            raise SqlgateError("--against takes a Postgres connection URL, and this is not one") from None
        except psycopg.Error as error:
            raise SqlgateError(f"cannot connect to the copy: {error}") from None
        self._link, self._keeps = self._connection.pgconn, keeps
        self._link.nonblocking = 0
        self.codec = "utf-8"

    def close(self) -> None:
        self._connection.close()

    def identity(self) -> dict[str, str]:
        """As the gate records it of the database that it guards."""
        ((system, oid, started),) = self.ask(
            "SELECT (pg_catalog.pg_control_system()).system_identifier::text, oid::text,"
            " extract(epoch FROM pg_catalog.pg_postmaster_start_time())::text"
            " FROM pg_catalog.pg_database WHERE datname = pg_catalog.current_database()"
        )
        found = {"system": system, "oid": oid, "server_started": started}
        return {name: (value or b"").decode() for name, value in found.items()}

    def prepare(self) -> None:
        if self.ask("SHOW track_counts") != [[b"on"]]:
            raise SqlgateError("track_counts is off in the copy, so changes cannot be measured: turn it on")
        self.ask("BEGIN READ WRITE")
        self.catalog = Catalog(self._document(queries.BUILT_IN), self._document(queries.DEFINED))
        if self._keeps:
            self.ask("COMMIT")

    def begin(self) -> None:
        self.ask("BEGIN READ WRITE" if self._keeps else "SAVEPOINT replayed")
        self._tally = Tally(self.catalog, needs_baseline=True)
        if not self._keeps:  # the previous transaction's settling would last
            self.ask("SET CONSTRAINTS ALL DEFERRED")
            if names := [name or b"" for (name,) in self.ask(_CHECKED_AT_ONCE)]:
                self.ask(f"SET CONSTRAINTS {b', '.join(names).decode(self.codec)} IMMEDIATE")

    def reset(self, settings: Mapping[str, str]) -> None:
        self.ask("RESET ROLE")  # which RESET ALL leaves
        self.ask("RESET ALL")
        self.configure({"client_encoding": "UTF8", "standard_conforming_strings": "on"})
        self.configure(settings)

    def configure(self, settings: Mapping[str, str]) -> None:
        for name, value in settings.items():
            self.ask(f"SELECT pg_catalog.set_config({quote_text(name)}, {quote_text(value)}, false)")
            if name.lower() == "client_encoding":
                self.codec = codec_of(value) or "utf-8"

    def store(self, name: str, sql: bytes, is_prepare: bool) -> None:
        """Sets up what an EXECUTE names. Sessions share this connection, and with it their names."""
        self.ask("DEALLOCATE ALL")
        if is_prepare:
            self.send(Request(sql))
        else:
            self._check(self._link.prepare(name.encode(self.codec), self._encoded(sql)))

    def run(self, request: Request, effects: Effects) -> None:
        tally = self._tally
        if tally.needs_baseline:
            tally.start_from(self.ask(snapshot.BASELINE))
        for destruction in effects.destroys:
            *_, ((count, _),) = map(
                self.ask, counting.count_queries(self.catalog.relations[destruction.oid], destruction, None)
            )
            tally.precount(destruction, int.from_bytes(count or b""))
        self._measure([Ran.of(effects, self.send(request))])

    def send(self, request: Request) -> bytes:
        """Returns the command tag. Results are not kept."""
        link, (sql, bound, types, data, stored) = self._link, request
        values, binary = messages.parameters(bound) if bound else ([], [])
        formats = [pq.Format(int(is_binary)) for is_binary in binary[: len(values)]]
        # The OID of a type that the owner defined differs in a restored copy, so the server infers it.
        declared = (oid * (oid < FIRST_USER_OID) for oid in messages.parameter_types(types))
        oids = list(chain(declared, [0] * len(values)))[: len(values)]
        if stored is None:
            link.send_query_params(self._encoded(sql), values, oids, formats)
        else:
            link.send_query_prepared(stored.encode(self.codec), values, formats)
        link.set_single_row_mode()
        last = None
        while result := link.get_result():
            last = result
            if result.status == pq.ExecStatus.COPY_IN:
                for piece in data:
                    link.put_copy_data(piece)
                link.put_copy_end()
            elif result.status == pq.ExecStatus.COPY_OUT:
                while link.get_copy_data(0)[0] > 0:
                    pass
        return self._check(last).command_status or b""

    def settle(self) -> dict[str, dict[str, int]]:
        """Fires what was deferred, and returns the transaction's delta."""
        for _ in range(_MAX_SETTLING_ROUNDS):
            earlier = self._tally.delta.rows
            self.run(Request(b"SET CONSTRAINTS ALL IMMEDIATE"), Effects())
            if self._tally.delta.rows == earlier:
                break
        return self._tally.delta.by_name

    def commit(self) -> None:
        self.ask("CLOSE ALL")
        self.ask("COMMIT" if self._keeps else "RELEASE replayed")

    def roll_back(self) -> None:
        for sql in ("ROLLBACK",) if self._keeps else ("ROLLBACK TO replayed", "RELEASE replayed"):
            self.ask(sql)
        self.catalog = self._tally.before

    def ask(self, sql: str, parameters: Sequence[str] = ()) -> list[Row]:
        values = [each.encode(self.codec, "surrogateescape") for each in parameters]
        result = self._check(self._link.exec_params(sql.encode(self.codec), values, result_format=pq.Format.BINARY))
        return [[result.get_value(row, column) for column in range(result.nfields)] for row in range(result.ntuples)]

    def _measure(self, ran: Sequence[Ran]) -> None:
        before = self.catalog
        step = self._tally.advance(snapshot.reading_of(self.ask(snapshot.post_query(before))), before)
        if step.outdates(before):
            self.catalog = Catalog(before.built_in, self._document(queries.DEFINED))
        # Its verdict is of no interest here: the delta is compared, not judged.
        self._tally.add(step, ran, before, Permissions(Agent(), self.catalog))

    @contextmanager
    def using(self, settings: Mapping[str, str]) -> Iterator[None]:
        """For reading under these settings, in UTF-8. A statement that fails leaves the transaction as it was."""
        self.ask("SAVEPOINT reading")
        codec, self.codec = self.codec, "utf-8"
        try:
            calls = (
                f"pg_catalog.set_config({quote_text(name)}, {quote_text(value)}, true)"
                for name, value in {"client_encoding": "UTF8", **settings}.items()
            )
            self.ask(f"SELECT {', '.join(calls)}")
            self.ask("SET LOCAL role TO DEFAULT")  # in place of an agent's `database_role`
            yield
        finally:
            self.codec = codec
            self.ask("ROLLBACK TO reading")
            self.ask("RELEASE reading")

    def _document(self, query: str) -> Document:
        with self.using(_CATALOG_SETTINGS):
            ((text,),) = self.ask(query)
        return Document.decode(text or b"")

    def _encoded(self, sql: bytes) -> bytes:
        return sql.decode().encode(self.codec)

    def _check(self, result: pq.abc.PGresult | None) -> pq.abc.PGresult:
        if result is None or self._link.status != pq.ConnStatus.OK:
            raise SqlgateError(f"lost the connection to the copy: {self._link.get_error_message()}")
        if result.status == pq.ExecStatus.FATAL_ERROR:
            message = result.error_field(pq.DiagnosticField.MESSAGE_PRIMARY) or b""
            raise Failure(message.decode(self.codec, "replace"))
        return result
