"""`sqlgate policy`: check a policy against the live schema, or learn one from the ledger."""

import sys
from pathlib import Path

import click

from sqlgate.cli.common import config_option, json_option, note, print_rows, printable, remember_config
from sqlgate.cli.evidence import progress, since_option, verified
from sqlgate.errors import SqlgateError
from sqlgate.integrity.fit import check_fit
from sqlgate.policy import file
from sqlgate.replay.learning import Learner, as_diff
from sqlgate.setup.advice import settings_without_effect, upstream_advice
from sqlgate.setup.check_trials import checks_in_error
from sqlgate.setup.survey import read_survey
from sqlgate.setup.trigger_copies import published_copies, read_code
from sqlgate.wire.conninfo import Upstream


@click.group()
@remember_config
def policy() -> None:
    """Check a policy against the schema, or learn one from traffic."""


@policy.command()
@click.argument("path", metavar="[FILE]", required=False, type=click.Path(path_type=Path))
@json_option
@config_option
def check(path: Path | None, as_json: bool, config: Path) -> None:
    """Validate a policy file, by default the one in force, against the live schema.

    Exits 1 if it has a problem, such as a setting that does nothing.
    """
    path = path or config
    content, advice = file.read(path), None
    try:
        rules = file.parse(content, path).policy
    except SqlgateError as error:
        problems = str(error).split("\n")
    else:
        upstream = Upstream.parse(rules.upstream, rules.password_command)
        catalog, survey = read_survey(upstream)
        problems = [*filter(None, [rules.exposure_problem()]), *settings_without_effect(rules, catalog)]
        try:
            check_fit(rules, catalog)
            problems += published_copies(rules, catalog, read_code(upstream))
            problems += checks_in_error(rules, catalog, upstream)
            advice = upstream_advice(rules, catalog, survey)
            if rules.shadow_policy:
                file.load(rules.shadow_policy, own_rules=True)
        except SqlgateError as error:
            problems.append(str(error))
    if as_json:
        print_rows(({"problem": problem} for problem in problems), as_json)
    else:
        click.echo("\n".join(map(printable, problems or [f"{path} is valid, and fits the schema."])))
    if advice:
        note(f"Note: {advice}")
    sys.exit(bool(problems))


@policy.command()
@click.argument("agent", required=False)
@since_option
@config_option
def suggest(agent: str | None, since: int | None, config: Path) -> None:
    """Print the smallest allowlists that cover recorded traffic, as a diff. Nothing is changed."""
    loaded, learner = file.load(config), Learner()
    rules = loaded.policy
    agents = rules.agents if agent is None else {agent: rules.agent(agent)}
    verified(rules.state_dir)
    with progress(rules.state_dir, "Reading") as advance:
        learner.read(rules.state_dir, agents, since or 0, advance)
    if learner.refused:
        click.echo("# Refused attempts, which the diff does not cover:")
    for (name, rule, sql), count in learner.refused.most_common():
        click.echo(printable(f"#   {count} x {name}, rule {rule}: {sql}" if name else f"#   {count} others"))
    if diff := as_diff(loaded, learner.needs):
        click.echo("\n".join("\t".join(map(printable, line.split("\t"))) for line in diff.split("\n")))
    elif learner.needs:
        note("The allowlists are already as small as the traffic allows.")
    for name, own in agents.items():
        if name not in learner.needs:
            note(f"{name} has no admitted traffic, and is left as it is.")
        elif own.roles:
            note(f"{name} also inherits from {', '.join(own.roles)}, which the diff does not narrow.")
    if learner.unreadable:
        note(f"{learner.unreadable:,} statements were left out, because their details were pruned.")
