"""The part of a catalog query that finds which objects have changed since a bookmark.

Postgres keeps no log of its catalogs, so their row headers are scanned. Each row has an *owner*: the relation, type or
function that it describes. Owner 0 stands for the rest: schemas, roles, operators and the like.

A row is *new* if its xmin is no older than the oldest transaction that ran at the bookmark, and was not seen there.
That holds in whatever order transactions end. A deleted row leaves nothing to see, so rows are counted as well: an
owner with no new row can only have lost some. If the total is short, the query is sent again with each owner's count.

The reading transaction can write a row again under the same xmin. So its own rows are told apart by where they lie: a
new version has a new place, and none is given out twice while the transaction runs.
"""

from typing import Final

from sqlgate.catalog.extension_links import EXTENSION_LINKS

MAX_SCOPE: Final = 2000
"""Past this many changed objects, it is cheaper to read them all."""

_USER: Final = ">= 16384"
# The owner of each row, and the rows that matter.
_COUNTED: Final = (
    ("oid", "pg_class"),
    ("oid", "pg_type"),
    ("oid", f"pg_proc WHERE oid {_USER}"),
    ("conrelid", "pg_constraint"),
    ("contypid", f"pg_constraint WHERE contypid {_USER}"),
    ("adrelid", "pg_attrdef"),
    ("tgrelid", "pg_trigger"),
    ("ev_class", "pg_rewrite"),
    ("polrelid", "pg_policy"),
    ("inhrelid", "pg_inherits"),
    ("stxrelid", "pg_statistic_ext"),
    ("objoid", f"pg_description WHERE objoid {_USER}"),
    ("objid", "pg_depend WHERE refclassid = 'pg_extension'::regclass AND deptype = 'e'"),
)
# These rows go only with their owner.
_UNCOUNTED: Final = (
    ("attrelid", "pg_attribute"),
    ("indexrelid", "pg_index"),
    ("seqrelid", "pg_sequence"),
    ("enumtypid", "pg_enum"),
)
_REST: Final = (
    "pg_namespace WHERE nspname !~ '^pg_(toast_)?temp'",
    *(f"pg_{name} WHERE oid {_USER}" for name in ("operator", "cast", "collation")),
    *(f"pg_{name}" for name in ("extension", "event_trigger", "default_acl", "auth_members", "db_role_setting", "am")),
    "pg_database WHERE datname = current_database()",
)


def _rows(sources: tuple[tuple[str, str], ...]) -> str:
    selects = (f"SELECT {owner}, xmin, tableoid, ctid FROM {rows}" for owner, rows in sources)
    return f"({' UNION ALL '.join(selects)}) AS rows (owner, xid, catalog, place)"


_MY_TEMP_SCHEMAS: Final = """(SELECT oid FROM pg_namespace
    WHERE oid = pg_my_temp_schema() OR nspname = 'pg_toast_' || substr(pg_my_temp_schema()::regnamespace::text, 4))"""

COMMON: Final = f"""extension_links AS MATERIALIZED ({EXTENSION_LINKS}),
    temporary_roots AS MATERIALIZED (
        SELECT oid, relnamespace AS schema, reltype AS type FROM pg_class WHERE relpersistence = 't'
        UNION ALL SELECT objid, n.oid, CASE classid WHEN 'pg_type'::regclass THEN objid END FROM pg_namespace n,
            LATERAL (SELECT classid, objid FROM pg_depend WHERE refclassid = 'pg_namespace'::regclass
                AND refobjid = n.oid AND classid IN ('pg_type'::regclass, 'pg_proc'::regclass) OFFSET 0) AS members
            WHERE nspname ^@ 'pg_temp_'),
    temporary AS MATERIALIZED (SELECT DISTINCT own AS oid, schema IN {_MY_TEMP_SCHEMAS} AS is_mine
        FROM temporary_roots r, unnest(ARRAY[r.oid, type, (SELECT max(typarray) FROM pg_type WHERE oid = type)])
            AS own
        WHERE own <> 0)"""
"""Common table expressions that every query on the owner's objects needs."""

OTHERS_TEMPORARY: Final = "(SELECT oid FROM temporary WHERE NOT is_mine)"

_IS_LASTING: Final = "owner NOT IN (SELECT oid FROM temporary)"
# A frozen row keeps its xmin, which after a wraparound can lie in the future.
_IS_RECENT: Final = "age(xid) <= (SELECT oldest FROM ages) AND age(xid) > (SELECT newest FROM ages)"
# A visible row that is not committed is this transaction's.
_IS_OWN: Final = """CASE WHEN pg_current_xact_id_if_assigned() IS NULL THEN false
    WHEN age(xid) <= (SELECT next FROM ages) THEN true
    ELSE (SELECT pg_xact_status((next_id - (age(xid) - next))::text::xid8) = 'in progress' FROM ages) END"""

# One pass over each catalog gives both. This runs after every commit of anyone's, so each step for a row tells.
_SCANS: Final = " UNION ALL ".join(
    f"SELECT count(*), array_agg((owner, xid, catalog, place)) FILTER (WHERE {_IS_RECENT}) FROM {_rows((source,))}"
    for source in _COUNTED
)
_TOTAL: Final = f"""(SELECT sum(count) FROM scanned)::int8
    - (SELECT count(*) FROM {_rows(_COUNTED)} WHERE owner = ANY (ARRAY(SELECT oid FROM temporary)))"""


