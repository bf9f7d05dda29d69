"""Binary parameters are shown as text that Postgres reads back as the same value."""

import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sqlgate.wire import parameters

VALUES = {
    "numeric": ["0", "-12345.678900", "0.00000012", "1e30", "NaN", "-Infinity"],
    "date": ["1999-12-31", "infinity"],
    "time": ["23:59:01.5"],
    "timetz": ["01:02:03+05:30"],
    "timestamp": ["2026-03-01 14:00:00.25", "-infinity"],
    "timestamptz": ["1970-01-01 01:00+02"],
    "interval": ["-1 year 2 days -00:00:01.000005"],
    "jsonb": ['{"a": ["é"]}'],
    "inet": ["192.0.2.1/24", "2001:db8::1"],
    "int4[]": ["{}", "{{1,2},{NULL,4}}"],
    "text[]": [r'{"a,b","","NULL","\"\\",NULL}'],
    "numeric[]": ["{1.50}"],
    "timestamptz[]": ['{"2026-01-01 00:00+00"}'],
}


def decoded(value, oid):
    bound = struct.pack("!HHHi", 1, 1, 1, len(value)) + value
    return parameters.decoded_parameters(bound, struct.pack("!HI", 1, oid))[0]


@pytest.mark.parametrize("kind", VALUES)
def test_what_postgres_sends(module_shop, kind):
    with module_shop.connect() as connection:
        for text in VALUES[kind]:
            sent = connection.execute(f"SELECT %s::{kind}", [text], binary=True).pgresult
            shown = decoded(sent.get_value(0, 0), sent.ftype(0))
            query = f"SELECT %s::{kind}::text, %s::{kind}::text"
            ((read_back, expected),) = connection.execute(query, [shown, text])
            assert read_back == expected


@settings(derandomize=True, max_examples=500, deadline=None)
@given(
    st.sampled_from(sorted(parameters._BINARY)),
    st.lists(st.sampled_from([0, 0, 0, 1, 23, 127, 255]), max_size=32),
)
def test_any_bytes_give_short_text(oid, value):
    assert len(decoded(bytes(value), oid)) < 3000
