import re

import psycopg
import pytest
from click.testing import CliRunner

from sqlgate.cli.main import main
from sqlgate.demo.postgres import free_port
from sqlgate.policy.file import load
from sqlgate.sql.grammar import quote_name

AWKWARD = [
    "Order Items",
    "Orders",
    "it's",
    'a"b',
    "a.b",
    "s*",
    "line\nbreak\x1b",
    "back\\slash",
    "注文",
    "2024",
    "{x}",
]


@pytest.fixture
def config(tmp_path):
    return tmp_path / "sqlgate.toml"


@pytest.fixture
def init(shop, config):
    def run(*args, url=shop.url):
        return CliRunner().invoke(main, ["init", "--upstream", url, "--config", config, *args])

    return run


def listed(config):
    return {pattern.name for pattern in load(config).policy.agent("assistant").tables}


def test_the_file_serves_as_written_and_only_reads(init, config, shop, start_gate):
    shop.run('CREATE SCHEMA "My Schema"')
    names = [quote_name(schema, name) for name in AWKWARD for schema in ("public", "My Schema")]
    shop.run(";".join(f"CREATE TABLE {name} AS SELECT 1 AS id" for name in names))
    assert init().exit_code == 0
    assert config.read_text().replace("\n", "").isprintable()
    gate = start_gate(config.read_text())
    agent = gate.connect("assistant")
    for name in [*names, "events", "events_2025", "order_totals"]:
        assert agent.execute(f"TABLE {name}").rowcount > 0
    for sql in ("TABLE secrets", "DELETE FROM tickets WHERE id = 1", "SELECT purge_tickets(1)"):
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            agent.execute(sql)
    assert "matches no" not in gate.log


def test_what_is_left_out_and_what_is_left_to_the_owner(init, config, shop):
    shop.run("""
        CREATE TABLE users (id int, "passwordHash" text); CREATE TABLE api_keys (id int);
        CREATE TABLE "secret\n[agents.x]" ("a\ntoken" text); CREATE TABLE secretaries (footprint int);
        CREATE VIEW innocent AS SELECT token AS word FROM secrets; CREATE TABLE packaged (id int)""")
    shop.run("ALTER EXTENSION plpgsql ADD TABLE packaged; CREATE TABLE closed (id int)", admin=True)
    assert init().exit_code == 0
    text, withheld = config.read_text(), {"api_keys", "secrets", "innocent", "closed"}
    assert {"users", "events", "secretaries", "customers"} <= listed(config)
    assert not withheld & listed(config)
    assert not re.search("events_2025|packaged|log_refund|_seq", text)
    assert not load(config).policy.agent("assistant").functions

    config.write_text(re.sub(r'(?m)^( *)# (?=.*= \["select"\]|".*",$|.*= "deny")', r"\1", text))
    agent = load(config).policy.agent("assistant")
    assert withheld <= listed(config)
    assert {pattern.name for pattern in agent.functions} == {"order_total", "purge_tickets", "upper"}
    assert {column for _, column in agent.masks} >= {"passwordHash", "token", "a\ntoken"}


def test_only_force_overwrites_and_a_password_stays_private(init, config, shop):
    config.write_text("mine")
    config.chmod(0o666)
    refused = init()
    assert (refused.exit_code, config.read_text()) == (2, "mine")
    assert "--force" in refused.stderr
    result = init("--force")
    assert load(config).policy.upstream == shop.url
    assert config.stat().st_mode & 0o777 == 0o600
    assert shop.server.password not in result.output


def test_a_url_from_the_environment_stays_there(shop, config):
    result = CliRunner().invoke(main, ["init", "--config", config], env={"SQLGATE_UPSTREAM": shop.url})
    assert result.exit_code == 0
    assert shop.server.password not in config.read_text()


def test_a_failure_leaves_no_file(init, config):
    unreachable = init(url=f"postgresql://me:hunter2@127.0.0.1:{free_port()}/shop")
    assert "cannot connect" in unreachable.stderr
    assert "hunter2" not in unreachable.output
    assert (unreachable.exit_code, init("--agent", "").exit_code) == (2, 2)
    assert not list(config.parent.iterdir())


def test_the_owner_hears_of_a_powerful_role(init, shop):
    assert "owns the database" in init().stderr
    assert "is a superuser" in init("--force", url=shop.admin_url).stderr
