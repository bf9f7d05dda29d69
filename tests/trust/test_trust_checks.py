"""Checks, sums and `undo.required`: rules on the values in changed rows."""

import json

import psycopg
import pytest
from support.trust_desk import HELD, OVER_LIMIT, both_protocols, refusal, sqlstate
from support.waiting import eventually

from sqlgate.replay.stream import VerdictEntry, entries

TABLES = """
CREATE TABLE credits (id serial PRIMARY KEY, amount numeric, note text);
CREATE TABLE prices (id int PRIMARY KEY, price numeric, cost numeric, since date);
CREATE TABLE tags (label text, weight float8, fee money);
CREATE TABLE stock (id int, site int, units int, PRIMARY KEY (id, site)) PARTITION BY LIST (site);
CREATE TABLE stock_1 PARTITION OF stock FOR VALUES IN (1);
CREATE TABLE stock_2 PARTITION OF stock FOR VALUES IN (2);
CREATE TABLE blocked (label text);
INSERT INTO blocked VALUES ('spam');
CREATE TABLE complaints (amount numeric);
CREATE FUNCTION make_good() RETURNS trigger LANGUAGE plpgsql AS
    'BEGIN INSERT INTO credits (amount) VALUES (new.amount * 2); RETURN NULL; END';
CREATE TRIGGER make_good AFTER INSERT ON complaints FOR EACH ROW EXECUTE FUNCTION make_good();
"""
WRITES = '["select", "insert", "update", "delete", "truncate", "alter", "drop"]'
RIGHTS = "".join(f"tables.{name} = {WRITES}\n" for name in ("credits", "prices", "tags", "stock", "complaints"))
CHECKS = """
checks.credits = "new.amount <= 500"
checks.prices = "new.price >= old.price / 2 AND new.since < '2030-02-01' -- no cut by over half"
checks.tags = "new.weight >= old.weight AND new.label NOT IN (SELECT label FROM blocked)"
checks.stock = "new.units >= old.units - 5 AND (new IS NOT NULL OR old.units = 0)"
"""


@pytest.fixture(scope="module", autouse=True)
def _tables(module_shop):
    module_shop.run(TABLES)


@pytest.fixture(autouse=True)
def _rows(owner):
    owner.execute(
        """TRUNCATE credits, prices, tags, stock, complaints;
        INSERT INTO prices SELECT n, 100, 7771, '2030-01-01' FROM generate_series(1, 3) AS n;
        INSERT INTO tags VALUES ('a "b" \\c', 1, 5), ('d', 9, 5);
        INSERT INTO stock VALUES (1, 1, 10)"""
    )


def outcomes(agent, cases, **options):
    return {sql: sqlstate(agent, sql, **options) for sql in cases}


@both_protocols
def test_no_changed_row_may_make_a_check_false(new_agent, count, binary):
    _, agent = new_agent(RIGHTS + CHECKS)
    cases = {
        "INSERT INTO credits (amount) VALUES (1), (501)": OVER_LIMIT,
        "INSERT INTO credits (amount) VALUES (500), (NULL)": None,
        "INSERT INTO complaints VALUES (251)": OVER_LIMIT,
        "INSERT INTO complaints VALUES (250)": None,
        "DELETE FROM credits WHERE amount IS NULL": None,
        "UPDATE prices SET price = 49 WHERE id = 1": OVER_LIMIT,
        "UPDATE prices SET price = 49, id = 9 WHERE id = 1": OVER_LIMIT,
        "DELETE FROM prices WHERE id = 1; INSERT INTO prices VALUES (1, 49)": OVER_LIMIT,
        "UPDATE prices SET price = 60 WHERE id = 1; UPDATE prices SET price = 40 WHERE id = 1": OVER_LIMIT,
        "UPDATE prices SET price = 1 WHERE id = 1; UPDATE prices SET price = 50 WHERE id = 1": None,
        "INSERT INTO prices VALUES (2, 1) ON CONFLICT (id) DO UPDATE SET price = excluded.price": OVER_LIMIT,
        "UPDATE prices SET price = price": None,
        "UPDATE tags SET weight = weight + 1": None,
        "UPDATE tags SET weight = 12 - weight": OVER_LIMIT,
        "INSERT INTO tags VALUES ('spam', 1)": OVER_LIMIT,
        "UPDATE stock SET site = 2, units = 4": OVER_LIMIT,
    }
    cases = {sql: state for sql, state in cases.items() if not (binary and ";" in sql)}
    assert outcomes(agent, cases, binary=binary) == cases
    assert (count("credits"), count("prices WHERE price >= 50"), count("stock_1")) == (2, 3, 1)


