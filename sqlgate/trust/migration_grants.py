"""Approvals of migrations. Each is a list of *parts*: statements that may commit once, in any transaction."""

import hashlib
import math
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Final, NamedTuple

import msgspec
from msgspec import Struct

from sqlgate.admission.judge import Judge
from sqlgate.admission.risk import NO_RISK, Risk
from sqlgate.admission.verdict import Effects
from sqlgate.catalog.digests import digest_of
from sqlgate.errors import HELD, Refusal
from sqlgate.integrity.delta import Delta
from sqlgate.integrity.migrations.steps import Step
from sqlgate.policy.conditions import Review
from sqlgate.sql.facts import Name
from sqlgate.sql.identifiers import split_identifiers
from sqlgate.store.grants import Allowance, Grant
from sqlgate.store.store import Store
from sqlgate.trust.meaning import canonical_parameters, canonical_sql
from sqlgate.trust.requests import Held, approval_for, covers

PREFIX: Final = "migration-"
"""Of the fingerprint."""
_WORD: Final = re.compile(r'"([^"]+)"|([\w$]+)')
_WRITES_FOLLOW: Final = ("source", "child", "cascades_delete", "cascades_update")
_GROWTH: Final = 1.1  # the application goes on writing while a person decides


class Part(Struct, frozen=True, omit_defaults=True):
    key: str
    losses: list[str] | None = None
    """All that it may destroy. None if it has not run, and is approved by its text alone."""
    rows: Allowance | None = None
    reach: list[str] = []
    """If it has not run: the tables that it may change without naming them. Or else the agent could send the same text
    after it had put another table behind a view, a parent or a foreign key."""
    names: list[str] = []
    """What its names meant. A temporary table may have stood in front of the real one."""
    lost: Allowance | None = None
    """The rows that it was shown to destroy. If it has not run, only for the tables that could be counted."""

    @classmethod
    def unrun(cls, key: str, sql: bytes, judge: Judge, effects: Effects) -> "Part":
        relations = judge.catalog.relations
        written = [(relations[oid], operation) for oid, operation in effects.writes if operation != "insert"]
        reached = [*judge.permissions.reach.of(written, [])[0], *(relations[each.oid] for each in effects.destroys)]
        reached += [each for oid in effects.alters for each in judge.catalog.reachable(relations[oid], "child")]
        reach = {each.full_name for each in reached if each.kind in "rp"} - {*effects.tables}
        if effects.migration and effects.migration.runs_code:
            reach |= _behind_words(sql, judge)
        return cls(key, reach=sorted(reach), names=sorted(_names_in(sql, judge, effects)))

    @classmethod
    def of(cls, step: Step) -> "Part":
        if step.is_put_off or not step.is_measured:
            return cls.unrun(key_of_step(step), step.statement.sql, step.statement.stamp.judge, step.effects)
        return cls(
            key_of_step(step),
            step.losses,
            Delta(step.rows).by_name,
            names=list(step.effects.tables),
            lost=step.lost_rows,
        )

    def means(self, step: Step) -> bool:
        bare, statement = {name.partition(".")[2] for name in self.names}, step.statement
        is_code = step.migration.runs_code
        now = _names_in(statement.sql, statement.stamp.judge, step.effects) if is_code else step.effects.tables
        return all(name in self.names or name.partition(".")[2] not in bare for name in now)

    def allows_loss(self, lost: Allowance | None) -> bool:
        shown = self.lost or {}
        most = {table: {op: math.ceil(n * _GROWTH) for op, n in ops.items()} for table, ops in shown.items()}
        has_run = self.losses is not None
        return covers(most, {table: ops for table, ops in (lost or {}).items() if has_run or table in shown})

    def covers(self, step: Step) -> bool:
        if not self.allows_loss(step.lost_rows if step.needs_person else {}):
            return False
        if self.losses is None or self.rows is None:
            harm = step.unnamed_harm
            if step.migration.runs_code:  # it may find its tables by itself, but not by way of a name that it spells
                harm &= _behind_words(step.statement.sql, step.statement.stamp.judge)
            return self.means(step) and harm <= {*self.reach}
        most = {table: {op: int(n * _GROWTH) for op, n in ops.items()} for table, ops in self.rows.items()}
        return self.means(step) and {*step.losses} <= {*self.losses} and covers(most, Delta(step.rows).by_name)


def _words_in(sql: bytes) -> set[str]:
    return {quoted or word.lower() for quoted, word in _WORD.findall(sql.decode(errors="replace"))}


def _names_in(sql: bytes, judge: Judge, effects: Effects) -> set[str]:
    """Code, and a statement that cannot be judged yet, have no list of tables. So any word may be one."""
    meant = (judge.catalog.relation(Name(None, word), judge.path) for word in _words_in(sql) if not effects.tables)
    return {*effects.tables, *(each.full_name for each in meant if each)}


def _behind_words(sql: bytes, judge: Judge) -> set[str]:
    """The tables that a text does not spell, but that a write to a relation which it does spell could change."""
    catalog, words = judge.catalog, _words_in(sql)
    spelt = (each for word in words for each in catalog.named(word))
    reached = (each for relation in spelt for each in catalog.reachable(relation, *_WRITES_FOLLOW))
    return {each.full_name for each in reached if each.kind in "rp" and each.name not in words and not each.is_system}


def key_of(sql: bytes, judge: Judge, search_path: str, parameters: Iterable[bytes] = ()) -> str:
    """The same however the statement is spelt, and whichever line ends its file has."""
    catalog = judge.catalog
    own = judge.agent.database_role or catalog.defined.role
    names = split_identifiers(search_path, ",", catalog.version)
    path = [name for name in names if name and (name != "$user" or own in catalog.defined.schemas)]
    parts = canonical_sql(sql.replace(b"\r\n", b"\n")), repr(path).encode(), *parameters
    return hashlib.sha256(b"".join(b"%d:%b" % (len(part), part) for part in parts)).hexdigest()


