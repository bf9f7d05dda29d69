"""One agent, many tenants: credentials, row filters, budgets, approvals, the ledger and replay."""

import gc
import json
import uuid
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psycopg
import pytest
from click.testing import CliRunner
from psycopg.conninfo import conninfo_to_dict
from support.tenants import ODD_NAMES, ROLE, column, create_schema, refusal
from support.waiting import eventually

import sqlgate
from sqlgate.admission.judge import LARGE
from sqlgate.cli.main import main
from sqlgate.errors import SqlgateError
from sqlgate.policy import file
from sqlgate.policy.claims import MARK
from sqlgate.policy.model import Agent
from sqlgate.replay.rejudge import Rejudge
from sqlgate.replay.selection import Selection
from sqlgate.server.gate import Gate

POLICY = """
shadow_policy = "sqlgate.toml"

[roles.tenant]
claims = ["tenant"]
tables = { docs = ["select", "insert", "update", "delete"] }
row_filters = { docs = "tenant = :tenant" }

[agents]
support = { roles = "tenant" }
revoked = { roles = "tenant" }
metered = { roles = "tenant", budgets = { per = "tenant", select = 3, update = 2 } }
paced = { roles = "tenant", budgets = { per = "tenant" }, rate = { statements = 2, window = "1h" } }
reviewed = { roles = "tenant", thresholds = { update = 0 }, review = { update = 10 } }
whole = { claims = ["a", "b"], tables.docs = ["select"], row_filters.docs = "id = (:claims::jsonb ->> 'b')::int" }
dated = { claims = "day", tables.docs = ["select"], row_filters.docs = "date '2025-02-01' = :day" }
checked = { claims = ["tenant"], tables.docs = ["select", "update"], checks.docs = "old.tenant = :tenant" }
viewer = { roles = "tenant", tables.titles = ["select"] }
plain = { tables.docs = ["select"] }
"""
SEVEN, EIGHT = {"tenant": "7"}, {"tenant": "8"}
TITLES = "SELECT title FROM docs ORDER BY id"


@pytest.fixture(scope="module")
def gate(docs, start_module_gate):
    return start_module_gate(POLICY)


@pytest.fixture
def mint(gate, monkeypatch):
    for name, value in gate.env.items():
        monkeypatch.setenv(name, value)
    return lambda *arguments, **options: sqlgate.mint_url(*arguments, config=gate.config, **options)


def run(gate, *arguments):
    return CliRunner().invoke(main, ["--config", str(gate.config), *map(str, arguments)], env=gate.env)


def test_each_tenant_has_its_own_rows_under_one_verdict(gate):
    seven, eight = gate.connect("support", SEVEN), gate.connect("support", EIGHT)
    for prepare in (False, True, True):
        assert seven.execute(TITLES, prepare=prepare).fetchall() == [("seven",), ("seven again",)]
        assert eight.execute(TITLES, prepare=prepare).fetchall() == [("eight",)]
    assert column(eight, f"{TITLES} -- {'x' * LARGE}") == ["eight"]
    assert eight.execute("UPDATE docs SET title = title").rowcount == 1
    assert refusal(seven, "INSERT INTO docs VALUES (9, '8')").sqlstate == "42501"
    assert refusal(seven, "UPDATE docs SET tenant = %s WHERE id = 1", ["8"]).sqlstate == "42501"


@pytest.mark.parametrize("encoding", ["UTF8", "LATIN1"])
def test_a_claim_is_always_a_value(gate, docs, encoding):
    for number, name in enumerate(ODD_NAMES, 100):
        docs.run("INSERT INTO docs VALUES (%s, %s) ON CONFLICT DO NOTHING", [number, name])
    for number, name in enumerate(ODD_NAMES, 100):
        agent = gate.connect("support", {"tenant": name}, client_encoding=encoding)
        assert column(agent, "SELECT id FROM docs WHERE id > 0") == [number]
        assert agent.execute("UPDATE docs SET title = 'x' WHERE id > %s", [0]).rowcount == 1
        sql = "SELECT id FROM docs WHERE id > 0 ORDER BY nothing"
        assert refusal(agent, sql).diag.statement_position == str(sql.index("nothing") + 1)


def test_the_agents_own_text_is_never_filled(gate):
    agent, marker = gate.connect("support", SEVEN), f"{MARK}tenant"
    assert column(agent, "SELECT ':tenant' FROM docs WHERE id = 1") == [":tenant"]
    assert column(agent, f"SELECT '{marker}' FROM docs WHERE id = 1") == [marker]  # by the verdict on that shape
    assert refusal(agent, f"SELECT '{marker}', id FROM docs").sqlstate == "42939"


