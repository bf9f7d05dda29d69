"""What the words beside a number say that it is.

One identifier in ten passes the Luhn check, so digits alone prove nothing. A label counts only if it leads
to the number, with no tab or bare comma between: those separate the fields of COPY and of records.
"""

import re
from typing import Final

_REACH: Final = 80  # bytes
_WORD_START: Final = re.compile(rb"(?<=[a-z])(?=[A-Z])")
_FILLER: Final = rb"numbers?|numero|nummer|num|nbr|no|nr|is|was|on|file|details|used|here|to|\d\b"
_GAP: Final = rb"""(?:[ _.:=#>'"\\(\[{-]|(?<![ "]), |\r?\n)"""
_EARLIER_IN_A_LIST: Final = rb'\d{14,19}(?:, ?|\\*"+, ?\\*")'


def _leading(words: bytes) -> re.Pattern[bytes]:
    return re.compile(rb"(?<![a-z])(?:%b)(?:%b|%b|%b)*+\Z" % (words, _GAP, _FILLER, _EARLIER_IN_A_LIST))


_CARD: Final = _leading(
    rb"(?:credit|debit|master)?cards?|cc|ccn|pan|visa|amex|american express|discover|maestro|jcb|diners|unionpay"
    rb"|(?:kredit)?karten?|carte|tarjeta|(?:paid|pay|paying) (?:with|by|using)|please charge"
)
# Prose that offers a number, with no other number, field or quote since it spoke of a card.
_ABOUT_A_CARD: Final = re.compile(
    rb"(?<![a-z])(?<!gift )(?<!loyalty )(?<!sim )(?:cards?|visa|mastercard|amex)(?![a-z])(?:[a-z .!?:;'-]|,(?= ))*"
    rb" (?:(?:the number|it) (?:is|was)|it's|use|using|try):? \Z"
)
_SSN: Final = _leading(rb"ssns?|social(?:[ _]security)?")
_IDENTIFIER: Final = _leading(
    rb"(?<!tax[ _])(?<!national[ _])ids?|order|invoice|serial|sku|part|item|model|article|product|tracking|parcel"
    rb"|shipment|barcode|ean|gtin|upc|isbn|imei|ref|reference|voucher|coupon|licen[cs]e[ _]key|batch|lot"
    rb"|(?:gift|loyalty|library|sim|membership)[ _]?card|(?:product|item|part|tracking|order)[ _]code"
)
_EXPIRY_OR_CODE: Final = re.compile(
    rb"(?i)(?:[ &|(]|[,;] )+(?:cv[cv]|(?:exp\w*|valid thru)?[ .:=]*(?:0[1-9]|1[0-2])/(?:20)?\d\d(?![\d/]))"
)
_NUMBER: Final = _leading(rb"number")
_CARD_FIELD: Final = re.compile(rb'(?i)"(?:cv[cv]2?|exp\w{0,8}month)\\*"')


def _before(value: bytes, start: int, column: bytes) -> bytes:
    """The column's name is the label of a number that starts its value."""
    return _WORD_START.sub(b" ", value[max(start - _REACH, 0) : start] if start else column).lower()


def says_card(value: bytes, start: int, end: int, column: bytes) -> bool:
    before = _before(value, start, column)
    if _IDENTIFIER.search(before):
        return False
    if _CARD.search(before) or _ABOUT_A_CARD.search(before) or _EXPIRY_OR_CODE.match(value, end):
        return True
    return bool(_NUMBER.search(before) and _CARD_FIELD.search(value, max(start - _REACH, 0), end + _REACH))


def says_ssn(value: bytes, start: int, column: bytes) -> bool:
    return bool(_SSN.search(_before(value, start, column)))


def says_identifier(value: bytes, start: int, column: bytes) -> bool:
    return bool(_IDENTIFIER.search(_before(value, start, column)))
