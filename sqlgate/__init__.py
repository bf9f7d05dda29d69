"""A firewall between an AI agent and Postgres."""

from collections.abc import Mapping, Sequence
from os import PathLike


def mint_token(
    agent: str,
    *,
    operation: str,
    table: str,
    rows: int,
    ttl: str | float = "5m",
    config: str | PathLike[str] = "sqlgate.toml",
) -> str:
    """A single-use token with which `agent` may exceed a threshold, as `sqlgate token mint` prints it.

    `ttl` is a duration such as "90s", or seconds. Raises `sqlgate.errors.SqlgateError`.
    """
    from sqlgate.trust.minting import mint  # so that importing the package stays quick

    return mint(config, agent, operation, table, rows, ttl)


def mint_url(
    agent: str,
    claims: Mapping[str, object] | None = None,
    *,
    ttl: str | float | None = None,
    read_only: bool = False,
    tables: Sequence[str] = (),
    host: str | None = None,
    config: str | PathLike[str] = "sqlgate.toml",
) -> str:
    """The connection URL of a new credential, as `sqlgate agent url` prints it. A running gate accepts it at once.

    `ttl` is a duration such as "1h", or seconds. Raises `sqlgate.errors.SqlgateError`.
    """
    from sqlgate.trust import credentials

    return credentials.mint_url(config, agent, claims or {}, ttl, read_only, tables, host)
