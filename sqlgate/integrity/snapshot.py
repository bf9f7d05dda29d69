"""The backend's own row counters, which count everything that its transaction did.

They are read inside the agent's session, so every name and operator here is qualified.
"""

from typing import Final, NamedTuple

from msgspec import Struct

from sqlgate.catalog.model import FIRST_USER_OID, Catalog

Row = list[bytes | None]


class Counts(NamedTuple):
    insert: int = 0
    update: int = 0
    delete: int = 0

    def plus(self, other: "Counts", sign: int = 1) -> "Counts":
        return Counts(self[0] + sign * other[0], self[1] + sign * other[1], self[2] + sign * other[2])


class Reading(Struct, gc=False):
    counters: bytes  # for `counters_of`
    xid: int  # 0 while the transaction has changed nothing
    sees_new_tables: bool  # its snapshot of pg_class is no older than the statements before it
    search_path: bytes


_COUNTERS: Final = [f"pg_catalog.pg_stat_get_xact_tuples_{did}(relation)" for did in ("inserted", "updated", "deleted")]
_SELECT: Final = f"SELECT pg_catalog.concat_ws(' ', relation, {', '.join(_COUNTERS)})"
_MOVED: Final = " OR ".join(f"{counter} OPERATOR(pg_catalog.<>) 0" for counter in _COUNTERS)
_NUMBERS_ONLY: Final = bytes.maketrans(b'{",}', b"    ")
_STATISTICS: Final = ("pg_statistic", "pg_statistic_ext_data")


def _reading(counters: str) -> str:
    """One value. Counters keep earlier transactions' rows until a flush, which this forces at the next idle."""
    return f"""SELECT pg_catalog.concat(pg_catalog.pg_stat_force_next_flush(), ARRAY({counters}), ';',
        pg_catalog.pg_current_xact_id_if_assigned(), ';', pg_catalog.current_setting('transaction_isolation'), ';',
        pg_catalog.current_setting('search_path'))"""


# Every table, at a cost that grows with their number: for when the counters may not start from zero.
BASELINE: Final = _reading(
    f"{_SELECT} FROM (SELECT oid AS relation FROM pg_catalog.pg_class) AS everything WHERE {_MOVED}"
)


_LOCKED: Final = f"""{_SELECT} FROM pg_catalog.pg_lock_status()
    WHERE pid OPERATOR(pg_catalog.=) (SELECT pg_catalog.pg_backend_pid())
        AND relation OPERATOR(pg_catalog.>=) '{FIRST_USER_OID}'
        AND mode OPERATOR(pg_catalog.<>) ALL ('{{AccessShareLock,RowShareLock,SIReadLock}}')"""
_SCANNED: Final = f"""{_SELECT} FROM (SELECT oid AS relation, relkind FROM pg_catalog.pg_class) AS everything
    WHERE relation OPERATOR(pg_catalog.>=) '{FIRST_USER_OID}' AND relkind OPERATOR(pg_catalog.=) ANY ('{{r,m,f}}')
        AND ({_MOVED} OR relkind OPERATOR(pg_catalog.=) 'f')"""


def post_query(catalog: Catalog, *, by_scan: bool = False) -> str:
    """The relations that this backend has locked for writing, and the catalogs, whose locks go early.

    Reading the locks costs as much as all sessions hold. A scan of the tables costs as much as there are, but
    misses those that were dropped, truncated or are too new for the snapshot, and lists every foreign one.
    """
    catalogs = ",".join(
        str(relation.oid)
        for relation in catalog.built_in.relations
        if relation.kind == "r" and relation.schema == "pg_catalog" and relation.name not in _STATISTICS
    )
    return _reading(f"""{_SCANNED if by_scan else _LOCKED}
        UNION ALL {_SELECT} FROM (SELECT pg_catalog.unnest('{{{catalogs}}}'::pg_catalog.oid[]) AS relation) AS catalogs
        WHERE {_MOVED}""")


def reading_of(rows: list[Row]) -> Reading:
    ((text,),) = rows
    counters, xid, isolation, search_path = (text or b"").split(b";", 3)
    return Reading(counters, int(xid or 0), isolation[:5] == b"read ", search_path)


def counters_of(text: bytes) -> dict[int, Counts]:
    numbers = map(int, text.translate(_NUMBERS_ONLY).split())
    return {oid: Counts(*counts) for oid, *counts in zip(numbers, numbers, numbers, numbers, strict=True)}
