"""Secrets in the catalogs read as NULL, even to a gate whose role is a superuser; and tools' queries on them work."""

import pytest
from support import raw
from support.transcripts import seen

SCHEMA = """
CREATE FOREIGN DATA WRAPPER w OPTIONS (key 'CANARY'); CREATE SERVER s FOREIGN DATA WRAPPER w OPTIONS (key 'CANARY');
CREATE FOREIGN TABLE feed (line text) SERVER s OPTIONS (program 'fetch --token CANARY');
CREATE USER MAPPING FOR PUBLIC SERVER s OPTIONS (password 'CANARY');
ALTER DATABASE {0} SET app.motto = 'CANARY';
CREATE TABLE sampled AS SELECT 'CANARY' || g % 300 AS word, g % 3 AS n FROM generate_series(1, 900) g;
CREATE STATISTICS pairs ON word, n, lower(word) FROM sampled; ANALYZE sampled
"""
SECRETS = {
    "pg_authid": "rolpassword",
    "pg_shadow": "passwd",
    "pg_db_role_setting": "setconfig",
    "pg_user_mapping": "umoptions",
    "pg_user_mappings": "umoptions",
    "information_schema._pg_user_mappings": "umoptions",
    "information_schema.user_mapping_options": "option_value",
    "pg_foreign_data_wrapper": "fdwoptions",
    "information_schema._pg_foreign_data_wrappers": "fdwoptions",
    "information_schema.foreign_data_wrapper_options": "option_value",
    "pg_foreign_server": "srvoptions",
    "information_schema._pg_foreign_servers": "srvoptions",
    "information_schema.foreign_server_options": "option_value",
    "pg_foreign_table": "ftoptions",
    "information_schema._pg_foreign_tables": "ftoptions",
    "information_schema.foreign_table_options": "option_value",
    "pg_subscription": "subconninfo",
    "pg_stats": "histogram_bounds",
    "pg_stats_ext": "most_common_vals",
    "pg_stats_ext_exprs": "most_common_vals",
    "pg_stat_activity": "query",
}
ROUTES = [
    "TABLE pg_stats",
    "SELECT s FROM pg_stats s",
    "SELECT s.to_json FROM pg_stats s",
    "SELECT (s).histogram_bounds FROM pg_stats s",
    "SELECT pg_catalog.pg_stats.* FROM pg_stats",
    "SELECT h, j FROM pg_stats s (a, b, c, d, e, f, g, h, i, j)",
    "SELECT x FROM (pg_stats CROSS JOIN (SELECT) e) x",
    "SELECT (SELECT histogram_bounds::text) FROM pg_stats",
    "SELECT v FROM pg_stats, LATERAL (SELECT histogram_bounds::text AS v) l",
    "SELECT v FROM pg_stats, unnest(histogram_bounds::text::text[]) v",
    "SELECT v FROM pg_stats s, LATERAL (VALUES (s.histogram_bounds::text)) l (v)",
    "WITH s AS (SELECT * FROM pg_stats) SELECT histogram_bounds FROM s",
    "COPY (TABLE pg_stats) TO STDOUT",
    "COPY pg_user_mapping TO STDOUT",
    "SELECT m.umoptions FROM pg_user_mapping m GROUP BY m.oid",
    "SELECT 'CAN' || 'ARY' FROM pg_user_mapping NATURAL JOIN (SELECT ARRAY['password=CANARY'] AS umoptions) guess",
]
AS_TOOLS_ASK = [
    "SET ssl_renegotiation_limit = 0",
    "SELECT set_config('bytea_output', 'hex', false) FROM pg_show_all_settings() WHERE name = 'bytea_output'",
    "SELECT set_config(name, 'hex', false) FROM pg_catalog.pg_show_all_settings() s WHERE name = 'bytea_output'",
    "SELECT pg_show_all_settings.* FROM pg_show_all_settings() WHERE name = 'port'",
    "SELECT has_table_privilege('agent.job', 'INSERT') WHERE EXISTS (SELECT FROM pg_class WHERE relname = 'job')",
    "SELECT c.relacl, count(*) FROM pg_class c WHERE relname = 'tickets' GROUP BY c.oid",
    "SELECT relacl, c.xmin, array_agg(attname ORDER BY attnum) FROM pg_attribute a RIGHT JOIN ONLY pg_class AS c"
    " ON attrelid = c.oid WHERE relname = 'tickets' GROUP BY c.oid",
    "SELECT proacl, proargdefaults, prosrc, count(*) FROM pg_proc p WHERE proname = 'now' GROUP BY p.oid",
]


@pytest.fixture(scope="module")
def gate(module_shop, start_module_gate):
    module_shop.run(SCHEMA.format(module_shop.name), admin=True)
    options = "connect = false, slot_name = NONE"
    module_shop.run(f"CREATE SUBSCRIPTION u CONNECTION 'password=CANARY' PUBLICATION p WITH ({options})", admin=True)
    yield start_module_gate(
        'agents.a.tables = { sampled = "select", tickets = "select", feed = "select" }', upstream=module_shop.admin_url
    )
    module_shop.run("DROP SUBSCRIPTION u", admin=True)


@pytest.mark.parametrize(("catalog", "column"), SECRETS.items())
def test_no_condition_or_sort_sees_the_value(gate, module_shop, catalog, column):
    agent, present = gate.connect("a"), f"SELECT count(*) FROM {catalog} WHERE {column}::text > ''"
    assert module_shop.value(present, admin=True) > 0
    assert agent.execute(present).fetchall() == [(0,)]
    assert set(agent.execute(f"SELECT {column} FROM {catalog} ORDER BY {column}::text").fetchall()) == {(None,)}
    types = f"SELECT * FROM {catalog} LIMIT 0"
    with module_shop.connect(admin=True) as owner:
        assert [c.type_code for c in agent.execute(types).description] == [
            c.type_code for c in owner.execute(types).description
        ]


@pytest.mark.parametrize("sql", ROUTES)
def test_nor_does_another_route(gate, module_shop, sql):
    with raw.RawClient.connect(module_shop.admin_url) as direct:
        assert any(b"CANARY" in reply.body for reply in direct.query(sql))
    replies = gate.raw("a").query(sql)
    assert raw.sqlstates(replies) == [] and not any(b"CANARY" in reply.body for reply in replies)


@pytest.mark.parametrize("sql", AS_TOOLS_ASK)
def test_what_tools_ask_is_answered_as_directly(gate, module_shop, sql):
    with raw.RawClient.connect(module_shop.admin_url) as direct:
        assert seen(gate.raw("a", ssl_renegotiation_limit="0"), sql) == seen(direct, sql)


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT setting FROM pg_show_all_settings() WHERE name = 'archive_command' AND setting IS NOT NULL",
        "SELECT relname, relacl FROM pg_class c WHERE relname = 'secrets' GROUP BY c.oid",
    ],
)
def test_and_hides_what_the_plain_form_does(gate, module_shop, sql):
    assert module_shop.rows(sql, admin=True) and not gate.connect("a").execute(sql).fetchall()
