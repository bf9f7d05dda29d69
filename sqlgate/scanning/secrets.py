"""What each kind of secret looks like.

A pattern finds candidates and has no anchors or word boundaries, so that it can run over whole messages,
whose framing can look like digits or letters. `confirm` then judges a candidate within its own value.
"""

import re
from collections.abc import Callable, Iterator
from typing import Final, NamedTuple

from sqlgate.policy.scan import Secret
from sqlgate.scanning import labels
from sqlgate.scanning.credentials import changes_of_class

Span = tuple[int, int]

# Visa, Mastercard, Mir, Amex, Diners, JCB, Discover, UnionPay, RuPay and Maestro, at their lengths.
# Visa's old 13 digits are left out: they are the length of a barcode.
_ISSUED: Final = re.compile(
    rb"(?:4\d|35|6[02457])\d{14}(?:\d{3})?|(?:5[0-8]|63|2[2-7])\d{14}|3[47]\d{13}|3[0689]\d{12}"
)
_GROUPINGS: Final = ((4, 4, 4, 4, 3), (4, 4, 4, 4), (4, 4, 4, 3), (4, 6, 5), (4, 6, 4))
_SHORTEST_CARD: Final = 14
_DOUBLED: Final = bytes.maketrans(b"0123456789", b"0246813579")
_DIGITS: Final = re.compile(rb"\d+")
_IBAN_START: Final = re.compile(rb"\b[A-Z]{2}\d\d (?:[A-Z]{4} )?\Z")
_GLUED_BEFORE: Final = re.compile(rb"(?<=[A-Za-z0-9])|(?<=\d\.)")
_GLUED_AFTER: Final = re.compile(rb"[A-Za-z0-9]|\.\d")
_GROUP_BEFORE: Final = re.compile(rb"(?<=\b\d{4} )|(?<=\w-)")
_GROUP_AFTER: Final = re.compile(rb"-\w| (?:\d{4}|\d\d?)\b(?![/-])")
_SSN: Final = re.compile(rb"(?<![A-Za-z0-9])(?<!\d[-.])(?!000|666|9)\d{3}([- ]?)(?!00)\d\d\1(?!0000)\d{4}")
_MORE_OF_A_NUMBER: Final = re.compile(rb"[A-Za-z0-9]|[-.]\d")
_FILE_ENDINGS: Final = (b".png", b".jpg", b".jpeg", b".gif", b".svg", b".webp")  # logo@2x.png
_KEY_BODY: Final = re.compile(
    rb"(?:Proc-Type: 4,ENCRYPTED|DEK-Info: [\w-]+,|(?:Version|Comment): [\w .()-]*|[A-Za-z0-9+/= \r\n]+?)*+"
)
_BASE64: Final = re.compile(rb"[A-Za-z0-9+/]{12}")
_LETTER: Final = rb"[\xc3-\xc5][\x80-\xbf]"  # accented Latin, in UTF-8
_API_KEYS: Final = (
    rb"(?:AKIA|ASIA)[A-Z0-9]{16,}",  # AWS
    rb"(?:gh[pousr]_|github_pat_|npm_|hf_|gsk_|whsec_|shp(?:at|ss)_|dop_v1_)\w{30,}",
    rb"[sr]k_(?:live|test)_[A-Za-z0-9]{16,}",  # Stripe
    rb"(?:sk-|glpat-|xox[abeprs]-|xapp-|xai-|pypi-AgE|AIza|GOCSPX-|ya29\.)[\w-]{20,}",
    rb"SG\.[\w-]{16,}\.[\w-]{16,}",  # SendGrid
    # A JSON Web Token's payload and signature. Starting at its header would make the search quadratic.
    rb"\.eyJ[\w-]{8,}\.[\w-]{8,}",
)
_RANDOM_LOOKING: Final = re.compile(rb"[A-Za-z0-9]{16}|[a-z][A-Z]")
_ALSO_STARTS_NAMES: Final = (b"sk-", b"xai-", b"xapp-", b"hf_", b"npm_", b"gsk_", b"ASIA")
_UUID: Final = re.compile(rb"(?:-[0-9a-f]{4}){3}-")


class Rule(NamedTuple):
    pattern: bytes
    confirm: Callable[[bytes, int, int, bytes], Iterator[Span]]
    """The secrets in a candidate, given the value, the candidate's start and end, and the column's name."""


