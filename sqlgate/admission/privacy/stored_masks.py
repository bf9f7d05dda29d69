"""Has the server look for a mask in what a write has stored, where gate 1 cannot tell the value from the text."""

from collections.abc import Iterable
from typing import Final

from sqlgate.admission.privacy.guard import fails_with
from sqlgate.admission.verdict import ValueCheck
from sqlgate.scanning.markers import MARKERS
from sqlgate.sql.grammar import quote_name

STORED_A_MASK: Final = "sqlgate: stored a mask in "
"""The server's error has this, and then the column's name in hexadecimal."""
WITH_TEXT_HASH: Final = "(?<![0-9a-f])[0-9a-f]{32}(?![0-9a-f])"
_PATTERNS: Final = {
    "partial": "[*]{4}",
    "text hash": WITH_TEXT_HASH,
    "bytea hash": WITH_TEXT_HASH,
    "uuid hash": "^.{14}f",
    "int4 hash": "^-",
    "int8 hash": "^-",
}
_WITH_MARKER: Final = "|".join(marker.decode().replace("[", "[[]").replace("*", "[*]") for marker in MARKERS)


def holds_no_mask(alias: str, checks: Iterable[tuple[str, ValueCheck]]) -> str:
    """A condition on a written row, which fails unless these columns are free of their masks."""
    cases = []
    for name, check in checks:
        column = quote_name(alias, name)
        text = f"pg_catalog.encode({column}, 'escape')" if check.shown == "bytea hash" else f"{column}::pg_catalog.text"
        pattern = "|".join(filter(None, (_PATTERNS.get(check.shown), _WITH_MARKER)))
        test = f"""pg_catalog.texticregexeq({text} COLLATE pg_catalog."C", '{pattern}')"""
        if check.shown == "null" and check.action == "update":
            test += f" OR pg_catalog.num_nulls({column})::pg_catalog.bool"
        cases.append(f"WHEN {test} THEN {fails_with(STORED_A_MASK + check.column.encode().hex())}")
    return f"CASE {' '.join(cases)} ELSE true END" if cases else ""
