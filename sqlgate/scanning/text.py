"""Finding and blanking out patterns in one piece of text."""

import re
from dataclasses import dataclass, field
from typing import Any, Final

import re2

from sqlgate.policy.scan import Scan, owner_regex
from sqlgate.scanning import injections, secrets
from sqlgate.scanning.markers import marker_for

# As JSON, arrays and COPY write them; each level of nesting doubles the backslashes.
_ESCAPE: Final = re.compile(rb"(?<!\\)\\++(?:(u00[c-fC-F]\w|u01[0-7]\w)|u[0-9a-fA-F]{4}|[bfnrtv/])")
# From the quote that ends a JSON key up to a number under that key, in a list or not.
_UNDER_A_KEY: Final = re.compile(rb'(?<![\\"])((?:\\*+")++)\s*+:[\s\[\d,-]*+\Z')
_KEY_REACH: Final = 200  # bytes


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
        own = [*self.secret_filters, *self.injection_filters[: bool(phrases)]]
        self.all_filters = [_bytewise(b"|".join(b"(?:%b)" % each.pattern for each in own))] * bool(own)
        """The same in as few searches as can be, since on a short text a search costs the same for any pattern."""
        self.all_filters += self.injection_filters[bool(phrases) :]

    def injections(self, value: bytes) -> set[str]:
        return {name for name, regex in (*self._phrases, *self._owners) if regex.search(value)}

    def redact(self, value: bytes, findings: Findings, column: bytes = b"") -> bytes:
        seen = _ESCAPE.sub(_stand_in, value) if b"\\" in value else value
        spans = []
        for index in self._which_secrets.Match(seen) or ():
            name, regex, confirm = self._secrets[index]
            for candidate in regex.finditer(seen):
                for span in confirm(seen, *candidate.span(), column):
                    spans.append(span)
                    findings.redacted[name] = findings.redacted.get(name, 0) + 1
        if not spans:
            return value
        parts: list[bytes] = []
        copied = 0
        for start, end in sorted(spans):
            if start >= copied:
                parts += _blanked(value[copied:start], seen[start:end], _json_quote(seen, start, end))
            copied = max(copied, end)
        return b"".join((*parts, value[copied:]))


def _json_quote(value: bytes, start: int, end: int) -> bytes:
    """If the digits are a JSON number, their key's quote: it has the escapes of any array or COPY around it."""
    key = _UNDER_A_KEY.search(value, max(start - _KEY_REACH, 0), start) if value[start:end].isdigit() else None
    return key[1] if key else b""


def _blanked(before: bytes, secret: bytes, quote: bytes) -> tuple[bytes, ...]:
    """A JSON number becomes a string, since any number in its place would pass for the real one."""
    return before.removesuffix(b"-") if quote else before, quote, marker_for(secret), quote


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