def test_the_agents_session_cannot_bend_a_check(new_agent):
    _, agent = new_agent(RIGHTS + CHECKS + 'tables."pg_temp.*" = ["create", "select"]')
    agent.execute("SET DateStyle = 'SQL, DMY'; CREATE TEMP TABLE blocked (label text); SET search_path = pg_temp")
    assert sqlstate(agent, "INSERT INTO public.tags VALUES ('spam', 1)") == OVER_LIMIT
    assert sqlstate(agent, "UPDATE public.prices SET since = '01/02/2030' WHERE id = 1") == OVER_LIMIT
    assert sqlstate(agent, "UPDATE public.prices SET since = '02/01/2030' WHERE id = 1") is None
    assert agent.execute("SHOW DateStyle").fetchone() == ("SQL, DMY",)


def test_a_check_holds_for_copy_and_at_a_clients_commit_and_against_an_approval(new_agent, count):
    desk, agent = new_agent(RIGHTS + CHECKS + "review.insert = 100")
    fails = pytest.raises(psycopg.Error, match=r"check on public.credits \(new.amount <= 500\) fails")
    with fails, agent.cursor().copy("COPY credits (amount) FROM STDIN") as copy:
        copy.write("1\n900\n")
    agent.execute("BEGIN; INSERT INTO credits (amount) VALUES (900)")
    assert sqlstate(agent, "COMMIT") == OVER_LIMIT
    fill = "INSERT INTO credits (amount) SELECT {} FROM generate_series(1, 20)"
    assert [sqlstate(agent, fill.format(amount)) for amount in (900, 9)] == [OVER_LIMIT, HELD]
    assert (count("credits"), len(desk.requests())) == (0, 1)


def test_an_error_in_a_check_refuses_and_quotes_nothing(new_agent, count):
    desk, agent = new_agent(
        RIGHTS + 'checks.prices = "(old.cost || new.since::text)::int > 0"\nmasks."prices.cost" = "deny"'
    )
    error = refusal(agent, "UPDATE prices SET price = 1 WHERE id = 1")
    assert (error.sqlstate, count("prices WHERE price = 1")) == (OVER_LIMIT, 0)
    assert "could not be evaluated" in str(error)
    assert "7771" not in str(error) + desk.gate.log
    assert "cost" not in str(error)
    assert sqlstate(agent, "INSERT INTO credits (amount) VALUES (1)") is None


def test_incomplete_rows_fail_closed_where_the_policy_needs_them(new_agent, count):
    rules = RIGHTS + 'undo.max_size = "1kB"\n'
    write = "INSERT INTO {} SELECT repeat('x', 500) FROM generate_series(1, 8)"
    large, elsewhere = write.format("credits (note)"), write.format("tags (label)")
    for rule, states in {
        'checks.credits = "new.amount <= 500"': [OVER_LIMIT, None],
        "thresholds.tables.credits.sum.amount = 5": [OVER_LIMIT, None],
        "undo.required = true": [OVER_LIMIT, OVER_LIMIT],
    }.items():
        _, agent = new_agent(rules + rule)
        assert [sqlstate(agent, sql) for sql in (large, elsewhere)] == states, rule
        assert sqlstate(agent, "INSERT INTO credits (amount) VALUES (1)") is None
    assert count("credits") == 3


