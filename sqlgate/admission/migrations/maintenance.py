"""CONCURRENTLY and VACUUM commit unmeasured, so no expression that they evaluate may write.

An index's functions must be immutable. Postgres keeps such a function from writing, but not from calling one that does.
"""

from typing import Final

from sqlgate.admission import builtins
from sqlgate.admission.calls import Calls
from sqlgate.catalog.model import Catalog, Function, Relation
from sqlgate.catalog.reach import WRITING_WORDS
from sqlgate.catalog.walk import evaluated_with
from sqlgate.errors import Refusal

_CHANGING_WORDS: Final = WRITING_WORDS | {
    *("create", "alter", "drop", "grant", "revoke", "reassign", "comment", "security", "import"),
    *("copy", "do", "refresh", "reindex", "cluster", "notify"),
}
_INTERNAL: Final = 2281  # SQL cannot call a function that takes this type


def check(calls: Calls, named: list[Relation]) -> None:
    """Any index of the table counts, since Postgres folds the constants of all of them when it plans for one."""
    catalog = calls.permissions.catalog
    for relation in named:
        table = calls.permissions.owner(relation) or relation
        family = catalog.reachable(table, "child", "owned")
        evaluated = [oid for each in family if each.kind in "iI" for oid, _ in catalog.needs(each.oid)]
        evaluated += [oid for each in family for oid in catalog.run_on_analyze(each.oid)]
        evaluated += [function.oid for function in calls.named]
        evaluated += [kind.oid for name, _ in calls.facts.types if (kind := catalog.type(name, calls.path))]
        if evaluated or calls.facts.operators:  # names do not tell which of the owner's operators and casts are meant
            implied = [each.function for each in catalog.defined.operators]
            evaluated += filter(catalog.routines_known_as, implied + [each.function for each in catalog.defined.casts])
        if writer := next((each for each in evaluated_with(catalog, evaluated) if _may_write(catalog, each)), None):
            message = (
                f"this cannot run outside a transaction, where sqlgate measures changes: an index or statistics"
                f" expression of {table.full_name} can reach {writer.schema}.{writer.name}(), which may write"
            )
            hint = "Build an index without CONCURRENTLY. Or ask the owner to run this, or to change the function."
            raise Refusal("statement.unmeasurable", message, hint)


def _may_write(catalog: Catalog, function: Function) -> bool:
    """By itself, or by a call that cannot be followed."""
    routine = next(iter(catalog.routines_known_as(function.oid)), None)
    if routine and routine.is_dynamic:
        return True
    if function.volatility != "v":
        return False
    if routine is None:
        return function.first_argument != _INTERNAL and not builtins.is_harmless(function)
    # A body that is stored parsed has no words to go by. Outside PL/pgSQL, SELECT INTO makes a table.
    has_table = any(oid in catalog.relations for oid in catalog.bound_to(function.oid))
    selects_into = "into" in routine.bare and "begin" not in routine.bare
    return has_table or selects_into or not _CHANGING_WORDS.isdisjoint(routine.bare)
