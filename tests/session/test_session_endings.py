"""However a transaction or a setting ends, the next statement means what it would on a direct connection."""

import pytest
from support import raw
from support.transcripts import seen
from support.waiting import eventually

SCHEMA = """
CREATE SCHEMA one; CREATE TABLE one.t AS SELECT 'one' AS v;
CREATE SCHEMA two; CREATE TABLE two.t AS SELECT 'two' AS v;
CREATE SCHEMA wide; CREATE TABLE wide.t AS SELECT 'wide' AS v, 2 AS n;
CREATE SCHEMA other; CREATE TABLE other.t AS SELECT 'other' AS w;
CREATE SCHEMA closed; CREATE TABLE closed.t AS SELECT 'CANARY' AS v;
CREATE SCHEMA masked; CREATE TABLE masked.t AS SELECT 'CANARY' AS v
"""
READS = ", ".join(f'"{schema}.t" = ["select"]' for schema in ("one", "two", "wide", "other", "masked"))
POLICY = f"""
agents.reader = {{ tables = {{ {READS} }}, masks = {{ "masked.t.v" = "redact" }} }}
agents.writer.tables = {{ {READS}, "pg_temp.*" = ["create", "select", "drop"] }}
"""
SYNC, READ = raw.SYNC, "SELECT * FROM t"
both_agents = pytest.mark.parametrize("agent", ["reader", "writer"])


@pytest.fixture(scope="module")
def gate(module_shop, start_module_gate):
    module_shop.run(SCHEMA)
    return start_module_gate(POLICY)


def rows_and_errors(client, steps):
    """A list is a pipeline with one Sync."""
    replies = []
    for step in steps:
        replies += client.exchange(*map(raw.extended, step), SYNC) if isinstance(step, list) else client.query(step)
    return [reply.values if reply.kind == "D" else reply.fields["C"] for reply in replies if reply.kind in "DE"]


def assert_as_direct(gate, shop, agent, steps):
    with raw.RawClient.connect(shop.url, search_path="one") as direct:
        expected = rows_and_errors(direct, steps)
    assert any(isinstance(item, list) for item in expected)
    assert rows_and_errors(gate.raw(agent, search_path="one"), steps) == expected


@both_agents
@pytest.mark.parametrize("change", ["SET search_path = two", "SELECT set_config('search_path', 'two', true)"])
@pytest.mark.parametrize("ending", ["COMMIT", "ROLLBACK", "ABORT", "RESET ALL", "DISCARD ALL", "SELECT 1 / 0"])
@pytest.mark.parametrize("before", [[], [READ], ["BEGIN"]])
def test_a_setting_ends_in_a_pipeline(gate, module_shop, agent, before, change, ending):
    assert_as_direct(gate, module_shop, agent, [[*before, change, READ, ending, READ], "ROLLBACK", READ])


@pytest.mark.parametrize(
    "pipeline",
    [
        ["DISCARD ALL", READ],
        ["DISCARD TEMP", READ],
        ["DISCARD TEMP", READ, "ROLLBACK", READ],
        ["SET application_name = 'x'", "DISCARD TEMP", READ, "SELECT 1 / 0"],
        ["BEGIN READ ONLY", "SAVEPOINT s", "DISCARD TEMP", READ, "ROLLBACK TO s", READ, "COMMIT"],
        ["DROP TABLE t", READ, "ROLLBACK", READ],
    ],
)
def test_a_temporary_table_goes_and_comes_back(gate, module_shop, pipeline):
    assert_as_direct(gate, module_shop, "writer", ["CREATE TEMP TABLE t AS SELECT 'temp' AS v", READ, pipeline, READ])


def run_prepared(client, by_protocol):
    return client.exchange(raw.bind("p"), raw.execute(), SYNC) if by_protocol else client.query("EXECUTE p")


