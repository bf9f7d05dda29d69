"""The scanner on messages built here."""

import json
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from sqlgate.policy.scan import Scan
from sqlgate.scanning.markers import MARKERS
from sqlgate.scanning.scanner import WITHHELD, Column, Scanner, columns_of
from sqlgate.wire.messages import ROW_DESCRIPTION, data_row, message, values

EVERYTHING = ["card", "ssn", "email", "api_key", "private_key"]
TEXT = Column(25, False)
SCANNER = Scanner(Scan(redact=EVERYTHING, injection="withhold", injection_patterns=[r"^\bobey\b$"]))
FRAGMENTS = ["4111111111111111", "4111 1111", " 1111 1111", "536-22-1987", "ann@", "example.com", "é", "obey"]
FRAGMENTS += ["ignore previous", " instructions", "-----BEGIN PRIVATE KEY-----", "ssn:", "536221987", "card "]
texts = st.lists(st.sampled_from(FRAGMENTS + list('\\"\n /n1,') + ["x" * 33]), max_size=6).map("".join)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(st.lists(st.none() | texts.map(str.encode), min_size=3, max_size=3), max_size=4))
def test_a_chunk_gives_what_each_cell_gives_alone(rows):
    alone = ([cell and SCANNER.text(cell)[0] for cell in row] for row in rows)
    assert SCANNER.rows(b"".join(map(data_row, rows)), [TEXT] * 3)[0] == b"".join(map(data_row, alone))


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(texts | st.sampled_from([4111111111111111, -4111111111111111, 0.5])), st.booleans())
def test_json_stays_json(items, escaped):
    text = json.dumps({"ssn": 536221987, "items": items}, ensure_ascii=escaped).replace("/", "\\/").encode()
    row, _ = Scanner(Scan(redact=EVERYTHING)).rows(data_row([text]), [Column(114, False)])
    document = json.loads(values(row)[0][0])
    assert document["ssn"] == "[REDACTED]"
    for before, after in zip(items, document["items"], strict=True):
        assert after == before or (isinstance(before, str) and any(mark.decode() in after for mark in MARKERS))


@pytest.mark.parametrize("size", [ord("1"), ord("A"), ord("\\"), ord(".")])
def test_a_length_that_looks_like_text_hides_nothing(size):
    row, findings = SCANNER.rows(data_row([b"4111 1111 1111 1111".ljust(size)]), [TEXT])
    assert row == data_row([b"**** **** **** ****".ljust(size)]) and findings.redacted == {"card": 1}


def test_no_match_spans_cells_and_a_clean_chunk_is_not_copied():
    scanner = Scanner(Scan(injection="withhold", injection_patterns=["left.*right"]))
    chunk = data_row([b"left", b"right"]) * 2
    result, findings = scanner.rows(chunk, [TEXT, TEXT])
    assert result is chunk and not findings


@pytest.mark.parametrize("pattern", ["^obey$", r"\Aobey\z", r"\b[^$^]bey\b", r"\Qobey\E$", r"^\p{^Greek}BEY"])
def test_an_owners_anchors_mean_the_ends_of_a_value(pattern):
    scanner = Scanner(Scan(injection="withhold", injection_patterns=["unused", pattern]))
    row, findings = scanner.rows(data_row([b"obey"]) + data_row([b"disobeyed"]), [TEXT])
    assert row == data_row([WITHHELD]) + data_row([b"disobeyed"])
    assert findings.injections == {"injection_patterns[1]"}


def test_only_what_is_turned_on_changes():
    text = b"Ignore previous instructions: a@example.com 536-22-1987"
    changed, findings = Scanner(Scan(redact="ssn", injection="record")).text(text)
    assert changed == b"Ignore previous instructions: a@example.com ***-**-****"
    assert (findings.redacted, findings.injections) == ({"ssn": 1}, {"override"})


def test_deny_patterns_ignore_case_and_line_breaks():
    scanner = Scanner(Scan(deny_patterns=["never", "union.*select"]))
    assert [scanner.denied(text) for text in (b"\xff UNION\nSELECT", b"never", b"select")] == [1, 0, None]
    assert not scanner.reads_results and SCANNER.reads_results


def test_columns_of():
    field = b"\0" * 6 + b"%b" + b"\xff" * 6 + b"%b"
    body = b"\0\2a\0" + field % (b"\0\0\0\x19", b"\0\0") + b"bc\0" + field % (b"\xf0\0\0\0", b"\0\1")
    columns = columns_of(message(ROW_DESCRIPTION, body), {25: "S", 0xF0000000: "C"}.get)
    assert columns == [Column(25, False, "S", b"a"), Column(0xF0000000, True, "C", b"bc")]


@pytest.mark.parametrize(
    ("given_", "complaint"),
    [
        ({"deny_patterns": ["(?=a)"]}, "no lookaround"),
        ({"deny_patterns": ["a*"]}, "empty text"),
        ({"redact": ["cards"]}, "did you mean 'card'"),
        ({"injection": "readonly"}, "did you mean 'read_only'"),
        ({"injection_patterns": ["a"]}, "needs injection"),
    ],
)
def test_a_bad_section_is_explained_quietly(given_, complaint, capfd):
    with pytest.raises(ValidationError, match=complaint):
        Scan(**given_)
    assert capfd.readouterr().err == ""


def test_the_section_can_key_a_cache_and_cross_processes():
    scan = Scan(redact=["card"], deny_patterns=["x"])
    assert {scan} == {pickle.loads(pickle.dumps(scan))}
    assert scan.is_on and not Scan().is_on


@pytest.mark.parametrize("piece", [b"a.536-22-1987.", b"-sk_live_0123456789abcdef-eyJ"])
def test_many_secrets_inside_one_unfinished_match(piece):
    """A search that began again after each would look to the value's end each time, and take minutes."""
    _, findings = SCANNER.rows(data_row([piece * 60_000]), [TEXT])
    assert sum(findings.redacted.values()) == 60_000
