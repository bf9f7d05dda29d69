"""The queries that read the catalog. They expect `SETTINGS`.

They read raw catalog rows and deparse nothing: deparsing locks the table, and would wait behind
the very transaction that is being judged.
"""

from collections.abc import Callable
from typing import Final

from sqlgate.catalog import watch
from sqlgate.catalog.defaults import DEFAULTS
from sqlgate.wire.encodings import codec_of

SETTINGS: Final = {
    "search_path": "pg_catalog, pg_temp",
    "jit": "off",
    "max_parallel_workers_per_gather": "0",
    "plan_cache_mode": "force_generic_plan",  # planning `CHANGES` takes longer than running it
    "statement_timeout": "60s",
    "citus.show_shards_for_app_name_prefixes": "*",  # or Citus leaves them out of pg_class
}

_FIRST_USER_OID: Final = 16384


def _undefined_bytes(encoding: str) -> str:
    undefined = (byte for byte in range(128, 256) if not bytes([byte]).decode(codec_of(encoding) or "", "ignore"))
    return "".join(f"\\x{byte:x}" for byte in undefined)


# Postgres stores any byte in these, and then cannot convert the few that stand for no character.
_WITH_GAPS: Final = (
    *(f"WIN{page}" for page in (874, 1250, 1251, 1252, 1253, 1254, 1255, 1257, 1258)),
    *("LATIN3", "ISO_8859_6", "ISO_8859_7", "ISO_8859_8"),
)
_GAPS: Final = " ".join(f"WHEN '{encoding}' THEN '[{_undefined_bytes(encoding)}]'" for encoding in _WITH_GAPS)


def as_bytes(text: str) -> str:
    """UTF-8, but for SQL_ASCII, whose bytes need not be valid in any encoding. See `model.decode_json`."""
    return f"""(SELECT CASE WHEN getdatabaseencoding() IN ('UTF8', 'SQL_ASCII') THEN convert_to(text, 'SQL_ASCII')
        ELSE convert_to(regexp_replace(text, CASE getdatabaseencoding() {_GAPS} ELSE chr(127) END, chr(127), 'g'),
            'UTF8') END FROM (SELECT {text} OFFSET 0) AS unconverted (text))"""


def _digest(text: str) -> str:
    return f"encode(sha256({as_bytes(text)}), 'hex')"


def _portable(tree: str) -> str:
    """A stored expression without text positions and OIDs, which differ in a restored copy."""
    noise = r":consttype (2205|\d{5,}) [^}]*|:\w*(location|_len|_start|_end) -?\d+|:\w*format \d+|\d{5,}"
    return f"""CASE WHEN {tree}::text LIKE '{{FUNCEXPR :funcid 1574 %' THEN 'nextval'
                    ELSE regexp_replace({tree}::text, '{noise}', '', 'g') END"""


def _types_and_arrays(condition: str) -> str:
    return f"ARRAY(SELECT unnest(ARRAY[oid, typarray]) FROM pg_type WHERE {condition})"


_COMPILED: Final = "ARRAY(SELECT oid FROM pg_language WHERE lanname IN ('c', 'internal'))"
_IS_COMPILED: Final = f"""CASE WHEN p.prokind <> 'a' THEN p.prolang = ANY ({_COMPILED}) ELSE (
    SELECT bool_and(part.prolang = ANY ({_COMPILED})) FROM pg_aggregate JOIN pg_proc part ON part.oid = ANY (ARRAY[
        aggtransfn, aggfinalfn, aggcombinefn, aggserialfn, aggdeserialfn, aggmtransfn, aggminvtransfn, aggmfinalfn])
    WHERE aggfnoid = p.oid) END"""
# Numbers other than OIDs, truth values, enums, times, shapes, addresses, bits, UUIDs, and extensions' own types.
_TYPES_WITHOUT_TEXT: Final = _types_and_arrays(f"""typtype <> 'd' AND typname !~ '^(oid$|reg)' AND (
    typcategory IN ('B', 'D', 'E', 'G', 'I', 'N', 'T', 'V') OR typname = 'uuid'
    OR (oid >= {_FIRST_USER_OID} AND typcategory = 'U'))""")
