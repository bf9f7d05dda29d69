"""The tutorial's and the guides' commands, taken from their Markdown."""

from contextlib import closing

import pytest
from support.database import OWNER
from support.guides import Reader
from support.proxies import Filter


def test_the_tutorial(tmp_path, pg_bin, shop):
    shop.run("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    with Reader(tmp_path, pg_bin, SQLGATE_UPSTREAM=shop.url) as reader:
        assert reader.follow("docs/tutorial.md") > 10
    assert shop.value("SELECT count(*) FROM order_items") == 600


@pytest.mark.parametrize("page", ["mcp", "claims", "migrations", "undo"])
def test_a_guide(tmp_path, pg_bin, shop, page):
    with Reader(tmp_path, pg_bin, SQLGATE_UPSTREAM=shop.url) as reader:
        assert reader.follow(f"docs/{page}.md") > 2


def test_the_hosted_guide_behind_a_relay_like_neons(tmp_path, pg_bin, shop):
    """Its owner may create roles, and is no superuser."""
    shop.run(f"CREATE ROLE hosted_owner LOGIN CREATEROLE IN ROLE {OWNER}", admin=True)
    with closing(Filter(shop.server.port, "neon", records=False)) as relay:
        at = f"127.0.0.1:{relay.port}/{shop.name}"
        with Reader(tmp_path, pg_bin, AT=at, SQLGATE_UPSTREAM=f"postgresql://hosted_owner@{at}") as reader:
            assert reader.follow("docs/hosted.md") > 5
