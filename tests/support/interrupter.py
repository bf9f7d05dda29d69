"""A relay that has the server fail one chosen message of a session, and words that error as a cancel."""

from sqlgate.wire import messages
from support import raw
from support.proxies import Filter
from support.scripted import CANCELLED

NAME = "interrupted"
"""The `application_name` of the sessions that it watches."""


def _failing(whole):
    """A message that fails where a cancel could have stopped this one, or None if there is no such place."""
    name = whole[5:].partition(b"\0")[0].decode()
    stand_ins = {"P": raw.parse(NAME, name), "B": raw.bind(NAME, portal=name), "E": raw.execute(NAME)}
    return (stand_ins | {"Q": raw.query(NAME)}).get(chr(whole[0]))


def _take_whole(buffer):
    while len(buffer) >= 5 and len(buffer) >= (size := messages.HEADER.unpack_from(buffer)[1] + 1):
        yield bytes(buffer[:size])
        del buffer[:size]


class Interrupter(Filter):
    def __init__(self, port):
        self.countdown = 0
        """The message that takes it to zero fails."""
        self._buffers = {}
        super().__init__(port, records=False)

    def _greeting(self, near):
        if NAME.encode() in (packet := super()._greeting(near)):
            self._buffers[near] = bytearray(), bytearray()
        return packet

    def _for_server(self, near, data):
        if near not in self._buffers:
            return data
        self._buffers[near][0].extend(data)
        return b"".join(map(self._count, _take_whole(self._buffers[near][0])))

    def _count(self, whole):
        if self.countdown and whole[0] in b"PBEQ":
            self.countdown -= 1
            return whole if self.countdown else _failing(whole)
        return whole

    def _for_client(self, near, data):
        if near not in self._buffers:
            return data
        self._buffers[near][1].extend(data)
        replies = _take_whole(self._buffers[near][1])
        return b"".join(CANCELLED if each[:1] == b"E" and b'"%b"' % NAME.encode() in each else each for each in replies)
