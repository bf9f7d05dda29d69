"""A firewall between an AI agent and Postgres."""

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
