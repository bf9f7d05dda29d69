"""Follows a page of the manual as a reader would.

| Block | What is done |
|---|---|
| `console` | Each `$` command runs, and must print what follows it, or succeed if nothing does |
| `toml` that opens with `# sqlgate.toml` or `# Add to sqlgate.toml` | The policy is written or extended |
| `python` | It runs, and must print what the comments on its `print` calls say |

In output, spacing is free, `...` is any text, and a time is any time. A record's or a request's id stands for the one
that was printed in its place, in later commands too.
"""

import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path

from sqlgate.demo.postgres import free_port
from support.waiting import eventually

ROOT = Path(__file__).parents[2]
_BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)
_COMMAND = re.compile(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)
_ID = r"\b(?:(?:gate-\d+|operator):\d+|[0-9a-f]{12})\b"
_TIME = r"\d{4}-\d\d-\d\dT[\d:.]+Z"
# These only read, and a record can reach the ledger just after the agent has its answer.
_MAY_LAG = re.compile(r"sqlgate (ledger|budget list|undo(?!.*--commit))")


class Reader(contextlib.ExitStack):
    """Its shell keeps its variables and its folder from one command to the next."""

    def __init__(self, folder, pg_bin, **variables):
        super().__init__()
        (folder / "fixtures").symlink_to(ROOT / "fixtures")
        self._log, self._saved = folder / "serve.log", folder / "variables"
        path = os.pathsep.join([str(Path(sys.executable).parent), str(pg_bin), os.environ["PATH"]])
        own = {"PATH": path, "PWD": str(folder), "PSQLRC": os.devnull, "LC_ALL": "C.UTF-8", "LANGUAGE": "en"}
        self._env = os.environ | own | {"SQLGATE_LISTEN": f"127.0.0.1:{free_port()}"} | variables
        self._ids, self._gate = {}, None

    def follow(self, page):
        """Returns the number of commands that it ran."""
        count = 0
        for kind, text in _BLOCK.findall((ROOT / page).read_text()):
            if kind == "console":
                for command, expected in _COMMAND.findall(text):
                    self._type(re.sub(_ID, lambda sample: self._ids[sample[0]], command), expected)
                    count += 1
            elif kind == "python":
                printed = "\n".join(re.findall(r"print\(.*  # (.*)", text))
                self._check(text, printed, *self._run(sys.executable, "-c", text))
            elif kind == "toml" and (heading := re.match(r"# (Add to )?sqlgate\.toml\n", text)):
                self._edit_policy(text, is_added=bool(heading[1]))
        return count

    def _type(self, command, expected):
        if command == "sqlgate serve &":
            return self._serve()
        shell = ("bash", "-ac", f'{command}\ncode=$?; env -0 >"$0"; exit $code', self._saved)
        result = self._run(*shell)
        if _MAY_LAG.match(command) and expected and not self._match(expected, result[1]):
            with contextlib.suppress(AssertionError):
                result = eventually(lambda: self._match(expected, (again := self._run(*shell))[1]) and again)
        self._env = dict(entry.split("=", 1) for entry in self._saved.read_text().split("\0")[:-1])
        return self._check(command, expected, *result)

    def _run(self, *command):
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        done = subprocess.run(command, cwd=self._env["PWD"], env=self._env, text=True, timeout=100, **options)
        return done.returncode, done.stdout

    def _check(self, command, expected, code, output):
        found = self._match(expected, output) if expected else code == 0
        assert found, f"{command}\nexited with {code} and printed:\n{output}\nThe manual says:\n{expected}"
        if expected:
            for sample, actual in zip(re.findall(_ID, expected), found.groups(), strict=True):
                assert self._ids.setdefault(sample, actual) == actual, f"{command}\nprinted {actual} for {sample}"

    def _match(self, expected, output):
        def pattern(piece):
            if piece == "...":
                return ".*?"
            return f"({_ID})" if re.fullmatch(_ID, piece) else _TIME if re.fullmatch(_TIME, piece) else re.escape(piece)

        pieces = re.split(rf"(\.\.\.|{_ID}|{_TIME})", expected)
        joined = " ?".join(pattern(" ".join(piece.split())) for piece in pieces)
        return re.fullmatch(joined, " ".join(output.split()))

    def _serve(self):
        with self._log.open("wb") as log:
            self._gate = subprocess.Popen(["sqlgate", "serve"], cwd=self._env["PWD"], env=self._env, stderr=log)
        self.callback(self._gate.wait, 30)
        self.callback(self._gate.terminate)
        self._await_log("listening on", 1)

    def _edit_policy(self, text, is_added):
        policy = Path(self._env["PWD"], "sqlgate.toml")
        loaded = self._log.read_text().count("loaded policy") if self._gate else 0
        draft = policy.with_suffix(".draft")
        draft.write_text(f"{policy.read_text()}\n{text}" if is_added else text)
        draft.replace(policy)
        if self._gate:
            self._await_log("loaded policy", loaded + 1)

    def _await_log(self, words, times):
        eventually(lambda: self._gate.poll() is not None or self._log.read_text().count(words) >= times, timeout=60)
        assert self._gate.poll() is None, self._log.read_text()