def test_rules_hold_when_no_rows_are_kept(new_agent):
    _, agent = new_agent(RIGHTS + 'undo.keep = "off"\nchecks.prices = "new.id IS NOT NULL OR old.id = 3"')
    cases = {"TRUNCATE prices": OVER_LIMIT, "DELETE FROM prices": OVER_LIMIT, "DELETE FROM prices WHERE id = 3": None}
    assert outcomes(agent, cases) == cases


def test_a_rule_outlasts_changes_to_the_schema(shop, start_gate):
    shop.run("CREATE TABLE fees (amount int, spare text); INSERT INTO fees VALUES (1, 'x')")
    gate = start_gate(f'[agents.a]\ntables."fees*" = {WRITES}\nchecks.fees = "new.amount < 5"')
    agent = gate.connect("a")
    assert sqlstate(agent, "ALTER TABLE fees DROP amount") == OVER_LIMIT
    assert sqlstate(agent, "ALTER TABLE fees DROP spare") is None
    shop.run("ALTER TABLE fees RENAME TO fees_2")
    assert "names a table that is gone" in str(refusal(agent, "INSERT INTO fees_2 VALUES (9)"))
    assert "checks.public.fees: it matches no table" in gate.result("policy", "check").output


def test_the_agent_is_told_its_rules_and_the_role_is_granted_what_they_read(new_agent):
    sums = "budgets.tables = { credits.sum.amount = 10.5, prices.sum.cost = 9 }"
    desk, agent = new_agent(f'{RIGHTS}{CHECKS}{sums}\nmasks."prices.cost" = "null"')
    agent.execute("INSERT INTO credits (amount) VALUES (4)")
    told = json.loads(agent.execute("SHOW sqlgate.policy").fetchone()[0])
    assert [told["tables"][f"public.{name}"]["checks"] for name in ("credits", "tags")] == [
        ["new.amount <= 500"],
        [None],
    ]
    assert told["budgets"]["tables"] == {
        "public.credits": {"sum": {"amount": {"limit": 10.5, "left": 6.5}}},
        "public.prices": {"sum": {"cost": {"limit": 9, "left": None}}},
    }
    assert 'GRANT SELECT ON TABLE "public"."blocked"' in desk.run("grants")


def test_policy_check_names_what_is_wrong(new_agent, tmp_path):
    desk, _ = new_agent()
    top = desk.gate.config.read_text().partition("[roles.")[0]
    for rule, problem in {
        'checks.credits = "amount < 5"': "must be written as old.NAME or new.NAME",
        'checks.credits = "new.amuont < 5"': "names the column amuont",
        'checks.credits = "true) OR (true"': "not one SQL condition",
        'checks.credits = "new.amount"': "must be type boolean",
        'checks.credits = "nothing(new.amount)"': "function nothing(numeric) does not exist",
        'checks.stock_1 = "true"': "for a view or a partition",
        "budgets.tables.credits.sum.note = 5": "public.credits.note is not a number",
    }.items():
        (tmp_path / "next.toml").write_text(f"{top}[agents.a]\n{RIGHTS}{rule}")
        assert problem in desk.fails("policy", "check", tmp_path / "next.toml", exit_code=1)


def test_a_threshold_on_a_sum_adds_changes_without_sign(new_agent):
    _, agent = new_agent(
        RIGHTS + 'thresholds.tables = { prices.sum.price = 100, tags.sum = { weight = 0.5, fee = "2.50" } }'
    )
    cases = {
        "UPDATE prices SET price = price + 51 * (3 - 2 * id) WHERE id <= 2": OVER_LIMIT,
        "UPDATE prices SET price = 'NaN' WHERE id = 1": OVER_LIMIT,
        "DELETE FROM prices WHERE id <= 2": OVER_LIMIT,
        "INSERT INTO prices VALUES (9, -100.01)": OVER_LIMIT,
        "UPDATE prices SET price = NULL WHERE id = 1": None,
        "UPDATE prices SET cost = 1e9, id = id + 10": None,
        "UPDATE tags SET weight = weight + 0.25, fee = fee - 1.25::money": None,
        "UPDATE tags SET fee = fee - 1.26::money": OVER_LIMIT,
    }
    assert outcomes(agent, cases) == cases


