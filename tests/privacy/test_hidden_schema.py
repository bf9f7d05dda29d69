import re

import pytest
from support.transcripts import seen

POLICY = '[agents.a]\ntables = { orders = "select", tickets = "select" }'


@pytest.fixture(scope="module")
def gate(start_module_gate):
    return start_module_gate(POLICY)


def test_no_catalog_names_a_table_outside_the_policy(gate):
    agent = gate.connect("a")
    catalogs = agent.execute(
        "SELECT oid::regclass::text FROM pg_class WHERE relkind IN ('r', 'v') AND oid < 16384"
        " AND has_table_privilege(oid, 'select')"
    ).fetchall()
    naming, read = set(), 0
    with gate.raw("a") as client:
        for (catalog,) in catalogs:
            replies = client.query(f"SELECT c::text FROM {catalog} c")
            read += any(reply.kind == "C" for reply in replies)
            if any(re.search(rb"\b(secrets|order_items|customers)", r.body) for r in replies if r.kind == "D"):
                naming.add(catalog)
    assert read > 150
    # A function's text is the owner's own words.
    assert naming <= {"pg_proc", "information_schema.routines"}


def test_the_policys_tables_show_with_their_indexes_and_sequences(gate):
    names = gate.connect("a").execute("SELECT relname FROM pg_class WHERE relnamespace = 'public'::regnamespace")
    expected = {"orders", "orders_pkey", "orders_id_seq", "orders_customer_id_idx", "tickets", "tickets_pkey"}
    assert {name for (name,) in names} == expected


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT * FROM {}",
        "DELETE FROM public.{}",
        "DROP TABLE IF EXISTS {}",
        "LOCK {}",
        "SELECT '{}'::regclass",
        "SELECT regclass 'public.{}'",
        "SELECT to_regclass('{}')",
        "SELECT to_regclass('' || '{}') IS NULL",
        "SELECT * FROM to_regclass('{}') AS t",
        "SELECT to_regtype('{}')",
        "SELECT '{}'::regtype",
        "SELECT NULL::{}",
        "SELECT NULL::_{}",
        "SELECT {}(1)",
        "SELECT pg_relation_size('{}')",
        "SELECT has_table_privilege('{}', 'select')",
        "SELECT has_table_privilege('{}', 'select') FROM pg_class",
        "SELECT has_column_privilege('{}', 'id', 'select')",
        "SELECT nextval('{}')",
    ],
)
def test_a_hidden_table_answers_as_one_that_does_not_exist(gate, sql):
    with gate.raw("a") as client:
        hidden, missing = (
            repr(seen(client, sql.format(name), fields="CMHP")).replace(name, "t") for name in ("secrets", "nothing")
        )
    assert hidden == missing


def test_a_name_given_as_a_parameter_is_judged_too(gate):
    agent = gate.connect("a")
    assert agent.execute("SELECT %s::regclass::text, to_regclass(%s)", ["orders", "secrets"]).fetchone() == (
        "orders",
        None,
    )
    with pytest.raises(Exception, match='relation "secrets" does not exist'):
        agent.execute("SELECT %s::regclass", ["secrets"])


def test_a_new_table_is_hidden_at_once(gate, module_shop):
    agent, sql = gate.connect("a"), "SELECT count(*) FROM pg_tables WHERE schemaname = 'public'"
    assert agent.execute(sql, prepare=True).fetchone() == (2,)
    module_shop.run("CREATE TABLE just_made ()")
    assert agent.execute(sql, prepare=True).fetchone() == (2,)
    module_shop.run("DROP TABLE just_made")


def test_other_connections_statements_do_not_show(gate, module_shop):
    with module_shop.connect() as owner:
        owner.execute("SELECT 'CANARY'")
        rows = gate.connect("a").execute("SELECT * FROM pg_stat_activity").fetchall()
    assert len(rows) > 1
    assert "CANARY" not in repr(rows)


def test_a_secret_setting_reads_as_null_under_a_computed_name(gate):
    computed = "SELECT current_setting('sqlgate.' || 'MASK_key'), current_setting('server_' || 'encoding', true)"
    assert gate.connect("a").execute(computed).fetchone() == (None, "UTF8")
