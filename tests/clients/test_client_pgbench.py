import pytest
from support.twins import run


@pytest.fixture(scope="module")
def pgbench(twins, pg_program):
    program = pg_program("pgbench")
    twins.agree(lambda url: run(program, "--initialize", "--no-vacuum", url).stdout, "bench")
    return program


@pytest.mark.parametrize("protocol", ["simple", "extended", "prepared"])
def test_transactions(twins, pgbench, protocol):
    def work(url):
        options = [
            "--no-vacuum",
            "--random-seed=1",
            "--client=2",
            "--transactions=20",
            f"--protocol={protocol}",
        ]
        return [line for line in run(pgbench, *options, url).stdout.splitlines() if "processed" in line]

    assert twins.agree(work, "bench") == ["number of transactions actually processed: 40/40"]


def test_its_vacuum_is_refused_and_it_carries_on(twins, pgbench):
    def work(url):
        return run(pgbench, "--select-only", "--transactions=5", url)

    work(twins.plain.url)  # it empties pgbench_history
    done = work(twins.urls["bench"])
    assert "VACUUM" in done.stderr
    assert "processed: 5/5" in done.stdout
