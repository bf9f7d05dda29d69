import shutil
import subprocess
import sys
from pathlib import Path

import pytest


def benchmarks(*args):
    command = [sys.executable, "-m", "benchmarks", *args]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)


@pytest.mark.skipif(not shutil.which("pgbouncer") and not Path("/usr/sbin/pgbouncer").exists(), reason="no PgBouncer")
def test_a_workload_runs_all_three_ways():
    done = benchmarks("--only", "update-tiny", "--rounds", "1", "--seconds", "1")
    assert done.returncode == 0, done.stderr
    name, unit, direct, pooled, gated, _, ratio, *_ = done.stdout.splitlines()[-1].strip("| ").split(" | ")
    assert (name, unit) == ("update-tiny", "ms")
    assert float(direct) > 0
    assert float(ratio.removesuffix("x")) == pytest.approx(float(gated) / float(pooled), rel=0.05, abs=0.01)


def test_an_unknown_workload_is_named():
    done = benchmarks("--only", "nothing")
    assert done.returncode == 2
    assert "'nothing'" in done.stderr