_EXTENSION_TYPES: Final = _types_and_arrays(f"oid >= {_FIRST_USER_OID} AND typtype = 'b' AND typcategory <> 'A'")


Scope = Callable[[str], str]
"""Makes the condition under which the object with this OID is read."""


def _names(mine: Scope, is_chunk: str = "false") -> str:
    """Relations, functions and types."""
    return f"""
    'relations', (SELECT coalesce(json_agg(json_build_object(
        'oid', c.oid::int8, 'schema', n.nspname, 'name', c.relname, 'kind', c.relkind,
        'temporary', c.relpersistence = 't', 'is_partition', c.relispartition OR {is_chunk},
        'access_method', coalesce((SELECT amname FROM pg_am
            WHERE oid = c.relam AND amtype = 't' AND amname <> 'heap' AND c.relkind <> 'p'), ''),
        'filenode', c.relfilenode::int8, 'row_type', c.reltype::int8,
        'storage', concat_ws(' ', c.relpersistence, c.relreplident, c.reloptions, {_portable("c.relpartbound")}),
        'grants', concat_ws(' ', c.relowner::regrole, nullif(c.relacl, acldefault(
            CASE c.relkind WHEN 'S' THEN 's' ELSE 'r' END::"char", c.relowner)),
            c.relrowsecurity, c.relforcerowsecurity),
        'columns', coalesce((SELECT json_agg(json_build_array(a.attname, a.attnum, a.atttypid::int8,
                concat_ws(' ', format_type(a.atttypid, a.atttypmod), a.attnotnull, a.attidentity, a.attgenerated,
                    nullif(a.attcollation, 0)::regcollation), coalesce(a.attacl::text, ''),
                    a.attgenerated <> '') ORDER BY a.attnum)
            FROM pg_attribute a WHERE a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped
                AND c.relkind NOT IN ('i', 'I')), '[]'))), '[]')
        FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
        WHERE {mine("c.oid")} AND n.nspname !~ '^pg_toast'),
    'functions', (SELECT coalesce(json_agg(json_build_array(p.oid::int8, n.nspname, p.proname, p.provolatile,
            CASE WHEN p.prokind = 'p' THEN 0 ELSE p.pronargs - p.pronargdefaults END,
            CASE WHEN p.prokind <> 'p' AND p.provariadic = 0 THEN p.pronargs ELSE 1 << 30 END,
            coalesce(p.proargtypes[0], 'unknown'::regtype)::int8, p.prorettype::int8, coalesce(x.extname, ''),
            EXISTS (SELECT FROM pg_depend WHERE classid = 'pg_proc'::regclass AND objid = p.oid AND deptype = 'i'),
            x.oid IS NULL OR {_IS_COMPILED}, x.oid IS NULL OR NOT p.proargtypes::oid[] <@ {_TYPES_WITHOUT_TEXT},
            x.oid IS NOT NULL AND p.proargtypes::oid[] && {_EXTENSION_TYPES})
            ORDER BY p.oid), '[]')
        FROM pg_proc p JOIN pg_namespace n ON n.oid = p.pronamespace
        LEFT JOIN pg_depend d ON d.classid = 'pg_proc'::regclass AND d.objid = p.oid AND d.deptype = 'e'
        LEFT JOIN pg_extension x ON x.oid = d.refobjid
        WHERE {mine("p.oid")} AND n.nspname !~ '^pg_temp'),
    'types', (SELECT coalesce(json_agg(json_build_array(t.oid::int8, n.nspname, t.typname, t.typcategory,
            t.typbasetype::int8, t.typarray::int8) ORDER BY t.oid), '[]')
        FROM pg_type t JOIN pg_namespace n ON n.oid = t.typnamespace
        WHERE {mine("t.oid")})"""


def _output_names(mine: str) -> str:
    return f"""'output_names', (SELECT coalesce(json_agg(DISTINCT name), '[]')
        FROM pg_proc, unnest(proargnames, proargmodes) AS arguments (name, mode)
        WHERE oid {mine} AND proargmodes IS NOT NULL AND mode IN ('o', 'b', 't') AND name <> ''
            AND pronamespace::regnamespace::text !~ '^pg_temp')"""


