import pytest
from support.stores import store_database


@pytest.fixture
def store_url(postgres):
    """Ask for it before `start_gate`, so that it outlives the gates."""
    with store_database(postgres) as url:
        yield url
