"""Gate 2's verdicts on what a statement did to the schema and the permissions."""

from collections.abc import Collection, Iterable
from typing import Final

from sqlgate.admission import capture
from sqlgate.admission.permissions import Permissions
from sqlgate.admission.verdict import Effects
from sqlgate.catalog.diff import Difference, differences, objects_of
from sqlgate.catalog.model import Catalog
from sqlgate.errors import Refusal
from sqlgate.integrity.verdicts import rolled_back
from sqlgate.policy.model import Agent

# A function's temporary tables move these, and the digests show whether anything lasting moved too.
_TEMPORARY_TABLES_MOVE: Final = frozenset(
    f"pg_{name}"
    for name in (
        *("class", "attribute", "attrdef", "constraint", "index", "sequence"),
        *("type", "namespace", "depend", "shdepend"),
    )
)
SCHEMA_CHANGES_MOVE: Final = _TEMPORARY_TABLES_MOVE | {
    f"pg_{name}"
    for name in (
        *("trigger", "rewrite", "policy", "inherits", "partitioned_table", "description"),
        *("statistic_ext", "publication_rel", "init_privs", "seclabel"),
    )
}


def own_subjects(
    before: Catalog,
    after: Catalog,
    committed: Catalog,
    touched: Collection[int],
    moved_catalogs: Collection[str],
) -> set[int | str]:
    """What this transaction has changed, as against others who commit while it runs.

    To differ from `committed`, which was read after `after`, is not enough: others may have changed a thing twice.
    The transaction must also have `touched` it: written one of its catalog rows, or locked it, as deleting one does.
    """
    changed = {*before.differs_at(after)}
    owners = sorted({*committed.differs_at(after), *changed})
    old, new, others = (objects_of(catalog, owners) for catalog in (before, after, committed))
    went_past_tables = not SCHEMA_CHANGES_MOVE.issuperset(moved_catalogs) or "pg_namespace" in moved_catalogs

    def is_own(subject: int | str) -> bool:
        if isinstance(subject, int):
            return subject in touched
        was, now, theirs = old.get(subject), new.get(subject), others.get(subject)
        if any(each and each[3] in touched for each in (was, now, theirs)):
            return True
        # Only relations' locks are read. Anything else was deleted here if others still have it.
        if not (was and theirs and was[3] == theirs[3] and (went_past_tables or subject.startswith("type "))):
            return False
        return went_past_tables or now is None or was[1] == theirs[1] != now[1]

    return {each.subject for each in differences(committed, after, changed) if is_own(each.subject)}


def judge_schema(
    agent: Agent,
    before: Catalog,
    after: Catalog,
    found: Iterable[Difference],
    moved_catalogs: Collection[str],
    asked: Effects | None,
) -> Refusal | None:
    """`asked` is the schema change that gate 1 admitted, if the statement was one."""
    earlier, later, changed = Permissions(agent, before), Permissions(agent, after), set()
    for difference in found:
        changed.add(difference.subject)
        if not (asked and _is_allowed(difference, earlier, later, asked)):
            rule = "permission_change" if difference.action == "permissions changed" else "schema_change"
            return _refusal(rule, difference.text)
    if others := sorted(set(moved_catalogs) - (SCHEMA_CHANGES_MOVE if asked else _TEMPORARY_TABLES_MOVE)):
        return _refusal("schema_change", f"it changed {', '.join(others)}")
    return judge_new_names(before, later, changed) if asked else None


def judge_new_names(before: Catalog, after: Permissions, changed: Collection[int | str]) -> Refusal | None:
    """Gate 1 has judged the names that were written, but not those that Postgres chose: a sequence's, an index's."""
    for relation in filter(None, map(after.catalog.relations.get, before.differs_at(after.catalog))):
        old = before.relations.get(relation.oid)
        is_new = (relation.temporary or relation.oid in changed) and (not old or old.full_name != relation.full_name)
        if is_new and capture.captures(after, relation.schema, relation.name, relation.oid):
            return rolled_back("name.capture", capture.taken(relation.name), capture.HINT)
    return None


def judge_race(judged: Catalog, committed: Catalog, locked: Collection[int]) -> Refusal | None:
    """A table or a column that another session made after gate 1 looked was neither judged nor counted.

    If this transaction dropped it, it is in neither of the catalogs that `judge_schema` compares.
    """
    found = differences(judged, committed, locked) if locked and committed is not judged else ()
    if any(each.subject in locked and each.action in ("created", "altered") for each in found):
        message = "it reached a relation that another session has only just created or altered"
        return rolled_back("unmeasurable", message, "Send it again.")
    return None


def _refusal(rule: str, what: str) -> Refusal:
    message = f"the statement had an effect that the policy does not allow: {what}"
    return rolled_back(rule, message, "A trigger, a function or CASCADE did this. Do not retry; ask the owner.")


def _is_allowed(difference: Difference, before: Permissions, after: Permissions, asked: Effects) -> bool:
    oid = difference.subject
    if isinstance(oid, str) or difference.action == "permissions changed":
        return False
    if difference.action == "created":
        relation = after.catalog.relations[oid]
        return bool(after.on(relation) & ({"create", "alter"} if after.owner(relation) else {"create"}))
    catalog = before.catalog
    relation = catalog.relations[oid]
    counted = {destruction.oid for destruction in asked.destroys}
    if difference.action == "dropped":
        if before.owner(relation):
            return bool(before.on(relation) & {"drop", "alter"})
        return "drop" in before.on(relation) and (relation.kind not in ("r", "m") or oid in counted)
    named = (catalog.relations[root] for root in asked.alters | counted if root in catalog.relations)
    if any(oid == reached.oid for root in named for reached in catalog.reachable(root, "child", "owned")):
        return True
    kept = {column.number for column in after.catalog.relations[oid].columns}
    loses_nothing = difference.action == "altered" and all(c.number in kept for c in relation.columns)
    return loses_nothing and "alter" in before.on(relation)
