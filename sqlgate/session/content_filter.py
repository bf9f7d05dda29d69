"""Applies an agent's `scan` rules to what it is sent."""

from collections.abc import Sequence

from sqlgate.admission.authorize import Exposure
from sqlgate.scanning.scanner import Column, Findings, Scanner, columns_of
from sqlgate.scanning.sources import Sources
from sqlgate.session.context import Context, result_scanner
from sqlgate.session.execution import Execution
from sqlgate.trust.injection import CredentialExposure
from sqlgate.wire import messages


class ContentFilter:
    def __init__(self, context: Context, credential: CredentialExposure, connection: str) -> None:
        self._context, self._credential, self._connection = context, credential, connection
        self._seen = Exposure.NONE
        self._columns: Sequence[Column] = ()

    def exposure(self) -> Exposure:
        """It outlives a change of policy, so that a reload cannot undo `read_only`."""
        return Exposure.READ_ONLY if self._credential.is_exposed else self._seen

    def confirm_exposure(self) -> None:
        """Before a commit, which must not outrun the news of what another connection has read."""
        if self._context.agent.scan.injection == "read_only":
            self._credential.confirm()

    def describe(self, row_description: bytes) -> None:
        types = self._context.catalog.types
        self._columns = columns_of(row_description, lambda oid: types[oid].category if oid in types else "")

    def rows(self, scanner: Scanner, execution: Execution, data: bytes) -> bytes:
        sources = Sources(self._context.catalog, execution.effects.columns_read, execution.statement.sql)
        if data[0] == messages.COPY_DATA:
            data, findings = scanner.copy_rows(data, "binary" in execution.statement.admission.options, sources)
        else:
            data, findings = scanner.rows(data, self._columns, sources)
        if findings:
            self._note(execution, findings)
        return data

    def text(self, execution: Execution | None, value: bytes) -> bytes:
        if scanner := self._context.scanner:
            value, findings = scanner.text(value)
            if findings:
                self._note(execution, findings)
        return value

    def notification(self, payload: bytes) -> tuple[bytes, list[str]]:
        """With what was found in it. An idle session has not taken up the policy in force."""
        if scanner := result_scanner(self._context.newest_judge.agent):
            payload, findings = scanner.text(payload)
            if findings:
                self._note(None, findings)
                return payload, [*findings.redacted, *(f"injection.{name}" for name in findings.injections)]
        return payload, []

    def _note(self, execution: Execution | None, findings: Findings) -> None:
        if findings.injections:
            self._seen = Exposure.SEEN
            if self._context.newest_judge.agent.scan.injection == "read_only":
                self._credential.expose(self._connection)
        if execution:
            execution.note_findings(findings.redacted)
            execution.note_findings(f"injection.{name}" for name in findings.injections)
