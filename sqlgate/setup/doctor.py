"""Tries the whole path, from an agent's login to a rolled-back write, and says what to fix.

The write matches no row, in a table with no rule and no statement trigger, and is rolled back as well. Each statement
is judged first, so that the agent's record gains no refusal.
"""

import contextlib
import os
import socket
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Final, Literal, NamedTuple
from urllib.parse import quote

from sqlgate.admission.judge import Judge
from sqlgate.admission.permissions import Permissions
from sqlgate.catalog.model import Catalog, Relation
from sqlgate.catalog.reader import CatalogReader
from sqlgate.errors import SqlgateError
from sqlgate.integrity.fit import check_fit
from sqlgate.ledger.operator import record_action
from sqlgate.policy.file import LoadedPolicy
from sqlgate.policy.model import Agent, Policy
from sqlgate.server import serving
from sqlgate.setup.advice import excess_power, settings_without_effect, upstream_advice
from sqlgate.setup.grants import bypass_of_row_security, grants_to_read
from sqlgate.setup.needs import Needs, agents_by_role
from sqlgate.setup.preview import previews
from sqlgate.setup.survey import Survey, survey_with, tables_of
from sqlgate.setup.unreadable import row_secured_tables, unreadable_tables
from sqlgate.setup.versions import newer_server
from sqlgate.sql.grammar import quote_name
from sqlgate.store.store import Store
from sqlgate.trust.credentials import Minted, mint
from sqlgate.trust.history import AgentHistory
from sqlgate.wire.conninfo import Upstream
from sqlgate.wire.link import ServerLink, UpstreamError
from sqlgate.wire.upstream import connect

_CREDENTIAL_SECONDS: Final = 120
_SESSION: Final = {"application_name": "sqlgate doctor", "lock_timeout": "2s", "statement_timeout": "8s"}
_MOST_TRIED: Final = 50  # statements that are judged, in search of one that is allowed
_MOST_SHOWN: Final = 5
_SAFE_TO_WRITE: Final = """SELECT oid::text FROM pg_class c WHERE relkind IN ('r', 'p') AND NOT relhasrules
    AND NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = c.oid AND tgtype & 1 = 0)"""
# By SQLSTATE, or else by its class.
_UPSTREAM_FIXES: Final = {
    "28P01": "Correct the password in `upstream`, PGPASSWORD, the password file or `password_command`.",
    "28": "Check the role's name, and that pg_hba.conf or the provider's allowlist admits this host.",
    "3D": "Correct the database's name in `upstream`.",
    "53": "Free a connection slot, or raise the limit of the server, the role or the pool.",
    "08": "Check the host, port and sslmode in `upstream`, and any firewall on the way.",
}
_AGENT_FIXES: Final = {
    "28P01": "The gate that is listening has another store: run this with its policy file and state folder.",
    "42501": "Give the upstream role what `sqlgate grants` prints.",
    "25006": "The database is read-only: point `upstream` at the primary.",
    "55P03": "Another session holds a lock on the table: try again.",
    "53": "Free a connection slot, or wait for the agent's budget.",
}


class Finding(NamedTuple):
    check: str
    status: Literal["ok", "skipped", "warning", "failed"]
    detail: str
    fix: str = ""
    agent: str = ""


class Database(NamedTuple):
    name: str
    catalog: Catalog
    survey: Survey
    safe_to_write: set[int]
    roles: dict[str, Survey]
    """Of each `database_role`."""


async def examine(loaded: LoadedPolicy, agents: list[str], claims: Mapping[str, str]) -> AsyncIterator[Finding]:
    """Stops at the first failure that makes the rest pointless."""
    policy, check = loaded.policy, "upstream"
    try:
        database, way = await _read(policy)
        yield Finding(check, "ok", way)
        check = "policy"
        if problem := policy.exposure_problem():
            raise SqlgateError(problem)
        check_fit(policy, database.catalog)
        yield Finding(check, "ok", "it fits the schema")
        for finding in _advice(policy, database):
            yield finding
        check = "state"
        yield _check_state(policy)
        check = "gate"
        async with contextlib.AsyncExitStack() as stack:
            if _is_listening(policy):
                yield Finding(check, "ok", f"listening on {policy.listen}")
            else:
                detail = f"nothing listens on {policy.listen}, so a temporary gate is tried"
                yield Finding(check, "warning", detail, "Start it with `sqlgate serve`.")
                policy = await stack.enter_async_context(serving.trial(loaded))
            store = stack.enter_context(Store(policy))
            for agent in agents:
                async for finding in _try_agent(policy, store, database, agent, claims):
                    yield finding._replace(agent=agent)
    except SqlgateError as error:
        yield Finding(check, "failed", str(error), _fix(error, _UPSTREAM_FIXES))


