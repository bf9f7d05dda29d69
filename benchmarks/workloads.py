"""What is measured. To add a workload, write a function from Target to Sample and give it a row here."""

from collections.abc import Callable
from functools import partial
from typing import Final, NamedTuple

from benchmarks import drivers, local, pgbench
from benchmarks.rig import ROUTES, Route, Sample, Target


class Workload(NamedTuple):
    name: str
    unit: str
    database: str
    measure: Callable[[Target], Sample]
    routes: tuple[Route, ...] = ROUTES
    baseline: str | None = None
    """Another workload, whose figure through sqlgate this one's is compared with."""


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
    Workload("update-beside-locks", "ms", "wide", pgbench.update_beside_locks, baseline="update-2000-tables"),
    Workload("executemany-psycopg", "ms", "tiny", drivers.psycopg_executemany),
    Workload("executemany-asyncpg", "ms", "tiny", drivers.asyncpg_executemany),
    Workload("million-rows", "ms", "bulk", drivers.big_select),
    Workload("copy-out", "ms", "bulk", drivers.copy_out),
    Workload("copy-in", "ms", "bulk", drivers.copy_in),
    Workload("admission", "ms", "pgbench", local.admission, ("sqlgate",)),
    Workload("idle-memory", "KB", "tiny", drivers.idle_memory, ("pgbouncer", "sqlgate")),
    Workload("help", "ms", "tiny", local.start_up, ("direct", "sqlgate")),
)
