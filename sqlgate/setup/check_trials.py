"""Has Postgres try each of the policy's checks, since only it can tell whether their types and functions fit."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from sqlgate.catalog.model import Catalog
from sqlgate.integrity.checks import failing_query, search_path, tables_under
from sqlgate.policy.claims import MARK, named_in
from sqlgate.policy.model import Policy
from sqlgate.wire.conninfo import Upstream
from sqlgate.wire.link import UpstreamError
from sqlgate.wire.own_connection import OwnConnection

_SET_PATH = "SELECT pg_catalog.set_config('search_path', $1, false)"


def checks_in_error(policy: Policy, catalog: Catalog, upstream: Upstream) -> list[str]:
    """For `policy check`. The policy must fit the schema."""

    async def collected() -> list[str]:
        with contextlib.closing(OwnConnection(upstream, {})) as connection:
            return [problem async for problem in _problems(policy, catalog, connection)]

    return list(dict.fromkeys(asyncio.run(collected())))


async def _problems(policy: Policy, catalog: Catalog, connection: OwnConnection) -> AsyncIterator[str]:
    for name, agent in policy.agents.items():
        for pattern, condition in agent.checks.items():
            for table in tables_under(catalog, pattern):
                sql = failing_query(table, condition)
                for claim in named_in(condition):
                    sql = sql.replace(f"'{MARK}{claim}'", "NULL")
                try:
                    await connection.fetch(_SET_PATH, search_path(catalog, table))
                    await connection.fetch(sql, "[]")
                except UpstreamError as error:
                    if not error.server_message:
                        raise
                    yield f"agents.{name}.checks.{pattern}: {error.server_message}"
