"""Framing in both directions: how the stream was cut must change nothing that is passed on."""

import contextlib
import itertools
from unittest.mock import Mock

from support import raw

from sqlgate.admission.permit import Statement
from sqlgate.admission.verdict import Admission, Effects, Limit
from sqlgate.session.batch import Batch
from sqlgate.session.content_filter import ContentFilter
from sqlgate.session.downstream import Downstream
from sqlgate.session.execution import Execution
from sqlgate.session.portal import Portal
from sqlgate.session.replies import QUERIED, Expected, Replies
from sqlgate.session.transaction import Transaction
from sqlgate.sql.facts import Kind
from sqlgate.wire import framing, messages, parameters
from sqlgate.wire.messages import COPY_DATA, HEADER, ProtocolViolation

LONGEST, MAX_ROWS = 200, 5
JOURNAL = Mock(agent="a", reference=str)
CONTEXT = Mock(scanner=None, codec="utf-8", settings=Mock(token=""), overtakes=lambda *_: False)
HOST = Mock(epoch=0)


class Target:
    """An input is four chunk sizes and then a stream."""

    def __init__(self, _folder):
        binary = b"\0\0\0\1\0\1" + messages.data_row([b"\0\1\0\0\0\0\0\0\0\7", bytes(12)])[5:] + b"\0\0"
        streams = [
            raw.query("SELECT 1") + raw.extended("SELECT $1", b"1", None) + raw.SYNC,
            raw.parse("", types=(1700, 1007)) + raw.message("B", binary),
            raw.query("x" * 300) + raw.message("d", b"1\n" * 150) + raw.message("c"),
        ]
        self.seeds = [b"\1\7\x40\3" + stream for stream in streams]

    def check(self, data):
        sizes, stream = [size + 1 for size in data[:4]] or [1], data[4:]
        check_requests(stream, sizes)
        check_replies(stream, sizes)


def cut(stream, sizes):
    at = 0
    for size in itertools.cycle(sizes):
        if at >= len(stream):
            return
        yield stream[at : at + size]
        at += size


def split(stream):
    found = []
    while stream:
        size = HEADER.unpack_from(stream)[1] + 1
        assert 5 <= size <= len(stream)
        found.append(stream[:size])
        stream = stream[size:]
    return found


def framed(chunks):
    """The messages, with each run of COPY data as one."""
    inbox, found = framing.Inbox(LONGEST), []
    for chunk in chunks:
        inbox.feed(chunk)
    for is_data, run in itertools.groupby(inbox, lambda whole: whole[0] == COPY_DATA):
        wholes = list(run)
        assert split(b"".join(wholes)) == wholes
        found += [messages.message(COPY_DATA, b"".join(w[5:] for w in wholes))] if is_data else wholes
    return found


def check_requests(stream, sizes):
    found, types = framed([stream]), b""
    assert framed(cut(stream, sizes)) == found
    for whole in found:
        if whole[0] in (COPY_DATA, framing.OVERSIZED, framing.MALFORMED):
            continue
        assert whole in stream and len(whole) <= LONGEST + 1
        with contextlib.suppress(ProtocolViolation):
            rest = framing.fields(whole, 2)[2]
            if whole[0] == messages.PARSE:
                messages.parameter_types(types := rest)
            elif whole[0] == messages.BIND:
                parameters.decoded_parameters(rest, types)
                messages.without_result_formats(rest)


def check_replies(stream, sizes):
    """The server is trusted to speak the protocol, so the stream only supplies its rows and notices."""
    sent = [
        messages.report(messages.NOTICE, {b"M": b"-" + piece}) if piece[:1] == b"S" else messages.data_row([piece])
        for piece in stream.split(b"\0", 8)
        if piece[:1] != b"S" or b"\0" not in piece
    ]
    rows = sum(whole[0] == messages.DATA_ROW for whole in sent)
    notices = [whole for whole in sent if whole[0] == messages.NOTICE]
    sent = [whole for whole in sent if not any(whole is late for late in notices[MAX_ROWS:])]
    sent.append(raw.message("C", b"SELECT %d\0" % rows))
    effects = Effects(rows=Limit("select", MAX_ROWS))
    statement = Statement(b"", Admission(Kind.QUERY, effects=effects), None)
    downstream = Downstream(Mock(), CONTEXT, Transaction(), Batch(), JOURNAL, ContentFilter(CONTEXT, Mock(), ""), float)
    replies = Replies(HOST, CONTEXT, Transaction(), downstream, JOURNAL, float)
    replies.expect(Expected(QUERIED, True, Execution(statement, effects, Portal(statement), 0.0)))
    for chunk in cut(b"".join(sent) + messages.ready(b"I"), sizes):
        replies.receive(chunk)
    *passed, last = split(downstream.take())
    JOURNAL.reset_mock()
    assert not replies.owed
    assert passed == sent[: len(passed)]
    assert [*passed, last] == sent if rows <= MAX_ROWS else messages.report_fields(last)[b"C"] == b"54000"
    assert sum(whole[0] == messages.DATA_ROW for whole in passed) <= MAX_ROWS
