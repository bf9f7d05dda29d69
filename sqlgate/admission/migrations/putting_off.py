"""What a transaction may still send once one of its statements must wait for a person.

Asking at once would take an approval for each such statement of a migration that is sent one at a time. So that one
and the schema changes after it are *put off*: not run, and answered with a warning. The person is asked at the first
statement that needs a real answer, which is the COMMIT at the latest.
"""

from typing import Final

from sqlgate.admission.migrations.model import Migration
from sqlgate.admission.migrations.no_ops import stand_in
from sqlgate.admission.verdict import Admission, Effects
from sqlgate.errors import HELD, Refusal
from sqlgate.sql.ddl import command_tag
from sqlgate.sql.facts import Kind
from sqlgate.sql.rewrite import Rewrite

AWAITS_PERSON: Final = "migration.stopped"
GO_ON: Final = frozenset(
    {Kind.BEGIN, Kind.COMMIT, Kind.ROLLBACK, Kind.SAVEPOINT, Kind.RELEASE, Kind.ROLLBACK_TO}
    | {Kind.EMPTY, Kind.SCRIPT, Kind.SET, Kind.SHOW, Kind.DEALLOCATE}
)


def awaits_person() -> Refusal:
    """The session makes a request of this."""
    return Refusal(AWAITS_PERSON, "an earlier statement of this transaction needs a person", sqlstate=HELD)


def tag_if_put_off(admission: Admission) -> str:
    """Empty if it cannot be."""
    migration = admission.effects.migration
    if admission.no_op or admission.explains or admission.kind is Kind.MAINTENANCE:
        return admission.no_op.tag if admission.no_op else ""
    return migration.tag if migration else "SET CONSTRAINTS" * (admission.kind is Kind.SET_CONSTRAINTS)


def while_stopped(admission: Admission, sql: bytes) -> Admission:
    """A schema change may name what an earlier one would have made. It is judged when it is sent again."""
    refusal = admission.refusal
    if refusal and refusal.rule.endswith(".unknown") and (tag := command_tag(sql)):
        effects = Effects(reads_catalog=True, migration=Migration(changes_schema=True, tag=tag))
        rewrite = Rewrite(sql, stand_in(sql), for_shape=False)
        return Admission(Kind.NO_OP, admission.normalized, effects=effects, rewrite=rewrite)
    if (refusal and not refusal.rule.endswith(".unknown")) or admission.kind in GO_ON or tag_if_put_off(admission):
        return admission
    return Admission(Kind.QUERY, admission.normalized, awaits_person())