def test_claims_fill_checks(gate):
    seven, sql = gate.connect("checked", SEVEN), "UPDATE docs SET title = reverse(title) WHERE id = %s"
    assert seven.execute(sql, [1]).rowcount == seven.execute(sql, [1]).rowcount == 1
    assert refusal(seven, sql, [2]).sqlstate == "54000"
    assert refusal(gate.connect("checked", {"tenant": ODD_NAMES[1]}), sql, [1]).sqlstate == "54000"


def test_claims_reach_views_and_the_checks_that_follow_a_statement(gate):
    agent = gate.connect("viewer", EIGHT)
    assert column(agent, "SELECT title FROM titles") == ["eight"]
    merge = "MERGE INTO docs USING (SELECT 2 AS id) s ON docs.id = s.id WHEN MATCHED THEN UPDATE SET tenant = '%s'"
    assert agent.execute(merge % 8).rowcount == 1
    assert refusal(agent, merge % 7).sqlstate == "42501"
    chained = "WITH w AS (UPDATE docs SET tenant = '7' WHERE id = 2 RETURNING id) SELECT id FROM w"
    assert refusal(agent, chained).sqlstate == "42501"


def test_all_claims_as_json(gate):
    assert column(gate.connect("whole", {"a": "'", "b": 2}), TITLES) == ["eight"]


def test_the_agents_settings_do_not_change_what_a_claim_means(gate):
    agent = gate.connect("dated", {"day": "01/02/2025"})
    agent.execute("SET DateStyle = 'ISO, DMY'")
    assert column(agent, TITLES) == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["support"], "must carry the claim tenant"),
        (["support", "--claim", "tenant="], "expected KEY=VALUE"),
        (["support", "--claim", "tennant=7"], "did you mean 'tenant'"),
        (["support", "--claim", "tenant=7", "--claim", "tenant=8"], "given twice"),
        (["support", "--claim", "tenant=" + "7" * 20_000], "over 16KB"),
        (["plain", "--claim", "tenant=7"], "unknown claim"),
    ],
)
def test_a_credential_has_exactly_the_listed_claims(gate, arguments, message):
    result = run(gate, "agent", "url", *arguments)
    assert (result.exit_code, result.stdout) == (2, "") and message in result.stderr


def test_a_password_fits_only_its_own_user_name(gate):
    other = conninfo_to_dict(gate.url("support", EIGHT))["user"]
    for user in (other, "support", other.replace("support", "plain"), "support." + "0" * 16):
        with pytest.raises(psycopg.OperationalError, match="password authentication failed"):
            gate.connect("support", SEVEN, user=user)


def test_mint_url(gate, mint):
    with ThreadPoolExecutor(2) as pool:
        urls = list(pool.map(lambda tenant: mint("support", {"tenant": tenant}, ttl=60), [8, uuid.uuid4()]))
    for url, titles in zip(urls, (["eight"], []), strict=True):
        with psycopg.connect(url) as agent:
            assert column(agent, TITLES) == titles
    with psycopg.connect(mint("support", claims=SEVEN, read_only=True)) as agent:
        assert refusal(agent, "DELETE FROM docs WHERE id = 0").sqlstate == "42501"
    for claims in ({}, {"tenant": None}, {"tenant": "a\0"}, {"tenant": object()}, {"tenant": "\ud800"}):
        with pytest.raises(SqlgateError, match="claim"):
            mint("support", claims)


def test_a_minted_credential_is_listed_and_revoked(gate, mint):
    urls = [mint("revoked", claims) for claims in (SEVEN, EIGHT)]
    listed = map(json.loads, gate.output("agent", "list", "--json").splitlines())
    [seven] = [row["id"] for row in listed if (row["agent"], row["claims"]) == ("revoked", SEVEN)]
    gate.output("agent", "revoke", "revoked", "--id", seven)
    with pytest.raises(psycopg.OperationalError, match="password authentication failed"):
        psycopg.connect(urls[0])
    psycopg.connect(urls[1]).close()


def test_a_budget_per_claim(gate, mint):
    seven, eight = gate.connect("metered", SEVEN), gate.connect("metered", EIGHT)
    assert len(column(seven, TITLES)) == seven.execute("UPDATE docs SET title = title").rowcount == 2
    with psycopg.connect(mint("metered", {"tenant": 7}), autocommit=True) as again:
        assert refusal(again, TITLES).sqlstate == refusal(again, "UPDATE docs SET title = title").sqlstate == "54000"
    assert len(column(eight, TITLES)) == eight.execute("UPDATE docs SET title = title").rowcount == 1

    def updated(*options):
        rows = map(json.loads, gate.output("budget", "list", "metered", "--json", *options).splitlines())
        return next(row["spent"] for row in rows if row["operation"] == "update")

    assert (updated(), updated("--claim", "tenant=8"), updated("--claim", "tenant=9")) == (2, 1, 0)
    gate.output("budget", "reset", "metered")
    eventually(lambda: any(row.get("event") == "budget_reset" for row in gate.ledger("--events")))
    assert len(column(seven, TITLES)) == 2


