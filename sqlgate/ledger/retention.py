"""Deletes old details and records, a segment at a time, so that what remains still verifies."""

import fcntl
import os
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

from msgspec import json

from sqlgate.ledger import manifest as manifests
from sqlgate.ledger import operator, reserve
from sqlgate.ledger.checkpoints import Checkpoint, read_head
from sqlgate.ledger.files import Busy, locked
from sqlgate.ledger.layout import Layout, compressed
from sqlgate.ledger.outcomes import Outcomes
from sqlgate.ledger.reader import ChainReader
from sqlgate.ledger.records import Statement, Verdict
from sqlgate.ledger.recovery import signed_line
from sqlgate.ledger.rows import timestamp
from sqlgate.ledger.verify import ChainReport, SegmentEnd, verify
from sqlgate.ledger.writer import Ledger

_FORGET_EVERY = 1000


@dataclass(frozen=True)
class Pruned:
    chain: str
    records: int  # how many records went
    details: int  # how many records' details went


def prune(
    state_dir: Path, details_before: int, records_before: int, on_segment: Callable[[], None] = lambda: None
) -> list[Pruned]:
    """Times are microseconds since the epoch; 0 keeps everything. Damage is evidence: it stops the prune."""
    layout = Layout(state_dir)
    details_before = max(details_before, records_before)
    reports = verify(state_dir, on_segment=on_segment)
    for report in reports:
        if report.damage:
            raise report.damage
    pruned = []
    for report in reports:
        if report.chain != operator.CHAIN and report.segments:
            with reserve.borrowed(state_dir):
                _finish_idle_segment(layout, report, details_before)
            with locked(layout.lock(f"{report.chain}.archive")):
                pruned.append(_prune_chain(layout, report, details_before, records_before))
    return pruned


def prune_rows(state_dir: Path, before: int) -> int:
    """Deletes the files of kept rows that were last written before then, ahead of their expiry. Returns their size."""
    layout, sizes = Layout(state_dir), {}
    with ExitStack() as held:
        for _, _, path in layout.row_files():
            # The lock is refused while a gate has the file open.
            with suppress(FileNotFoundError, BlockingIOError):
                if path.stat().st_mtime * 1e6 < before:
                    fcntl.flock(file := held.enter_context(path.open("rb")), fcntl.LOCK_EX | fcntl.LOCK_NB)
                    if (status := os.fstat(file.fileno())).st_mtime * 1e6 < before:
                        sizes[path] = status.st_size
        if sizes:
            with reserve.borrowed(state_dir):
                operator.record_action(state_dir, "ledger prune", row_files=[path.name for path in sizes])
        for path in sizes:
            path.unlink(missing_ok=True)
    return sum(sizes.values())


def is_due(state_dir: Path, details_before: int, records_before: int) -> bool:
    """Whether a prune is likely to delete anything. It reads a line or two of each chain."""
    layout = Layout(state_dir)
    for folder, before in (("details", max(details_before, records_before)), ("ledger", records_before)):
        for chain, segments in layout.segments(folder).items():
            if chain == operator.CHAIN:
                continue
            if len(segments) > 1:
                if ChainReader(layout, chain).began(segments[1], default=before) < before:
                    return True
            elif (head := read_head(layout.head(chain))).at < before and head.seq > segments[0]:
                with suppress(Busy), locked(layout.lock(chain), wait=False):
                    return True  # nobody writes to it any more
    return False


def _finish_idle_segment(layout: Layout, report: ChainReport, before: int) -> None:
    """A chain that nobody writes to would otherwise keep its last segment for ever."""
    segment, end = max(report.segments.items())
    if end.at < before and end.seq > segment:
        with suppress(Busy), closing(Ledger(layout.root, report.chain)) as ledger:
            ledger.begin_segment()


def _prune_chain(layout: Layout, report: ChainReport, details_before: int, records_before: int) -> Pruned:
    chain = report.chain
    manifest = manifests.load(layout)
    listed = manifest.chains[chain]
    head = manifests.signed_head(layout, manifest, chain)
    unsettled = json.decode(signed_line(layout, head), type=Checkpoint).unsettled if head.seq else ()
    needed = min([head.segment, *(segment for segment, _ in unsettled)])
    # Only segments that were complete when they were verified.
    complete = set(layout.segments()[chain])
    ends = [end for start, end in report.segments.items() if start < needed and end.seq + 1 in complete]

    def last_before(at: int) -> SegmentEnd:
        kept = SegmentEnd(listed.first - 1, listed.prev, 0)
        return max([kept, *takewhile(lambda end: end.at < at, ends)], key=lambda end: end.seq)

    last = last_before(records_before)
    first = last.seq + 1
    details_first = max(last_before(details_before).seq + 1, listed.details_first)
    pruned = Pruned(chain, first - listed.first, details_first - listed.details_first)
    if pruned.records or pruned.details:
        totals = _daily_totals(ChainReader(layout, chain), listed.first, first)
        facts = {"chain": chain, "records_from": listed.first, "first": first, "details_first": details_first}
        with reserve.borrowed(layout.root):
            operator.record_action(layout.root, "ledger prune", "", **facts, totals=totals)
            with manifests.editing(layout) as manifest:
                listed = manifest.chains[chain]
                listed.first, listed.prev, listed.details_first = first, last.hash, details_first
    # Also finishes a prune that was interrupted.
    for folder, path_of, kept in (
        ("details", layout.details, details_first),
        ("ledger", layout.records, first),
    ):
        for segment in layout.segments(folder).get(chain, []):
            if segment < kept:
                path_of(chain, segment).unlink(missing_ok=True)
                compressed(path_of(chain, segment)).unlink(missing_ok=True)
    return pruned


def _daily_totals(reader: ChainReader, start: int, stop: int) -> list[dict[str, Any]]:
    """Per UTC day and agent: statements by outcome, rows and bytes read, and rows committed."""
    totals: defaultdict[tuple[str, str], dict[str, Any]] = defaultdict(
        lambda: {"statements": Counter(), "rows": 0, "bytes": 0, "committed": defaultdict(Counter)}
    )
    with closing(reader.lines(start)) as lines, closing(Outcomes(reader, start)) as outcomes:
        for line in lines:
            if line is None or line[1] >= stop:
                break
            if line[1] % _FORGET_EVERY == 0:
                outcomes.forget(line[1])  # or its index would spill to a disk that may be full
            record = reader.decode(line)
            if isinstance(record, Statement):
                fate, total = outcomes.of(record), totals[timestamp(record.at)[:10], record.agent]
                total["statements"][fate.outcome] += 1 + record.repeats
                total["rows"] += (fate.result or record).rows
                total["bytes"] += (fate.result or record).size
            elif isinstance(record, Verdict):
                fate = outcomes.of_transaction(record)
                if fate.outcome == "committed" and fate.verdict == record:
                    for table, counts in record.delta.items():
                        totals[timestamp(record.at)[:10], record.agent]["committed"][table].update(counts)
    return [{"day": day, "agent": agent, **total} for (day, agent), total in sorted(totals.items())]
