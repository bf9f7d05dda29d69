"""Gate 1: text + catalog + policy + search path -> verdict. Pure, so verdicts are cached."""

from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Final

from sqlgate.admission import tables
from sqlgate.admission.attempts import bound_attempts
from sqlgate.admission.calls import Calls, check_parameter_types
from sqlgate.admission.claim_slots import with_slots
from sqlgate.admission.columns import columns_used
from sqlgate.admission.effects import effects_of, with_read_limits
from sqlgate.admission.long_inserts import admit_in_batches
from sqlgate.admission.migrations.effects import as_migration
from sqlgate.admission.migrations.no_ops import no_op, stand_in
from sqlgate.admission.permissions import Permissions
from sqlgate.admission.pins import Pins
from sqlgate.admission.privacy.lookups import Lookups, relation_named
from sqlgate.admission.privacy.masked_values import MaskedValues
from sqlgate.admission.privacy.rewriter import Rewriter
from sqlgate.admission.privacy.searches import Searches
from sqlgate.admission.privacy.value_checks import has_marker, judge_value, scan_markers
from sqlgate.admission.privileges import PrivilegeCalls
from sqlgate.admission.returning import hidden_returning
from sqlgate.admission.schema_changes import SchemaJudge
from sqlgate.admission.setting_calls import check_bound_setting
from sqlgate.admission.settings import POLICY
from sqlgate.admission.unknown_columns import check_fields
from sqlgate.admission.utility import judge_utility
from sqlgate.admission.verdict import RESERVED_PREFIX, Admission, Effects
from sqlgate.catalog.model import FIRST_USER_OID
from sqlgate.errors import Refusal
from sqlgate.sql import grammar, versions
from sqlgate.sql.columns import ColumnReads
from sqlgate.sql.facts import Facts, Kind
from sqlgate.sql.grammar import Node
from sqlgate.sql.long_values import LongValues, NotBatched
from sqlgate.sql.rewrite import Edit, Rewrite, Span
from sqlgate.sql.shape import ShapeKey, is_sound, normalized, shape_key, shape_of
from sqlgate.sql.statements import facts_of
from sqlgate.wire import messages

LARGE: Final = 64 << 10
"""Longer text is slow to judge and is not remembered."""
_CACHE_BYTES: Final = 4 << 20
_TEXT_TYPES: Final = (0, 19, 25, 705, 1043)  # any other would be read one way here and another by the server
_ENTRY_BYTES: Final = 1024


def reserved_name(name: str) -> Refusal:
    return Refusal("name", f'the name "{name}" is reserved for sqlgate', "Choose another name.", "42939")


