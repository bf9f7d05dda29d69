"""Presidio's pattern recognizers, if the `scan` extra is installed. They need no language model.

Its email recognizer is left out, because it downloads the public suffix list.
"""

import importlib.util
from collections import Counter
from typing import Final

_RECOGNIZERS: Final = {
    "IbanRecognizer": "bank_account",
    "CryptoRecognizer": "bank_account",
    "PhoneRecognizer": "phone",
    "IpRecognizer": "ip_address",
    "NhsRecognizer": "national_id",
    "UkNinoRecognizer": "national_id",
    "EsNifRecognizer": "national_id",
    "ItFiscalCodeRecognizer": "national_id",
    "PlPeselRecognizer": "national_id",
    "FiPersonalIdentityCodeRecognizer": "national_id",
    "InAadhaarRecognizer": "national_id",
    "AuTfnRecognizer": "national_id",
}
_LOWEST_SCORE: Final = 0.4
_LONGEST_IDENTIFIER: Final = 64
_VALUES_TRIED: Final = 40  # they are slow


def is_installed() -> bool:
    return importlib.util.find_spec("presidio_analyzer") is not None


class Recognizers:
    def __init__(self) -> None:
        from presidio_analyzer import predefined_recognizers

        self._all = [(getattr(predefined_recognizers, name)(), kind) for name, kind in _RECOGNIZERS.items()]

    def kinds(self, values: list[bytes]) -> list[str]:
        """What most of the values are, whole. One number in ten passes a checksum by chance."""
        tried = [value.decode(errors="replace").strip() for value in values[:_VALUES_TRIED]]
        counts = Counter(kind for text in tried for kind in self._kinds_of(text))
        return [kind for kind, count in counts.items() if count > len(tried) / 2]

    def _kinds_of(self, text: str) -> set[str]:
        if len(text) > _LONGEST_IDENTIFIER:
            return set()
        return {
            kind
            for recognizer, kind in self._all
            if not (kind == "phone" and text.isdigit())  # nearly any digits are a phone number somewhere
            for result in recognizer.analyze(text, recognizer.supported_entities, None)
            if result.score >= _LOWEST_SCORE and result.end - result.start == len(text)
        }
