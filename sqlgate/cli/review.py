"""`sqlgate review`: the changes that are held for a person."""

import os
import pwd
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
from msgspec import to_builtins

from sqlgate.admission.risk import Risk
from sqlgate.cli.common import config_option, json_option, note, parsed_by, print_rows, printable, remember_config
from sqlgate.errors import SqlgateError
from sqlgate.ledger.rows import timestamp
from sqlgate.policy import units
from sqlgate.policy.file import load, read, rules, without_agents
from sqlgate.policy.model import Policy
from sqlgate.rows.showing import line
from sqlgate.store.grants import Allowance, Grant
from sqlgate.store.store import Store
from sqlgate.trust import approvals, webhook
from sqlgate.trust.request_rows import Shown, caveats, shown_rows

_LISTED_SQL = 80  # characters
_FIRST_ROWS = 100


def _os_user() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        raise click.UsageError("this OS user has no name: give --approver NAME") from None


_request_argument = click.argument("request_id", metavar="ID")
_approver_option = click.option(
    "--approver", metavar="NAME", default=_os_user, help="Who decides.  [default: the OS user]"
)


@click.group()
@remember_config
def review() -> None:
    """List, approve and reject held changes."""


@review.command("list")
@click.option("--all", "everything", is_flag=True, help="Decided and expired requests too.")
@json_option
@config_option
def list_requests(everything: bool, as_json: bool, config: Path) -> None:
    """List the requests that await a decision."""
    with Store(without_agents(config)) as store:
        requests, policy = store.grants.requests(time.time(), decided_too=everything), _current_rules(config)
    rows = [_fields(request, policy) for request in requests]
    for row in () if as_json else rows:
        sql = " ".join(row["sql"].split())
        row.update(delta=_changes(row["delta"]), sql=sql[:_LISTED_SQL] + "..." * (len(sql) > _LISTED_SQL))
    print_rows(rows, as_json, ("id", "agent", "status", "risk", "delta", "sql"))


@review.command()
@_request_argument
@click.option("--all", "everything", is_flag=True, help=f"Whole values, and more than {_FIRST_ROWS} rows of a table.")
@json_option
@config_option
def show(request_id: str, everything: bool, as_json: bool, config: Path) -> None:
    """Show a request's statements, the rows that they would change, and the stated reason."""
    with Store(without_agents(config)) as store:
        request = approvals.request_named(store, request_id)
        row, shown = _fields(request, _current_rules(config)), shown_rows(store, request)
    if as_json:
        print_rows([row | to_builtins(shown or Shown([], {}))], as_json)
        return
    lines = [
        *((key, row[key]) for key in ("id", "agent", "status", "created", "expires")),
        ("decided by", row["decided_by"]),
        ("withdrawn by", row.get("withdrawn_by")),
        ("rejected because", row["rejection_reason"]),
        ("held because", row["why"]),
        ("asked again as", row.get("again")),
        ("risk", Risk(row["risk"], row["risk_factors"])),
        ("needs", row["needs_totp"] and "an approver's TOTP code"),
        *row.get("migration", {}).get("lines", ()),
        *(("would", change) for change in _changes(row["delta"])),
        ("can be undone", row.get("undo")),
        *((f"agent's {key}", row[key] and f"{row[key]} (unverified)") for key in ("reason", "context")),
        *(("for claim", f"{name} = {value}") for name, value in row.get("claims", {}).items()),
        *(("under setting", setting) for setting in row.get("settings", ())),
    ]
    for statement in row["statements"]:
        # Code is approved by its text, so it keeps its lines. The bar keeps one from passing for a label's.
        first, *rest = statement["sql"].replace("\r\n", "\n").split("\n") if "migration" in row else [statement["sql"]]
        lines += [("statement", first), *(("", f"| {text.expandtabs(4)}") for text in rest)]
        lines += [(f"  ${n}", "NULL" if p is None else repr(p)) for n, p in enumerate(statement["parameters"], 1)]
    if more := row["statement_count"] - len(row["statements"]):
        lines.append(("not shown", f"{more} more statements; see `sqlgate ledger show`"))
    for label, text in (*lines, *_row_lines(request, shown, everything)):
        if text:
            click.echo(printable(f"{label:<17}{text}"))


def _row_lines(request: Grant, shown: Shown | None, everything: bool) -> Iterator[tuple[str, str]]:
    if shown:
        listed = shown if everything else shown.first(_FIRST_ROWS)
        yield from (("row", line(row, None) if everything else line(row)) for row in listed.rows)
        for table, rows in listed.left_out.items():
            yield "not shown", f"{rows:,} more rows of {table}" + "; see --all" * (rows > shown.left_out.get(table, 0))
    yield from (("note", caveat) for caveat in caveats(request, shown))


