"""A statement as tokens for sqlglot's parser, without its constants.

sqlglot's own tokenizer knows the words of many databases, and its parser rewrites the functions and types that
it recognises, drops some of their arguments, and tries some of them twice at each level of nesting. Only the
statement's structure matters here, so the parser is shown one constant, one operator and one type, and every
word that is not syntax as a name that it cannot know.

Parsing costs about a microsecond a token, so what has no structure is one token: a dotted name, a name with
only constants after it (`o.id = $1`), and a list of constants. `sqlglot_operands` folds longer expressions.
"""

import re
from collections.abc import Collection, Iterable
from typing import Final

from sqlglot.dialects.postgres import Postgres
from sqlglot.tokenizer_core import Token, TokenType

from sqlgate.sql.grammar import UNRESERVED_WORDS

NAME, OPERAND, BETWEEN_PARTS = "_", "~", "\0"
"""A name's text begins with OPERAND if it stands for an expression on the name, and otherwise with NAME."""
BETWEEN_NAMES: Final = 2 * BETWEEN_PARTS
"""In an operand that stands for an expression on several. No part of a name is empty."""
Reference = tuple[str | None, str]
"""A column reference's qualifier and name."""
_MAX_NAME_BYTES: Final = 63

_PART: Final = rb'(?:[a-z_\x80-\xff][0-9a-z_$\x80-\xff]*+|(?:"[^"]*+")++)'
_DOTTED: Final = rb"%s(?:\s*+\.\s*+(?:%s|\*))*+" % (_PART, _PART)
_ENDS: Final = rb"(?![\w$\x80-\xff])"
_MODIFIERS: Final = rb"(?:\s*+\([\0\s,]*+\))?+"
_LONG_TYPE: Final = (
    rb"(?:double\s++precision|(?:character|char|bit)\s++varying|time(?:stamp)?%s\s*+with(?:out)?\s++time\s++zone)%s"
    % (_MODIFIERS, _ENDS)
)
_CAST: Final = rb"::\s*+(?:%s|%s)%s(?:\s*+\[[\0\s]*+\])*+" % (_LONG_TYPE, _DOTTED, _MODIFIERS)
_SYMBOLS: Final = rb"[-+*/<>=~!@#%^&|`?]++"
_VALUE: Final = rb"(?:\0|\$\d++)"
_TAIL: Final = rb"(?:\s*+(?:(?!=>)%s\s*+%s|%s))*+" % (_SYMBOLS, _VALUE, _CAST)
_ROW: Final = rb"\((?:[\s,-]*+(?:%s|(?:null|default|true|false)%s)%s)++\s*+\)" % (_VALUE, _ENDS, _TAIL)
_UNIT: Final = rb"(?:year|month|day|hour|minute|second)" + _ENDS

VAR: Final = TokenType.VAR  # an enum's members are slow to look up
CONSTANT: Final = Token(TokenType.NUMBER, "1")
_OPERATOR: Final = Token(TokenType.DASH, "-")  # prefix or infix, and never dropped, as a plus can be
_EQUALS: Final = Token(TokenType.EQ, "=")
_COMMA: Final = Token(TokenType.COMMA, ",")
_DOT: Final = Token(TokenType.DOT, ".")
_OPEN, _CLOSE = Token(TokenType.L_PAREN, "("), Token(TokenType.R_PAREN, ")")
_OPEN_SQUARE: Final = Token(TokenType.L_BRACKET, "[")
_NAMES_ARGUMENT: Final = Token(TokenType.FARROW, "=>")
_TO_TEXT: Final = (Token(TokenType.DCOLON, "::"), Token(TokenType.TEXT, "text"))


def _keyword(text: str) -> Token:
    return Token(Postgres.Tokenizer.KEYWORDS.get(text.upper(), TokenType.VAR), text)


# Words that are translated together with what follows them.
_PHRASES: Final[dict[bytes, tuple[Token, ...]]] = {
    rb"group\s++by" + _ENDS: (_keyword("group by"),),
    rb"order\s++by" + _ENDS: (_keyword("order by"),),
    rb"partition\s++by" + _ENDS: (_keyword("partition by"),),
    rb"grouping\s++sets" + _ENDS: (_keyword("grouping sets"),),
    rb"default\s++values" + _ENDS: (_keyword("default"), _keyword("values")),
    rb"values\s*+%s(?:\s*+,\s*+%s)*+" % (_ROW, _ROW): (_keyword("values"), _OPEN, CONSTANT, _CLOSE),
    rb"similar\s++to" + _ENDS: (_OPERATOR,),
    rb"at\s++time\s++zone" + _ENDS: (_OPERATOR,),
    rb"operator\s*+\(\w*+\.?%s\)" % _SYMBOLS: (_OPERATOR,),
    rb"collate\s++" + _DOTTED: _TO_TEXT,
    rb"array\s*+\[": (_OPEN_SQUARE,),
    rb"interval\s*+\0\s*+%s(?:\s++to\s++%s)?" % (_UNIT, _UNIT): (CONSTANT,),
    _LONG_TYPE + rb"\s*+\0": (CONSTANT,),
    _LONG_TYPE: (Token(TokenType.VAR, NAME),),
}
_PHRASE_START: Final = rb"[a-dgiopstv][aehinoprt]"  # spares most words a try of each
_WHOLE: Final = {**_PHRASES, _ROW: (_OPEN, CONSTANT, _CLOSE), _VALUE + _TAIL: (CONSTANT,), _CAST: _TO_TEXT}
_WHICH_WHOLE: Final = re.compile(b"|".join(b"(%s)" % pattern for pattern in _WHOLE))
_WHOLE_TOKENS: Final = list(_WHOLE.values())
_NAMED: Final = rb"(?:\.\s*+)?%s(?:\s*+\0)?" % _DOTTED
_BARE_WORD: Final = rb"[a-z_][0-9a-z_]*+(?:\.[a-z_][0-9a-z_]*+)?+(?=[,()]| [a-z(])"  # spares most a try of each tail
# Each match is a lexeme: one of Postgres's tokens, or a few that are translated together.
_LEXEME: Final = re.compile(
    rb"[\t-\r ]*+([),]|%s|\(|(?=%s)(?:%s)|%s|(?:%s|%s)%s|%s|:=|%s|\S)"
    % (_ROW, _PHRASE_START, b"|".join(_PHRASES), _BARE_WORD, _NAMED, _VALUE, _TAIL, _CAST, _SYMBOLS)
)
_NAME_AT_START: Final = re.compile(rb"(\.\s*+)?(%s)\s*+(\0)?" % _DOTTED)
_PARTS: Final = re.compile(_PART + rb"|\*")
_PLAIN_NAME: Final = re.compile(rb"\w{1,63}(?:\.\w{1,63})*")

