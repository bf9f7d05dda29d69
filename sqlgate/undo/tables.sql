-- One table as JSON, for tables.py. Partitions count as their topmost table.
WITH RECURSIVE family AS (
    SELECT $1::oid AS oid UNION SELECT relid FROM pg_partition_tree($1::oid)
), typed AS (
    SELECT attnum, atttypid AS type FROM pg_attribute WHERE attrelid = $1::oid AND attnum > 0 AND NOT attisdropped
    UNION ALL
    SELECT attnum, typbasetype FROM typed JOIN pg_type ON oid = type WHERE typtype = 'd'
), columns AS (
    SELECT a.*, format_type(t.oid, -1) AS base_type, typcategory
    FROM typed JOIN pg_type t ON t.oid = type AND typtype <> 'd'
        JOIN pg_attribute a ON attrelid = $1::oid AND a.attnum = typed.attnum
), operators AS NOT MATERIALIZED (
    SELECT oid, format('OPERATOR(%s.%s)', oprnamespace::regnamespace, oprname) AS spelled FROM pg_operator
), relations AS NOT MATERIALIZED (
    SELECT c.oid, json_build_object('oid', c.oid::int8, 'root', coalesce(pg_partition_root(c.oid), c.oid)::oid::int8,
        'schema', nspname, 'name', relname, 'is_partitioned', relkind = 'p' OR EXISTS (  -- or a hypertable
            SELECT FROM pg_inherits JOIN pg_class chunk ON chunk.oid = inhrelid
            WHERE inhparent = c.oid AND chunk.relnamespace = to_regnamespace('_timescaledb_internal'))) AS described
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
)
SELECT json_build_object(
    'relation', (SELECT described FROM relations WHERE oid = $1::oid),
    'has_lost_columns', EXISTS (SELECT FROM pg_attribute WHERE attrelid = $1::oid AND attisdropped),
    'columns', ARRAY(
        SELECT json_build_object('name', attname, 'type', format_type(atttypid, atttypmod), 'base_type', base_type,
            'category', typcategory, 'is_nullable', NOT attnotnull, 'is_generated', attgenerated <> '',
            'is_always_identity', attidentity = 'a',
            'sequence', (SELECT pg_get_serial_sequence(oid::regclass::text, attname) FROM pg_class
                WHERE oid = $1::oid AND has_schema_privilege(relnamespace, 'USAGE')))
        FROM columns ORDER BY attnum),
    'indexes', ARRAY(
        SELECT json_build_object('name', relname, 'is_primary', indisprimary,
            'predicate', coalesce(pg_get_expr(indpred, indrelid), 'true'),
            'columns', ARRAY(
                SELECT attname FROM columns
                WHERE attnum = ANY (indkey[:indnkeyatts - 1]) OR EXISTS (
                    SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = indexrelid
                        AND refclassid = 'pg_class'::regclass AND refobjid = indrelid
                        AND (indexprs IS NOT NULL OR indpred IS NOT NULL) AND refobjsubid = attnum)
                ORDER BY array_position(indkey::int2[], attnum)),
            'keys', ARRAY(
                SELECT coalesce((SELECT format('%I::%s', attname, base_type) FROM columns WHERE attnum = indkey[k - 1]),
                    pg_get_indexdef(indexrelid, k, false))
                FROM generate_series(1, indnkeyatts) AS k),
            'operators', ARRAY(
                SELECT (SELECT spelled FROM operators WHERE oid = coalesce(
                    (SELECT conexclop[k] FROM pg_constraint WHERE conindid = indexrelid AND conexclop IS NOT NULL
                        AND conrelid = indrelid AND contype <> 'f'),
                    (SELECT amopopr FROM pg_opclass o JOIN pg_amop ON amopfamily = opcfamily
                        WHERE o.oid = indclass[k - 1] AND amopstrategy = 3
                            AND amoplefttype = opcintype AND amoprighttype = opcintype)))
                FROM generate_series(1, indnkeyatts) AS k))
        FROM pg_index JOIN pg_class ON oid = indexrelid
        WHERE indrelid = $1::oid AND (indisunique OR indisexclusion) AND indisvalid ORDER BY NOT indisprimary, relname),
    'foreign_keys', ARRAY(
        SELECT json_build_object('name', conname, 'follows_updates', confupdtype IN ('c', 'n', 'd'),
            'child', (SELECT described FROM relations WHERE oid = conrelid),
            'parent', (SELECT described FROM relations WHERE oid = confrelid),
            'child_columns', ARRAY(SELECT (SELECT attname FROM pg_attribute WHERE attrelid = conrelid AND attnum = k)
                FROM unnest(conkey) AS k),
            'parent_columns', ARRAY(SELECT (SELECT attname FROM pg_attribute WHERE attrelid = confrelid AND attnum = k)
                FROM unnest(confkey) AS k),
            'operators', ARRAY(SELECT (SELECT spelled FROM operators WHERE oid = k) FROM unnest(conpfeqop) AS k))
        FROM pg_constraint
        WHERE contype = 'f' AND conparentid = 0 AND (conrelid IN (TABLE family) OR confrelid IN (TABLE family))
        ORDER BY oid),
    'triggers', ARRAY(
        SELECT json_build_object('kind', kind, 'name', name, 'table', oid::regclass::text, 'mode', mode,
            'is_after', kind = 'TRIGGER' AND events & 66 = 0,  -- neither BEFORE nor INSTEAD OF
            'code', code, 'events', ARRAY(SELECT event FROM (VALUES ('insert', 4), ('delete', 40), ('update', 16))
                AS bits (event, mask) WHERE events & mask > 0))  -- a truncate counts as a delete
        FROM (
            SELECT 'TRIGGER', tgname, tgrelid, tgenabled, (SELECT prosrc FROM pg_proc WHERE oid = tgfoid), tgtype
            FROM pg_trigger WHERE NOT tgisinternal
            UNION ALL SELECT 'RULE', rulename, ev_class, ev_enabled,
                coalesce(substring(pg_get_ruledef(oid) FROM ' DO +(?:INSTEAD)?(.*)'), ''),
                CASE ev_type WHEN '2' THEN 16 WHEN '3' THEN 4 ELSE 8 END
            FROM pg_rewrite
        ) AS attached (kind, name, oid, mode, code, events)
        WHERE oid IN (TABLE family) AND mode IN ('O', 'A') ORDER BY oid, name),
    'privileges', ARRAY(
        SELECT privilege FROM unnest('{SELECT,INSERT,UPDATE,DELETE}'::text[]) AS privilege
        WHERE has_table_privilege($1::oid, privilege)),
    'updatable_columns', ARRAY(SELECT attname FROM columns WHERE has_column_privilege($1::oid, attnum, 'UPDATE')),
    'hides_rows', row_security_active($1::oid)
)
