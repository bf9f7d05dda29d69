"""Results and COPY data stream through, however slow the far end. Large statements stall nobody."""

import re
import select
import sys
from pathlib import Path

import pytest
from support import raw
from support.session_policies import wide
from support.session_talk import brief, rows, value
from support.waiting import eventually

MEGABYTES, MAX_GROWTH = 96, 50 << 20
RESULT = f"SELECT repeat('x', 8191) FROM generate_series(1, {MEGABYTES * 128})"
WAITS = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event = %s"


@pytest.fixture(scope="module")
def gate(start_module_gate):
    return start_module_gate(wide())


@pytest.fixture
def client(gate):
    """Fails the test if the gate's resident memory peaks too high meanwhile."""
    if sys.platform != "linux":
        pytest.skip("reads the peak from /proc")

    def peak():
        status = Path(f"/proc/{gate.process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) << 10

    before = peak()
    with gate.raw("writer") as client:
        yield client
    assert peak() - before < MAX_GROWTH


@pytest.mark.parametrize(
    "sql",
    [RESULT, f"COPY ({RESULT}) TO STDOUT", f"SELECT repeat('x', {MEGABYTES << 20})"],
    ids=["rows", "COPY", "one row"],
)
def test_a_reader_that_stalls_holds_the_server_back(client, module_shop, sql):
    client.send(raw.query(sql))
    eventually(lambda: module_shop.value(WAITS, ["ClientWrite"]))
    size = 0
    while (reply := client.read()).kind != "Z":
        size += len(reply.body)
    assert size >= MEGABYTES << 20


def test_an_agent_that_never_reads_is_held_back_though_the_gate_answers_alone(client):
    piece = raw.SYNC * 2000 + raw.message("d", bytes(30_000))  # stray COPY data is dropped
    client.socket.settimeout(2)
    with pytest.raises(TimeoutError):
        [client.send(piece) for _ in range(2000)]


def test_a_server_that_stalls_holds_a_copy_back(client, module_shop):
    piece = raw.message("d", (b"x" * 8191 + b"\n") * 8)
    pieces = iter([piece] * MEGABYTES * 16)
    with module_shop.connect(autocommit=False) as owner:
        owner.execute("LOCK scratch")
        client.send(raw.query("COPY scratch (label) FROM STDIN WHERE label = ''"))
        while select.select([], [client.socket], [], 0.3)[1]:
            client.send(next(pieces))
    for piece in pieces:
        client.send(piece)
    assert brief(client.exchange(raw.message("c"))) == "GCZ I"


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        (f"SELECT length('{'x' * (2 << 20)}')", 2 << 20),
        (f"SELECT count(*) FROM (VALUES {','.join(f'({n}, 1)' for n in range(20_000))}) AS v", 20_000),
        (f"SELECT count(*) FROM tickets WHERE id IN ({','.join(map(str, range(50_000)))})", 300),
    ],
    ids=["string", "VALUES", "IN"],
)
def test_a_large_statement_works_beside_other_connections(gate, sql, expected):
    client, bystander = gate.raw("writer"), gate.raw("writer")
    client.send(raw.query(sql))
    assert value(bystander, "SELECT 1") == "1"
    assert rows(client.read_until()) == [[b"%d" % expected]]


def test_a_large_statement_is_judged_like_any_other(gate):
    sql = f"SELECT '{'x' * (1 << 20)}', rolpassword FROM pg_authid"
    assert brief(gate.raw("writer").query(sql)) == "EZ 42501 I"


def test_past_the_default_limit_the_header_is_enough_to_refuse(gate):
    assert brief(gate.raw("writer").exchange(b"Q" + (65 << 20).to_bytes(4))) == "EZ 54000 I"
