"""What a column's values look like when they let their holder in: hashes, headers, links and codes."""

import base64
import binascii
import re
from typing import Final

_PASSWORD: Final = re.compile(
    rb"\$(?:2[abxy]|argon2\w+|scrypt|[156yP])\$\S{20}|pbkdf2[_:]sha\d+[$:]|SCRAM-SHA-256\$|://[^\s:/@]*+:[^\s/@]++@"
)
_BASIC: Final = re.compile(rb"(?i)\bbasic ([A-Za-z0-9+/]{4,}+={0,2})")
_LOGIN: Final = re.compile(rb"[ -~]+:[ -~]*")
_BEARER: Final = re.compile(rb"\b(?:[Bb]earer|BEARER|Token|Api-?Key|SSWS) ([\w.~+/=-]{8,}+)")
_HEADER: Final = re.compile(
    rb"(?i)\b(?:authorization|x-api-key)\W{1,6}(?:value\W{1,6})?(?:basic|bearer|token|digest) \S"
)
_URL: Final = re.compile(rb"""(?i)\bhttps?:\\*/\\*/([^\s"'<>]{1,2000})""")
# Such a URL is called or opened with no login, so the long part of its path is the key.
_ADMITS: Final = re.compile(
    rb"(?i)^hooks?\.|(?:^|[./-])(?:web)?hook(?:s|b2)?[./]|/bot\d+:"
    rb"|/(?:reset|invites?|invitations?|magic|verify|confirm|activate|login|(?:password|magic)[_-]\w+|reset[_-]\w+)/"
)
_SEGMENT: Final = re.compile(rb"[/:]([\w-]{6,})")
_SIGNED: Final = re.compile(
    rb"(?i)[?&;](?:[\w-]*(?:signature|token|secret|api[_-]?key)|sig|key|auth|code)=([\w%+/.~-]+)"
)
_CODE: Final = re.compile(rb"[\w+/-]{16,}=*")
_CHANGE_OF_CLASS: Final = re.compile(rb"[a-z](?=[A-Z][^a-z]|[A-Z].[^a-z]|\d)|\d(?=[A-Za-z])|[A-Z](?=\d)")
_WORD_BREAK: Final = re.compile(rb"[_-]")
_SHORTEST_KEY: Final = 16
_LONGEST_WORD: Final = 20


def changes_of_class(text: bytes) -> int:
    """Between letters, digits and cases, but not where a word in camel case begins."""
    return len(_CHANGE_OF_CLASS.findall(text))


def is_random(value: bytes) -> bool:
    """An SKU or a slug has short groups, and few changes between letters and digits."""
    if not _CODE.fullmatch(value):
        return False
    return max(map(len, _WORD_BREAK.split(value))) >= 12 and changes_of_class(value) >= max(len(value) // 6, 4)


def kinds_in(text: bytes) -> set[str]:
    """One value among many is enough."""
    has_password = _PASSWORD.search(text) or any(map(_is_a_login, _BASIC.findall(text)))
    has_secret = (
        _HEADER.search(text)
        or any(changes_of_class(token) > 1 or len(token) > _LONGEST_WORD for token in _BEARER.findall(text))
        or any(map(_holds_a_key, _URL.findall(text)))
    )
    return {kind for kind, found in (("password", has_password), ("secret", has_secret)) if found}


def _is_a_login(encoded: bytes) -> bool:
    try:
        return len(encoded) > 4 and bool(_LOGIN.fullmatch(base64.b64decode(encoded)))
    except binascii.Error:
        return False


def _holds_a_key(url: bytes) -> bool:
    url = url.replace(b"\\/", b"/")
    if any(len(value) >= _SHORTEST_KEY for value in _SIGNED.findall(url)):
        return True
    segments = _SEGMENT.findall(url) if _ADMITS.search(url) else []
    return any(
        changes_of_class(each) > 2 or max(map(len, _WORD_BREAK.split(each))) > _LONGEST_WORD for each in segments
    )
