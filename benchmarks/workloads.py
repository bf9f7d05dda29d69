"""What is measured. To add a workload, write a function from Target to Sample and give it a row here."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Final, NamedTuple

from benchmarks import commands, drivers, features, local, mcp_calls, pgbench, statements
from benchmarks.rig import MAX_CONNECTIONS, ROUTES, Route, Sample, Setup, Target

Measure = Callable[[Target], Sample]


class Workload(NamedTuple):
    name: str
    unit: str
    database: str
    measure: Measure
    routes: tuple[Route, ...] = ROUTES
    baseline: str | None = None
    """Another workload, whose figure through sqlgate this one's is compared with."""
    setup: Setup = Setup()
    slots: int = 100
    """The server's `max_connections`."""

    def under(self, suffix: str, setup: Setup) -> "Workload":
        """The same through a gate that runs otherwise, compared with this."""
        return self._replace(name=f"{self.name}-{suffix}", routes=_GATE, baseline=self.name, setup=setup)


_GATE: Final[tuple[Route, ...]] = ("sqlgate",)
_TIGHT: Final = "agents.bench.thresholds = { update = 10, delete = 10 }"
_REVIEW: Final = f"{_TIGHT}\nagents.bench.review = {{ update = 100, risk = 0.8 }}"
_SCAN: Final = 'agents.bench.scan = { redact = ["card", "ssn", "api_key", "private_key"], injection = "record" }'
_MASK: Final = 'agents.bench.masks."letters.email" = "partial"'
_CLAIM: Final = 'agents.bench.claims = ["tenant"]\nagents.bench.row_filters.letters = "tenant = :tenant"'
_CONDITIONS: Final = """agents.bench.hours.select = "mon-sun"
agents.bench.rate.statements = 1_000_000_000
agents.bench.breaker.refusals = 10
agents.bench.review.risk = 0.8"""
_DDL: Final = 'agents.bench.tables.made = ["create", "alter", "drop"]'
_MIGRATIONS: Final = 'agents.bench.migrations.schemas = ["app"]\nagents.bench.tables."app.*" = ["select", "insert"]'
_UNDO: Final = 'agents.bench.undo = { required = true, max_size = "256MB", search = "1m" }'
# Within reach, so that each insert gets all of its guards.
_INSERTS: Final = f"{_SCAN}\nagents.bench.thresholds.insert = 1_000_000"


def _feature(
    name: str, database: str, measure: Measure, rules: str = "", baseline: str | None = None, unit: str = "ms"
) -> Workload:
    return Workload(name, unit, database, measure, _GATE, baseline, Setup(rules))


def _pgbench(name: str, measure: Measure) -> Workload:
    return Workload(name, "tps", "pgbench", measure)


def _writes() -> Iterator[Workload]:
    update, locks = pgbench.one_row_update, pgbench.update_beside_locks
    for each in (
        *(_pgbench(f"write-{n}", partial(pgbench.simple_update, clients=n)) for n in (1, 8)),
        Workload("update-tiny", "ms", "tiny", update),
        Workload("update-10m-rows", "ms", "big", update, baseline="update-tiny"),
        Workload("update-2000-tables", "ms", "wide", update, baseline="update-tiny"),
        Workload("update-beside-locks", "ms", "modest", partial(locks, among=100), baseline="update-tiny"),
        Workload("update-2000-tables-locks", "ms", "wide", partial(locks, among=2000), baseline="update-2000-tables"),
        Workload("update-tiny-slots", "ms", "tiny", update, slots=MAX_CONNECTIONS),
        Workload("update-2000-tables-slots", "ms", "wide", update, ROUTES, "update-tiny-slots", slots=MAX_CONNECTIONS),
    ):
        yield each
        baseline, setup = each.baseline and f"{each.baseline}-off", Setup('agents.bench.undo.keep = "off"')
        yield each._replace(name=f"{each.name}-off", baseline=baseline, setup=setup)


def _reads() -> Iterator[Workload]:
    """All of these rows are of tenant 0."""
    for size, where, rows in (("", "id = {id}0", 1), ("-1000", "id <= 2000 AND tenant = 0", 1000)):
        read = partial(features.repeated, sql=f"SELECT id, email FROM letters WHERE {where}", rows=rows)
        yield (plain := Workload(f"read{size}", "ms", "letters", read))
        yield plain.under("masked", Setup(_MASK))
        yield plain.under("filtered", Setup('agents.bench.row_filters.letters = "tenant >= 0"'))
        yield plain.under("claim", Setup(_CLAIM, claims={"tenant": 0}))
        yield plain.under("starter", Setup(f"{_MASK}\n{_CLAIM}", starter=True, claims={"tenant": 0}))
        of_view = partial(read, sql=f"SELECT id, email FROM mailing WHERE {where}")
        yield (view := Workload(f"view{size}", "ms", "letters", of_view))
        yield view.under("masked", Setup(_MASK))
        if rows == 1:
            yield plain.under("conditions", Setup(_CONDITIONS))
            yield plain.under("max-cost", Setup("agents.bench.max_cost = 1000"))
            yield plain.under("shadow", Setup('shadow_policy = "sqlgate.toml"'))
            yield plain.under("notes", Setup())._replace(measure=partial(read, setting="sqlgate.reason=benchmark"))