_USER: Final = f">= {_FIRST_USER_OID}"
_IS_CHUNK: Final = "c.oid IN (SELECT a FROM extension_links WHERE kind = 'chunk')"

# What a relation consists of, beyond its columns: (relation, part, definition, xmin).
_PARTS: Final = f"""
    SELECT adrelid, 'default of ' || attname, {_portable("adbin")}, d.xmin
        FROM pg_attrdef d JOIN pg_attribute ON attrelid = adrelid AND attnum = adnum
    UNION ALL SELECT conrelid, 'constraint ' || conname, concat_ws(' ', contype, condeferrable, condeferred,
        convalidated, conkey, nullif(confrelid, 0)::regclass, confkey, confupdtype, confdeltype,
        {_portable("conbin")}), xmin FROM pg_constraint
    UNION ALL SELECT indexrelid, 'definition', concat_ws(' ', indisunique, indisvalid, indkey, indoption,
        {_portable("indexprs")}, {_portable("indpred")}), xmin FROM pg_index
    UNION ALL SELECT tgrelid, 'trigger ' || tgname, concat_ws(' ', tgfoid::regproc, tgtype, tgenabled,
        tgdeferrable, tginitdeferred, tgargs, {_portable("tgqual")}), xmin FROM pg_trigger WHERE NOT tgisinternal
    UNION ALL SELECT ev_class, 'rule ' || rulename, concat_ws(' ', ev_type, ev_enabled, is_instead,
        {_portable("ev_qual")}, {_portable("ev_action")}), xmin FROM pg_rewrite WHERE ev_class {_USER}
    UNION ALL SELECT seqrelid, 'definition', concat_ws(' ', seqstart, seqincrement, seqmin, seqmax, seqcycle),
        xmin FROM pg_sequence
    UNION ALL SELECT objoid, 'comment ' || objsubid, description, xmin FROM pg_description
        WHERE classoid = 'pg_class'::regclass AND objoid {_USER}
    UNION ALL SELECT inhrelid, 'parent ' || nspname || '.' || relname, NULL, '0' FROM pg_inherits
        JOIN pg_class c ON c.oid = inhparent JOIN pg_namespace n ON n.oid = relnamespace
    UNION ALL SELECT polrelid, 'policy ' || polname, concat_ws(' ', polcmd, polpermissive, polroles::regrole[],
        {_portable("polqual")}, {_portable("polwithcheck")}), xmin FROM pg_policy"""

# What may stand before a bracket in a trigger that writes nothing.
_PLAIN_CALLS: Final = "now|clock_timestamp|coalesce|lower|upper|if|elsif|and|or|not|in|row|from"

# The types and functions that an object depends on. An operator stands for its function.
_DEPENDENCIES: Final = f"""(SELECT classid, objid, objsubid, refclassid, coalesce(oprcode::oid, refobjid) AS needed
    FROM pg_depend LEFT JOIN pg_operator o ON refclassid = 'pg_operator'::regclass AND o.oid = refobjid
    WHERE refobjid {_USER} AND deptype = 'n'
        AND refclassid IN ('pg_type'::regclass, 'pg_proc'::regclass, 'pg_operator'::regclass)) AS dependencies"""

