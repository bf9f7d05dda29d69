"""Judges from its name and a sample whether a column holds personal data or secrets."""

import re
from collections import Counter
from typing import Final, NamedTuple, get_args

from sqlgate.catalog.model import Catalog, Column, Relation
from sqlgate.policy.fields import Mask, stronger
from sqlgate.policy.scan import Scan, Secret
from sqlgate.scanning.presidio import Recognizers
from sqlgate.scanning.sampling import holds_text
from sqlgate.scanning.text import Findings, Patterns

# A name counts by how it ends: billing_email holds one, and email_verified does not.
_NAME_ENDINGS: Final = {
    "card": r"(credit_?card|card_?(number|num|no)|cc_?(number|num)|pan|cvv2?|cvc)",
    "ssn": r"(ssn|social_security)(_number|_no)?",
    "national_id": r"(passport|nino|bsn|cpf|aadhaar|drivers?_licen[cs]e)(_number|_no)?"
    r"|(national|tax|taxpayer)_(id|number)",
    "bank_account": r"iban|bank_account(_number|_no)?|(account|routing)_number",
    "password": r"(password|passwd|pwd|passphrase)(_hash|_digest|_salt)?",
    "secret": r"secret|token|(api|access|secret|private|signing|encryption)_?key|credentials?|recovery_codes",
    "email": r"e_?mails?(_address)?",
    "phone": r"(phone|telephone|mobile|fax)(_number|_no)?|msisdn",
    "birth_date": r"dob|date_of_birth|birth_?(date|day)|born_on",
    "person_name": r"(first|last|middle|maiden|given|family)_?name|surname",
    "address": r"street(_address)?|(home|postal|billing|shipping|mailing)_address"
    r"|address_?(line_?)?\d|^address",
    "ip_address": r"ip(_addr|_address)?",
    "salary": r"salary",
}
_NAMES: Final = {kind: re.compile(rf"(?:^|_)(?:{ending})$") for kind, ending in _NAME_ENDINGS.items()}
_PEOPLE: Final = re.compile(
    r"(?:^|_)(?:(?:user|customer|employee|patient|person|contact|member|student)s?|people|staff)$"
)
_WORD_BREAK: Final = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|\W+")
_SHAPES: Final = {
    "password": re.compile(rb"\$(?:2[abxy]|argon2\w+|scrypt|[56y])\$.{20}|pbkdf2[_:]sha\d+[$:]|SCRAM-SHA-256\$"),
    "phone": re.compile(rb"\+[1-9](?:[ ().-]{0,2}\d){8,14}\Z|\(\d{3}\) \d{3}-\d{4}\Z"),
}
_JOINED_ON: Final = ("email", "phone")  # a hash keeps joins and counts working
_BOOLEAN: Final = "B"


class Suspect(NamedTuple):
    table: Relation
    column: str
    mask: Mask
    by_name: list[str]
    by_value: list[str]

    @property
    def kinds(self) -> list[str]:
        return sorted({*self.by_name, *self.by_value})


class Classifier:
    def __init__(self, catalog: Catalog, recognizers: Recognizers | None) -> None:
        self._catalog = catalog
        self._recognizers = recognizers
        self._patterns = Patterns(Scan(redact=frozenset(get_args(Secret))))

    def suspect(self, table: Relation, column: Column, values: list[bytes]) -> Suspect | None:
        category = self._catalog.base_type(column.type).category
        by_name = [] if category == _BOOLEAN else _named_kinds(table.name, column.name)
        by_value = self._kinds_in(values, holds_text(self._catalog, column))
        if not (by_name or by_value):
            return None
        masks: list[Mask] = [
            "hash" if kind in _JOINED_ON and category == "S" else "redact" for kind in by_name + by_value
        ]
        return Suspect(table, column.name, stronger(*masks), by_name, by_value)

    def _kinds_in(self, values: list[bytes], is_text: bool) -> list[str]:
        counts: Counter[str] = Counter()
        bare_cards = 0
        for value in values:
            findings = Findings()
            self._patterns.redact(value, findings, b"card")
            counts.update([*findings.redacted, *(k for k, shape in _SHAPES.items() if shape.match(value))])
            bare_cards += value.isdigit() and "card" in findings.redacted
        # One identifier in ten passes the Luhn check by chance, and nearly every card number does.
        if bare_cards <= sum(value.isdigit() for value in values) / 2:
            counts["card"] -= bare_cards
        recognized = self._recognizers.kinds(values) if self._recognizers and is_text else []
        return sorted({*+counts, *recognized})


def _named_kinds(table: str, column: str) -> list[str]:
    table, column = (_WORD_BREAK.sub("_", name).lower() for name in (table, column))
    if column in ("name", "full_name", "fullname") and _PEOPLE.search(table):
        return ["person_name"]
    return [kind for kind, name in _NAMES.items() if name.search(column)]
