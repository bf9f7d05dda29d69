"""`sqlgate grants`."""

from pathlib import Path

import click

from sqlgate.cli.common import config_option, note
from sqlgate.errors import SqlgateError
from sqlgate.integrity.fit import check_fit
from sqlgate.policy.file import load
from sqlgate.policy.names import MAX_NAME_BYTES
from sqlgate.setup.advice import excess_power, unmatched_names
from sqlgate.setup.grants import grants_script
from sqlgate.setup.needs import Needs
from sqlgate.setup.survey import read_survey
from sqlgate.wire.conninfo import Upstream


@click.command()
@click.option("--role", metavar="NAME", default="sqlgate", show_default=True, help="A new or existing role.")
@config_option
def grants(role: str, config: Path) -> None:
    """Print SQL for a least-privilege upstream role that matches the policy. Nothing is run."""
    valid = role.isprintable() and 0 < len(role.encode()) <= MAX_NAME_BYTES
    if not valid or role in ("public", "none") or role.startswith("pg_"):
        raise SqlgateError(f"--role: {role!r} cannot be the name of the gate's role")
    policy = load(config).policy
    catalog, survey = read_survey(Upstream.parse(policy.upstream, policy.password_command), role)
    if "SUPERUSER" in survey.attributes:
        raise SqlgateError(f'"{role}" is a superuser, which no grant limits: name another with --role')
    check_fit(policy, catalog)
    needs = Needs(policy, catalog)
    click.echo(grants_script(needs, survey))
    for warning in filter(None, [*unmatched_names(policy, catalog), excess_power(needs, survey)]):
        note(f"Warning: {warning}")
