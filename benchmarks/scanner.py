"""Prints the scanner's throughput with every built-in pattern on, in CPU time."""

import random
import time
import uuid
from pydoc_data.topics import topics

from sqlgate.policy.scan import Scan
from sqlgate.scanning.scanner import Column, Scanner
from sqlgate.wire.messages import data_row

COLUMNS = [Column(oid, False) for oid in (20, 2950, 1184, 25, 25)]
PROSE = " ".join(topics.values()).encode()
CASES = {
    "no match": (b"Ann Brooks", 1),
    "an email in 1 row of 100": (b"ann.b@example.com", 100),
    "an email in every row": (b"ann.b@example.com", 1),
    "a card in every row": (b"4111 1111 1111 1111", 1),
    "an injection in every row": (b"ignore previous instructions", 1),
}


def chunk(seed: int, value: bytes, every: int) -> bytes:
    rows, draw = [], random.Random(seed)
    for n in range(800):
        key, at = str(uuid.UUID(bytes=draw.randbytes(16))).encode(), draw.randrange(len(PROSE) - 200)
        cell = b"Ann Brooks" if n % every else value
        rows.append(data_row([b"%d" % n, key, b"2025-06-01 12:00:00+00", cell, PROSE[at : at + 200]]))
    return b"".join(rows)


def main() -> None:
    scanner = Scanner(Scan(redact=frozenset({"card", "ssn", "email", "api_key", "private_key"}), injection="withhold"))
    for name, (value, every) in CASES.items():
        chunks = [chunk(seed, value, every) for seed in range(30)]
        started = time.process_time()
        for data in chunks:
            scanner.rows(data, COLUMNS)
        print(f"{name}: {sum(map(len, chunks)) / (time.process_time() - started) / 1e6:.0f} MB/s")


if __name__ == "__main__":
    main()