# A link is read again when the object in its second column changes. It may depend only on what `watch` ties to that.
_LINKS: Final = f"""
    SELECT 'parent', inhrelid, inhparent, 0 FROM pg_inherits
    UNION ALL SELECT *, 0 FROM extension_links
    UNION ALL SELECT 'stops_counting', oid, oid, 0 FROM pg_proc WHERE oid {_USER}
        AND (proconfig::text ~ 'track_counts=(?!on|true)'
            OR prosrc ~* '\\mset(_config|\\s+local|\\s+session)?\\W+track_counts')
    UNION ALL SELECT 'table', indexrelid, indrelid, 0 FROM pg_index WHERE indrelid {_USER}
    UNION ALL SELECT 'table', objid, refobjid, 0 FROM pg_depend JOIN pg_sequence ON seqrelid = objid
        WHERE classid = 'pg_class'::regclass AND refclassid = classid AND deptype IN ('a', 'i')
    UNION ALL SELECT 'runs', tgrelid, tgfoid, 0 FROM pg_trigger WHERE NOT tgisinternal
    UNION ALL SELECT DISTINCT 'runs', objid, refobjid, 0 FROM pg_depend WHERE classid = 'pg_proc'::regclass
        AND refobjid {_USER} AND refclassid IN ('pg_class'::regclass, 'pg_proc'::regclass)
    UNION ALL SELECT DISTINCT 'runs', ev_class, refobjid, 0 FROM pg_rewrite r
        JOIN pg_depend ON classid = 'pg_rewrite'::regclass AND r.oid = objid
        WHERE refobjid {_USER}
            AND (refclassid = 'pg_proc'::regclass OR (refclassid = 'pg_class'::regclass AND ev_type <> '1'))
    UNION ALL SELECT 'key', conrelid, conrelid, unnest(conkey) FROM pg_constraint
        WHERE contype = 'p' AND NOT condeferrable
    UNION ALL SELECT 'primary_key', conrelid, conindid, 0 FROM pg_constraint WHERE contype = 'p' AND conrelid {_USER}
    UNION ALL SELECT 'sequence', adrelid, refobjid, 0 FROM pg_depend JOIN pg_attrdef a ON a.oid = objid
        JOIN pg_sequence ON seqrelid = refobjid WHERE classid = 'pg_attrdef'::regclass
    UNION ALL SELECT 'source', ev_class, refobjid, refobjsubid FROM pg_rewrite r JOIN pg_depend ON objid = r.oid
        WHERE classid = 'pg_rewrite'::regclass AND refclassid = 'pg_class'::regclass AND ev_type = '1'
            AND refobjid <> ev_class AND ev_class {_USER}
    UNION ALL SELECT 'generated_from', adrelid, adnum::int::oid, refobjsubid FROM pg_attrdef a
        JOIN pg_depend ON classid = 'pg_attrdef'::regclass AND objid = a.oid AND refclassid = 'pg_class'::regclass
        WHERE refobjid = adrelid AND refobjsubid NOT IN (0, adnum)
    UNION ALL SELECT 'indexed', indexrelid, indrelid, unnest(indkey::int2[]) FROM pg_index WHERE indrelid {_USER}
    UNION ALL SELECT 'indexed', indexrelid, indrelid, refobjsubid FROM pg_index
        JOIN pg_depend ON classid = 'pg_class'::regclass AND objid = indexrelid AND refobjid = indrelid
        WHERE indrelid {_USER} AND (indexprs IS NOT NULL OR indpred IS NOT NULL)
    UNION ALL SELECT 'whole_rows', ev_class, ev_class, 0 FROM pg_rewrite
        WHERE ev_class {_USER} AND ev_action::text LIKE '%:varattno 0 %'
    UNION ALL SELECT DISTINCT 'defers', tgrelid, tgfoid,
            tgtype + CASE WHEN tgqual IS NULL AND tgattr::text = '' THEN 0 ELSE 128 END
        FROM pg_trigger WHERE tgdeferrable AND NOT tgisinternal AND tgenabled <> 'D'
    UNION ALL SELECT DISTINCT 'runs_on_read', owner, refobjid, 0 FROM (SELECT tableoid, oid, polrelid FROM pg_policy
            UNION ALL SELECT tableoid, oid, contypid FROM pg_constraint WHERE contypid {_USER}) AS c (class, id, owner)
        JOIN pg_depend ON classid = class AND objid = id WHERE refclassid = 'pg_proc'::regclass AND refobjid {_USER}
    UNION ALL SELECT DISTINCT 'runs_on_write', owner, refobjid, 0 FROM (SELECT tableoid, oid, adrelid FROM pg_attrdef
            UNION ALL SELECT tableoid, oid, conrelid FROM pg_constraint WHERE contype = 'c' AND conrelid {_USER}
            UNION ALL SELECT tableoid, oid, contypid FROM pg_constraint WHERE contypid {_USER}
            UNION ALL SELECT tableoid, oid, oid FROM pg_type WHERE typdefaultbin IS NOT NULL) AS c (class, id, owner)
        JOIN pg_depend ON classid = class AND objid = id WHERE refclassid = 'pg_proc'::regclass AND refobjid {_USER}
    UNION ALL SELECT DISTINCT 'runs_on_analyze', stxrelid, needed, 0 FROM pg_statistic_ext s
        JOIN {_DEPENDENCIES} ON classid = 'pg_statistic_ext'::regclass AND objid = s.oid
    UNION ALL SELECT DISTINCT 'needs', objid, needed, objsubid FROM {_DEPENDENCIES}
        WHERE classid IN ('pg_class'::regclass, 'pg_type'::regclass, 'pg_proc'::regclass)
            AND (objsubid = 0 OR refclassid <> 'pg_type'::regclass)
    UNION ALL SELECT DISTINCT 'needs', adrelid, needed, adnum FROM pg_attrdef a
        JOIN pg_attribute ON attrelid = adrelid AND attnum = adnum AND attgenerated <> ''
        JOIN {_DEPENDENCIES} ON classid = 'pg_attrdef'::regclass AND objid = a.oid
    UNION ALL SELECT 'needs', partrelid, partrelid, number FROM pg_partitioned_table,
        unnest(partattrs::int2[]) AS number WHERE number > 0
    UNION ALL SELECT 'in extension ' || extname, objid, objid, 0 FROM pg_depend JOIN pg_extension x ON x.oid = refobjid
        WHERE classid = 'pg_type'::regclass AND refclassid = 'pg_extension'::regclass AND deptype = 'e'
    UNION ALL SELECT 'may_write', tgrelid, tgrelid, 0 FROM pg_trigger JOIN pg_proc p ON p.oid = tgfoid
        WHERE NOT tgisinternal
          AND (prosrc !~* '\\mbegin\\M'
            OR prosrc ~* '\\m(insert|update|delete|merge|execute|perform|call|select)\\M'
            OR regexp_replace(prosrc, '(?<![\\w.])({_PLAIN_CALLS})\\s*\\(', '', 'gi') ~ '[\\w"]\\s*\\(')
    UNION ALL SELECT 'may_skip', tgrelid, tgrelid, 0 FROM pg_trigger JOIN pg_proc p ON p.oid = tgfoid
        WHERE tgtype & 3 = 3 AND (prosrc !~* '\\mbegin\\M'
            OR prosrc ~* '\\mreturn\\s+(?!(new|old)\\s*;)')
    UNION ALL SELECT 'may_skip', ev_class, ev_class, 0 FROM pg_rewrite WHERE ev_type <> '1'
    UNION ALL SELECT 'may_write', ev_class, ev_class, 0 FROM pg_rewrite WHERE ev_type <> '1'"""

