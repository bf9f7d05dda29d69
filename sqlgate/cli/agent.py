"""`sqlgate agent`: credentials and freezes."""

import json
import sys
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import click

from sqlgate.cli import mcp
from sqlgate.cli.common import (
    claim_option,
    config_option,
    json_option,
    note,
    parsed_by,
    print_rows,
    printable,
    remember_config,
)
from sqlgate.errors import SqlgateError
from sqlgate.ledger import reserve
from sqlgate.ledger.operator import record_action
from sqlgate.policy import units
from sqlgate.policy.fields import unknown
from sqlgate.policy.file import load, without_agents
from sqlgate.policy.model import Policy
from sqlgate.store.store import Credential, Store
from sqlgate.trust import credentials, freezing, injection, webhook
from sqlgate.trust.minting import narrowed_tables

_MOST_RECORDED = 1000  # ids in one record


@click.group()
@remember_config
def agent() -> None:
    """Mint and revoke credentials; freeze agents."""


def _credential_options(command: Callable[..., None]) -> Callable[..., None]:
    """The arguments of `_mint`."""
    options = (
        click.argument("name"),
        click.option(
            "--ttl",
            metavar="DURATION",
            callback=parsed_by(units.parse_duration),
            help="Expire after this long, such as 1h.  [default: never]",
        ),
        click.option("--host", metavar="HOST[:PORT]", help="Where the agent reaches the gate.  [default: listen]"),
        click.option("--read-only", is_flag=True, help="Allow no change, whatever the policy does."),
        click.option("--table", "tables", metavar="TABLE", multiple=True, help="Only this table. Repeatable."),
        claim_option("A claim that the policy lists for the agent."),
        config_option,
    )
    for option in reversed(options):
        command = option(command)
    return command


@agent.command()
@_credential_options
def url(**options: Any) -> None:
    """Mint a credential and print its connection URL.

    The password is shown only this once. Earlier credentials stay valid.
    """
    click.echo(_mint(**options))


@agent.command("mcp-config")
@_credential_options
def mcp_config(**options: Any) -> None:
    """Mint a credential and print the JSON that an MCP client needs.

    Claude Code, Claude Desktop and Cursor all take it.
    """
    # A desktop application has no shell's PATH. With -P, its working directory cannot supply modules.
    server = {
        "command": sys.executable,
        "args": ["-P", "-m", "sqlgate", "mcp"],
        "env": {mcp.URL_VARIABLE: _mint(**options)},
    }
    click.echo(json.dumps({"mcpServers": {"sqlgate": server}}, indent=2))
    note("Add this to .mcp.json (Claude Code), claude_desktop_config.json (Claude Desktop) or .cursor/mcp.json.")
    note("It holds the agent's password: keep it out of version control.")
    if not mcp.has_extra():
        note(mcp.NEEDS_EXTRA)


def _mint(
    name: str,
    ttl: float | None,
    host: str | None,
    read_only: bool,
    tables: tuple[str, ...],
    claims: dict[str, str],
    config: Path,
) -> str:
    policy = load(config).policy
    checked, address = credentials.checked_claims(policy, name, claims), credentials.gate_address(policy, host)
    names = narrowed_tables(policy, name, tables)
    with Store(policy) as store:
        minted = credentials.mint(store, name, checked, ttl, read_only=read_only, tables=names)
        if name in store.frozen():
            note(f"{name} is frozen: this credential will work after `sqlgate agent unfreeze`.")
    record_action(
        policy.state_dir,
        "agent url",
        name,
        credential=minted.credential.id,
        expires=_timestamp(minted.credential.expires),
        read_only=read_only,
        tables=names,
        **({"claims": claims} if claims else {}),
    )
    return minted.url(policy, address)


@agent.command("list")
@json_option
@config_option
def list_agents(as_json: bool, config: Path) -> None:
    """List agents and their credentials."""
    policy = load(config).policy
    with Store(policy) as store:
        print_rows(_rows(policy, store, time.time()), as_json)