def _fix(error: SqlgateError, fixes: dict[str, str]) -> str:
    """Any other error says what to do itself."""
    sqlstate = error.sqlstate if isinstance(error, UpstreamError) else ""
    return fixes.get(sqlstate) or fixes.get(sqlstate[:2], "")


async def _read(policy: Policy) -> tuple[Database, str]:
    upstream = Upstream.parse(policy.upstream, policy.password_command)
    with contextlib.closing(CatalogReader(upstream)) as reader:
        catalog, connection = await reader.refresh(), reader.connection
        safe = {int(oid or 0) for (oid,) in await connection.fetch(_SAFE_TO_WRITE)}
        server = f"PostgreSQL {catalog.built_in.version // 10_000}{', a standby' * connection.is_standby}"
        way = f"{upstream.describe()} is {server}; settings go {connection.logins.delivery.value}"
        roles = {role: await survey_with(reader, role) for role in agents_by_role(policy) if role}
        return Database(upstream.dbname, catalog, await survey_with(reader), safe, roles), way


def _advice(policy: Policy, database: Database) -> Iterator[Finding]:
    catalog, survey = database.catalog, database.survey
    if warning := newer_server(catalog):
        yield Finding("version", "warning", warning)
    for warning in settings_without_effect(policy, catalog):
        yield Finding("policy", "warning", warning)
    for role, agents in agents_by_role(policy).items():
        its = database.roles[role] if role else survey
        needs = Needs(policy, catalog, agents)
        if not its.exists:
            yield Finding("role", "failed", f'the database_role "{role}" does not exist', _AGENT_FIXES["42501"])
        elif detail := _lacking(needs, its):
            yield Finding("role", "failed", detail, _AGENT_FIXES["42501"])
        if role and (excess := excess_power(needs, its)):
            yield Finding("role", "warning", excess)
    yield from _check_kept_rows(policy, catalog, survey)
    if warning := upstream_advice(policy, catalog, survey):
        yield Finding("role", "warning", warning)


def _lacking(needs: Needs, survey: Survey) -> str | None:
    lacking = [
        f"{'/'.join(sorted(missing))} on {needs.catalog.relations[oid].full_name}"
        for oid, needed in needs.relations.items()
        if (missing := needed - survey.privileges.get(oid, needed))
    ]
    return f'the policy needs what "{survey.role}" lacks: {_some(lacking)}' if lacking else None


def _check_kept_rows(policy: Policy, catalog: Catalog, login: Survey) -> Iterator[Finding]:
    """Changed rows are read as the role that the gate logs in as, whichever role changed them."""
    agents = policy.agents.values()
    unreadable = [(agent, table) for agent in agents for table in unreadable_tables(agent, catalog, login)]
    if unreadable:
        fix = f"As the owner, run: {grants_to_read(_each_once(unreadable), login)}"
        yield _not_kept(f'"{login.role}" may not read', unreadable, fix)
    if secured := [(agent, table) for agent in agents for table in row_secured_tables(agent, catalog, login)]:
        fix = f"As a superuser, run: {bypass_of_row_security(login)}"
        if not all(agent.database_role for agent in agents):
            fix = f"First give every agent a `database_role`, or it would bypass row security too. {fix}"
        yield _not_kept(f'row security applies to "{login.role}" on', secured, fix)


def _each_once(changed: list[tuple[Agent, Relation]]) -> list[Relation]:
    return list({table.oid: table for _, table in changed}.values())


def _not_kept(cause: str, changed: list[tuple[Agent, Relation]], fix: str) -> Finding:
    names = _some([table.full_name for table in _each_once(changed)])
    is_required = any(agent.undo.required for agent, _ in changed)
    outcome = "`undo.required` rolls those changes back" if is_required else "they cannot be undone, checked or shown"
    detail = f"{cause} {names}, so the rows that agents change there are not kept, and {outcome}"
    return Finding("rows", "failed" if is_required else "warning", detail, fix)


def _some(items: list[str]) -> str:
    return ", ".join(items[:_MOST_SHOWN]) + f" and {len(items) - _MOST_SHOWN} more" * (len(items) > _MOST_SHOWN)