# These belong to the table in their third column.
_FOREIGN_KEYS: Final = """
    SELECT 'referenced_by', confrelid, conrelid, 0 FROM pg_constraint WHERE contype = 'f'
    UNION ALL SELECT 'cascades_' || operation, confrelid, conrelid, 0 FROM pg_constraint,
        LATERAL (VALUES ('update', confupdtype), ('delete', confdeltype)) AS actions (operation, action)
        WHERE contype = 'f' AND action IN ('c', 'n', 'd')"""

# A stored expression names relations by OID, unless it calls regclass(text), pg_get_serial_sequence or to_regclass.
_LATE_BOUND: Final = f"""
    SELECT relation, string_agg('$$' || (SELECT string_agg(chr(byte::int), '' ORDER BY place)
        FROM string_to_table(bytes[1], ' ') WITH ORDINALITY AS each (byte, place)
        WHERE place > 4 AND byte::int > 0) || '$$', ' ' ORDER BY bytes) AS source
    FROM (SELECT adrelid, adbin::text FROM pg_attrdef UNION ALL SELECT conrelid, conbin::text FROM pg_constraint
        UNION ALL SELECT ev_class, ev_action::text FROM pg_rewrite WHERE ev_class {_USER}
        UNION ALL SELECT polrelid, concat(polqual, polwithcheck) FROM pg_policy) AS stored (relation, tree),
        regexp_matches(tree, ':consttype (?:25|1043) [^}}]*\\[ ([-\\d ]+) \\]', 'g') AS bytes
    WHERE tree ~ ':funcid (1079|1665|3495) ' GROUP BY relation"""

