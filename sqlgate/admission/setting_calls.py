"""Judges `set_config` and `current_setting` by the same allowlist as SET and SHOW."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from sqlgate.admission import settings
from sqlgate.admission.builtins import SETTING_MASKS
from sqlgate.admission.permissions import Permissions
from sqlgate.admission.verdict import BoundSetting
from sqlgate.catalog.model import Relation
from sqlgate.errors import Refusal
from sqlgate.sql import grammar
from sqlgate.sql.constants import Constants, is_true, literal
from sqlgate.sql.facts import Call, Facts, Kind, Name, RelationUse, Setting
from sqlgate.sql.grammar import Node, quote_name, quote_text, strings
from sqlgate.sql.rewrite import Edit
from sqlgate.sql.source import COMMA, Source, nodes

ALL_SETTINGS = "pg_show_all_settings"
ALONE = "Call set_config in a statement of its own."


@dataclass
class SettingCalls:
    permissions: Permissions
    sql: bytes
    facts: Facts
    relations: list[tuple[RelationUse, Relation]]
    edits: list[Edit]

    bound_settings: list[BoundSetting] = field(default_factory=list)
    changes_settings: bool = False
    sets_for_session: bool = False
    names: set[str] = field(default_factory=set)

    def judge(self, call: Call, *, changes: bool) -> None:
        name = _argument(call.arguments[0], self.facts.constants) or self._name_from_pg_settings(call.arguments[0])
        value = _argument(call.arguments[1], self.facts.constants) if changes else None
        if name is None and not (changes or self.facts.schema_change):
            self._guard_name(call)
            return
        if name is None or (isinstance(name, int) and self.facts.kind is Kind.PREPARE):
            raise Refusal("setting", f"{call.name.name} needs the setting's name as a constant", "Write it out.")
        # Data could leave through the setting; and EXECUTE plans after its arguments, under the new path.
        if changes and (
            self.facts.schema_change or self.facts.executes or any(not r.is_system for _, r in self.relations)
        ):
            raise Refusal("setting", "set_config cannot be used together with a table or EXECUTE", ALONE)
        if self.facts.schema_change and isinstance(name, int):
            raise Refusal("setting", "a schema change cannot take a setting's name as a parameter", "Write it out.")
        self.changes_settings |= changes
        self.sets_for_session |= changes and not is_true(call.arguments[-1])
        self.names.add(str(name).lower())
        if str(name).lower() == settings.READ_ONLY_DEFAULT and (given := literal(call.arguments[0])):
            source = Source(self.sql)
            first = source.at(given["location"])
            start, end = source.span(first, source.after_word(first))
            self.edits.append(Edit(start, end, [quote_text(settings.WISHED_READ_ONLY)]))
            return
        if isinstance(value, int) and self.facts.kind is Kind.PREPARE:
            value = None
        if value is not None and (isinstance(name, int) or name.lower() == "role"):
            self._keep_role(call, name)
        setting = BoundSetting(name, value, changes)
        if isinstance(name, int) or isinstance(value, int):
            self.bound_settings.append(setting)
        else:
            check_bound_setting(self.permissions, setting, [])

    def mask_all(self, call: Call) -> bool:
        """Makes the function behind `pg_settings` show what that does. False unless it is alone in a FROM item."""
        view = self.permissions.catalog.relation(Name("pg_catalog", "pg_settings"))
        item = next((item for item, own in self._all_settings() if own["location"] == call.position), None)
        if not (view and item) or self.facts.schema_change:
            return False
        listed = ", ".join(f"{SETTING_MASKS.get(c, quote_name(c))} AS {quote_name(c)}" for c in view.column_names)
        source = Source(self.sql)
        end = source.end_of(source.after_group(source.after_name(source.at(call.position))))
        self.edits.append(Edit(call.position, call.position, [f"(SELECT {listed} FROM "], order=-1))
        self.edits.append(Edit(end, end, [")" if "alias" in item else f") AS {ALL_SETTINGS}"], order=-1))
        return True

    def _all_settings(self) -> Iterator[tuple[Node, Node]]:
        """Each plain FROM item that calls it, with the call."""
        for item in nodes(list(self.facts.aliases.values()), "RangeFunction"):
            call = item["functions"][0]["List"]["items"][0].get("FuncCall")
            if (
                call
                and strings(call["funcname"])[-1] == ALL_SETTINGS
                and item.keys() <= {"functions", "alias", "lateral"}
            ):
                yield item, call

    def _keep_role(self, call: Call, name: str | int) -> None:
        """A NULL in place of `none` goes back to the role with which the session began."""
        source = Source(self.sql)
        before = source.find(source.after_name(source.at(call.position)) + 1, (COMMA,))
        after = source.find(before + 1, (COMMA,))
        is_role = f"pg_catalog.texteq(pg_catalog.lower(${name}), 'role')" if isinstance(name, int) else "true"
        self.edits.append(Edit(*source.span(before, before + 1), [f", CASE WHEN {is_role} THEN NULL ELSE "]))
        self.edits.append(Edit(*source.span(after, after + 1), [" END,"]))

    def _guard_name(self, call: Call) -> None:
        """A name that only the server can work out gives NULL there, if it is a secret setting's."""
        source = Source(self.sql)
        first = source.after_name(source.at(call.position)) + 1
        after = source.find(first, (COMMA,))
        secret = quote_text(settings.secret_pattern(self.permissions.catalog))
        opening, closing = source.tokens[first - 1], source.tokens[after]
        check = f")::pg_catalog.text AS name OFFSET 0) AS asked WHERE name OPERATOR(pg_catalog.!~*) {secret})"
        self.edits.append(Edit(opening.start, opening.end, ["((SELECT name FROM (SELECT ("]))
        self.edits.append(Edit(closing.start, closing.end, [check + self.sql[closing.start : closing.end].decode()]))

    def _name_from_pg_settings(self, argument: Node) -> str | None:
        """`SELECT set_config(name, ...) FROM pg_settings WHERE name = '...'`, as pg_dump and pgAdmin send it."""
        if not _is_name_column(argument):
            return None
        select = grammar.parse(self.sql)[0]["stmt"].get("SelectStmt", {})
        (item, *others), test = select.get("fromClause") or [{}], select.get("whereClause", {}).get("A_Expr", {})
        calls = [target["ResTarget"]["val"].get("FuncCall", {}) for target in select.get("targetList", ())]
        sources = [use.node for use, relation in self.relations if relation.full_name == "pg_catalog.pg_settings"]
        sources += [function for function, _ in self._all_settings()]
        source: Node = next(iter(item.values()), {})
        if (
            source in sources
            and not (others or "colnames" in source.get("alias", {}))
            and any(call.get("args", [None])[0] == argument for call in calls)
            and test.get("kind") == "AEXPR_OP"
            and strings(test["name"]) == ["="]
            and _is_name_column(test.get("lexpr", {}))
        ):
            return self.facts.constants.text(test["rexpr"])
        return None


