import json

import psycopg
import pytest
from click.testing import CliRunner

from sqlgate.cli.main import main

POLICY = """
[agents.bot]
functions = ["purge_tickets"]
tables = { customers = ["select"], tickets = ["select", "delete"], "archive.notes" = ["select"] }
thresholds = { delete = 7, tables.customers.select = 5 }
budgets = { window = "2h", delete = 30 }
"""


@pytest.fixture
def check(shop, tmp_path):
    config = tmp_path / "sqlgate.toml"
    config.write_text(f'upstream = "{shop.url}"\n{POLICY}')
    shop.run("CREATE SCHEMA archive; CREATE TABLE archive.notes (id int)")
    return lambda *args, **options: CliRunner().invoke(main, ["check", *args, "--config", config], **options)


def rows(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_a_read_shows_its_tightest_limits(check):
    result = check("bot", "SELECT * FROM customers", "--json")
    [row] = rows(result)
    assert (result.exit_code, row["verdict"], row["tables"]) == (0, "allowed", ["public.customers"])
    assert {"quantity": "select", "amount": 5, "table": "public.customers"} in row["thresholds"]
    assert not row["measured"]


@pytest.mark.parametrize("sql", ["DELETE FROM tickets", "-- tidy up\nSELECT purge_tickets(300)"])
def test_a_write_is_not_run_and_is_left_to_gate_2(check, shop, sql):
    result = check("bot", sql)
    assert result.exit_code == 0
    for part in ("delete 7", "delete 30", "per 2h", "gate 2"):
        assert part in result.stdout
    assert shop.value("SELECT count(*) FROM tickets") == 300


def test_each_statement_gets_the_verdict_that_the_gate_gives(check, start_gate):
    script = ["SELECT 'é;'", "TABLE secrets", "DELETE FROM customers", "SELECT upper(1::int) FROM secrets"]
    script += [
        "SELECT order_total(1)",
        "SET ROLE postgres",
        "TABLE notes",
        "SET search_path = archive, public",
    ]
    script += ["TABLE notes", "RESET ALL", "TABLE notes"]
    result = check("bot", "-", "--json", input=";\n".join(script))
    assert result.exit_code == 1
    connection, answers = start_gate(POLICY).connect("bot"), []
    for sql in script:
        try:
            connection.execute(sql)
            answers.append((sql, "allowed", ""))
        except psycopg.Error as error:
            answers.append((sql, "denied", error.sqlstate))
    assert [(row["sql"], row["verdict"], row["sqlstate"]) for row in rows(result)] == answers
    assert [verdict for sql, verdict, _ in answers if sql == "TABLE notes"] == ["denied", "allowed", "denied"]


def test_names_resolve_under_the_upstream_roles_search_path(check, shop):
    shop.run(f"ALTER ROLE shop IN DATABASE {shop.name} SET search_path = archive")
    assert rows(check("bot", "TABLE notes", "--json"))[0]["tables"] == ["archive.notes"]


@pytest.mark.parametrize("sql", [b"SELEC 1", b"SELECT '\xff'", b'TABLE "\x1b[2J"'])
def test_bad_sql_is_denied_and_stays_text(check, sql):
    result = check("bot", "-", input=sql, catch_exceptions=False)
    assert (result.exit_code, result.stdout[:7]) == (1, "denied:")
    assert result.stdout.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("args", "cause"),
    [(("bott", "SELECT 1"), "bot"), (("bot", " "), "no SQL"), (("bot", "--jsno"), "--jsno")],
)
def test_mistakes_exit_2(check, args, cause):
    result = check(*args)
    assert (result.exit_code, result.stdout) == (2, "")
    assert cause in result.stderr


def test_text_after_a_nul_is_not_passed_over(check):
    result = check("bot", "-", input=b"SELECT 1\0; TABLE secrets")
    assert result.exit_code == 2
    assert "NUL" in result.stderr
