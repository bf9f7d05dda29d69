"""`sqlgate scan` against a real database."""

import json

import pytest
from click.testing import CliRunner

from sqlgate.cli.main import main
from sqlgate.policy.file import load


@pytest.fixture
def scan(shop, tmp_path):
    def run(*args, upstream=shop.url):
        (tmp_path / "sqlgate.toml").write_text(f'upstream = "{upstream}"\n')
        command = ["--config", str(tmp_path / "sqlgate.toml"), "scan", *args]
        return CliRunner().invoke(main, command, catch_exceptions=False)

    return run


def by_column(result):
    return {row["column"]: row for row in map(json.loads, result.stdout.splitlines())}


def test_the_shop(scan):
    result = scan()
    assert result.exit_code == 1
    assert result.stdout.splitlines()[-1] == (
        'masks = { "customers.name" = "hash", "customers.email" = "hash", "customers.ssn" = "redact", '
        '"secrets.token" = "redact" }'
    )
    assert "Sampling tables" in result.stderr
    assert "CANARY" not in result.output and "shop.example" not in result.output


def test_values_give_away_columns_with_innocent_names(scan, shop):
    shop.run("""
        CREATE DOMAIN words AS varchar(99);
        CREATE TABLE misc (a words, b jsonb, c text[], d bigint, e text, f text, ids bigint, email_sent bool);
        INSERT INTO misc SELECT CASE n WHEN 77 THEN 'paid with 4111 1111 1111 1111' ELSE 'fine' END,
            '{"x": "536-22-1987"}', '{a@b.org}', 5555555555554444, '$2b$12$' || md5(n::text),
            '+31 6 1234 5678', 4000000000000000 + n, true FROM generate_series(1, 200) n""")
    found = {name: row["by_value"] for name, row in by_column(scan("--json")).items() if "misc" in name}
    assert found == {
        "misc.a": ["card"],
        "misc.b": ["ssn"],
        "misc.c": ["email"],
        "misc.d": ["card"],
        "misc.e": ["password"],
        "misc.f": ["phone"],
    }


def test_the_sample_reaches_the_end_of_a_large_partitioned_table(scan, shop):
    shop.run("""
        CREATE TABLE big (n int, x text) PARTITION BY RANGE (n);
        CREATE TABLE big_all PARTITION OF big DEFAULT;
        INSERT INTO big SELECT n, CASE WHEN n > 30000 THEN 'a@b.org' ELSE 'nothing' END
        FROM generate_series(1, 40000) n""")
    assert [name for name in by_column(scan("--json", "--rows", "50")) if "big" in name] == ["big.x"]


def test_odd_names_come_out_as_a_policy_that_loads(scan, shop, tmp_path):
    shop.run('CREATE SCHEMA hr; CREATE TABLE hr."A.""*\x1b\n\U0001f600" ("Date Of Birth" date)')
    printed = scan().stdout
    assert "\x1b" not in printed
    (tmp_path / "pasted.toml").write_text(f'upstream = "{shop.url}"\n[agents.a]\n{printed}')
    masks = load(tmp_path / "pasted.toml").policy.agent("a").masks
    assert [c for table, c in masks if table.matches("hr", 'A."*\x1b\n\U0001f600')] == ["Date Of Birth"]


def test_a_table_that_cannot_be_read_is_never_reported_clean(scan, shop):
    shop.run("DROP SCHEMA public CASCADE; CREATE SCHEMA public; CREATE TABLE t (x text)")
    assert scan().exit_code == 0
    shop.run("CREATE TABLE closed (x text)", admin=True)
    result = scan()
    assert result.exit_code == 2
    assert "public.closed" in result.stderr and "42501" in result.stderr


def test_presidio_finds_more_by_value(scan, shop):
    pytest.importorskip("presidio_analyzer")
    shop.run("""
        CREATE TABLE misc (a text, b text, c text, dates text, ids text);
        INSERT INTO misc SELECT 'DE89370400440532013000', '55555555K', '(415) 555 2680',
            (date '2025-01-01' + n)::text, (4010232100 + n)::text FROM generate_series(1, 50) n""")
    found = {name: row["by_value"] for name, row in by_column(scan("--json")).items() if "misc" in name}
    assert found == {"misc.a": ["bank_account"], "misc.b": ["national_id"], "misc.c": ["phone"]}
