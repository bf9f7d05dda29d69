"""The gates' ledgers, as collected in the shared store. Rows are only ever added."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from sqlgate.store.database import Database

_BATCHES_PER_TRIP = 50


class Position(NamedTuple):
    """How far a chain has been collected."""

    last: int = 0  # a sequence number
    segment: int = 0
    size: int = 0  # of that segment, in bytes


class Summary(NamedTuple):
    """What vouches for a gate's records, as the contents of its files."""

    manifest: bytes
    public_key: bytes
    heads: dict[str, tuple[int, bytes]]  # by chain, each with its sequence number


class Ledgers:
    def __init__(self, database: Database) -> None:
        self._database = database

    def gates(self) -> list[dict[str, Any]]:
        rows = self._database.run(
            "SELECT gate, host, count(*), sum(seq)::bigint, max(collected) FROM"
            " (SELECT gate, max(seq) AS seq, max(collected) AS collected"
            " FROM ledger_heads GROUP BY gate, chain) h"
            " JOIN (SELECT DISTINCT ON (gate) gate, host FROM ledger_manifests ORDER BY gate, number DESC) m"
            " USING (gate) GROUP BY gate, host ORDER BY host, gate"
        )
        return [dict(zip(("gate", "host", "chains", "records", "latest"), row, strict=True)) for row in rows]

    def position(self, gate: str, chain: str) -> Position:
        sql = "SELECT last, segment, size FROM ledger_records WHERE gate = ? AND chain = ?"
        rows = self._database.run(f"{sql} ORDER BY last DESC LIMIT 1", gate, chain)
        return Position(*rows[0]) if rows else Position()

    def add_records(self, gate: str, chain: str, end: Position, lines: bytes) -> None:
        self._database.run("INSERT INTO ledger_records VALUES (?, ?, ?, ?, ?, ?)", gate, chain, *end, lines)

    def add_summary(self, gate: str, host: str, summary: Summary, previous: Summary | None) -> None:
        """All at once, and after the records, so that what has been collected always verifies."""
        with self._database.transaction():
            if previous is None or summary.manifest != previous.manifest:
                self._database.run(
                    "INSERT INTO ledger_manifests VALUES (?, DEFAULT, ?, ?, ?)",
                    *(gate, host, summary.manifest, summary.public_key),
                )
            for chain, head in summary.heads.items():
                if previous is None or head != previous.heads.get(chain):
                    sql = "INSERT INTO ledger_heads VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING"
                    self._database.run(sql, gate, chain, *head)

    def summary(self, gate: str) -> Summary | None:
        """The highest heads and the first public key, so that adding a row cannot hide older ones."""
        manifests = "FROM ledger_manifests WHERE gate = ? ORDER BY number"
        rows = self._database.run(
            f"SELECT (SELECT manifest {manifests} DESC LIMIT 1), (SELECT public_key {manifests} LIMIT 1),"
            " chain, seq, head FROM ledger_heads WHERE (gate, chain, seq) IN"
            " (SELECT gate, chain, max(seq) FROM ledger_heads WHERE gate = ? GROUP BY gate, chain)",
            *(gate, gate, gate),
        )
        heads = {chain: (seq, head) for _, _, chain, seq, head in rows}
        return Summary(rows[0][0], rows[0][1], heads) if rows else None

    def records(self, gate: str, chain: str, through: int) -> Iterator[tuple[int, bytes]]:
        """Batches of lines in order, each with its segment."""
        after = 0
        while rows := self._database.run(
            "SELECT last, segment, lines FROM ledger_records"
            " WHERE gate = ? AND chain = ? AND last > ? AND last <= ? ORDER BY last LIMIT ?",
            *(gate, chain, after, through, _BATCHES_PER_TRIP),
        ):
            yield from ((segment, lines) for _, segment, lines in rows)
            after = rows[-1][0]
