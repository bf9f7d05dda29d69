"""Servers that have an extension loaded, and what it means for a write to be refused."""

import contextlib

import psycopg
import pytest
from support import database

from sqlgate.demo.postgres import throwaway_postgres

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


def refusal(connection, sql):
    """The gate's message. Every refusal of the gate's has one of these two codes."""
    with pytest.raises(psycopg.Error) as raised:
        connection.execute(sql)
    connection.rollback()
    assert raised.value.sqlstate in ("42501", "54000"), raised.value
    return raised.value.diag.message_primary


def last_delta(gate):
    return gate.ledger("--outcome", "committed")[-1]["delta"]
