"""What one session writes to the ledger."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any, Final

from msgspec import Raw, json
from msgspec.structs import replace

from sqlgate.admission.permit import Statement
from sqlgate.admission.privacy.row_masks import with_masks
from sqlgate.errors import HELD, Refusal
from sqlgate.integrity.commit import Circumstances
from sqlgate.integrity.delta import NO_CHANGE, Delta, snapshot_hash
from sqlgate.integrity.values import RowFacts
from sqlgate.ledger import records
from sqlgate.ledger.records import Details, Outcome
from sqlgate.replay.recorded_catalog import own_content
from sqlgate.rows.packing import pack
from sqlgate.session.block import Block
from sqlgate.session.context import Context
from sqlgate.session.execution import Execution
from sqlgate.session.host import Host
from sqlgate.sql.facts import Kind
from sqlgate.sql.passwords import without_password_values, without_passwords

_COPY_PIECE: Final = 1 << 20
_LONGEST_REASON: Final = 1000
_NEVER_DATA: Final = ("statement", "syntax", "setting", "function", "limit")


@lru_cache(maxsize=1024)
def _details_of(delta: Delta, rows: RowFacts | None) -> Details:
    """Judging it again takes the partitions and parents of each table, what was asked for, and the rows' facts."""
    content = {"rows": list(delta.rows.items()), "asked": sorted(delta.asked), "lower_bound": delta.is_lower_bound}
    excused = {"excused": list(delta.excused.items())} if delta.excused else {}
    return Details(content=Raw(json.encode(content | excused | {"values": rows})))


def _text_to_keep(statement: Statement) -> bytes:
    """Of a statement that never ran. One that no policy can allow, such as ALTER ROLE, may carry a password."""
    refusal = statement.admission.refusal
    is_foreign = refusal.rule.startswith(_NEVER_DATA) if refusal else statement.admission.kind is Kind.SCRIPT
    if is_foreign:
        return without_passwords(statement.sql)
    lacks_a_right = refusal and refusal.rule.startswith(("table", "column"))
    return without_password_values(statement.sql) if lacks_a_right else statement.sql


