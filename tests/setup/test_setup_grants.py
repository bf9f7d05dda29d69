import psycopg
import pytest
from click.testing import CliRunner
from psycopg.errors import InsufficientPrivilege

from sqlgate.cli.main import main

POLICY = """
[agents.reader]
tables = { events = ["select"], order_totals = ["select"], "archive.*" = ["select"] }

[agents.writer]
functions = ["purge_tickets"]
side_effects = { orders = ["delete"], order_items = ["delete"], audit_log = ["insert"], tickets = ["delete"] }
[agents.writer.tables]
customers = ["select", "insert", "update", "delete"]
refunds = ["insert"]
scratch = ["truncate"]
"work.*" = ["create", "insert"]
"""


@pytest.fixture
def role(shop):
    return f"gate_{shop.name}"


@pytest.fixture
def grants(shop, role, tmp_path):
    def run(policy, role=role, *options):
        config = tmp_path / "sqlgate.toml"
        config.write_text(f'upstream = "{shop.url}"\n{policy}')
        return CliRunner().invoke(main, ["grants", "--role", role, "--config", config, *options])

    return run


@pytest.fixture
def apply(grants, shop, role):
    def run(policy):
        result = grants(policy)
        assert result.exit_code == 0, result.output
        shop.run(result.stdout, admin=True)
        return shop.server.url(role, shop.name)

    return run


def test_an_insert_through_a_view_may_draw_from_the_sequence_behind_it(apply, shop):
    shop.run("CREATE TABLE jots (id serial, body text); CREATE VIEW jot_bodies AS SELECT body FROM jots")
    with psycopg.connect(apply('[agents.a]\ntables.jot_bodies = ["insert"]')) as connection:
        assert connection.execute("INSERT INTO jot_bodies VALUES ('x')").rowcount == 1


def test_a_view_of_a_filtered_table_needs_its_tables_too(apply, shop, start_gate):
    shop.run("CREATE VIEW total_count AS SELECT count(*) FROM order_totals")
    policy = '[agents.a]\ntables.total_count = ["select"]\nrow_filters.orders = "customer_id = 7"'
    assert start_gate(policy, upstream=apply(policy)).connect("a").execute("TABLE total_count").fetchone() == (4,)


@pytest.mark.parametrize("options", ["", "WITH (security_invoker)"])
def test_of_what_a_view_depends_on_only_tables_and_sequences_are_granted(apply, shop, start_gate, options):
    shop.run(f"""CREATE TYPE addr AS (city text); CREATE TABLE c (id serial PRIMARY KEY, tenant int, home addr);
        CREATE VIEW cv {options} AS SELECT id, (home).city FROM c; INSERT INTO c VALUES (1, 1, '(x)'), (2, 2, '(y)');
        CREATE VIEW odd {options} AS SELECT tenant, 'c_pkey'::regclass AS i, 'c_id_seq'::regclass AS s FROM c""")
    policy = """[agents.a]
    tables = { c = ["select"], cv = ["select"] }
    row_filters.c = "tenant = 1"
    [agents.b]
    tables.odd = ["select", "insert"]"""
    assert start_gate(policy, upstream=apply(policy)).connect("a").execute("TABLE cv").fetchall() == [(1, "x")]


@pytest.mark.parametrize("has_role", [False, True])
def test_only_the_gates_role_may_read_what_agents_only_add_to(apply, shop, role, start_gate, has_role):
    shop.run("""CREATE TABLE inbox (id int); CREATE FUNCTION logged() RETURNS trigger LANGUAGE plpgsql AS $$
        BEGIN INSERT INTO scratch VALUES (new.id); RETURN NULL; END $$;
        CREATE TRIGGER logged AFTER UPDATE ON tickets FOR EACH ROW EXECUTE FUNCTION logged()""")
    policy = (
        """[agents.a]
    tables = { tickets = ["select", "update"], inbox = ["insert"] }
    side_effects.scratch = ["insert"]
    """
        + f'database_role = "{role}_a"\n' * has_role
    )
    may = "SELECT has_table_privilege(%s, 'scratch', 'SELECT') OR has_table_privilege(%s, 'inbox', 'SELECT')"
    apply(policy + 'undo.keep = "off"')
    assert not shop.value(may, [role] * 2)
    policy += 'undo = { required = true, search = "1m" }'
    gate = start_gate(policy, upstream=apply(policy))
    with gate.connect("a") as agent:
        agent.execute("UPDATE tickets SET body = 'wrong' WHERE id = 1")
        record = gate.ledger("--agent", "a")[-1]["id"]
        agent.execute("INSERT INTO inbox VALUES (1)")
    assert "Put back 1 row" in gate.output("undo", record, "--commit")
    assert "WARNING" not in gate.log
    assert not (has_role and shop.value(may, [f"{role}_a"] * 2))


