"""The incident report: one HTML file that needs no script and no other resource."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path

from sqlgate.console.chart import OUTCOMES
from sqlgate.console.rendering import templates
from sqlgate.console.summary import Summary
from sqlgate.errors import SqlgateError
from sqlgate.ledger import manifest
from sqlgate.ledger.files import Damage, LedgerError, replacing
from sqlgate.ledger.history import Filter, history
from sqlgate.ledger.layout import Layout
from sqlgate.ledger.rows import timestamp
from sqlgate.ledger.verify import ChainReport


def write_report(
    output: Path,
    state_dir: Path,
    wanted: Filter,
    verification: Sequence[ChainReport],
    on_segment: Callable[[], None] = lambda: None,
) -> None:
    """Replaces `output` whole, with mode 0600, since exact statements hold values.

    A damaged ledger is reported as far as it can be read, under a warning.
    """
    if output.is_dir() or not output.parent.is_dir():
        raise SqlgateError(f"cannot write the report to {output}: name a file in a folder that exists")
    summary, unreadable = Summary(state_dir), None
    try:
        for row in history(state_dir, replace(wanted, events=True), on_segment):
            summary.add(row)
    except Damage as damage:
        unreadable = damage
    page = templates.get_template("report.html").generate(
        summary=summary,
        outcomes=OUTCOMES,
        scope=_scope(wanted),
        chains=verification,
        verified=bool(verification) and not unreadable and not any(chain.damage for chain in verification),
        unreadable=unreadable,
        keys=_public_keys(state_dir),
        now=time.time(),
    )
    with replacing(output) as file:
        file.writelines(piece.encode() for piece in page)


def _scope(wanted: Filter) -> dict[str, object]:
    values = {field.name: getattr(wanted, field.name) for field in fields(wanted)}
    return {
        name: timestamp(value) if name in ("since", "until") else value
        for name, value in values.items()
        if name != "events" and value != getattr(type(wanted)(), name)
    }


def _public_keys(state_dir: Path) -> list[str]:
    with suppress(LedgerError):  # the verification has said why
        return [key.public for key in manifest.load(Layout(state_dir)).keys]
    return []
