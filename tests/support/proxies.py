"""What stands before a hosted Postgres: a relay that filters the startup packet, and a real PgBouncer."""

import contextlib
import functools
import os
import shutil
import socket
import subprocess
import threading
from urllib.parse import urlsplit

import psycopg
import pytest

from sqlgate.demo.postgres import as_server, free_port
from sqlgate.wire import startup
from support.waiting import eventually


def _as_neon(parameters):
    return {name: value for name, value in parameters if name in ("user", "database", "options", "application_name")}


def _as_supavisor(parameters):
    given = dict(parameters)
    kept = {name: given[name] for name in ("user", "database")}
    path = dict(startup.split_options(given.get("options", ""))).get("search_path")
    return kept | ({"search_path": path} if path else {})


FILTERS = {"none": dict, "neon": _as_neon, "supavisor": _as_supavisor}


def at_port(url, port):
    return url.replace(f":{urlsplit(url).port}/", f":{port}/")


class Filter:
    """A relay to a server on loopback. `sent` holds all that clients have sent after their startup packets."""

    def __init__(self, port, like="none", records=True):
        self.target, self.sent, self.links = port, bytearray(), []
        self.frozen = set()
        """Links that swallow everything, as if the other end had vanished."""
        self.deaf_after = None
        """A link freezes once it has passed these bytes on."""
        self._keep, self._records = FILTERS[like], records
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()

    def cut(self):
        for link in list(self.links):
            with contextlib.suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._relay, args=(self._listener.accept()[0],), daemon=True).start()

    def _greeting(self, near):
        while True:
            size = int.from_bytes(near.recv(4, socket.MSG_WAITALL))
            packet = near.recv(max(size - 4, 0), socket.MSG_WAITALL)
            code = int.from_bytes(packet[:4])
            if code == startup.VERSION_3_0:
                return startup.startup_message(self._keep(startup.startup_parameters(packet[4:])))
            if code not in (startup.SSL_REQUEST, startup.GSSENC_REQUEST):
                return startup.packet(code, packet[4:])
            near.sendall(b"N")

    def _relay(self, near):
        self.links.append(near)
        with near, contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.target)) as far:
            for end in (near, far):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            far.sendall(self._greeting(near))
            threading.Thread(target=self._answer, args=(near, far), daemon=True).start()
            while data := near.recv(1 << 16):
                self.sent += data * self._records
                if near not in self.frozen:
                    if self.deaf_after and self.deaf_after in data:
                        self.frozen.add(near)
                    far.sendall(self._for_server(near, data))
            far.shutdown(socket.SHUT_RDWR)
        self.links.remove(near)

    def _for_server(self, near, data):
        return data

    def _for_client(self, near, data):
        return data

    def _answer(self, near, far):
        with contextlib.suppress(OSError):
            while data := far.recv(1 << 16):
                if near not in self.frozen:
                    near.sendall(self._for_client(near, data))
        with contextlib.suppress(OSError):
            if near not in self.frozen:
                near.shutdown(socket.SHUT_RDWR)


_shared_filter = functools.cache(functools.partial(Filter, records=False))


def through_chosen_filter(url):
    """SQLGATE_TEST_FILTER=neon or supavisor puts that relay behind every gate."""
    like = os.environ.get("SQLGATE_TEST_FILTER")
    return at_port(url, _shared_filter(urlsplit(url).port, like).port) if like else url


def set_pool_mode(server, port, mode):
    """As an operator would, under the clients that are connected."""
    console = {"host": "127.0.0.1", "port": port, "user": "shop", "password": server.password, "dbname": "pgbouncer"}
    with psycopg.connect(**console, autocommit=True, cursor_factory=psycopg.ClientCursor) as admin:
        admin.execute(f"SET pool_mode = '{mode}'")


@contextlib.contextmanager
def pgbouncer(server, **settings):
    """Yields its port. It logs the shop's owner in to any database of the server."""
    if not (program := shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")):
        assert os.environ.get("SQLGATE_TEST_REQUIRE_CLIENTS") != "1", "PgBouncer is not installed"
        pytest.skip("PgBouncer is not installed")
    port = free_port()
    own = {
        "listen_addr": "127.0.0.1",
        "listen_port": port,
        "unix_socket_dir": "",
        "admin_users": "shop",
        "auth_type": "scram-sha-256",
        "auth_file": server.write(f"users-{port}", f'"shop" "{server.password}"\n'.encode()),
    }
    lines = "".join(f"{name} = {value}\n" for name, value in (own | settings).items())
    text = f"[databases]\n* = host=127.0.0.1 port={server.port}\n[pgbouncer]\n{lines}"
    command = [program, "-q", server.write(f"pgbouncer-{port}.ini", text.encode())]
    with subprocess.Popen(command, **as_server()) as process:
        try:
            eventually(lambda: _listens(port))
            yield port
        finally:
            process.kill()


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
