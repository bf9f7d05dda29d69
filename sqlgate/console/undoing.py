"""The undo page, which is a preview, and its button."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from threading import Semaphore
from typing import Any, Final

from sqlgate.console.site import Site
from sqlgate.errors import SqlgateError
from sqlgate.store.store import Store
from sqlgate.undo import operation
from sqlgate.undo.engine import Choices
from sqlgate.undo.history import Target
from sqlgate.undo.report import Report

_LISTED: Final = 100
# An undo can wait for the database, and must leave threads free for a freeze.
_running: Final = Semaphore(2)


def preview(site: Site, record: str) -> dict[str, Any]:
    """The template's values."""
    values = {"record": record, "report": None, "problem": "", "most": _LISTED}
    if not record:
        return values
    try:
        with _turn():
            report = operation.preview(site.served_policy(), _request(record, ""))
    except SqlgateError as error:
        return values | {"problem": str(error)}
    return values | {"report": report, "problem": report.obstacle or (_refusal(report) if report.is_blocked else "")}


def commit(site: Site, _: Store, operator: str, form: Mapping[str, str]) -> str:
    """Does what the preview showed, or nothing."""
    with _turn():
        request = _request(form.get("record", ""), operator)
        report = operation.commit(site.served_policy(), request, previewed=form.get("previewed", ""))
    if report.is_blocked:
        reasons = sorted({f"in {one.table.name}, {why}" for one, why in report.plan.doubts.items()})
        raise SqlgateError(f"{'; '.join(reasons)}. {_refusal(report)}")
    return " ".join([report.outcome(), *report.notes()]) if report.record else "There is nothing to put back."


def _refusal(report: Report) -> str:
    return f"{report.refusal()} Run `sqlgate undo` for that."


def _request(record: str, operator: str) -> operation.Request:
    """The button says how many rows in conflict it skips."""
    return operation.Request(Target([record]), operator, Choices(skip_conflicts=True))


@contextmanager
def _turn() -> Iterator[None]:
    if not _running.acquire(blocking=False):
        raise SqlgateError("other undos are still running: try again")
    try:
        yield
    finally:
        _running.release()
