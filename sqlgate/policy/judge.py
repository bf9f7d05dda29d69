"""Gate 1: text + catalog + policy + search path -> verdict. Pure, so verdicts are cached."""

from dataclasses import replace
from functools import lru_cache
from typing import Final

from sqlgate.catalog.model import FIRST_USER_OID, Relation
from sqlgate.errors import Refusal
from sqlgate.policy import settings, tables
from sqlgate.policy.admission import RESERVED_PREFIX, UNLIMITED, Admission, Effects, Limit
from sqlgate.policy.calls import Calls, Resolved, check_bound_setting, check_parameter_types
from sqlgate.policy.model import Quantity, Thresholds
from sqlgate.policy.permissions import ROW_CHANGES, Permissions, table_limits
from sqlgate.policy.privacy.lookups import Lookups
from sqlgate.policy.privacy.rewriter import Rewriter
from sqlgate.policy.risk import NO_RISK, Risk
from sqlgate.policy.schema_changes import SchemaJudge
from sqlgate.sql import grammar
from sqlgate.sql.columns import ColumnReads
from sqlgate.sql.facts import Facts, Kind, Name
from sqlgate.sql.grammar import Node
from sqlgate.sql.rewrite import Edit, Rewrite, Span
from sqlgate.sql.shape import COMMENT_TOKENS, is_sound, normalized, shape_of
from sqlgate.sql.statements import facts_of
from sqlgate.wire import messages

LARGE: Final = 64 << 10
"""Longer text is slow to judge and is not remembered."""
_CACHE_BYTES: Final = 4 << 20
_ENTRY_BYTES: Final = 1024


def reserved_name(name: str) -> Refusal:
    return Refusal("name", f'the name "{name}" is reserved for sqlgate', "Choose another name.", "42939")