def counts(condition: str) -> str:
    return f"SELECT owner, count(*) FROM {_rows(_COUNTED)} WHERE {condition} AND {_IS_LASTING} GROUP BY owner"


# An old snapshot can show two versions of one row (see `Refresh.is_torn`), hence each `max`.
# $1 to $7 are `Bookmark.parameters`. A transaction's own subtransactions can be up to 2^28 past any snapshot.
WATCH: Final = f"""{COMMON},
    ages AS MATERIALIZED (SELECT age(coalesce(nullif($1::text, '')::xid8, pg_snapshot_xmin(now))::xid) AS oldest,
        age(pg_snapshot_xmin(now)::xid) AS running, age(pg_snapshot_xmax(now)::xid) AS next,
        pg_snapshot_xmax(now)::text::int8 AS next_id,
        least(age(pg_snapshot_xmax(now)::xid), age(nullif($2::text, '')::xid8::xid))::int8
            - CASE WHEN pg_current_xact_id_if_assigned() IS NULL THEN 0 ELSE 1 << 29 END AS newest
        FROM pg_current_snapshot() AS now),
    scanned (count, recent) AS MATERIALIZED ({_SCANS}),
    rest AS MATERIALIZED ({" UNION ALL ".join(f"SELECT xmin AS xid, tableoid, ctid FROM {rows}" for rows in _REST)}),
    written AS MATERIALIZED (SELECT owner, xid, catalog, {_IS_OWN} AS is_own, sum(hashtidextended(place, 0)) AS places
        FROM (SELECT found.* FROM scanned, unnest(recent) AS found (owner oid, xid xid, catalog oid, place tid)
            UNION ALL SELECT * FROM {_rows(_UNCOUNTED)} WHERE {_IS_RECENT}
            UNION ALL SELECT 0, * FROM rest WHERE {_IS_RECENT}) AS rows
        WHERE {_IS_LASTING} GROUP BY owner, xid, catalog),
    recent AS MATERIALIZED (SELECT owner, xid, catalog, is_own,
        concat_ws(' ', owner, xid, CASE WHEN is_own THEN catalog || ' ' || places END) AS mark FROM written),
    new AS MATERIALIZED (SELECT * FROM recent WHERE mark IN (
        SELECT mark FROM recent EXCEPT SELECT unnest($3::text::text[]))),
    fingerprint AS MATERIALIZED (SELECT concat_ws(' ', count(*), sum(xid::text::int8),
        (SELECT sum(hashtext(r::text)) FROM pg_roles r)) AS fingerprint FROM rest),
    lost AS MATERIALIZED (SELECT owner FROM (
        SELECT * FROM unnest($6::text::oid[], $7::text::int8[]) AS known (owner, count)
        EXCEPT {counts("$6::text <> '{}'")}) AS differing),
    -- What depends on a relation, a type or a function may spell its name, or be described by its body.
    changed AS MATERIALIZED (SELECT owner, is_own FROM new
        UNION SELECT dependent, is_own FROM new, LATERAL (SELECT CASE
                WHEN classid IN ('pg_class'::regclass, 'pg_type'::regclass, 'pg_proc'::regclass) THEN objid
                WHEN classid = 'pg_constraint'::regclass
                    THEN (SELECT max(conrelid) FROM pg_constraint WHERE oid = objid)
                WHEN classid = 'pg_trigger'::regclass THEN (SELECT max(tgrelid) FROM pg_trigger WHERE oid = objid)
                WHEN classid IN ('pg_operator'::regclass, 'pg_cast'::regclass) THEN 0 END
            FROM pg_depend WHERE refclassid = catalog AND refobjid = owner OFFSET 0) AS dependents (dependent)
            WHERE dependent IS NOT NULL
        UNION SELECT 0, false FROM new WHERE catalog = 'pg_proc'::regclass
        UNION SELECT 0, false FROM fingerprint WHERE fingerprint <> $5::text
        UNION SELECT unnest(ARRAY[owner, 0]), false FROM lost
        UNION SELECT oid, false FROM temporary WHERE is_mine
        UNION SELECT 0, false FROM temporary_roots WHERE schema = pg_my_temp_schema() AND type IS NULL),
    -- What is true of an object by other objects' rows. Each begins with its owner.
    facts AS MATERIALIZED (SELECT concat_ws(' ', a, kind, b) AS fact FROM extension_links
        UNION SELECT concat_ws(' ', refobjid, classid) FROM pg_depend
            WHERE refclassid = 'pg_proc'::regclass AND refobjid {_USER}),
    found AS MATERIALIZED (SELECT ARRAY(SELECT owner FROM changed
        UNION SELECT split_part(fact, ' ', 1)::oid FROM (
            (TABLE facts EXCEPT SELECT unnest($4::text::text[]))
            UNION ALL (SELECT unnest($4::text::text[]) EXCEPT TABLE facts)) AS differing
            WHERE EXISTS (TABLE changed)
        EXCEPT {OTHERS_TEMPORARY}) AS owners)"""

PROGRESS: Final = f"""
    'snapshot', pg_current_snapshot()::text, 'total', {_TOTAL}, 'fingerprint', (TABLE fingerprint),
    'seen', ARRAY(SELECT DISTINCT mark FROM recent WHERE age(xid) <= (SELECT running FROM ages)),
    'own', ARRAY(SELECT DISTINCT owner::int8 FROM changed WHERE is_own)"""