def key_of_step(step: Step) -> str:
    statement, judge = step.statement, step.statement.stamp.judge
    named = [canonical_sql(step.named.sql), *canonical_parameters(step.named)] if step.named else []
    return key_of(statement.sql, judge, judge.search_path, (*named, *canonical_parameters(statement)))


def decided_just_now() -> Refusal:
    return Refusal("review.spent", "its request has been decided just now", "Send it again.", HELD)


def _parts_of(grant: Grant) -> list[Part]:
    return msgspec.convert(grant.about["migration"]["parts"], list[Part])


class Use(NamedTuple):
    grant: str
    part: int
    total: int


class Approvals:
    """The unspent parts of an agent's approvals, as of one look at the store. Each is handed out once."""

    def __init__(self, grants: Iterable[Grant]) -> None:
        self._parts = defaultdict[str, list[tuple[Part, Use]]](list)
        for grant in grants:
            parts, spent = _parts_of(grant), grant.about.get("spent_parts")
            for index, part in enumerate(parts):
                if index not in (spent or ()):
                    self._parts[part.key].append((part, Use(grant.id, index, len(parts))))

    def __bool__(self) -> bool:
        return bool(self._parts)

    def count(self, key: str, step: Step | None = None) -> int:
        return sum(step is None or part.means(step) for part, _ in self._parts.get(key, ()))

    def take(self, step: Step) -> Use | None:
        found = self._parts.get(key_of_step(step), []) if self else []
        index = next((index for index, (part, _) in enumerate(found) if part.covers(step)), None)
        return None if index is None else found.pop(index)[1]


@dataclass
class MigrationRequest:
    parts: Sequence[Part]
    statements: Sequence[Mapping[str, Any]]
    """For the reviewer: `sql` and `parameters`. Those of the parts are all there, and whole."""
    statement_count: int
    lines: Sequence[tuple[str, str]]
    """What it would do, each with a label."""
    claims: Mapping[str, str] | None = None
    """None for a file, which any of the agent's credentials may run."""
    risk: Risk = NO_RISK

    @property
    def fingerprint(self) -> str:
        return PREFIX + digest_of(
            [[(part.key, part.losses, part.reach, part.names) for part in self.parts], self.claims]
        )

    @property
    def fingerprints(self) -> Sequence[str]:
        return (self.fingerprint,)

    def why_outdates(self, earlier: Grant) -> str:
        """A request for the same parts. One that awaits its reviewer must also show what is true now."""
        pairs = list(zip(_parts_of(earlier), self.parts, strict=True))
        if "spent_parts" in earlier.about:
            return "its earlier approval has been used in part"
        if not all(old.allows_loss(new.lost) for old, new in pairs):
            return "it would destroy more rows than when it was last held"
        is_same = (
            all(new.allows_loss(old.lost) for old, new in pairs)
            and earlier.about["statement_count"] == self.statement_count
            and _schema_lines(earlier.about["migration"]["lines"]) == _schema_lines(self.lines)
        )
        return "it has changed since it was last held" * (earlier.status == "pending" and not is_same)

    def about(self) -> dict[str, Any]:
        reach = ", ".join(sorted({name for part in self.parts for name in part.reach}))
        lines = [*self.lines, *[("may reach", f"{reach}, by a cascade, a trigger, a view or a parent")] * bool(reach)]
        migration = {"parts": msgspec.to_builtins(self.parts), "lines": lines, "is_file": self.claims is None}
        return {
            "statements": self.statements,
            "statement_count": self.statement_count,
            "risk": self.risk.score,
            "risk_factors": self.risk.factors,
            "migration": migration,
        } | ({"claims": self.claims} if self.claims else {})


def _schema_lines(lines: Iterable[Sequence[str]]) -> list[str]:
    return [text for label, text in lines if label == "schema"]


class MigrationGrants:
    def __init__(self, store: Store, agent: str, announce: Callable[..., None]) -> None:
        self._store, self._agent, self._announce = store, agent, announce

    def approvals(self, review: Review, claims: Mapping[str, str]) -> Approvals:
        return Approvals(
            grant
            for grant in self._store.grants.approved_like(self._agent, PREFIX, time.time())
            if grant.about["migration"]["is_file"] or grant.about.get("claims", {}) == claims
            if grant.about["needs_totp"] or not review.totp
        )

    def spend(self, uses: Sequence[Use]) -> str:
        """Returns the ids of the approvals."""
        totals = {use.grant: use.total for use in uses}
        for grant, total in totals.items():
            parts = [use.part for use in uses if use.grant == grant]
            if not self._store.grants.spend_parts(grant, parts, total, time.time()):
                raise Refusal("review.spent", "the approval has been spent", "Send the statement again.", HELD)
        return " ".join(totals)

    def ask(
        self, request: MigrationRequest, rows: Allowance, why: Refusal, review: Review, about: dict[str, Any]
    ) -> Refusal:
        """What to tell the agent. No approval covers these parts, so a standing one has fallen short."""
        about = {"critical": True, "needs_totp": review.totp, **about}
        try:
            for _ in range(2):  # another connection may be asking too
                if approval_for(
                    self._store, self._agent, request, rows, why, about, review.expires, None, request.why_outdates
                ):
                    break
        except Held as held:
            if held.is_new:
                self._announce("hold", self._agent, held.message, request=held.request.id, delta=rows)
            return held
        except Refusal as refusal:
            return refusal
        return decided_just_now()
