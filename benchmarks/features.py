"""What the optional features cost. Each workload's policy is in `workloads.py`."""

import statistics
import tempfile
import time
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any, Final

import psycopg

import sqlgate
from benchmarks.rig import Sample, Target, p99
from sqlgate.admission.judge import Judge
from sqlgate.admission.permissions import Permissions
from sqlgate.catalog.reader import read_catalog
from sqlgate.errors import SqlgateError
from sqlgate.policy.file import load
from sqlgate.store.model import Scratch
from sqlgate.store.store import Store
from sqlgate.trust import approvals
from sqlgate.trust.history import AgentHistory
from sqlgate.wire.conninfo import Upstream

_OVER_THRESHOLD: Final = "UPDATE counters SET n = n + 1 WHERE id <= 20"

Connection = psycopg.Connection[tuple[Any, ...]]


def _sample(timings: list[float]) -> Sample:
    return Sample(statistics.median(timings), len(timings), p99(timings))


def _refused(connection: Connection, sql: str, sqlstate: str) -> None:
    try:
        connection.execute(sql, prepare=False)
    except psycopg.Error as error:
        if error.sqlstate != sqlstate:
            raise
    else:
        raise SqlgateError(f"the gate did not refuse {sql}")


def repeated(target: Target, sql: str, setting: str = "", rows: int = 1) -> Sample:
    with psycopg.connect(target.url, autocommit=True, options=setting and f"-c {setting}") as connection:
        ids = count()

        def run() -> None:
            if connection.execute(sql.format(id=next(ids) % 1000 + 1), prepare=False).rowcount != rows:
                raise SqlgateError(f"not {rows} rows: {sql}")

        return _sample(target.timings(run))


def held(target: Target) -> Sample:
    with psycopg.connect(target.url, autocommit=True) as connection:
        return _sample(target.timings(lambda: _refused(connection, _OVER_THRESHOLD, "55000")))


def doomed(target: Target) -> Sample:
    with psycopg.connect(target.url, autocommit=True) as connection:
        return _sample(target.timings(lambda: _refused(connection, "DELETE FROM counters", "54000")))


def _granted(target: Target, grant: Callable[[Connection], object]) -> Sample:
    """The statement that spends a grant. Getting the grant is not timed."""
    with psycopg.connect(target.url, autocommit=True) as connection:
        timings = target.timings(
            lambda: connection.execute(_OVER_THRESHOLD, prepare=False), before=lambda: grant(connection)
        )
    return Sample(statistics.median(timings), p99_ms=p99(timings))


def approved(target: Target) -> Sample:
    state_dir = target.own_gate.state_dir
    with Store(Scratch(state_dir)) as store:

        def approve(connection: Connection) -> None:
            _refused(connection, _OVER_THRESHOLD, "55000")
            [request] = store.grants.requests(time.time())
            approvals.decide(store, state_dir, request.id, True, "bench")

        return _granted(target, approve)


def with_token(target: Target) -> Sample:
    def offer(connection: Connection) -> None:
        config = target.own_gate.config
        token = sqlgate.mint_token("bench", operation="update", table="counters", rows=20, config=config)
        connection.execute(f"SET sqlgate.token = '{token}'")

    return _granted(target, offer)


def known_admission(target: Target) -> Sample:
    """The verdict and the risk score of a shape that has been seen, with a recent refusal to weigh."""
    agent = load(target.own_gate.config).policy.agent("bench")
    judge = Judge(Permissions(agent, read_catalog(Upstream.parse(target.direct_url))), "public")
    with tempfile.TemporaryDirectory() as folder, Store(Scratch(Path(folder))) as store:
        history, ids = AgentHistory(store, "bench"), count()
        history.refused(None)

        def admit() -> None:
            sql = b"UPDATE counters SET n = n + 1 WHERE id = %d" % next(ids)
            admission = judge.known(sql) or judge.admit(sql)
            if admission.refusal:
                raise admission.refusal
            history.assess(admission, admission.effects, injection=False)

        timings = target.timings(admit)
    return Sample(statistics.median(timings), p99_ms=p99(timings))


def prose(target: Target) -> Sample:
    """Megabytes of text a second."""
    with psycopg.connect(target.url, autocommit=True) as connection:
        ((size,),) = connection.execute("SELECT sum(octet_length(body)) FROM letters")
        timings = target.timings(lambda: connection.execute("SELECT body FROM letters"))
    return Sample(size / 1000 / statistics.median(timings))
