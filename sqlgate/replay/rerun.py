"""Runs committed transactions again on a restored copy, and compares what they change with the record."""

import asyncio
import secrets
from collections.abc import Iterator
from contextlib import closing
from itertools import chain
from pathlib import Path

from msgspec import Struct

from sqlgate.admission.authorize import check_input, effects_with_named
from sqlgate.admission.permit import Stamp
from sqlgate.admission.pinned import pinned_values
from sqlgate.admission.privacy.rules import MASK_KEY
from sqlgate.admission.row_guards import GRANTED_ROWS
from sqlgate.admission.verdict import UNLIMITED
from sqlgate.catalog.reader import CatalogReader
from sqlgate.errors import Refusal, SqlgateError
from sqlgate.ledger.layout import Layout
from sqlgate.ledger.reader import ChainReader
from sqlgate.ledger.records import Event
from sqlgate.ledger.rows import timestamp
from sqlgate.policy.model import Policy
from sqlgate.replay.commits import Commit, Commits, Step, is_replayed
from sqlgate.replay.contents import Contents
from sqlgate.replay.copy import Copy, Failure, Request
from sqlgate.replay.recorded_context import RecordedContext
from sqlgate.replay.recorded_statement import judged, named_by
from sqlgate.replay.selection import OnSegment, Selection
from sqlgate.rows import store
from sqlgate.rows.masking import tightened
from sqlgate.rows.packing import KeptRows
from sqlgate.sql.facts import Kind
from sqlgate.store.store import Store
from sqlgate.wire.conninfo import Upstream

Rows = dict[str, dict[str, int]]


class Rerun(Struct):
    id: str
    """The verdict's."""
    time: str
    agent: str
    connection: str
    transaction: int
    recorded: Rows
    replayed: Rows | None = None
    divergences: list[str] = []


def refuse_guarded(copy: Copy, state_dir: Path, owner: Policy | None, vouched: bool) -> None:
    """Goes by what the server says it is, so no spelling of a URL gets past."""
    found, recorded = copy.identity(), _recorded_identities(state_dir)
    live = _identity_now(Upstream.parse(owner.upstream, owner.password_command)) if owner else None
    if found in recorded or found == live:
        raise SqlgateError("--against names the guarded database itself: restore a copy, and name that")
    # A physical copy, and the guarded database after a restart, both differ only in the start time.
    alike = any((found["system"], found["oid"]) == (other["system"], other["oid"]) for other in recorded)
    if (alike or not recorded) and live is None and not vouched:
        raise SqlgateError(
            "cannot tell that --against names a copy and not the guarded database, which cannot be asked:"
            " if you are sure that it does, add --is-copy"
        )


def _recorded_identities(state_dir: Path) -> list[dict[str, str]]:
    layout, found = Layout(state_dir), []
    for name, segments in layout.segments().items():
        reader = ChainReader(layout, name)
        with closing(reader.lines(segments[0])) as lines:
            for line in iter(lines.__next__, None):
                if line[2].startswith(b'{"kind":"event"') and isinstance(event := reader.decode(line), Event):
                    identity = (event.facts or {}).get("database")
                    if isinstance(identity, dict) and identity not in found:
                        found.append(identity)
    return found


def _identity_now(upstream: Upstream) -> dict[str, str] | None:
    async def ask() -> dict[str, str]:
        with closing(CatalogReader(upstream)) as reader:
            await reader.connection.fetch("SELECT")
            return reader.connection.identity

    try:
        return asyncio.run(ask())
    except SqlgateError:
        return None


