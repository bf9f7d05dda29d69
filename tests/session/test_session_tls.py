"""TLS between an agent and a running gate, and the configurations that must not start one."""

import threading

import psycopg
import pytest
from support.gate import Gate
from support.session_policies import wide
from support.session_talk import is_running
from support.waiting import eventually


@pytest.fixture(scope="module")
def gate(start_module_gate, authority):
    return start_module_gate(f'[tls]\ncert = "{authority.server.cert}"\nkey = "{authority.server.key}"\n{wide()}')


@pytest.fixture
def connection(gate, authority):
    return gate.connect("writer", sslmode="verify-full", sslrootcert=authority.root, channel_binding="require")


def test_channel_binding_and_large_messages(connection):
    text = "x" * (8 << 20)
    assert connection.pgconn.ssl_in_use
    assert connection.execute("SELECT %s::text", [text]).fetchone()[0] == text


def test_plaintext_is_refused(gate):
    with pytest.raises(psycopg.OperationalError, match="TLS"):
        gate.connect("writer", sslmode="disable")


def test_cancel(connection, module_shop):
    sleep = "SELECT pg_sleep(25)"

    def cancel():
        eventually(lambda: is_running(module_shop, sleep))
        connection.cancel_safe()

    canceller = threading.Thread(target=cancel)
    canceller.start()
    with pytest.raises(psycopg.errors.QueryCanceled):
        connection.execute(sleep)
    canceller.join()
    assert connection.execute("SELECT 1").fetchone() == (1,)


@pytest.mark.parametrize(
    ("policy", "listen", "named"),
    [(wide(), "0.0.0.0", "allow_plaintext"), (wide() + "treshold = {}", "127.0.0.1", "thresholds")],
    ids=["beyond loopback without TLS", "misspelt key"],
)
def test_the_gate_does_not_start(tmp_path, module_shop, policy, listen, named):
    gate = Gate(tmp_path, policy, module_shop.url)
    gate.env["SQLGATE_LISTEN"] = f"{listen}:{gate.port}"
    done = gate.cli("serve")
    assert done.returncode == 2
    assert named in done.stderr
