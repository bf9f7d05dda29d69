"""Judges what a statement of a migration did to the catalog, and puts that in words for a reviewer.

Gate 1 sorts a statement by its text. This catches what the text does not tell: CASCADE, partitions, and code.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import Final, NamedTuple

from sqlgate.admission.migrations.kinds import described, is_disposable
from sqlgate.admission.migrations.model import Concern, Made
from sqlgate.admission.permissions import Permissions
from sqlgate.catalog.diff import Difference, objects_of
from sqlgate.catalog.model import Catalog, Column, Relation
from sqlgate.errors import Refusal
from sqlgate.integrity.migrations.steps import Step
from sqlgate.integrity.schema import SCHEMA_CHANGES_MOVE, judge_new_names
from sqlgate.integrity.verdicts import rolled_back
from sqlgate.policy.migrations import Migrations
from sqlgate.policy.model import Agent

_MIGRATIONS_MOVE: Final = SCHEMA_CHANGES_MOVE | {
    f"pg_{name}" for name in ("proc", "enum", "range", "default_acl", "statistic", "statistic_ext_data")
}
_EXTENSIONS_MOVE: Final = _MIGRATIONS_MOVE | {
    f"pg_{name}"
    for name in (
        *("extension", "operator", "cast", "aggregate", "opclass", "opfamily", "am", "amop", "amproc", "collation"),
        *("ts_dict", "ts_template", "ts_config", "ts_config_map", "ts_parser", "conversion", "transform", "language"),
        *("foreign_data_wrapper", "event_trigger"),
    )
}
_NOT_NULL: Final = re.compile(r"constraint .*_not_null\d*")
_OF_EXTENSIONS: Final = ("function", "type", "operator", "cast", "schema", "event")


class _Change(NamedTuple):
    words: str
    is_loss: bool = False
    lifts_a_guard: bool = False
    """What ran next could read or write more for it."""


def judge_step(
    step: Step,
    made: Made,
    agent: Agent,
    before: Catalog,
    after: Catalog,
    found: Sequence[Difference],
    moved_catalogs: Collection[str],
) -> Refusal | None:
    """Notes on the step what it did. `made` is what its transaction had created before it."""
    if agent.migrations is None:
        return _outside("the schema, now that the policy has no `migrations`")
    diff, migration = _Diff(step, made, agent.migrations, before, after, found), step.migration
    for difference in found:
        if not diff.is_within_bounds(difference):
            return _outside("a role" if str(difference.subject).startswith("role ") else "an object")
        for change in diff.changes(difference):
            step.changes.append(change.words)
            if change.is_loss:
                step.losses.append(change.words)
            if change.is_loss and change.lifts_a_guard and all(each.may_run for each in step.concerns):
                step.concerns.append(Concern("destructive", "remove a policy, a trigger or a rule"))
    # Approved code may create a listed extension, as tools do inside a DO block.
    may_move = _EXTENSIONS_MOVE if diff.installs or migration.installs else _MIGRATIONS_MOVE
    if others := sorted(set(moved_catalogs) - may_move):
        return _outside(", ".join(others))
    return judge_new_names(before, Permissions(agent, after), {each.subject for each in found})


def _outside(what: str) -> Refusal:
    message = f"the statement would change {what} outside your migrations, by CASCADE or by code"
    return rolled_back("schema_change", message, "Do not retry; ask the owner.")


class _Diff:
    def __init__(
        self, step: Step, made: Made, policy: Migrations, before: Catalog, after: Catalog, found: Sequence[Difference]
    ) -> None:
        self._step, self._made, self._policy, self._before, self._after = step, made, policy, before, after
        owners = before.differs_at(after)
        self._objects = objects_of(before, owners) | objects_of(after, owners)
        self.installs = any(str(each.subject).startswith("extension ") for each in found)
        created = (after.relations[int(each.subject)] for each in found if self._is_new_relation(each))
        self._new_indexes = {each.full_name for each in created if each.kind in "iI"}
        self._old_indexes = {
            old.full_name
            for each in found
            if each.action == "dropped" and isinstance(each.subject, int)
            if (old := before.relations[each.subject]).kind in "iI"
        }

    @staticmethod
    def _is_new_relation(difference: Difference) -> bool:
        return difference.action == "created" and isinstance(difference.subject, int)

    def is_within_bounds(self, difference: Difference) -> bool:
        subject, covers = difference.subject, self._policy.covers
        if isinstance(subject, int):
            old, new = (catalog.relations.get(subject) for catalog in (self._before, self._after))
            if all(covers(each.schema) for each in (old, new) if each) or (self.installs and not old):
                return True
            # A foreign key's digest has the name of the table that it refers to.
            is_plain = difference.action == "altered" and not self._step.migration.runs_code
            return is_plain and not any(change.is_loss for change in self.changes(difference))
        kind, _, name = subject.partition(" ")
        if kind == "extension":
            return name in self._policy.extensions
        if self.installs and kind in _OF_EXTENSIONS:
            return True
        return any(schemas := self._schemas_of(subject)) and all(map(covers, schemas))

    def _schemas_of(self, subject: str) -> list[str]:
        kind, _, name = subject.partition(" ")
        if kind == "schema":
            return [name]
        if kind == "default":  # default privileges ROLE SCHEMA KIND
            return [name.split()[-2].strip('"')] * (name.split()[-2] != "-")
        oid = self._objects[subject][3]
        found = (c.functions.get(oid) or c.types.get(oid) for c in (self._before, self._after))
        return [each.schema for each in found if each]

    def changes(self, difference: Difference) -> Iterator[_Change]:
        subject, action = difference.subject, difference.action
        if isinstance(subject, str):
            yield from self._of_object(subject, action)
        elif action == "created":
            new = self._after.relations[subject]
            if new.full_name not in self._old_indexes or self._is_own(new, self._after):
                self._step.made.add(subject)
            if new.full_name not in self._old_indexes:
                yield _Change(f"create {described(new)}")
        else:
            yield from self._of_relation(self._before.relations[subject], action)

    def _of_object(self, subject: str, action: str) -> Iterator[_Change]:
        oid, is_extension = self._objects[subject][3], subject.startswith("extension ")
        is_new = not (oid in self._before.types or oid in self._before.functions)  # or else it has a new name
        if action == "created" and is_new:
            self._step.made.add(oid or subject)
        if self.installs and not is_extension and (action == "created" or not subject.startswith("type ")):
            return  # an extension has hundreds
        is_scratch = not subject.startswith("function ") and any(
            map(self._policy.is_scratch, self._schemas_of(subject))
        )
        is_unasked = action == "permissions changed" and not self._step.concerns  # a new owner
        is_loss = (action == "dropped" or is_unasked) and not (is_scratch or (oid or subject) in self._made)
        if oid in self._after.types or oid in self._after.functions:
            verb = {"dropped": "rename", "created": "create" if is_new else "give the new name"}.get(action)
        else:
            verb = {"dropped": "drop", "created": "create"}.get(action)
        yield _Change(f"{verb or ('change' if action == 'altered' else 'change privileges on')} {subject}", is_loss)

    def _is_own(self, relation: Relation, catalog: Catalog) -> bool:
        # An older sequence can be given to a new table, and an index cannot.
        table = next(iter(catalog.linked("table", relation)), relation) if relation.kind in "iI" else relation
        return relation.oid in self._made or table.oid in self._made or is_disposable(catalog, self._policy, relation)

    def _of_relation(self, old: Relation, action: str) -> Iterator[_Change]:
        is_old, name = not self._is_own(old, self._before), described(old)
        if action == "dropped" and old.full_name not in self._new_indexes:  # a change of type builds them anew
            # An index that the statement names, and that gave no concern, is invalid.
            is_invalid = old.kind == "i" and old.oid in self._step.effects.alters and not self._step.concerns
            self._step.harmed.update([old.full_name] * (is_old and old.kind in "rp"))
            yield _Change(f"drop {name}", is_old and not is_invalid)
        elif action == "rewritten" and old.kind in "rm":
            is_emptied = any(each.oid == old.oid and each.operation == "delete" for each in self._step.effects.destroys)
            self._step.rewritten += [old.oid] * (is_old and not is_emptied)
            yield _Change(f"{'empty' if is_emptied else 'rewrite'} {name}", is_old and is_emptied)
        elif action == "permissions changed":
            has_new_owner = old.grants.split()[0] != self._after.relations[old.oid].grants.split()[0]
            what = "the owner of" if has_new_owner else "privileges or row security on"
            yield _Change(f"change {what} {name}", is_old and has_new_owner)
        elif action == "altered":
            new = self._after.relations[old.oid]
            if new.full_name != old.full_name:
                # ADD CONSTRAINT ... USING INDEX renames an index.
                yield _Change(f"rename {name} to {new.full_name}", is_old and old.kind not in "iI")
            loses_column = not {c.number for c in old.columns} <= {c.number for c in new.columns}
            self._step.harmed.update([old.full_name] * (is_old and loses_column))
            for change in (*self._of_columns(old, new), *self._of_parts(old, new)):
                yield change._replace(is_loss=change.is_loss and is_old)

    def _of_columns(self, old: Relation, new: Relation) -> Iterator[_Change]:
        were, are = ({column.number: column for column in each.columns} for each in (old, new))
        for number in sorted(were.keys() | are.keys()):
            was, now = were.get(number), are.get(number)
            is_old = bool(was and (old.oid, f"column {was.name}") not in self._made)
            if now and not is_old:
                self._step.made.add((old.oid, f"column {now.name}"))
            elif now and was and now.name != was.name and (old.oid, f"column {now.name}") in self._made:
                self._step.unmade.add((old.oid, f"column {now.name}"))
            if was and not now:
                yield _Change(f"drop column {old.full_name}.{was.name} ({_type_of(was)})", is_old)
            elif now and not was:
                yield _Change(f"add column {new.full_name}.{now.name} ({_type_of(now)})")
            elif was and now and was.name != now.name:
                yield _Change(f"rename column {old.full_name}.{was.name} to {now.name}", is_old)
            elif was and now and _type_of(was) != _type_of(now):
                yield _Change(f"change column {old.full_name}.{was.name} from {_type_of(was)} to {_type_of(now)}")

    def _tells_not_null(self, old: Relation, new: Relation) -> bool:
        """From 18 each NOT NULL is a constraint too, which would repeat what is said of its column."""
        return self._after.version >= 180000 and old.columns != new.columns

    def _of_parts(self, old: Relation, new: Relation) -> Iterator[_Change]:
        were, are = (
            {part: digest for _, part, digest, _ in catalog.entry(old.oid).parts if not part.startswith("comment ")}
            for catalog in (self._before, self._after)
        )
        migration = self._step.migration
        for part in sorted(were.keys() | are.keys()):
            kind, _, name = part.partition(" ")
            is_default = kind == "default"
            words = f"the default of {old.full_name}.{name[3:]}" if is_default else f"{part} of {old.full_name}"
            words = f"the definition of {described(old)}" if part in ("definition", "rule _RETURN") else words
            if part not in were and (migration.renames or migration.runs_code):  # it may be an old one
                self._step.unmade.add((old.oid, part))
            elif part not in were:
                self._step.made.add((old.oid, part))
            if _NOT_NULL.fullmatch(part) and self._tells_not_null(old, new):
                continue
            if part not in are and not (migration.renames and kind in ("default", "parent")):
                is_old = (old.oid, part) not in self._made
                yield _Change(f"drop {words}", is_old, kind in ("policy", "trigger", "rule"))
            elif part in are and were.get(part) != are[part] and not (migration.renames and kind != "trigger"):
                yield _Change(f"{'change' if part in were else 'add'} {words}")


def _type_of(column: Column) -> str:
    """A definition is the type, whether it is NOT NULL, and more."""
    for flag, words in ((" t ", " NOT NULL"), (" f ", "")):
        if flag in f"{column.definition} ":
            return f"{column.definition} ".partition(flag)[0] + words
    return column.definition
