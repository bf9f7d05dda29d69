"""Judges every way in which a statement can run a function: calls, fields, operators and casts."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from sqlgate.admission import builtins
from sqlgate.admission.permissions import Permissions
from sqlgate.admission.setting_calls import ALONE, SettingCalls
from sqlgate.catalog.model import FIRST_USER_OID, Function, Relation, SearchPath, Type
from sqlgate.errors import Refusal
from sqlgate.sql.columns import target_names
from sqlgate.sql.facts import Call, Facts, Name, RelationUse
from sqlgate.sql.grammar import Node, constant, quote_name, split_name, strings
from sqlgate.sql.outputs import Outputs, may_go_by
from sqlgate.sql.rewrite import Edit

Resolved = list[tuple[RelationUse, Relation]]
_JUDGED_BY_ARGUMENT = ("set_config", "current_setting", "nextval", "setval")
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

    named: list[Function] = field(default_factory=list)
    """Those allowed only because the policy names them."""
    edits: list[Edit] = field(default_factory=list)
    shadowed: dict[str, str] = field(default_factory=dict)
    moves_sequence: bool = False
    depends_on_constants: bool = False
    _returned_types: set[int] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.settings = SettingCalls(self.permissions, self.sql, self.facts, self.relations, self.edits)

    def judge(self) -> None:
        settled: set[tuple[Name, int]] = set()
        for call in self.facts.calls:
            if (signature := (call.name, len(call.arguments))) not in settled:
                edits = len(self.edits)
                self._call(call)
                if len(self.edits) == edits and call.name.name not in _JUDGED_BY_ARGUMENT:
                    settled.add(signature)
        for name in self.facts.fields:
            self._field(name, None)
        for qualifier, name in set(self.facts.mentions):
            if qualifier:
                self._field(name, qualifier)
        self._operators()
        self._casts()
        if self.settings.changes_settings and self.moves_sequence:  # the sequence may be looked up under the new path
            raise Refusal("setting", "set_config cannot be used together with a sequence", ALONE)

    def _note(self, functions: list[Function]) -> None:
        self.named += [function for function in functions if not builtins.is_harmless(function)]
        self._returned_types.update(function.returns for function in functions)

    def _candidates(self, name: Name, arguments: int) -> list[Function]:
        overloads = self.permissions.catalog.overloads(name, self.path)
        return [f for f in overloads if f.fewest_arguments <= arguments <= f.most_arguments]

    def _call(self, call: Call) -> None:
        # In FROM, unnest(a, b) is syntax for one call on each array.
        zips = call.name == (None, "unnest") and len(call.arguments) > 1
        candidates = self._candidates(call.name, len(call.arguments)) or (zips and self._candidates(call.name, 1))
        if not candidates:
            if len(call.arguments) == 1 and any(call.name.name in r.column_names for _, r in self.relations):
                return  # `c(t)` is `t.c`
            kind = self.permissions.catalog.type(call.name, self.path)
            if kind is None or kind.oid in self.permissions.hidden:  # `t(x)` is a cast
                message = f"function {call.name} does not exist"
                hint = "No function matches the given name and number of arguments."
                raise Refusal("function.unknown", message, hint, "42883", call.position)
            self.facts.types.setdefault(call.name, call.position)
            return
        special = any(f.oid < FIRST_USER_OID for f in candidates) and self._special(call)
        allowed = [f for f in candidates if self.permissions.may_call(f) or (special and f.oid < FIRST_USER_OID)]
        others = [function for function in candidates if function not in allowed]
        if others:
            # Only the argument types would tell which is meant, so the server is given no other choice.
            schemas = {f.schema for f in allowed} - {f.schema for f in others}
            if not schemas:
                raise denied(_full_name(others[0]), position=call.position)
            schema = min(schemas, key=self.path.index)
            self.edits.append(Edit(call.position, call.position, [quote_name(schema) + "."]))
            self.shadowed[f"{schema}.{call.name.name}"] = _full_name(others[0])
        if not special:
            self._note(allowed)

    def _special(self, call: Call) -> bool:
        """Judges the built-ins whose harm depends on an argument. True if this call of one is allowed."""
        name = call.name.name
        if name in ("set_config", "current_setting"):
            self.settings.judge(call, changes=name == "set_config")
        elif name not in ("nextval", "setval") or not self._may_move(call, name):
            return False
        self.depends_on_constants = True
        return True

    def _may_move(self, call: Call, function: str) -> bool:
        """A sequence never rolls back, so it moves only for an agent that may fill or alter its table."""
        catalog = self.permissions.catalog
        argument = call.arguments[0]
        lookup = argument.get("FuncCall", {})
        of_table = strings(lookup.get("funcname", []))[-1:] == ["pg_get_serial_sequence"] and "args" in lookup
        parts = split_name(constant(lookup["args"][0] if of_table else argument) or "")
        relation = parts and catalog.relation(Name.of(parts), self.path)
        if not relation:
            return False
        needed = {"alter", "create"} if self.facts.schema_change else {"alter"}
        if function == "nextval":
            needed.add("insert")
        self.moves_sequence = True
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
        named = {kind.oid for name in self.facts.types for kind in catalog.types_named.get(name.name, ())}
        named |= self._returned_types | {relation.row_type for _, relation in self.relations}
        present = catalog.types_within(named)
        return all(oid < FIRST_USER_OID or {oid, self._base(oid).oid} & present for oid in types)

    def _behind(self, oid: int, how: str, *, implied: bool) -> None:
        """A function that the owner put behind ordinary syntax is trusted if it claims to be immutable."""
        function = self.permissions.catalog.functions[oid]
        if self.permissions.may_call(function):
            self._note([function])
        elif not (function.extension or (implied and function.volatility == "i")):
            raise denied(_full_name(function), how)

    def _operators(self) -> None:
        catalog = self.permissions.catalog
        for operator in catalog.defined.operators:
            qualified = Name(operator.schema, operator.name) in self.facts.operators
            if qualified or (Name(None, operator.name) in self.facts.operators and operator.schema in self.path):
                implied = not qualified and operator.name in catalog.built_in.operator_names
                # A literal or a ROW can be taken for any type, unless a built-in comparison fits it first.
                is_scalar = all(self._base(oid).category != "C" for oid in operator.operands if oid)
                if not (implied and operator.name in _COMPARISONS and is_scalar) or self._may_occur(operator.operands):
                    self._behind(operator.function, f", which operator {operator.name} may call", implied=implied)

    def _casts(self) -> None:
        catalog = self.permissions.catalog
        names = {name.name for name in self.facts.types}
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
        if not (permissions.may_call(function) or function.extension or function.volatility == "i"):
            raise denied(_full_name(function), ", which a parameter of this type may call")