class Judge:
    def __init__(self, permissions: Permissions, search_path: str) -> None:
        self.permissions, self.search_path = permissions, search_path
        self.agent, self.catalog = permissions.agent, permissions.catalog
        self.path = self.catalog.search_path(search_path)
        self._cache: dict[bytes, Admission] = {}
        self._cached_bytes = 0

    def known(self, sql: bytes) -> Admission | None:
        return (self._cache.get(sql) or self._cache.get(shape_of(sql))) if len(sql) <= LARGE else None

    def admit(self, sql: bytes) -> Admission:
        """The verdict on UTF-8 text."""
        text = ""
        try:
            statements = grammar.parse(sql)
            text = normalized(sql)
            if len(statements) > 1:
                spans = tuple(Span(*grammar.span(statement, sql)) for statement in statements)
                return Admission(Kind.SCRIPT, text, statements=spans)
            tree = statements[0]["stmt"] if statements else {}
            admission, key = self._admit(sql, tree, text)
        except Refusal as refusal:
            return Admission(Kind.QUERY, text, refusal.with_traceback(None))
        if len(sql) <= LARGE:
            self._remember(key, admission)
        return admission

    @staticmethod
    @lru_cache(maxsize=256)
    def has_only_built_in(types: bytes) -> bool:
        return max(messages.parameter_types(types), default=0) < FIRST_USER_OID

    def check_types(self, types: bytes) -> None:
        """Those that a Parse declares."""
        if not self.has_only_built_in(types):
            check_parameter_types(self.permissions, messages.parameter_types(types))

    def check_parameters(self, admission: Admission, parameters: list[bytes | None]) -> None:
        """What could not be judged until Bind."""
        for setting in admission.bound_settings:
            check_bound_setting(self.permissions, setting, parameters)
        for number in admission.bound_relations:
            for given in parameters[number - 1 : number]:
                if given and given.isascii() and given.decode().isprintable():  # or else a binary OID
                    Lookups(self.permissions, self.path).relation(given.decode())

    def unknown_cursor(self) -> Admission:
        """For a cursor that a function opened: its rows count as the database's data."""
        effects = self._with_read_limits(Effects(), Facts(Kind.DECLARE), [], data=True)
        return Admission(Kind.QUERY, "(a cursor that a function opened)", effects=effects, plain=True)

    def _remember(self, key: bytes, admission: Admission) -> None:
        self._cache[key] = admission
        self._cached_bytes += 2 * len(key) + _ENTRY_BYTES
        if self._cached_bytes > _CACHE_BYTES:
            # Hits are not tracked, to keep them fast; a busy shape is soon judged and stored again.
            self._cache, self._cached_bytes = {}, 0

    def _admit(self, sql: bytes, tree: Node, text: str) -> tuple[Admission, bytes]:
        facts = facts_of(tree) if tree else Facts(Kind.EMPTY)
        if facts.kind is not Kind.SHOW:
            for name in (facts.target, facts.executes):
                if name and name.startswith(RESERVED_PREFIX):
                    raise reserved_name(name)
        reads = ColumnReads(sql, facts)
        relations = [
            (use, tables.resolve(self.permissions, self.path, use, reads)) for use in facts.relations
        ]
        calls = Calls(self.permissions, self.path, sql, facts, relations)
        calls.judge()
        lookups = Lookups(self.permissions, self.path)
        if self.permissions.hidden:
            lookups.judge(sql, facts)
        rewriter = Rewriter(self.permissions, sql, tree, facts, reads)
        rewriter.guard(relations)
        edits = rewriter.edits + lookups.edits + calls.edits + self._utility(sql, facts)
        effects = self._effects(facts, relations, calls, rewriter)

        shape = shape_of(sql)
        varies = calls.depends_on_constants or lookups.depends_on_constants or rewriter.depends_on_constants
        reusable = facts.kind is Kind.QUERY and not (varies or facts.compares_constants) and len(sql) <= LARGE
        for_shape = reusable and is_sound(shape)
        admission = Admission(
            facts.kind,
            text,
            effects=effects,
            plain=facts.kind is Kind.QUERY and not (effects.changes_settings or facts.executes),
            rewrite=Rewrite(sql, edits, for_shape=for_shape) if edits else None,
            target=facts.target,
            executes=facts.executes,
            explains=facts.explains,
            only_plans=facts.only_plans,
            read_only=facts.read_only,
            options=facts.options,
            settings=tuple(facts.settings),
            bound_settings=tuple(calls.bound_settings),
            bound_relations=tuple(lookups.parameters),
            shadowed=calls.shadowed,
        )
        if facts.kind is Kind.PREPARE:
            admission.stored = replace(admission, kind=Kind.QUERY, target=None)
            admission.effects = Effects(effects.tables)
        return admission, shape if for_shape else sql

    def _effects(self, facts: Facts, relations: Resolved, calls: Calls, rewriter: Rewriter) -> Effects:
        names = [relation.full_name for _, relation in relations if not relation.is_system]
        schema = SchemaJudge(self.permissions, self.path, self.search_path)
        if facts.schema_change:
            schema.judge(facts.schema_change)
            rewriter.guard_schema_change({*schema.alters, *(doomed.oid for doomed in schema.destroys)})
            names += schema.tables
        targets = [
            (relation, operation)
            for use, relation in relations
            if use.is_target or facts.kind is Kind.COPY_IN
            for operation in use.operations.intersection(ROW_CHANGES)
        ]
        volatile = facts.is_call or any(function.volatility == "v" for function in calls.named)
        held = bool(targets) or volatile or facts.kind in (Kind.DDL, Kind.SET_CONSTRAINTS)
        # Whatever sets or shows the access mode must do so in the transaction that a write would get.
        names_set = {facts.target, *(setting.name for setting in facts.settings)}
        about_mode = facts.read_only is not None or bool(
            names_set & {"transaction_read_only", settings.READ_ONLY_DEFAULT}
        )
        asks_for_writing = (
            facts.locks_rows or calls.moves_sequence or (about_mode and facts.kind is not Kind.BEGIN)
        )
        operations = {
            op for use, r in relations if not r.is_system for op in use.operations
        } | schema.operations
        reads_view = any(relation.kind == "v" and not use.is_target for use, relation in relations)
        effects = Effects(
            operations=frozenset(operations),
            risk=self._risk(facts, relations, operations if held else set(), held),
            sweeps=self._swept(relations) if not facts.only_plans else None,
            tables=tuple(dict.fromkeys(names)),
            writes=frozenset(
                (table.oid, operation)
                for relation, operation in targets
                for table in tables.written(self.permissions, relation)
            ),
            needs_write=held or asks_for_writing or bool(calls.named),
            held=held,
            changes_settings=calls.changes_settings or volatile or facts.kind in (Kind.SET, Kind.DISCARD_ALL),
            reads_catalog=any(relation.is_system for _, relation in relations),
            overcounts=None if volatile or calls.named or reads_view else self._overcounted(facts, targets),
            checked=rewriter.checked,
            in_with=rewriter.in_with,
            hides_rows=rewriter.hides_rows,
            fenced=rewriter.fenced,
            may_quote_secrets=rewriter.may_quote_secrets([relation for relation, _ in targets]),
            alters=frozenset(schema.alters),
            destroys=tuple(schema.destroys),
        )
        effects = self._with_read_limits(
            effects, facts, [r for _, r in relations], bool(names or calls.named)
        )
        return planned_only(effects) if facts.only_plans else effects

    def _risk(self, facts: Facts, relations: Resolved, operations: set[str], held: bool) -> Risk:
        reached = [
            r for _, named in relations for r in self.catalog.reachable(named, "source") if not r.is_system
        ]
        sensitive = any(
            relation.oid in self.permissions.guards
            or any(
                p.matches(*name)
                for p in self.agent.risk.sensitive
                for name in self.permissions.lineage(relation)
            )
            for relation in reached
        )
        if facts.only_plans or facts.kind is Kind.SET_CONSTRAINTS:
            return NO_RISK.plus(sensitive_table=sensitive)
        critical = operations & {"delete", "truncate", "alter", "drop"}
        return NO_RISK.plus(
            mutating=held and not critical,
            critical=critical,
            missing_where=any(use.sweeps for use, _ in relations) or operations & {"truncate", "drop"},
            sensitive_table=sensitive,
        )

    def _swept(self, relations: Resolved) -> tuple[int, str] | None:
        for use, relation in relations:
            joins = {"fromClause", "usingClause"} & (use.statement or {}).keys()
            if use.sweeps and not joins and use.node.get("inh") and relation.kind in "rp":
                guard = self.permissions.guards.get(relation.oid)
                if "select" in self.permissions.on(relation) and not (
                    (guard and guard.conditions) or self.catalog.triggers_may_skip(relation)
                ):
                    return relation.oid, min(use.operations)
        return None

    def _overcounted(self, facts: Facts, targets: list[tuple[Relation, str]]) -> int | None:
        if not targets or sum(use.is_target for use in facts.relations) != 1 or facts.explains:
            return None
        *_, table = tables.written(self.permissions, targets[0][0])
        moves = table.kind == "p" and {operation for _, operation in targets} == {"update"}
        return table.oid if moves or (facts.upserts and not self.catalog.triggers_may_write(table)) else None

    def _with_read_limits(self, effects: Effects, facts: Facts, named: list[Relation], data: bool) -> Effects:
        if not data and (effects.reads_catalog or facts.kind is Kind.SHOW):
            # Drivers read the catalog unasked, and must work however tight the thresholds are.
            size = max(self.agent.thresholds.bytes or UNLIMITED, Thresholds().bytes or 0)
            return replace(effects, size=Limit("bytes", size))
        # Reading a parent or a view reads what lies under it.
        reached = (
            other for relation in named for other in self.catalog.reachable(relation, "child", "source")
        )
        names = {name for relation in reached for name in self.permissions.lineage(relation)}

        def tightest(quantity: Quantity) -> Limit:
            found = table_limits(self.agent.thresholds, quantity, names)
            return min(found, key=lambda limit: limit.amount, default=Limit(quantity, UNLIMITED))

        spent: tuple[Quantity, ...] = ("select", "bytes") if data else ()
        budgets = [limit for quantity in spent for limit in table_limits(self.agent.budgets, quantity, names)]
        return replace(effects, rows=tightest("select"), size=tightest("bytes"), budgets=tuple(budgets))

    def _utility(self, sql: bytes, facts: Facts) -> list[Edit]:
        """Judges settings and notifications. Keeps commits, and the read-only default, in the gate's hands."""
        if facts.kind is Kind.COMMIT:
            # The server never holds a COMMIT of the agent's, so no slip can run one unjudged.
            return [Edit(0, len(sql), ["ROLLBACK AND CHAIN" if "chain" in facts.options else "ROLLBACK"])]
        if facts.kind is Kind.NOTIFY:
            (notify,) = self.catalog.overloads(Name("pg_catalog", "pg_notify"), ())
            if not self.permissions.names_function(notify):
                hint = "The owner can allow both by listing pg_notify under `functions`."
                raise Refusal("statement", "permission denied for LISTEN and NOTIFY", hint)
        elif facts.kind is Kind.SHOW:
            name = (facts.target or "").lower()
            settings.check_read(self.agent, self.catalog, name)
            if name == settings.READ_ONLY_DEFAULT:
                return [
                    Edit(
                        0,
                        len(sql),
                        [f"SHOW {settings.WISHED_READ_ONLY}"],
                    )
                ]
        elif "session" in facts.options and facts.read_only is not None:
            ends = [end for _, end, name in grammar.tokens(sql) if name not in {*COMMENT_TOKENS, "ASCII_59"}]
            return [Edit(ends[-1], ends[-1], [", READ ONLY"])]
        for setting in facts.settings:
            value = settings.boolean(setting.value)
            if setting.name == settings.READ_ONLY_DEFAULT and (setting.resets or value is not None):
                wish = "DEFAULT" if setting.resets else "on" if value else "off"
                scope = "LOCAL" if "local" in facts.options else "SESSION"
                return [Edit(0, len(sql), [f"SET {scope} {settings.WISHED_READ_ONLY} TO {wish}"])]
            if setting.name == "transaction_read_only" and value is not None:
                facts.read_only = value
            else:
                settings.check_change(self.agent, setting)
        return []


def planned_only(effects: Effects) -> Effects:
    """Of an EXPLAIN without ANALYZE. Planning can still call functions, so it may need measuring."""
    return replace(effects, writes=frozenset(), overcounts=None, sweeps=None, checked=None, hides_rows=False)
