"""The statements that a transaction asks to keep: what a reviewer is shown, and what an approval is bound to."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Final

from sqlgate.admission.permit import Statement
from sqlgate.admission.risk import NO_RISK, Risk
from sqlgate.sql.abridging import abridged
from sqlgate.sql.assignments import Assignment
from sqlgate.sql.shape import without_comments
from sqlgate.trust.meaning import assignments_in, canonical_parameters, canonical_text
from sqlgate.wire.parameters import decoded_parameters

_MAX_SHOWN: Final = 50
_LONGEST_SHOWN: Final = 20_000  # characters of a statement, and of its parameters together
_ALWAYS_SHOWN: Final = 40
_LONGEST_SETTING: Final = 200


@dataclass(slots=True)
class Proposal:
    first: list[tuple[bytes, bytes, bytes]] = field(default_factory=list)
    """Text, types and parameters of those that a reviewer is shown."""
    count: int = 0
    risk: Risk = NO_RISK
    critical: bool = False
    settings: dict[str, None] = field(default_factory=dict)
    """For the reviewer: each unusual setting that a statement ran under, as `name = value`."""
    claims: dict[str, str] = field(default_factory=dict)
    reads: Sequence[str] | None = None
    """The tables, if it is a lone read."""
    _meaning: Any = field(default_factory=hashlib.sha256)
    _spelling: Any = field(default_factory=hashlib.sha256)
    _unparsed: list[tuple[Statement, Statement | None, bytes]] = field(default_factory=list)
    """Not in `_meaning` yet. Most transactions are never held, and so are spared the parsing."""
    _assigned: dict[int, set[Assignment]] = field(default_factory=dict)
    """By the hash of each shape that has been parsed."""
    _copied: int = 0
    _further: Sequence[tuple[str, str]] = field(default_factory=list)

    @classmethod
    def of_read(cls, statement: Statement, named: Statement | None, risk: Risk) -> "Proposal":
        proposal = cls(reads=(named or statement).admission.effects.tables)
        proposal.add(statement, named, risk, proposal.reads or ())
        return proposal

    @property
    def fingerprint(self) -> str:
        """The same however the statements are spelt."""
        self._parse()
        return f"{self._meaning.hexdigest()}-{self.count}-{self._copied}"

    @property
    def fingerprints(self) -> tuple[str, str]:
        """With that of the exact text, under which an older sqlgate stores its requests."""
        return self.fingerprint, self._spelling.hexdigest()

    @property
    def assigned(self) -> set[Assignment]:
        self._parse()
        return set().union(*self._assigned.values())

    def copy(self) -> "Proposal":
        copies = {
            "_meaning": self._meaning.copy(),
            "_spelling": self._spelling.copy(),
            "_assigned": dict(self._assigned),
        }
        return replace(
            self, first=list(self.first), settings=dict(self.settings), _unparsed=list(self._unparsed), **copies
        )

    def add(self, statement: Statement, named: Statement | None, risk: Risk, tables: Sequence[str]) -> None:
        types, bound = statement.described_types or statement.types, statement.bound
        # Comments are left out, since they could push the rest out of the reviewer's sight.
        sql = without_comments(b"%b; %b" % (named.sql, statement.sql) if named else statement.sql)
        names = "\0".join(tables).encode()
        self.claims = statement.stamp.claims.identity(statement.stamp.judge.agent.claims)
        if self.claims:  # so that no other tenant can spend the approval
            names += repr(self.claims).encode()
        _feed(self._spelling, (sql, types, bound, names))
        self._unparsed.append((statement, named, names))
        self.count += 1
        self._show(statement.stamp.settings)
        self.risk = max(self.risk, risk, key=lambda risk: risk.score)
        self.critical |= "critical" in risk.factors
        if len(self.first) < _MAX_SHOWN:
            self.first.append((sql, types, bound))
        else:
            self._parse()  # or a long transaction would stay in memory

    def add_settings(self, settings: Sequence[tuple[str, str]]) -> None:
        """Further ones that the statements so far ran under."""
        self._show(settings)
        if settings != self._further:
            self._parse()
            self._further = settings
            _feed(self._meaning, [repr(settings).encode()])

    def _show(self, settings: Sequence[tuple[str, str]]) -> None:
        if settings and len(self.settings) < _MAX_SHOWN:
            self.settings |= dict.fromkeys(_cut(f"{name} = {value}", _LONGEST_SETTING) for name, value in settings)

    def add_copy_data(self, data: bytes) -> None:
        self._parse()
        self._meaning.update(data)
        self._spelling.update(data)
        self._copied += len(data)

    def about(self) -> dict[str, Any]:
        statements = [
            {
                "sql": abridged(sql.decode(errors="replace"), _LONGEST_SHOWN),
                "parameters": shown_parameters(bound, types),
            }
            for sql, types, bound in self.first
        ]
        return (
            {
                "statements": statements,
                "statement_count": self.count,
                "risk": self.risk.score,
                "risk_factors": self.risk.factors,
                "settings": list(self.settings),
            }
            | ({"claims": self.claims} if self.claims else {})
            | ({} if self.reads is None else {"reads": self.reads})
        )

    def _parse(self) -> None:
        for statement, named, names in self._unparsed:
            for each in filter(None, (named, statement)):
                parameters = list(canonical_parameters(each))
                path = "\0".join(each.stamp.judge.path).encode()  # it picks the functions, operators and types
                _feed(self._meaning, (canonical_text(each), path, names, b"%d" % len(parameters), *parameters))
                text = each.admission.normalized  # a long one is cut
                if (shape := hash(each.sql if text.endswith("...") else text)) not in self._assigned:
                    self._assigned[shape] = assignments_in(each)
                if each.stamp.settings or each.earlier_settings:
                    _feed(self._meaning, [repr((each.stamp.settings, each.earlier_settings)).encode()])
        self._unparsed.clear()


def _feed(digest: Any, parts: Iterable[bytes]) -> None:
    for part in parts:
        digest.update(b"%d:%b" % (len(part), part))


def shown_parameters(bound: bytes, types: bytes) -> list[str | None]:
    values = decoded_parameters(bound, types)
    return [value and _cut(value, max(_LONGEST_SHOWN // len(values), _ALWAYS_SHOWN)) for value in values]


def _cut(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[:most]}... ({len(text) - most} more characters)"
