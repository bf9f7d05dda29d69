"""Judges what ON CONFLICT can learn of hidden columns.

DO NOTHING shows only that a key exists, as a unique violation does. DO UPDATE also shows which row has it, so it is a
search, and each of its rows is a guess.
"""

from sqlgate.admission.counter_placement import returns_set
from sqlgate.admission.privacy.guard import LATER_COLUMN, Guard, unsafe
from sqlgate.admission.privacy.writable import columns_given
from sqlgate.admission.tables import column_denied
from sqlgate.admission.verdict import Guesses
from sqlgate.catalog.model import Catalog
from sqlgate.errors import Refusal
from sqlgate.sql.columns import columns_named, mentions_in
from sqlgate.sql.facts import RelationUse
from sqlgate.sql.grammar import Node, strings
from sqlgate.sql.walk import arbiters


def judge_upsert(use: RelationUse, guard: Guard, catalog: Catalog) -> Guesses | None:
    statement = use.statement or {}
    if not (guard.private and (upsert := statement.get("onConflictClause"))):
        return None
    _check_excluded(use, guard, statement)
    key = columns_named(arbiters(statement) | mentions_in(upsert.get("infer")), {use.alias}, guard.possible_columns)
    if denied := key & (guard.unlisted | guard.denied):
        raise column_denied(use, denied)
    if "update" not in use.operations:
        return None
    if name := upsert.get("infer", {}).get("conname"):
        key = _columns_of_constraint(name, guard, catalog)
    if not (hidden := key & guard.private):
        return None
    guesses = Guesses(frozenset(f"{guard.relation.name}.{column}" for column in hidden), _rows(statement))
    if not hidden <= guard.searchable:
        hint = "Use DO NOTHING or an unmasked key, or ask the owner to make it `searchable`."
        raise Refusal("privacy", f"{guesses} is masked, and DO UPDATE would show which row has a value", hint)
    if not guesses.values:
        raise unsafe(f"an upsert from a query on the key {guesses}", "List its rows under VALUES.")
    return guesses


def _columns_of_constraint(name: str, guard: Guard, catalog: Catalog) -> set[str]:
    """A unique constraint has the name of its index."""
    table = guard.relation
    indexes = (index for index in catalog.linked("owned", table) if index.name == name)
    columns = {column for index in indexes for column in catalog.linked_columns("indexed", index, table)}
    if not columns or columns & guard.unlisted:
        message = f'constraint "{name}" for table "{table.name}" does not exist'
        raise Refusal("constraint.unknown", message, sqlstate="42704")
    return columns


def _rows(statement: Node) -> int:
    """0 if the text does not say."""
    if "selectStmt" not in statement:
        return 1
    rows = statement["selectStmt"]["SelectStmt"].get("valuesLists", [])
    return 0 if returns_set(rows) else len(rows)


def _check_excluded(use: RelationUse, guard: Guard, statement: Node) -> None:
    """Where the agent gave no value, EXCLUDED has what a default or a trigger put there."""
    if use.alias == "excluded":
        return
    upsert = statement["onConflictClause"]
    # An ORM sets every column to its EXCLUDED value, which leaves a masked one behind its mask.
    assigned = [each for each in upsert.get("targetList", ()) if not _stays_masked(each["ResTarget"], guard)]
    mentions = mentions_in([assigned, upsert.get("whereClause")])
    of_excluded = (each for each in mentions if (each.qualifier or each.name) == "excluded")
    read = columns_named(of_excluded, {"excluded"}, guard.possible_columns) & guard.private
    if LATER_COLUMN in read:
        raise unsafe(f"the whole EXCLUDED row of {use.name}", "Name the columns.")
    unsent = read.difference(columns_given(statement, guard.relation))
    if unsent & guard.unlisted:
        raise column_denied(use, unsent & guard.unlisted)
    if unsent:
        raise unsafe(f"EXCLUDED.{min(unsent)}, which the INSERT does not give,", "Give it a value, or leave it out.")


def _stays_masked(target: Node, guard: Guard) -> bool:
    name = target["name"]
    return name in guard.kinds and strings(target["val"].get("ColumnRef", {}).get("fields", [])) == ["excluded", name]
