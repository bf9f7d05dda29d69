"""Bad input gets a clear error, and other connections carry on."""

import random

import pytest
from support import raw
from support.raw import SYNC, RawClient
from support.session_policies import wide
from support.session_talk import brief, value

LIMIT = 1 << 20
FRAMING = {
    "unknown kind": raw.message("?"),
    "a password out of turn": raw.message("p", b"late\0"),
    "length under four": b"Q\0\0\0\3",
    "negative length": b"Q\xff\xff\xff\xff",
    "huge Sync": b"S\x7f\0\0\0",
}
BODIES = {
    "empty Query": raw.message("Q"),
    "unterminated Query": raw.message("Q", b"SELECT 1"),
    "text behind a zero byte": raw.message("Q", b"SELECT 1\0; DELETE FROM tickets\0"),
    "empty Parse": raw.message("P"),
    "Parse without its types": raw.message("P", b"\0SELECT 1\0"),
    "Parse short of a type": raw.message("P", b"\0SELECT $1\0\0\2\0\0\0\x17"),
    "empty Bind": raw.message("B"),
    "Bind short of a value": raw.parse("SELECT $1") + raw.message("B", b"\0\0\0\0\0\1\0\0\0\x09ab"),
    "short Bind of a setting": raw.parse("SELECT set_config($1, $2, false)") + raw.message("B", b"\0\0\0"),
    "empty Describe": raw.message("D"),
    "Describe of no known kind": raw.message("D", b"X\0"),
    "Close of no known kind": raw.message("C", b"X\0"),
    "Execute without its limit": raw.parse("DELETE FROM tickets") + raw.bind() + raw.message("E", b"\0"),
    "a Query inside a COPY": raw.query("COPY scratch FROM STDIN") + raw.query("DELETE FROM tickets"),
}


@pytest.fixture(scope="module")
def gate(start_module_gate):
    return start_module_gate(f'max_statement_size = "1MB"\n{wide()}')


@pytest.fixture(scope="module")
def bystander(gate):
    return gate.raw("writer")


@pytest.fixture
def client(gate, bystander):
    with gate.raw("writer") as client:
        yield client
    assert value(bystander, "SELECT count(*) FROM tickets") == "300"


@pytest.mark.parametrize("data", FRAMING.values(), ids=FRAMING)
def test_bytes_that_cannot_be_framed_end_the_connection(client, data):
    client.query("BEGIN; DELETE FROM tickets")
    client.send(data, raw.query("COMMIT"))
    assert brief(client.read_to_end()) == "E 08P01"


@pytest.mark.parametrize("data", BODIES.values(), ids=BODIES)
def test_a_malformed_message_is_a_protocol_violation(client, data):
    client.send(data, SYNC, raw.message("X"))
    assert raw.sqlstates(client.read_to_end())[0] == "08P01"


def test_a_bind_that_lacks_a_settings_name_is_an_error(client):
    replies = client.exchange(raw.extended("SELECT set_config($1, $2, false)"), SYNC)
    assert raw.kinds(replies) == "1EZ"


@pytest.mark.parametrize(
    "data",
    [
        raw.message("Q", b"SELECT '\xff'\0"),
        raw.message("Q", b"SELECT 1 -- \xc3\0"),
        raw.message("P", b"\0SELECT '\xed\xa0\x80'\0\0\0") + SYNC,
        raw.message("P", b"\xff\0SELECT 1\0\0\0") + SYNC,
        raw.extended("SELECT $1::text", b"\xff") + SYNC,
        raw.query(r"SELECT E'\xff'"),
    ],
)
def test_invalid_text(client, data):
    assert value(client, "SELECT 'a' -- a") == value(client, "SELECT 'a'") == "a"
    assert brief(client.exchange(data)).endswith("EZ 22021 I")
    assert value(client, "SELECT 1") == "1"


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT " + "1+" * 100_000 + "1",
        "SELECT " + "1+" * 30_000 + "1",
        "SELECT " + "(" * 20_000 + "1" + ")" * 20_000,
        "SELECT " + "(SELECT " * 5_000 + "1" + ")" * 5_000,
    ],
    ids=["long sum", "shorter sum", "parentheses", "subqueries"],
)
def test_absurd_nesting(client, sql):
    assert brief(client.query(sql)) == "EZ 54001 I"
    assert value(client, "SELECT 1") == "1"


def test_an_oversized_statement_is_refused_before_it_has_arrived(client):
    whole = raw.query(f"SELECT '{'x' * 2 * LIMIT}'")
    refusal = client.exchange(whole[:100])
    assert brief(refusal) == "EZ 54000 I"
    assert str(LIMIT) in refusal[0].fields["M"]
    client.send(whole[100:])
    assert value(client, "SELECT 1") == "1"


def test_an_oversized_parameter_fails_its_batch(client):
    batch = raw.extended("DELETE FROM tickets"), raw.extended("SELECT $1", b"x" * 2 * LIMIT), SYNC
    assert brief(client.exchange(*batch)) == "12C1EZ 54000 I"


def test_an_oversized_parse_does_not_leave_the_old_unnamed_statement(client):
    client.exchange(raw.parse("SELECT 'old'"), SYNC)
    client.exchange(raw.parse(f"SELECT '{'x' * 2 * LIMIT}'"), SYNC)
    assert brief(client.exchange(raw.bind(), raw.execute(), SYNC)) == "EZ 26000 I"


def test_damaged_conversations_cause_no_internal_error(gate, bystander):
    sound = [
        raw.query("BEGIN; SELECT 'é' FROM scratch"),
        raw.parse("SELECT set_config($1, $2, true) FROM scratch", "s", [25, 25]),
        raw.describe("S", "s"),
        raw.bind("s", [b"TimeZone", b"UTC"], "p"),
        raw.execute("p", 1),
        raw.close("P", "p"),
        SYNC,
    ]
    for seed in range(60):
        dice, parts = random.Random(seed), list(sound)
        body = bytearray(parts[index := dice.randrange(len(parts) - 1)][5:])
        at = dice.randrange(len(body))
        body[at : at + dice.choice([0, 1, 1, 99])] = dice.choice([b"", b"\0", b"\xff", b"\x7f\xff"])
        parts[index] = raw.message(chr(parts[index][0]), bytes(body))
        with RawClient.connect(gate.url("writer")) as client:
            client.send(*parts, raw.message("X"))
            assert "XX000" not in raw.sqlstates(client.read_to_end()), parts[index]
    assert value(bystander, "SELECT 1") == "1"
