"""Applies an agent's `scan` rules to what it is sent."""

from collections.abc import Sequence

from sqlgate.admission.authorize import Exposure
from sqlgate.scanning.scanner import Column, Findings, Scanner, columns_of
from sqlgate.session.context import Context
from sqlgate.session.execution import Execution
from sqlgate.wire import messages


class ContentFilter:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.exposure = Exposure.NONE
        """It outlives a change of policy, so that a reload cannot undo `read_only`."""
        self._columns: Sequence[Column] = ()

    def describe(self, row_description: bytes) -> None:
        types = self._context.catalog.types
        self._columns = columns_of(row_description, lambda oid: types[oid].category if oid in types else "")

    def rows(self, scanner: Scanner, execution: Execution, data: bytes) -> bytes:
        if data[0] == messages.COPY_DATA:
            data, findings = scanner.copy_rows(data, "binary" in execution.statement.admission.options)
        else:
            data, findings = scanner.rows(data, self._columns)
        if findings:
            self._note(execution, findings)
        return data

    def text(self, execution: Execution | None, value: bytes) -> bytes:
        if scanner := self._context.scanner:
            value, findings = scanner.text(value)
            if findings:
                self._note(execution, findings)
        return value

    def _note(self, execution: Execution | None, findings: Findings) -> None:
        if findings.injections:
            takes_writing = self._context.agent.scan.injection == "read_only"
            self.exposure = max(self.exposure, Exposure.READ_ONLY if takes_writing else Exposure.SEEN)
        if execution:
            execution.note_findings(findings.redacted)
            execution.note_findings(f"injection.{name}" for name in findings.injections)
