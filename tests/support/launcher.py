"""Starts `sqlgate serve` in a fork of a process that has already imported it, which saves most of a start.

A launcher runs one gate at a time. For each line of input, it prints the gate's process id and then its exit code.
"""

import atexit
import contextlib
import json
import os
import select
import signal
import subprocess
import sys
from pathlib import Path

_idle = []


def _new_launcher():
    command, pipe = [sys.executable, "-m", __name__], subprocess.PIPE
    launcher = subprocess.Popen(command, cwd=Path(__file__).parents[1], stdin=pipe, stdout=pipe, bufsize=0)
    atexit.register(launcher.stdin.close)
    return launcher


class Fork:
    """As much of Popen as the tests use."""

    def __init__(self, arguments, folder, environment, log):
        self._launcher = _idle.pop() if _idle else _new_launcher()
        self._launcher.stdin.write(json.dumps([arguments, str(folder), environment, str(log)]).encode() + b"\n")
        self.pid, self.returncode = int(self._launcher.stdout.readline()), None

    def poll(self, timeout=0):
        if self.returncode is None and select.select([self._launcher.stdout], [], [], timeout)[0]:
            self.returncode = int(self._launcher.stdout.readline())
            _idle.append(self._launcher)
        return self.returncode

    def wait(self, timeout=None):
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired("sqlgate serve", timeout)
        return self.returncode

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)


def _become_gate(arguments, folder, environment, log):
    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), 1)
    os.dup2(1, 2)
    if os.environ.get("FAULTY_DISK"):
        faults_disk.install()
    main(arguments, prog_name="sqlgate")


if __name__ == "__main__":
    import sqlgate.cli.serve  # noqa: F401
    from sqlgate.cli.main import main
    from support import faults_disk

    while line := sys.stdin.readline():
        if not (child := os.fork()):
            _become_gate(*json.loads(line))
        print(child, flush=True)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
