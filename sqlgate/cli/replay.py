"""`sqlgate replay`. The timeline needs no SQL parser and no driver, so the other modes import their own."""

import sys
from contextlib import closing
from pathlib import Path

import click
from msgspec import to_builtins

from sqlgate.cli.common import json_option, note, print_rows, printable
from sqlgate.cli.evidence import progress, verified
from sqlgate.cli.ledger_options import filter_options, own_policy, state_option
from sqlgate.errors import SqlgateError
from sqlgate.ledger.history import Filter
from sqlgate.ledger.verify import ChainReport
from sqlgate.replay.selection import Selection
from sqlgate.replay.timeline import Narrator, reads_from, timeline

_PATH = click.Path(path_type=Path)


@click.command()
@state_option
@click.option("--policy", type=_PATH, metavar="FILE", help="List the outcomes that this policy would change.")
@click.option("--against", metavar="URL", help="Run the committed transactions on this restored copy.")
@click.option("--commit", is_flag=True, help="With --against: keep the changes.")
@click.option("--is-copy", is_flag=True, help="With --against: vouch for a copy that cannot be told apart.")
@click.option("--html", type=_PATH, metavar="FILE", help="Write an incident report.")
@click.option("--transaction", type=click.IntRange(1), help="With --connection: only this transaction.")
@click.option(
    "--reads",
    type=click.IntRange(0, 1000),
    default=3,
    show_default=True,
    help="How many of the agent's latest reads to show with a change that a filter picks out.",
)
@click.option(
    "--public-key", type=click.Path(exists=True, dir_okay=False, path_type=Path), help="Verify with this key."
)
@click.option("--allow-tampered", is_flag=True, help="Go on although the ledger does not verify.")
@filter_options
@json_option
def replay(
    state_dir: Path,
    wanted: Filter,
    policy: Path | None,
    against: str | None,
    commit: bool,
    is_copy: bool,
    html: Path | None,
    transaction: int | None,
    reads: int,
    public_key: Path | None,
    allow_tampered: bool,
    as_json: bool,
) -> None:
    """Play the ledger back as a timeline, under another policy, or on a restored copy.

    Exits 1 if the ledger was tampered with, or anything differs.
    """
    if sum(mode is not None for mode in (policy, against, html)) > 1:
        raise click.UsageError("give only one of --policy, --against and --html")
    if (commit or is_copy) and against is None:
        raise click.UsageError("--commit and --is-copy go with --against")
    if against is not None and not against.strip():
        raise click.UsageError("--against needs the URL of a restored copy")
    if transaction and not wanted.connection:
        raise click.UsageError("transactions are numbered per connection: add --connection")
    selection = Selection(**vars(wanted), transaction=transaction)
    is_timeline = (policy, against, html) == (None, None, None)
    reports = verified(state_dir, public_key, allow_tampered, since=reads_from(selection) if is_timeline else 0)
    found = any(report.damage for report in reports)
    if policy is not None:
        found |= _rejudge(state_dir, policy, selection, as_json)
    elif against is not None:
        found |= _rerun(state_dir, against, commit, is_copy, selection, as_json)
    elif html is not None:
        found |= _report(state_dir, html, selection, reports, public_key)
    else:
        _tell(state_dir, selection, reads, as_json)
    sys.exit(found)


def _report(state_dir: Path, output: Path, wanted: Selection, reports: list[ChainReport], key: Path | None) -> bool:
    from sqlgate.console.report import write_report

    owner = own_policy(state_dir)
    with progress(state_dir, "Reading") as advance:
        summary = write_report(output, state_dir, wanted, reports, advance, owner.agents if owner else (), key)
    note(f"Wrote {output}.")
    if summary.unproven.total:
        note(f"Warning: {summary.unproven.total:,} entries are unproven. The report lists them apart.")
    if damage := summary.proof.damage:
        note(f"Warning: some of the ledger could not be read: {damage}")
    return damage is not None


def _tell(state_dir: Path, wanted: Selection, reads: int, as_json: bool) -> None:
    narrator = Narrator()
    with progress(state_dir, "Reading", hidden=sys.stdout.isatty()) as advance:
        for moment in timeline(state_dir, wanted, reads, advance):
            if as_json:
                row = to_builtins(moment.row) | {"read_before": to_builtins(moment.read_before)}
                print_rows([row | {"content": None} if row.get("event") == "schema" else row], as_json)
            else:
                click.echo("\n".join(map(printable, narrator.lines(moment))))


def _rejudge(state_dir: Path, policy: Path, wanted: Selection, as_json: bool) -> bool:
    from sqlgate.policy import file
    from sqlgate.replay.rejudge import Rejudge

    rejudge = Rejudge(state_dir, file.rules(file.read(policy), policy), wanted, only_changes=True)
    differing = unknown = 0
    with progress(state_dir, "Judging") as advance:
        for one in rejudge.statements(advance):
            if one.differs:
                differing, unknown = differing + 1, unknown + (one.would == "unknown")
                why = ": ".join(filter(None, (one.would_rule.removeprefix("allowed"), one.reason)))
                line = f"{one.time[:23]}Z  {one.id}  {one.agent}  {one.outcome} -> {one.would}  {one.sql}"
                _show(one, line + (f"  [{why}]" if why else ""), as_json)
    note(f"{rejudge.judged:,} statements judged: {differing - unknown:,} would differ, {unknown:,} cannot be known.")
    if rejudge.not_replayed:
        note(f"The ledger cannot show the effect of changing {', '.join(sorted(rejudge.not_replayed))}.")
    return differing > 0


def _rerun(state_dir: Path, url: str, commit: bool, is_copy: bool, wanted: Selection, as_json: bool) -> bool:
    from sqlgate.replay.copy import Copy, Failure
    from sqlgate.replay.rerun import Rerunner, refuse_guarded

    replayed = diverged = 0
    owner = own_policy(state_dir)
    try:
        with closing(Copy(url, keeps=commit)) as copy, progress(state_dir, "Replaying") as advance:
            refuse_guarded(copy, state_dir, owner, is_copy)
            rerunner = Rerunner(state_dir, copy, wanted, owner)
            for one in rerunner.transactions(advance):
                replayed += 1
                if one.divergences:
                    diverged += 1
                    _show(one, f"{one.time[:23]}Z  {one.id}  {one.agent}  {'; '.join(one.divergences)}", as_json)
    except Failure as failure:
        raise SqlgateError(f"the copy cannot be used: {failure}") from None
    kept = "The changes are committed." if commit else "Nothing was kept, though sequences have moved."
    note(f"{replayed:,} transactions replayed: {diverged:,} diverged. {kept}")
    note(f"The contents of all rows were compared in {rerunner.contents.compared:,} of them.")
    return diverged > 0


def _show(finding: object, line: str, as_json: bool) -> None:
    if as_json:
        print_rows([to_builtins(finding)], as_json)
    else:
        click.echo(printable(line))
