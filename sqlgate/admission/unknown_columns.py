"""Names that the catalog lacks. It may be stale, so each could by now be a private column or a function."""

import re
from collections import Counter
from collections.abc import Collection
from difflib import get_close_matches
from typing import Any, Final

from sqlgate.admission.pins import Pins
from sqlgate.admission.privacy.guard import Guard
from sqlgate.catalog.model import Catalog, Relation
from sqlgate.errors import Refusal
from sqlgate.sql.columns import SYSTEM_COLUMNS, target_names
from sqlgate.sql.facts import Facts, Mention, Name, RelationUse
from sqlgate.sql.grammar import Node, quote_name, strings
from sqlgate.sql.outputs import may_go_by
from sqlgate.sql.rewrite import Edit
from sqlgate.sql.source import nodes

# What Postgres calls a column or a field that was given no name.
_DEFAULT_NAME: Final = re.compile(
    r"(column|f)\d+|\?column\?|ordinality|case|array|row|exists|coalesce|greatest|least|nullif|grouping|user"
    r"|merge_action|(current_|local|session_|xml|json)\w*"
)
_WITHOUT_LABELS: Final = frozenset({"ColumnRef", "indirection", "A_Const", "location"})


def bare_names(facts: Facts) -> set[str]:
    """Every unqualified name that a table would answer to, if it had such a column."""
    names = Counter(name for qualifier, name in facts.mentions if qualifier is None and name != "*")
    return set(names - Counter(facts.sort_labels)) - SYSTEM_COLUMNS


def guard_target(
    use: RelationUse, guard: Guard, private: Collection[str], tree: Node, facts: Facts, pins: Pins
) -> list[Edit]:
    """No subquery can stand in for a write's target, which would answer to a private column's new name."""
    relation = guard.relation
    known = {"*", *relation.column_names, *SYSTEM_COLUMNS, *target_names(use)}
    unknown = {name for qualifier, name in use.mentions if qualifier is None} - known
    if not (unknown and (private or guard.has_select_list)):
        return []
    if len(facts.relations) == 1 and not (facts.aliases or facts.sort_labels):
        raise _no_column(Mention(None, min(unknown)), guard.shown, tree)
    # The name may be another table's. So have the server check that the private columns are still called as
    # they were, in a CTE that is never run.
    columns = [quote_name("t", column) for column in sorted(private)]
    tables = f"{pins.full_name(relation)} AS t"
    if guard.has_select_list:  # a column that was added since makes its name ambiguous here
        names = [quote_name(name) for name in sorted(unknown)]
        tables += f", (SELECT {', '.join(f'NULL AS {name}' for name in names)}) AS unknown"
        columns += names
    check = f'"sqlgate.columns" AS (SELECT FROM {tables} WHERE false AND ROW({", ".join(columns)}) IS NULL)'
    if clause := (use.statement or {}).get("withClause"):
        at = clause["ctes"][0]["CommonTableExpr"]["location"]
        return [Edit(at, at, [f" {check}, "])]
    source = pins.source
    first = source.relation(use.node)[0] - 1
    at = source.tokens[first - (source.name(first) != "UPDATE")].start
    return [Edit(at, at, [f" WITH {check} "])]


def check_fields(catalog: Catalog, tree: Node, facts: Facts, relations: list[tuple[RelationUse, Relation]]) -> None:
    """`t.f` and `(x).f` call `f` if there is no such column, and it may have been created only just now."""
    if any(relation.is_system for _, relation in relations):
        return  # a catalog query is judged anew each time, against a catalog that is known to be current
    tables: dict[str, set[str]] = {}
    for use, relation in relations:
        renamed = strings(use.node.get("alias", {}).get("colnames", []))
        for alias in target_names(use) if use.is_target else (use.alias,):
            tables.setdefault(alias, set()).update(relation.column_names, renamed)
    labels: set[str] | None = None
    unnamed = facts.aliases.get("", ())
    qualified = [mention for mention in dict.fromkeys(facts.mentions) if mention.qualifier and mention.name != "*"]
    for mention in (*qualified, *(Mention(None, name) for name in sorted(facts.fields))):
        qualifier, name = mention
        columns = tables.get(qualifier or "", set())
        if name in columns or name in SYSTEM_COLUMNS or catalog.types_named.get(name):
            continue
        if catalog.overloads(Name(None, name), catalog.any_path):
            continue  # judged as a call
        if not columns or qualifier in facts.aliases or any(may_go_by(item, qualifier or "") for item in unnamed):
            # Only the server knows the columns of a subquery or a function, but their names come from somewhere.
            if catalog.may_be_field(name) or _DEFAULT_NAME.fullmatch(name):
                continue
            labels = labels or _labels(tree)
            if name in labels:
                continue
        raise _no_column(mention, columns, tree)


def _labels(tree: Any) -> set[str]:
    """Every word of a statement that could give a column its name."""
    words, todo = set(), [tree]
    while todo:
        node = todo.pop()
        if type(node) is dict:
            for key, child in node.items():
                if key not in _WITHOUT_LABELS:
                    todo.append(child)
        elif type(node) is list:
            todo += node
        elif type(node) is str:
            words.add(node)
    return words


def _no_column(mention: Mention, columns: Collection[str], tree: Node) -> Refusal:
    qualifier, name = mention
    references = (each for each in nodes(tree, "ColumnRef") if Name.of(strings(each["fields"])) == (qualifier, name))
    position = min((each["location"] for each in references), default=None)
    message = f"column {qualifier}.{name} does not exist" if qualifier else f'column "{name}" does not exist'
    hint = "".join(f'Perhaps you meant the column "{near}".' for near in get_close_matches(name, sorted(columns), 1))
    return Refusal("column.unknown", message, hint, "42703", position)
