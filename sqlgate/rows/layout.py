"""What the search needs to know of one table that stores rows itself, and the queries that read it.

The queries expect `SETTINGS`. Their parameters are text, and their columns are text or bytea.
"""

from typing import Any, Final, NamedTuple

from msgspec import Struct

from sqlgate.catalog.model import Relation
from sqlgate.rows.model import TEXT_SETTINGS, Pair, TableRows, count_fields
from sqlgate.sql.grammar import quote_name

SETTINGS: Final = TEXT_SETTINGS | {
    "client_encoding": "UTF8",
    "client_min_messages": "error",  # a statement's log entry has its parameters
    "log_parameter_max_length_on_error": "0",
    "jit": "off",
    "max_parallel_workers_per_gather": "0",
    "plan_cache_mode": "force_generic_plan",
    "enable_seqscan": "off",  # a plan that was made for a small table outlives its smallness
    "enable_tidscan": "on",
    "enable_indexscan": "on",
    "enable_nestloop": "on",
    "statement_timeout": "30s",
}

_CAN_READ: Final = """(SELECT has_table_privilege(oid, 'SELECT') AND has_schema_privilege(relnamespace, 'USAGE')
    AND NOT row_security_active(oid) FROM pg_class WHERE oid = {})"""
_NAMES: Final = """ARRAY(SELECT attname FROM unnest({}) WITH ORDINALITY AS each (number, place)
    JOIN pg_attribute ON attrelid = {} AND attnum = number ORDER BY place)"""
_COLUMNS: Final = """ARRAY(SELECT {} FROM pg_attribute WHERE attrelid = {} AND attnum > 0 AND NOT attisdropped
    ORDER BY attnum)"""
# The column of an index or a foreign key: its name, its type, and the schema of its equality operator.
_PROBES: Final = """ARRAY(SELECT json_build_array(attname, format_type(atttypid, -1), nspname)
    FROM unnest({}, {}) WITH ORDINALITY AS each (number, owner, place) JOIN {} o ON o.oid = owner
    JOIN pg_namespace n ON n.oid = {} JOIN pg_attribute ON attrelid = own AND attnum = number ORDER BY place)"""
DESCRIBE: Final = f"""SELECT convert_to(json_build_object(
    'can_read', {_CAN_READ.format("own")}, 'can_read_top', {_CAN_READ.format("top")},
    'own_columns', {_COLUMNS.format("attname", "own")}, 'columns', {_COLUMNS.format("attname", "top")},
    'types', {_COLUMNS.format("format_type(atttypid, atttypmod)", "top")},
    'key', coalesce((SELECT {_NAMES.format("conkey", "top")} FROM pg_constraint
        WHERE conrelid = top AND contype = 'p'), '{{}}'),
    'unique', coalesce((SELECT {_PROBES.format("indkey::int2[]", "indclass::oid[]", "pg_opclass", "opcnamespace")}
        FROM pg_index WHERE indrelid = own AND indisprimary AND indimmediate AND NOT indisexclusion), '{{}}'),
    'links', ARRAY(SELECT DISTINCT jsonb_build_array(coalesce(pg_partition_root(other), other)::oid::int8,
            {_NAMES.format("theirs", "other")}, {_PROBES.format("mine", "equals", "pg_operator", "oprnamespace")}, acts)
        FROM (SELECT confrelid, confkey, conkey, conffeqop, confdeltype IN ('c', 'n', 'd') FROM pg_constraint
                WHERE conrelid = own AND contype = 'f'
            UNION ALL SELECT conrelid, conkey, confkey, conppeqop, false FROM pg_constraint
                WHERE confrelid = own AND contype = 'f') AS links (other, theirs, mine, equals, acts)
        WHERE EXISTS (SELECT FROM pg_index WHERE indrelid = own AND indkey[0] = ANY (mine) AND indpred IS NULL))
    )::text, $3) FROM (SELECT $1::text::oid, $2::text::oid) AS asked (own, top)"""
