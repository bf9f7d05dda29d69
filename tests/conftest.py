"""One Postgres for the run (or for each xdist worker), a fresh shop for each test, and gates before it."""

import contextlib
import os

import pytest
from support import database
from support.certificates import Authority
from support.gate import gate_starter

from sqlgate.demo.postgres import throwaway_postgres


@pytest.fixture(scope="session", autouse=True)
def _no_outside_configuration():
    """The developer's own PGHOST or SQLGATE_UPSTREAM must not steer a test to a real database."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("PG", "SQLGATE_")) and not name.startswith("SQLGATE_TEST_"):
                patch.delenv(name)
        yield


@pytest.fixture(scope="session")
def pg_bin():
    return database.find_bin_dir()


@pytest.fixture(scope="session")
def pg_version(pg_bin):
    return database.major_version(pg_bin / "postgres")


@pytest.fixture(scope="session")
def postgres(pg_bin):
    """The shared server. A test that must stop or reconfigure one starts its own."""
    with throwaway_postgres(pg_bin, settings=database.SETTINGS, hba=database.HBA) as server:
        database.load_template(server)
        yield server


@pytest.fixture
def new_shop(postgres):
    """Each call makes another identical database."""
    with contextlib.ExitStack() as copies:
        yield lambda: copies.enter_context(database.copy_of_shop(postgres))


@pytest.fixture
def shop(new_shop):
    return new_shop()


@pytest.fixture
def start_gate(tmp_path_factory, shop):
    with gate_starter(tmp_path_factory, shop) as start:
        yield start


@pytest.fixture(scope="module")
def module_shop(postgres):
    """Shared by a module's tests, which must leave it as they found it."""
    with database.copy_of_shop(postgres) as copy:
        yield copy


@pytest.fixture(scope="module")
def start_module_gate(tmp_path_factory, module_shop):
    with gate_starter(tmp_path_factory, module_shop) as start:
        yield start


@pytest.fixture(scope="session")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("authority"))
