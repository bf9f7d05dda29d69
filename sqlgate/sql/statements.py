"""The allowlist of statement kinds, and the facts of each. A kind that is not listed is refused."""

import re
from collections.abc import Callable
from typing import Final

from sqlgate.sql import ddl, ddl_objects, grammar
from sqlgate.sql.facts import Facts, Kind, Name, RelationUse, Setting
from sqlgate.sql.grammar import Node
from sqlgate.sql.walk import Walker

_TRANSACTION_KINDS: Final = {
    "TRANS_STMT_BEGIN": Kind.BEGIN,
    "TRANS_STMT_START": Kind.BEGIN,
    "TRANS_STMT_COMMIT": Kind.COMMIT,
    "TRANS_STMT_ROLLBACK": Kind.ROLLBACK,
    "TRANS_STMT_SAVEPOINT": Kind.SAVEPOINT,
    "TRANS_STMT_RELEASE": Kind.RELEASE,
    "TRANS_STMT_ROLLBACK_TO": Kind.ROLLBACK_TO,
}
_TITLES: Final = {
    **dict.fromkeys(("CompositeTypeStmt", "CreateEnumStmt", "CreateRangeStmt"), "CREATE TYPE"),
    **{"DefineStmt": "CREATE TYPE, OPERATOR or AGGREGATE", "AlterEnumStmt": "ALTER TYPE", "ViewStmt": "CREATE VIEW"},
    **{"RuleStmt": "CREATE RULE", "CreateTrigStmt": "CREATE TRIGGER", "GrantStmt": "GRANT or REVOKE"},
    **{"RefreshMatViewStmt": "REFRESH MATERIALIZED VIEW", "CreateStatsStmt": "CREATE STATISTICS"},
    **{"CreateTableAsStmt": "CREATE MATERIALIZED VIEW", "IndexStmt": "CREATE INDEX CONCURRENTLY"},
    **{"DropStmt": "this form of DROP", "AlterTableStmt": "this form of ALTER", "RenameStmt": "this form of RENAME"},
}
_WITH_HOLD: Final = 0x20
_ACCESS_SHARE, _ROW_EXCLUSIVE, _ACCESS_EXCLUSIVE = 1, 3, 8
_OUTSIDE_TRANSACTIONS: Final = {"CreatedbStmt", "DropdbStmt", "AlterSystemStmt", "ClusterStmt"}


def facts_of(statement: Node) -> Facts:
    facts = Facts(Kind.QUERY)
    try:
        _read(statement, facts)
    except RecursionError:
        raise grammar.too_deep() from None
    return facts


def _read(statement: Node, facts: Facts) -> None:
    ((kind, node),) = statement.items()
    if kind == "SelectStmt" and (into := _take_into(node)):
        ddl.create_from_query(into, facts, node)
    if kind in ("SelectStmt", "InsertStmt", "UpdateStmt", "DeleteStmt", "MergeStmt", "CallStmt"):
        facts.is_call, facts.command = kind == "CallStmt", kind.removesuffix("Stmt").upper()
        Walker(facts).visit(statement)
    elif kind in _READERS:
        _READERS[kind](node, facts)
    elif kind in _OUTSIDE_TRANSACTIONS:
        raise ddl.cannot_be_measured(title(kind))
    elif not (ddl_objects.read(kind, node, facts) or ddl.read(kind, node, facts)):
        raise ddl.never_allowed(title(kind))


def title(kind: str) -> str:
    if kind in _TITLES:
        return _TITLES[kind]
    return " ".join(re.findall("[A-Z][a-z]*", kind.removesuffix("Stmt").replace("db", "Database"))).upper()


def _take_into(select: Node) -> Node | None:
    while "larg" in select:
        select = select["larg"]
    into: Node | None = select.pop("intoClause", None)
    return into


def _option(node: Node, key: str, name: str, facts: Facts) -> str | None:
    """The last value given for an option."""
    given = [item["DefElem"] for item in node.get(key, ()) if item["DefElem"]["defname"] == name]
    return facts.constants.option(given[-1]) if given else None


def _is_on(value: str | None) -> bool:
    return value not in (None, "0", "off", "false")


def _access_mode(node: Node, key: str, facts: Facts) -> bool | None:
    mode = _option(node, key, "transaction_read_only", facts)
    return None if mode is None else _is_on(mode)


def _transaction(node: Node, facts: Facts) -> None:
    if node["kind"] not in _TRANSACTION_KINDS:
        raise ddl.cannot_be_measured("two-phase commit")
    facts.kind = _TRANSACTION_KINDS[node["kind"]]
    facts.target = node.get("savepoint_name")
    facts.read_only = _access_mode(node, "options", facts)
    if node.get("chain"):
        facts.options = frozenset({"chain"})
    elif node["kind"] in ("TRANS_STMT_BEGIN", "TRANS_STMT_COMMIT") and "options" not in node:
        facts.options = frozenset({"bare"})


