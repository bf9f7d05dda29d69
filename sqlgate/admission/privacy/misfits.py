"""Which tables to block when a mask, a row filter or a column list no longer fits the schema."""

from collections.abc import Iterator, Sequence
from typing import Final
from weakref import WeakKeyDictionary

from sqlgate.admission.privacy.column_lists import Misfit, kin, matching
from sqlgate.admission.privacy.guard import Condition, Guard
from sqlgate.catalog.model import Catalog, Relation
from sqlgate.policy.model import Agent

_LAST_FIT: Final = WeakKeyDictionary[Agent, Catalog]()
"""One catalog cannot tell a renamed table from any other. The latest that all of an agent's rules fitted can."""


def blocked_tables(agent: Agent, catalog: Catalog, misfits: Sequence[Misfit]) -> dict[int, Misfit]:
    """By OID, with their partitions, children and parents."""
    if not misfits:
        _LAST_FIT[agent] = catalog
    return {
        relative.oid: misfit
        for misfit in reversed(misfits)
        for table in _meant_by(misfit, catalog, _LAST_FIT.get(agent))
        for relative in kin(catalog, table)
    }


def _meant_by(misfit: Misfit, catalog: Catalog, earlier: Catalog | None) -> Iterator[Relation]:
    if isinstance(misfit.about, int):
        yield catalog.relations[misfit.about]
        return
    yield from (matched := matching(catalog, misfit.about))
    if earlier is None:
        has_lost_a_table = not matched or misfit.about.is_glob
    else:
        has_lost_a_table = not {table.oid for table in matching(earlier, misfit.about)} <= {t.oid for t in matched}
    if has_lost_a_table:  # it may live on under another name, or as a copy
        for table in catalog.defined.relations:
            known = earlier and earlier.relations.get(table.oid)
            if table.kind in "rpvmf" and not table.is_system and not (known and known.full_name == table.full_name):
                yield table


def closed(relation: Relation, guard: Guard | None) -> Guard:
    """For what reaches a blocked table without naming it: cascades, errors and statistics."""
    return Guard(
        relation,
        masks=dict.fromkeys(relation.column_names, "NULL"),
        kinds=dict.fromkeys(relation.column_names, "deny"),
        has_select_list=True,
        unlisted=guard.unlisted if guard else set(),
        conditions=[Condition(("false",))],
        fenced=True,
    )
