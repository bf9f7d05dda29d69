"""The backend's own row counters, which count everything that its transaction did.

They are read inside the agent's session, so every name and operator here is qualified.
"""

from collections.abc import Iterable
from typing import Final, NamedTuple

from msgspec import Struct

from sqlgate.catalog.model import FIRST_USER_OID, Catalog
from sqlgate.catalog.storage import may_have_uncounted

Row = list[bytes | None]


class Counts(NamedTuple):
    insert: int = 0
    update: int = 0
    delete: int = 0

    def plus(self, other: "Counts", sign: int = 1) -> "Counts":
        return Counts(self[0] + sign * other[0], self[1] + sign * other[1], self[2] + sign * other[2])


class Reading(Struct, gc=False):
    counters: bytes  # for `counters_of` and `uncounted_of`; empty unless they are known to have been counting
    xid: int  # 0 while the transaction has changed nothing
    sees_new_tables: bool  # its snapshot of pg_class is no older than the statements before it
    search_path: bytes
    at: float = 0.0  # by the server's clock
    is_serializable: bool = False


_COUNTERS: Final = [f"pg_catalog.pg_stat_get_xact_tuples_{did}(relation)" for did in ("inserted", "updated", "deleted")]
_SELECT: Final = f"SELECT pg_catalog.concat_ws(' ', relation, {', '.join(_COUNTERS)})"
_MOVED: Final = f"({' OPERATOR(pg_catalog.|) '.join(_COUNTERS)}) OPERATOR(pg_catalog.<>) 0"
# Two calls in place of three: a row is updated or deleted only after its block has been fetched.
_WAS_USED: Final = f"""({_COUNTERS[0]} OPERATOR(pg_catalog.|) pg_catalog.pg_stat_get_xact_blocks_fetched(relation))
    OPERATOR(pg_catalog.<>) 0"""
_NUMBERS_ONLY: Final = bytes.maketrans(b'{",}', b"    ")
_HEAP: Final = 2  # the OID of the access method
_STATISTICS: Final = ("pg_statistic", "pg_statistic_ext_data")

# Only a reload can change track_counts under a session, and one that turned it back on leaves no other trace.
# A transaction with no id has changed nothing here.
_WAS_COUNTING: Final = """pg_catalog.pg_current_xact_id_if_assigned() IS NULL
    OR (pg_catalog.current_setting('track_counts') OPERATOR(pg_catalog.=) 'on'
        AND pg_catalog.pg_conf_load_time() OPERATOR(pg_catalog.<=) pg_catalog.transaction_timestamp())"""


def _oids(oids: Iterable[int]) -> str:
    return f"'{{{','.join(map(str, sorted(oids)))}}}'::pg_catalog.oid[]"


def _reading(counters: str) -> str:
    """One value. Counters keep earlier transactions' rows until a flush, which this forces at the next idle."""
    return f"""SELECT pg_catalog.concat(pg_catalog.pg_stat_force_next_flush(), {counters}, ';',
        pg_catalog.pg_current_xact_id_if_assigned(), ';', pg_catalog.extract('epoch', pg_catalog.clock_timestamp()),
        ';', pg_catalog.current_setting('transaction_isolation'), ';', pg_catalog.current_setting('search_path'))"""


_OWN_LOCKS: Final = f"""pg_catalog.pg_lock_status()
    WHERE pid OPERATOR(pg_catalog.=) (SELECT pg_catalog.pg_backend_pid())
        AND relation OPERATOR(pg_catalog.>=) '{FIRST_USER_OID}'"""
# Every table, at a cost that grows with their number: for when the counters may not start from zero.
# The locks add those that the transaction has dropped.
BASELINE: Final = _reading(
    f"""ARRAY({_SELECT} FROM (SELECT oid AS relation FROM pg_catalog.pg_class UNION ALL SELECT relation
        FROM {_OWN_LOCKS} AND mode OPERATOR(pg_catalog.=) 'AccessExclusiveLock') AS everything WHERE {_MOVED})"""
)
_LOCKED: Final = f"""{_SELECT} FROM {_OWN_LOCKS}
        AND mode OPERATOR(pg_catalog.<>) ALL ('{{AccessShareLock,RowShareLock,SIReadLock}}')"""