# An extension's functions are many, and count only as triggers.
_ROUTINES: Final = f"""
    SELECT p.oid, proname,
        (SELECT substr(setting, 13) FROM unnest(proconfig) AS setting WHERE setting ^@ 'search_path='),
        CASE WHEN prosecdef THEN pg_get_userbyid(proowner) ELSE current_user END,
        EXISTS (SELECT FROM pg_depend WHERE refclassid = 'pg_proc'::regclass AND refobjid = p.oid
            AND classid <> 'pg_proc'::regclass AND prorettype <> 'trigger'::regtype),
        lanname NOT IN ('sql', 'plpgsql'), CASE WHEN lanname IN ('sql', 'plpgsql') THEN prosrc ELSE '' END
    FROM pg_proc p JOIN pg_language l ON l.oid = prolang
    WHERE p.oid {_USER} AND lanname NOT IN ('c', 'internal') AND pronamespace::regnamespace::text !~ '^pg_temp'
        AND (p.oid IN (SELECT tgfoid FROM pg_trigger) OR NOT EXISTS (
            SELECT FROM pg_depend WHERE classid = 'pg_proc'::regclass AND objid = p.oid AND deptype = 'e'))
    UNION ALL SELECT relation, '', NULL, '', true, false, coalesce(source, '') FROM ({_LATE_BOUND}) AS late"""

_OBJECTS: Final = f"""
    SELECT 'function ' || oid::regprocedure, concat_ws(' ', prosrc, {_portable("prosqlbody")}, provolatile,
        prosecdef, proconfig), concat_ws(' ', proowner::regrole, proacl), oid FROM pg_proc
        WHERE oid {_USER} AND pronamespace::regnamespace::text !~ '^pg_temp'
    UNION ALL SELECT 'type ' || oid::regtype, concat_ws(' ', typtype, typbasetype::regtype, typnotnull, typdefault,
        ARRAY(SELECT enumlabel FROM pg_enum WHERE enumtypid = t.oid ORDER BY enumsortorder),
        ARRAY(SELECT {_portable("conbin")} FROM pg_constraint WHERE contypid = t.oid ORDER BY conname)),
        concat_ws(' ', typowner::regrole, typacl), oid FROM pg_type t
        WHERE oid {_USER} AND typrelid = 0 AND typcategory <> 'A'"""

_OTHER_OBJECTS: Final = f"""
    SELECT 'schema ' || nspname, '', concat_ws(' ', nspowner::regrole, nspacl) FROM pg_namespace
        WHERE nspname !~ '^pg_'
    UNION ALL SELECT 'operator ' || oid::regoperator, oprcode::text, '' FROM pg_operator WHERE oid {_USER}
    UNION ALL SELECT concat_ws(' ', 'cast', castsource::regtype, casttarget::regtype),
        concat(castfunc::regproc, castcontext), '' FROM pg_cast WHERE oid {_USER}
    UNION ALL SELECT 'extension ' || extname, extversion, '' FROM pg_extension
    UNION ALL SELECT 'event trigger ' || evtname, concat(evtevent, evtfoid::regproc, evtenabled), ''
        FROM pg_event_trigger
    UNION ALL SELECT concat_ws(' ', 'default privileges', defaclrole::regrole, defaclnamespace::regnamespace,
        defaclobjtype), NULL, defaclacl::text FROM pg_default_acl
    UNION ALL SELECT 'database', NULL, concat_ws(' ', datdba::regrole, datacl) FROM pg_database
        WHERE datname = current_database()
    UNION ALL SELECT 'role ' || rolname, NULL, concat_ws(' ', rolsuper, rolinherit, rolcreaterole, rolcreatedb,
        rolcanlogin, rolreplication, rolbypassrls,
        ARRAY(SELECT roleid::regrole::text FROM pg_auth_members WHERE member = r.oid ORDER BY 1))
        FROM pg_roles r WHERE rolname !~ '^pg_'"""