def test_the_role_does_all_that_the_policy_allows_and_no_more(apply, shop, start_gate):
    shop.run("""
        CREATE SCHEMA archive; CREATE SCHEMA work; CREATE TABLE archive."Old\nnotes\\" AS SELECT 1;
        CREATE VIEW archive.items WITH (security_invoker) AS TABLE partners;
        INSERT INTO scratch VALUES (1); REVOKE ALL ON FUNCTION purge_tickets FROM PUBLIC""")
    shop.run(f"REVOKE ALL ON DATABASE {shop.name} FROM PUBLIC; REVOKE ALL ON SCHEMA public FROM PUBLIC")
    url = apply(POLICY)
    gate = start_gate(POLICY, upstream=url)
    assert "WARNING" not in gate.log
    reader, writer = gate.connect("reader"), gate.connect("writer")
    tables = ("events", "events_2025", "order_totals", 'archive."Old\nnotes\\"', "archive.items")
    assert [reader.execute(f"TABLE {table}").rowcount for table in tables] == [120, 60, 200, 1, 0]
    for sql in (
        "INSERT INTO customers (name, email) VALUES ('New', 'new@shop.example')",
        "UPDATE customers SET country = 'DE' WHERE id = 2",
        "DELETE FROM customers WHERE id = 1",
        "INSERT INTO refunds VALUES (5, 1)",
        "SELECT purge_tickets(3)",
        "TRUNCATE scratch",
        "CREATE TABLE work.draft (id int)",
    ):
        writer.execute(sql)
    tables = ("customers", "order_items", "audit_log", "tickets", "scratch", "work.draft")
    assert [shop.value(f"SELECT count(*) FROM {t}", admin=True) for t in tables] == [50, 588, 1, 297, 0, 0]
    with psycopg.connect(url, autocommit=True) as direct:
        for sql in ("TABLE secrets", "DELETE FROM events", "DROP TABLE scratch", "CREATE TABLE mine ()"):
            with pytest.raises(InsufficientPrivilege):
                direct.execute(sql)


def test_a_row_filter_gets_the_tables_that_it_reads(apply, start_gate):
    policy = """[agents.bot]
    tables.tickets = ["select"]
    row_filters.tickets = "customer_id IN (SELECT id FROM customers WHERE country = 'NL')"
    """
    assert start_gate(policy, upstream=apply(policy)).connect("bot").execute("TABLE tickets").rowcount == 60


def test_a_narrower_policy_revokes(apply):
    apply('[agents.bot]\ntables = { tickets = ["select", "delete"] }')
    with psycopg.connect(apply('[agents.bot]\ntables = { tickets = ["select"] }')) as direct:
        assert direct.execute("TABLE tickets").rowcount == 300
        with pytest.raises(InsufficientPrivilege):
            direct.execute("DELETE FROM tickets")


def test_ownership_is_left_to_the_owner(apply, grants, shop, role, start_gate):
    shop.run('CREATE TABLE "x\nDROP TABLE tickets; --" ()')
    policy = '[agents.bot]\ntables = { scratch = ["alter"], "x*" = ["drop"] }'
    url = apply(policy)
    assert shop.rows("SELECT FROM pg_class WHERE relowner = %s::regrole", [role]) == []
    assert shop.value("SELECT count(*) FROM tickets") == 300
    shop.run(grants(policy).stdout.replace("-- ALTER TABLE", "ALTER TABLE"), admin=True)
    gate = start_gate(policy, upstream=url)
    gate.connect("bot").execute("ALTER TABLE scratch ADD note text")
    assert "WARNING" not in gate.log


