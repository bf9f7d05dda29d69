"""A blocking client that sends exactly the bytes it is given, and builders for the frontend's messages."""

import socket
import struct
from typing import NamedTuple

from psycopg.conninfo import conninfo_to_dict
from scramp import ScramClient

from sqlgate.wire import messages, startup
from sqlgate.wire.messages import INT16, INT32

SYNC = messages.SYNC_MESSAGE
FLUSH = messages.FLUSH_MESSAGE


def message(kind, body=b""):
    return messages.message(ord(kind), body)


def query(sql):
    return messages.query(startup.encode(sql))


def parse(sql, name="", types=()):
    return messages.parse(name.encode(), startup.encode(sql), struct.pack(f"!H{len(types)}I", len(types), *types))


def bind(statement="", parameters=(), portal="", binary_results=False):
    """Parameters are bytes in text format, or None."""
    names = f"{portal}\0{statement}\0".encode()
    results = INT16.pack(1) + INT16.pack(binary_results)
    return message("B", names + INT16.pack(0) + messages.data_row(parameters)[5:] + results)


def describe(kind, name=""):
    """`kind` is "S" for a statement or "P" for a portal."""
    return message("D", f"{kind}{name}\0".encode())


def close(kind, name=""):
    return message("C", f"{kind}{name}\0".encode())


def execute(portal="", max_rows=0):
    return message("E", f"{portal}\0".encode() + INT32.pack(max_rows))


def extended(sql, *parameters):
    """Parse, Bind and Execute of the unnamed statement, with no Sync."""
    return parse(sql) + bind(parameters=parameters) + execute()


class Reply(NamedTuple):
    kind: str
    body: bytes

    @property
    def fields(self):
        """Of an error or a notice: "C" is the SQLSTATE and "M" the message."""
        found = messages.report_fields(message(*self))
        return {code.decode(): value.decode(errors="replace") for code, value in found.items()}

    @property
    def values(self):
        """Of a DataRow."""
        return messages.values(self.body, 0)[0]


def kinds(replies):
    """A conversation in brief, such as "TDCZ"."""
    return "".join(reply.kind for reply in replies)


def sqlstates(replies):
    return [reply.fields["C"] for reply in replies if reply.kind == "E"]


class RawClient:
    def __init__(self, port):
        self.port = port
        self.socket = socket.create_connection(("127.0.0.1", port), timeout=20)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.welcome = []  # what came between the proof and the first ReadyForQuery

    @classmethod
    def connect(cls, url, **parameters):
        """Log in to a gate or a server on loopback, with further startup parameters."""
        given = conninfo_to_dict(url)
        client = cls(int(given["port"]))
        client.send(startup.startup_message({"user": given["user"], "database": given["dbname"]} | parameters))
        client.log_in(given.get("password"))
        return client

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self.socket.close()

    def log_in(self, password=None):
        """Go on from a startup packet to ReadyForQuery, by SCRAM, a plain password or trust."""
        if (method := self._authentication()[:4]) == INT32.pack(startup.AUTH_CLEARTEXT):
            self.send(message("p", password.encode() + b"\0"))
            self._authentication()
        elif method == INT32.pack(startup.AUTH_SASL):
            scram = ScramClient(["SCRAM-SHA-256"], "-", password)
            first = scram.get_client_first().encode()
            self.send(message("p", b"SCRAM-SHA-256\0" + INT32.pack(len(first)) + first))
            scram.set_server_first(self._authentication()[4:].decode())
            self.send(message("p", scram.get_client_final().encode()))
            scram.set_server_final(self._authentication()[4:].decode())
            self._authentication()
        self.welcome = self.read_until("ZE")
        assert self.welcome[-1].kind == "Z", self.welcome[-1].fields

    @property
    def cancel_key(self):
        return next(reply.body for reply in self.welcome if reply.kind == "K")

    def cancel(self, key=None):
        """Send a CancelRequest on a second connection, and wait for that one to be closed."""
        with RawClient(self.port) as second:
            second.send(startup.packet(startup.CANCEL_REQUEST, self.cancel_key if key is None else key))
            assert second.read_to_end() == []

    def send(self, *parts):
        self.socket.sendall(b"".join(parts))

    def read_bytes(self, size):
        data = bytearray()
        while len(data) < size:
            if not (chunk := self.socket.recv(size - len(data))):
                raise ConnectionResetError("the connection was closed")
            data += chunk
        return bytes(data)

    def read(self):
        kind, length = messages.HEADER.unpack(self.read_bytes(5))
        return Reply(chr(kind), self.read_bytes(length - 4))

    def read_until(self, last="Z"):
        """Replies up to and including the first whose kind is in `last`."""
        replies = [self.read()]
        while replies[-1].kind not in last:
            replies.append(self.read())
        return replies

    def read_to_end(self):
        """Replies until the peer hangs up."""
        replies = []
        try:
            while True:
                replies.append(self.read())
        except ConnectionError:
            return replies

    def exchange(self, *parts):
        self.send(*parts)
        return self.read_until()

    def query(self, sql):
        return self.exchange(query(sql))

    def _authentication(self):
        reply = self.read()
        assert reply.kind == "R", reply
        return reply.body
