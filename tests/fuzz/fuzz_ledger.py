"""The ledger's reader and verifier: a changed file is reported as damage, or still says the same."""

import contextlib
import itertools
import struct

from sqlgate.ledger.files import LedgerError
from sqlgate.ledger.layout import Layout, compress
from sqlgate.ledger.reader import ChainReader
from sqlgate.ledger.records import Details, End, Event, Statement, Verdict
from sqlgate.ledger.verify import verify
from sqlgate.ledger.writer import Ledger

SPLICE = struct.Struct("!BHB")


class Target:
    """An input names a file, an offset and a count of bytes to remove; the rest goes in their place."""

    def __init__(self, folder):
        self._layout = layout = Layout(folder / "state")
        for chain in ("plain", "packed"):
            with contextlib.closing(Ledger(layout.root, chain)) as ledger:
                ledger.append(Statement("a", "c", "p", "DELETE ?", "tables"), Details("DELETE 1", b"\0\1"))
                ledger.append(Verdict("a", "c", 1, "p", True, "r", {"t": {"delete": 1}}, "", "", "", ""))
                ledger.append(End("c", 1, "committed"))
                ledger.append(Event("logout", facts={"a": [1]}), Details(content={"b": None}))
        compress(layout.records("packed", 1))
        compress(layout.details("packed", 1))
        folders = ("ledger", "details", "heads")
        paths = [
            *(path for name in folders for path in sorted((layout.root / name).iterdir())),
            layout.public_key,
        ]
        self._files = [(path, path.read_bytes()) for path in paths]
        self._said = self._read()
        self.seeds = [
            SPLICE.pack(index, at, len(content[at:][:255])) + content[at:][:255]
            for index, (_, content) in enumerate(self._files)
            for at in range(0, len(content), 255)
        ]

    def check(self, data):
        index, at, removed = SPLICE.unpack(data[: SPLICE.size].ljust(SPLICE.size, b"\0"))
        path, content = self._files[index % len(self._files)]
        at %= len(content) + 1
        path.write_bytes(content[:at] + data[SPLICE.size :] + content[at + removed :])
        said = reports = None
        try:
            with contextlib.suppress(LedgerError):
                said = self._read()
            with contextlib.suppress(LedgerError):
                reports = verify(self._layout.root)
        finally:
            path.write_bytes(content)
        if reports is not None and not any(report.damage or report.unsigned for report in reports):
            assert said == self._said

    def _read(self):
        said = []
        for chain in self._layout.segments():
            reader = ChainReader(self._layout, chain)
            for line in itertools.takewhile(bool, reader.lines(reader.segment_at(0))):
                record = reader.decode(line)
                said.append((record, reader.details(line[0], record)))
        return said
