"""Gate 2's verdicts on what a statement did to the schema and the permissions."""

from collections.abc import Collection, Iterable
from typing import Final

from sqlgate.admission import capture
from sqlgate.admission.permissions import Permissions
from sqlgate.admission.verdict import Effects
from sqlgate.catalog.diff import Difference, differences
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
_SCHEMA_CHANGES_MOVE: Final = _TEMPORARY_TABLES_MOVE | {
    f"pg_{name}"
    for name in (
        *("trigger", "rewrite", "policy", "inherits", "partitioned_table", "description"),
        *("statistic_ext", "publication_rel", "init_privs", "seclabel"),
    )
}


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
    if others := sorted(set(moved_catalogs) - (_SCHEMA_CHANGES_MOVE if asked else _TEMPORARY_TABLES_MOVE)):
        return _refusal("schema_change", f"it changed {', '.join(others)}")
    return _judge_new_names(before, later, changed) if asked else None


def _judge_new_names(before: Catalog, after: Permissions, changed: Collection[int | str]) -> Refusal | None:
    """Gate 1 has judged the names that were written, but not those that Postgres chose: a sequence's, an index's."""
    for relation in after.catalog.defined.relations:
        old = before.relations.get(relation.oid)
        is_new = (relation.temporary or relation.oid in changed) and (not old or old.full_name != relation.full_name)
        if is_new and capture.captures(after, relation.schema, relation.name, relation.oid):
            return rolled_back("name.capture", capture.taken(relation.name), capture.HINT)
    return None


def judge_race(judged: Catalog, committed: Catalog, locked: Collection[int]) -> Refusal | None:
    """A table or a column that another session made after gate 1 looked was neither judged nor counted.

    If this transaction dropped it, it is in neither of the catalogs that `judge_schema` compares.
    """
    found = differences(judged, committed) if committed is not judged else ()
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
