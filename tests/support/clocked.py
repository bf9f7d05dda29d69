"""Runs sqlgate with a wall clock that a test can move: `python clocked.py OFFSET_FILE ARGUMENTS`."""

import sys
import time
from pathlib import Path

_real_time = time.time


class Clock:
    """Runs at the true speed, ahead by the seconds that a file holds."""

    def __init__(self, file):
        self._file = Path(file)

    def now(self):
        return _real_time() + float(self._file.read_text())

    def set(self, moment):
        draft = self._file.with_suffix(".draft")
        draft.write_text(str(moment - _real_time()))
        draft.replace(self._file)

    def advance(self, seconds):
        self.set(self.now() + seconds)

    @property
    def command(self):
        return (sys.executable, "-P", __file__, str(self._file))


if __name__ == "__main__":
    time.time = Clock(sys.argv[1]).now
    from sqlgate.cli.main import main

    main(sys.argv[2:], prog_name="sqlgate")
