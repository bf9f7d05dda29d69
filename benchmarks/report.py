"""The Markdown table. Every figure is a median over the rounds."""

import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Final, NamedTuple

from benchmarks.rig import ROUTES, Route, Sample
from benchmarks.workloads import Workload

_HEADINGS: Final = (
    *("Workload", "Unit", "Direct", "PgBouncer", "sqlgate", "vs direct", "vs PgBouncer", "vs baseline"),
    *("p99 ms (direct / PgBouncer / sqlgate)", "Gate CPU µs per statement", "Gate peak MB"),
)


class Round(NamedTuple):
    sample: Sample
    cpu_seconds: float
    peak_bytes: int


Results = Mapping[tuple[str, Route], Sequence[Round]]


def table(workloads: Sequence[Workload], results: Results) -> str:
    rows = [_HEADINGS, ["---"] * 2 + ["--:"] * (len(_HEADINGS) - 2), *(_row(w, results) for w in workloads)]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _row(workload: Workload, results: Results) -> Iterator[str]:
    def value(route: Route, name: str = workload.name) -> float | None:
        return _median(each.sample.value for each in results.get((name, route), ()))

    def tail(route: Route) -> float | None:
        return _median(each.sample.p99_ms for each in results.get((workload.name, route), ()))

    gate = value("sqlgate")
    yield from (workload.name, workload.unit, *(_figure(value(route)) for route in ROUTES))
    yield from (_ratio(gate, value("direct")), _ratio(gate, value("pgbouncer")))
    baseline = workload.baseline
    yield f"{_ratio(gate, value('sqlgate', baseline))} {baseline}" if baseline else "-"
    yield " / ".join(_figure(tail(route)) for route in ROUTES)
    counted = (each for each in results[workload.name, "sqlgate"] if each.sample.statements)
    yield _figure(_median(each.cpu_seconds * 1e6 / each.sample.statements for each in counted))
    yield _figure(_median(each.peak_bytes / 2**20 for each in results[workload.name, "sqlgate"]))


def _median(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.median(known) if known else None


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _ratio(value: float | None, other: float | None) -> str:
    return f"{value / other:.2f}x" if value is not None and other else "-"
