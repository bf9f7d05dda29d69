"""The application's own JWT as the password, with its keys served on loopback."""

import asyncio
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import jwt
import psycopg
import pytest
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from jwt.algorithms import get_default_algorithms
from support.stores import store_database
from support.tenants import column, refusal
from support.waiting import eventually

from sqlgate.policy.identity import Jwt
from sqlgate.trust import jwts
from sqlgate.wire.greeting import Hello

SECRET = "a secret of the application, which is long enough for any of the hashes"
KEYS = {
    "RS256": rsa.generate_private_key(65537, 2048),
    "ES256": ec.generate_private_key(ec.SECP256R1()),
    "EdDSA": ed25519.Ed25519PrivateKey.generate(),
}
POLICY = """
[roles.tenant]
claims = ["tenant"]
tables = {{ docs = ["select"] }}
row_filters = {{ docs = "tenant = :tenant" }}
pinned_settings = {{ "request.jwt.claims" = ":claims" }}

[agents]
keyed = {{ roles = "tenant", jwt = {{ jwks_url = "{url}", issuer = "app", audience = "db" }} }}
cut_off = {{ roles = "tenant", jwt = {{ jwks_url = "{url}/down", issuer = "app", audience = "db" }} }}
shared = {{ roles = "tenant", jwt = {{ secret = "{secret}", issuer = "app", audience = "db" }} }}
filed = {{ roles = "tenant", jwt = {{ secret_file = "jwt.secret", audience = "db" }} }}
open = {{ tables.docs = ["select"], jwt = {{ secret = "{secret}" }} }}
"""
TITLES = "SELECT title FROM docs ORDER BY id"


