"""Refuses a write whose clauses read a hidden column of its target, which no subquery can stand in for."""

from collections.abc import Collection, Iterator, Mapping

from sqlgate.admission.privacy.guard import LATER_COLUMN, Guard, unsafe
from sqlgate.admission.tables import column_denied
from sqlgate.catalog.model import Relation
from sqlgate.sql.columns import columns_named, mentions_in, target_names
from sqlgate.sql.facts import Mention, RelationUse
from sqlgate.sql.grammar import Node, quote_name, strings
from sqlgate.sql.rewrite import Edit
from sqlgate.sql.source import nodes
from sqlgate.sql.walk import from_items

_JUDGED_ELSEWHERE = ("withClause", "selectStmt", "returningClause")


def judge_target_reads(
    use: RelationUse, guard: Guard, relations: list[tuple[RelationUse, Relation]], searched: Collection[int]
) -> list[Edit]:
    """`searched` has the ids of the ColumnRefs that a search has switched off."""
    statement = use.statement or {}
    clauses = {key: clause for key, clause in statement.items() if key not in _JUDGED_ELSEWHERE}
    clauses["onConflictClause"] = {**statement.get("onConflictClause", {}), "infer": None}
    tables = {id(other.node): (other.alias, relation.column_names) for other, relation in relations}
    pinned = list(_of_subqueries(clauses, guard.masks, tables)) if len(relations) > 1 else []
    others = {*searched, *(id(reference) for reference, _ in pinned)}
    mentions = mentions_in([{"ColumnRef": each} for each in nodes(clauses, "ColumnRef") if id(each) not in others])
    # Assigning to a part of a column reads the rest.
    assigned = nodes([clauses.get(key) for key in ("targetList", "onConflictClause", "mergeWhenClauses")], "ResTarget")
    mentions |= {Mention(None, target["name"]) for target in assigned if "indirection" in target}
    # EXCLUDED holds what the agent itself sent, and a bare star here is a subquery's.
    names = target_names(use) - {"excluded"} | {use.alias}
    mentions.discard(Mention(None, "*"))
    refuse_unlisted(use, guard, mentions, names)
    if read := columns_named(mentions, names, guard.possible_columns) & guard.private:
        columns = ", ".join(sorted(read - guard.unlisted - {LATER_COLUMN})) or "the whole row"
        hint = f"Pick rows by key, or in a subquery: WHERE id IN (SELECT t.id FROM {use.name} t WHERE t.column ...)."
        if read <= guard.searchable:
            hint = "Pick rows by key, or test the bare column in WHERE with =, IN or = ANY against constants."
        raise unsafe(f"reading {columns} of the table being written", hint)
    # Or the name would fall to the target if the subquery's table had just lost that column.
    return [Edit(each["location"], each["location"], [f" {quote_name(alias)}."], order=2) for each, alias in pinned]


def check_copy_condition(use: RelationUse, guard: Guard) -> None:
    """The WHERE of a COPY FROM sees the defaults of the columns that it does not fill."""
    statement = use.statement or {}
    named = {name for _, name in mentions_in(statement.get("whereClause"))}
    if guard.has_select_list and (denied := named - {*guard.shown, *strings(statement.get("attlist", []))}):
        raise column_denied(use, denied)


def refuse_unlisted(use: RelationUse, guard: Guard, mentions: set[Mention], names: set[str]) -> None:
    if named := {name for qualifier, name in mentions if qualifier in (None, *names)} & guard.unlisted:
        raise column_denied(use, named)


def _of_subqueries(
    clauses: Node, names: Collection[str], tables: Mapping[int, tuple[str, list[str]]]
) -> Iterator[tuple[Node, str]]:
    """The bare references by these names that plainly mean a table of their own subquery, each with its alias."""
    for select in nodes(clauses, "SelectStmt"):
        items = [node for _, node in from_items(select.get("fromClause", []))]
        is_plain = all(id(node) in tables and "colnames" not in node.get("alias", {}) for node in items)
        has_join_alias = any("alias" in join for join in nodes(select.get("fromClause"), "JoinExpr"))
        if not is_plain or has_join_alias or "groupClause" in select:
            continue
        own = [select.get("targetList"), select.get("whereClause")]
        for reference in nodes(own, "ColumnRef", skip=("subselect",)):
            name, *qualified = strings(reference["fields"])
            aliases = [alias for alias, columns in (tables[id(node)] for node in items) if name in columns]
            if name in names and not qualified and len(aliases) == 1:
                yield reference, aliases[0]
