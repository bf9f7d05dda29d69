import pytest

from sqlgate.errors import SqlgateError
from sqlgate.wire.conninfo import Upstream


def test_both_forms_mean_the_same_and_keep_the_password_to_themselves():
    url = Upstream.parse("postgresql://ann:s%40cret@one:1,[::1]:2/shop?sslmode=require")
    assert url == Upstream.parse("user=ann password=s@cret host=one,::1 port=1,2 dbname=shop sslmode=require")
    assert url.password == "s@cret"
    assert url.describe() == "ann@one:1,[::1]:2/shop"
    assert "cret" not in repr(url)


def test_the_environment_fills_in_what_the_string_leaves_out(monkeypatch):
    for name, value in {"PGHOST": "a,b", "PGPORT": "7", "PGUSER": "env", "PGSSLMODE": "verify-ca"}.items():
        monkeypatch.setenv(name, value)
    upstream = Upstream.parse("user=ann")
    assert upstream.describe() == "ann@a:7,b:7/ann"
    assert (upstream.tls.mode, upstream.connect_timeout) == ("verify-ca", 10)
    monkeypatch.setenv("PGGSSENCMODE", "require")
    with pytest.raises(SqlgateError, match="gssencmode"):
        Upstream.parse("user=ann")


def test_the_systems_roots_imply_verify_full():
    assert Upstream.parse("sslrootcert=system").tls.mode == "verify-full"


@pytest.mark.parametrize(
    ("conninfo", "cause"),
    [
        ("postgresql://u:SEC@RET@host/db", "write @ as %40"),
        ("postgresql://u:SEC/RET@host/db", "/ as %2F"),
        ("postgresql://u:SEC%RET@host/db", "write % as %25"),
        ("postgresql://u:SEC%ffRET@host/db", "write % as %25"),
        ("postgresql://u:SEC%00RET@host/db", "%00"),
        ("postgresql://u:SEC RET@host/db", "spaces"),
        ("postgresql://u:SECRET/db", "port must be"),
        ("postgresql://u:SECRET@[::1/db", "expected postgresql://"),
        ("postgresql+psycopg://u:SECRET@host/db", "expected postgresql://"),
        ("password=SEC RET", "expected postgresql://"),
        ("password=SEC RET=1", "invalid connection option"),
        ("password=SECRET\0 sslmode=require", "NUL"),
        ("sslmod=require", "did you mean sslmode"),
        ("sslmode=verify", "sslmode must be one of"),
        ("sslmode=require sslrootcert=system", "needs sslmode=verify-full"),
        ("host=a,b,c port=1,2", "differ in length"),
        ("port=65536", "from 1 to 65535"),
        ("require_auth=scram", "require_auth must list"),
        ("requirepeer=postgres", "does not support requirepeer"),
        ("ssl_min_protocol_version=TLSv1.3", "does not support ssl_min_protocol_version"),
        ("replication=database", "does not support replication"),
        ("service=production", "does not support service"),
    ],
)
def test_a_bad_string_gets_its_cause_and_no_password(conninfo, cause):
    with pytest.raises(SqlgateError, match=cause) as raised:
        Upstream.parse(conninfo)
    assert "SEC" not in str(raised.value)
    assert "RET" not in str(raised.value)
