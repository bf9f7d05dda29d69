"""One gate for all of these tests. Each has schemas of its own."""

import itertools

import pytest
from support import database
from support.gate import gate_starter
from support.migration_site import POLICY, SETUP, Site

_serial = itertools.count(1)


@pytest.fixture(scope="session")
def migration_shop(postgres):
    with database.copy_of_shop(postgres) as shop:
        shop.run(SETUP)
        yield shop


@pytest.fixture(scope="session")
def migration_gate(tmp_path_factory, migration_shop):
    with gate_starter(tmp_path_factory, migration_shop) as start:
        yield start(POLICY)


@pytest.fixture
def site(migration_gate, migration_shop):
    with Site(migration_gate, migration_shop, next(_serial)) as site:
        yield site
