"""COPY is counted against the same thresholds and budgets as any other statement."""

from types import SimpleNamespace

import psycopg
import pytest
from support import raw
from support.session_talk import brief, value

from sqlgate.session.replies import _framing_rows

POLICY = """
[agents.loader]
tables = { scratch = ["select", "insert"], tickets = ["select"] }
thresholds = { insert = 10, select = 10, bytes = "4kB" }

[agents.thrifty]
tables = { scratch = ["select", "insert"], tickets = ["select"] }
budgets = { insert = 15, select = 15 }
"""
OverLimit = psycopg.errors.ProgramLimitExceeded


@pytest.fixture(scope="module")
def gate(start_module_gate):
    return start_module_gate(POLICY)


@pytest.fixture
def kept(module_shop):
    yield lambda: module_shop.value("SELECT count(*) FROM scratch")
    module_shop.run("DELETE FROM scratch")


def load(connection, count, options="FORMAT text"):
    with connection.cursor().copy(f"COPY scratch (id) FROM STDIN ({options})") as copy:
        copy.set_types(["integer"])
        for number in range(count):
            copy.write_row([number])


def dump(connection, count, options="FORMAT text", column="id"):
    with connection.cursor().copy(f"COPY (SELECT {column} FROM tickets LIMIT {count}) TO STDOUT ({options})") as copy:
        return b"".join(copy)


@pytest.mark.parametrize("options", ["FORMAT text", "FORMAT csv", "FORMAT binary"])
def test_copy_from_is_held_to_the_insert_threshold(gate, kept, options):
    connection = gate.connect("loader")
    with pytest.raises(OverLimit, match="11"):
        load(connection, 11, options)
    assert kept() == 0
    load(connection, 10, options)
    assert kept() == 10


@pytest.mark.parametrize("options", ["FORMAT text", "FORMAT csv, HEADER", "FORMAT binary"])
def test_copy_to_is_held_to_the_row_threshold(gate, module_shop, options):
    connection = gate.connect("loader")
    with pytest.raises(OverLimit):
        dump(connection, 11, options)
    with module_shop.connect() as direct:
        assert dump(connection, 10, options) == dump(direct, 10, options)


def test_copy_to_is_held_to_the_byte_threshold(gate):
    with pytest.raises(OverLimit, match="byte"):
        dump(gate.connect("loader"), 2, column="repeat(body, 100)")


def test_binary_rows_that_end_like_the_trailer_are_counted(gate):
    with pytest.raises(OverLimit):
        dump(gate.connect("loader"), 11, "FORMAT binary", r"'\x6400000006ffff'::bytea")


def test_copies_add_up_to_a_budget(gate, kept):
    load(gate.connect("thrifty"), 10)
    with pytest.raises(OverLimit, match="budget"):
        load(gate.connect("thrifty"), 6)
    assert kept() == 10
    dump(gate.connect("thrifty"), 10)
    with pytest.raises(OverLimit, match="budget"):
        dump(gate.connect("thrifty"), 6)


def test_data_sent_behind_a_denied_copy_is_dropped(gate):
    client = gate.raw("loader")
    replies = client.exchange(raw.query("COPY tickets (id) FROM STDIN"), raw.message("d", b"0\n"), raw.message("c"))
    assert brief(replies) == "EZ 42501 I"
    assert value(client, "SELECT count(*) FROM tickets") == "300"


def test_a_bad_row_is_reported_before_the_copy_ends(gate, kept):
    client = gate.raw("loader")
    assert (
        brief(client.exchange(raw.query("COPY scratch (id) FROM STDIN"), raw.message("d", b"1\nx\n"))) == "GEZ 22P02 I"
    )
    client.send(raw.message("d", b"2\n"), raw.message("c"))
    assert value(client, "SELECT count(*) FROM scratch") == "0"


def test_leaving_in_the_middle_of_a_copy_keeps_nothing(gate, module_shop):
    with gate.raw("loader") as client:
        client.send(raw.query("COPY scratch (id) FROM STDIN"), raw.message("d", b"1\n"))
        client.read_until("G")
    with module_shop.connect(autocommit=False) as owner:
        owner.execute("SET lock_timeout = '15s'; LOCK scratch")
        assert owner.execute("TABLE scratch").fetchall() == []


def test_an_empty_binary_copy_has_no_rows(gate):
    gate.raw("loader").query("COPY (SELECT WHERE false) TO STDOUT (FORMAT binary)")
    assert gate.ledger()[-1]["rows"] == 0


TRAILER = raw.message("d", b"\xff\xff")
LOOKALIKE = raw.message("d", b"\0\1" + len(TRAILER).to_bytes(4) + TRAILER)


@pytest.mark.parametrize(
    ("data", "trailers"), [(LOOKALIKE, 0), (LOOKALIKE * 2, 0), (LOOKALIKE + TRAILER, 1), (TRAILER, 1)]
)
def test_a_binary_row_that_ends_like_the_trailer_is_a_row(data, trailers):
    execution = SimpleNamespace(statement=SimpleNamespace(admission=SimpleNamespace(options={"binary"})))
    assert _framing_rows(execution, data, 0, len(data)) == trailers
