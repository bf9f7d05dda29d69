"""The incident report: one HTML file that needs no script and no other resource."""

import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from pathlib import Path

from sqlgate.console.chart import OUTCOMES
from sqlgate.console.rendering import templates
from sqlgate.console.summary import MAX_NAMES, Summary
from sqlgate.errors import SqlgateError
from sqlgate.ledger import manifest
from sqlgate.ledger.files import LedgerError, replacing
from sqlgate.ledger.history import Filter, history
from sqlgate.ledger.layout import Layout
from sqlgate.ledger.records import Event, Statement
from sqlgate.ledger.rows import EventRow, Row, timestamp
from sqlgate.ledger.verify import ChainReport
from sqlgate.policy.fields import unknown
from sqlgate.replay.selection import Selection


@dataclass(frozen=True)
class _WithContext(Selection):
    """Keeps the events that bear on whatever else is picked out, such as policy and schema changes."""

    agents: set[str] = field(default_factory=set)
    """Those that were seen in the period."""

    def admits(self, record: Statement | Event) -> bool:
        if record.agent and len(self.agents) < MAX_NAMES:
            self.agents.add(record.agent)
        if isinstance(record, Statement):
            return super().admits(record)
        is_ours = record.agent in ("", self.agent or record.agent)
        is_ours &= record.connection in ("", self.connection or record.connection)
        return is_ours and self.since <= record.at < self.until

    def matches(self, row: Row) -> bool:
        return isinstance(row, EventRow) or super().matches(row)


def write_report(
    output: Path,
    state_dir: Path,
    wanted: Filter,
    verification: Sequence[ChainReport],
    on_segment: Callable[[], None] = lambda: None,
    known_agents: Collection[str] = (),
    public_key: Path | None = None,
) -> Summary:
    """Replaces `output` whole, with mode 0600, since exact statements hold values.

    A damaged ledger is reported as far as it can be read, under a warning.
    """
    if output.is_dir() or not output.parent.is_dir():
        raise SqlgateError(f"cannot write the report to {output}: name a file in a folder that exists")
    summary, selection = Summary(state_dir, public_key), _WithContext(**vars(wanted))
    for row in history(state_dir, selection, on_segment, summary.proof):
        summary.add(row)
    agents = sorted({*selection.agents, *known_agents})
    if wanted.agent and wanted.agent not in agents and not summary.outcomes:
        raise SqlgateError(f"no record of this period names that agent: {unknown('agent', wanted.agent, agents)}")
    page = templates.get_template("report.html").generate(
        summary=summary,
        outcomes=OUTCOMES,
        scope=_scope(wanted),
        chains=verification,
        is_damaged=not verification or summary.proof.damage or any(chain.damage for chain in verification),
        keys=_public_keys(state_dir),
        now=time.time(),
    )
    with replacing(output) as file:
        file.writelines(piece.encode() for piece in page)
    return summary


def _scope(wanted: Filter) -> dict[str, object]:
    values = {each.name: getattr(wanted, each.name) for each in fields(wanted)}
    return {
        name: timestamp(value) if name in ("since", "until") else value if isinstance(value, tuple) else str(value)
        for name, value in values.items()
        if name != "events" and value != getattr(type(wanted)(), name)
    }


def _public_keys(state_dir: Path) -> list[str]:
    with suppress(LedgerError):  # the verification has said why
        return [key.public for key in manifest.load(Layout(state_dir)).keys]
    return []
