"""The `sqlgate` command. A subcommand's module is imported only when it runs."""

import importlib
import os
import sys
from typing import Any

import click

from sqlgate.cli.common import printable, remember_config
from sqlgate.errors import SqlgateError

# name: (module under sqlgate, attribute, one line of help), in the order of --help
COMMANDS = {
    "demo": ("cli.demo", "demo", "Watch the gate at work on a throwaway database."),
    "init": ("cli.init", "init", "Write a read-only starter policy from the live schema."),
    "grants": ("cli.grants", "grants", "Print SQL for a role that matches the policy."),
    "scan": ("cli.scan", "scan", "Find columns with personal data or secrets, and print masks."),
    "serve": ("cli.serve", "serve", "Run the gate."),
    "doctor": ("cli.doctor", "doctor", "Try the whole path, and say what to fix."),
    "agent": ("cli.agent", "agent", "Mint and revoke credentials; freeze agents."),
    "mcp": ("cli.mcp", "mcp", "Serve an agent's tools over MCP."),
    "check": ("cli.check", "check", "Judge a statement without running it."),
    "threshold": ("cli.limits", "threshold", "List and change limits per transaction or result."),
    "budget": ("cli.limits", "budget", "List and change limits per rolling window."),
    "review": ("cli.review", "review", "List, approve and reject held changes."),
    "token": ("cli.token", "token", "Let an agent exceed a threshold once."),
    "ledger": ("cli.ledger", "ledger", "Read and verify the record of decisions."),
    "undo": ("cli.undo", "undo", "Put back the rows that a transaction, or an agent, changed."),
    "policy": ("cli.policy", "policy", "Check a policy against the schema, or learn one from traffic."),
    "replay": ("cli.replay", "replay", "Play the ledger back: as a story, under a policy, or on a copy."),
    "console": ("cli.console", "console", "Run the web console; mint operators' keys."),
}

_KILLED_BY_SIGPIPE = 141  # as a shell reports it; 0 could pass for a verdict, and 1 means a finding


class CouldNotRun(click.ClickException):
    exit_code = 2

    def __init__(self, message: str) -> None:
        super().__init__("\n".join(map(printable, message.split("\n"))))


class LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module, attribute, _ = COMMANDS[cmd_name]
        command: click.Command = getattr(importlib.import_module(f"sqlgate.{module}"), attribute)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, _, summary) in COMMANDS.items()])

    def invoke(self, ctx: click.Context) -> Any:
        try:
            try:
                return super().invoke(ctx)
            finally:
                sys.stdout.flush()
        except BrokenPipeError:
            # Python flushes once more as it exits.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            ctx.exit(_KILLED_BY_SIGPIPE)
        except SqlgateError as error:
            raise CouldNotRun(str(error)) from None
        except OSError as error:
            cause = error.strerror or str(error) or type(error).__name__
            raise CouldNotRun(f"{error.filename}: {cause}" if error.filename else cause) from None


@click.group(cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@remember_config
@click.version_option(package_name="sqlgate", message="sqlgate %(version)s")
def main() -> None:
    """A firewall between an AI agent and Postgres.

    Exit codes: 0 fine, 1 a finding, 2 could not run.
    """
