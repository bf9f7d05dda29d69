"""A held migration in words: why, for the agent, and all that it does, for the reviewer."""

from collections.abc import Iterable, Iterator, Sequence
from textwrap import shorten
from typing import Final

from sqlgate.admission.migrations.model import Concern
from sqlgate.errors import HELD, Refusal
from sqlgate.integrity.migrations.steps import Step
from sqlgate.store.grants import Allowance

_MAX_TOLD: Final = 4
_MAX_QUOTED: Final = 70  # characters
_KINDS: Final = ("code", "destructive", "blocking")
_BY_CASCADE: Final = Concern("destructive", "drop or rename objects that it does not name")


def concerns_of(steps: Iterable[Step]) -> list[Concern]:
    """The agent is not told what gate 2 found, since CASCADE can reach what is hidden from it."""
    return [each for step in steps for each in step.concerns or [_BY_CASCADE] * bool(step.losses)]


def why_held(concerns: Sequence[Concern]) -> Refusal:
    kind = min((each.kind for each in concerns), key=_KINDS.index)
    words = list(dict.fromkeys(each.words for each in concerns))
    told = "; ".join(words[:_MAX_TOLD]) + f"; and {len(words) - _MAX_TOLD} more" * (len(words) > _MAX_TOLD)
    advice = list(dict.fromkeys(each.advice for each in concerns if each.advice))
    return Refusal(f"migration.{kind}", f"it would {told}", " ".join(advice[:_MAX_TOLD]), HELD)


def concern_lines(concerns: Iterable[Concern]) -> Iterator[tuple[str, str]]:
    for each in concerns:
        yield each.kind, each.words
        if each.advice:
            yield "safer", each.advice


def step_lines(step: Step, most_counted: int) -> Iterator[tuple[str, str]]:
    """The catalog's diff if it has run, and otherwise what its text tells."""
    is_told = step.is_measured and bool(step.losses)
    yield from concern_lines(each for each in step.concerns if not (is_told and each.subject and each.may_run))
    if is_told:  # a diff does not say that a new type loses values
        yield from concern_lines(each for each in step.concerns if each.may_run and each.words.startswith("change"))
    yield from (("destructive" if words in step.losses else "schema", words) for words in step.changes)
    yield from data_lines(step.lost_rows if step.needs_person else {}, most_counted)


def data_lines(lost: Allowance, most_counted: int, bound: str = "") -> Iterator[tuple[str, str]]:
    for table, counts in lost.items():
        for operation, fate in (("delete", "are lost"), ("update", "lose a value")):
            if rows := counts.get(operation):
                amount = f"over {most_counted:,}" if rows > most_counted else f"{bound}{rows:,}"
                yield "data", f"{amount} rows of {table} {fate}"


def unbound_lines(statements: Iterable[str]) -> Iterator[tuple[str, str]]:
    """For those that are shown and need no approval. A reviewer might take one, such as a copy, for a condition."""
    for sql in statements:
        yield "not bound", f"the agent may leave out or change: {shorten(sql[:1000], _MAX_QUOTED, placeholder=' ...')}"
