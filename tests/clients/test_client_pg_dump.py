import pytest
from support.twins import run


@pytest.fixture
def dump(pg_program):
    def dumped(url, *options):
        lines = run(pg_program("pg_dump"), *options, url).stdout.splitlines()
        # These two carry a random key.
        return [line for line in lines if not line.startswith(("\\restrict", "\\unrestrict"))]

    return dumped


@pytest.mark.parametrize("options", [(), ("--column-inserts",)], ids=["copy", "inserts"])
def test_the_dump_is_the_same(twins, dump, options):
    lines = twins.agree(lambda url: dump(url, *options), "backup")
    assert any("ada.visser@shop.example" in line for line in lines)


def test_a_refused_dump_then_an_allowed_one(twins, dump, pg_program):
    for table, reason in (("secrets", "no matching tables"), ("events_2025", "threshold")):
        assert reason in run(pg_program("pg_dump"), f"--table={table}", twins.url, status=1).stderr
    assert "CREATE TABLE public.tickets (" in twins.agree(lambda url: dump(url, "--table=tickets"))
