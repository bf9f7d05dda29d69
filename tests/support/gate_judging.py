"""Gate 1 on its own, over a real database's catalog."""

from pathlib import Path

from sqlgate.admission.judge import Judge
from sqlgate.admission.permissions import Permissions
from sqlgate.catalog import queries
from sqlgate.catalog.document import Document
from sqlgate.catalog.model import Catalog
from sqlgate.catalog.reader import read_catalog
from sqlgate.policy import file
from sqlgate.wire.conninfo import Upstream


def agent_of(rules):
    """Unless the rules say otherwise it keeps no rows, so that a write returns only what the agent would see."""
    rules = rules if "undo" in rules else f'undo.keep = "off"\n{rules}'
    text = f'upstream = "postgresql://shop@localhost/shop"\n[agents.a]\n{rules}'
    return file.parse(text.encode(), Path("sqlgate.toml")).policy.agents["a"]


def catalog_of(shop, connection=None):
    """With a connection, as that session sees it: its temporary tables too."""
    catalog = read_catalog(Upstream.parse(shop.url))
    if connection is None:
        return catalog
    with connection.transaction(force_rollback=True):
        connection.execute("SET LOCAL search_path = pg_catalog, pg_temp")
        return Catalog(catalog.built_in, Document.decode(connection.execute(queries.DEFINED).fetchone()[0]))


def judge_of(shop, rules, path="public", connection=None):
    return Judge(Permissions(agent_of(rules), catalog_of(shop, connection)), path)


def sent(judge, sql):
    """The text for the server. Raises the refusal, if there is one."""
    text = sql.encode()
    admission = judge.known(text) or judge.admit(text)
    if admission.refusal:
        raise admission.refusal
    return (admission.rewrite.apply(text) if admission.rewrite else text).decode()


def rule_against(judge, sql):
    refusal = judge.admit(sql.encode()).refusal
    return refusal and refusal.rule
