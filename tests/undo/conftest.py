import itertools

import pytest
from support.undo import Site

_serial = itertools.count()


@pytest.fixture
def site(module_shop):
    schema = f"s{next(_serial)}"
    with module_shop.connect() as owner:
        owner.execute(f"CREATE SCHEMA {schema}; SET search_path = {schema}")
        yield Site(module_shop, owner, schema)
        owner.execute(f"DROP SCHEMA {schema} CASCADE")
