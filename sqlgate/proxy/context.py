"""What a session's text means: its search path, encoding and catalog, and the judge for those.

The server reports few settings, and only with ReadyForQuery. So after anything that may have changed
one, they are read with SHOW, which takes no snapshot, before the next statement is judged.
"""

import time
from typing import Final

from sqlgate.admission import settings
from sqlgate.admission.judge import LARGE, Judge
from sqlgate.admission.permissions import Permissions, may_write
from sqlgate.admission.verdict import Admission
from sqlgate.catalog import queries
from sqlgate.catalog.model import Catalog, Document
from sqlgate.errors import Refusal
from sqlgate.proxy.backend import Backend, Own
from sqlgate.proxy.gate import Gate
from sqlgate.proxy.journal import Journal
from sqlgate.proxy.statement import Statement
from sqlgate.proxy.waiting import Fatal, result_of
from sqlgate.sql.facts import Kind
from sqlgate.sql.grammar import quote_text
from sqlgate.wire import messages
from sqlgate.wire.encodings import codec_of

PINNED: Final = {settings.READ_ONLY_DEFAULT: "on", "standard_conforming_strings": "on"}
_REQUIRED: Final = {**PINNED, "track_counts": "on"}
_SHOW: Final = {
    name: Own(f"SHOW {name}")
    for name in (
        "client_encoding",
        "search_path",
        settings.WISHED_READ_ONLY,
        *settings.TIMEOUTS,
        *_REQUIRED,
        *settings.FOR_THE_GATE,
    )
}
_LONGEST_NOTE: Final = 2000
_READ_CATALOG: Final = Own(queries.DEFINED)
_CATALOG_SETTINGS: Final = {**queries.SETTINGS, "quote_all_identifiers": "off", "bytea_output": "hex"}


def _is_about_the_schema(admission: Admission) -> bool:
    return admission.effects.reads_catalog or admission.kind is Kind.DDL