@agent.command()
@click.argument("name")
@click.option("--id", "credential_id", metavar="ID", help="Only this credential, as `agent list` shows it.")
@config_option
def revoke(name: str, credential_id: str | None, config: Path) -> None:
    """Revoke an agent's credentials, ending their connections."""
    policy = without_agents(config)
    with reserve.borrowed(policy.state_dir), Store(policy) as store:
        _require_known(name, config, store, credential_id)
        revoked = store.revoke(name, credential_id)
        freezing.record_done(
            policy.state_dir, "agent revoke", name, credentials=revoked[:_MOST_RECORDED], count=len(revoked)
        )
    click.echo(printable(f"Revoked {len(revoked)} of {name}'s credentials."))


@agent.command()
@click.argument("name")
@config_option
def freeze(name: str, config: Path) -> None:
    """End an agent's connections and refuse its logins."""
    policy = without_agents(config)
    with reserve.borrowed(policy.state_dir), Store(policy) as store:
        _require_known(name, config, store)
        try:
            freezing.freeze(store, policy.state_dir, name)
            click.echo(printable(f"{name} is frozen."))
        finally:
            if name in store.frozen():
                _announce_freeze(policy, store, name)


@agent.command()
@click.argument("name")
@config_option
def unfreeze(name: str, config: Path) -> None:
    """Let a frozen agent log in again."""
    policy = without_agents(config)
    with Store(policy) as store:
        _require_known(name, config, store)
        freezing.unfreeze(store, policy.state_dir, name)
    click.echo(printable(f"{name} is not frozen."))


@agent.command("allow-writes")
@click.argument("name")
@click.option("--id", "credential_id", metavar="ID", help="Only this credential, as `agent list` shows it.")
@config_option
def allow_writes(name: str, credential_id: str | None, config: Path) -> None:
    """Let credentials write again that became read-only by reading an injected instruction."""
    policy = without_agents(config)
    with Store(policy) as store:
        _require_known(name, config, store, credential_id)
        lifted = injection.allow_writes(store, policy.state_dir, name, credential_id)
    click.echo(printable(f"Lifted the restriction on {len(lifted)} of {name}'s credentials."))


def _announce_freeze(policy: Policy, store: Store, name: str) -> None:
    hook, body = policy.webhook, webhook.payload(policy.console, "freeze", name, "frozen by an operator")
    if hook and not webhook.deliver(hook.url, webhook.secret(hook, store), body, webhook.RETRY_SECONDS[:2]):
        note("The webhook did not take the announcement. The freeze stands.")


def _require_known(name: str, config: Path, store: Store, credential_id: str | None = None) -> None:
    """A misspelt name or id must not look like success. An agent with credentials needs no working policy."""
    known = store.frozen() | store.agents_with_credentials()
    if name not in known and name not in (listed := load(config).policy.agents):
        raise SqlgateError(unknown("agent", name, sorted(known | set(listed))))
    if credential_id is not None and [one.agent for one in store.credentials_by_id([credential_id])] != [name]:
        raise SqlgateError(f"{name} has no credential {credential_id!r}; see `sqlgate agent list`")


def _rows(policy: Policy, store: Store, now: float) -> Iterator[dict[str, Any]]:
    frozen = store.frozen()
    by_agent: dict[str, list[Credential]] = {name: [] for name in (*policy.agents, *sorted(frozen))}
    for credential in store.credentials():
        by_agent.setdefault(credential.agent, []).append(credential)
    for name, held in by_agent.items():
        about = {"agent": name, "in_policy": name in policy.agents, "frozen": name in frozen}
        if not held:
            yield about | dict.fromkeys(
                ("id", "state", "created", "expires", "read_only", "injection", "tables", "claims")
            )
        for credential in held:
            ended = "revoked" if credential.revoked else "expired"
            yield about | {
                "id": credential.id,
                "state": "valid" if credential.valid_at(now) else ended,
                "created": _timestamp(credential.created),
                "expires": _timestamp(credential.expires),
                "read_only": credential.read_only or credential.exposed,
                "injection": credential.exposed,
                "tables": credential.tables,
                "claims": credential.claims,
            }


def _timestamp(seconds: float | None) -> str | None:
    return None if seconds is None else f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%SZ}"
