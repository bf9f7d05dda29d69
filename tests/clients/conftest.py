"""Each client gets a gate of its own, and reaches it over TLS with the certificate verified."""

import pytest
from support import installed
from support.database import copy_of_shop

pytest.register_assert_rewrite("twins")
from support.twins import Twins  # noqa: E402

ROWS = '["select", "insert", "update", "delete"]'
EVERYTHING = '["select", "insert", "update", "delete", "truncate", "create", "alter", "drop"]'
AGENTS = f"""
[agents.app]
functions = ["order_total", "pg_sleep"]
thresholds.tables.events = {{ select = 10 }}
[agents.app.tables]
customers = {ROWS}
orders = {ROWS}
order_items = {ROWS}
tickets = {ROWS}
scratch = {ROWS}
events = ["select"]
order_totals = ["select"]
"app_*" = {EVERYTHING}
"auth_*" = {EVERYTHING}
"django_*" = {EVERYTHING}

[agents.backup]
functions = ["*"]
tables = {{ "public.*" = ["select"] }}

[agents.bench]
tables = {{ "pgbench_*" = {EVERYTHING} }}
thresholds = {{ insert = 200_000 }}
budgets = {{ insert = 200_000 }}
"""


@pytest.fixture(scope="module")
def twins(postgres, module_shop, start_module_gate, authority):
    gate = start_module_gate(f'tls = {{ cert = "{authority.server.cert}", key = "{authority.server.key}" }}{AGENTS}')
    verified = f"?sslmode=verify-full&sslrootcert={authority.root}"
    urls = {agent: gate.url(agent).partition("?")[0] + verified for agent in ("app", "backup", "bench")}
    with copy_of_shop(postgres) as plain:
        yield Twins(module_shop, plain, urls)


@pytest.fixture(scope="session")
def pg_program(pg_bin):
    """Finds a client program of the server's own version."""

    def find(name):
        installed.require((pg_bin / name).exists(), name)
        return pg_bin / name

    return find
