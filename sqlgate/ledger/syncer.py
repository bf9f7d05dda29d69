"""The slow half of writing: waiting for the disk, moving the head, compressing old segments."""

import logging
import os
from collections.abc import Callable, Mapping
from queue import SimpleQueue
from threading import Thread

from sqlgate.ledger.checkpoints import Head
from sqlgate.ledger.commit_log import CommitLog
from sqlgate.ledger.files import Appender, LedgerError, locked, open_private, sync_data
from sqlgate.ledger.layout import Layout, compress

log = logging.getLogger(__name__)


class Worker:
    """A thread that runs jobs in order. It wakes sooner than an executor, having no futures to settle."""

    def __init__(self, name: str) -> None:
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._thread = Thread(target=self._run, name=name, daemon=True)

    def submit(self, job: Callable[[], None]) -> None:
        if self._thread.ident is None:
            self._thread.start()
        self._jobs.put(job)

    def finish(self) -> None:
        if self._thread.ident is not None:
            self._jobs.put(None)
            self._thread.join()

    def _run(self) -> None:
        while job := self._jobs.get():
            job()


class Syncer:
    """Makes files durable. Only the two waits are for another thread, where each call must fight for the GIL."""

    def __init__(self, layout: Layout, chain: str) -> None:
        self._head = open_private(layout.head(chain))
        self._head_has_moved = False
        self.log: CommitLog | None = None
        self.failure = ""

    @property
    def is_behind(self) -> bool:
        return self._head_has_moved or bool(self.log and self.log.used)

    def stage(self, segment: int, details: Appender, records: Appender, rows: Mapping[int, Appender]) -> bool:
        """Copies what is not yet durable to the commit log, if there is one and it has room."""
        return bool(self.log and self._attempt(self.log.add, segment, details, records, rows))

    def sync_log(self) -> None:
        if self.log:
            self._attempt(self.log.sync)

    def sync_in_place(self, *files: Appender) -> None:
        for file in files:
            self._attempt(file.sync)
        if self.log:
            self._attempt(self.log.clear)
        self.sync_head()

    def move_head(self, head: Head) -> None:
        """A head that lags after a power cut is harmless, so commits do not wait for it to reach the disk."""
        self._attempt(os.pwrite, self._head, head.file_content, 0)
        self._head_has_moved = True

    def sync_head(self) -> None:
        if self._head_has_moved:
            self._attempt(sync_data, self._head)
            self._head_has_moved = False

    def close(self) -> None:
        os.close(self._head)
        if self.log:
            self.log.close()

    def _attempt(self, step: Callable[..., object], *arguments: object) -> object:
        """Linux drops the pages that a failed sync could not write, so no later success can be believed."""
        if not self.failure:
            try:
                return step(*arguments)
            except OSError as error:
                self.failure = f"cannot sync the ledger: {error}. Check the disk, then restart sqlgate"
        raise LedgerError(self.failure)


def compress_before(layout: Layout, chain: str, current: int) -> None:
    try:
        with locked(layout.lock(f"{chain}.archive")):
            for segment in layout.segments().get(chain, []):
                if segment < current:
                    compress(layout.details(chain, segment))
                    compress(layout.records(chain, segment))
    except OSError as error:
        log.warning("cannot compress an old ledger segment, which stays as it is: %s", error)
