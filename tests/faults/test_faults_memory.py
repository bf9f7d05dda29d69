"""The limits of the threat model, each passed far, by a gate that has little memory. -s shows its peak."""

import contextlib
import re
import resource
from pathlib import Path

import pytest
from support import raw
from support.faults_rig import LONG

from sqlgate.wire.messages import INT32

pytestmark = [
    pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux"),
    pytest.mark.timeout(600 if LONG else 120),
]
only_long = pytest.mark.skipif(not LONG, reason="set SQLGATE_TEST_LONG=1")
MB = 1 << 20
CAP = 512 * MB
POLICY = """
[agents.loud]
tables = { tickets = ["select", "update"] }
functions = ["repeat"]
thresholds = { bytes = "unlimited" }
budgets = { bytes = "unlimited" }

[agents.quiet]
"""


@pytest.fixture
def gate(faulty_gate, module_shop, request):
    gate = faulty_gate(POLICY, module_shop.url)
    resource.prlimit(gate.process.pid, resource.RLIMIT_DATA, (CAP, CAP))
    bystander = gate.connect("quiet")
    yield gate
    assert bystander.execute("SELECT 1").fetchone() == (1,)
    peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{gate.process.pid}/status").read_text())[1]
    print(f"{request.node.name}: {int(peak) >> 10} MB")


def test_a_message_larger_than_the_memory(gate):
    client = gate.raw("loud")
    client.send(b"Q", INT32.pack(CAP + 4))
    for _ in range(CAP // MB):
        client.send(bytes(MB))
    assert raw.sqlstates(client.read_until()) == ["54000"]
    assert raw.kinds(client.query("SELECT 1")) == "TDCZ"


def test_nesting(gate):
    assert raw.sqlstates(gate.raw("loud").query("SELECT 1" + "+1" * 30_000)) == ["54001"]


@only_long
def test_a_statement_whose_analysis_needs_more(gate):
    client = gate.raw("loud")
    client.socket.settimeout(500)
    assert raw.sqlstates(client.query("SELECT ARRAY[" + "abs(1)," * 4_000_000 + "1]")) in (
        ["54000"],
        ["54001"],
    )
    assert raw.kinds(client.query(f"SELECT 1 -- {'x' * MB}")) == "TDCZ"


def test_held_replies(gate):
    size = (10 if LONG else 1) * MB
    sql = f"UPDATE tickets SET open = open WHERE id <= 60 RETURNING repeat('x', {size})"
    replies = gate.raw("loud").query(sql)
    assert (raw.sqlstates(replies), raw.kinds(replies).count("D")) == (["54000"], 0)


@only_long
@pytest.mark.parametrize("names", ["statements", "portals"])
def test_names(gate, names):
    client = gate.raw("loud")
    client.exchange(raw.parse("SELECT 1", "one"), raw.query("BEGIN"))
    define = {
        "statements": lambda name: raw.parse("SELECT 1", name),
        "portals": lambda name: raw.bind("one", (), name),
    }
    replies = client.exchange(*(define[names](f"n{number}") for number in range(11_000)), raw.SYNC)
    assert raw.sqlstates(replies) == ["54000"]
    assert 9_999 <= len(replies) - 2 <= 10_000


@only_long
@pytest.mark.parametrize("names", ["statements", "portals"])
def test_names_that_are_few_but_large(gate, names):
    client, text = gate.raw("loud"), "x" * (60_000 if names == "statements" else 8 * MB)
    client.exchange(raw.parse("SELECT $1::text", "one"), raw.query("BEGIN"))
    for number in range(2 * CAP // len(text)):
        if names == "statements":
            request = raw.parse(f"SELECT 1 -- {text}", f"n{number}")
        else:
            request = raw.bind("one", [text.encode()], f"n{number}")
        if refused := raw.sqlstates(client.exchange(request, raw.SYNC)):
            break
    assert refused == ["54000"]


@only_long
@pytest.mark.parametrize("sql", ["UPDATE tickets SET body = $1 WHERE id = 0", "SELECT $1::text IS NULL"])
def test_a_pipeline_of_large_statements(gate, sql):
    client, value = gate.raw("loud"), b"x" * 8 * MB
    client.send(raw.parse(sql, "one"))
    for _ in range(2 * CAP // len(value)):
        client.send(raw.bind("one", [value]), raw.execute())
    assert raw.sqlstates(client.exchange(raw.SYNC)) == []


def test_an_agent_that_sends_and_never_reads_is_made_to_wait(gate):
    client = gate.raw("loud")
    client.socket.settimeout(5 if LONG else 0.5)
    requests, sent = raw.query(f"SELECT repeat('x', {MB}) -- {'x' * 1000}") * 1000, 0
    with contextlib.suppress(TimeoutError):
        while sent < 2 * CAP:
            client.send(requests)
            sent += len(requests)
    assert sent < 64 * MB


def test_a_startup_packet_that_claims_more(gate):
    with raw.RawClient(gate.port) as client:
        client.send(INT32.pack(10_005))
        assert raw.sqlstates(client.read_to_end()) == ["08P01"]


@only_long
def test_a_login_that_never_ends(gate):
    with raw.RawClient(gate.port) as client:
        client.socket.settimeout(60)
        client.send(INT32.pack(100))
        assert client.read_to_end() == []
