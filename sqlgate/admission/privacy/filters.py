"""Turns a row filter into a condition that no CTE, alias, search path or setting of the agent's can change."""

from collections.abc import Collection
from typing import Final

from sqlgate.admission.pins import Pins
from sqlgate.admission.privacy.filter_settings import under_server_settings
from sqlgate.admission.privacy.guard import Condition, PathRule
from sqlgate.catalog.model import FIRST_USER_OID, Catalog, Relation, SearchPath
from sqlgate.errors import Refusal, SqlgateError
from sqlgate.policy.claims import marked
from sqlgate.sql import grammar, versions
from sqlgate.sql.columns import SYSTEM_COLUMNS
from sqlgate.sql.constants import literal
from sqlgate.sql.facts import Facts, Name, RelationUse
from sqlgate.sql.grammar import quote_name, strings
from sqlgate.sql.operators import as_built_in
from sqlgate.sql.rewrite import Edit, Rewrite
from sqlgate.sql.source import nodes
from sqlgate.sql.statements import facts_of

FILTER_PATH: Final[SearchPath] = ("pg_catalog", "public")
_SELECT: Final = b"SELECT WHERE "


def row_filter(catalog: Catalog, table: Relation, predicate: str) -> tuple[Condition, list[PathRule]]:
    """The condition with its names qualified, and the rules for those that cannot be."""
    predicate = marked(predicate)
    sql = _SELECT + predicate.encode()
    problem = f"the row filter on {table.full_name}"
    try:
        (statement,) = versions.parse(sql, catalog.version)
        (_,) = versions.parse(b"SELECT (%b\n)" % predicate.encode(), catalog.version)
        facts = facts_of(statement["stmt"])
        where = statement["stmt"]["SelectStmt"]["whereClause"]
    except (Refusal, ValueError, KeyError) as error:
        raise SqlgateError(f"{problem} is not one SQL condition: {error}") from None
    if any(nodes(where, "ParamRef")) or statement["stmt"]["SelectStmt"]["op"] != "SETOP_NONE":
        raise SqlgateError(f"{problem} is not one SQL condition")

    edits, known = [], {*table.column_names, *SYSTEM_COLUMNS}
    for reference in nodes(where, "ColumnRef", skip=("subselect",)):
        *qualifier, column = strings(reference["fields"])
        if column not in known or qualifier not in ([], [table.name]):
            raise SqlgateError(f"{problem} names the column {column}, which the table does not have")
        edits += [Edit(reference["location"], reference["location"], [quote_name(table.name) + "."])] * (not qualifier)
    names = OwnersNames(catalog, sql, facts, FILTER_PATH)
    tables = names.pin_relations(table, problem)
    names.pin_types()
    names.pin_calls()
    edits += names.pin_operators() + names.pins.edits
    text = Rewrite(sql, edits, for_shape=False).apply(sql).removeprefix(_SELECT).decode()
    fixed = under_server_settings(catalog, tables, text)
    condition = _for_any_alias(catalog, table, fixed or text, has_subquery=any(nodes(where, "SubLink")))
    return Condition(condition.pieces, needs_server_settings=not fixed), sorted(names.rules)


class OwnersNames:
    """Qualifies the names in a text of the owner's, as they are found under `path`."""

    def __init__(self, catalog: Catalog, sql: bytes, facts: Facts, path: SearchPath) -> None:
        self._catalog, self._sql, self._facts, self._path = catalog, sql, facts, path
        self.pins = Pins(catalog, sql)
        self.rules: set[PathRule] = set()
        self._types: set[int] = set()
        """Those that the filter's values can have."""

    def pin_relations(self, table: Relation, problem: str, skip: Collection[RelationUse] = ()) -> list[Relation]:
        catalog, facts, tables = self._catalog, self._facts, [table]
        for use in facts.relations:
            if (relation := catalog.relation(use.name, self._path)) is None:
                raise SqlgateError(f"{problem} names the table {use.name}, which does not exist")
            if not any(use is other for other in skip):
                self.pins.name(use.name, use.node["location"], relation.schema)
            tables.append(relation)
        named = {name for _, name in facts.mentions}
        self._types.update(c.type for each in tables for c in each.columns if not named.isdisjoint((c.name, "*")))
        for cast in facts.casts:
            name = catalog.name_in(facts.constants.text(cast) or "")
            if name and (found := catalog.relation(name, self._path)) and (constant := literal(cast)):
                self.pins.string(constant, found.schema, found.name)
        return tables

    def pin_types(self) -> None:
        for name, position in self._facts.types:
            if kind := self._catalog.type(name, self._path + self._catalog.any_path):
                self.pins.type(name, position, kind.schema)
                self._types.add(kind.oid)

    def pin_calls(self) -> None:
        for call in self._facts.calls:
            anywhere = self._catalog.overloads(call.name, self._catalog.any_path)
            meant = [function for function in anywhere if function.schema in self._path] or anywhere
            self._types.update(function.returns for function in meant)
            if len(schemas := {function.schema for function in meant}) == 1:
                self.pins.name(call.name, call.position, schemas.pop())
            else:
                others = {function.schema for function in anywhere} - {"pg_catalog"}
                self.rules |= {PathRule(s, "after pg_catalog" if s in schemas else "nowhere") for s in others}

    def pin_operators(self) -> list[Edit]:
        catalog, present = self._catalog, self._catalog.types_within(self._types)
        meant, rivals = [], []
        for operator in catalog.defined.operators:
            if Name(None, operator.name) not in self._facts.operators or operator.schema not in catalog.any_path:
                continue
            is_new = operator.name not in catalog.built_in.operator_names
            own_types = {oid for oid in operator.operands if oid >= FIRST_USER_OID}
            if own_types and not (own_types & present or is_new):
                continue
            # An extension's operators come with its types, whichever schema it is in.
            if (
                operator.schema in self._path
                or is_new
                or operator.schema in (catalog.types[t].schema for t in own_types)
            ):
                meant.append(operator)
                if operator.schema != "pg_catalog":
                    self.rules.add(PathRule(operator.schema, "anywhere" if own_types or is_new else "after pg_catalog"))
            else:
                rivals.append(operator)
        names = {operator.name for operator in rivals}
        can_qualify = names and names.isdisjoint(operator.name for operator in meant)
        if can_qualify and (edits := as_built_in(self._sql, names, catalog.version)):
            return edits
        needed = {rule.schema for rule in self.rules if rule.place != "nowhere"}
        self.rules |= {PathRule(o.schema, "after pg_catalog" if o.schema in needed else "nowhere") for o in rivals}
        return []


def _for_any_alias(catalog: Catalog, table: Relation, text: str, *, has_subquery: bool) -> Condition:
    if has_subquery:
        # Which names in a subquery are the table's, only the server knows; so give it the table's name.
        return Condition(("EXISTS (SELECT FROM (SELECT ", f".*) AS {quote_name(table.name)} WHERE {text}\n)"))
    sql = _SELECT + text.encode()
    ends = {token.start: token.end for token in grammar.tokens(sql)}
    starts = sorted(reference["location"] for reference in nodes(versions.parse(sql, catalog.version), "ColumnRef"))
    bounds = zip([len(_SELECT), *(ends[start] for start in starts)], [*starts, len(sql)], strict=True)
    return Condition(tuple(sql[start:end].decode() for start, end in bounds))