def test_the_rate_stays_the_agents(gate):
    for claims in (SEVEN, EIGHT):
        gate.connect("paced", claims).execute(TITLES)
    assert "over the rate" in str(refusal(gate.connect("paced", {"tenant": 9}), TITLES))


def test_a_worker_forgets_the_budgets_of_tenants_that_have_left():
    host = SimpleNamespace(_accounts={}, store=None, _rules=lambda name: Agent())
    connected = Gate.accounts(host, "a", "kept")
    for number in range(100):
        Gate.accounts(host, "a", str(number))
    gc.collect()
    Gate._settle_accounts(host)
    assert host._accounts == {("a", "kept"): connected}


def test_an_approval_is_for_one_tenant(gate):
    seven, eight, sql = (
        gate.connect("reviewed", SEVEN),
        gate.connect("reviewed", EIGHT),
        "UPDATE docs SET title = title",
    )
    assert refusal(seven, sql).sqlstate == "55000"
    [request] = map(json.loads, gate.output("review", "list", "--json").splitlines())
    assert request["claims"] == SEVEN
    asked = [json.loads(*column(agent, "SHOW sqlgate.policy")) for agent in (seven, eight)]
    assert [len(each["requests"]) for each in asked] == [1, 0]
    gate.output("review", "approve", request["id"])
    assert refusal(eight, sql).sqlstate == "55000"
    assert seven.execute(sql).rowcount == 2


def test_the_ledger_filters_by_claim(gate):
    for name in ("first", "second"):
        gate.connect("support", {"tenant": name}).execute(f"SELECT '{name}'")
    [row] = gate.ledger("--claim", "tenant=first")
    assert (row["sql"], row["claims"]) == ("SELECT 'first'", {"tenant": "first"})
    events = [row.get("event") for row in gate.ledger("--claim", "tenant=second", "--events")]
    assert events == ["operator", "login", None]


def test_replay_and_the_shadow_reach_the_same_verdicts(gate):
    """On all that the tests above have sent, and a budget that runs out."""
    agent = gate.connect("metered", {"tenant": "8"})
    for _ in range(4):
        try:
            agent.execute(TITLES)
        except psycopg.Error:
            break
    gate.connect("metered", {"tenant": ODD_NAMES[0]}).execute(TITLES)
    gate.restart()
    recorded = gate.ledger()
    assert "budget.select" in {row["rule"] for row in recorded}
    assert [(row["sql"], row["shadow"]) for row in recorded if row["shadow"]] == []
    rules = file.rules(gate.config.read_bytes(), gate.config)
    judged = list(Rejudge(gate.state_dir, rules, Selection()).statements())
    assert len(judged) == len(recorded) and [one for one in judged if one.differs] == []
    stricter = file.rules(POLICY.replace('["tenant"]', '["tenant", "region"]').encode(), gate.config)
    would = Rejudge(gate.state_dir, stricter, Selection()).statements()
    assert {one.would_rule for one in would if one.agent == "metered"} == {"login"}


def test_a_copy_ends_up_the_same_and_a_reload_ends_sessions(start_gate, shop, new_shop):
    copy = new_shop()
    for database in (shop, copy):
        create_schema(database)
    policy = f"""{POLICY}
    [agents.secured]
    claims = "tenant"
    tables.notes = ["select", "update"]
    database_role = "{ROLE}"
    pinned_settings = {{ "app.tenant" = ":tenant" }}"""
    gate = start_gate(policy)
    for claims in (SEVEN, EIGHT):
        secured, support = gate.connect("secured", claims), gate.connect("support", claims)
        secured.execute("BEGIN; SET ROLE NONE; RESET ALL; UPDATE notes SET body = body || current_user; COMMIT")
        support.execute("UPDATE docs SET title = title || '!'")
    result = run(gate, "replay", "--against", copy.url, "--commit")
    assert (result.exit_code, result.stdout) == (0, ""), result.output
    for table in ("docs", "notes"):
        assert copy.rows(f"TABLE {table} ORDER BY 1") == shop.rows(f"TABLE {table} ORDER BY 1")

    plain = gate.connect("plain")
    gate.rewrite_policy(policy.replace(f'database_role = "{ROLE}"', "").replace("plain = {", 'plain = { claims = "x",'))
    eventually(lambda: sum(row.get("event") == "logout" for row in gate.ledger("--events")) == 3)
    assert refusal(secured, "SELECT").sqlstate == refusal(plain, "SELECT").sqlstate == "57P01"
    assert column(support, TITLES) == ["eight!"]
    with pytest.raises(psycopg.OperationalError, match='lacks the claim "x"'):
        gate.connect("plain")
