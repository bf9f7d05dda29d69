"""Judges large statements in other processes, so that they stall no other connection."""

import asyncio
import contextlib
import gc
import multiprocessing
import pickle
import resource
import signal
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import lru_cache
from typing import Any

from sqlgate.admission.judge import Judge
from sqlgate.admission.permissions import Permissions
from sqlgate.admission.verdict import Admission
from sqlgate.errors import SqlgateError
from sqlgate.policy.model import Agent
from sqlgate.replay.recorded_catalog import SharedContents, catalog_in
from sqlgate.server.supervisor import follow_parent
from sqlgate.sql.facts import Kind
from sqlgate.sql.grammar import too_complex

_MAX_MEMORY = 8 << 30
_RECYCLE_AFTER = 1 << 20  # bytes of text; the memory that its tree took is not given back otherwise


class AdmissionPool:
    def __init__(self) -> None:
        self._pool: ProcessPoolExecutor | None = None
        self._contents = SharedContents()

    def admit(self, judge: Judge, sql: bytes) -> "asyncio.Future[Admission]":
        return asyncio.ensure_future(self._admit(judge, sql))

    async def _admit(self, judge: Judge, sql: bytes) -> Admission:
        pool = self._pool = self._pool or ProcessPoolExecutor(2, multiprocessing.get_context("spawn"), _settle_in)
        catalog = self._contents.whole(judge.catalog).fields
        try:
            return await asyncio.get_running_loop().run_in_executor(
                pool, _admit, _pickled(judge.agent), catalog, judge.search_path, sql
            )
        except (BrokenProcessPool, MemoryError):
            if pool is self._pool:
                self.close()
            return Admission(Kind.QUERY, refusal=too_complex())
        finally:
            if len(sql) > _RECYCLE_AFTER and pool is self._pool:
                pool.shutdown(wait=False)
                self._pool = None

    def close(self) -> None:
        if self._pool:
            for process in list(self._pool._processes.values()):  # it has no public way to stop a job
                process.kill()
            self._pool.shutdown(wait=False, cancel_futures=True)
        self._pool = None


def _settle_in() -> None:
    follow_parent(signal.SIGKILL)
    with contextlib.suppress(ValueError):  # the limit is already lower
        resource.setrlimit(resource.RLIMIT_AS, (_MAX_MEMORY, resource.getrlimit(resource.RLIMIT_AS)[1]))


# A large policy and catalog travel as the same bytes each time, and are unpacked once.
@lru_cache(maxsize=8)
def _pickled(agent: Agent) -> bytes:
    return pickle.dumps(agent)


_unpickled = lru_cache(maxsize=8)(pickle.loads)


def _admit(agent: bytes, content: dict[str, Any], search_path: str, sql: bytes) -> Admission:
    gc.disable()  # it would scan the growing tree again and again
    try:
        if (catalog := catalog_in(content, None)) is None:
            raise SqlgateError("a statement came without its catalog")
        return Judge(Permissions(_unpickled(agent), catalog), search_path).admit(sql)
    finally:
        gc.enable()
