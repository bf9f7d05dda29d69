"""Ends a session whose savepoints or names the gate can no longer be sure of.

An error need not mean that a statement did nothing: a cancel can arrive after its effect, even after its tag.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Final

from sqlgate.session.exceptions import BrokenInvariant, Failed, Fatal
from sqlgate.session.execution import Execution
from sqlgate.sql.facts import Kind

_END_OR_MARK: Final = {
    **dict.fromkeys((Kind.ROLLBACK, Kind.COMMIT, Kind.ROLLBACK_TO), b"ROLLBACK"),
    Kind.SAVEPOINT: b"SAVEPOINT",
    Kind.RELEASE: b"RELEASE",
}
_DROP_NAMES: Final = {Kind.DEALLOCATE: b"DEALLOCATE", Kind.DISCARD_ALL: b"DISCARD ALL", Kind.CLOSE: b"CLOSE"}
_TAGS: Final = _END_OR_MARK | _DROP_NAMES | {Kind.PREPARE: b"PREPARE", Kind.DECLARE: b"DECLARE"}
_BEFORE_ANY_EFFECT: Final = ("", "24000", "25001", "25P02", "26000", "34000", "55000")


@contextmanager
def sure_of(execution: Execution) -> Iterator[None]:
    """Stands round the wait for a statement's reply."""
    try:
        yield
    except Failed:
        admission = execution.statement.admission
        if admission.kind in _DROP_NAMES:
            is_in_doubt = bool(execution.tag) or execution.sqlstate not in _BEFORE_ANY_EFFECT
        else:
            is_held = "hold" in admission.options and not execution.transaction
            is_in_doubt = bool(execution.tag) and (admission.kind in _END_OR_MARK or is_held)
        if is_in_doubt:
            raise Fatal("57014", "the statement was interrupted, and sqlgate cannot tell what it did") from None
        raise
    expected = _TAGS.get(execution.statement.admission.kind)
    if expected and not execution.tag.startswith(expected):
        raise BrokenInvariant(f"a statement that was judged as {expected!r} gave the tag {execution.tag!r}")
