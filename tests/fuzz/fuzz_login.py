"""Startup and SCRAM: a login fails cleanly, or else it carried the one right proof."""

import base64
from unittest import mock

from scramp import ScramClient
from support import raw

from sqlgate.wire import greeting, scram, startup
from sqlgate.wire.channel import Channel
from sqlgate.wire.messages import INT32

SALT, NONCE = b"a salt of 16 B..", bytes(18)
VERIFIERS = [scram.derive_keys(password, SALT) for password in ("other", "right")]


class Transport:
    closing = False

    def write(self, data):
        pass

    def get_extra_info(self, name):
        return None

    def is_closing(self):
        return self.closing

    def close(self):
        self.closing = True

    abort = close


class Target:
    """An input is all that a client sends before it hangs up. The server's nonce is fixed."""

    def __init__(self, _folder):
        client = ScramClient(["SCRAM-SHA-256"], "-", "right", c_nonce="abc")
        first = client.get_client_first().encode()
        client.set_server_first(f"r=abc{base64.b64encode(NONCE).decode()},s={base64.b64encode(SALT).decode()},i=4096")
        final = client.get_client_final().encode()
        self._proof = [first, final[:-2]]  # the last character of base64 has two spare bits
        login = raw.message("p", b"SCRAM-SHA-256\0" + INT32.pack(len(first)) + first) + raw.message("p", final)
        hello = {"user": "a", "options": r"-c a=b\ c --d-e=f", "_pq_.x": "1", "replication": "off"}
        self.seeds = [
            startup.startup_message({"user": "a"}) + login,
            startup.packet(startup.SSL_REQUEST) + startup.startup_message(hello) + login,
            startup.packet(startup.GSSENC_REQUEST) + startup.packet(startup.CANCEL_REQUEST, bytes(8)),
        ]

    def check(self, data):
        channel = Channel()
        channel.connection_made(Transport())
        channel.data_received(data[: startup.MAX_PACKET * 2])
        channel.connection_lost(None)

        async def opened(*_):
            return channel, "peer"

        async def no_pause(_):
            pass

        with (
            mock.patch.object(greeting, "_open", opened),
            mock.patch.object(scram.secrets, "token_bytes", lambda _: NONCE),
            mock.patch.object(greeting.asyncio, "sleep", no_pause),  # the pause after a wrong password
        ):
            try:
                self._log_in(data).send(None)
            except (StopIteration, greeting.LoginFailed, ConnectionError):
                return
        raise AssertionError("the login waits for a peer that has gone")

    async def _log_in(self, data):
        hello = await greeting.greet(None, None, require_tls=False)
        if isinstance(hello, greeting.Hello):
            assert hello.user and all(map(startup.is_setting, hello.settings))
            assert await hello.authenticate(SALT, VERIFIERS) == 1
            assert all(part in data for part in self._proof)
