"""What the commands that draw conclusions from the ledger share."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from sqlgate.cli.common import note
from sqlgate.cli.ledger_options import moment
from sqlgate.ledger.files import Damage
from sqlgate.ledger.layout import Layout
from sqlgate.ledger.verify import ChainReport, verify

since_option = click.option(
    "--since", type=moment, help="Learn from this time (UTC unless it has an offset) or age, such as 7d."
)


@contextmanager
def progress(state_dir: Path, label: str, hidden: bool = False) -> Iterator[Callable[[], None]]:
    segments = Layout(state_dir).segments()
    total = sum(map(len, segments.values()))
    hidden = hidden or total == len(segments) or not sys.stderr.isatty()
    with click.progressbar(length=total, label=label, file=sys.stderr, hidden=hidden) as bar:
        yield lambda: bar.update(1)


def verified(
    state_dir: Path, public_key: Path | None = None, allow_tampered: bool = False, since: int = 0
) -> list[ChainReport]:
    try:
        with progress(state_dir, "Verifying") as advance:
            reports = verify(state_dir, public_key, since=since, on_segment=advance)
    except Damage as damage:
        reports = [ChainReport("", damage=damage)]
    for report in reports:
        if report.damage:
            note(f"The ledger does not verify: {report.damage}")
    if any(report.damage for report in reports) and not allow_tampered:
        raise click.ClickException("it cannot be trusted; `sqlgate replay --allow-tampered` goes on regardless")
    if skipped := sum(report.skipped for report in reports):
        note(f"{skipped:,} earlier records were neither read nor verified; `sqlgate ledger verify` checks them all.")
    return reports
