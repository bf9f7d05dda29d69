"""Finding and blanking out patterns in one piece of text. A redaction never changes the length."""

import re
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Final

import re2

from sqlgate.policy.scan import Scan, owner_regex
from sqlgate.scanning import injections, secrets

# As JSON, arrays and COPY write them; each level of nesting doubles the backslashes.
_ESCAPE: Final = re.compile(rb"(?<!\\)\\++(?:(u00[c-fC-F]\w|u01[0-7]\w)|u[0-9a-fA-F]{4}|[bfnrtv/])")
_STARS: Final = bytes(byte if byte in b" \r\n,-@" else ord("*") for byte in range(256))
_QUOTE_OR_ESCAPE: Final = re.compile(rb'\\.|"', re.DOTALL)


class Syntax(Enum):
    """What a piece of text must still be after a redaction."""

    PLAIN = auto()
    JSON = auto()
    UNTYPED = auto()
    """Fields of unknown types, as in a record or a line of COPY: any run of digits may be a number."""


@dataclass(slots=True)
class Findings:
    redacted: dict[str, int] = field(default_factory=dict)
    injections: set[str] = field(default_factory=set)
    """Names of patterns, never the text that matched."""

    def __bool__(self) -> bool:
        return bool(self.redacted or self.injections)


class Patterns:
    """The patterns that one `scan` section turns on."""

    def __init__(self, scan: Scan) -> None:
        rules = {name: rule for name, rule in secrets.RULES.items() if name in scan.redact}
        phrases = injections.PATTERNS if scan.injection != "off" else {}
        self._secrets = [(name, _bytewise(rule.pattern), rule.confirm) for name, rule in rules.items()]
        self._phrases = [(name, _bytewise(pattern)) for name, pattern in phrases.items()]
        self._owners = [
            (f"injection_patterns[{index}]", owner_regex(pattern))
            for index, pattern in enumerate(scan.injection_patterns)
        ]
        self._which_secrets = re2.Set.SearchSet(_bytewise_options())
        for rule in rules.values():
            self._which_secrets.Add(rule.pattern)
        self._which_secrets.Compile()

        self.secret_filters = [_bytewise(b"|".join(rule.pattern for rule in rules.values()))] * bool(rules)
        """Between them the filters match wherever a pattern could, whatever bytes surround the value."""
        self.injection_filters = [_bytewise(b"|".join(phrases.values()))] * bool(phrases) + [
            owner_regex(injections.unanchored(pattern)) for pattern in scan.injection_patterns
        ]

    def injections(self, value: bytes) -> set[str]:
        return {name for name, regex in (*self._phrases, *self._owners) if regex.search(value)}

    def redact(self, value: bytes, syntax: Syntax, findings: Findings) -> bytes:
        seen = _ESCAPE.sub(_stand_in, value) if b"\\" in value else value
        spans = []
        for index in self._which_secrets.Match(seen) or ():
            name, regex, confirm = self._secrets[index]
            for candidate in regex.finditer(seen):
                for span in confirm(seen, *candidate.span()):
                    spans.append(span)
                    findings.redacted[name] = findings.redacted.get(name, 0) + 1
        if not spans:
            return value
        if syntax is Syntax.PLAIN and value.startswith((b"{", b"[")):
            syntax = Syntax.JSON
        blanked = bytearray(value)
        quotes = looked = 0
        for start, end in sorted(spans):
            secret = seen[start:end]
            if syntax is Syntax.JSON and start > looked:
                quotes += _QUOTE_OR_ESCAPE.findall(value, looked, start).count(b'"')
                looked = start
            if syntax is not Syntax.PLAIN and quotes % 2 == 0 and secret.isdigit():
                blanked[start:end] = b"9".ljust(end - start, b"0")  # a number still, and no card or SSN
            elif seen is value:
                blanked[start:end] = secret.translate(_STARS)
            else:
                pairs = zip(secret.translate(_STARS), value[start:end], strict=True)
                blanked[start:end] = bytes(old if new == ord(" ") else new for new, old in pairs)
        return bytes(blanked)


def _stand_in(escape: re.Match[bytes]) -> bytes:
    """Letters for an accented letter, else spaces: the n of \\n must not be taken for part of a secret."""
    return (b"x" if escape[1] else b" ") * len(escape[0])


def _bytewise_options() -> Any:
    options = re2.Options()
    options.encoding = re2.Options.Encoding.LATIN1
    options.log_errors = False
    return options


def _bytewise(pattern: bytes) -> Any:
    return re2.compile(pattern, _bytewise_options())
