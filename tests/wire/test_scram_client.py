"""The gate's side of a SCRAM login to the database, against a server that may not know the password."""

import asyncio

import pytest

from sqlgate.wire import scram
from sqlgate.wire.link import UpstreamError
from sqlgate.wire.scram_client import ClientExchange

SALT = b"sixteen bytes ok"


def begun(salt=SALT, offered=(scram.UNBOUND,), binding=None):
    client = ClientExchange(list(offered), binding)
    return client, scram.Exchange(client.mechanism, client.first, salt, binding)


def test_kept_keys_follow_the_password_and_the_salt():
    for password, salt in [("one", SALT), ("one", SALT), ("two", SALT), ("two", b"other"), ("one", SALT)]:
        client, server = begun(salt)
        final = asyncio.run(client.final(server.challenge, password))
        assert server.verify(final, [scram.derive_keys("wrong", salt)]) is None
        client.verify(server.verify(final, [scram.derive_keys(password, salt)])[1])


@pytest.mark.parametrize("answer", [b"", b"v=", b"v=" + b"A" * 43 + b"=", b"e=invalid-proof"])
def test_the_server_must_prove_itself(answer):
    client, server = begun()
    asyncio.run(client.final(server.challenge, "one"))
    with pytest.raises(UpstreamError, match="signature does not match"):
        client.verify(answer)


@pytest.mark.parametrize(
    ("old", "new"), [(b"r=", b"r=x"), (b"i=4096", b"i=1"), (b"i=4096", b"i=999999999"), (b"s=", b"s=x"), (b"r=", b"e=")]
)
def test_a_bad_challenge_gets_no_proof(old, new):
    client, server = begun()
    parts = (new + part.removeprefix(old) if part.startswith(old) else part for part in server.challenge.split(b","))
    with pytest.raises(UpstreamError, match="SCRAM exchange failed"):
        asyncio.run(client.final(b",".join(parts), "one"))


def test_a_removed_offer_of_binding_is_noticed():
    with pytest.raises(scram.ProtocolViolation, match="offer did not arrive"):
        begun(binding=b"certificate")
