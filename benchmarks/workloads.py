"""What is measured. To add a workload, write a function from Target to Sample and give it a row here."""

from collections.abc import Callable
from functools import partial
from typing import Final, NamedTuple

from benchmarks import drivers, features, local, pgbench
from benchmarks.rig import MAX_CONNECTIONS, ROUTES, Route, Sample, Target


class Workload(NamedTuple):
    name: str
    unit: str
    database: str
    measure: Callable[[Target], Sample]
    routes: tuple[Route, ...] = ROUTES
    baseline: str | None = None
    """Another workload, whose figure through sqlgate this one's is compared with."""
    rules: str = ""
    """More of the policy file, in dotted keys. The agent is `bench`."""
    slots: int = 100
    """The server's `max_connections`."""


def _feature(
    name: str, database: str, measure: Callable[[Target], Sample], rules: str, baseline: str | None = None
) -> Workload:
    return Workload(name, "ms", database, measure, ("sqlgate",), baseline, rules)


_READ: Final = partial(features.one_row, sql="SELECT id, email FROM letters WHERE id = {id}")
_WRITE: Final = partial(features.one_row, sql="UPDATE counters SET n = n + 1 WHERE id = {id}")
_READ_RULES: Final = {
    "masked": 'agents.bench.masks."letters.email" = "partial"',
    "filtered": 'agents.bench.row_filters.letters = "tenant >= 0"',
    "conditions": """agents.bench.hours.select = "mon-sun"
agents.bench.rate.statements = 1_000_000_000
agents.bench.breaker.refusals = 10
agents.bench.review.risk = 0.8""",
    "max-cost": "agents.bench.max_cost = 1000",
    "shadow": 'shadow_policy = "sqlgate.toml"',
}
_TIGHT: Final = "agents.bench.thresholds = { update = 10, delete = 10 }"
_REVIEW: Final = f"{_TIGHT}\nagents.bench.review = {{ update = 100, risk = 0.8 }}"
_SCAN: Final = 'agents.bench.scan = { redact = ["card", "ssn", "api_key", "private_key"], injection = "record" }'


WORKLOADS: Final = (
    *(
        Workload(f"select-{mode}-{n}", "tps", "pgbench", partial(pgbench.select_only, mode=mode, clients=n))
        for mode in ("simple", "extended", "prepared")
        for n in (1, 8)
    ),
    *(Workload(f"write-{n}", "tps", "pgbench", partial(pgbench.simple_update, clients=n)) for n in (1, 8)),
    Workload("update-tiny", "ms", "tiny", pgbench.one_row_update),
    Workload("update-10m-rows", "ms", "big", pgbench.one_row_update, baseline="update-tiny"),
    Workload("update-2000-tables", "ms", "wide", pgbench.one_row_update, baseline="update-tiny"),
    Workload(
        "update-beside-locks", "ms", "modest", partial(pgbench.update_beside_locks, among=100), baseline="update-tiny"
    ),
    Workload(
        "update-2000-tables-locks",
        "ms",
        "wide",
        partial(pgbench.update_beside_locks, among=2000),
        baseline="update-2000-tables",
    ),
    Workload("update-tiny-slots", "ms", "tiny", pgbench.one_row_update, slots=MAX_CONNECTIONS),
    Workload(
        "update-2000-tables-slots",
        "ms",
        "wide",
        pgbench.one_row_update,
        baseline="update-tiny-slots",
        slots=MAX_CONNECTIONS,
    ),
    Workload("executemany-psycopg", "ms", "tiny", drivers.psycopg_executemany),
    Workload("executemany-asyncpg", "ms", "tiny", drivers.asyncpg_executemany),
    Workload("million-rows", "ms", "bulk", drivers.big_select),
    Workload("copy-out", "ms", "bulk", drivers.copy_out),
    Workload("copy-in", "ms", "bulk", drivers.copy_in),
    Workload("admission", "ms", "pgbench", local.admission, ("sqlgate",)),
    _feature("admission-known", "tiny", features.known_admission, _REVIEW),
    Workload("read-plain", "ms", "letters", _READ),
    *(_feature(f"read-{name}", "letters", _READ, rules, "read-plain") for name, rules in _READ_RULES.items()),
    _feature("read-notes", "letters", partial(_READ, setting="sqlgate.reason=benchmark"), "", "read-plain"),
    Workload("scan-off", "MB/s", "letters", features.prose),
    Workload("scan-on", "MB/s", "letters", features.prose, ("sqlgate",), "scan-off", _SCAN),
    _feature("trust-plain", "tiny", _WRITE, ""),
    _feature("trust-review-on", "tiny", _WRITE, _REVIEW, "trust-plain"),
    _feature("trust-dry-run", "tiny", partial(_WRITE, setting="sqlgate.dry_run=on"), "", "trust-plain"),
    _feature("trust-held", "tiny", features.held, _REVIEW, "trust-plain"),
    _feature("trust-approved", "tiny", features.approved, _REVIEW, "trust-plain"),
    _feature("trust-token", "tiny", features.with_token, _TIGHT, "trust-plain"),
    _feature("doomed-10m-rows", "big", features.doomed, _TIGHT),
    Workload("idle-memory", "KB", "tiny", drivers.idle_memory, ("pgbouncer", "sqlgate"), slots=MAX_CONNECTIONS),
    Workload("help", "ms", "tiny", local.start_up, ("direct", "sqlgate")),
)