def _rows(within: Scope) -> str:
    """All that belongs to one relation, type or function."""

    def defined(oid: str) -> str:
        return f"{oid} {_USER} AND {within(oid)}"

    return f"""{_names(defined, _IS_CHUNK)},
    'toast', ARRAY(SELECT c.oid::int8 FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
        WHERE {defined("c.oid")} AND nspname ^@ 'pg_toast'),
    'parts', (SELECT coalesce(json_agg(json_build_array(relation::int8, part, coalesce({_digest("definition")}, ''),
            stamp::text::int8) ORDER BY relation, part), '[]')
        FROM ({_PARTS}) AS parts (relation, part, definition, stamp)
        WHERE {defined("relation")} AND relation NOT IN (SELECT oid FROM temporary)),
    'links', (SELECT coalesce(json_agg(json_build_array(kind, a::int8, b::int8, number)), '[]') FROM (
        SELECT * FROM ({_LINKS}) AS links (kind, a, b, number) WHERE {within("a")}
        UNION ALL SELECT * FROM ({_FOREIGN_KEYS}) AS links (kind, a, b, number) WHERE {within("b")}) AS links),
    'objects', (SELECT coalesce(json_agg(json_build_array(name, {_digest("definition")}, grants, oid::int8)
            ORDER BY name), '[]')
        FROM (SELECT * FROM ({_OBJECTS}) AS objects (name, definition, grants, oid) WHERE {within("oid")}
            UNION ALL SELECT *, 0 FROM ({_OTHER_OBJECTS}) AS others WHERE {within("0::oid")}) AS objects),
    'routines', (SELECT coalesce(json_agg(json_build_object('oid', oid::int8, 'name', name, 'path', path,
            'user', runs_as, 'is_attached', attached, 'is_dynamic', dynamic, 'source', source) ORDER BY oid), '[]')
        FROM ({_ROUTINES}) AS routines (oid, name, path, runs_as, attached, dynamic, source) WHERE {within("oid")})"""


def _everything(oid: str) -> str:
    return f"{oid} NOT IN {watch.OTHERS_TEMPORARY}"


def _changed(oid: str) -> str:
    return f"{oid} = ANY ((TABLE found)::oid[])"


# Read again after any change.
_STATE: Final = f"""'temp_schema', nullif(pg_my_temp_schema(), 0)::regnamespace,
    'defers_anything', EXISTS (SELECT FROM pg_trigger WHERE tgdeferrable AND {_everything("tgrelid")}),
    'defers_triggers', EXISTS (SELECT FROM pg_trigger
        WHERE tgdeferrable AND NOT tgisinternal AND {_everything("tgrelid")})"""

# Read again with owner 0. A schema that has just been dropped has NULL for its privileges.
_REST: Final = f"""{_output_names(_USER)}, 'role', current_user,
    'roles', (SELECT json_object_agg(rolname, json_build_array(rolsuper, rolbypassrls, ARRAY(
            SELECT DISTINCT pg_get_userbyid(roleid) FROM pg_auth_members
            WHERE member = r.oid AND pg_has_role(r.oid, roleid, 'USAGE') ORDER BY 1)) ORDER BY oid)
        FROM pg_roles r WHERE pg_has_role(oid, 'MEMBER')),
    'has_citus', EXISTS (SELECT FROM pg_extension WHERE extname = 'citus'),
    'has_table_access_methods', EXISTS (SELECT FROM pg_am WHERE amtype = 't' AND amname <> 'heap'),
    'schemas', (SELECT json_object_agg(nspname, has_schema_privilege(oid, 'USAGE') IS TRUE ORDER BY oid)
        FROM pg_namespace WHERE nspname !~ '^pg_(toast_)?temp'),
    'schemas_by_role', (SELECT coalesce(json_object_agg(rolname, names ORDER BY rolname), '{{}}') FROM (
        SELECT rolname, array_agg(nspname ORDER BY nspname) AS names FROM pg_roles r, pg_namespace n
        WHERE pg_has_role(session_user, r.oid, 'MEMBER') AND NOT pg_has_role(r.oid, 'USAGE') AND nspname !~ '^pg_'
            AND NOT has_schema_privilege(n.oid, 'USAGE') AND has_schema_privilege(r.oid, n.oid, 'USAGE')
        GROUP BY rolname) AS borrowed),
    'operators', (SELECT coalesce(json_agg(json_build_array(nspname, oprname, oprcode::oid::int8,
            ARRAY[oprleft, oprright]::int8[]) ORDER BY o.oid), '[]')
        FROM pg_operator o JOIN pg_namespace n ON n.oid = oprnamespace WHERE o.oid {_USER} AND oprcode <> 0),
    'casts', (SELECT coalesce(json_agg(json_build_array(castsource::int8, casttarget::int8, castfunc::int8)
            ORDER BY oid), '[]') FROM pg_cast WHERE oid {_USER} AND castfunc <> 0),
    'configured', (SELECT coalesce(json_agg(DISTINCT lower(split_part(setting, '=', 1))), '[]')
        FROM pg_db_role_setting, unnest(setconfig) AS setting),
    'catches_errors', EXISTS (SELECT FROM pg_proc p JOIN pg_language l ON l.oid = prolang
        WHERE p.oid {_USER} AND {_everything("p.oid")}
            AND lanispl AND (lanname <> 'plpgsql' OR prosrc ~* 'exception.*when'))"""

