"""How a trigger keeps a column of another row in step with its own table, told from the words of its code.

Each change moves a total by its own amount, so a total that has not moved since can have its old value back. Any other
such column is a *summary*, as a maximum or a flag is: a later row may count in it without having moved it. Code that is
not recognised keeps a summary, which at worst stops an undo.
"""

import re
from collections.abc import Container, Iterator, Sequence
from typing import Final, NamedTuple

from sqlgate.catalog.trigger_code import Code, Words, Write, conjuncts, outside_queries
from sqlgate.undo.tables import Table, Trigger

_CLOCKS: Final = frozenset(
    {"now", "current_timestamp", "localtimestamp", "current_date"}
    | {"clock_timestamp", "statement_timestamp", "transaction_timestamp"}
)
_MORE_THAN_A_SUM: Final = re.compile(
    r" (distinct|m(ax|in)|avg|exists|limit|group by .* group by|having|greatest|least|every|bool_\w+|\w+_agg|/) "
)
_NEW_KEYS: Final = frozenset({"nextval", "gen_random_uuid", "uuid_generate_v4", "uuidv4", "uuidv7"})
_TEST: Final = re.compile(r"(?<! end) (?:if|elsif|elseif|case|when|while|for)(?= (.*?)(?: then | loop |$))")
_LOOKS_AT_TABLES: Final = frozenset({"select", "update", "execute", "found"})
_MAY_SKIP_A_WRITE: Final = frozenset({"merge", "nothing", "row_count"})
_FIELD: Final = r"(?:new|old) \. (\S+)"
_QUALIFIER: Final = r"(?:(?!new |old |excluded )\S+ \. )?"


class Bound(NamedTuple):
    """A row cannot move the summary unless `field operator summary` holds."""

    field: str
    operator: str


class Upkeep(NamedTuple):
    """One statement's part in a summary."""

    source: Table
    trigger: Trigger
    column: int | None
    """None for the row's being there at all."""
    link: tuple[tuple[str, str], ...]
    """The columns that are equal in a summary's row and in the rows that it counts, as far as the code shows."""
    reads_source: bool
    """The result can depend on other rows of the source than the one that fired the trigger."""
    always_writes: bool
    """It writes the summary's row for each change that could count, even if the value stays the same."""
    counts_removals: bool
    """The result can change when a row is deleted, or loses a value."""
    is_recomputed: bool = False
    """The result depends on nothing but the source's present rows."""
    bound: Bound | None = None


def is_time(write: Write) -> bool:
    return write.column is not None and not _CLOCKS.isdisjoint(write.value[:3]) and "new" not in write.value[:3]


def upkeep_of(source: Table, trigger: Trigger, code: Code, table: Table, writes: list[Write]) -> Iterator[Upkeep]:
    """`writes` are those of the trigger's code to the table."""
    writes = [each for write in writes for each in _by_column(table, write)]
    reads_source, inserts = _reads(code.words, source), [write for write in writes if write.is_insert]
    by_key = _link_of_inserts(source, table, inserts)
    is_replaced = (
        table.relation.name in code.deleted and len(inserts) == len(writes) and not _has_new_key(table, inserts)
    )
    settings = [
        (write, at, _parts(code, write, inserts))
        for write in writes
        if is_replaced or not write.is_insert
        for at in _columns(table, write)
    ]
    # A read that yields no value decides whether a statement runs, as in a count of distinct values.
    is_guarded = reads_source and not any(_reads(part, source) for *_, parts in settings for part in parts)
    may_skip = trigger.kind == "RULE" or _may_skip(code) or _may_refuse_updates(table)
    kept = {table.names[at] for _, at, _ in settings}
    found: list[Upkeep] = []
    for write, at, parts in settings:
        name, is_read = table.names[at], any(_reads(part, source) for part in parts)
        is_sum = is_read and (write.is_insert or table.columns[at].category == "N") and _is_sum(parts)
        if is_sum or _is_stamp(code, write, table, at) or (_adds_to_itself(write, name) and not is_guarded):
            continue
        link = _link_of_condition(source, table, write.condition, kept) or (by_key if inserts else ())
        own = {name, "new", "old"}
        is_recomputed = is_read and trigger.is_after and not any(_uses(code, part, own) for part in parts)
        found.append(
            Upkeep(
                source,
                trigger,
                at,
                link,
                reads_source,
                always_writes=not (may_skip or _is_conditional(code, write, table, link)),
                counts_removals=reads_source or _takes_old_row(trigger, [*parts, *code.expanded(write.condition)]),
                is_recomputed=is_recomputed,
                bound=_bound(source, table, at, write, inserts),
            )
        )
    yield from found
    # A row that holds only totals would have moved with any later row.
    if inserts and (found or not settings) and (is_replaced or _inserts_once(code, table)):
        values = [part for write in inserts for part in code.expanded(write.value)]
        yield Upkeep(
            source,
            trigger,
            None,
            by_key or (found[0].link if found else ()),
            reads_source,
            always_writes=bool(found) and all(each.always_writes for each in found),
            counts_removals=_takes_old_row(trigger, values) and not any(_reads(part, source) for part in values),
        )


