"""Judges every way in which a statement can run a function: calls, fields, operators and casts.

The verdict holds under any search path: a name is either qualified, or judged by all that it could mean in any schema.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from sqlgate.admission import builtins
from sqlgate.admission.permissions import Permissions
from sqlgate.admission.pins import Pins
from sqlgate.admission.setting_calls import ALL_SETTINGS, SettingCalls
from sqlgate.catalog.model import FIRST_USER_OID, Function, Relation, SearchPath, Type
from sqlgate.catalog.objects import Operator
from sqlgate.errors import Refusal
from sqlgate.sql.columns import target_names
from sqlgate.sql.constants import literal
from sqlgate.sql.facts import Call, Facts, Kind, Name, RelationUse
from sqlgate.sql.grammar import Node, strings
from sqlgate.sql.operators import as_built_in
from sqlgate.sql.outputs import Outputs, may_go_by
from sqlgate.sql.rewrite import Edit

Resolved = list[tuple[RelationUse, Relation]]
JUDGED_BY_ARGUMENT = ("set_config", "current_setting", "nextval", "setval", ALL_SETTINGS)
_OF_A_COLUMN = (["pg_get_serial_sequence"], ["pg_catalog", "pg_get_serial_sequence"])
_FLOATS = {"float4", "float8"}
_COMPARISONS = ("=", "<>", "<", ">", "<=", ">=")


def denied(name: str, how: str = "", position: int | None = None) -> Refusal:
    hint = "Use built-in functions, or ask the owner to list this one under `functions` in the policy."
    return Refusal("function", f"permission denied for function {name}{how}", hint, position=position)


def _full_name(function: Function) -> str:
    return f"{function.schema}.{function.name}"


@dataclass
class Calls:
    permissions: Permissions
    path: SearchPath
    sql: bytes
    facts: Facts
    relations: Resolved
    pins: Pins

    named: list[Function] = field(default_factory=list)
    """Those allowed only because the policy names them."""
    edits: list[Edit] = field(default_factory=list)
    shadowed: dict[str, str] = field(default_factory=dict)
    draws: list[tuple[Call, Relation]] = field(default_factory=list)
    """The calls of nextval, each with its sequence."""
    resets: list[tuple[Call, Relation]] = field(default_factory=list)
    """The same for setval."""
    unlisted: list[Function] = field(default_factory=list)
    """The owner's functions that a migration may call only once a person has approved it."""
    moves_sequence: bool = False
    _returned_types: set[int] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.settings = SettingCalls(self.permissions, self.sql, self.facts, self.relations, self.edits)

    def judge(self) -> None:
        schemas: dict[tuple[Name, int], str | None] = {}
        for call in self.facts.calls:
            signature = (call.name, len(call.arguments))
            if signature not in schemas or call.name.name in JUDGED_BY_ARGUMENT:
                schemas[signature] = self._call(call)
            if schema := schemas[signature]:
                self.pins.name(call.name, call.position, schema)
        for name in self.facts.fields:
            self._field(name, None)
        for qualifier, name in set(self.facts.mentions):
            if qualifier:
                self._field(name, qualifier)
        self._operators()
        self._casts()

    def _note(self, functions: list[Function]) -> None:
        self.named += [function for function in functions if not builtins.is_harmless(function)]
        self._returned_types.update(function.returns for function in functions)

    def _candidates(self, name: Name, arguments: int) -> list[Function]:
        """Under any search path."""
        catalog = self.permissions.catalog
        overloads = catalog.overloads(name, catalog.any_path)
        return [f for f in overloads if f.fewest_arguments <= arguments <= f.most_arguments]

    def _call(self, call: Call) -> str | None:
        """Returns the schema to write before the name, if it needs one."""
        anywhere = self._candidates(call.name, len(call.arguments))
        candidates = [f for f in anywhere if call.name.schema or f.schema in self.path]
        if not candidates:
            return self._other_than_a_call(call, anywhere)
        special = any(f.oid < FIRST_USER_OID for f in candidates) and self._special(call)
        if self._may_ask_for(candidates):
            self.unlisted += candidates
            self._note(candidates)
            return candidates[0].schema
        others = [f for f in anywhere if not (self.permissions.may_call(f) or (special and f.oid < FIRST_USER_OID))]
        schemas = {f.schema for f in candidates}
        if (others or special) and (len(schemas) > 1 or schemas & {f.schema for f in others}):
            # Only the argument types would tell which is meant, so the server is given no other choice.
            other = next((f for f in others if f in candidates), others[0] if others else None)
            schemas -= {f.schema for f in others}
            if other and not schemas:
                raise denied(_full_name(other), position=call.position)
            schemas = {"pg_catalog" if special and "pg_catalog" in schemas else min(schemas, key=self.path.index)}
            if other:
                self.shadowed[f"{min(schemas)}.{call.name.name}"] = _full_name(other)
        schema = schemas.pop() if len(schemas) == 1 else None
        self._note([f for f in anywhere if schema in (None, f.schema) and not (special and f.oid < FIRST_USER_OID)])
        return schema if any(f.schema != "pg_catalog" for f in anywhere) else None

    def _may_ask_for(self, candidates: list[Function]) -> bool:
        facts, permissions = self.facts, self.permissions
        writes = facts.kind is Kind.QUERY and not facts.explains and facts.command != "SELECT"
        if not (permissions.agent.migrations and (facts.schema_change or writes)):
            return False
        is_owners = all(f.oid >= FIRST_USER_OID and not f.extension for f in candidates)
        is_in_one_schema = len({f.schema for f in candidates}) == 1
        return is_owners and is_in_one_schema and not all(map(permissions.may_call, candidates))

    def _other_than_a_call(self, call: Call, off_the_path: list[Function]) -> str | None:
        if call.name == (None, "unnest") and len(call.arguments) > 1:  # in FROM, one call on each array
            return "pg_catalog" if off_the_path else None
        is_column = not call.name.schema and any(call.name.name in r.column_names for _, r in self.relations)
        if is_column and len(call.arguments) == 1:  # `c(t)` is `t.c`
            self._field(call.name.name, None)
            return None
        kind = self.permissions.catalog.type(call.name, self.path)
        if kind is None or kind.oid in self.permissions.hidden:
            message = f"function {call.name} does not exist"
            hint = "No function matches the given name and number of arguments."
            raise Refusal("function.unknown", message, hint, "42883", call.position)
        self.facts.types.append((call.name, call.position))  # `t(x)` is a cast
        return self.permissions.catalog.canonical(kind.schema) if off_the_path else None

    def _special(self, call: Call) -> bool:
        """Judges the built-ins whose harm depends on an argument. True if this call of one is allowed."""
        name = call.name.name
        if name in ("set_config", "current_setting"):
            self.settings.judge(call, changes=name == "set_config")
            return True
        if name == ALL_SETTINGS:
            return self.settings.mask_all(call)
        return name in ("nextval", "setval") and self._may_move(call, name)

    def _may_move(self, call: Call, function: str) -> bool:
        """A sequence never rolls back, so it moves only for an agent that may fill or alter its table."""
        catalog = self.permissions.catalog
        argument = call.arguments[0]
        lookup = argument.get("FuncCall", {})
        if strings(lookup.get("funcname", [])) in _OF_A_COLUMN and "args" in lookup:
            argument = lookup["args"][0]
        name = catalog.name_in(self.facts.constants.text(argument) or "")
        relation = name and catalog.relation(name, self.path)
        if not (relation and (constant := literal(argument))):
            return False
        self.pins.string(constant, relation.schema, relation.name)
        needed = {"alter", "create"} if self.facts.schema_change else {"alter"}
        if function == "nextval":
            needed.add("insert")
        self.moves_sequence = True
        (self.draws if function == "nextval" else self.resets).append((call, relation))
        return bool(self.permissions.on(relation) & needed)

    def _field(self, name: str, qualifier: str | None) -> None:
        """`(x).f` and `t.f` call `f` if there is no such column."""
        candidates = self._candidates(Name(None, name), 1)
        if not candidates:
            return
        if qualifier:
            columns = list(self._columns_of(qualifier))
            if columns and all(name in names for names in columns):
                return
            if not any("RangeFunction" in item for item in self._items(qualifier)):  # then it is a row
                candidates = [f for f in candidates if self._base(f.first_argument).category in "CP"]
        for function in candidates:
            if not self.permissions.may_call(function):
                raise denied(_full_name(function), f', which ".{name}" may call')
        self._note(candidates)

    def _base(self, oid: int) -> Type:
        return self.permissions.catalog.base_type(oid)

    def _items(self, qualifier: str) -> list[Node]:
        unnamed = [item for item in self.facts.aliases.get("", ()) if may_go_by(item, qualifier)]
        return self.facts.aliases.get(qualifier, []) + unnamed

    def _columns_of(self, qualifier: str) -> Iterator[list[str]]:
        """For each thing that the qualifier may mean, columns that it is certain to have."""
        outputs = Outputs(self.facts.aliases, {id(use.node): r.column_names for use, r in self.relations})
        for use, _ in self.relations:
            if qualifier in (target_names(use) if use.is_target else {use.alias}):
                yield outputs.of({"RangeVar": use.node})
        yield from map(outputs.of, self._items(qualifier))

    def _may_occur(self, types: list[int]) -> bool:
        """Whether the statement can hold values of all these types."""
        catalog = self.permissions.catalog
        named = {kind.oid for name, _ in self.facts.types for kind in catalog.types_named.get(name.name, ())}
        named |= self._returned_types | {relation.row_type for _, relation in self.relations}
        present = catalog.types_within(named)
        return all(oid < FIRST_USER_OID or {oid, self._base(oid).oid} & present for oid in types)

    def _is_trusted(self, oid: int, *, implied: bool) -> bool:
        """`implied`: it stands behind ordinary syntax, which the statement may well mean otherwise."""
        function = self.permissions.catalog.functions[oid]
        return self.permissions.may_call(function) or (implied and builtins.may_overload(function))

    def _behind(self, oid: int, how: str, *, implied: bool) -> None:
        function = self.permissions.catalog.functions[oid]
        if not self._is_trusted(oid, implied=implied):
            raise denied(_full_name(function), how)
        if self.permissions.may_call(function):
            self._note([function])

    def _operators(self) -> None:
        catalog, used = self.permissions.catalog, self.facts.operators
        avoided: list[Operator] = []
        on_the_path = set()
        for operator in catalog.defined.operators:
            if operator.name == "-" and not (operator.operands[0] or catalog.functions[operator.function].extension):
                self.facts.constants.note_read()  # -1 is a number, but -'1' applies this operator
            qualified = Name(operator.schema, operator.name) in used
            if not (qualified or (Name(None, operator.name) in used and operator.schema in catalog.any_path)):
                continue
            implied = not qualified and operator.name in catalog.built_in.operator_names
            # A literal or a ROW can be taken for any type, unless a built-in comparison fits it first.
            is_scalar = all(self._base(oid).category != "C" for oid in operator.operands if oid)
            if implied and operator.name in _COMPARISONS and is_scalar and not self._may_occur(operator.operands):
                continue
            # An extension that overloads `||` for its own type must not take it from every statement.
            is_overload = implied and catalog.functions[operator.function].extension
            is_near = operator.schema in self.path and (not is_overload or self._may_occur(operator.operands))
            if qualified or is_near or self._is_trusted(operator.function, implied=implied):
                self._behind(operator.function, f", which operator {operator.name} may call", implied=implied)
                if operator.schema in self.path and self._may_occur(operator.operands):
                    on_the_path.add(operator.name)
            else:
                avoided.append(operator)
        if avoided:
            self._avoid(avoided, on_the_path)

    def _avoid(self, operators: list[Operator], on_the_path: set[str]) -> None:
        """Keeps the statement from denied operators that only another search path, or a bare literal, would find."""
        names = {operator.name for operator in operators}
        edits = None if names & on_the_path else as_built_in(self.sql, names, self.permissions.catalog.version)
        if edits is None:
            name, function = operators[0].name, self.permissions.catalog.functions[operators[0].function]
            refusal = denied(_full_name(function), f", which operator {name} may call")
            raise Refusal(refusal.rule, refusal.message, f"Write OPERATOR(pg_catalog.{name}), with parentheses.")
        self.edits += edits

    def _casts(self) -> None:
        catalog = self.permissions.catalog
        names = {name.name for name, _ in self.facts.types}
        if names & _FLOATS:
            names |= _FLOATS  # in float(p), a constant chooses between them
        for cast in catalog.defined.casts if names else ():
            target = catalog.types[cast.target]
            written = {target.name, target.name.removeprefix("_")} & names
            if written and self._may_occur([cast.source]):
                self._behind(cast.function, f", which a cast to {target.name} may call", implied=True)


def check_parameter_types(permissions: Permissions, oids: Iterable[int]) -> None:
    """A type that Parse declares is not in the text, yet can select an operator or a cast."""
    catalog = permissions.catalog
    declared = {oid for oid in catalog.types_within(oids) if oid >= FIRST_USER_OID}
    behind = [op.function for op in catalog.defined.operators if declared.intersection(op.operands)]
    behind += [cast.function for cast in catalog.defined.casts if cast.source in declared]
    for function in (catalog.functions[oid] for oid in behind):
        if not (permissions.may_call(function) or builtins.may_overload(function)):
            raise denied(_full_name(function), ", which a parameter of this type may call")
