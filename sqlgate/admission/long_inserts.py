"""Judges a long `INSERT ... VALUES` a batch of rows at a time, in memory that does not grow with the rows.

No row can see another, so each batch is refused or edited as it would be in the whole. For what is true of the
statement itself, one batch with each different verdict stands in for all.
"""

from collections.abc import Callable
from dataclasses import fields, replace

from sqlgate.admission.verdict import Admission
from sqlgate.errors import Refusal
from sqlgate.sql.facts import Kind
from sqlgate.sql.long_values import Batch, Excerpt, LongValues, NotBatched
from sqlgate.sql.rewrite import Edit, Rewrite, Span
from sqlgate.sql.shape import normalized_parts

Verdict = tuple[Admission, list[Edit]]


def admit_in_batches(values: LongValues, version: int, judge: Callable[[Excerpt], Verdict]) -> Admission:
    """Raises NotBatched."""
    in_rows: list[Edit] = []
    samples: list[Batch] = []
    seen: list[object] = []
    refusal, shared = None, dict[tuple[str | Span, ...], tuple[str | Span, ...]]()
    for batch in values.batches:
        excerpt = values.excerpt([batch], version)
        if refusal or len(excerpt.statements) > 1:
            continue  # a later syntax error would come first
        try:
            admission, edits = _judged(excerpt, judge)
        except Refusal as error:
            refusal = error.with_traceback(None)
            continue
        around = []
        for edit in edits:
            moved = _in_whole(excerpt, edit)
            if excerpt.is_in_rows(edit.start):
                in_rows.append(moved._replace(pieces=shared.setdefault(tuple(moved.pieces), tuple(moved.pieces))))
            else:
                around.append(moved)
        if (verdict := (_comparable(admission), around)) not in seen:
            seen.append(verdict)
            samples.append(batch)
    text = normalized_parts(values.sql[start:end] for start, end in values.spans)
    if len(excerpt.statements) > 1:
        return Admission(Kind.SCRIPT, text, statements=excerpt.spans())
    if refusal:
        return Admission(Kind.QUERY, text, refusal)
    if len(samples) > 1:
        excerpt = values.excerpt(samples, version)
        try:
            admission, edits = _judged(excerpt, judge)
        except Refusal as error:
            return Admission(Kind.QUERY, text, error.with_traceback(None))
        around = [_in_whole(excerpt, edit) for edit in edits if not excerpt.is_in_rows(edit.start)]
    edits = around + in_rows
    return replace(admission, normalized=text, rewrite=Rewrite(values.sql, edits, for_shape=False) if edits else None)


def _judged(excerpt: Excerpt, judge: Callable[[Excerpt], Verdict]) -> Verdict:
    try:
        admission, edits = judge(excerpt)
    except Refusal as refusal:
        if refusal.position is None:
            raise
        position = excerpt.position_in_whole(refusal.position)
        raise Refusal(refusal.rule, refusal.message, refusal.hint, refusal.sqlstate, position, refusal.facts) from None
    if admission.effects.guesses:  # they are counted over all of the rows
        raise NotBatched
    return admission, edits


def _in_whole(excerpt: Excerpt, edit: Edit) -> Edit:
    pieces = [piece if isinstance(piece, str) else excerpt.in_whole(piece) for piece in edit.pieces]
    return Edit(*excerpt.in_whole(Span(edit.start, edit.end)), pieces, edit.order)


def _comparable(admission: Admission) -> list[object]:
    """Effects compare by identity."""
    own = [getattr(admission, field.name) for field in fields(admission) if field.name != "effects"]
    return own + [getattr(admission.effects, field.name) for field in fields(admission.effects)]