def _check_state(policy: Policy) -> Finding:
    folder = policy.state_dir.absolute()
    nearest = next(path for path in (folder, *folder.parents) if os.access(path, os.F_OK))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise SqlgateError(f"cannot write in {nearest}: run this as the gate's user, or change `state_dir`")
    if policy.store or nearest == folder:  # if there is none yet, looking should not create one
        Store(policy).close()
    return Finding("state", "ok", f"{folder} can be written")


def _address(policy: Policy) -> tuple[str, int]:
    host, port = policy.address
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port


def _is_listening(policy: Policy) -> bool:
    try:
        socket.create_connection(_address(policy), timeout=5).close()
    except OSError:
        return False
    return True


async def _try_agent(
    policy: Policy, store: Store, database: Database, agent: str, given: Mapping[str, str]
) -> AsyncIterator[Finding]:
    if agent in store.frozen():
        yield Finding("login", "warning", "the agent is frozen", "`sqlgate agent unfreeze` lets it in again.")
        return
    claims = {name: value for name, value in given.items() if name in policy.agent(agent).claims}
    if missing := [name for name in policy.agent(agent).claims if name not in claims]:
        yield Finding("login", "skipped", "the agent needs claims", f"Give --claim {missing[0]}=VALUE to try it.")
        return
    judge = Judge(Permissions(policy.agent(agent), database.catalog), "public")
    with _credential(policy, store, agent, claims) as minted:
        host, port = _address(policy)
        url = f"postgresql://{quote(minted.user, safe='')}:{minted.password}@/{quote(database.name, safe='')}"
        options = f"host={host}&port={port}&sslmode={'require' if policy.tls else 'disable'}"
        try:
            link = await connect(Upstream.parse(f"{url}?{options}", use_environment=False), _SESSION)
        except UpstreamError as error:
            yield _failed("login", error)
            return
        with contextlib.closing(link):
            yield Finding("login", "ok", "with a credential that is revoked afterwards")
            history = AgentHistory(store, agent)
            for check, statements in (("read", _reads), ("write", _writes)):
                tried = zip(statements(judge.permissions, database), range(_MOST_TRIED), strict=False)
                allowed = (sql for sql, _ in tried if next(previews(judge, sql.encode(), history)).verdict == "allowed")
                yield await _try(link, check, next(allowed, None))


@contextlib.contextmanager
def _credential(policy: Policy, store: Store, agent: str, claims: Mapping[str, str]) -> Iterator[Minted]:
    minted = mint(store, agent, claims, _CREDENTIAL_SECONDS)
    try:
        record_action(policy.state_dir, "doctor", agent, credential=minted.credential.id)
        yield minted
    finally:
        store.revoke(agent, minted.credential.id)


def _name(table: Relation) -> str:
    return quote_name(table.schema, table.name)


def _reads(permissions: Permissions, database: Database) -> Iterator[str]:
    readable = [table for table in tables_of(database.catalog) if "select" in permissions.on(table)]
    for table in sorted(readable, key=lambda table: table.kind != "r"):
        yield f"SELECT FROM {_name(table)} LIMIT {int(table.kind == 'r')}"  # a view's first row can take any time


def _writes(permissions: Permissions, database: Database) -> Iterator[str]:
    tables = [table for table in tables_of(database.catalog) if table.oid in database.safe_to_write]
    for table in (table for table in tables if "insert" in permissions.on(table)):
        yield f"INSERT INTO {_name(table)} SELECT WHERE false"
    for table in (table for table in tables if "update" in permissions.on(table)):
        for column in sorted(permissions.updatable.get(table.oid, table.column_names))[:2]:
            yield f"UPDATE {_name(table)} SET {quote_name(column)} = DEFAULT WHERE false"
    for table in (table for table in tables if "delete" in permissions.on(table)):
        yield f"DELETE FROM {_name(table)} WHERE false"


async def _try(link: ServerLink, check: str, sql: str | None) -> Finding:
    if sql is None:
        return Finding(check, "skipped", f"the policy allows no {check} that is safe to try")
    try:
        for statement in ("BEGIN", sql, "ROLLBACK") if check == "write" else (sql,):
            await link.fetch_soon(statement)
    except UpstreamError as error:
        return _failed(check, error, f"{sql}: ")
    return Finding(check, "ok", sql + ", rolled back" * (check == "write"))


def _failed(check: str, error: UpstreamError, about: str = "") -> Finding:
    fix = _fix(error, _AGENT_FIXES) or "The gate's log and `sqlgate ledger show` have the cause."
    return Finding(check, "failed", f"{about}{error.server_message or error}", fix)
