"""What keeps a gate healthy for months: the clock, expired credentials, disk space and the ledger's retention."""

import asyncio
import logging
import math
import shutil
import sys
import time
from pathlib import Path
from typing import Final

from sqlgate.errors import SqlgateError
from sqlgate.ledger import reserve, retention, row_files
from sqlgate.ledger.records import Event
from sqlgate.policy.model import Retention
from sqlgate.server.gate import Gate
from sqlgate.store.model import CLOCK_SKEW

log: Final = logging.getLogger(__name__)
_DAY: Final = 86_400
_EXPIRED_KEPT_SECONDS: Final = _DAY
_DELETED_AT_ONCE: Final = 500
_DISK_SECONDS: Final = 1.0
_SWEEP_SECONDS: Final = 60.0
_SHORTEST_SEGMENT_SECONDS: Final = 2.0
_WARN_SECONDS: Final = 3600.0
_PLENTY_BYTES: Final = 5 << 30
_PRUNE_SHARE: Final = 50  # a prune verifies the whole ledger, and may take one part in this many of the time


class Upkeep:
    """Its public methods are chores, to be run again and again. Only the first worker does what concerns them all."""

    def __init__(self, gate: Gate, is_first: bool) -> None:
        self._gate, self._is_first = gate, is_first
        self._state_dir = gate.policy.policy.state_dir
        self._offset_at_start = time.time() - time.monotonic()
        self._offset = math.inf
        """Of the wall clock from the monotonic one, when last looked at."""
        self._next_sweep = self._next_disk_check = self._next_warning = self._next_prune = 0.0
        self._recorded: tuple[Retention, float] | None = None
        if is_first:
            gate.store.add_indexes()
            reserve.keep(self._state_dir)

    async def tend_store(self) -> None:
        store, offset = self._gate.store, time.time() - time.monotonic()
        if offset < self._offset - CLOCK_SKEW:
            store.notice_clock(time.time())
        self._offset = offset
        if self._is_first and time.monotonic() > self._next_sweep:
            deleted = store.delete_credentials(self._safe_now() - _EXPIRED_KEPT_SECONDS, _DELETED_AT_ONCE)
            store.grants.delete_expired_rows(self._safe_now())
            for name, agent in self._gate.policy.policy.agents.items():
                if agent.budgets.per:
                    store.delete_expired_shares(name, agent.budgets.window, self._safe_now())
            self._next_sweep = time.monotonic() + _SWEEP_SECONDS * (deleted < _DELETED_AT_ONCE)

    async def watch_disk(self) -> None:
        if not self._is_first or (now := time.monotonic()) < self._next_disk_check:
            return
        self._next_disk_check = now + _DISK_SECONDS
        await asyncio.to_thread(reserve.keep, self._state_dir)
        await asyncio.to_thread(row_files.expire, self._state_dir, self._safe_now())
        disk = shutil.disk_usage(self._state_dir)
        if disk.free < min(disk.total // 5, _PLENTY_BYTES) and now > self._next_warning:
            self._next_warning = now + _WARN_SECONDS
            text = (
                f"the disk that holds the ledger has {disk.free / 2**20:,.1f} MB left, and when it is full every"
                " statement is refused: make room, run `sqlgate ledger prune`, or set [retention]"
            )
            log.warning("%s: %s", self._state_dir, text)
            self._gate.announce("disk", "", text, free_bytes=disk.free)

    async def apply_retention(self) -> None:
        if (wanted := self._gate.policy.policy.retention) is None:
            return
        ages = wanted.details, wanted.records
        period = min(_DAY, max(min(filter(None, ages)), _SHORTEST_SEGMENT_SECONDS))
        if self._recorded != (current := (wanted, time.time() // period)):
            # Only a finished segment is pruned, and it takes a record to finish one.
            self._gate.ledger.append(Event("retention", facts=wanted.model_dump(exclude_none=True)))
            if self._recorded:
                self._gate.ledger.end_segment_soon()
            self._recorded = current
        if not self._is_first or (started := time.monotonic()) < self._next_prune:
            return
        details, records = (int((self._safe_now() - age) * 1e6) if age else 0 for age in ages)
        try:
            if retention.is_due(self._state_dir, details, records):
                await _prune(self._state_dir, details, records)
        finally:
            pause = min(_SWEEP_SECONDS, *filter(None, ages))
            self._next_prune = time.monotonic() + max(pause, (time.monotonic() - started) * _PRUNE_SHARE)

    def _safe_now(self) -> float:
        """The time to delete by, which a clock that jumps forward does not move."""
        return min(time.time(), time.monotonic() + self._offset_at_start)


async def _prune(state_dir: Path, details_before: int, records_before: int) -> None:
    """In a process of its own, since verifying would hold the GIL. It is safe to interrupt."""
    now = time.time()
    options = [
        f"--{name}={math.ceil((now - before / 1e6) * 1000)}ms"
        for name, before in (("details", details_before), ("records", records_before))
        if before
    ]
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "sqlgate", "ledger", "prune", f"--state-dir={state_dir}", "--json", *options),
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
    )
    try:
        said = " ".join((await process.communicate())[0].decode(errors="replace").split())
    finally:
        if process.returncode is None:
            process.kill()
    if process.returncode:
        raise SqlgateError(f"[retention] is not being applied: {said}")
    log.info("pruned the ledger: %s", said)