def _trust() -> Iterator[Workload]:
    write = partial(features.repeated, sql="UPDATE counters SET n = n + 1 WHERE id = {id}")
    yield _feature("trust-plain", "tiny", write)
    yield _feature("trust-review-on", "tiny", write, _REVIEW, "trust-plain")
    yield _feature("trust-dry-run", "tiny", partial(write, setting="sqlgate.dry_run=on"), "", "trust-plain")
    yield _feature("trust-held", "tiny", features.held, _REVIEW, "trust-plain")
    yield _feature("trust-approved", "tiny", features.approved, _REVIEW, "trust-plain")
    yield _feature("trust-token", "tiny", features.with_token, _TIGHT, "trust-plain")
    yield _feature("doomed-10m-rows", "big", features.doomed, _TIGHT)


def _large_statements() -> Iterator[Workload]:
    for shape in statements.LONG_INSERTS:
        for size in (1, 20):
            insert = partial(statements.long_insert, shape=shape, megabytes=size)
            yield _feature(f"insert-{shape}-{size}mb", "tiny", insert, _INSERTS, unit="MB")
    yield Workload("ddl-tiny", "ms", "tiny", statements.ddl, setup=Setup(_DDL))
    yield Workload("ddl-2000-tables", "ms", "wide", statements.ddl, baseline="ddl-tiny", setup=Setup(_DDL))
    for tables in (1, 50):
        migrate = partial(statements.migration, tables=tables)
        yield Workload(f"migration-{tables}", "ms", "tiny", migrate, setup=Setup(_MIGRATIONS))


def _tools() -> Iterator[Workload]:
    for size, count in (("2k", 2000), ("100k", 100_000)):
        for name, command in (("replay", "replay --policy sqlgate.toml"), ("export", "ledger export")):
            measure = partial(commands.through_ledger, command=command, statements=count)
            yield _feature(f"{name}-{size}", "pgbench", measure, unit="statements/s")
        yield _feature(f"search-{size}", "pgbench", partial(commands.console_search, statements=count))
    for name, accident in {
        "1": "UPDATE orders SET total = 0 WHERE id = 1",
        "100k": "UPDATE orders SET total = 0 WHERE id <= 100000",
        "100k-cascade": "DELETE FROM customers WHERE id <= 20000",
    }.items():
        yield _feature(f"undo-{name}", "shop", partial(commands.undo, accident=accident), _UNDO, unit="s")
    for rows in (1, 1000):
        arguments = {"sql": f"SELECT id, email FROM letters WHERE id <= {rows}", "max_rows": 1000}
        yield _feature(f"mcp-query-{rows}", "letters", partial(mcp_calls.call, tool="query", arguments=arguments))
    for name, database in (("tiny", "tiny"), ("2000-tables", "wide")):
        search = partial(mcp_calls.call, tool="schema", arguments={"search": "counters"})
        yield _feature(f"mcp-schema-{name}", database, search)


_BASIC: Final = (
    *(
        _pgbench(f"select-{mode}-{n}", partial(pgbench.select_only, mode=mode, clients=n))
        for mode in ("simple", "extended", "prepared")
        for n in (1, 8)
    ),
    *(_pgbench(f"connect-{n}", partial(pgbench.connect_each_time, clients=n)) for n in (1, 8)),
    *_writes(),
    Workload("executemany-psycopg", "ms", "tiny", drivers.psycopg_executemany),
    Workload("executemany-asyncpg", "ms", "tiny", drivers.asyncpg_executemany),
    Workload("million-rows", "ms", "bulk", drivers.big_select),
    Workload("copy-out", "ms", "bulk", drivers.copy_out),
    Workload("copy-in", "ms", "bulk", drivers.copy_in),
)
_DEPLOYMENTS: Final = {"tls": Setup(tls=True), "workers": Setup(workers=2), "store": Setup(shared_store=True)}
_DEPLOYED: Final = ("select-simple-8", "connect-1", "write-8", "million-rows")

WORKLOADS: Final = (
    *_BASIC,
    *(each.under(*deployment) for deployment in _DEPLOYMENTS.items() for each in _BASIC if each.name in _DEPLOYED),
    Workload("admission", "ms", "pgbench", local.admission, _GATE),
    _feature("admission-known", "tiny", features.known_admission, _REVIEW),
    *_reads(),
    Workload("scan-off", "MB/s", "letters", features.prose),
    _feature("scan-on", "letters", features.prose, _SCAN, "scan-off", "MB/s"),
    *_trust(),
    *_large_statements(),
    *_tools(),
    Workload("idle-memory", "KB", "tiny", drivers.idle_memory, ("pgbouncer", "sqlgate"), slots=MAX_CONNECTIONS),
    Workload("help", "ms", "tiny", local.start_up, ("direct", "sqlgate")),
)