class Judge:
    def __init__(self, permissions: Permissions, search_path: str) -> None:
        self.permissions, self.search_path = permissions, search_path
        self.agent, self.catalog = permissions.agent, permissions.catalog
        self.path = self.catalog.search_path(search_path, self.agent.database_role)
        self._cache: dict[ShapeKey, Admission] = {}
        self._cached_bytes = 0
        self._markers = scan_markers(self.agent.scan)
        # Every statement asks, and a model's fields are slow to read.
        self.denies_patterns = bool(self.agent.scan.deny_patterns)
        self.has_hours_or_rate = bool(self.agent.hours or self.agent.rate)

    def known(self, sql: bytes) -> Admission | None:
        if len(sql) > LARGE:
            return None
        if admission := self._cache.get(sql):
            return admission
        admission = self._cache.get(shape_key(sql, shape_of(sql)))
        # A shape's verdict holds only for constants in which the scanner left no marker.
        if self._markers and admission and admission.effects.writes and has_marker(sql, self._markers):
            return None
        return admission

    def admit(self, sql: bytes) -> Admission:
        """The verdict on UTF-8 text."""
        text = ""
        try:
            if len(sql) > LARGE and (admission := self._admit_in_batches(sql)):
                return admission
            statements = versions.parse(sql, self.catalog.version)
            shape = shape_of(sql)
            text = normalized(sql)
            if len(statements) > 1:
                spans = tuple(Span(*grammar.span(statement, sql)) for statement in statements)
                return Admission(Kind.SCRIPT, text, statements=spans)
            admission, edits, for_shape = self._admit(sql, statements[0] if statements else {}, text)
        except Refusal as refusal:
            return Admission(Kind.QUERY, text, refusal.with_traceback(None))
        for_shape = for_shape and len(sql) <= LARGE and is_sound(shape)
        if edits:
            admission.rewrite = Rewrite(sql, edits, for_shape=for_shape)
        if admission.kind is Kind.PREPARE:
            admission.stored = replace(admission, kind=Kind.QUERY, target=None)
            admission.effects = Effects(admission.effects.tables, columns_read={})
        if len(sql) <= LARGE:
            self._remember(shape_key(sql, shape) if for_shape else sql, len(shape if for_shape else sql), admission)
        return admission

    @staticmethod
    @lru_cache(maxsize=256)
    def has_only_built_in(types: bytes) -> bool:
        return max(messages.parameter_types(types), default=0) < FIRST_USER_OID

    def check_types(self, types: bytes) -> None:
        """Those that a Parse declares."""
        if not self.has_only_built_in(types):
            check_parameter_types(self.permissions, messages.parameter_types(types))

    def check_parameters(self, admission: Admission, parameters: list[bytes | None], types: bytes) -> None:
        """What could not be judged until Bind."""
        declared = dict(enumerate(messages.parameter_types(types), 1))
        for setting in admission.bound_settings:
            if any(isinstance(n, int) and declared.get(n, 0) not in _TEXT_TYPES for n in setting[:2]):
                raise Refusal("setting", "a setting's name and value must be sent as text", "Use a string.")
            check_bound_setting(self.permissions, setting, parameters)
        for number, check in admission.bound_values:
            for given in parameters[number - 1 : number]:
                judge_value(check, given)
        for number in admission.bound_relations:
            for given in parameters[number - 1 : number]:
                if given and given.isascii() and given.decode().isprintable():  # or else a binary OID
                    relation_named(self.permissions, self.path, given.decode())

    def unknown_cursor(self) -> Admission:
        """For a cursor that a function opened: its rows count as the database's data."""
        effects = with_read_limits(self.permissions, Effects(calls_listed=True), Facts(Kind.DECLARE), [], data=True)
        return Admission(Kind.QUERY, "(a cursor that a function opened)", effects=effects, plain=True)

    def _remember(self, key: ShapeKey, size: int, admission: Admission) -> None:
        self._cache[key] = admission
        self._cached_bytes += 2 * size + _ENTRY_BYTES
        if self._cached_bytes > _CACHE_BYTES:
            # Hits are not tracked, to keep them fast; a busy shape is soon judged and stored again.
            self._cache, self._cached_bytes = {}, 0

    def _admit_in_batches(self, sql: bytes) -> Admission | None:
        if (values := LongValues.of(sql)) is None:
            return None
        rows = values.rows
        try:
            return admit_in_batches(
                values, self.catalog.version, lambda part: self._admit(part.sql, part.statements[0], "", rows)[:2]
            )
        except NotBatched:
            return None

    def _admit(self, sql: bytes, statement: Node, text: str, rows: int = 0) -> tuple[Admission, list[Edit], bool]:
        """The verdict, the edits to the text, and whether both hold for other constants.

        `rows` is how many an INSERT lists, if this text has only some of them.
        """
        if not (statement and (skipped := no_op(self.permissions, self.search_path, statement["stmt"]))):
            return self._judge(sql, statement, text, rows)
        with suppress(Refusal):  # it is left to the server if `tables` allows the real thing
            if not self.agent.migrations:
                return self._judge(sql, statement, text, rows)
        effects = Effects(reads_catalog=True)  # so that the catalog is checked first
        return Admission(Kind.NO_OP, text, effects=effects, no_op=skipped), stand_in(sql), False

    def _judge(self, sql: bytes, statement: Node, text: str, rows: int) -> tuple[Admission, list[Edit], bool]:
        tree = statement.get("stmt", {})
        facts = facts_of(tree) if tree else Facts(Kind.EMPTY)
        if facts.kind is not Kind.SHOW:
            for name in (facts.target, facts.executes):
                if name and name.startswith(RESERVED_PREFIX):
                    raise reserved_name(name)
        pins = Pins(self.catalog, sql)
        schema = SchemaJudge(self.permissions, self.path, self.search_path, pins)
        if facts.schema_change:
            schema.place(facts.schema_change)
            facts.relations.extend(schema.references(facts.schema_change))
        reads = ColumnReads(sql, facts)
        relations = tables.resolve_all(self.permissions, self.path, facts)
        calls = Calls(self.permissions, self.path, sql, facts, relations, pins)
        calls.judge()
        lookups = Lookups(self.permissions, self.path, facts, pins)
        lookups.judge()
        rewriter = Rewriter(self.permissions, self.path, tree, facts, reads, pins)
        guarded = schema.needing_guards(facts.schema_change, relations) if facts.schema_change else relations
        searches = Searches(self.permissions, self.path, facts, pins, guarded)
        values = MaskedValues(self.permissions, sql, tree, facts, guarded, searches)
        with tables.naming_guarded(self.permissions, relations):
            rewriter.guard(guarded, values)
        bound_values = values.judge(meets_masks=rewriter.meets_masks)
        check_fields(self.catalog, tree, facts, relations)
        for use, relation in relations:
            if use.node["location"] not in rewriter.replaced:
                pins.name(use.name, use.node["location"], relation.schema)
        if facts.schema_change:
            schema.judge(facts.schema_change, facts.constants)
        if facts.schema_change and not schema.is_migration:
            rewriter.guard_schema_change({*schema.alters, *(destruction.oid for destruction in schema.destroys)})
        edits = rewriter.edits + lookups.edits + calls.edits + pins.edits + judge_utility(self.permissions, sql, facts)
        edits += PrivilegeCalls(self.permissions, facts, pins).edits()
        counters, attempts = bound_attempts(calls, rows)
        edits += counters
        read, written = columns_used(self.catalog, facts, relations, reads)
        effects = replace(effects_of(calls, schema, rewriter, attempts), columns_read=read, columns_written=written)
        if self.agent.migrations:
            effects = as_migration(effects, calls, schema, edits)
            if effects.migration and effects.migration.outside_transaction:
                # The server never holds the real text as the agent's, so no slip can run it unrecorded.
                return Admission(Kind.MAINTENANCE, text, effects=effects), stand_in(sql), False
        if effects.writes and (hidden := hidden_returning(calls, tree, grammar.span(statement, sql)[1], effects)):
            edit, effects = hidden
            edits.append(edit)
        if self.agent.row_filters:
            edits = with_slots(sql, edits)

        admission = Admission(
            facts.kind,
            text,
            effects=effects,
            plain=facts.kind is Kind.QUERY and not (effects.changes_settings or facts.executes),
            target=facts.target,
            executes=facts.executes,
            explains=facts.explains,
            fills_hidden_defaults=rewriter.fills_hidden_defaults,
            only_plans=facts.only_plans,
            read_only=facts.read_only,
            options=facts.options,
            settings=tuple(facts.settings),
            setting_names=frozenset({*calls.settings.names, *(setting.name.lower() for setting in facts.settings)}),
            bound_settings=tuple(calls.settings.bound_settings),
            bound_relations=tuple(lookups.parameters),
            bound_values=bound_values,
            meets_masks=rewriter.meets_masks,
            needs_server_settings=rewriter.needs_server_settings,
            not_in_copy=values.not_in_copy(),
            shadowed=calls.shadowed,
            shows_policy=facts.kind is Kind.SHOW and (facts.target or "").lower() == POLICY,
        )
        return admission, edits, facts.kind is Kind.QUERY and not facts.constants.were_read