# Predicate locks outlive their transaction for as long as one that overlapped it is open.
OTHER_SERIALIZABLE: Final = """SELECT mode FROM pg_locks JOIN pg_database d ON d.oid = database
    WHERE mode = 'SIReadLock' AND datname = current_database() AND pid IS DISTINCT FROM pg_backend_pid() LIMIT 1"""
PAGES: Final = "SELECT (pg_relation_size($1::text::oid) / current_setting('block_size')::int)::text"

_TYPED: Final = "WITH parameters AS (SELECT $1::text, $2::text, $3::text, $4::text)"
# $1 is the writer's transaction id. Its subtransactions' are later, and are the only ones in progress that it sees.
_AGE: Final = "(SELECT age($1::xid8::xid))"
_FULL_XMIN: Final = f"($1::int8 + {_AGE} - age(t.xmin))"
_NEVER_SEEN: Final = "(SELECT pg_snapshot_xmax(pg_current_snapshot())::text::int8)"
_OLDEST_UNSEEN: Final = """(SELECT pg_snapshot_xmin(pg_current_snapshot())::text
    WHERE NOT starts_with(current_setting('transaction_isolation'), 'read '))"""
FURTHEST_SUBTRANSACTION: Final = 1 << 24
_IS_OWN: Final = f"""CASE WHEN age(t.xmin) > {_AGE} THEN false
    WHEN {_FULL_XMIN} >= {_NEVER_SEEN} THEN {_FULL_XMIN} < $1::int8 + {FURTHEST_SUBTRANSACTION}
    ELSE pg_xact_status({_FULL_XMIN}::text::xid8) = 'in progress' END"""
# Nothing tells whether an xmax is a transaction's id or a multixact's.
_MAY_BE_REPLACED: Final = f"""t.xmax <> '0'::xid AND (age(t.xmax) BETWEEN 0 AND {_AGE} OR mxid_age(t.xmax)
    BETWEEN 1 AND (SELECT mxid_age(relminmxid) FROM pg_class WHERE oid = {{}}))"""
_BETWEEN_PAGES: Final = "t.ctid >= concat('(', {}, ',0)')::tid AND t.ctid < concat('(', {}, ',0)')::tid"
_ON_PAGES: Final = _BETWEEN_PAGES.format("split_part($3, ' ', 1)", "split_part($3, ' ', 2)")
_LAST_PAGES: Final = 4
_LAST_KEYS: Final = 64


class Probe(NamedTuple):
    column: str
    type: str
    operator_schema: str


class Link(NamedTuple):
    """A foreign key, in either direction, that an index of this table serves."""

    other: int
    their_columns: tuple[str, ...]
    probes: tuple[Probe, ...]
    follows_delete: bool
    """Deleting the other table's row deletes or updates this one's."""


class Layout(Struct, frozen=True, gc=False):
    """The result of `DESCRIBE`. The *top* table is the one that a partition's rows are shown under."""

    can_read: bool
    can_read_top: bool
    own_columns: tuple[str, ...]
    columns: tuple[str, ...]
    types: tuple[str, ...]
    key: tuple[str, ...]
    unique: tuple[Probe, ...]
    """Its own primary key, if that is checked at once."""
    links: tuple[Link, ...]

    def fits(self, row: bytes | None) -> bool:
        """False if another session has added or dropped a column since it was described."""
        return row is None or count_fields(row) == (len(self.columns) or 1)

    def table_rows(self, top: Relation, pairs: list[Pair], gap: str, **facts: Any) -> TableRows:
        return TableRows(top.oid, top.schema, top.name, self.columns, self.types, self.key, pairs, gap, **facts)


