"""The packets that open a connection, which have a length and a code but no type byte."""

import re
from collections.abc import Iterator, Mapping
from typing import Final

from sqlgate.wire.messages import INT32, ProtocolViolation, message

VERSION_3_0: Final = 3 << 16
CANCEL_REQUEST, SSL_REQUEST, GSSENC_REQUEST = (1234 << 16 | code for code in (5678, 5679, 5680))
MAX_PACKET: Final = 10_004  # Postgres's own limit

AUTHENTICATION, BACKEND_KEY, NEGOTIATE_VERSION, PASSWORD = b"RKvp"
AUTH_OK, AUTH_CLEARTEXT, AUTH_MD5, AUTH_SASL, AUTH_SASL_CONTINUE, AUTH_SASL_FINAL = 0, 3, 5, 10, 11, 12

PROTOCOL_OPTION: Final = "_pq_."


def packet(code: int, body: bytes = b"") -> bytes:
    return INT32.pack(8 + len(body)) + INT32.pack(code) + body


def authentication(code: int, body: bytes = b"") -> bytes:
    return message(AUTHENTICATION, INT32.pack(code) + body)


def is_setting(name: str) -> bool:
    """False for the names that a startup packet reserves, which must never pass as settings."""
    reserved = ("", "user", "database", "options", "replication")
    return name not in reserved and not name.startswith(PROTOCOL_OPTION)


def encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def decode(data: bytes) -> str:
    return data.decode("utf-8", "surrogateescape")


def literal(text: str) -> str:
    """SQL for the bytes that a startup packet would carry, under any client encoding and string syntax."""
    escaped = re.sub(rb"[^\w ,.:/-]", lambda found: b"\\x%02x" % found[0][0], encode(text))
    return f"E'{escaped.decode()}'"


def startup_message(parameters: Mapping[str, str]) -> bytes:
    words = [encode(word) for pair in parameters.items() for word in pair]
    if any(b"\0" in word for word in words):
        raise ProtocolViolation("a startup parameter holds a NUL character")
    return packet(VERSION_3_0, b"".join(word + b"\0" for word in words) + b"\0")


def startup_parameters(body: bytes) -> list[tuple[str, str]]:
    if not re.fullmatch(rb"(?:[^\0]+\0[^\0]*\0)*\0", body):
        raise ProtocolViolation("invalid startup packet layout")
    words = decode(body).split("\0")[:-2]
    return list(zip(words[::2], words[1::2], strict=True))


def split_options(options: str) -> Iterator[tuple[str, str]]:
    """The settings in an `options` parameter, where a backslash escapes the next character."""
    escaped = re.findall(r"(?:\\.|[^\s\\])+", options, re.ASCII | re.DOTALL)
    words = (re.sub(r"\\(.)", r"\1", word, flags=re.DOTALL) for word in escaped)
    for word in words:
        name, equals, value = (next(words, "") if word == "-c" else word[2:]).partition("=")
        if word[:2] not in ("-c", "--") or not equals:
            raise ValueError("options may hold only settings, as -c name=value or --name=value")
        yield name.replace("-", "_"), value
