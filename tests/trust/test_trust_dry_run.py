import pytest
from support.trust_desk import DENIED, FILL, both_protocols, sqlstate

ON, OFF = "SET sqlgate.dry_run = on", "SET sqlgate.dry_run = off"
SET_CONFIG = "SELECT set_config('sqlgate.dry_run', '{}', {})"
WRITE = "DELETE FROM tickets WHERE id <= 3"
ROUTES = [
    [ON, WRITE, WRITE],
    [ON, "SELECT purge_tickets(3)"],
    [ON, "CALL purge()"],
    [ON, f"WITH gone AS ({WRITE} RETURNING id) TABLE gone"],
    [ON, f"EXPLAIN ANALYZE {WRITE}"],
    [ON, f"PREPARE p AS {WRITE}", "EXECUTE p"],
    [ON, "BEGIN", "DECLARE c CURSOR WITH HOLD FOR SELECT purge_tickets(3)", "FETCH c", "COMMIT"],
    [ON, "CREATE TABLE made (id int)"],
    [ON, "TRUNCATE scratch"],
    [ON, "BEGIN", WRITE, "COMMIT AND CHAIN", WRITE, "END"],
    [ON, "BEGIN", WRITE, OFF, "COMMIT"],
    [ON, "BEGIN", WRITE, "RESET ALL", "SAVEPOINT s", "ROLLBACK TO s", "COMMIT"],
    [ON, "SELECT set_config('sqlgate.dry_run', 'off', false), purge_tickets(3)", WRITE],
    ["BEGIN", WRITE, ON, "COMMIT", WRITE],
    ["BEGIN", ON, WRITE, "COMMIT", WRITE],
    ["BEGIN", ON, WRITE, "COMMIT AND CHAIN", WRITE, "COMMIT", WRITE],
    ["BEGIN", "SET LOCAL sqlgate.dry_run = on", WRITE, "COMMIT"],
    ["SELECT set_config('sqlgate.dry_run', 'yes', false)", WRITE],
    ["SELECT set_config('sqlgate.dry_run', 'on', false), purge_tickets(3)"],
    ["BEGIN", "SELECT set_config('sqlgate.dry_run', 'on', false)", WRITE, "COMMIT", WRITE],
    ["BEGIN", ON, "ROLLBACK", WRITE],
    ["BEGIN", "SAVEPOINT s", ON, "ROLLBACK TO s", WRITE, "COMMIT", WRITE],
    ["BEGIN", "SELECT set_config('sqlgate.dry_run', 'on', false)", "ROLLBACK AND CHAIN", "ROLLBACK", WRITE],
    ["BEGIN", ON, WRITE, "COMMIT AND CHAIN", "ROLLBACK", "SET application_name = x", WRITE],
    ["BEGIN", "SET LOCAL sqlgate.dry_run = on", ON, "ROLLBACK", WRITE],
    ["BEGIN", ON, "SET LOCAL sqlgate.dry_run = off", "ROLLBACK", WRITE],
    [ON, "BEGIN", OFF, "ROLLBACK", WRITE],
    ["SET SQLGATE.DRY_RUN TO 1", WRITE],
]
SCRIPTS = [
    [f"{ON}; {WRITE}", WRITE],
    [f"{WRITE}; {ON}", WRITE],
    [ON, f"{WRITE}; {OFF}"],
    [f"{ON}; {WRITE}; COMMIT; {WRITE}"],
]


@pytest.fixture(scope="module", autouse=True)
def _procedure(module_shop):
    module_shop.run(f"CREATE PROCEDURE purge() LANGUAGE sql AS '{WRITE}'")


