"""Both logins joined by a plain pipe, on uvloop in a thread: the wire layer with no gate above it."""

import asyncio
import contextlib
import queue
import threading

import uvloop

from sqlgate.wire import messages, scram, startup
from sqlgate.wire.conninfo import Upstream
from sqlgate.wire.greeting import CancelRequest, LoginFailed, greet
from sqlgate.wire.listener import Listener, bind
from sqlgate.wire.upstream import connect

SALT = b"a salt of 16 B.."
PASSWORDS = ("first-password", "second-password")
VERIFIERS = {"agent": [scram.derive_keys(password, SALT) for password in PASSWORDS]}
CANCEL_KEY = b"8 bytes!"


class Pipe(asyncio.Protocol):
    other = None

    def data_received(self, data):
        self.other.write(data)

    def connection_lost(self, exc):
        self.other.close()


class Relay:
    def __init__(self, upstream, tls, require_tls, login_seconds):
        self._upstream = Upstream.parse(upstream)
        self._tls = (tls, require_tls)
        self._login_seconds = login_seconds
        self._outcomes = queue.Queue()
        self.port = None

    def url(self, user="agent", password=PASSWORDS[0]):
        return f"postgresql://{user}:{password}@localhost:{self.port}/shop"

    def outcome(self):
        """How the next login ended: (Hello, verifier's index), a cancel key, or the exception."""
        return self._outcomes.get(timeout=20)

    async def handle(self, sock):
        try:
            async with asyncio.timeout(self._login_seconds):
                hello = await greet(sock, *self._tls)
                if isinstance(hello, CancelRequest):
                    self._outcomes.put(hello.key)
                    hello.channel.close()
                    return
                index = await hello.authenticate(SALT, VERIFIERS.get(hello.user, []))
        except (LoginFailed, ConnectionError, TimeoutError) as error:
            self._outcomes.put(error)
            return
        self._outcomes.put((hello, index))
        link = await connect(self._upstream, hello.settings)
        hello.channel.write(
            startup.authentication(startup.AUTH_OK)
            + b"".join(messages.parameter_status(*pair) for pair in link.parameters.items())
            + messages.message(startup.BACKEND_KEY, CANCEL_KEY)
            + messages.ready(b"I")
        )
        from_client, from_server = Pipe(), Pipe()
        from_server.other, early = hello.channel.detach(from_client)
        from_client.other, _ = link.channel.detach(from_server)
        from_client.data_received(early)


async def listen(port, handler):
    return Listener(bind("127.0.0.1", port), handler)


@contextlib.contextmanager
def running_relay(upstream, tls=None, require_tls=False, login_seconds=20):
    relay = Relay(upstream, tls, require_tls, login_seconds)
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        listener = runner.run(listen(0, relay.handle))
        relay.port = listener.port
        loop = runner.get_loop()
        thread = threading.Thread(target=loop.run_forever)
        thread.start()
        try:
            yield relay
        finally:
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            listener.close()
