"""Clients in a process of their own. Each takes `work` or `refusals` and a URL, and prints JSON."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from support import installed
from support.twins import DENIED, ROLLED_BACK, TICKETS, run

HERE = Path(__file__).parent
JDBC_DRIVER = Path("/usr/share/java/postgresql.jar")


@pytest.fixture(scope="module")
def django():
    installed.module("django")
    return sys.executable, HERE / "django_project.py"


@pytest.fixture(scope="module")
def node():
    installed.require(shutil.which("node") and (HERE / "node_modules" / "pg").exists(), "node-postgres")
    return "node", HERE / "node_client.js"


@pytest.fixture(scope="module")
def pgjdbc(tmp_path_factory):
    installed.require(shutil.which("javac") and JDBC_DRIVER.exists(), "pgjdbc")
    classes = tmp_path_factory.mktemp("classes")
    run("javac", "-d", classes, HERE / "JdbcClient.java")
    return "java", "-cp", f"{classes}{os.pathsep}{JDBC_DRIVER}", "JdbcClient"


def output(program, part, url):
    return json.loads(run(*program, part, url).stdout)


def test_django_migrations_and_orm(twins, django):
    assert twins.agree(lambda url: output(django, "work", url)) == [["Ada", 1], ["", 1], ["", 1], ["", 1]]


def test_node_postgres(twins, node):
    assert twins.agree(lambda url: output(node, "work", url)) == {
        "added": [{"id": 51, "tags": ["a", "b"], "prefs": {"lang": "nl"}}],
        "statuses": ["new", "paid"],
        "counts": [2, 1],
        "pages": [128, 128, 44],
    }


def test_pgjdbc(twins, pgjdbc):
    *metadata, generated, undone, fetched = twins.agree(lambda url: output(pgjdbc, "work", url))
    assert metadata == [5, 1, 2]
    assert (generated, undone, fetched) == (20, 5, 240)


def test_pgjdbc_updates_a_filtered_row_through_its_result_set(start_gate, shop, pgjdbc):
    gate = start_gate("""[agents.a]
        tables.orders = ["select", "update"]
        row_filters.orders = "customer_id = 7"
        masks."orders.customer_id" = "null"
        """)
    assert output(pgjdbc, "edit", gate.url("a")) == [25, "orders"]
    assert shop.rows("SELECT id FROM orders WHERE note = 'edited'") == [(25,)]


@pytest.mark.parametrize("client", ["django", "node", "pgjdbc"])
def test_refusals(twins, request, client):
    assert output(request.getfixturevalue(client), "refusals", twins.url) == [DENIED, ROLLED_BACK, TICKETS]
