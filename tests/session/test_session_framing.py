"""However the client's bytes are cut, the inbox holds the same messages."""

from itertools import groupby, pairwise

from hypothesis import given, settings
from hypothesis import strategies as st
from support import raw

from sqlgate.wire.framing import MALFORMED, OVERSIZED, Inbox

LIMIT = 24
MESSAGES = st.lists(st.tuples(st.sampled_from("QPBESHddc"), st.binary(max_size=2 * LIMIT)), max_size=12)
CUTS = st.lists(st.integers(0, 300), max_size=40)
seeded = settings(derandomize=True, max_examples=300, deadline=None, database=None)


def framed(data, cuts):
    inbox = Inbox(LIMIT)
    for start, end in pairwise([0, *sorted(cuts), None]):
        inbox.feed(data[start:end])
    assert all(int.from_bytes(whole[1:5]) == len(whole) - 1 for whole in inbox)
    return [(chr(whole[0]), whole[5:]) for whole in inbox]


def with_copy_data_joined(messages):
    """COPY data is a stream, which the inbox may cut elsewhere."""
    joined = []
    for kind, run in groupby(messages, lambda message: message[0]):
        bodies = [body for _, body in run]
        joined += [(kind, body) for body in ([b"".join(bodies)] if kind == "d" else bodies)]
    return [message for message in joined if message != ("d", b"")]


@seeded
@given(MESSAGES, CUTS)
def test_messages_survive_any_cuts(messages, cuts):
    expected = [
        (chr(OVERSIZED), kind.encode()) if kind != "d" and len(body) + 4 > LIMIT else (kind, body)
        for kind, body in messages
    ]
    data = b"".join(raw.message(*message) for message in messages)
    for chosen in (cuts, range(len(data))):
        assert with_copy_data_joined(framed(data, chosen)) == with_copy_data_joined(expected)


@seeded
@given(MESSAGES, st.sampled_from([b"?\0\0\0\4", b"Q\0\0\0\3", b"d\x80\0\0\0", b"S\0\1\0\0"]), CUTS)
def test_nothing_follows_a_malformed_header(messages, header, cuts):
    sound = b"".join(raw.message(*message) for message in messages)
    *before, (last, _) = framed(sound + header + sound, cuts)
    assert last == chr(MALFORMED)
    assert with_copy_data_joined(before) == with_copy_data_joined(framed(sound, []))


@seeded
@given(st.lists(st.sampled_from([b"Q", b"d", b"\0\0\0", b"\0", b"\4", b"\7", b"\x20"])).map(b"".join), CUTS)
def test_any_bytes_are_framed_alike_however_cut(data, cuts):
    assert with_copy_data_joined(framed(data, cuts)) == with_copy_data_joined(framed(data, []))