_SYNTAX_WORDS: Final = """
    all and any as asc between both by case cast conflict constraint cross cube current current_time
    current_timestamp cycle delete desc distinct do else end except exclude exists extract false fetch filter
    first following for from full group groups having ilike in inner insert intersect into is isnull join key
    last lateral leading left like limit localtime localtimestamp locked matched materialized merge natural next
    no not nothing notnull nowait null nulls of offset on only or ordinality others outer over overlaps overlay
    placing position preceding range recursive repeatable returning right rollup row rows select set share skip
    some source substring symmetric table tablesample target temp temporary then ties trailing trim true unbounded
    union unlogged update using values variadic when where window with within
"""
_VALUE_WORDS: Final = "current_catalog current_date current_role current_user default session_user system_user user"
_KEYWORDS: Final = {
    **{word: _keyword(word) for word in _SYNTAX_WORDS.split()},
    **dict.fromkeys(_VALUE_WORDS.split(), CONSTANT),
    "escape": _OPERATOR,
    "unknown": Token(TokenType.TRUE, "unknown"),  # to sqlglot it is a type, and a call of one is parsed twice
}
_PUNCTUATION: Final[dict[bytes, tuple[Token, ...]]] = {
    b"\0": (CONSTANT,),
    b"(": (_OPEN,),
    b")": (_CLOSE,),
    b"[": (_OPEN_SQUARE,),
    b"]": (Token(TokenType.R_BRACKET, "]"),),
    b"*": (Token(TokenType.STAR, "*"),),
    b",": (_COMMA,),
    b":": (_COMMA,),  # between a slice's bounds
    b".": (_DOT,),
    b";": (),
    b"=": (_EQUALS,),
    b"=>": (_NAMES_ARGUMENT,),
    b":=": (_NAMES_ARGUMENT,),
}


def tokens_of(bare: bytes, names: Collection[str | None]) -> list[Token]:
    """`bare` has a zero byte for each constant. An unreserved word among `names` is not taken for a keyword."""
    lexemes = _LEXEME.findall(_in_lower_case(bare).rstrip())
    translated = {lexeme: _PUNCTUATION.get(lexeme) or _translate(lexeme, names) for lexeme in set(lexemes)}
    tokens: list[Token] = []
    for lexeme in lexemes:
        tokens += translated[lexeme]
    return tokens


def parts_in(text: str) -> list[str]:
    """Of a dotted name. A word that was given to sqlglot as a keyword has no prefix."""
    return text[1:].split(BETWEEN_PARTS) if text[0] in (NAME, OPERAND) else [text.lower()]


def reference_in(text: str) -> Reference:
    parts = parts_in(text)
    return parts[-2] if len(parts) > 1 else None, parts[-1]


def joined(names: Iterable[str]) -> str:
    """The text of one operand for an expression on all these."""
    return OPERAND + BETWEEN_NAMES.join(names)[1:]


def _in_lower_case(bare: bytes) -> bytes:
    """Except between double quotes."""
    pieces = bare.split(b'"')
    pieces[::2] = map(bytes.lower, pieces[::2])
    return b'"'.join(pieces)


def _translate(lexeme: bytes, names: Collection[str | None]) -> tuple[Token, ...]:
    if _PLAIN_NAME.fullmatch(lexeme):
        text = lexeme.decode()
        return (_as_keyword(text, names) or Token(VAR, NAME + text.replace(".", BETWEEN_PARTS)),)
    if whole := _WHICH_WHOLE.fullmatch(lexeme):
        return _WHOLE_TOKENS[(whole.lastindex or 0) - 1]
    named = _NAME_AT_START.match(lexeme)
    if named is None:
        return _PUNCTUATION.get(lexeme, (_OPERATOR,))
    dot, dotted, constant = named.groups()
    has_tail = named.end() < len(lexeme)
    if not dot and (keyword := _as_keyword(dotted.decode(), names)):
        return (keyword, CONSTANT) if constant else (keyword, _OPERATOR, CONSTANT) if has_tail else (keyword,)
    if constant:  # the name is its type
        return (CONSTANT,)
    text = (OPERAND if has_tail else NAME) + BETWEEN_PARTS.join(map(_identifier, _PARTS.findall(dotted)))
    name = Token(TokenType.IDENTIFIER if b'"' in dotted else TokenType.VAR, text)
    return (_DOT, name) if dot else (name,)


def _as_keyword(word: str, names: Collection[str | None]) -> Token | None:
    return None if word in names and word in UNRESERVED_WORDS else _KEYWORDS.get(word)


def _identifier(part: bytes) -> str:
    name = part[1:-1].replace(b'""', b'"') if part.startswith(b'"') else part
    return name[:_MAX_NAME_BYTES].decode(errors="ignore")