class Context:
    judge: Judge

    def __init__(self, gate: Gate, journal: Journal, backend: Backend, parameters: dict[bytes, bytes]) -> None:
        self._gate, self._journal, self._backend = gate, journal, backend
        self._server_encoding = parameters.get(b"server_encoding", b"UTF8").decode()
        self.pipelines_are_blocks = parameters.get(b"server_version", b"")[:2] >= b"18"
        self._standby = parameters.get(b"in_hot_standby") == b"on"
        self.agent = gate.agent(journal.principal)
        self.epoch = -1
        """The gate's when this was last current. Anything that outdates the context resets it."""
        self.codec, self.is_utf8 = "utf-8", True
        self.may_write = False
        self.wishes_read_only = False
        self.token = ""
        self.dry_run = self.dry_run_is_local = False
        self.has_conditions = False
        """Whether the policy has rules that each run of a statement must pass anew."""
        self.largest_routine = 0
        self.timeouts = dict.fromkeys(settings.TIMEOUTS.values(), 0.0)
        """In seconds; 0 is none."""
        self._search_path = ""
        self._recorded: dict[str, str] = {}
        self.settings_are_stale = True
        self._settings_provisional = False
        self._clamped: dict[str, int] = {}
        # Uncommitted schema changes and temporary tables are visible to this session alone.
        self._private: Permissions | None = None
        self._private_from: Catalog | None = None
        self.has_unmeasured = False
        self.last_measured: Catalog | None = None
        """What gate 2 must compare with, if the catalog was read again while something was unmeasured."""
        self._had_temporary = False
        self._uncommitted = False

    @property
    def catalog(self) -> Catalog:
        return self.judge.catalog

    @property
    def is_current(self) -> bool:
        return self.epoch == self._gate.epoch

    @property
    def has_plain_names(self) -> bool:
        """Whether the server stores a name's bytes as they are sent."""
        return self.is_utf8 and self._server_encoding == "UTF8"

    def poll(self) -> None:
        self._gate.poll()
        if self._journal.is_closed:
            raise Fatal("28000", "the agent may no longer be connected")

    def settings_changed(self) -> None:
        self.settings_are_stale = self._settings_provisional = True
        self.epoch = -1

    def saw_search_path(self, value: bytes) -> None:
        if value.decode(self.codec, "replace") != self._search_path:
            self.settings_changed()

    def undone(self, *, transaction_over: bool) -> None:
        """A transaction ended or went back to a savepoint, which may have restored anything."""
        self.has_unmeasured, self.last_measured = False, None
        self.dry_run_is_local &= not transaction_over
        if self._settings_provisional:
            self.settings_are_stale, self.epoch = True, -1
            self._settings_provisional = not transaction_over
        if self._uncommitted:
            self.catalog_changed()
            self._uncommitted = not transaction_over

    def catalog_changed(self) -> None:
        self._private_from, self.epoch = None, -1

    def on_parameter(self, whole: bytes) -> bytes:
        name, value = whole[5:-1].decode(self.codec, "replace").split("\0")
        if name == "in_hot_standby":
            self._standby, self.epoch = value == "on", -1
        elif name == "search_path":
            self.saw_search_path(value.encode(self.codec, "replace"))
        else:
            self._adopt(name, value)
        return whole

    def _adopt(self, name: str, value: str) -> None:
        if _REQUIRED.get(name, value) != value:
            raise Fatal("42501", f"{name} must be {_REQUIRED[name]} for sqlgate to guard this session")
        if name == "client_encoding":
            codec = codec_of(self._server_encoding if value == "SQL_ASCII" else value)
            if codec is None:
                raise Fatal("0A000", f'client encoding "{value}" is not supported by sqlgate: use UTF8')
            self.codec = self._journal.codec = codec
            self.is_utf8 = codec == "utf-8"

    async def refresh(self) -> None:
        gate = self._gate
        epoch, agent = gate.epoch, gate.agent(self._journal.principal)
        if agent.timeouts != self.agent.timeouts:
            self.settings_are_stale = True
        self.agent, self.may_write = agent, may_write(agent) and not self._standby
        # A failed transaction answers nothing, and runs nothing but its own end.
        if self._backend.replies.status == b"E":
            epoch = -1
        else:
            if self.settings_are_stale:
                earlier_path = self._search_path
                await self._read_settings()
                if earlier_path not in ("", self._search_path):  # it may name a schema that was just made
                    await result_of(gate.refresh_catalog())
            if self._private and self._private_from is not gate.catalog:
                if not (self._had_temporary or self._uncommitted):
                    self._private = None
                    self._journal.event("own_schema")
                    await result_of(gate.refresh_catalog())
                elif self._backend.in_block or not self._backend.implicit:
                    if self.has_unmeasured:
                        self.last_measured = self.last_measured or self._private.catalog
                    await self._read_catalog()
                else:
                    epoch = -1
        self._choose_judge()
        self._backend.replies.screen.configure(agent.scan, self.catalog)
        self.has_conditions = bool(agent.hours or agent.rate or agent.max_cost or agent.scan.deny_patterns)
        self.largest_routine = min(LARGE, gate.policy.policy.max_statement_size)
        self._backend.replies.keeps_secrets = bool(agent.masks or agent.row_filters)
        self.epoch = epoch

    def _choose_judge(self) -> None:
        self.judge = self.judge_for(self._search_path)

    def judge_for(self, search_path: str) -> Judge:
        if self._private is None:
            return self._gate.judge(self._journal.principal, search_path)
        if self._private.agent is not self.agent:
            self._private = Permissions(self.agent, self._private.catalog)
        if self.judge.permissions is self._private and self.judge.search_path == search_path:
            return self.judge
        return Judge(self._private, search_path)

    async def _read_settings(self) -> None:
        backend = self._backend
        answers = {name: backend.run(show) for name, show in _SHOW.items()}
        await backend.succeed()
        values = {}
        for name, rows in answers.items():
            values[name] = (rows[0][0] or b"").decode(self.codec, "replace")
            self._adopt(name, values[name])
        meaning = {name: values[name] for name in ("search_path", "client_encoding")}
        if meaning != self._recorded:
            self._recorded = meaning
            self._journal.event("settings", meaning)
        self._search_path, self.token = values["search_path"], values[settings.TOKEN]
        self.dry_run = settings.boolean(values[settings.DRY_RUN]) is not False
        notes = {name.removeprefix("sqlgate."): values[name] for name in (settings.REASON, settings.CONTEXT)}
        self._journal.notes = {name: value[:_LONGEST_NOTE] for name, value in notes.items() if value}
        wish = bool(settings.boolean(values[settings.WISHED_READ_ONLY]))
        if wish != self.wishes_read_only:
            self.wishes_read_only = wish
            status = messages.parameter_status(settings.READ_ONLY_DEFAULT.encode(), b"on" if wish else b"off")
            backend.replies.out.append(status)
        self._clamp_timeouts(values)
        await backend.succeed()
        self.settings_are_stale = False

    def _clamp_timeouts(self, values: dict[str, str]) -> None:
        backend = self._backend
        for name, key in settings.TIMEOUTS.items():
            limit = getattr(self.agent.timeouts, key)
            current = settings.clamped_timeout(values[name], None)
            # A value that the policy once imposed follows the policy; the agent's own choice stands.
            imposed = current == self._clamped.get(name)
            allowed = settings.clamped_timeout(None if imposed else values[name], limit)
            self._clamped[name] = settings.clamped_timeout(None, limit)
            if allowed != current:
                self._settings_provisional |= backend.in_block or backend.implicit
                backend.run_once(f"SET {'LOCAL' * backend.in_block} {name} = {allowed}".encode())
            self.timeouts[key] = allowed / 1000

    async def adopt_own_catalog(self) -> Catalog:
        """After the transaction changed the catalog, or wrote to a table that the gate has not seen."""
        self._uncommitted = True
        await self._read_catalog()
        self._choose_judge()
        return self.catalog

    async def _read_catalog(self) -> None:
        backend, shared = self._backend, self._gate.catalog
        backend.run_once(b"SAVEPOINT sqlgate" if backend.in_block else b"BEGIN")
        for name, value in _CATALOG_SETTINGS.items():
            listed = ", ".join(map(quote_text, value.split(", ")))
            backend.run_once(f"SET LOCAL {name} = {listed}".encode())
        rows = backend.run(_READ_CATALOG)
        for ending in (b"ROLLBACK TO sqlgate", b"RELEASE sqlgate") if backend.in_block else (b"ROLLBACK",):
            backend.run_once(ending)
        await backend.succeed()
        catalog = Catalog(shared.built_in, Document.decode(rows[0][0] or b""))
        if catalog.defined != (self._private.catalog if self._private else shared).defined:
            self._journal.event("own_schema", {"defined": catalog.defined.for_judging()})
        self._private, self._private_from = Permissions(self.agent, catalog), shared
        self._had_temporary = catalog.has_temporary or (self._had_temporary and self._uncommitted)

    def to_utf8(self, sql: bytes, *, strict: bool = True) -> bytes:
        if self.is_utf8 or sql.isascii():
            return sql
        try:
            return sql.decode(self.codec, "strict" if strict else "replace").encode()
        except UnicodeDecodeError:
            raise Refusal("syntax", "invalid byte sequence for the client encoding", sqlstate="22021") from None

    def encode(self, sql: bytes) -> bytes:
        if self.is_utf8 or sql.isascii():
            return sql
        try:
            return sql.decode().encode(self.codec)
        except UnicodeError:
            message = "the statement needs a character that the client encoding lacks"
            raise Refusal("syntax", message, "Use UTF8.", "22P05") from None

    async def judged(self, sql: bytes, search_path: str | None = None) -> Statement:
        """Judges UTF-8 text. A refusal stands only against a catalog that is known to be current."""
        started, judge = time.monotonic(), self.judge if search_path is None else self.judge_for(search_path)
        admission = judge.known(sql)
        if admission is None or _is_about_the_schema(admission):
            judge, admission = await self._judge_afresh(judge, sql)
        return Statement(sql, admission, judge, admitted=time.monotonic() - started)

    async def _judge_afresh(self, judge: Judge, sql: bytes) -> tuple[Judge, Admission]:
        checked = self._gate.catalog_check_is_due()
        if checked:
            judge = await self._with_current_catalog(judge)
        admission = await self._admit(judge, sql)
        if not checked and (admission.refusal or _is_about_the_schema(admission)):
            current = await self._with_current_catalog(judge)
            if current.catalog is not judge.catalog:
                return current, await self._admit(current, sql)
        return judge, admission

    async def _admit(self, judge: Judge, sql: bytes) -> Admission:
        if len(sql) > LARGE:
            return await result_of(self._gate.analyst.admit(judge, sql))
        return judge.known(sql) or judge.admit(sql)

    async def _with_current_catalog(self, judge: Judge) -> Judge:
        await result_of(self._gate.refresh_catalog())
        if not self.is_current:
            await self.refresh()
        return self.judge_for(judge.search_path)
