"""Judges from its name and a sample whether a column holds personal data or secrets."""

import re
from collections import Counter
from typing import Final, NamedTuple, get_args

from sqlgate.catalog.model import Catalog, Column, Relation
from sqlgate.policy.fields import Mask
from sqlgate.policy.scan import Scan, Secret
from sqlgate.scanning import credentials, labels, names
from sqlgate.scanning.presidio import Recognizers
from sqlgate.scanning.sampling import Sample, holds_text
from sqlgate.scanning.secrets import could_be_card
from sqlgate.scanning.text import Findings, Patterns

_SHAPES: Final = {
    "phone": re.compile(rb"\+[1-9](?:[ ().-]{0,2}\d){8,14}|\(\d{3}\) \d{3}-\d{4}"),
    "bank_account": re.compile(rb"[A-Z]{2}\d\d(?: ?[A-Z0-9]{4}){3,7}(?: ?[A-Z0-9]{1,3})?"),
}
_RANDOM: Final = re.compile(rb"(?=.*\d)(?=.*[A-Za-z])[A-Za-z0-9+/]{24,}=*")
_PIN: Final = re.compile(rb"\d{4,8}")
# A key with a value in JSON, hstore, YAML or a query string.
_KEY: Final = re.compile(
    rb'(?m)(?:"([\w .-]{2,64})\\*"\s*(?::|=>)|^ *:?(\w{2,64}):\s|(?<!\w)(\w{2,64})=)'
    rb'(?!\s*+(?:null|NULL|true|false|""|\[\]|\{|&|$))'
)
_PLAIN_KEY: Final = re.compile(rb"[\w.:/-]+")
_JOINED_ON: Final = frozenset({"email", "phone", "person_name", "ip_address"})  # a hash keeps joins and counts working
_CAN_BE_NUMBERS: Final = frozenset({"card", "ssn", "national_id", "bank_account", "phone", "salary", "birth_date"})
_REDACTED_IN_RESULTS: Final = frozenset({"card", "ssn", "email"})
_RARE: Final = 0.1


class Suspect(NamedTuple):
    table: Relation
    column: str
    mask: Mask
    by_name: list[str]
    by_value: list[str]
    is_incidental: bool = False
    """Free text with a rare mention of something that redaction finds too."""

    @property
    def kinds(self) -> list[str]:
        return sorted({*self.by_name, *self.by_value})

    @property
    def reason(self) -> str:
        evidence = " and ".join(["name"] * bool(self.by_name) + ["values"] * bool(self.by_value))
        return f"{', '.join(self.kinds)} (by {evidence})"


class Classifier:
    def __init__(self, catalog: Catalog, recognizers: Recognizers | None) -> None:
        self._catalog = catalog
        self._recognizers = recognizers
        self._patterns = Patterns(Scan(redact=frozenset(get_args(Secret))))

    def suspects(self, table: Relation, sample: Sample) -> list[Suspect]:
        return [found for column in table.columns if (found := self._suspect(table, column, sample))]

    def _suspect(self, table: Relation, column: Column, sample: Sample) -> Suspect | None:
        kind, is_text = self._catalog.base_type(column.type), holds_text(self._catalog, column)
        by_name = list(names.column_kinds(table, column.name))
        if not is_text and kind.name != "uuid":  # prompt_tokens is a count, and password_set a flag
            is_code = re.search(r"(^|_)(pin|otp|passcode)(_code)?$", column.name.lower()) or names.admits(
                table, column.name
            )
            by_name = [k for k in by_name if kind.category != "B" and (k in _CAN_BE_NUMBERS or is_code)] + [
                k for k in by_name if k == "ip_address" and kind.category == "I"
            ]
        if column.name in sample.references and names.admits(table, column.name):
            by_name = []
        values = sample.values.get(column.name, [])
        if not (by_name or values or names.is_value(table, column.name)):
            return None
        mentions = self._mentions(column.name, values)
        shaped = self._shapes(table, column.name, values, is_text)
        if column.name not in sample.in_foreign_keys and _holds_codes(column.name, values):
            shaped.add("secret")
        keyed = _kinds_under_keys(table, column.name, sample) if is_text else set()
        by_value = sorted({*mentions, *shaped, *keyed})
        if not (by_name or by_value):
            return None
        is_prose = kind.category == "S" and sum(b" " in value for value in values) > len(values) / 2
        joins = kind.category == "S" and _JOINED_ON.issuperset(by_name + by_value) and not keyed
        is_rare = _REDACTED_IN_RESULTS.issuperset(mentions) and mentions.total() <= _RARE * len(values)
        is_incidental = is_prose and is_rare and not (by_name or shaped or keyed)
        return Suspect(table, column.name, "hash" if joins else "redact", by_name, by_value, is_incidental)

    def _mentions(self, column: str, values: list[bytes]) -> Counter[str]:
        counts: Counter[str] = Counter()
        [might_hold_one] = self._patterns.secret_filters
        for value in values if might_hold_one.search(b"\0".join(values)) else ():
            findings = Findings()
            self._patterns.redact(value, findings, column.encode())
            counts.update(findings.redacted.keys())
        return counts

    def _shapes(self, table: Relation, column: str, values: list[bytes], is_text: bool) -> set[str]:
        most = len(values) / 2
        kinds = {kind for kind, shape in _SHAPES.items() if sum(map(bool, map(shape.fullmatch, values))) > most}
        if "bank_account" in kinds and sum(map(_passes_iban_check, values)) <= most:
            kinds.remove("bank_account")
        kinds |= credentials.kinds_in(b"\n".join(values))
        if not labels.says_identifier(b"", 0, column.encode()):
            # One identifier in ten passes the Luhn check by chance, and nearly every card number does.
            if sum(value.isdigit() and could_be_card(value) for value in values) > most:
                kinds.add("card")
            if sum(map(bool, map(_RANDOM.fullmatch, values))) > most and names.holds_accounts(table):
                kinds.add("secret")
        return kinds.union(self._recognizers.kinds(values) if self._recognizers and is_text else ())


def _holds_codes(column: str, values: list[bytes]) -> bool:
    if labels.says_identifier(b"", 0, column.encode()) or not names.may_hold_codes(column):
        return False
    is_pin = names.is_pin(column)
    return (
        sum(bool(is_pin and _PIN.fullmatch(each)) or credentials.is_random(each) for each in values) > len(values) / 2
    )


def _passes_iban_check(value: bytes) -> bool:
    text = value.replace(b" ", b"")
    if not (text.isalnum() and _SHAPES["bank_account"].fullmatch(value)):
        return False
    return int("".join(str(int(chr(byte), 36)) for byte in text[4:] + text[:4])) % 97 == 1


def _kinds_under_keys(table: Relation, column: str, sample: Sample) -> set[str]:
    """Keys inside the column's documents, or beside it in a key-value table. Only their kinds come out."""
    documents = (v for v in sample.values.get(column, []) if v[:1] in b'{["(-' or b"\n" in v or b"=" in v)
    keys = {b"".join(found) for value in documents for found in _KEY.findall(value)}
    if names.is_value(table, column):
        if names.holds_settings(table) and not sample.keys:
            return {"secret"}  # nothing shows yet what will be kept here
        keys.update(key for key in sample.keys if _PLAIN_KEY.fullmatch(key) or names.holds_settings(table))
    return {kind for key in keys for kind in names.kinds_of(key.decode(errors="replace"))}
