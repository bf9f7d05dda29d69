"""The database's names as a policy file writes them."""

import re

from sqlgate.catalog.model import Relation
from sqlgate.policy.names import NamePattern
from sqlgate.sql.grammar import quote_name


def policy_name(schema: str, name: str) -> str:
    return str(NamePattern.parse(quote_name(schema, name))).removeprefix("public.")


def column_name(table: Relation, column: str) -> str:
    return f"{policy_name(table.schema, table.name)}.{policy_name('public', column)}"


def toml_key(text: str) -> str:
    return text if re.fullmatch(r"[A-Za-z0-9_-]+", text) else toml_string(text)


def toml_string(text: str) -> str:
    """On one printable line, which is safe in a comment too."""
    if '"' in text and "'" not in text and text.isprintable():
        return f"'{text}'"
    return '"' + toml_comment(text.replace("\\", "\\\\").replace('"', '\\"')) + '"'


def toml_comment(text: str) -> str:
    return "".join(c if c.isprintable() else f"\\U{ord(c):08X}" for c in text)
