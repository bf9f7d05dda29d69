"""Which of the server's own functions and catalogs an agent may use without the policy naming them."""

import re
from typing import Final, NamedTuple

from sqlgate.catalog.model import FIRST_USER_OID, Function, Relation
from sqlgate.sql.grammar import quote_text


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


class _Harmless(NamedTuple):
    """The functions of one extension that only compute. A label is no evidence: `ST_MapAlgebra` is immutable."""

    if_compiled: bool = False
    """All those that are immutable and written in C."""
    if_immutable: re.Pattern[str] = any_of("")
    always: re.Pattern[str] = any_of("")


_COMPUTE_ONLY: Final = (
    "btree_gin",
    "btree_gist",
    "cube",
    "fuzzystrmatch",
    "intagg",
    "intarray",
    "isn",
    "seg",
    "vector",
)
_KNOWN_EXTENSIONS: Final = dict.fromkeys(_COMPUTE_ONLY, _Harmless(True)) | {
    "address_standardizer": _Harmless(if_immutable=any_of("parse_address")),
    "citext": _Harmless(True, any_of(r"regexp_\w+ replace split_part strpos translate"), any_of("citext(recv|send)")),
    "earthdistance": _Harmless(
        True, any_of("earth(_box|_distance)? gc_to_sec sec_to_gc latitude longitude ll_to_earth")
    ),
    "hstore": _Harmless(True, always=any_of("hstore populate_record")),
    "lo": _Harmless(if_immutable=any_of("lo_oid")),
    "ltree": _Harmless(True, always=any_of(r"ltree\w*")),
    "pg_trgm": _Harmless(True, always=any_of(r"show_limit (strict_)?(word_)?similarity_\w+")),
    "pgcrypto": _Harmless(True, always=any_of(r"gen_(random_bytes|random_uuid|salt) pgp_\w+_encrypt\w*")),
    "postgis": _Harmless(
        True,
        any_of(r"_?st_\w+ geo(metry|graphy)\w* (contains|is_contained|overlaps)_(2d|nd|geog) postgis_type_name"),
        any_of(r"""
            postgis_(\w*version\w*|scripts_\w+|noop) st_(as\w+|transform|geomfromgeojson|distancespher\w+)
            st_(clusterkmeans|generatepoints|symmetricdifference) find_srid get_proj4_from_srid postgis_constraint_\w+
        """),
    ),
    # Not map algebra, what is built on it, or what takes a table or a file. An overload of a geometry
    # function must be here, or that one is refused with it.
    "postgis_raster": _Harmless(
        if_immutable=any_of(r"""
            raster_\w+ geometry_\w*raster\w* box3d bytea postgis_\w*version
            _?st_(contains(properly)?|covers|coveredby|d(fully)?within|disjoint|intersects|overlaps|touches|within)
            st_(as(binary|wkb|hexwkb|raster|png|jpeg|tiff)|(min)?convexhull|envelope|polygon|isempty|memsize|srid)
            st_(width|height|numbands|hasnoband|(band)?metadata|band(isnodata|nodatavalue|pixeltype)?|georeference)
            st_((scale|skew|upperleft)[xy]|rotation|pixel\w+|(rastertoworld|worldtoraster)coord[xy]?|samealignment)
            st_(value|nearestvalue|neighborhood|dumpvalues|dumpaspolygons|count|summarystats(agg)?|histogram|quantile)
            st_(makeemptyraster|set(srid|scale|skew|upperleft|values)|tile|clip|union|reclass)
            st_(approx(count|histogram|quantile|summarystats)|countagg|geotransform|minpossiblevalue|contour)
            st_(notsamealignmentreason|set(bandisnodata|georeference|geotransform|rotation|m|z))
            st_(transform|snaptogrid|resample|rescale|resize|reskew)
        """),
        always=any_of("postgis_noop st_(intersection|rotation|summary|setvalue|setbandnodatavalue)"),
    ),
    "postgis_sfcgal": _Harmless(True, any_of(r"(st|cg)_\w+")),
    "tablefunc": _Harmless(always=any_of("normal_rand")),
    "timescaledb": _Harmless(
        always=any_of(r"""
            time_bucket(_gapfill|_ng)? first last histogram locf interpolate
            generate_uuidv7 to_uuidv7(_boundary)? uuid_(timestamp(_micros)?|version)
        """)
    ),
    "unaccent": _Harmless(always=any_of("unaccent")),
    "uuid-ossp": _Harmless(True, always=any_of(r"uuid_generate_v\w+")),
    "xml2": _Harmless(
        always=any_of("xml_(valid|encode_special_chars) xpath_(bool|list|nodeset|number|string)"),
    ),
}
_SERVER_ACCESS: Final = any_of(r"""
    pg_read_\w*file\w* pg_ls_\w+ pg_stat_file pg_file_\w+ pg_logdir_ls lo_(import|export) pg_current_logfile
    pg_show_all_file_settings pg_hba_file_rules pg_ident_file_mappings
""")