# Any object's description may spell one of these.
_SHARED_NAMES: Final = f"""(SELECT json_object_agg(tableoid || ' ' || oid, name) FROM (
    SELECT tableoid, oid, nspname AS name FROM pg_namespace WHERE nspname !~ '^pg_(toast_)?temp'
    UNION ALL SELECT 0, oid, rolname FROM pg_roles UNION ALL SELECT tableoid, oid, amname FROM pg_am
    UNION ALL SELECT tableoid, oid, oid::regcollation::text FROM pg_collation WHERE oid {_USER}) AS names)"""


def _json(fields: str) -> str:
    return f"SELECT {as_bytes(f'json_build_object({fields})::text')}"


def _answer(within: Scope, is_wanted: str) -> str:
    """See `refresh.Answer`."""
    return f"""WITH {watch.WATCH} """ + _json(f"""{watch.PROGRESS}, 'scope', (TABLE found)::int8[],
        'read', CASE WHEN {is_wanted} THEN json_build_object('rows', json_build_object({_rows(within)}),
            'counts', (SELECT coalesce(json_object_agg(owner, count), '{{}}') FROM ({watch.counts(within("owner"))}) c),
            'facts', ARRAY(TABLE facts), 'state', json_build_object({_STATE}),
            'rest', CASE WHEN {within("0::oid")} THEN json_build_object({_REST}) END,
            'names', CASE WHEN {within("0::oid")} THEN {_SHARED_NAMES} END) END""")


BUILT_IN: Final = _json(f"""{_names(lambda oid: f"{oid} < {_FIRST_USER_OID}")},
    {_output_names(f"< {_FIRST_USER_OID}")},
    'defaults', {DEFAULTS},
    'version', current_setting('server_version_num')::int, 'encoding', current_setting('server_encoding'),
    'operator_names', (SELECT json_agg(DISTINCT oprname) FROM pg_operator WHERE oid < {_FIRST_USER_OID})""")

DEFINED: Final = f"WITH {watch.COMMON} {_json(f'{_rows(_everything)}, {_STATE}, {_REST}')}"
"""A `Document` of all that did not come with the server."""

EVERYTHING: Final = _answer(_everything, "true")
"""The same, with a bookmark."""

CHANGES: Final = _answer(_changed, f"cardinality((TABLE found)) BETWEEN 1 AND {watch.MAX_SCOPE}")
"""What has changed since a bookmark. One statement finds it and reads it, so both are of one moment."""

# Stands still while no transaction that wrote anything ends. A standby's snapshot lists no transaction
# as running, so it does not move when one ends between an older and a newer one; the replayed WAL does.
ACTIVITY: Final = "SELECT concat_ws(' ', pg_current_snapshot(), pg_last_wal_replay_lsn())"
