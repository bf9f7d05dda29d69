import pytest
from support.gate import gate_starter


@pytest.fixture(scope="module")
def gate(request, db, tmp_path_factory):
    """Under the module's POLICY, in front of its `db`."""
    with gate_starter(tmp_path_factory, db) as start:
        yield start(request.module.POLICY)