_SECRET_RELATIONS: Final = any_of(r"""
    pg_largeobject pg_statistic pg_statistic_ext_data
    pg_hba_file_rules pg_ident_file_mappings pg_file_settings pg_backend_memory_contexts
""")
"""Those that hold nothing but data, or the server's files and memory."""
_SAMPLED_VALUES: Final = (
    *("most_common_vals", "most_common_elems", "histogram_bounds"),
    *("range_bounds_histogram", "range_length_histogram"),
)
SECRET_SETTINGS: Final = r"_conninfo$|_command$|\..*(secret|passw|key|token)"
SETTING_MASKS: Final = {
    column: f"CASE WHEN name OPERATOR(pg_catalog.!~) {quote_text(SECRET_SETTINGS)} THEN {column} END"
    for column in ("setting", "boot_val", "reset_val")
}
"""For `pg_settings`, and the function behind it."""
SPATIAL_LISTS: Final = {
    "geometry_columns": ("f_table_schema", "f_table_name", "f_geometry_column"),
    "geography_columns": ("f_table_schema", "f_table_name", "f_geography_column"),
    "raster_columns": ("r_table_schema", "r_table_name", "r_raster_column"),
    "raster_overviews": ("o_table_schema", "o_table_name", "o_raster_column"),
}
"""PostGIS's views of the catalog, with the columns that name a column."""
SECRET_COLUMNS: Final[dict[str, tuple[str, ...]]] = {
    "pg_stats": _SAMPLED_VALUES,
    "pg_stats_ext": _SAMPLED_VALUES,
    "pg_stats_ext_exprs": _SAMPLED_VALUES,
    "pg_stat_wal_receiver": ("conninfo",),
    "pg_stat_activity": ("query",),
    "pg_authid": ("rolpassword",),
    "pg_shadow": ("passwd", "useconfig"),
    "pg_roles": ("rolconfig",),
    "pg_user": ("useconfig",),
    "pg_user_mapping": ("umoptions",),
    "pg_user_mappings": ("umoptions",),
    "_pg_user_mappings": ("umoptions",),
    "user_mapping_options": ("option_value",),
    "pg_foreign_data_wrapper": ("fdwoptions",),
    "_pg_foreign_data_wrappers": ("fdwoptions",),
    "foreign_data_wrapper_options": ("option_value",),
    "pg_foreign_server": ("srvoptions",),
    "_pg_foreign_servers": ("srvoptions",),
    "foreign_server_options": ("option_value",),
    "pg_foreign_table": ("ftoptions",),
    "_pg_foreign_tables": ("ftoptions",),
    "foreign_table_options": ("option_value",),
    "pg_subscription": ("subconninfo",),
    "pg_db_role_setting": ("setconfig",),
}
"""These read as NULL."""


def is_harmless(function: Function) -> bool:
    if function.oid < FIRST_USER_OID:
        return function.volatility == "i" or bool(_HARMLESS.fullmatch(function.name))
    return function.is_part_of_type or (bool(function.extension) and _only_computes(function))


def _only_computes(function: Function) -> bool:
    is_immutable = function.volatility == "i"
    if (known := _KNOWN_EXTENSIONS.get(function.extension)) is None:
        # What an unknown extension does with its own type, given nothing that could say what else to read.
        return is_immutable and function.is_compiled and function.takes_extension_type and not function.takes_text
    if is_immutable and ((known.if_compiled and function.is_compiled) or known.if_immutable.fullmatch(function.name)):
        return True
    return bool(known.always.fullmatch(function.name))


def may_overload(function: Function) -> bool:
    """Whether an unlisted function may stand behind a built-in operator's name or a cast.

    The owner's own code is taken at its word. An extension's must also be compiled.
    """
    return function.volatility == "i" and (function.is_compiled or not function.extension)


def reaches_the_server(function: Function) -> bool:
    """Files and programs: no policy can allow these."""
    supplied = function.oid < FIRST_USER_OID or bool(function.extension)
    return supplied and bool(_SERVER_ACCESS.fullmatch(function.name))


def is_advisory_lock(function: Function) -> bool:
    return function.oid < FIRST_USER_OID and function.name.startswith(("pg_advisory_", "pg_try_advisory_"))


def needs_its_own_name(function: Function) -> bool:
    """A glob in the policy does not cover these. The table allowlist does not see SQL that is passed as text."""
    return function.schema == "pg_catalog" or bool(function.extension and function.takes_text)


def is_secret(relation: Relation) -> bool:
    return relation.is_system and bool(_SECRET_RELATIONS.fullmatch(relation.name))
