import pytest
from support.tenants import create_schema


@pytest.fixture(scope="module")
def docs(module_shop):
    create_schema(module_shop)
    return module_shop