class Journal:
    def __init__(self, host: Host, context: Context, connection: str, clock: Callable[[], float]) -> None:
        self._host, self._context, self._ledger, self._clock = host, context, host.ledger, clock
        self.agent, self.connection = context.principal.agent, connection
        self._history = host.history(self.agent)
        self.latest = 0
        self.ahead: Execution | None = None
        """A read whose record is written, so that its result's can wait until the reply has gone."""
        self._ahead_has_ended = False
        self._copied = bytearray()
        self._meaning: dict[str, str] = {}

    def event(self, event: str, content: Any = None, *, version: int = 0, **facts: Any) -> None:
        record = records.Event(event=event, agent=self.agent, connection=self.connection, facts=facts, v=version)
        self.latest = self._ledger.append(record, Details(content=content) if content else None)

    def settings(self, meaning: dict[str, str]) -> None:
        """Those that decide what a statement's text means."""
        if meaning != self._meaning:
            self._meaning = meaning
            self.event("settings", meaning)

    def context_events(self) -> Iterator[tuple[records.Event, Details]]:
        """What replay must know of the session, for a new segment that has just been given the shared catalog."""
        event = partial(records.Event, agent=self.agent, connection=self.connection)
        if self._meaning:
            yield event(event="settings"), Details(content=self._meaning)
        if own := self._context.own.catalog:
            content, version = own_content(self._host.catalog, own)
            yield event(event="own_schema", v=version), Details(content=content)

    def started(self, execution: Execution) -> None:
        """For a statement whose rows must go out, or whose input must be kept, before it ends."""
        if not execution.record:
            self._write(execution, None)

    def record_ahead(self, execution: Execution) -> None:
        self.started(execution)
        self.ahead, self._ahead_has_ended = execution, False

    def record_behind(self) -> None:
        """Ends `record_ahead`. A read that is still running will be recorded when it ends, as any is."""
        execution, self.ahead = self.ahead, None
        if execution and self._ahead_has_ended:
            self.finished(execution)

    def finished(self, execution: Execution, refused_as: Outcome = "rolled_back") -> None:
        if execution.is_finished:
            return
        if refusal := execution.refusal:
            is_held = refusal.sqlstate == HELD and refusal.rule != "name.unknown"  # Postgres has that code too
            self._write(execution, "held" if is_held else refused_as)
        elif execution is self.ahead:
            self._ahead_has_ended = True
            return
        else:
            self._write(execution, "failed" if execution.sqlstate else execution.outcome)
        if execution.rows and execution.effects.tables:
            self._history.count_rows(execution.rows)

    def finished_alike(self, executions: list[Execution]) -> None:
        """For writes that differ only in their values, and ended together with one tag and no rows."""
        if executions[0].record:  # it was recorded while it ran
            self.finished(executions.pop(0))
        if executions:
            self._write(executions[0], "pending", [each.statement.bound for each in executions[1:]])

    def _write(self, execution: Execution, outcome: Any, repeats: Sequence[bytes] = ()) -> None:
        statement, effects, context = execution.statement, execution.effects, self._context
        # Replay takes the time of the verdict from these two, so they come from one reading of the clock.
        now = round(self._clock() * 1e6)
        if (micros := now - round(execution.started * 1e6)) < 0:
            micros = 0
        record: records.Statement | records.Result
        # Every read comes this way, and keywords would double the cost of making its records.
        if execution.record:
            if self._copied:
                self._keep_copied(execution)
            rows, size, tag, details = execution.rows, execution.size, execution.tag.decode(), None
            record = records.Result(execution.record, outcome, "", "", "", "", rows, size, tag, micros)
        else:
            record = records.Statement(
                self.agent,
                self.connection,
                context.policy.digest,
                statement.admission.normalized,
                "allowed",
                effects.tables,
                effects.columns_read,
                effects.columns_written,
                int(statement.admitted * 1e6) if statement.admitted else 0,
                execution.risk.factors or None,
                "",  # shadow
                execution.transaction,
                outcome,
                "",  # reason
                "",  # sqlstate
                execution.rows,
                execution.size,
                execution.tag.decode(),
                micros,
            )
            if repeats or context.identity:
                record = replace(record, repeats=len(repeats), claims=context.identity)
            text = statement.sql if execution.ran and not statement.admission.refusal else _text_to_keep(statement)
            sql, types = text.decode("utf-8", "backslashreplace"), statement.described_types
            is_usual = execution.ran and not (types or execution.named or statement.is_stored or context.settings.notes)
            content = None if is_usual else self._annotations(execution)
            details = Details(sql, statement.bound, types or statement.types, b"", content, repeats)
        if execution.sqlstate or execution.refusal or execution.reports or execution.found or self._host.shadow:
            record = replace(record, **self._events(execution, outcome, len(repeats)))
            if execution.refusal and details and isinstance(record, records.Statement):
                self._host.shorten_refusal(record, details)
        self.latest = seq = self._ledger.append(record, details, now)
        execution.recorded(seq, outcome is not None)

    def _events(self, execution: Execution, outcome: Outcome | None, repeats: int) -> dict[str, Any]:
        """The fields that most records lack."""
        fields: dict[str, Any] = {"sqlstate": execution.sqlstate, "reports": execution.reports}
        if refusal := execution.refusal:
            # A mistake's message can quote a value, and the chain holds none.
            reason = "" if refusal.is_mistake else refusal.message[:_LONGEST_REASON]
            fields |= {"rule": refusal.rule, "reason": reason, "sqlstate": refusal.sqlstate, "facts": refusal.facts}
        if execution.found:
            fields["found"] = dict(execution.found)
            if any(name.startswith("injection") for name in execution.found):
                self._host.anomaly(self.agent, "it has read text that looks like an injected instruction")
        if outcome and (shadow := self._host.shadow):
            path, principal = (
                execution.result.search_path or self._context.settings.search_path,
                self._context.principal,
            )
            run = execution.as_run(self._clock())
            fields["shadow"] = shadow.on_statement(principal, execution.statement, execution.named, path, run, repeats)
        return fields

    def _annotations(self, execution: Execution) -> dict[str, Any] | None:
        """The agent's notes, and what replay could not tell from the text."""
        statement, context = execution.statement, self._context
        content: dict[str, Any] = dict(context.settings.notes)
        if execution.named:
            content["runs"] = execution.named.sql.decode("utf-8", "backslashreplace")
        if not execution.ran:
            content["ran"] = False
        replay: dict[str, Any] = {"stored": True} if statement.is_stored else {}
        if statement.described_types and not context.judge.has_only_built_in(statement.described_types):
            replay["declared_types"] = statement.types.hex()
        if execution.result.search_path not in ("", context.settings.search_path):
            replay["search_path"] = execution.result.search_path
        return content | ({"replay": replay} if replay else {}) or None

    def copied(self, execution: Execution, data: bytes) -> None:
        self.started(execution)
        self._copied += data
        if len(self._copied) >= _COPY_PIECE:
            self._keep_copied(execution)

    def _keep_copied(self, execution: Execution) -> None:
        if self._copied:
            self._ledger.append(records.CopyData(statement=execution.record), Details(data=bytes(self._copied)))
            self._copied.clear()

    def verdict(
        self, block: Block, now: float, circumstances: Circumstances, refusal: Refusal | None, grant: str = ""
    ) -> records.Verdict:
        host, tally, catalog = self._host, block.tally, self._context.catalog
        delta, before, rule = tally.delta, tally.before, refusal.rule if refusal else "allowed"
        shadow, principal, agent, rows = host.shadow, self._context.principal, self._context.agent, circumstances.rows
        schema, permissions = catalog.digests
        verdict = records.Verdict(
            agent=self.agent,
            connection=self.connection,
            transaction=block.number,
            policy=host.policy.digest,
            allowed=refusal is None,
            rule=rule,
            reason=refusal.message if refusal else "",
            facts=refusal.facts if refusal else None,
            delta=delta.by_name,
            pre=snapshot_hash(NO_CHANGE, *before.digests),
            post=snapshot_hash(delta, schema, permissions),
            schema=schema,
            permissions=permissions,
            changes=delta.schema_changes,
            grant=grant,
            shadow=shadow.on_transaction(principal, self._context.claims, agent, delta, now, circumstances, refusal)
            if shadow
            else "",
            xid=tally.xid,
            measured_at=tally.measured_at,
            server_started=host.server_started,
            kept=None if refusal else self._keep_rows(block, now),
        )
        self.latest = self._ledger.append(verdict, _details_of(delta, rows and rows.for_ledger()), round(now * 1e6))
        return verdict

    def _keep_rows(self, block: Block, now: float) -> records.Kept | None:
        """The sync that the COMMIT waits for takes them to the disk with their verdict."""
        rows, keep, tally = block.rows, self._context.agent.undo.keep, block.tally
        if rows is None or keep is None or not (rows.tables or tally.delta.rows or tally.delta.schema_changes):
            return None
        kept = with_masks(rows, self._context.judge.permissions, tally.before)
        return self._ledger.keep_rows(pack(kept), now, keep, rows.gaps)

    def ended(self, transaction: int, outcome: Outcome, after: int = 0, refusal: Refusal | None = None) -> None:
        rule, reason = (refusal.rule, refusal.message) if refusal else ("", "")
        self._ledger.append(
            records.End(
                connection=self.connection,
                transaction=transaction,
                outcome=outcome,
                after=after,
                rule=rule,
                reason=reason,
            )
        )

    def reference(self, record: int) -> str:
        return f"{self._ledger.chain}:{record}"