@pytest.mark.parametrize(
    ("routes", "binary"),
    [(ROUTES, False), (ROUTES, True), (SCRIPTS, False)],
    ids=["simple", "extended", "scripts"],
)
def test_no_route_keeps_anything(new_agent, owner, count, routes, binary):
    desk, agent = new_agent('functions = ["purge"]\ntables.made = ["create"]')
    owner.execute("INSERT INTO scratch VALUES (1)")
    wrong = []
    for route in routes:
        errors = [sqlstate(agent, sql, binary=binary, prepare=False) for sql in route]
        if any(errors) or (count("tickets"), count("scratch"), count("pg_class WHERE relname = 'made'")) != (
            300,
            1,
            0,
        ):
            wrong.append((route, errors))
            owner.execute("INSERT INTO tickets SELECT generate_series(1, 3) ON CONFLICT DO NOTHING")
        agent.execute("ROLLBACK")
        agent.execute("DISCARD ALL")
    assert not wrong, "\n".join(map(str, wrong))
    assert desk.statements("--outcome", "committed") == []


def test_copy_pipelines_and_startup_options_keep_nothing(new_agent, count):
    desk, piped = new_agent()
    agent = desk.connect(options="-c sqlgate.dry_run=on")
    with agent.cursor().copy("COPY scratch FROM STDIN") as copy:
        copy.write("1\tone\n")
    agent.cursor().executemany("INSERT INTO scratch VALUES (%s)", [[1], [2]])
    with piped.pipeline():
        piped.execute(ON)
        piped.execute(WRITE)
    piped.execute(WRITE)
    assert (count("scratch"), count("tickets")) == (0, 300)


@both_protocols
def test_it_reports_and_spends_nothing(new_agent, count, binary):
    desk, agent = new_agent("review.insert = 100\nbudgets.insert = 25")
    notices = []
    agent.add_notice_handler(lambda notice: notices.append(notice.message_primary))
    agent.execute(ON)
    assert agent.execute("DELETE FROM customers WHERE id = 1 RETURNING id", binary=binary).fetchall() == [(1,)]
    for part in ("dry run", "delete 12 rows in public.order_items", "refused by rule threshold.delete"):
        assert part in notices[-1]
    agent.execute(FILL, binary=binary)
    assert ("held for review" in notices[-1], desk.requests()) == (True, [])
    agent.execute(f"SET sqlgate.token = '{desk.mint('insert', 'scratch', 20)}'")
    assert agent.execute(FILL, binary=binary).rowcount == 20
    row = desk.statements()[-1]
    assert (row["outcome"], row["rule"], row["delta"]) == (
        "rolled_back",
        "dry_run",
        {"public.scratch": {"insert": 20}},
    )
    assert sqlstate(agent, "DELETE FROM secrets", binary=binary) == DENIED
    agent.execute(OFF)
    agent.execute(FILL, binary=binary)
    assert (count("scratch"), count("customers")) == (20, 50)


@both_protocols
@pytest.mark.parametrize(
    "off", [OFF, "RESET sqlgate.dry_run", "RESET ALL", "DISCARD ALL", SET_CONFIG.format("off", False)]
)
def test_it_outlasts_a_mistake_until_it_is_turned_off(new_agent, count, binary, off):
    _, agent = new_agent()
    steps = ["BEGIN", ON, "SELECT nosuch FROM tickets", "ROLLBACK", WRITE]
    assert [sqlstate(agent, sql, binary=binary) for sql in steps] == [None, None, "42703", None, None]
    assert (count("tickets"), agent.execute("SHOW sqlgate.dry_run").fetchone()) == (300, ("on",))
    for sql in (off, "BEGIN", "SET application_name = x", "ROLLBACK", WRITE):
        agent.execute(sql, binary=binary)
    assert count("tickets") == 297


@pytest.mark.parametrize("on", ["SET LOCAL sqlgate.dry_run = on", SET_CONFIG.format("on", True)])
@pytest.mark.parametrize("ending", ["COMMIT", "ROLLBACK"])
def test_a_local_one_ends_with_its_transaction(new_agent, count, on, ending):
    _, agent = new_agent()
    for sql in ("BEGIN", on, "SET application_name = x", "DELETE FROM tickets WHERE id = 9", ending, WRITE):
        agent.execute(sql)
    assert count("tickets") == 297
