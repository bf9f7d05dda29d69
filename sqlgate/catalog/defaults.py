"""The settings that any agent may change, and that change what SQL means. The server's own values are the reference."""

import re
from typing import Final

TIME: Final = ("TimeZone", "DateStyle", "IntervalStyle", "timezone_abbreviations")
LOCALE: Final = ("lc_monetary", "lc_numeric", "lc_time")
XML: Final = ("xmlbinary", "xmloption")
INTERPRETING: Final = (
    *TIME,
    *LOCALE,
    *XML,
    *("extra_float_digits", "bytea_output", "array_nulls", "default_text_search_config", "quote_all_identifiers"),
)
TRIGRAMS: Final = {
    "pg_trgm.similarity_threshold": "0.3",
    "pg_trgm.word_similarity_threshold": "0.6",
    "pg_trgm.strict_word_similarity_threshold": "0.5",
}
"""With the values that they take when the extension's library is loaded. Until then they may not exist."""
WITH_ZONE: Final = re.compile(r"-?infinity|epoch|\d{4}-\d\d-\d\d[ t]\d\d:\d\d(:\d\d(\.\d+)?)? ?[-+]\d\d(:?\d\d)?")
_LIKE_A_TIME: Final = re.compile(
    r"""[\[({\s",]*(today|tomorrow|yesterday|now|\d{1,4}([-/.])\w{1,3}\2\d{1,4}|(19|20)\d{6}"""
    r"|(\w+,? )?(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*,? \d+)(\W.*|t\d.*)?"
)


def may_be_local_time(text: str) -> bool:
    """Whether a string of unknown type looks like a time that these settings would read in different ways."""
    text = text.strip().lower()
    return bool(_LIKE_A_TIME.fullmatch(text)) and not WITH_ZONE.fullmatch(text)


def value_of(name: str) -> str:
    """As SQL."""
    if name in TRIGRAMS:
        return f"COALESCE(pg_catalog.current_setting('{name}', true), '{TRIGRAMS[name]}')"
    return f"pg_catalog.current_setting('{name}')"


_PAIRS: Final = ", ".join(f"'{name}', {value_of(name)}" for name in (*INTERPRETING, *TRIGRAMS))
DEFAULTS: Final = f"json_build_object({_PAIRS})"
