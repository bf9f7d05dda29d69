"""Runs the workloads in interleaved rounds, so that a change in the machine's load falls on all alike."""

import os
import platform
import resource
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

import click
import psycopg

from benchmarks import databases
from benchmarks.report import Results, Round, table
from benchmarks.rig import MAX_CONNECTIONS, SERVER_SETTINGS, Route, open_target
from benchmarks.workloads import WORKLOADS, Workload
from sqlgate.demo.gate import isolate_process
from sqlgate.demo.postgres import Postgres, throwaway_postgres
from sqlgate.errors import SqlgateError


@click.command(epilog=f"Workloads: {', '.join(workload.name for workload in WORKLOADS)}.")
@click.option("--only", metavar="GLOB", multiple=True, help="These workloads and their baselines. Repeatable.")
@click.option("--rounds", type=click.IntRange(1), default=3, show_default=True)
@click.option("--seconds", type=click.IntRange(1), default=3, show_default=True, help="For each measurement.")
@click.option("--scale", type=click.IntRange(1), default=1, help="Multiply rows, tables and statement sizes.")
@click.option("--pg-bin", type=click.Path(path_type=Path), help="Postgres's programs.  [default: embedded]")
def main(only: tuple[str, ...], rounds: int, seconds: int, scale: int, pg_bin: Path | None) -> None:
    """Measure a direct connection, PgBouncer and sqlgate, and print a Markdown table.

    Ratios are sqlgate's figure over the other: higher is better for rates, and lower for times and sizes.
    """
    workloads = _chosen(only or ("*",))
    isolate_process()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(4 * MAX_CONNECTIONS, most_files), most_files))
    results: dict[tuple[str, Route], Sequence[Round]] = {}
    try:
        for slots in sorted({workload.slots for workload in workloads}):
            group = [workload for workload in workloads if workload.slots == slots]
            with throwaway_postgres(pg_bin, settings=SERVER_SETTINGS | {"max_connections": str(slots)}) as server:
                for name in dict.fromkeys(workload.database for workload in group):
                    click.echo(f"creating the database {name}", err=True)
                    databases.create(server, name, scale)
                results |= _measure(server, group, rounds, seconds, scale)
                with psycopg.connect(server.url()) as connection:
                    version = connection.info.parameter_status("server_version")
    except (SqlgateError, psycopg.Error) as error:
        raise click.ClickException(str(error)) from None
    click.echo(
        f"PostgreSQL {version}, fsync on; Python {platform.python_version()}; {os.cpu_count()} "
        f"{platform.machine()} cores. Medians; rounds: {rounds}, of {seconds} s each; scale: {scale}.\n"
    )
    click.echo(table(workloads, results))


def _chosen(globs: tuple[str, ...]) -> list[Workload]:
    names = set()
    for glob in globs:
        if not (matching := {workload.name for workload in WORKLOADS if fnmatchcase(workload.name, glob)}):
            raise click.BadParameter(f"no workload matches {glob!r}: --help lists them", param_hint="--only")
        names |= matching
    for workload in reversed(WORKLOADS):  # a baseline comes before those that refer to it
        if workload.name in names and workload.baseline:
            names.add(workload.baseline)
    return [workload for workload in WORKLOADS if workload.name in names]


def _measure(server: Postgres, workloads: list[Workload], rounds: int, seconds: int, scale: int) -> Results:
    results: dict[tuple[str, Route], list[Round]] = defaultdict(list)
    for number in range(rounds):
        for workload in workloads:
            first = number % len(workload.routes)  # going first, on cold caches, is shared out too
            for route in workload.routes[first:] + workload.routes[:first]:
                with open_target(route, server, workload.database, seconds, workload.setup) as target:
                    before = target.cpu_seconds()
                    with target.watching_memory() as resident:
                        sample = workload.measure(replace(target, scale=scale))
                    peak = sample.peak_bytes or max(resident)
                    results[workload.name, route].append(Round(sample, target.cpu_seconds() - before, peak))
                progress = f"round {number + 1}: {workload.name}, {route}: {sample.value:,.2f} {workload.unit}"
                click.echo(progress, err=True)
    return results


if __name__ == "__main__":
    main()