class Queries:
    """Those that give rows give a ctid, an xmax and the row's text, which is NULL once $2 bytes have been sent.

    All take four parameters: $1 is the writer's transaction id, $3 what is looked for, and $4 the most rows.
    """

    def __init__(self, layout: Layout, oid: int, name: str, top_name: str, encoding: str) -> None:
        self._layout, self._oid = layout, oid
        # Rights on a partitioned table do not extend to naming its partitions.
        self._from = f"FROM {f'ONLY {name}' if layout.can_read else top_name} t WHERE t.tableoid = {oid}"
        is_in_order = layout.own_columns == layout.columns or not layout.can_read
        row = "t.*" if is_in_order else f"ROW({', '.join(f't.{quote_name(column)}' for column in layout.columns)})"
        self._select = f"SELECT t.ctid, t.xmax, convert_to(concat({row}), '{encoding}') {self._from}"
        self.at = self._rows("t.ctid = ANY ($3::tid[])")
        self.by_key = self._matching(layout.unique)
        self.along = {link: self._matching(link.probes) for link in layout.links}

    def _rows(self, condition: str) -> str:
        return f"""{_TYPED} SELECT ctid::text, xmax::text,
            CASE WHEN sum(length(whole)) OVER (ROWS UNBOUNDED PRECEDING) <= $2::int8 THEN whole END
            FROM ({self._select} AND {condition} OFFSET 0) AS found (ctid, xmax, whole) LIMIT $4::int8"""

    def _matching(self, probes: tuple[Probe, ...]) -> str:
        """For the witness: rows that someone has changed or locked, with one of the keys in a JSON list of lists."""
        equal = " AND ".join(
            f"t.{quote_name(column)} OPERATOR({quote_name(schema)}.=) (key ->> {place})::{kind}"
            for place, (column, kind, schema) in enumerate(probes)
        )
        keys = "json_array_elements($3::json) AS keys (key)"
        return self._rows(f"t.xmax <> '0'::xid AND EXISTS (SELECT FROM {keys} WHERE {equal})")

    def everything(self, filled: tuple[str, ...] = ()) -> str:
        """Or only the rows with a value in one of these columns."""
        columns = ", ".join(f"t.{quote_name(column)}" for column in filled)
        return self._rows(f"num_nonnulls({columns}) > 0" if filled else "true")

    def newest_own(self) -> str:
        """For the writer: its own rows on the last pages, and among those with the highest keys."""
        pages = f"(SELECT pg_relation_size({self._oid}::oid) / current_setting('block_size')::int)"
        ctids = f"SELECT t.ctid {self._from} AND "
        ctids += _BETWEEN_PAGES.format(f"greatest({pages} - {_LAST_PAGES}, 0)", pages)
        if unique := self._layout.unique:
            order = ", ".join(f"t.{quote_name(probe.column)} DESC" for probe in unique)
            ctids += f" UNION (SELECT t.ctid {self._from} ORDER BY {order} LIMIT $3::int8 + {_LAST_KEYS})"
        return self._rows(f"t.ctid = ANY (ARRAY({ctids})) AND {_IS_OWN}")

    def own_on_pages(self) -> str:
        """For the writer. $3 is the first page and the one after the last, with a space between."""
        return self._rows(f"{_ON_PAGES} AND {_IS_OWN}")

    def replaced_on_pages(self) -> str:
        """For the witness: the rows that the writer may have updated or deleted, without their text."""
        return f"""{_TYPED} SELECT t.ctid::text, t.xmax::text, NULL::bytea {self._from}
            AND {_ON_PAGES} AND {_MAY_BE_REPLACED.format(self._oid)}"""

    def newer(self) -> str:
        """For the witness: the rows at the ctids in $3 that transaction $1, or a later one, has written."""
        return self._rows(f"t.ctid = ANY ($3::tid[]) AND age(t.xmin) BETWEEN 0 AND {_AGE}")

    def successors(self) -> str:
        """For the writer: those of the ctids in $3 at which it sees no row, and where it sees that row's latest.

        Unless it reads committed rows, also the oldest transaction whose rows it may not see.
        """
        latest = f"currtid2({self._oid}::regclass::text, old)" if self._layout.can_read else "old"
        return f"""{_TYPED} SELECT old::text, nullif({latest}, old)::text, {_OLDEST_UNSEEN}
            FROM (SELECT unnest($3::tid[])
            EXCEPT SELECT t.ctid {self._from} AND t.ctid = ANY ($3::tid[])) AS unseen (old)"""
