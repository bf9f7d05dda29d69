"""Random statements over a few tables whose columns and aliases collide. Postgres rejects many of them."""

TABLES = {
    "ta": ["id", "x", "y"],
    "tb": ["id", "x", "day"],
    "tc": ["id", "first", "p"],
    "outer_p": ["id", "x", "y", "day", "first", "k"],
    "outer_q": ["id", "x", "y", "day", "first", "k"],
}
SCHEMA = "; ".join(
    f"CREATE TABLE {table} (id int PRIMARY KEY, {', '.join(f'{name} int' for name in columns[1:])}, spare int)"
    for table, columns in TABLES.items()
)
ALIASES = ["p", "q", "r", "s"]
NAMES = ["id", "x", "y", "day", "first", "k"]

FORMS = {
    "value": [
        *["{reference}"] * 12,
        *["1", "{reference} + 1", "+{reference}", "({reference})", "{reference}::int", "CAST({value} AS integer)"],
        *["coalesce({value}, {value})", "CASE WHEN {test} THEN {value} END", "{value} * {value}"],
        *["(ARRAY[{value}])[{value}]", "length({row}::text)", "length({row}.to_json::text)", "({row}).id"],
        *["length(ROW({row}.*)::text)", "({scalar})", "({scalar})", "cardinality(ARRAY({scalar}))"],
        "extract(day FROM interval '1' day * {value})::int",
    ],
    "reference": [*["{name}"] * 4, *["{row}.{name}"] * 3, "{row}.id", "{row}.x", '{row} . "x"', "X", "public.ta.y"],
    "test": [
        *["{value} = {value}", "{value} > 1", "{value} IN (1, 2)", "{value} IS NULL", "{test} AND NOT {test}"],
        *["EXISTS ({query})", "{value} = ANY ({scalar})", "{value} IN ({scalar})", "{value} BETWEEN 1 AND {value}"],
    ],
    "output": [
        *["{value}", "{value} AS {name}", "{value} AS {name}", "{reference}", "*", "{row}.*", "1, 2 AS {name}"],
        *["{row}.* AS {name}", "({row}).* AS {name}", "({row}.*) AS {name}", "'1'::interval day", "{output}, {output}"],
    ],
    "item": [
        *["{table} {alias}"] * 6,
        *["{table}", "{table}", "public.{table}", "{table} {alias} ({name})", "{table} AS {alias} ({name}, {name})"],
        *["({query}) {alias}", "({query}) {alias} ({name})", "LATERAL ({query}) {alias}", "abs({value}) {alias}"],
        *["(VALUES ({value})) {alias} ({name})", "LATERAL (VALUES ({value})) {alias} ({name})"],
        *["({join})", "({join}) {alias}", "({join}) {alias} ({name})", "{table} {alias} TABLESAMPLE system ({value})"],
    ],
    "join": [
        *["{item} JOIN {item} ON {test}", "{item} LEFT JOIN {item} ON {test}", "{item} JOIN {item} USING ({name})"],
        *["{item} NATURAL JOIN {item}", "{item} CROSS JOIN {item}", "{join} JOIN {item} ON {test}"],
        *["{item} JOIN {join} ON {test}", "{join} NATURAL JOIN {item}", "{item} JOIN {item} USING (id)"],
    ],
    "sources": ["{item}", "{item}", "{item}", "{join}", "{join}", "{item}, {item}", "{item}, {join}", "{join}, {item}"],
    "scalar": [
        "SELECT {value} FROM {sources}",
        "SELECT {value} FROM {item} WHERE {test}",
        "SELECT {value}",
        "(SELECT {value} FROM {item}) ORDER BY {value}",
    ],
    "query": [
        *["SELECT {output} FROM {sources}"] * 4,
        *["SELECT {output} FROM {sources} WHERE {test}", "SELECT {output} FROM {sources} ORDER BY {value}"],
        *["(SELECT {output} FROM {sources}) ORDER BY {value}", "SELECT {output} FROM {item} LIMIT {value}"],
        *["SELECT 1 AS {name} FROM {sources} GROUP BY {value}", "SELECT DISTINCT ON ({value}) {output} FROM {item}"],
        *["SELECT count(*) OVER w FROM {item} WINDOW w AS (ORDER BY {value})", "TABLE {table}"],
        *["{scalar} UNION {scalar}", "({scalar}) EXCEPT ({scalar}) LIMIT {value}", "VALUES ({value}) UNION {scalar}"],
        *["WITH {table} AS ({query}) {query}", "WITH {table} ({name}) AS ({query}) SELECT {output} FROM {sources}"],
        "WITH RECURSIVE tb AS (SELECT {value} AS x UNION SELECT {value} FROM tb {alias}) {scalar}",
    ],
    "returning": ["", "", "RETURNING {output}", "RETURNING old.x"],
    "write": [
        "UPDATE {table} {alias} SET {name} = {value} WHERE {test} {returning}",
        "UPDATE {table} {alias} SET id = 1, {name} = {value} FROM {sources} WHERE {test} {returning}",
        "UPDATE ta SET (x, y) = (SELECT {value}, 1 FROM {item}) {returning}",
        "DELETE FROM {table} {alias} WHERE {test} {returning}",
        "DELETE FROM {table} {alias} USING {sources} WHERE {test} {returning}",
        "INSERT INTO {table} AS {alias} ({name}) {scalar} {returning}",
        "INSERT INTO {table} VALUES (1, 2) {returning}",
        "INSERT INTO ta AS {alias} (id) VALUES (1) ON CONFLICT (id) DO UPDATE SET x = excluded.{name} WHERE {test}",
        "INSERT INTO ta (x) VALUES (1) ON CONFLICT ON CONSTRAINT ta_pkey DO NOTHING {returning}",
        "MERGE INTO ta p USING {item} ON {test} WHEN MATCHED AND {test} THEN UPDATE SET {name} = {value} {returning}",
        "MERGE INTO tc q USING {item} ON q.id = 1 WHEN NOT MATCHED THEN INSERT (first) VALUES ({value})",
        "MERGE INTO tc q USING ta p ON true WHEN NOT MATCHED THEN INSERT VALUES (length(p::text))",
    ],
    # Outer queries give most names a meaning, and catch those that an inner scope cannot answer.
    "statement": [
        *["SELECT FROM outer_p p WHERE EXISTS (SELECT FROM outer_q q WHERE EXISTS ({query}))"] * 4,
        *["{query}", "{write}", "{write}", "WITH w AS ({write}) {scalar}", "DECLARE c CURSOR FOR {query}"],
        "CREATE TEMP TABLE t (a) AS {query} WITH NO DATA",
    ],
    "table": ["ta", "ta", "tb", "tc"],
    "alias": ALIASES,
    "row": ["p", "p", "p", "q", "q", "q", "r", "ta"],
    "name": ["id", "id", "x", "x", *NAMES],
}
_DEEPEST = 5


class _Filler:
    def __init__(self, chance, depth):
        self.chance, self.depth = chance, depth

    def __getitem__(self, kind):
        forms = FORMS[kind]
        if self.depth > _DEEPEST and kind in ("value", "item", "test", "output", "join"):
            forms = forms[:2]
        return self.chance.choice(forms).format_map(_Filler(self.chance, self.depth + 1))


def random_statement(chance):
    return _Filler(chance, 0)["statement"]