# Indexes, sequences and TOAST tables have no row type. That column comes early in the row, so it is quick to read.
_SCANNED: Final = f"""{_SELECT} FROM (SELECT oid AS relation, reltype FROM pg_catalog.pg_class) AS everything
    WHERE reltype OPERATOR(pg_catalog.>=) '{FIRST_USER_OID}' AND CASE WHEN {_WAS_USED} THEN {_MOVED} END
    UNION ALL {_SELECT} FROM (SELECT ftrelid AS relation FROM pg_catalog.pg_foreign_table) AS foreign_tables"""


def post_query(catalog: Catalog, *, by_scan: bool = False) -> str:
    """The relations that this backend has locked for writing, and the catalogs, whose locks go early.

    Reading the locks costs as much as all sessions hold. A scan of the tables costs as much as there are, but
    misses those that were dropped, truncated or are too new for the snapshot, and lists every foreign one.
    """
    catalogs = _oids(
        relation.oid
        for relation in catalog.built_in.relations
        if relation.kind == "r" and relation.schema == "pg_catalog" and relation.name not in _STATISTICS
    )
    counters = f"""ARRAY({_SCANNED if by_scan else _LOCKED}
        UNION ALL {_SELECT} FROM (SELECT pg_catalog.unnest({catalogs}) AS relation) AS catalogs WHERE {_MOVED})"""
    if may_have_uncounted(catalog):
        counters = f"pg_catalog.concat({counters}, ARRAY({_uncounted(catalog)}))"
    return _reading(f"CASE WHEN {_WAS_COUNTING} THEN {counters} END")


def _uncounted(catalog: Catalog) -> str:
    """The tables that were opened for changing rows and need not count them; the functions that may have run elsewhere.

    The server is asked as well as the catalog, since a table may have been converted a moment ago.
    """
    known = {*catalog.marked("distributed"), *(r.oid for r in catalog.defined.relations if r.access_method)}
    tests = [
        f"relation OPERATOR(pg_catalog.=) ANY ({_oids(known)})",
        f"""(SELECT relkind OPERATOR(pg_catalog.=) ANY ('{{r,m}}') AND relam OPERATOR(pg_catalog.<>) '{_HEAP}'
            FROM pg_catalog.pg_class WHERE oid OPERATOR(pg_catalog.=) relation)""",
    ]
    if catalog.defined.has_citus:
        tests.append("""EXISTS (SELECT FROM pg_catalog.pg_dist_partition
            WHERE logicalrelid::pg_catalog.oid OPERATOR(pg_catalog.=) relation)""")
    query = f"""SELECT relation FROM {_OWN_LOCKS}
        AND mode OPERATOR(pg_catalog.=) 'RowExclusiveLock' AND ({" OR ".join(tests)})"""
    if delegated := catalog.marked("delegated"):
        query += f""" UNION ALL SELECT pg_catalog.unnest({_oids(delegated)})
            FROM pg_catalog.get_current_transaction_id() WHERE transaction_number OPERATOR(pg_catalog.<>) 0"""
    return query


def reading_of(rows: list[Row]) -> Reading:
    ((text,),) = rows
    counters, xid, at, isolation, search_path = (text or b"").split(b";", 4)
    return Reading(
        counters, int(xid or 0), isolation[:5] == b"read ", search_path, float(at), isolation == b"serializable"
    )


def counters_of(text: bytes) -> dict[int, Counts]:
    """By OID. The lock table's own order is arbitrary, and reviewers see the tables in this one."""
    numbers = map(int, text.partition(b"}")[0].translate(_NUMBERS_ONLY).split())
    found = {oid: Counts(*counts) for oid, *counts in zip(numbers, numbers, numbers, numbers, strict=True)}
    return dict(sorted(found.items()))


def uncounted_of(text: bytes) -> frozenset[int]:
    return frozenset(map(int, text.partition(b"}")[2].translate(_NUMBERS_ONLY).split()))
