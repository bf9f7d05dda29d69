"""Identifiers that look like secrets stay as they are. Run with -s for the figures."""

import json
import random

import pytest

from sqlgate.policy.scan import Scan
from sqlgate.scanning.markers import MARKERS
from sqlgate.scanning.scanner import Column, Scanner
from sqlgate.wire.messages import COPY_DATA, data_row, message, values

SCANNER = Scanner(Scan(redact=["card", "ssn", "api_key", "private_key"]))
CARD = "4111111111111111"
NOISE = "aB3dE5gH7jK9mN1pQ2sT4vW6yZ8cF0iL3oR5"
EACH = 500


def digits(draw, count):
    return "".join(draw.choices("0123456789", k=count))


def groups(draw, separator, *sizes):
    return separator.join(digits(draw, size) for size in sizes)


IDENTIFIERS = {
    "EAN-13": lambda draw: "400" + digits(draw, 10),
    "GTIN-14": lambda draw: "30" + digits(draw, 12),
    "IMEI": lambda draw: "35" + digits(draw, 13),
    "16-digit id": lambda draw: "4" + digits(draw, 15),
    "random bigint": lambda draw: str(draw.getrandbits(63)),
    "microseconds": lambda draw: str(draw.randrange(10**15, 6 * 10**15)),
    "compact timestamp": lambda draw: f"2{draw.randrange(2, 8)}0{draw.randrange(1, 10)}15" + digits(draw, 10),
    "parcel number": lambda draw: "9400 " + groups(draw, " ", 4, 4, 4, 4, 2),
    "prefixed serial": lambda draw: "SN-" + groups(draw, "-", 4, 4, 4, 4),
    "prefixed part": lambda draw: "AX-" + groups(draw, "-", 3, 2, 4),
    "spaced phone": lambda draw: groups(draw, " ", 3, 2, 4),
}
PLACES = [
    "{}",
    "Order {} was paid by card.",
    "card payment for {}",
    '{{"method": "card", "order_id": "{}"}}',
    '{{"card_id": "{}"}}',
    "(visa,{})",
    "card\t{}\t12/27/2025",
    "card,{}",
]


def shown(text, name="value", oid=25):
    return values(SCANNER.rows(data_row([text.encode()]), [Column(oid, False, "", name.encode())])[0])[0][0].decode()


@pytest.mark.parametrize("kind", IDENTIFIERS)
def test_generated_identifiers_are_left_alone(kind):
    draw = random.Random(kind)
    texts = [place.format(IDENTIFIERS[kind](draw)) for place in PLACES for _ in range(EACH)]
    changed = [text for text in texts if shown(text) != text]
    print(f"{kind}: {len(changed)} of {len(texts)}")
    assert changed == []
    lines = b"".join(message(COPY_DATA, text.encode() + b"\n") for text in texts)
    assert SCANNER.copy_rows(lines, False)[0] == lines


@pytest.mark.parametrize(
    ("text", "column"),
    [
        (CARD, "id"),
        (CARD, "card_id"),
        (CARD, "gift_card_number"),
        ("4111-1111-1111-1111", "serial_no"),
        ("536-22-1987", "partNumber"),
        ("tracking no. 4111 1111 1111 1111", "note"),
        ("card 4222222222222", "note"),
        ("ASIAPACIFICREGIONSALES2025", "note"),
        ("sk-SK-checkoutPageTitleTranslation", "note"),
        ("sk-12345678901234567890123", "note"),
        ("hf_transformersModelCacheDirectoryName", "note"),
        ("Paste the text after -----BEGIN PRIVATE KEY----- into the form", "note"),
    ],
)
def test_what_is_not_clearly_a_secret_stays(text, column):
    assert shown(text, column) == text


@pytest.mark.parametrize(
    ("text", "column"),
    [
        (CARD, "card_number"),
        (CARD, "creditCardNo"),
        (f"My Visa is {CARD}.", "note"),
        (f"My card was declined. The number is {CARD}", "note"),
        (f"Card ending wrong, use {CARD}", "note"),
        (f"{CARD} 12/27", "note"),
        (f"<pan>{CARD}</pan>", "note"),
        ("4111 1111 1111 1111", "note"),
        ("use 4111-1111-1111-1111 123", "note"),
        ("3782 822463 10005", "note"),
        ("536-22-1987", "tax_id"),
        ("536 22 1987", "ssn"),
        ("ssn=536221987", "note"),
        (f"sk-{NOISE}", "note"),
    ],
)
def test_what_clearly_is_one_leaves_a_marker_and_no_digits(text, column):
    after = shown(text, column).encode()
    assert any(marker in after for marker in MARKERS)
    assert not [part for part in (b"1111", b"822463", b"1987", b"aB3d") if part in after]


def test_a_json_number_is_left_or_becomes_a_string():
    number, marker = int(CARD), "[REDACTED]******"
    before = {"id": number, "cards": [number, number], "source": {"cvc": "1", "number": number}, "all": [number]}
    after = {"id": number, "cards": [marker, marker], "source": {"cvc": "1", "number": marker}, "all": [number]}
    assert json.loads(shown(json.dumps(before), oid=114)) == after


@pytest.mark.parametrize("column", ["card", "ssn"])
@pytest.mark.parametrize(
    "text", [CARD, f'["card", {CARD}]', f'{{"card": [[{CARD}], [1]]}}', '{"ssn":\n  536221987}', f'{{"cc": {CARD}e2}}']
)
def test_json_stays_json_whatever_stands_before_the_number(text, column):
    after = shown(text, column, oid=114)
    assert json.loads(after) == json.loads(text) or '"[REDACTED]' in after
