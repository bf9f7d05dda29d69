"""Refuses a pooler that lets clients share a server session, and with it the gate's settings."""

import contextlib
import re
from collections.abc import Awaitable, Callable
from typing import Final

from sqlgate.errors import SqlgateError
from sqlgate.wire import startup
from sqlgate.wire.conninfo import Upstream
from sqlgate.wire.link import ServerLink, UpstreamError
from sqlgate.wire.startup import literal

Connect = Callable[[], Awaitable[ServerLink]]

_ROUNDS: Final = 3  # in a busy pool, a client can get the same backend again by chance
_MARK: Final = "sqlgate.left_behind"
_NOT_IN_STATEMENT_MODE: Final = "08P01"
# The end of a provider's host names, and its way round the pooler.
_PROVIDERS: Final = {
    ".supabase.com": "Supabase's session pooler, which is the same URL with port 5432, or its direct connection",
    ".supabase.co": "Supabase's direct connection, which is the same URL with port 5432",
    ".postgres.database.azure.com": "Azure's direct connection, which is the same URL with port 5432",
    ".psdb.cloud": "PlanetScale's direct connection, which is the same URL with port 5432",
    ".db.ondigitalocean.com": "the cluster's own port and database in place of the pool's, or a pool in session mode",
}


class UnfitPooler(SqlgateError):
    pass


async def backend_of(link: ServerLink) -> int:
    ((pid,),) = await link.fetch_soon("SELECT pg_catalog.pg_backend_pid()")
    return int.from_bytes(pid or b"")


async def require_own_backend(link: ServerLink, connect: Connect, upstream: Upstream) -> None:
    """Comes before any SET, which in a shared backend would land on other applications."""
    with contextlib.closing(await connect()) as other:
        if await _share_backends(link, other):
            raise shares_backends(upstream)


def shares_backends(upstream: Upstream) -> UnfitPooler:
    return UnfitPooler(
        f"{upstream.describe()} is a pooler in transaction or statement mode, where a session "
        f"would lose the settings that keep it read-only. Use {way_round(upstream)}"
    )


async def require_reset(connect: Connect, upstream: Upstream) -> None:
    with contextlib.closing(await connect()) as leaving:
        await leaving.fetch_soon(f"SELECT pg_catalog.set_config('{_MARK}', 'on', false)")
    with contextlib.closing(await connect()) as following:
        ((mark,),) = await following.fetch_soon(f"SELECT pg_catalog.current_setting('{_MARK}', true)")
        if mark:
            await following.fetch_soon(f"RESET {_MARK}")
            raise UnfitPooler(
                f"the pooler at {upstream.describe()} hands one client's settings and temporary tables to the "
                "next. Have it run DISCARD ALL between clients (server_reset_query, in PgBouncer)"
            )


async def require_options(link: ServerLink, upstream: Upstream) -> None:
    """The owner's may choose a role, and a session must not fall back to a more powerful one."""
    wanted: dict[str, str] = {}
    with contextlib.suppress(ValueError):  # the rest is for the proxy itself
        wanted.update(startup.split_options(upstream.options))
    for name, value in wanted.items():
        tried = (f"pg_catalog.set_config({literal(name)}, {given}, true)" for given in ("NULL", literal(value)))
        ((after_reset, as_given),) = await link.fetch_soon(f"SELECT {', '.join(tried)}")
        if after_reset != as_given:
            raise UnfitPooler(
                f"the pooler at {upstream.describe()} drops {name} from the connection string's options. "
                f"Take it out, and use ALTER ROLE ... SET {name}"
            )


async def _share_backends(link: ServerLink, other: ServerLink) -> bool:
    own = await backend_of(link)
    for _ in range(_ROUNDS):
        try:
            await other.fetch_soon("BEGIN")  # it now holds a backend: in transaction mode, the one just given back
        except UpstreamError as error:
            if error.sqlstate == _NOT_IN_STATEMENT_MODE and "transaction" in error.server_message:
                return True
            raise
        is_shared = await backend_of(other) == own or await backend_of(link) != own
        await other.fetch_soon("ROLLBACK")
        if is_shared:
            return True
    return False


def way_round(upstream: Upstream) -> str:
    host = upstream.addresses[0].host
    if host.endswith(".neon.tech") and (direct := re.sub(r"-pooler(?=\.)", "", host, count=1)) != host:
        return f"Neon's direct connection, which is the same URL with the host {direct}"
    named = (way for ending, way in _PROVIDERS.items() if host.endswith(ending))
    return next(
        named,
        "the database's direct URL, or a pooler in session mode (PgBouncer: pool_mode = session; "
        "Supabase: port 5432; Neon: the host without -pooler)",
    )
