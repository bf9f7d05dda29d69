"""The links that TimescaleDB and Citus keep in catalogs of their own, as rows of (kind, oid, other).

chunk         A chunk, and its hypertable.
distributed   A table whose rows are in shards.
stored_in     A chunk or a distributed table, and the compressed chunk or the shard that has its rows.
raw_storage   A compressed chunk or a shard.
internal      A relation that shows other relations' values past their masks. No policy covers it.
source        A relation that shows what another has, as a view does; `whole_rows` if it shows every column.
bookkeeping   A table that TimescaleDB changes by itself as rows come and go.
delegated     A function that Citus runs on a worker, even inside a transaction.
"""

from typing import Final

from sqlgate.sql.grammar import quote_text


def _if_installed(extension: str, table: str, column: str, query: str) -> str:
    """The rows of a query that only parses where the extension's table has this column, and otherwise none.

    `ts_stat` runs SQL on any server, whereas `query_to_xml` needs libxml. It keeps its words in
    an unbalanced tree, so they are shuffled.
    """
    words = f"""SELECT array_to_tsvector(ARRAY[concat_ws(' ', kind, a::oid, b::oid)])
        FROM ({query}) AS links (kind, a, b) WHERE a IS NOT NULL AND b IS NOT NULL ORDER BY hashoid(a::oid)"""
    schema, name = table.split(".")
    return f"""SELECT split_part(word, ' ', 1), split_part(word, ' ', 2)::oid, split_part(word, ' ', 3)::oid
        FROM ts_stat((SELECT {quote_text(words)} FROM pg_extension WHERE extname = '{extension}' AND EXISTS (
            SELECT FROM pg_attribute WHERE attrelid = {_named(f"'{schema}'", f"'{name}'")}
                AND attname = '{column}')))"""


def _timescaledb(table: str, column: str, query: str) -> str:
    return _if_installed("timescaledb", f"_timescaledb_catalog.{table}", column, query)


def _named(schema: str, name: str) -> str:
    """Finds a relation with no need for rights on its schema."""
    return f"""(SELECT oid FROM pg_class
        WHERE relname = {name} AND relnamespace = (SELECT oid FROM pg_namespace WHERE nspname = {schema}))"""


def _members(kind: str, extension: str, names: str) -> str:
    return f"""SELECT '{kind}', c.oid, c.oid FROM pg_extension x
        JOIN pg_depend ON refclassid = 'pg_extension'::regclass AND refobjid = x.oid AND deptype = 'e'
        JOIN pg_class c ON classid = 'pg_class'::regclass AND c.oid = objid
        WHERE extname ~ '^({extension})$' AND relname ~ '^({"|".join(names.split())})$'"""


_CHUNKS: Final = f"""SELECT 'chunk', inhrelid, inhparent FROM _timescaledb_catalog.hypertable h
    JOIN pg_inherits ON inhparent = {_named("h.schema_name", "h.table_name")}"""
_COMPRESSED: Final = "SELECT 'stored_in', relid, compress_relid FROM _timescaledb_catalog.compression_settings"
_COMPRESSED_BY_ID: Final = f"""
    SELECT 'stored_in', {_named("a.schema_name", "a.table_name")}, {_named("b.schema_name", "b.table_name")}
    FROM _timescaledb_catalog.chunk a JOIN _timescaledb_catalog.chunk b ON b.id = a.compressed_chunk_id"""
# A continuous aggregate is a view of a hypertable, which is filled from the "direct" view.
_AGGREGATES: Final = f"""
    SELECT kind, part, direct FROM _timescaledb_catalog.continuous_agg a
    JOIN _timescaledb_catalog.hypertable h ON h.id = mat_hypertable_id,
    LATERAL (SELECT {_named("h.schema_name", "h.table_name")}, {_named("direct_view_schema", "direct_view_name")},
        {_named("partial_view_schema", "partial_view_name")}) AS found (filled, direct, partial),
    LATERAL (SELECT filled UNION ALL SELECT inhrelid FROM pg_inherits WHERE inhparent = filled
        UNION ALL VALUES (direct), (partial)) AS parts (part),
    (VALUES ('internal'), ('source')) AS kinds (kind) WHERE kind = 'internal' OR part NOT IN (direct, partial)"""
# Known by their columns too, so that they stay closed in a release that keeps the link elsewhere.
_COMPRESSED_COLUMNS: Final = """
    SELECT 'raw_storage', objid, objid FROM pg_type t JOIN pg_namespace n ON n.oid = typnamespace
    JOIN pg_depend ON refclassid = 'pg_type'::regclass AND refobjid = t.oid AND classid = 'pg_class'::regclass
    WHERE nspname = '_timescaledb_internal' AND typname = 'compressed_data'"""

_DISTRIBUTED: Final = "SELECT 'distributed', logicalrelid, logicalrelid FROM pg_dist_partition"
_SHARDS: Final = r"""
    SELECT 'stored_in', t.oid, s.oid FROM pg_dist_shard JOIN pg_class t ON t.oid = logicalrelid
    JOIN pg_class s ON s.relnamespace = t.relnamespace AND substring(s.relname FROM '_(\d+)$') = shardid::text
    WHERE s.relkind IN ('r', 'p', 'f') AND s.oid <> t.oid AND starts_with(s.relname, left(t.relname, 10))"""
_DELEGATED: Final = "SELECT 'delegated', objid, objid FROM pg_dist_object WHERE force_delegation"

_FOUND: Final = " UNION ALL ".join(
    [
        _timescaledb("hypertable", "id", _CHUNKS),
        _timescaledb("compression_settings", "compress_relid", _COMPRESSED),
        _timescaledb("chunk", "compressed_chunk_id", _COMPRESSED_BY_ID),
        _timescaledb("continuous_agg", "mat_hypertable_id", _AGGREGATES),
        _COMPRESSED_COLUMNS,
        _members(
            "bookkeeping",
            "timescaledb",
            "chunk(_constraint|_index|_column_stats)? dimension_slice continuous_aggs_.*(invalidation_log|tracking)",
        ),
        _members("internal", "timescaledb", "chunk_column_stats continuous_aggs_tenant_tracking"),
        _if_installed("citus", "pg_catalog.pg_dist_partition", "logicalrelid", _DISTRIBUTED),
        _if_installed("citus", "pg_catalog.pg_dist_shard", "shardid", _SHARDS),
        _if_installed("citus", "pg_catalog.pg_dist_object", "force_delegation", _DELEGATED),
        # The least and greatest values of columnar tables, other sessions' statements and keys, and passwords.
        _members(
            "internal",
            "citus|citus_columnar",
            "chunk citus_(dist_)?stat_(activity|statements|tenants.*) citus_(lock_waits|stats) pg_dist_authinfo",
        ),
    ]
)

EXTENSION_LINKS: Final = f"""
    WITH found (kind, a, b) AS ({_FOUND})
    SELECT * FROM found
    UNION SELECT implied, b, a FROM found, unnest('{{raw_storage,source,whole_rows}}'::text[]) AS implied
        WHERE kind = 'stored_in'"""