def _by_column(table: Table, write: Write) -> list[Write]:
    """An INSERT of plain values without a column list, as if it had one."""
    match = write.is_insert and re.match(r" insert into [^()]+ values \( ([^()\[]+) \) (?!, )", _text(write.value))
    if not match:
        return [write]
    values = zip(table.names, match[1].split(" , "), strict=False)
    return [Write(write.table, name, value.split(), is_insert=True) for name, value in values]


def _has_new_key(table: Table, inserts: list[Write]) -> bool:
    """Whether each firing adds a row that says nothing but that it is new, and so is shared with no other."""
    key = {table.names[at] for at in table.key}
    return all(write.column in key and not _NEW_KEYS.isdisjoint(write.value) for write in inserts)


def _may_skip(code: Code) -> bool:
    """Whether what the tables hold can decide that a statement does not run, as after `IF new.amount > largest`."""
    tests = (part for test in _TEST.findall(_text(code.words)) for part in code.expanded(test.split()))
    return not _MAY_SKIP_A_WRITE.isdisjoint(code.words) or any(_LOOKS_AT_TABLES.intersection(part) for part in tests)


def _may_refuse_updates(table: Table) -> bool:
    """As `suppress_redundant_updates_trigger` does."""
    earlier = (each for each in table.triggers if "update" in each.events and not each.is_after)
    return any(each.kind == "RULE" or re.search(r"(?i)return\s+null|^\w+$", each.code) for each in earlier)


def _is_conditional(code: Code, write: Write, table: Table, link: Sequence[tuple[str, str]]) -> bool:
    """Whether it asks more of a row than which one it is, as `WHERE largest < new.amount` does."""
    if write.is_insert:
        return "exists" in write.value
    identifying = {*(name for name, _ in link), *(table.names[at] for at in table.key)}
    words = {word for part in code.expanded(write.condition) for word in re.sub(_FIELD, "", _text(part)).split()}
    others = {*table.names, "%", *_LOOKS_AT_TABLES} - identifying  # `%I` may stand for any column
    return "from" in write.sources or not words.isdisjoint(others)


def _takes_old_row(trigger: Trigger, parts: list[Words]) -> bool:
    """One that names neither row may read a transition table."""
    words = {word for part in parts for word in part}
    return trigger.events != ["insert"] and ("old" in words or "new" not in words)


def _text(words: Words) -> str:
    return f" {' '.join(words)} "


def _reads(words: Words, table: Table) -> bool:
    name = re.escape(table.relation.name)
    return bool(re.search(rf"(?<! delete)(?<! distinct) (from|join|,) (only )?(\S+ \. )?{name} (?!\. )", _text(words)))


def _columns(table: Table, write: Write) -> list[int]:
    listed = write.expression[: write.expression.index(")")] if write.expression[:1] == ["("] else ()
    names = [write.column] if write.column else listed or table.names
    is_whole_merge = write.column is None and not write.is_insert and "merge" in write.value[:1]
    return [at for at, name in enumerate(table.names) if name in names and at not in table.key and not is_whole_merge]


def _parts(code: Code, write: Write, inserts: list[Write]) -> list[Words]:
    """What the value is made of: its expression, its FROM list, and the variables and functions in those."""
    if write.is_insert:
        return code.expanded(write.value)
    expression = write.expression if write.column else write.expression[_index(write.expression, "=") + 1 :]
    parts = code.expanded(expression)
    if write.sources and _is_from_sources(write, expression):
        parts += code.expanded(["select", *write.sources])
    if "excluded" in expression:
        parts += [part for one in inserts if one.column in (None, write.column) for part in code.expanded(one.value)]
    return parts


def _is_from_sources(write: Write, expression: Words) -> bool:
    return any(word.isidentifier() and word in write.sources for word in expression)


def _index(words: Words, word: str) -> int:
    return words.index(word) if word in words else -1


def _uses(code: Code, part: Words, names: Container[str]) -> bool:
    """Other than to choose the rows of a query, or as the name of a query's result."""
    words = ["", "", *outside_queries(part, code.functions)]
    return any(
        word in names and not (words[at - 1] == "." and code.is_result(words[at - 2])) for at, word in enumerate(words)
    )


def _is_sum(parts: list[Words]) -> bool:
    text = "".join(map(_text, parts))
    is_tested = any({"case", "<", ">", "="}.intersection(outside_queries(part)) for part in parts)
    return bool(re.search(r" (sum|count) \(", text)) and not is_tested and not _MORE_THAN_A_SUM.search(text)


