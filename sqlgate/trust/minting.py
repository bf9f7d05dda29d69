"""What an operator hands out for one task, checked against the policy and the live schema."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from os import PathLike
from pathlib import Path
from typing import Final

from sqlgate.admission import tables
from sqlgate.admission.permissions import ROW_CHANGES, Permissions
from sqlgate.catalog.model import Catalog, Relation
from sqlgate.catalog.reader import read_catalog
from sqlgate.errors import SqlgateError
from sqlgate.integrity.delta import Table
from sqlgate.ledger.operator import record_action
from sqlgate.policy import units
from sqlgate.policy.fields import unknown
from sqlgate.policy.file import load
from sqlgate.policy.model import Policy
from sqlgate.policy.names import NamePattern
from sqlgate.policy.scope import Principal
from sqlgate.sql.facts import Name
from sqlgate.store.grants import Allowance
from sqlgate.store.store import Store
from sqlgate.trust import tokens
from sqlgate.trust.forgiving import forgive_waste
from sqlgate.wire.conninfo import Upstream

OPERATIONS: Final = ("select", *ROW_CHANGES)


def mint(config: str | PathLike[str], agent: str, operation: str, table: str, rows: int | str, ttl: str | float) -> str:
    if (operation := operation.strip().lower()) not in OPERATIONS:
        raise SqlgateError(unknown("operation", operation, OPERATIONS))
    try:
        most = units.parse_count(rows)
        lasts = seconds_of(ttl)
    except ValueError as error:
        raise SqlgateError(f"cannot mint a token: {error}") from None
    if not most:
        raise SqlgateError("a token needs at least 1 row")
    policy = load(Path(config)).policy
    permissions = Permissions(policy.agent(agent), _catalog(policy))
    _, relation = _table(permissions.catalog, table)
    if operation not in permissions.on(relation):
        raise SqlgateError(f"the policy does not let {agent} {operation} on {relation.full_name}: no token can")
    if operation != "select":
        *_, relation = tables.written(permissions, relation)
    allowance: Allowance = {Table.of(relation, permissions.catalog).shown_as: {operation: most}}
    with Store(policy) as store:
        grant, token = tokens.issue(store, agent, allowance, lasts)
        forgive_waste(store, agent, allowance)
    record_action(policy.state_dir, "token mint", agent, grant=grant.id, allowance=allowance, seconds=lasts)
    return token


def seconds_of(ttl: str | float) -> float:
    return units.parse_duration(ttl if isinstance(ttl, str) else f"{ttl * 1000:.0f}ms")


def narrowed_tables(policy: Policy, agent: str, given: Sequence[str]) -> list[str]:
    """The names for a credential that is limited to these tables, all of which the agent must have."""
    if not given:
        return []
    rules, catalog = policy.agent(agent), _catalog(policy)
    found = {str(name): relation for name, relation in (_table(catalog, text) for text in given)}
    whole = Permissions(rules, catalog)
    narrowed = Permissions(Principal(agent, tables=tuple(found)).narrow(rules), catalog)
    for name, relation in found.items():
        if not whole.on(relation):
            raise SqlgateError(f"the policy gives {agent} nothing on {name}, and a credential cannot widen it")
        if not narrowed.on(relation):
            raise SqlgateError(f"{name} is a partition: name the table that the policy lists")
    return list(found)


def _catalog(policy: Policy) -> Catalog:
    """In a thread, since an orchestrator's own may be running an event loop."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(read_catalog, Upstream.parse(policy.upstream, policy.password_command)).result()


def _table(catalog: Catalog, text: str) -> tuple[NamePattern, Relation]:
    try:
        name = NamePattern.parse(text)
    except ValueError as error:
        raise SqlgateError(str(error)) from None
    if name.is_glob:
        raise SqlgateError(f"name one table, not the glob {name}")
    relation = catalog.relation(Name(name.schema, name.name))
    if relation is None or relation.is_system or relation.kind not in "rpvmf":
        raise SqlgateError(f"the database has no table or view {name}")
    return name, relation
