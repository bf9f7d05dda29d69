"""Postgres's own grammar and scanner. The only module that imports pglast, which is GPL-3.0.

Text is UTF-8 and every position is a byte offset.
"""

import re
import sys
from collections.abc import Container
from itertools import accumulate, pairwise
from typing import Any, Final, NamedTuple

import msgspec
from pglast import keywords, parser

from sqlgate.errors import Refusal

Node = dict[str, Any]

VERSION: Final[int] = parser.get_postgresql_version()[0]
UNRESERVED_WORDS: Final = frozenset(keywords.UNRESERVED_KEYWORDS | keywords.COL_NAME_KEYWORDS)
"""Keywords that can also name a table or a column, unquoted."""
KEYWORDS: Final = UNRESERVED_WORDS | keywords.RESERVED_KEYWORDS | keywords.TYPE_FUNC_NAME_KEYWORDS

# pglast's scanner takes time for each pair of a token and a character outside ASCII. To Postgres all such bytes are
# letters, and two underscores in a row make no keyword, so the tokens stay the same. Only two dollar quotes' tags
# could become alike.
_AS_ASCII: Final = bytes(range(128)) + b"_" * 128
_WIDE_TAG: Final = re.compile(rb"\$\w*+[\x80-\xff][\w\x80-\xff]*+\$")

# A level of SQL costs up to four Python frames. Postgres itself gives up at a few thousand levels.
# Decoding the tree recurses in C up to this limit, and then takes under 7 MB of the usual 8 MB stack.
sys.setrecursionlimit(max(sys.getrecursionlimit(), 16_000))


class Unparsable(Refusal):
    """Not SQL. The session asks the server for its own wording of the error."""

    def __init__(self, message: str, sqlstate: str = "42601") -> None:
        super().__init__("syntax", message, sqlstate=sqlstate)


class Token(NamedTuple):
    start: int
    end: int
    name: str


def too_deep() -> Refusal:
    hint = "Flatten the expression, or split the statement."
    return Refusal("limit.nesting", "statement is nested too deeply", hint, "54001")


def too_complex() -> Refusal:
    hint = "Split it, or send the data with COPY."
    return Refusal("limit.size", "statement is too large to analyse", hint, "54000")


def parse(sql: bytes) -> list[Node]:
    """One RawStmt per statement in the text."""
    try:
        statements: list[Node] = msgspec.json.decode(parser.parse_sql_json(sql.decode())).get("stmts", [])
    except (UnicodeDecodeError, msgspec.DecodeError):
        raise Unparsable("invalid byte sequence in statement", "22021") from None
    except RecursionError:
        raise too_deep() from None
    except parser.ParseError as error:
        if error.args[0].startswith(("stack depth", "memory exhausted")):
            raise too_deep() from None
        if error.args[0].startswith("out of memory"):
            raise too_complex() from None
        raise Unparsable(error.args[0]) from None
    return statements


def span(statement: Node, sql: bytes) -> tuple[int, int]:
    start = statement.get("stmt_location", 0)
    return start, start + statement.get("stmt_len", len(sql) - start)


def tokens(sql: bytes, only: Container[str] | None = None) -> list[Token]:
    """The tokens of valid SQL, comments included, or only those with these names."""
    text = (sql if sql.isascii() or _WIDE_TAG.search(sql) else sql.translate(_AS_ASCII)).decode()
    found = parser.scan(text) if only is None else [token for token in parser.scan(text) if token.name in only]
    if len(text) == len(sql):
        return [Token(token.start, token.end + 1, token.name) for token in found]
    edges = [0, *(edge for token in found for edge in (token.start, token.end + 1))]
    offsets = accumulate(len(text[start:end].encode()) for start, end in pairwise(edges))
    return [Token(next(offsets), next(offsets), token.name) for token in found]


def tokens_if_any(sql: bytes) -> list[Token]:
    """Of text that need not be SQL. None at all if a string or a comment does not end."""
    try:
        return tokens(sql)
    except parser.ParseError:
        return []


def strings(nodes: list[Node]) -> list[str]:
    """The parts of a dotted name; a star is `*`."""
    return [node["String"].get("sval", "") if "String" in node else "*" for node in nodes]


def constant(node: Node) -> str | None:
    """The text of a constant, looking through casts that cannot change it."""
    while "TypeCast" in node:
        target = node["TypeCast"]["typeName"]
        if "typmods" in target or strings(target["names"])[-1] not in ("text", "varchar", "regclass"):
            return None
        node = node["TypeCast"]["arg"]
    value = node.get("A_Const", {})
    for key, absent in (("sval", ""), ("ival", 0), ("fval", "0"), ("boolval", False)):
        if key in value:
            return str(value[key].get(key, absent))
    return None


def quote_name(*parts: str) -> str:
    return ".".join('"' + part.replace('"', '""') + '"' for part in parts)


def quote_text(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def split_name(text: str) -> list[str] | None:
    """The parts of a relation name given as text, as `nextval('s')` takes it."""
    try:
        (statement,) = parse(b"TABLE " + text.encode())
        (item,) = statement["stmt"]["SelectStmt"]["fromClause"]
        relation = item["RangeVar"]
    except (Refusal, ValueError, KeyError):
        return None
    return [relation[key] for key in ("schemaname", "relname") if key in relation]
