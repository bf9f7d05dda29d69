"""Refuses a write that would store a mask or redacted text, as an ORM's does when it saves a row that it has read."""

from typing import Final

from sqlgate.admission.permissions import Permissions
from sqlgate.admission.privacy.masked_columns import MaskedColumns
from sqlgate.admission.privacy.value_checks import ValueChecks, scan_markers
from sqlgate.admission.verdict import ValueCheck
from sqlgate.catalog.model import Relation
from sqlgate.errors import Refusal
from sqlgate.sql.columns import columns_written
from sqlgate.sql.facts import RelationUse
from sqlgate.sql.lineage import Assignment
from sqlgate.sql.origins import Given, Stored, Value

_NEVER_SCANNED: Final = "BDENT"  # the categories of booleans, dates, enums, numbers and intervals


def may_replace_rows(permissions: Permissions, table: Relation) -> bool:
    """Then an insert can stand for an update: after a delete, or as the source of one, in a staging table."""
    return not permissions.on(table).isdisjoint(("delete", "truncate", "drop", "create"))


def markers_for_copy(permissions: Permissions, use: RelationUse, table: Relation) -> tuple[bytes, ...]:
    """What the data of a COPY FROM must not hold. The gate does not split it into columns."""
    if not may_replace_rows(permissions, table):
        return ()
    guard = permissions.guards.get(table.oid)
    if masked := sorted(columns_written(use, table.column_names).intersection(guard.kinds if guard else ())):
        message = f"{table.full_name}.{masked[0]} is masked, and the rows of a COPY could hold its mask"
        raise Refusal("mask", f"{message}: use INSERT, or leave that column out")
    return scan_markers(permissions.agent.scan)


def check_copied(value: Value, columns: MaskedColumns, place: str) -> None:
    """A stored mask would pass for data: it could be searched, or kept when the real row is deleted."""
    if masked := sorted(columns.name(each) for each in value if isinstance(each, Stored) and columns.mask(each)):
        message = f"{masked[0]} is masked, and its mask would be stored in {place} in place of the real value"
        raise Refusal("mask", f"{message}: leave that column out", "Copy the row's key, and join on that later.")


def is_computed(assignment: Assignment) -> bool:
    return not all(isinstance(origin, Given) and origin.role == "whole" for origin in assignment.value)


def check_assignment(
    assignment: Assignment, permissions: Permissions, columns: MaskedColumns, checks: ValueChecks, *, has_marker: bool
) -> None:
    """`has_marker`: a constant of the statement may hold one of the scanner's markers."""
    target, table = Stored(assignment.use, assignment.column), columns.relations[assignment.use]
    mask, name = columns.mask(target), columns.name(target)
    check_copied(assignment.value, columns, name)
    if not (mask or assignment.overwrites or may_replace_rows(permissions, table)):
        return
    if mask and is_computed(assignment):
        return  # the server looks at what is stored
    kinds = (permissions.catalog.base_type(column.type) for column in table.columns if column.name == target.column)
    is_scanned = scan_markers(permissions.agent.scan) and any(
        kind.category not in _NEVER_SCANNED and kind.name != "uuid" for kind in kinds
    )
    check = ValueCheck("update" if assignment.overwrites else "insert", mask or "scanned", name)
    for given in (origin for origin in assignment.value if isinstance(origin, Given)):
        if mask or (is_scanned and (has_marker or "ParamRef" in given.node)):
            checks.add(given, check)
