"""A real `sqlgate serve` in a temporary folder, for the demo and the benchmarks."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Final

from sqlgate.demo.postgres import free_port
from sqlgate.errors import SqlgateError

COMMAND: Final = (sys.executable, "-m", "sqlgate")
_PATIENCE: Final = 60  # seconds


def isolate_process() -> None:
    """Drops settings that are meant for a real database, and has any request to stop clean up."""
    for name in [name for name in os.environ if name.startswith(("PG", "SQLGATE_"))]:
        del os.environ[name]
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # a background job starts with SIGINT ignored
        signal.signal(number, signal.default_int_handler)


@contextlib.contextmanager
def listening(process: subprocess.Popen[bytes], port: int, log: Path) -> Iterator[None]:
    """Waits for a server that was just started, and ends it with the block."""
    try:
        deadline = time.monotonic() + _PATIENCE
        while not _answers(port):
            if process.poll() is not None or time.monotonic() > deadline:
                raise SqlgateError(f"{log.stem} did not start:\n{log.read_text(errors='replace')[-2000:]}")
            time.sleep(0.02)
        yield
    finally:
        process.terminate()
        try:
            process.wait(10)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def _answers(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@dataclass(frozen=True)
class LocalGate:
    folder: Path
    port: int

    @property
    def config(self) -> Path:
        return self.folder / "sqlgate.toml"

    @property
    def state_dir(self) -> Path:
        return self.folder / ".sqlgate"

    def run(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        """One of sqlgate's commands. Exit code 1 is a finding, and is for the caller to look at."""
        done = subprocess.run([*COMMAND, *arguments], cwd=self.folder, capture_output=True, text=True)
        if done.returncode not in (0, 1):
            raise SqlgateError(f"`sqlgate {' '.join(arguments)}` failed: {done.stderr.strip()}")
        return done

    def url(self, agent: str) -> str:
        return self.run("agent", "url", agent).stdout.strip()

    @contextlib.contextmanager
    def serving(self, *options: str) -> Iterator[subprocess.Popen[bytes]]:
        log = self.folder / "sqlgate.log"
        with log.open("ab") as file:
            process = subprocess.Popen(
                [*COMMAND, "serve", *options], cwd=self.folder, stdin=subprocess.DEVNULL, stdout=file, stderr=file
            )
        with listening(process, self.port, log):
            yield process


@contextlib.contextmanager
def local_gate(upstream: str, agents: str) -> Iterator[LocalGate]:
    """`agents` is the rest of the policy file."""
    with tempfile.TemporaryDirectory(prefix="sqlgate-") as name:
        gate = LocalGate(Path(name), free_port())
        gate.config.write_text(f'upstream = "{upstream}"\nlisten = "127.0.0.1:{gate.port}"\n\n{agents}')
        yield gate