@both_agents
@pytest.mark.parametrize("sql", [READ, "SELECT v FROM t", "SELECT v FROM t WHERE EXISTS (SELECT FROM pg_am)"])
@pytest.mark.parametrize("parsed", [True, False])
@pytest.mark.parametrize("bound", [True, False])
def test_a_prepared_statement_follows_the_path(gate, module_shop, agent, sql, parsed, bound):
    def history(client):
        client.exchange(raw.parse(sql, "p"), SYNC) if parsed else client.query(f"PREPARE p AS {sql}")
        for schema in ("one", "two", "wide", "wide", "other", "two"):
            client.query(f"SET search_path = {schema}")
            for reply in run_prepared(client, bound):
                if reply.kind in "DE":
                    yield reply.values if reply.kind == "D" else (reply.fields["C"], reply.fields["M"])
        yield raw.kinds(client.query("DEALLOCATE p"))

    with raw.RawClient.connect(module_shop.url, search_path="one") as direct:
        assert list(history(gate.raw(agent, search_path="one"))) == list(history(direct))


@pytest.mark.parametrize("bound", [True, False])
@pytest.mark.parametrize(("schema", "gives"), [("masked", [b"[REDACTED]"]), ("closed", "42501")])
def test_naming_a_catalog_waives_no_check(gate, bound, schema, gives):
    client = gate.raw("reader", search_path="one")
    client.exchange(raw.parse("SELECT v FROM t WHERE EXISTS (SELECT FROM pg_am)", "p"), SYNC)
    client.query(f"SET search_path = {schema}")
    replies = run_prepared(client, bound)
    assert [r.values if r.kind == "D" else r.fields["C"] for r in replies if r.kind in "DE"] == [gives]


def test_a_cursor_that_names_a_catalog_meets_a_new_mask(start_gate, shop):
    policy = 'agents.a.tables.customers = ["select"]\n'
    gate = start_gate(policy)
    client = gate.raw("a")
    client.query("DECLARE c CURSOR WITH HOLD FOR SELECT ssn FROM customers, pg_am")
    gate.rewrite_policy(policy + 'agents.a.masks = { "customers.ssn" = "null" }')
    eventually(lambda: client.query("SELECT ssn FROM customers LIMIT 1")[1].values == [None])
    assert raw.sqlstates(client.query("FETCH c")) == ["0A000"]


@pytest.mark.parametrize("migration", ["DROP a, ADD z text", "ADD z text", "RENAME a TO z", "ALTER n TYPE text"])
def test_a_prepared_star_keeps_its_columns_or_fails(start_gate, shop, migration):
    shop.run("CREATE TABLE t AS SELECT 'CANARY' AS s, 'A' AS a, 'B' AS b, 1 AS n")
    client = start_gate('agents.a = { tables.t = ["select"], masks = { "t.s" = "redact" } }').raw("a")
    client.exchange(raw.parse(READ, "p"), SYNC)
    before = seen(client, READ)
    shop.run(f"ALTER TABLE t {migration}")
    client.query("SELECT FROM pg_class LIMIT 0")  # this has the gate look at the catalog
    assert seen(client, READ) != before
    (error,) = [reply.fields for reply in run_prepared(client, True) if reply.kind == "E"]
    assert (error["C"], error["R"]) == ("0A000", "RevalidateCachedQuery")


def test_a_cursor_of_a_failed_pipeline_loses_its_verdict(start_gate, shop):
    shop.run("""CREATE FUNCTION opener(k refcursor) RETURNS refcursor LANGUAGE plpgsql
        AS 'BEGIN OPEN k FOR SELECT id FROM tickets; RETURN k; END'""")
    client = start_gate('agents.a = { functions = ["opener"], thresholds.select = 20 }').raw("a")
    failing = ["DECLARE k CURSOR WITH HOLD FOR SELECT oid FROM pg_class", "SELECT 1 / 0"]
    assert rows_and_errors(client, [failing, "BEGIN; SELECT opener('k')"]) == ["22012", [b"k"]]
    assert raw.sqlstates(client.query("FETCH ALL k")) == ["54000"]