def _set(node: Node, facts: Facts) -> None:
    facts.kind = Kind.SET
    name, arguments = node.get("name", "").lower(), node.get("args", [])
    if node["kind"] == "VAR_SET_MULTI":
        if name != "transaction snapshot":
            facts.read_only = _access_mode(node, "args", facts)
            facts.options = frozenset({"session" if name == "session characteristics" else "transaction"})
    elif node["kind"] not in ("VAR_RESET_ALL", "VAR_SET_CURRENT"):
        resets = node["kind"] in ("VAR_RESET", "VAR_SET_DEFAULT")
        facts.options = frozenset(
            {"local"} if node.get("is_local") else {"reset"} if node["kind"] == "VAR_RESET" else ()
        )
        value = facts.constants.text(arguments[0]) if len(arguments) == 1 else None
        facts.settings.append(Setting(name, value, resets))


def _explain(node: Node, facts: Facts) -> None:
    _read(node["query"], facts)
    if facts.kind is Kind.DECLARE:
        facts.kind, facts.target = Kind.QUERY, None
    facts.explains = True
    facts.explains_verbosely = _is_on(_option(node, "options", "verbose", facts))
    facts.only_plans = not _is_on(_option(node, "options", "analyze", facts))


def _copy(node: Node, facts: Facts) -> None:
    if "filename" in node or node.get("is_program"):
        raise ddl.never_allowed("COPY with a server file or program", "Use STDIN or STDOUT.")
    if "query" in node:
        _read(node["query"], facts)
        if facts.schema_change:
            raise ddl.never_allowed("COPY of SELECT INTO")
    else:
        operations = {"insert" if node.get("is_from") else "select"}
        relation = node["relation"]
        facts.relations.append(RelationUse(Name.of_relation(relation), operations, relation, node))
        Walker(facts).visit(node.get("whereClause"))
    facts.kind = Kind.COPY_IN if node.get("is_from") else Kind.COPY_OUT
    header, form = (_option(node, "options", name, facts) for name in ("header", "format"))
    flags = {"header": _is_on(header), "binary": form == "binary"}
    facts.options = frozenset(name for name, given in flags.items() if given)


def _prepare(node: Node, facts: Facts) -> None:
    _read(node["query"], facts)
    if facts.schema_change:
        raise ddl.never_allowed("PREPARE of SELECT INTO", "Run it directly.")
    Walker(facts).visit(node.get("argtypes"))
    facts.kind, facts.target = Kind.PREPARE, node["name"]


def _execute(node: Node, facts: Facts) -> None:
    facts.executes = node["name"]
    Walker(facts).visit(node.get("params"))


def _declare(node: Node, facts: Facts) -> None:
    Walker(facts).visit(node["query"])
    facts.kind, facts.target = Kind.DECLARE, node["portalname"]
    facts.options = frozenset({"hold"} if node.get("options", 0) & _WITH_HOLD else ())


def _create_as(node: Node, facts: Facts) -> None:
    _read(node["query"], facts)
    ddl.create_from_query(node["into"], facts, node)


def _lock(node: Node, facts: Facts) -> None:
    facts.kind = Kind.LOCK
    facts.locks_rows = node["mode"] > _ROW_EXCLUSIVE
    facts.options = frozenset({"exclusive"} if node["mode"] == _ACCESS_EXCLUSIVE else ()) | (node.keys() & {"nowait"})
    for item in node["relations"]:
        _use(item["RangeVar"], "select" if node["mode"] == _ACCESS_SHARE else "lock", facts)


def _analyze(node: Node, facts: Facts) -> None:
    if node.get("is_vacuumcmd"):
        ddl_objects.read("VacuumStmt", node, facts)
        return
    if "rels" not in node:
        raise ddl.never_allowed("ANALYZE of the whole database", "Name the tables.")
    facts.kind = Kind.ANALYZE
    for item in node["rels"]:
        _use(item["VacuumRelation"]["relation"], "lock", facts)


def _use(relation: Node, operation: str, facts: Facts) -> None:
    facts.relations.append(RelationUse(Name.of_relation(relation), {operation}, relation))


def _set_constraints(node: Node, facts: Facts) -> None:
    facts.kind, facts.options = Kind.SET_CONSTRAINTS, frozenset({"constraints"})


def _discard(node: Node, facts: Facts) -> None:
    facts.kind = Kind.DISCARD_ALL if node["target"] == "DISCARD_ALL" else Kind.DISCARD


def _naming(kind: Kind, key: str = "") -> Callable[[Node, Facts], None]:
    def read(node: Node, facts: Facts) -> None:
        facts.kind, facts.target = kind, node.get(key)

    return read


_READERS: Final[dict[str, Callable[[Node, Facts], None]]] = {
    "TransactionStmt": _transaction,
    "VariableSetStmt": _set,
    "VariableShowStmt": _naming(Kind.SHOW, "name"),
    "ExplainStmt": _explain,
    "CopyStmt": _copy,
    "PrepareStmt": _prepare,
    "ExecuteStmt": _execute,
    "DeallocateStmt": _naming(Kind.DEALLOCATE, "name"),
    "DeclareCursorStmt": _declare,
    "FetchStmt": _naming(Kind.FETCH, "portalname"),
    "ClosePortalStmt": _naming(Kind.CLOSE, "portalname"),
    "CreateTableAsStmt": _create_as,
    "LockStmt": _lock,
    "VacuumStmt": _analyze,
    "ConstraintsSetStmt": _set_constraints,
    "DiscardStmt": _discard,
    "NotifyStmt": _naming(Kind.NOTIFY),
    "ListenStmt": _naming(Kind.LISTEN),
    "UnlistenStmt": _naming(Kind.UNLISTEN),
}
