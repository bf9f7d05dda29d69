"""One gate for all of these tests. Each has schemas of its own."""

import itertools
from types import SimpleNamespace

import pytest
from support import database
from support.gate import gate_starter
from support.migration_site import POLICY, SETUP, Site

from sqlgate.store.store import Store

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


@pytest.fixture(scope="session")
def migration_grants(migration_gate):
    with Store(SimpleNamespace(state_dir=migration_gate.state_dir, store=None)) as store:
        yield store.grants


@pytest.fixture
def site(migration_gate, migration_shop, migration_grants):
    with Site(migration_gate, migration_shop, next(_serial)) as site:
        yield site
    for request in migration_grants.requests(0):  # an agent may have only so many pending
        migration_grants.supersede(request.id)
