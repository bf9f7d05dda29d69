"""A gate whose disk can be broken, and a network that can be cut."""

import contextlib
import fcntl
import os
import select
import signal
import socket
import threading
import time
from urllib.parse import urlsplit

from sqlgate.ledger.layout import Layout, reading
from support.gate import Gate

LONG = os.environ.get("SQLGATE_TEST_LONG") == "1"
SEED = int(os.environ.get("SQLGATE_TEST_SEED", "1"))


class FaultyGate(Gate):
    def kill(self):
        self.process.send_signal(signal.SIGKILL)
        self.process.wait()

    def break_disk(self, plan):
        (self.folder / "fault.hits").write_text("")
        (self.folder / "fault.draft").write_text(plan)
        (self.folder / "fault.draft").replace(self.folder / "fault")

    def mend_disk(self):
        """Returns the calls that were failed."""
        with (self.folder / "fault.hits").open() as hits:
            fcntl.flock(hits, fcntl.LOCK_EX)
            (self.folder / "fault").unlink()
            return hits.read().splitlines()

    def chain(self):
        layout, chain = Layout(self.state_dir), b""
        for segment in layout.segments()["gate-0"]:
            with reading(layout.records("gate-0", segment)) as file:
                chain += file.read()
        return chain

    def events(self, name):
        return [row for row in self.ledger("--events") if row.get("event") == name]


class Link(threading.Thread):
    """One relayed connection, which can be cut at one of the client's packets."""

    MANNERS = ("lost", "late", "unanswered", "halved", "half answered")

    def __init__(self, near, far):
        super().__init__(daemon=True)
        self._near, self._far = near, far
        self._packets_left, self._manner = 0, ""
        self.was_cut, self.answers = False, b""
        self.before_packet = lambda: None

    def cut_at(self, packet, manner):
        self._packets_left, self._manner = packet, manner

    def run(self):
        with self._near, self._far, contextlib.suppress(OSError):
            while True:
                source = select.select([self._far, self._near], [], [])[0][0]
                if not (data := source.recv(1 << 16)):
                    return
                if source is self._far:
                    self.answers += data
                    self._near.sendall(data)
                    continue
                self.before_packet()
                self._packets_left -= 1
                if self._packets_left == 0:
                    self._cut(data)
                    return
                self._far.sendall(data)

    def _cut(self, data):
        self.was_cut = True
        if self._manner == "late":
            self._near.close()
            time.sleep(0.4)  # long enough for the gate to ask the server, and hear "in progress"
        self._far.sendall({"lost": b"", "halved": data[: len(data) // 2]}.get(self._manner, data))
        if self._manner not in ("lost", "halved") and select.select([self._far], [], [], 2)[0]:
            answer = self._far.recv(1 << 16)
            if self._manner == "half answered":
                self._near.sendall(answer[: len(answer) // 2])


class Network:
    """A relay to the server or gate that a URL names on loopback."""

    def __init__(self, url):
        self._listener = socket.create_server(("127.0.0.1", 0))
        port, self.links = urlsplit(url).port, []
        self.url = url.replace(f":{port}/", f":{self._listener.getsockname()[1]}/")
        threading.Thread(target=self._accept, args=(port,), daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self, port):
        with contextlib.suppress(OSError):
            while True:
                ends = self._listener.accept()[0], socket.create_connection(("127.0.0.1", port))
                for end in ends:
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self.links.append(link := Link(*ends))
                link.start()