def test_a_budget_on_a_sum(new_agent, clock):
    desk, agent = new_agent(RIGHTS + "budgets.tables.credits.sum.amount = 1000")
    give = "INSERT INTO credits (amount) VALUES ({})".format
    assert sqlstate(agent, "INSERT INTO complaints VALUES (400)") is None
    agent.execute(f"BEGIN; {give(100)}; ROLLBACK")
    assert "budget of 1,000 per 1h; try again in" in str(refusal(agent, give(200.01)))
    assert "no wait will help" in str(refusal(agent, give("1e9000")))
    assert [sqlstate(agent, give(amount)) for amount in (-200, 0, 0.0000001)] == [None, None, OVER_LIMIT]
    [listed] = [row for row in desk.listed("budget", "list") if row["operation"] == "sum"]
    assert (listed["column"], listed["limit"], listed["left"]) == ("amount", 1000, 0)
    clock.advance(3700)
    assert sqlstate(agent, give(1000)) is None
    desk.run("budget", "reset", desk.name)
    assert sqlstate(desk.connect(), give(1000)) is None
    change = ("budget", "set", desk.name, "sum", "2,500.50", "--table", "credits", "--column")
    assert "credits.amount is 2,500.5 (was 1,000)" in desk.run(*change, "amount")
    assert "is not a number" in desk.fails(*change, "note")
    eventually(lambda: sqlstate(agent, give(1500.5)) is None)


def test_replay_and_the_shadow_policy_give_the_same_verdicts(start_module_gate, clock, tmp_path):
    def policy(check=500, threshold=600, budget=1000, cost=8000):
        return f"""[agents.a]\n{RIGHTS}masks."prices.cost" = "null"\nchecks.credits = "new.amount <= {check}"
        thresholds.tables = {{ credits.sum.amount = {threshold}, prices.sum.cost = {cost} }}
        budgets.tables.credits.sum.amount = {budget}"""

    def replayed(**changes):
        (tmp_path / "other.toml").write_text(policy(**changes))
        rows = map(json.loads, gate.result("replay", "--policy", tmp_path / "other.toml", "--json").stdout.splitlines())
        return {sent.index(row["sql"]): row["would"] for row in rows}

    (tmp_path / "shadow.toml").write_text(policy(check=300, threshold=900, budget=2000))
    gate = start_module_gate(f'shadow_policy = "{tmp_path / "shadow.toml"}"\n{policy()}')
    agent = gate.connect("a")
    values = ("(501)", "(300), (299), (2)", "(400)", "(300), (300)", "(1)")
    sent = [f"INSERT INTO credits (amount) VALUES {each}" for each in values]
    sent += ["DELETE FROM prices WHERE id <= 2", "DELETE FROM prices WHERE id = 1"]
    for sql in sent:
        sqlstate(agent, sql)
    assert [(row["rule"], row["shadow"]) for row in gate.ledger()] == [
        ("check", ""),
        ("threshold.sum", "allowed"),
        ("allowed", "check"),
        ("allowed", ""),
        ("budget.sum", "allowed"),
        ("threshold.sum", ""),
        ("allowed", ""),
    ]
    assert replayed() == {}
    assert replayed(threshold=601, budget=5000) == {1: "committed", 4: "committed", 5: "unknown", 6: "unknown"}
    assert replayed(budget=999)[3] == "rolled_back"
    assert replayed(check=600)[0] == "unknown"
    recorded = [entry.row_facts for entry in entries(gate.state_dir) if isinstance(entry, VerdictEntry)]
    amounts = [each.amount for facts in recorded for table in facts.tables for each in table.sums]
    assert amounts == [501, 601, 400, 600, 1]  # and none of the masked column
