"""The part of a statement that EXPLAIN can take."""

from typing import Final

from sqlgate.sql.source import OPEN, Source

_PLANNED: Final = frozenset(
    {"SELECT", "INSERT", "UPDATE", "DELETE_P", "MERGE", "WITH", "VALUES", "TABLE", "DECLARE", "EXECUTE", OPEN}
)


def prepared_query(prepare: bytes) -> bytes:
    """The query in a PREPARE."""
    source = Source(prepare)
    return prepare[source.end_of(source.find(0, ("AS",)) + 1) :]


def plannable(sql: bytes) -> bytes | None:
    source, first = Source(sql), 0
    if source.name(0) == "EXPLAIN":
        has_options = source.name(1) == OPEN and source.name(2) not in _PLANNED
        first = source.after_group(1) if has_options else 1
        while source.name(first) in ("ANALYZE", "ANALYSE", "VERBOSE"):
            first += 1
    if source.name(first) == "COPY":
        if source.name(1) == OPEN:
            return sql[slice(*source.span(2, source.after_group(1) - 1))]
        name = 1 + (source.name(1) == "BINARY")
        copies_out = source.name(source.find(name, ("TO", "FROM"))) == "TO"
        after = source.after_name(name)
        listed = source.name(after) == OPEN
        columns = sql[slice(*source.span(after + 1, source.after_group(after) - 1))] if listed else b"*"
        return b"SELECT %b FROM ONLY %b" % (columns, sql[slice(*source.span(name, after))]) if copies_out else None
    fills_table = source.name(first) == "CREATE" and source.name(source.find(first, ("AS",)) + 1) in _PLANNED
    if fills_table and source.name(source.find(first, ("NO",)) - 1) == "WITH":  # WITH NO DATA is never planned
        return None
    return sql[source.tokens[first].start :] if fills_table or source.name(first) in _PLANNED else None