class Issuer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Keys)
        self.url, self.requests = f"http://127.0.0.1:{self.server_port}/keys", 0
        self.publish(*KEYS)
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def publish(self, *names):
        keys = [get_default_algorithms()[n].to_jwk(KEYS[n].public_key(), as_dict=True) | {"kid": n} for n in names]
        unusable = [{"kty": "oct", "k": jwt.utils.base64url_encode(SECRET.encode()).decode()}, {"kty": "new"}]
        self.body = json.dumps({"keys": unusable + keys}).encode()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Keys(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        self.send_response(503 if self.path.endswith("down") else 200)
        self.end_headers()
        self.wfile.write(self.server.body)

    def log_message(self, *_):
        pass


def token(algorithm="HS256", key=None, **changes):
    claims = {"iss": "app", "aud": "db", "exp": int(time.time()) + 3600, "sub": "u1", "tenant": 8} | changes
    claims = {name: value for name, value in claims.items() if value is not None}
    key = None if algorithm == "none" else key or KEYS.get(algorithm, SECRET)
    return jwt.encode(claims, key, algorithm, {"kid": algorithm})


@pytest.fixture(scope="module")
def gate(docs, start_module_gate):
    """With a shared store, where the other tests of claims have a local one."""
    with Issuer() as issuer, store_database(docs.server) as store:
        gate = start_module_gate(
            POLICY.format(url=issuer.url, secret=SECRET), env={"SQLGATE_STORE": store, "SQLGATE_STORE_TIMEOUT": "30s"}
        )
        yield gate
        gate.stop()


@pytest.fixture
def log_in(gate, docs):
    def connect(agent, password):
        return psycopg.connect(
            host="127.0.0.1", port=gate.port, dbname=docs.name, user=agent, password=password, autocommit=True
        )

    return connect


@pytest.mark.parametrize(("agent", "algorithm"), [*(("keyed", name) for name in KEYS), ("shared", "HS512")])
def test_a_token_supplies_the_claims(log_in, agent, algorithm):
    with log_in(agent, token(algorithm, app={"plan": "é"})) as connection:
        assert column(connection, TITLES) == ["eight"]
        assert column(connection, "SELECT current_setting('request.jwt.claims')::jsonb #>> '{app,plan}'") == ["é"]


@pytest.mark.parametrize(
    ("agent", "made", "message"),
    [
        ("shared", {"exp": 1}, "has expired"),
        ("shared", {"exp": None}, 'lacks the claim "exp"'),
        ("shared", {"exp": "soon"}, "is not a JWT"),
        ("shared", {"nbf": 2**40}, "is not valid yet"),
        ("shared", {"iss": "ap"}, "from another issuer"),
        ("shared", {"aud": "other"}, "for another audience"),
        ("shared", {"aud": None}, 'lacks the claim "aud"'),
        ("shared", {"tenant": None}, 'lacks the claim "tenant"'),
        ("shared", {"tenant": ""}, 'lacks the claim "tenant"'),
        ("shared", {"tenant": "7\0"}, "NUL"),
        ("shared", {"key": SECRET.upper()}, "not signed by a key"),
        ("shared", {"algorithm": "none"}, "not signed by a key"),
        ("shared", {"algorithm": "RS256"}, "not signed by a key"),
        ("keyed", {"algorithm": "HS256"}, "not signed by a key"),
        ("cut_off", {"algorithm": "RS256"}, "cannot get the keys"),
        ("open", {}, "for another audience"),
    ],
)
def test_a_token_is_refused_with_its_cause(log_in, agent, made, message):
    with pytest.raises(psycopg.OperationalError, match=message):
        log_in(agent, token(**made))


def test_minted_credentials_work_beside_tokens(gate, log_in):
    assert column(gate.connect("shared", {"tenant": 8}), TITLES) == ["eight"]
    assert len(column(gate.connect("open"), TITLES)) == 3
    for password in ("wrong", "a.b.c"):
        with pytest.raises(psycopg.OperationalError, match="password authentication failed"):
            log_in("open", password)


def test_a_secret_in_a_file(gate, log_in):
    with pytest.raises(psycopg.OperationalError, match="cannot get the keys"):
        log_in("filed", token())
    (gate.folder / "jwt.secret").write_text(f"\ufeff{SECRET}\r\n")
    log_in("filed", token()).close()


def test_expiry_ends_the_connection(gate, log_in):
    def log_in_briefly(seconds=iter([1, 2, 4, 8])):  # noqa: B008  # a slow login may outlast the shortest
        try:
            return log_in("shared", token(tenant="brief", exp=time.time() + next(seconds)))
        except psycopg.OperationalError:
            return None

    with eventually(log_in_briefly, timeout=60) as connection:
        name = gate.ledger("--events", "--claim", "tenant=brief")[-1]["connection"]
        eventually(lambda: gate.ledger("--events", "--connection", name)[-1]["event"] == "logout", timeout=60)
        assert "expired" in str(refusal(connection, "SELECT"))


def test_a_token_can_be_revoked_and_only_its_identity_is_in_the_chain(gate, log_in):
    password = token(tenant="gone", email="someone@example.com")
    with log_in("shared", password) as connection:
        connection.execute("SELECT")
    login, statement = gate.ledger("--events", "--claim", "tenant=gone")
    assert statement["claims"] == {"sub": "u1", "tenant": "gone"}
    stored = {path: path.read_bytes() for path in gate.state_dir.glob("[ld]*/*") if path.is_file()}
    assert {path.parent.name for path, content in stored.items() if b"someone@" in content} == {"details"}
    assert not any(secret.encode() in content for content in stored.values() for secret in (SECRET, password))
    gate.output("agent", "revoke", "shared", "--id", login["facts"]["credential"])
    with pytest.raises(psycopg.OperationalError, match="was revoked"):
        log_in("shared", password)


@pytest.mark.parametrize(
    ("peer", "encrypted", "is_private"),
    [
        ("127.0.0.1:5", False, True),
        ("[::1]:5", False, True),
        ("192.0.2.1:5", True, True),
        ("192.0.2.1:5", False, False),
    ],
)
def test_a_token_is_asked_for_only_over_tls_or_loopback(peer, encrypted, is_private):
    assert Hello(None, peer, encrypted, "a", "b", {}, None).is_private == is_private


def test_keys_rotate_and_are_not_trusted_for_ever(monkeypatch):
    monkeypatch.setattr(jwts, "_PAUSE_SECONDS", 0)
    monkeypatch.setattr(jwts, "KEYS_SECONDS", 3600)

    async def story(issuer, verify):
        issuer.publish("RS256")
        await asyncio.gather(*(verify("RS256") for _ in range(10)))
        assert issuer.requests == 1
        issuer.publish("ES256")
        await verify("ES256")
        with pytest.raises(jwts.BadToken):
            await verify("RS256")
        issuer.body = b"<html>"
        await verify("ES256")
        monkeypatch.setattr(jwts, "KEYS_SECONDS", 0)
        with pytest.raises(jwts.KeysUnavailable, match="not a JWKS"):
            await verify("ES256")

    with Issuer() as issuer:
        rules, verifier = Jwt(jwks_url=issuer.url, audience="db"), jwts.Verifier()
        asyncio.run(story(issuer, lambda algorithm: verifier.verify(rules, token(algorithm))))