def passes_luhn(digits: bytes) -> bool:
    return (sum(digits[::-2]) + sum(digits[-2::-2].translate(_DOUBLED)) - len(digits) * ord("0")) % 10 == 0


def could_be_card(digits: bytes) -> bool:
    return bool(_ISSUED.fullmatch(digits)) and passes_luhn(digits)


def _is_card(value: bytes, start: int, end: int, column: bytes) -> bool:
    digits = value[start:end].translate(None, b" -")
    if not could_be_card(digits) or _GLUED_BEFORE.match(value, start) or _GLUED_AFTER.match(value, end):
        return False
    if len(digits) == end - start or _GROUP_BEFORE.match(value, start) or _GROUP_AFTER.match(value, end):
        return labels.says_card(value, start, end, column)
    return not labels.says_identifier(value, start, column)


def _cards(value: bytes, start: int, end: int, column: bytes) -> Iterator[Span]:
    if value[start:end].isdigit():
        if _is_card(value, start, end, column):
            yield start, end
        return
    if _IBAN_START.search(value, max(start - 10, 0), start):
        return
    # A year or a security code may stand next to the card, so any groups in the run may be the one.
    groups = [group.span() for group in _DIGITS.finditer(value, start, end)]
    sizes = tuple(after - first for first, after in groups)
    at = 0
    while at < len(groups):
        for count in (5, 4, 3, 1):
            window = sizes[at : at + count]
            if window in _GROUPINGS or (count == 1 and window[0] >= _SHORTEST_CARD):
                span = groups[at][0], groups[at + len(window) - 1][1]
                if _is_card(value, *span, column):
                    yield span
                    break
        at += count


def _ssns(value: bytes, start: int, end: int, column: bytes) -> Iterator[Span]:
    for found in _SSN.finditer(value, start, end):
        if _MORE_OF_A_NUMBER.match(value, found.end()):
            continue
        at = found.start()
        if found[1] == b"-" and not _GROUP_BEFORE.match(value, at):
            if not labels.says_identifier(value, at, column):
                yield found.span()
        elif labels.says_ssn(value, at, column):
            yield found.span()


def _emails(value: bytes, start: int, end: int, _column: bytes) -> Iterator[Span]:
    if not value.endswith(_FILE_ENDINGS, start, end):
        yield start, end


def _api_keys(value: bytes, start: int, end: int, _column: bytes) -> Iterator[Span]:
    # Neither "task-force-on-climate-change" nor "sk-hynix-reports-record-profit" is a key.
    key = value[start:end]
    if not key.startswith(b".") and value[start - 1 : start].isalnum():
        return
    if key.startswith(_ALSO_STARTS_NAMES) and (changes_of_class(key) < 3 or _UUID.search(key)):
        return
    if _RANDOM_LOOKING.search(key):
        yield start, end


def _private_keys(value: bytes, _start: int, end: int, _column: bytes) -> Iterator[Span]:
    """The text after the BEGIN line. A key that was cut short has no END line."""
    body = _KEY_BODY.match(value, end)
    if body and _BASE64.search(body[0]):
        yield body.end() - len(body[0].lstrip()), body.start() + len(body[0].rstrip())


RULES: Final[dict[Secret, Rule]] = {
    "private_key": Rule(rb"-----BEGIN [A-Z0-9 ]*PRIVATE KEY(?: BLOCK)?-----", _private_keys),
    "api_key": Rule(b"|".join(_API_KEYS), _api_keys),
    "email": Rule(rb"(?:[\w.%%+-]|%b)+@(?:(?:[A-Za-z0-9-]|%b)+\.)+[A-Za-z]{2,}" % (_LETTER, _LETTER), _emails),
    "card": Rule(rb"[2-6]\d{13,}|[2-6]\d{3}(?:[ -]\d{3,}){2,}", _cards),
    # Nine digits in a row are an SSN only after a label.
    "ssn": Rule(
        rb"\d{3}-\d\d-\d{4}|\d{3} \d\d \d{4}"
        rb"|(?i:ssn|social[ _]security(?:[ _](?:number|no))?)(?: is|[ \\\x22':=#.])+\d{9}",
        _ssns,
    ),
}