class Rerunner:
    def __init__(self, state_dir: Path, copy: Copy, wanted: Selection, owner: Policy | None) -> None:
        self._copy, self._commits = copy, Commits(state_dir, wanted)
        self._state_dir, self._agents = state_dir, owner.agents if owner else {}
        self.contents = Contents(copy)
        self._mask_key = secrets.token_hex(32)
        if owner:  # an auditor has no store, and so no key for hashed masks
            with Store(owner) as opened:
                self._mask_key = opened.secret("mask").hex()
        self._meaning: dict[str, str] = {}
        self._schemas = "", ""

    def transactions(self, on_segment: OnSegment = lambda: None) -> Iterator[Rerun]:
        self._copy.prepare()
        for commit in self._commits.in_order(on_segment):
            verdict = commit.measured.record
            who = verdict.agent, verdict.connection, verdict.transaction
            rerun = Rerun(f"{commit.measured.chain}:{verdict.seq}", timestamp(verdict.at), *who, verdict.delta)
            if commit.measured.outcome == "unknown":
                rerun.divergences.append("not run: the ledger does not say whether it committed")
            elif commit.context is None:
                rerun.divergences.append("not run: its details were pruned")
            else:
                self._run(commit, commit.context, rerun)
            yield rerun

    def _run(self, commit: Commit, context: RecordedContext, rerun: Rerun) -> None:
        copy, at = self._copy, "its settings"
        copy.begin()
        try:
            self._reset(context)
            self.contents.before(self._kept_rows(commit, rerun))
            for step in chain(commit.settings, commit.steps):
                at = step.id
                self._step(step, context)
            at = "its commit"
            replayed = copy.settle()
            contents = self.contents.after()
            copy.commit()
        except (Failure, Refusal) as failure:
            copy.roll_back()
            rerun.divergences.append(f"failed at {at}: {failure}")
            return
        rerun.replayed = replayed
        rerun.divergences += _differences(rerun.recorded, replayed)
        for table, differences in contents.items():
            if rerun.recorded.get(table) == replayed.get(table):  # or else the counts have said it
                rerun.divergences += differences
        schemas = commit.measured.record.schema, copy.catalog.schema_digest
        if schemas[0] != schemas[1] and schemas != self._schemas:
            rerun.divergences.append(f"schema hash {schemas[1][:12]}, recorded {schemas[0][:12]}")
        self._schemas = schemas

    def _kept_rows(self, commit: Commit, rerun: Rerun) -> KeptRows | None:
        """None if they cannot be had, or if a schema change gave them another shape."""
        verdict = commit.measured.record
        if verdict.changes:
            return None
        try:
            kept = store.read(self._state_dir, store.Transaction(commit.measured.chain, verdict, "committed"))
        except store.NotKept as error:
            rerun.divergences += [str(error)] * (error.cause == "damaged")
            return None
        if agent := self._agents.get(verdict.agent):
            kept.masks = tightened(kept.masks, kept.rows, agent)
        return kept

    def _reset(self, context: RecordedContext) -> None:
        self._copy.reset(self._startup(context))
        self._meaning = {}

    def _startup(self, context: RecordedContext) -> dict[str, str]:
        asked = {name.lower(): value for name, value in context.login.startup.items()}
        own = {MASK_KEY: self._mask_key, GRANTED_ROWS: str(UNLIMITED // 2)}  # a token may have allowed any number
        return {name: value for name, value in asked.items() if is_replayed(name)} | own | _pinned(context)

    def _step(self, step: Step, context: RecordedContext) -> None:
        copy, details = self._copy, step.details
        if step.settings != self._meaning:
            copy.configure(step.settings)
            self._meaning = step.settings
        # The copy's own catalog, since a restored table has another OID.
        judge = self._commits.contexts.judge(context.agent, copy.catalog, step.settings["search_path"])
        statement = judged(Stamp(judge, claims=context.login.claims), details.sql)
        check_input(statement)
        admission, named, stored = statement.admission, named_by(statement, step.runs), None
        if admission.kind in (Kind.SET, Kind.DISCARD_ALL) and not admission.settings:
            self._reset(context)
            return
        if admission.stored:
            effects, stored = admission.stored.effects, admission.target
            copy.store(stored or "", statement.sent(), is_prepare=True)
        else:
            effects = effects_with_named(admission, named)
            if named and admission.executes is not None:
                copy.store(admission.executes, named.sent(), is_prepare=named.is_stored)
        copy.run(Request(statement.sent(), details.bound, details.types, self._commits.data(step), stored), effects)
        if effects.changes_settings:
            # RESET goes back to the session's startup value, which this connection did not start with.
            startup = self._startup(context)
            copy.configure({s.name: startup[s.name] for s in admission.settings if s.resets and s.name in startup})
            copy.configure(_pinned(context))
            self._meaning = {}


def _pinned(context: RecordedContext) -> dict[str, str]:
    return pinned_values(context.agent, context.login.claims)


def _differences(recorded: Rows, replayed: Rows) -> Iterator[str]:
    for table in sorted(recorded.keys() | replayed.keys()):
        then, now = recorded.get(table, {}), replayed.get(table, {})
        for operation in sorted(then.keys() | now.keys()):
            if then.get(operation) != now.get(operation):
                yield f"{table} {operation} {now.get(operation, 0)}, recorded {then.get(operation, 0)}"
