"""Finds every row that an undo's transaction has changed, by the counters and the search that the gate uses."""

import asyncio
import sys
from collections.abc import Sequence

from sqlgate.catalog import queries
from sqlgate.catalog.document import Document
from sqlgate.catalog.model import FIRST_USER_OID, Catalog, Relation
from sqlgate.catalog.storage import uncounted
from sqlgate.errors import SqlgateError
from sqlgate.integrity import snapshot
from sqlgate.integrity.snapshot import Counts
from sqlgate.rows.layout import SETTINGS
from sqlgate.rows.model import ChangedRows, TableRows
from sqlgate.rows.pairing import by_key
from sqlgate.rows.reading import Ask, Connections, Reader
from sqlgate.rows.search import Search, rows_of
from sqlgate.rows.trail import Trail
from sqlgate.rows.versions import Tuples, Versions
from sqlgate.undo.database import Database, Refused, Result, encode
from sqlgate.undo.tables import Table

_SEARCH_SETTINGS = {
    name: value for name, value in SETTINGS.items() if name not in ("client_encoding", "statement_timeout")
}
_DESTROYED = """SELECT relation FROM pg_locks WHERE pid = pg_backend_pid() AND mode = 'AccessExclusiveLock'
    AND relation IS NOT NULL"""


class Measurement:
    """Counts from the latest `restart`. The writer is in a transaction, and the witness is not."""

    def __init__(self, writer: Database, witness: Database) -> None:
        self._writer, self._witness = writer, witness
        with writer.using(queries.SETTINGS):
            documents = (writer.ask(query, binary=True)[0][0] for query in (queries.BUILT_IN, queries.DEFINED))
            self._catalog = Catalog(*(Document.decode(text or b"") for text in documents))
        self._baseline: dict[int, Counts] = {}
        self._rollbacks = 0
        self._locked: dict[int, Table] = {}

    def restart(self, locked: Sequence[Table]) -> None:
        """The witness cannot read tables that the writer has `locked`, so those are compared with a copy."""
        self._locked = {table.relation.oid: table for table in locked}
        for oid, table in self._locked.items():
            self._writer.ask(f"CREATE TEMP TABLE sqlgate_{oid} ON COMMIT DROP AS {_all_rows(table)}")
        # The counters keep what was rolled back.
        self._baseline = snapshot.counters_of(snapshot.reading_of(self._writer.ask(snapshot.BASELINE)).counters)
        self._rollbacks = self._writer.rollbacks

    def changed_rows(self) -> ChangedRows:
        reading = snapshot.reading_of(self._writer.ask(snapshot.post_query(self._catalog)))
        if not reading.counters:
            raise SqlgateError(
                "track_counts is off, or the server's configuration was just reloaded: nothing is undone"
            )
        counters = snapshot.counters_of(reading.counters)
        self._refuse_uncounted([*counters], snapshot.uncounted_of(reading.counters))
        moved = {oid: counts.plus(self._baseline.get(oid, Counts()), -1) for oid, counts in counters.items()}
        tuples: dict[int, Tuples] = {
            oid: counts for oid, counts in moved.items() if any(counts) and self._is_table(oid)
        }
        is_exact = self._writer.rollbacks == self._rollbacks
        connections = Connections(_asker(self._writer), _asker(self._witness), asyncio.to_thread)
        reader = (Reader if is_exact else _AfterRollback)(connections, self._catalog, reading.xid, sys.maxsize)
        # A new transaction each time: age() counts from its first call in one, and would miss later subtransactions.
        self._witness.begin("READ COMMITTED READ ONLY")
        with self._writer.using(_SEARCH_SETTINGS), self._witness.using(_SEARCH_SETTINGS):
            found = asyncio.run(Search(reader, has_time=lambda: True).find(tuples, Trail()))
        self._witness.ask("ROLLBACK")
        tables = [*rows_of(found), *map(self._compared_with_copy, self._locked.values())]
        return ChangedRows([table for table in tables if table.pairs or table.gap])

    def _compared_with_copy(self, table: Table) -> TableRows:
        then, now, kept = f"TABLE pg_temp.sqlgate_{table.relation.oid}", _all_rows(table), table.as_kept([])
        gone, new = (self._writer.ask(f"{one} EXCEPT ALL {other}") for one, other in ((then, now), (now, then)))
        kept.pairs = by_key((row or b"" for (row,) in gone), (row or b"" for (row,) in new), kept.columns, kept.key)
        return kept

    def _is_locked(self, relation: Relation) -> bool:
        return any(one.oid in self._locked for one in (relation, *self._catalog.governors(relation)))

    def _is_table(self, oid: int) -> bool:
        relation = self._catalog.relations.get(oid)
        is_lasting = f"SELECT FROM pg_class WHERE oid = {oid} AND relkind = 'r' AND relpersistence <> 't'"
        if relation is None and oid >= FIRST_USER_OID and self._writer.ask(is_lasting):
            raise SqlgateError("the undo would write to a table that was created while it ran: try again")
        return relation is not None and oid >= FIRST_USER_OID and relation.kind == "r" and not self._is_locked(relation)

    def _refuse_uncounted(self, locked: Sequence[int], opened: frozenset[int]) -> None:
        relations = self._catalog.relations
        destroyed = {int(oid or 0) for (oid,) in self._writer.ask(_DESTROYED)}
        for relation in filter(None, map(relations.get, {*locked, *opened, *destroyed})):
            if relation.oid in destroyed and relation.kind in "rp" and not self._is_locked(relation):
                raise SqlgateError(
                    f"a trigger would truncate, drop or alter {relation.full_name}, so nothing is undone"
                )
            if relation.oid in opened or (relation.kind == "f" and uncounted(self._catalog, relation)):
                raise SqlgateError(f"the undo would reach {relation.full_name}, whose changes cannot be measured")


class _AfterRollback(Reader):
    """A write that failed has left its counts behind."""

    async def versions(self, relation: Relation, tuples: Tuples, *, afresh: bool = False) -> Versions:
        versions = await super().versions(relation, tuples, afresh=afresh)
        versions.counts_are_exact = False
        return versions


def _all_rows(table: Table) -> str:
    return f"SELECT ROW(t.*)::text FROM {table.relation.only} AS t"


def _asker(database: Database) -> Ask:
    async def ask(sql: str, parameters: Sequence[str]) -> Result | None:
        try:
            with database.savepoint():
                return database.ask(sql, map(encode, parameters), binary=True)
        except Refused:
            return None

    return ask
