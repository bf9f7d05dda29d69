"""Servers that have an extension loaded, and what it means for a write to be refused."""

import contextlib

import psycopg
import pytest
from click.testing import CliRunner

from sqlgate.cli.main import main
from sqlgate.demo.postgres import throwaway_postgres
from support import database

EVERYTHING = '"*.*" = ["select", "insert", "update", "delete", "truncate", "create", "alter", "drop"]'


@contextlib.contextmanager
def own_server(pg_bin, **settings):
    with throwaway_postgres(pg_bin, settings=database.SETTINGS | settings, hba=database.HBA) as server:
        database.load_template(server)
        yield server


def need_extension(postgres, name):
    if not database.Shop(postgres, "postgres").rows("SELECT FROM pg_available_extensions WHERE name = %s", [name]):
        pytest.skip(f"this Postgres has no {name}")


def empty_database(server):
    """Not a copy of the shop: an extension's background worker would keep it from being dropped."""
    admin = database.Shop(server, "postgres")
    admin.run(f"CREATE DATABASE extended OWNER {database.OWNER}", admin=True)
    return database.Shop(server, "extended")


def create_objects(db, script):
    """One statement at a time, since some cannot run in a transaction."""
    with db.connect() as owner:
        for statement in script.split(";\n"):
            owner.execute(statement)


def starter_policy(db, tmp_path_factory):
    config = tmp_path_factory.mktemp("init") / "sqlgate.toml"
    result = CliRunner().invoke(main, ["init", "--upstream", db.url, "--config", config])
    assert result.exit_code == 0, result.output
    return config.read_text()


def refusal(connection, sql):
    """The gate's message. Every refusal of the gate's has one of these two codes."""
    with pytest.raises(psycopg.Error) as raised:
        connection.execute(sql)
    connection.rollback()
    assert raised.value.sqlstate in ("42501", "54000"), raised.value
    return raised.value.diag.message_primary


def last_delta(gate):
    return gate.ledger("--outcome", "committed")[-1]["delta"]
