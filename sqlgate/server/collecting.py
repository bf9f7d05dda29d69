"""Copies a state folder's ledger to the shared store, and a copy from there to a folder.

Only what a signed head covers is sent, which is on disk and will never change. Details stay behind.
"""

import contextlib
import hashlib
import itertools
import logging
import socket
import threading
from collections.abc import Iterator
from operator import itemgetter
from pathlib import Path
from typing import Final

from sqlgate.errors import SqlgateError
from sqlgate.ledger import manifest as manifests
from sqlgate.ledger.checkpoints import Head
from sqlgate.ledger.files import LedgerError, replace, replacing
from sqlgate.ledger.layout import CHAIN_NAME, Layout, reading
from sqlgate.ledger.writer import Ledger
from sqlgate.policy.model import Policy
from sqlgate.store.ledgers import Ledgers, Position, Summary
from sqlgate.store.shared import SharedDatabase

log: Final = logging.getLogger(__name__)
_PAUSE_SECONDS: Final = 1.0
_LAST_PASS_SECONDS: Final = 5.0
_BATCH_BYTES: Final = 1 << 20


class Collector:
    """Asks the store how far it got, so that no outage or restart loses or repeats a record."""

    def __init__(self, state_dir: Path, ledgers: Ledgers) -> None:
        self._layout, self._ledgers = Layout(state_dir), ledgers
        self._sent: Summary | None = None

    def collect(self) -> None:
        layout = self._layout
        if not layout.public_key.exists():
            return
        public_key, content = layout.public_key.read_bytes(), layout.manifest.read_bytes()
        manifest = manifests.load(layout)
        heads = [manifests.signed_head(layout, manifest, chain) for chain in manifest.chains]
        summary = Summary(content, public_key, {head.chain: (head.seq, head.file_content) for head in heads})
        if summary == self._sent or content != layout.manifest.read_bytes():
            return
        gate = hashlib.sha256(public_key).hexdigest()[:16]
        for head in heads:
            self._send_records(gate, head)
        self._ledgers.add_summary(gate, socket.gethostname(), summary, self._sent)
        self._sent = summary

    def _send_records(self, gate: str, head: Head) -> None:
        at = self._ledgers.position(gate, head.chain)
        if at.last > head.seq:
            raise LedgerError(
                f"the store holds {head.chain} up to record {at.last}, beyond this folder's {head.seq}: "
                "was the state folder restored, or copied to another gate?"
            )
        for segment in self._layout.segments().get(head.chain, []):
            if segment < at.segment or at.last == head.seq:
                continue
            if segment > at.segment:
                if segment != at.last + 1:
                    log.warning("%s was pruned before record %d was collected", head.chain, at.last + 1)
                at = Position(segment - 1, segment, 0)
            with reading(self._layout.records(head.chain, segment)) as file:
                file.seek(at.size)
                while lines := file.readlines(_BATCH_BYTES)[: head.seq - at.last]:
                    batch = b"".join(lines)
                    at = Position(at.last + len(lines), segment, at.size + len(batch))
                    self._ledgers.add_records(gate, head.chain, at, batch)


@contextlib.contextmanager
def collecting(policy: Policy) -> Iterator[None]:
    """In a thread, for as long as the block runs, and once more at its end."""
    database, stop = SharedDatabase(policy), threading.Event()
    collector = Collector(policy.state_dir, Ledgers(database))

    def run() -> None:
        problem, last = "", False
        while not last:
            last = stop.wait(_PAUSE_SECONDS)
            try:
                collector.collect()
                problem = ""
            except (SqlgateError, OSError) as error:
                if str(error) != problem:
                    log.error("the ledger is not being collected: %s", error)
                problem = str(error)
        database.close()

    database.refuse_if_guarded()
    layout = Layout(policy.state_dir)
    for chain in layout.segments():
        if layout.commit_log(chain).exists():
            Ledger(policy.state_dir, chain).close()  # restores what a power cut lost, before anything is sent
    thread = threading.Thread(target=run, name="ledger-collect", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join(_LAST_PASS_SECONDS)


def write_out(ledgers: Ledgers, gate: str, folder: Path) -> None:
    summary = ledgers.summary(gate)
    if summary is None:
        raise SqlgateError(f"the store holds no ledger of gate {gate!r}; see `sqlgate ledger collected`")
    if folder.exists() and any(folder.iterdir()):
        raise SqlgateError(f"{folder} is not empty")
    layout = Layout(folder)
    layout.create()
    replace(layout.manifest, summary.manifest)
    replace(layout.public_key, summary.public_key)
    for chain, (seq, head) in summary.heads.items():
        if not CHAIN_NAME.fullmatch(chain):  # it becomes part of a path
            raise LedgerError(f"the store lists {chain!r}, which cannot name a chain")
        replace(layout.head(chain), head)
        for segment, batches in itertools.groupby(ledgers.records(gate, chain, seq), itemgetter(0)):
            with replacing(layout.records(chain, segment)) as file:
                file.writelines(lines for _, lines in batches)
