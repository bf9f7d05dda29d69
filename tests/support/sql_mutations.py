"""Statements on the shop, and changes to them that often leave valid SQL."""

import re
from pathlib import Path

STATEMENTS = Path(__file__).with_name("statements.sql").read_text().splitlines()
TABLES = ["customers", "orders", "order_items", "tickets", "scratch", "events", "events_2026", "secrets"]
TABLES += ["open_tickets", "audit_log", "refunds", "tax_forms"]
COLUMNS = [
    "id",
    "id",
    "name",
    "ssn",
    "note",
    "label",
    "body",
    "kind",
    "customer_id",
    "ctid",
    "tableoid",
    "*",
    "1",
]
_TOKEN = re.compile(r"'[^']*'|\"[^\"]*\"|\w+|::|\|\||[<>]=|\S")
_WORDS = sorted({word for sql in STATEMENTS for word in _TOKEN.findall(sql)})
_TAILS = [
    "RETURNING *",
    "RETURNING id",
    "RETURNING 1",
    "WHERE id = 1",
    "FOR UPDATE",
    "FOR KEY SHARE",
    "LIMIT 1",
]
_TAILS += ["ON CONFLICT DO NOTHING", "ORDER BY 1", "GROUP BY id", "; -- end", "AND true"]
_WRAPPERS = ["EXPLAIN {}", "WITH w AS ({}) SELECT 1", "COPY ({}) TO STDOUT", "SELECT FROM ({}) q", "({})"]
_WRAPPERS += ["WITH secrets AS ({}) TABLE secrets", "SELECT EXISTS ({})", "SELECT FROM ({}) q FOR SHARE"]


def mutated(sql, random):
    words, pick = _TOKEN.findall(sql) or [""], random.choice

    def replace(among, new):
        if places := [index for index, word in enumerate(words) if word in among or word.isdigit() in among]:
            words[pick(places)] = new

    def swap_table():
        old, new = pick([word for word in words if word in TABLES] or [""]), pick(TABLES)
        words[:] = [new if word == old else word for word in words]

    def splice():
        other = _TOKEN.findall(pick(STATEMENTS))
        if shared := [word for word in words if word in other]:
            joint = pick(shared)
            words[words.index(joint) :] = other[other.index(joint) :]

    table, at = pick(TABLES), random.randrange(len(words))
    spellings = [table, f"public.{table}", f"ONLY {table}", f'"{table}"', table.upper(), f"(TABLE {table}) t"]
    values = [
        pick(COLUMNS),
        f"(SELECT {pick(COLUMNS)} FROM {table} LIMIT 1)",
        "$1",
        "-1",
        "'1'",
        "order_total(1)",
    ]
    changes = [
        swap_table,
        swap_table,
        splice,
        lambda: replace(TABLES, pick(spellings)),
        lambda: replace([*COLUMNS, True], pick(values)),
        lambda: replace(COLUMNS, pick(COLUMNS)),
        lambda: words.append(pick(_TAILS)),
        lambda: words.insert(at, pick([pick(_WORDS), "/* é */", "-- c\n"])),
        lambda: words.pop(at),
        None,
    ]
    if change := pick(changes):
        change()
    text = " ".join(words)
    return text if change else pick(_WRAPPERS).format(text)