def _is_stamp(code: Code, write: Write, table: Table, at: int) -> bool:
    """Each later row would have moved it, unless it is a date or is set only once."""
    is_set_once = f" {table.names[at]} is null " in _text(code.words) or table.names[at] in write.condition
    return (
        is_time(write)
        and "current_date" not in write.value[:3]
        and table.columns[at].type != "date"
        and not is_set_once
    )


def _adds_to_itself(write: Write, name: str) -> bool:
    if write.column is None:  # a name that is filled in, as in `%I = %I + 1`
        return bool(re.match(r" (.+) = (coalesce \( )?\1 (, 0 \) )?[-+] ", _text(write.expression)))
    own = rf"(?<!\.) (coalesce \( )?{_QUALIFIER}{re.escape(name)} (?(1), 0 (\. 0 )?\) )"
    text = _text(write.expression)
    return bool(re.search(rf"{own}[-+](?! >)", text) or re.search(rf"\+{own}$", text))


def _inserts_once(code: Code, table: Table) -> bool:
    text = _text(code.words)
    is_looked_for = _reads(code.words, table) or bool(
        re.search(rf" update {_QUALIFIER}{re.escape(table.relation.name)} ", text)
    )
    is_tested = is_looked_for and bool(re.search(" (exists|found|row_count) ", text))
    return is_tested or bool(re.search(" (on conflict|unique_violation|when not matched) ", text))


def _bound(source: Table, table: Table, at: int, write: Write, inserts: list[Write]) -> Bound | None:
    """Of `greatest(largest, new.amount)`, and of `new.amount WHERE largest < new.amount`."""
    name = table.names[at]
    own = rf"(?:{_QUALIFIER}{re.escape(name)}|coalesce \( {_QUALIFIER}{re.escape(name)} , (?:0|new \. \S+) \))"
    inserted = next((one.value for one in inserts if one.column == name), None)
    text = _text(write.expression)
    text = text.replace(f" excluded . {name} ", _text(inserted)) if inserted else text
    found: Bound | None = None
    if match := re.fullmatch(rf" (greatest|least) \( (?:{own} , new \. (\S+)|new \. (\S+) , {own}) \) ", text):
        found = Bound(match[2] or match[3], ">" if match[1] == "greatest" else "<")
    elif match := re.fullmatch(r" new \. (\S+) ", text):
        field = rf"new \. {re.escape(match[1])}"
        for operator, opposite in ("><", "<>"):
            test = rf"{own} {opposite} (= )?{field}|{field} {operator} (= )?{own}"
            pattern = rf" (\( )?({own} is null or )?({test}) (\) )?"
            if any(re.fullmatch(pattern, _text(each)) for each in conjuncts(write.condition)):
                found = Bound(match[1], operator)
    return found if found and _are_comparable(source, found.field, table, name, "ND") else None


def _are_comparable(source: Table, field: str, table: Table, name: str, categories: str = "NDSBE") -> bool:
    """By the built-in operators, and whatever the time zone."""
    if field not in source.names or name not in table.names:
        return False
    one, other = source.columns[source.names.index(field)], table.columns[table.names.index(name)]
    if one.category != other.category or "citext" in one.base_type + other.base_type:
        return False
    is_same = one.base_type == other.base_type
    return (is_same and one.base_type == "uuid") or (one.category in categories and (is_same or one.category in "NS"))


def _link_of_condition(
    source: Table, table: Table, condition: Words, kept: Container[str]
) -> tuple[tuple[str, str], ...]:
    """A column that the trigger itself sets, as in `AND largest = old.amount`, does not say which row it is."""
    either = rf"\( {_FIELD} , (?:new|old) \. \2 \)"
    pairs = []
    for text in map(_text, conjuncts(condition)):
        match = re.fullmatch(rf" {_QUALIFIER}(\S+) (?:(?:in|= coalesce) {either}|= {_FIELD}) ", text)
        if match and match[1] not in kept and _are_comparable(source, field := match[2] or match[3], table, match[1]):
            pairs.append((match[1], field))
    return tuple(pairs)


def _link_of_inserts(source: Table, table: Table, inserts: list[Write]) -> tuple[tuple[str, str], ...]:
    unique = table.indexes and set.intersection(*(set(index.columns) for index in table.indexes))
    fields = {
        name: {match and match[1] for one in inserts if one.column in (None, name) for match in [_field(one.value)]}
        for name in unique or ()
    }
    pairs = ((name, its.pop()) for name, its in sorted(fields.items()) if len(its) == 1)
    return tuple((name, field) for name, field in pairs if field and _are_comparable(source, field, table, name))


def _field(value: Words) -> re.Match[str] | None:
    return re.fullmatch(f" {_FIELD} ", _text(value))