@pytest.mark.parametrize("name", ["postgres", "public", "pg_monitor", "", "x" * 64])
def test_unfit_roles_are_refused(grants, name):
    result = grants("", name)
    assert (result.exit_code, result.stdout) == (2, "")


def test_serve_warns_of_surplus_power_and_of_names_that_match_nothing(apply, shop, role, start_gate):
    policy = """[agents.bot]
    tables = { tickets = ["select"], custmers = ["select"], "new_*" = ["create"] }
    functions = ["order_totl", "order_total", "pg_notify"]
    thresholds.tables = { tikets.select = 1, new_things.insert = 1 }
    """
    url = apply(policy)
    shop.run(
        f"""ALTER ROLE {role} CREATEDB; GRANT pg_read_server_files TO {role};
        GRANT SELECT (token) ON secrets TO PUBLIC; ALTER TABLE scratch OWNER TO {role}""",
        admin=True,
    )
    log = start_gate(policy, upstream=url).log
    for part in ("CREATEDB", "pg_read_server_files", "owns public.scratch", "SELECT on public.secrets"):
        assert part in log
    unmatched = [line.split()[4] for line in log.splitlines() if "matches no" in line]
    assert unmatched == ["public.custmers", "public.tikets", "public.order_totl"]


def test_each_database_role_gets_only_what_its_agents_need(apply, grants, shop, role, start_gate):
    policy = POLICY.replace("[agents.reader]", f'[agents.reader]\ndatabase_role = "{role}_r"')
    policy = policy.replace("[agents.writer]", f'[agents.writer]\ndatabase_role = "{role}_w"')
    gate = start_gate(policy, upstream=apply(policy))
    assert gate.connect("reader").execute("SELECT current_user FROM events LIMIT 1").fetchone() == (f"{role}_r",)
    assert gate.connect("writer").execute("UPDATE customers SET name = name WHERE id = 1").rowcount == 1
    assert "failed" not in gate.output("doctor")
    may = "SELECT has_table_privilege(%s, 'events', 'SELECT'), has_table_privilege(%s, 'customers', 'SELECT')"
    assert [shop.rows(may, [f"{role}_{end}"] * 2) for end in "rw"] == [[(True, False)], [(False, True)]]
    apply(policy.replace('events = ["select"], ', ""))
    assert shop.rows(may, [f"{role}_r"] * 2) == [(False, False)]


def test_an_applications_own_role_loses_nothing(apply, shop, role):
    shop.run(f"CREATE ROLE {role}_app; GRANT SELECT ON tickets TO {role}_app", admin=True)
    apply(f'[agents.a]\ndatabase_role = "{role}_app"\ntables.events = ["select"]')
    for table in ("tickets", "events"):
        assert shop.value("SELECT has_table_privilege(%s, %s, 'SELECT')", [f"{role}_app", table])


def test_a_role_is_proposed_for_each_agent(grants, shop, role):
    script = grants(POLICY, role, "--per-agent").stdout
    shop.run(script, admin=True)
    assert f'database_role = "{role}_reader"' in script
    may = "SELECT has_table_privilege(%s, 'customers', 'UPDATE')"
    assert [shop.value(may, [f"{role}_{agent}"]) for agent in ("reader", "writer")] == [False, True]


def test_bypassing_row_security_is_advised_only_while_every_agent_has_a_role(apply, grants, shop, role):
    shop.run("ALTER TABLE tickets ENABLE ROW LEVEL SECURITY")
    policy = f'[agents.a]\ndatabase_role = "{role}_a"\ntables.tickets = ["select", "update"]\n'
    apply(policy)
    advice = f'ALTER ROLE "{role}" BYPASSRLS'
    assert advice in grants(policy).stdout and advice not in grants(policy + "[agents.b]").stdout
    shop.run(advice, admin=True)
    assert "BYPASSRLS" not in grants(policy).stderr and "BYPASSRLS" in grants(policy + "[agents.b]").stderr