def _is_name_column(node: Node) -> bool:
    return strings(node.get("ColumnRef", {}).get("fields", [])) == ["name"]


def _argument(node: Node, constants: Constants) -> str | int | None:
    """A constant's text, or a parameter's index."""
    cast = node.get("TypeCast")
    if cast and strings(cast["typeName"]["names"])[-1] in ("text", "varchar") and "typmods" not in cast["typeName"]:
        node = cast["arg"]
    return int(node["ParamRef"].get("number", 0)) if "ParamRef" in node else constants.text(node)


def check_bound_setting(permissions: Permissions, setting: BoundSetting, parameters: list[bytes | None]) -> None:
    def text(argument: str | int | None) -> str | None:
        if not isinstance(argument, int):
            return argument
        given = parameters[argument - 1] if 0 < argument <= len(parameters) else None
        return None if given is None else given.decode("latin-1")

    if (name := text(setting.name)) is None:
        return  # the server answers NULL, or refuses
    name = name.lower()
    # The server reads a parameter by its declared type, which may trim or reword anything else.
    if not (name.isascii() and name.replace(".", "_").isidentifier()):
        raise Refusal("setting", "unrecognized configuration parameter", sqlstate="42704")
    if setting.changes and name == settings.READ_ONLY_DEFAULT:
        raise Refusal("setting", f'setting "{name}" cannot be changed in this way', "Use SET.")
    if setting.changes and settings.lifts_timeout(Setting(name, text(setting.value))):
        raise Refusal("setting", f'setting "{name}" cannot be turned off in this way', "Use RESET.")
    # The rest of the statement would run before the gate could put the role back.
    if setting.changes and permissions.agent.database_role and name in ("role", "session_authorization"):
        raise settings.pinned(name)
    if not setting.changes:
        settings.check_read(permissions.agent, permissions.catalog, name)
    elif not settings.sheds_role(change := Setting(name, text(setting.value))):
        settings.check_change(permissions.agent, change)
