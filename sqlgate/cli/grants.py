"""`sqlgate grants`."""

import contextlib
from pathlib import Path

import click

from sqlgate.cli.common import config_option, note
from sqlgate.errors import SqlgateError
from sqlgate.integrity.fit import check_fit
from sqlgate.policy.file import load
from sqlgate.policy.identity import role_name
from sqlgate.setup.advice import excess_power, unmatched_names
from sqlgate.setup.grants import AgentRole, grants_script
from sqlgate.setup.needs import Needs, agents_by_role
from sqlgate.setup.survey import read_surveys
from sqlgate.wire.conninfo import Upstream


@click.command()
@click.option("--role", metavar="NAME", default="sqlgate", show_default=True, help="A new or existing role.")
@click.option("--per-agent", is_flag=True, help="Also propose a role for each agent that has no `database_role`.")
@config_option
def grants(role: str, per_agent: bool, config: Path) -> None:
    """Print SQL for least-privilege roles that match the policy: the gate's own, and each `database_role`.

    Nothing is run.
    """
    try:
        role_name(role)
    except ValueError:
        raise SqlgateError(f"--role: {role!r} cannot be the name of the gate's role") from None
    policy = load(config).policy
    in_policy = agents_by_role(policy)
    users = {name: agents for name, agents in in_policy.items() if name and name != role}
    for agent in in_policy.get(None, []) if per_agent else ():
        users[_proposed(role, agent, {*users})] = [agent]
    catalog, surveys = read_surveys(Upstream.parse(policy.upstream, policy.password_command), [role, *users])
    if "SUPERUSER" in surveys[role].attributes:
        raise SqlgateError(f'"{role}" is a superuser, which no grant limits: name another with --role')
    for name in users:
        if "SUPERUSER" in surveys[name].attributes:
            raise SqlgateError(f'"{name}" is a superuser, which no grant limits: name another in `database_role`')
    check_fit(policy, catalog)
    needs = Needs(policy, catalog)
    roles = [
        AgentRole(agents, Needs(policy, catalog, agents), surveys[name], name in in_policy)
        for name, agents in users.items()
    ]
    click.echo(grants_script(needs, surveys[role], roles))
    excess = [excess_power(needs, surveys[role]), *(excess_power(each.needs, each.survey) for each in roles)]
    for warning in filter(None, [*unmatched_names(policy, catalog), *excess]):
        note(f"Warning: {warning}")


def _proposed(gate_role: str, agent: str, taken: set[str]) -> str:
    with contextlib.suppress(ValueError):
        if (name := role_name(f"{gate_role}_{agent}")) not in taken:
            return name
    raise SqlgateError(
        f"the role {gate_role}_{agent} is too long or is another agent's: give {agent} a `database_role`"
    )