@review.command()
@_request_argument
@_approver_option
@click.option("--code", metavar="CODE", help="The approver's TOTP code, where the policy asks for one.")
@config_option
def approve(request_id: str, approver: str, code: str | None, config: Path) -> None:
    """Let the same statements commit once, on the rows that were shown or fewer."""
    _decide(config, request_id, True, approver, code=code)


@review.command("approve-file")
@click.argument("agent")
@click.argument("files", metavar="FILE...", type=Path, nargs=-1, required=True)
@_approver_option
@click.option("--code", metavar="CODE", help="The approver's TOTP code, where the policy asks for one.")
@click.option(
    "--ttl",
    metavar="DURATION",
    default="7d",
    show_default=True,
    callback=parsed_by(units.parse_duration),
    help="How long the approval stands.",
)
@click.option("--search-path", metavar="PATH", help="The one that the tool will set.  [default: the server's]")
@config_option
def approve_file(
    agent: str,
    files: tuple[Path, ...],
    approver: str,
    code: str | None,
    ttl: float,
    search_path: str | None,
    config: Path,
) -> None:
    """Approve migration files ahead of time. AGENT may then run each of their statements once."""
    from sqlgate.setup.file_approval import request_for_files  # it is slow to import

    policy = load(config).policy
    with Store(policy) as store:
        request = request_for_files(store, policy, agent, files, search_path, ttl)
        try:
            approvals.decide(store, policy.state_dir, request.id, True, approver, policy=policy, code=code)
        except SqlgateError:
            store.grants.supersede(request.id)
            raise
    for label, text in request.about["migration"]["lines"]:
        click.echo(printable(f"{label:<17}{text}"))
    statements, until = request.about["statement_count"], timestamp(int(request.expires * 1e6))
    click.echo(printable(f"{approver} approved {request.id}: {statements} statements, each once, until {until}."))


@review.command()
@_request_argument
@_approver_option
@click.option("--reason", metavar="TEXT", default="", help="Why. The agent is told when it tries again.")
@config_option
def reject(request_id: str, approver: str, reason: str, config: Path) -> None:
    """Refuse the statements, until the decision expires."""
    _decide(config, request_id, False, approver, reason=reason)


@review.command()
@_request_argument
@_approver_option
@config_option
def withdraw(request_id: str, approver: str, config: Path) -> None:
    """Take back an approval that has not been used."""
    policy = without_agents(config)
    with Store(policy) as store:
        request = approvals.withdraw(store, policy.state_dir, request_id, approver)
    click.echo(f"The approval of {request.id} is withdrawn.")


@review.command()
@click.argument("name")
@config_option
def enroll(name: str, config: Path) -> None:
    """Print a new TOTP secret for an approver, replacing any earlier one."""
    policy = without_agents(config)
    with Store(policy) as store:
        click.echo(approvals.enroll(store, policy.state_dir, name))
    note("Add this to an authenticator app. It is shown only this once.")


@review.command()
@click.argument("name")
@config_option
def unenroll(name: str, config: Path) -> None:
    """Delete an approver's TOTP secret."""
    policy = without_agents(config)
    with Store(policy) as store:
        approvals.unenroll(store, policy.state_dir, name)
    click.echo(printable(f"{name} is no longer enrolled."))


@review.command("webhook-secret")
@config_option
def webhook_secret(config: Path) -> None:
    """Print the key that signs the webhook's requests."""
    policy = without_agents(config)
    with Store(policy) as store:
        click.echo(webhook.secret(policy.webhook, store).decode())


def _current_rules(config: Path) -> Policy | None:
    """None if the file is broken, which must block no decision."""
    try:
        return rules(read(config), config, own_rules=False)
    except SqlgateError:
        return None


def _decide(
    config: Path, request_id: str, approved: bool, approver: str, code: str | None = None, reason: str = ""
) -> None:
    site, policy = without_agents(config), _current_rules(config)
    with Store(site) as store:
        request = approvals.decide(
            store, site.state_dir, request_id, approved, approver, policy=policy, code=code, reason=reason
        )
    click.echo(printable(f"{request.decided_by} {'approved' if approved else 'rejected'} {request.id}."))


def _fields(request: Grant, policy: Policy | None) -> dict[str, Any]:
    return {
        "id": request.id,
        "agent": request.agent,
        "status": approvals.status_of(request, time.time()),
        "created": timestamp(int(request.created * 1e6)),
        "expires": timestamp(int(request.expires * 1e6)),
        "decided_by": request.decided_by,
        "delta": request.allowance,
        "sql": "; ".join(statement["sql"] for statement in request.about["statements"]),
        "reason": "",
        "context": "",
        "rejection_reason": "",
        **request.about,
        "needs_totp": approvals.needs_code(request, policy),
    }


def _changes(delta: Allowance) -> list[str]:
    return [f"{op} {rows} in {table}" for table, ops in delta.items() for op, rows in ops.items()]
