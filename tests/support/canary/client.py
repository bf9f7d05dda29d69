"""An agent's connection, which plays one conversation after another."""

from support.canary.oracle import Symptom, in_replies
from support.conversations import SYNC, WAIT, Player
from support.raw import RawClient, Reply, kinds

NUMBERED = "SELECT 'end of conversation "
CLEAN_UP = [[SYNC], [("query", "ROLLBACK")], [("query", "DISCARD ALL")]]


class BufferedClient(RawClient):
    def __init__(self, port):
        super().__init__(port)
        self._reader = self.socket.makefile("rb")

    def close(self):
        self._reader.close()
        super().close()

    def read(self):
        header = self._reader.read(5)
        size = int.from_bytes(header[1:]) - 4
        if len(header) < 5 or len(body := self._reader.read(size)) < size:
            raise ConnectionResetError("the connection was closed")
        return Reply(chr(header[0]), body)


class Performance:
    """One playing of a conversation. It ends with a statement that shows its number in the ledger."""

    def __init__(self, conversation, number, client, pg_version):
        self.conversation, self.number = conversation, number
        self.symptoms, self.is_connected = [], True
        self._client, self._player = client, Player(client, conversation.cuts, pg_version)
        self._talk = self._player.talk([*conversation.steps, *CLEAN_UP, [("query", f"{NUMBERED}{number}'"), WAIT]])
        self.replies = self._player.replies

    def go_on(self, narrow):
        """Plays up to the next outside event, and returns that. At the end, returns None."""
        start, event = len(self.replies), None
        try:
            event = next(self._talk, None)
        except OSError as error:
            self._lost(error)
        self.symptoms += in_replies(self.replies[start:], self.conversation.login.profile, narrow)
        if event is None and self.is_connected and not self._is_usable():
            self.symptoms.append(Symptom("the session is unusable", "", repr(self.replies[-8:])))
        return event

    def _is_usable(self):
        last = [reply for reply in self.replies[-30:] if reply.kind not in "SN"]
        return kinds(last).endswith("CZTDCZZ") and last[-1].body == b"I"

    def _lost(self, error):
        self.is_connected = False
        if isinstance(error, TimeoutError):
            self.symptoms.append(Symptom("the gate did not answer", "", repr(self.replies[-8:])))
            return
        self.replies += self._client.read_to_end()
        if not (self.replies and self.replies[-1].kind == "E" and self.replies[-1].fields["S"] == "FATAL"):
            self.symptoms.append(Symptom("the session ended with no FATAL", "", repr(self.replies[-8:])))
