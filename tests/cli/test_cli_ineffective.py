"""A setting that does nothing is reported, and one that is merely cautious is not."""

import pytest
from click.testing import CliRunner
from support.waiting import eventually

from sqlgate.cli.main import main

AGENT = """[agents.a]
tables.tickets = ["select", "update"]
tables.open_tickets = ["select", "update"]
tables.events = ["select"]
"""


@pytest.fixture
def run(module_shop, tmp_path):
    def run(rules, command):
        config = tmp_path / "sqlgate.toml"
        config.write_text(text := f'upstream = "{module_shop.url}"\n{AGENT}{rules}')
        result = CliRunner().invoke(main, ["--config", str(config), *command.split()], catch_exceptions=False)
        return result.exit_code, result.output, config.read_text() != text

    return run


@pytest.mark.parametrize(
    "rules",
    [
        *(f'settings = ["{name}"]' for name in ("role", "track_counts", "sqlgate.*", "transaction_read_only")),
        "tables.customers = []\ntables.'cust*' = ['select']",
        "tables.'pg_catalog.pg_statistic' = ['select']",
        "thresholds.tables.tickets.update = 101",
        "thresholds.tables.tickets.update = 'unlimited'",
        "budgets.tables.tickets.bytes = '1GB'",
        "thresholds.tables.nosuch.update = 5",
        "thresholds.tables.secrets.select = 5",
        "thresholds.tables.tickets.delete = 5",
        "thresholds.tables.open_tickets.update = 5",
        "thresholds.update = 5000",
        "budgets.delete = 5000",
        "review.update = 100",
        "review.delete = 500",
        "review.risk = 1.0",
        "review.totp = true",
        "review.wait = true",
        "hours.delete = 'mon-fri'",
        "time_zone = 'Europe/Oslo'",
        "risk.sensitive = ['nosuch']",
        "risk.elevated = 0.7",
        "timeouts.high = '1m'",
        "timeouts.lock = '1m'",
    ],
)
def test_policy_check_fails_on(run, rules):
    code, output, _ = run(rules, "policy check")
    assert code == 1
    assert output.count("agents.a.") == output.count(f"agents.a.{rules.split()[0].split('.')[0]}") == 1


@pytest.mark.parametrize(
    "rules",
    [
        "settings = ['app.*', 'work_mem', 'timezone', 'client_encoding', 'statement_timeout', '*']",
        "tables.'*' = ['select']\ntables.orders = ['select']",
        "thresholds = { delete = 5, insert = 1000, select = 'unlimited' }\nbudgets.select = 500",
        "thresholds.update = 5000\nbudgets.update = 5000",
        "thresholds.tables = { tickets.update = 100, events_2025.select = 5, secrets.select = 0, '*'.update = 9 }",
        "tables.scratch = ['truncate']\nreview.delete = 500\nhours.delete = 'mon'\ntime_zone = 'Asia/Tokyo'",
        "side_effects.orders = ['delete']\nbudgets.tables.orders.delete = 5",
        "tables.'tmp_*' = ['create']\nthresholds.tables.tmp_big.insert = 5",
        "review = { update = 100_000, totp = true, wait = true }",
        "review.update = 50\nthresholds.tables.tickets.update = 5",
        "hours.drop = []",
        "timeouts = { statement = '5s', high = '1s' }",
        "roles = 'r'\n[roles.r]\nreview.delete = 500\n[agents.b]\nroles = 'r'\ntables.tickets = ['delete']",
        "roles = 'r'\nthresholds.update = 5\n[roles.r]\nthresholds.tables.tickets.update = 50",
    ],
)
def test_policy_check_passes(run, rules):
    code, output, _ = run(rules, "policy check")
    assert code == 0, output


def test_a_roles_setting_that_serves_none_of_its_agents(run):
    assert (
        "agents.a.review.delete has no effect" in run("roles = 'r'\n[roles.r]\nreview.delete = 500", "policy check")[1]
    )


@pytest.mark.parametrize("kind", ["threshold", "budget"])
@pytest.mark.parametrize(
    ("limit", "cause"),
    [
        ("update 5 --table nosuch", "matches no table"),
        ("update 5000 --table tickets", "above the overall"),
        ("select 5 --table secrets", "no access"),
        ("update 5 --table open_tickets", "name that table"),
    ],
)
def test_set_refuses(run, kind, limit, cause):
    code, output, is_changed = run("", f"{kind} set a {limit}")
    assert (code, cause in output, is_changed) == (2, True, False)


@pytest.mark.parametrize(
    ("command", "remark"),
    [
        ("set a update 5", "thresholds.tables.public.tickets.update has no effect"),
        ("set a update 5000", "under the budget of 1,000"),
        ("set a delete 5 --table tickets", "may not delete"),
        ("unset a update --table nosuch", "is unlimited"),
    ],
)
def test_set_takes_a_first_step_and_says_what_is_missing(run, command, remark):
    code, output, is_changed = run(
        "thresholds.tables = { tickets.update = 50, nosuch.update = 5 }", f"threshold {command}"
    )
    assert (code, remark in output, is_changed) == (0, True, True)


def test_serve_warns_at_start_and_at_reload(start_module_gate):
    gate = start_module_gate(AGENT + 'settings = ["role"]')
    eventually(lambda: "agents.a.settings.role has no effect" in gate.log)
    gate.rewrite_policy(AGENT + "review.update = 5")
    eventually(lambda: "agents.a.review.update has no effect" in gate.log)
