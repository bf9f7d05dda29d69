"""Which of the server's own functions and catalogs an agent may use without the policy naming them."""

import re
from typing import Final

from sqlgate.catalog.model import FIRST_USER_OID, Function, Relation


def any_of(patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns.split()))


# Beyond the immutable ones. Volatility is no guide here: `table_to_xml` is stable and reads any table.
_HARMLESS: Final = any_of(r"""
    age now (clock|statement|transaction)_timestamp timeofday timezone overlaps extract make_\w+ to_\w+
    (date|time|timetz|timestamp|timestamptz|interval)(_\w+)? in_range generate_series
    concat(_ws)? format length convert(_from|_to)? quote_\w+ (any)?text(any)?cat money numeric cash_\w+
    array_(to_json|to_string|sample|shuffle) row_to_json jsonb?_\w+ enum_\w+ xml xml_is_well_formed
    (phraseto|plainto|websearch_to)_tsquery ts_(headline|debug|parse|token_type|match_\w+) get_current_ts_config
    random(_normal)? setseed gen_random_uuid uuidv[47] currval lastval \w+(_in|_out|send|recv) reg\w+
    version current_(database|schemas?|user) (session|system)_user getpgusername getdatabaseencoding
    inet_(client|server)_(addr|port) has_\w+_privilege pg_has_role row_security_active aclexplode
    (col|obj|shobj)_description format_type oidvectortypes mxid_age _pg_\w+ txid_\w+
    pg_\w+_is_(visible|updatable|publishable) pg_index(_column|am)?_has_property pg_typeof pg_basetype
    pg_get_(\w+def(_\w+)?|expr|function_\w+|keywords|userbyid|serial_sequence|sequence_data|acl)
    pg_get_(object_address|catalog_foreign_keys|publication_tables|replica_identity_index|wait_events)
    pg_(describe|identify)_object(_as_address)? pg_options_to_table pg_partition_\w+ pg_sequence_\w+
    pg_(database|indexes|relation|table|tablespace|total_relation|column)_size pg_column_\w+ pg_collation_\w+
    pg_relation_file(node|path) pg_filenode_relation pg_tablespace_(databases|location) pg_input_\w+
    pg_(backend_pid|blocking_pids|client_encoding|char_to_encoding|encoding_to_char|conf_load_time)
    pg_(postmaster_start_time|my_temp_schema|trigger_depth|jit_available|listening_channels) pg_is_\w+
    pg_current_(snapshot|xact_id\w*|wal_\w+) pg_last_(wal|xact)_\w+ pg_xact_status pg_export_snapshot
    pg_timezone_\w+ pg_available_extension\w+ pg_settings_get_flags pg_advisory_unlock\w*
    aclitem(in|out) pg_lock_status pg_notification_queue_usage pg_xact_commit_timestamp pg_last_committed_xact
    pg_database_collation_actual_version pg_extension_update_paths pg_split_walfile_name pg_control_\w+
    pg_safe_snapshot_blocking_pids pg_stat_get_(?!activity|backend|wal_receiver)\w+ pg_stat_clear_snapshot
""")
_HARMLESS_IN_EXTENSIONS: Final = any_of(r"""
    unaccent uuid_generate_v\w+ gen_(random_bytes|random_uuid|salt) pgp_\w+_encrypt\w* show_(trgm|limit)
    (strict_)?(word_)?similarity_\w+ postgis_\w*version\w* st_(as\w+|transform|geomfromgeojson|distancespher\w+)
    normal_rand xml_valid (hstore|populate_record|citext\w*|ltree\w*)
""")
_SERVER_ACCESS: Final = any_of(r"""
    pg_read_\w*file\w* pg_ls_\w+ pg_stat_file pg_file_\w+ pg_logdir_ls lo_(import|export) pg_current_logfile
    pg_show_all_file_settings pg_hba_file_rules pg_ident_file_mappings
""")
# They take SQL or a table's name as text, so the table allowlist does not see what they read.
_RUNS_SQL: Final = any_of(r"dblink\w* crosstab\d? connectby get_raw_page xpath_table xslt_process")

_SECRET_RELATIONS: Final = any_of(r"""
    pg_authid pg_shadow pg_largeobject pg_statistic pg_statistic_ext_data pg_user_mapping _pg_user_mappings
    user_mapping_options pg_hba_file_rules pg_ident_file_mappings pg_file_settings pg_backend_memory_contexts
""")
_SAMPLED_VALUES: Final = (
    *("most_common_vals", "most_common_elems", "histogram_bounds"),
    *("range_bounds_histogram", "range_length_histogram"),
)
SECRET_SETTINGS: Final = r"_conninfo$|_command$|\..*(secret|passw|key|token)"
SECRET_COLUMNS: Final[dict[str, tuple[str, ...]]] = {
    "pg_stats": _SAMPLED_VALUES,
    "pg_stats_ext": _SAMPLED_VALUES,
    "pg_stats_ext_exprs": _SAMPLED_VALUES,
    "pg_stat_wal_receiver": ("conninfo",),
    "pg_user_mappings": ("umoptions",),
    "pg_subscription": ("subconninfo",),
    "pg_db_role_setting": ("setconfig",),
}


def is_harmless(function: Function) -> bool:
    if function.oid < FIRST_USER_OID:
        return function.volatility == "i" or bool(_HARMLESS.fullmatch(function.name))
    if function.extension and not _RUNS_SQL.fullmatch(function.name):
        return function.volatility == "i" or bool(_HARMLESS_IN_EXTENSIONS.fullmatch(function.name))
    return function.is_part_of_type


def reaches_the_server(function: Function) -> bool:
    """Files and programs: no policy can allow these."""
    supplied = function.oid < FIRST_USER_OID or bool(function.extension)
    return supplied and bool(_SERVER_ACCESS.fullmatch(function.name))


def needs_its_own_name(function: Function) -> bool:
    """A glob in the policy does not cover these."""
    return function.schema == "pg_catalog" or bool(function.extension and _RUNS_SQL.fullmatch(function.name))


def is_secret(relation: Relation) -> bool:
    return relation.is_system and bool(_SECRET_RELATIONS.fullmatch(relation.name))
