"""Whether the server is one that the gate knows."""

from sqlgate.catalog.model import Catalog
from sqlgate.sql import grammar


def newer_server(catalog: Catalog) -> str | None:
    """A warning, if the server is newer than the grammar that reads the agents' SQL."""
    server = catalog.built_in.version // 10_000
    if server <= grammar.VERSION:
        return None
    return (
        f"the server is PostgreSQL {server}, and sqlgate has the grammar of {grammar.VERSION}. "
        "Newer syntax is refused, and nothing has been tested on this version: upgrade sqlgate"
    )
