"""Measures the report and the console's feed on a synthetic ledger."""

import resource
import tempfile
import time
from contextlib import closing
from pathlib import Path

import click
import prometheus_client as prometheus
import uvloop

from sqlgate.console.feed import Feed
from sqlgate.console.report import write_report
from sqlgate.ledger.history import Filter
from sqlgate.ledger.records import Details, End, Event, Statement, Verdict
from sqlgate.ledger.verify import verify
from sqlgate.ledger.writer import Ledger

SQL = "SELECT status FROM orders WHERE id = "


async def fill(state: Path, count: int) -> None:
    """One statement in fifty is a write."""
    delta = {"public.orders": {"update": 1}}
    with closing(Ledger(state, "gate-0")) as ledger:
        ledger.append(Event("policy", facts={"policy": "digest"}), Details(content="[agents.bot]"))
        for number in range(1, count + 1):
            record = Statement("bot", "c1", "digest", SQL + "$1", "allowed", ("public.orders",), admitted=20, rows=1)
            record.outcome, record.transaction = ("read", 0) if number % 50 else ("pending", number)
            ledger.append(record, Details(f"{SQL}{number}"))
            if record.transaction:
                ledger.append(Verdict("bot", "c1", number, "digest", True, "allowed", delta, "", "", "", ""))
                ledger.append(End("c1", number, "committed"))
            if number % 1000 == 0:
                await ledger.sync()  # signs, as a busy gate does four times a second
            if number % 100_000 == 0:
                ledger.begin_segment()


def measure_report(state: Path, count: int) -> None:
    uvloop.run(fill(state, count))
    verification, start = verify(state), time.process_time()
    write_report(output := state / "report.html", state, Filter(), verification)
    seconds, memory = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    print(f"report: {seconds:.1f} s of CPU, at most {memory} MB, {output.stat().st_size >> 10} kB written")


def measure_feed(state: Path, count: int) -> None:
    feed = Feed(state, registry := prometheus.CollectorRegistry())
    start, own = time.process_time(), time.thread_time()
    feed.start()
    time.sleep(1)
    uvloop.run(fill(state, count))
    while min(feed.outcomes.total(), registry.get_sample_value("sqlgate_admission_seconds_count") or 0) < count:
        time.sleep(0.1)
    seconds = time.process_time() - start - (time.thread_time() - own)
    print(f"feed: {seconds / count * 1e6:.0f} µs of CPU per statement")


@click.command()
@click.option("--statements", default=1_000_000, show_default=True)
def main(statements: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        measure_report(Path(folder, "report"), statements)
        measure_feed(Path(folder, "feed"), min(statements, 90_000))


if __name__ == "__main__":
    main()
