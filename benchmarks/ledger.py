"""Measures the ledger: appending, syncing, verifying and showing."""

import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from unittest.mock import patch

import click
import uvloop

from sqlgate.ledger import writer
from sqlgate.ledger.layout import Layout
from sqlgate.ledger.records import Details, End, Statement, Verdict
from sqlgate.ledger.rows import timestamp
from sqlgate.ledger.writer import Ledger

BATCH = 5000
RECORD_NANOSECONDS = 5_000_000  # the ledger's clock: 200 records a second, ending about now
SQL = "SELECT abalance FROM pgbench_accounts WHERE aid = "
DIGEST = "0123456789abcdef" * 4


def statement(transaction: int = 0) -> Statement:
    tables = ("public.pgbench_accounts",)
    return Statement(
        "bench",
        "5f3a9c-1",
        DIGEST[:16],
        SQL + "$1",
        "tables",
        tables,
        transaction=transaction,
        outcome="pending" if transaction else "read",
        rows=1,
        micros=90,
    )


@contextmanager
def _dated_by(now: Callable[[], int]) -> Iterator[None]:
    """A new chain's head too, or the ledger would note that its clock went back."""
    with patch.object(writer, "time_ns", now), patch.object(time, "time_ns", now):
        yield


async def fill(state: Path, count: int) -> tuple[int, int]:
    """One statement in fifty is a write. Returns the times at which half and all were written."""
    costs: dict[str, list[float]] = {"append": [], "append and flush": [], "sync": []}
    delta = {"public.pgbench_accounts": {"update": 1}}
    middle = transaction = 0
    now = itertools.count(time.time_ns() - int(count * 1.07) * RECORD_NANOSECONDS, RECORD_NANOSECONDS).__next__
    with _dated_by(now), closing(Ledger(state, "gate-0", commits=True)) as ledger:
        for batch in range(count // BATCH):
            reads = [(statement(), Details(f"{SQL}{batch * n}")) for n in range(BATCH - BATCH // 50)]
            start = time.thread_time()
            for record, details in reads:
                ledger.append(record, details)
                if batch % 2:
                    ledger.flush()
            costs["append and flush" if batch % 2 else "append"].append((time.thread_time() - start) / len(reads))
            for _ in range(BATCH // 50):
                transaction += 1
                ledger.append(statement(transaction), Details(SQL + "1"))
                ledger.append(
                    Verdict("bench", "5f3a9c-1", transaction, "", True, "", delta, DIGEST, DIGEST, DIGEST, DIGEST)
                )
                start = time.perf_counter()
                await ledger.commit()
                costs["sync"].append(time.perf_counter() - start)
                ledger.append(End("5f3a9c-1", transaction, "committed"))
            if batch == count // BATCH // 2:
                middle = now() // 1000
    for name, seconds in costs.items():
        print(f"{name}: median {statistics.median(seconds) * 1e6:.1f} µs")
    return middle, now() // 1000


def measure(name: str, *command: object) -> None:
    start = time.perf_counter()
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{name} failed")
    # A child's peak includes this process's size at the fork.
    cpu = usage.ru_utime + usage.ru_stime
    print(f"{name}: {time.perf_counter() - start:.2f} s, {cpu:.2f} s of CPU, at most {usage.ru_maxrss >> 10} MB")


@click.command()
@click.option("--statements", "count", default=1_000_000, show_default=True)
def main(count: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        state = Path(folder)
        middle, end = uvloop.run(fill(state, count))
        files = [*state.glob("ledger/*"), *state.glob("details/*")]
        print(f"on disk: {sum(path.stat().st_size for path in files) >> 20} MB")
        ledger = (Path(sys.executable).with_name("sqlgate"), "ledger")
        window = ("--since", timestamp(middle), "--until", timestamp(middle + 100_000))
        measure("sha256sum", "sha256sum", *files)
        measure("verify", *ledger, "verify", "--state-dir", state)
        measure("show, a narrow window", *ledger, "show", "--state-dir", state, *window)
        for name, record in (("start", 100), ("end", Layout(state).segments()["gate-0"][-1] - 2)):
            measure(
                f"show, a record at the {name} of a segment",
                *ledger,
                "show",
                "--state-dir",
                state,
                "--record",
                f"gate-0:{record}",
            )
        since = timestamp(end - 20_000_000)
        measure("replay, the last 20 seconds", ledger[0], "replay", "--state-dir", state, "--since", since)
        measure("export, everything", *ledger, "export", "--state-dir", state)
        if compressed := [path for path in files if path.suffix == ".gz"]:
            subprocess.run(["gunzip", *compressed], check=False)
        measure("sha256sum, uncompressed", "sha256sum", *state.glob("ledger/*"), *state.glob("details/*"))
        measure("verify, uncompressed", *ledger, "verify", "--state-dir", state)


if __name__ == "__main__":
    main()
