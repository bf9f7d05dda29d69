"""What kind of work a recorded statement was, by its text and by what its transaction was measured to do."""

import re
from collections.abc import Callable
from typing import Final

from sqlgate.ledger.rows import StatementRow

# They are matched against text without constants and comments.
_WORDS: Final = {
    "select": r"^\W*(SELECT|TABLE|VALUES|FETCH)\b",
    "insert": r"\b(INSERT INTO|THEN INSERT)\b|^COPY\b.*\bFROM STDIN\b",
    "update": r"(?<!FOR )(?<!KEY )(?<!ON )\bUPDATE\b.*\bSET\b",
    "delete": r"\b(DELETE FROM|THEN DELETE)\b|^TRUNCATE\b",
    "schema": r"^(CREATE|ALTER|DROP|COMMENT|GRANT|REVOKE)\b",
}
_PATTERNS: Final = {operation: re.compile(words, re.IGNORECASE) for operation, words in _WORDS.items()}
_CONTROL: Final = re.compile(r"(BEGIN|START|COMMIT|END|ROLLBACK|ABORT|SAVEPOINT|RELEASE)\b", re.IGNORECASE)
OPERATIONS: Final = tuple(_WORDS)


def is_transaction_control(row: StatementRow) -> bool:
    return bool(_CONTROL.match(row.normalized))


def has_operation(row: StatementRow, operation: str, is_table: Callable[[str], bool]) -> bool:
    """Its text asks for it, as a denied statement's does, or its transaction did it, perhaps through a function."""
    if _PATTERNS[operation].search(row.normalized):
        return True
    if operation == "select":
        return bool(row.rows)
    is_measured = any(counts.get(operation) for table, counts in row.delta.items() if is_table(table))
    return (bool(row.changes) if operation == "schema" else is_measured) and not is_transaction_control(row)
