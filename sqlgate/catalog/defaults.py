"""The settings that any agent may change, and that change what SQL means. The server's own values are the reference."""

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


def value_of(name: str) -> str:
    """As SQL."""
    if name in TRIGRAMS:
        return f"COALESCE(pg_catalog.current_setting('{name}', true), '{TRIGRAMS[name]}')"
    return f"pg_catalog.current_setting('{name}')"


_PAIRS: Final = ", ".join(f"'{name}', {value_of(name)}" for name in (*INTERPRETING, *TRIGRAMS))
DEFAULTS: Final = f"json_build_object({_PAIRS})"
