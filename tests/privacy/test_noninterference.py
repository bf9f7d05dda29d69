"""Two databases that differ only in masked values, unlisted columns and filtered-out rows give an agent the same replies."""

import os
import random
import re

from support.transcripts import seen

QUERIES = int(os.environ.get("SQLGATE_TEST_QUERIES", "600"))
POLICY = """
[agents.a]
tables = { "*" = ["select", "insert", "update", "delete"] }
masks = { "customers.ssn" = "redact", "customers.joined_on" = "null", "customers.prefs" = "redact", "staff.email" = "searchable" }
columns.staff = { select = ["id", "name", "email"], update = ["name"] }
row_filters = { orders = "customer_id IN (7, 9)" }
thresholds = { update = 1000, delete = 1000 }
budgets = { select = "unlimited", bytes = "unlimited", guesses = "unlimited" }
"""
# The same rows are hidden by a claim, and a tenant who may see them sends each statement first.
POLICY += POLICY.replace("agents.a]", 'agents.tenant]\nclaims = ["own"]').replace("IN (7, 9)", "= ANY (:own)")
OWN, NEIGHBOURS = {"own": "{7,9}"}, {"own": "{1,2,3,4,5,6,8,10}"}
OTHER_SECRETS = """
UPDATE customers SET ssn = nullif((id * 37 % 5)::text, '0'), joined_on = '1970-01-01'::date - id, prefs = '[1]';
UPDATE orders SET note = (id % 3)::text, status = 'new', customer_id = 1 WHERE customer_id NOT IN (7, 9);
SET session_replication_role = replica;
DELETE FROM orders WHERE customer_id = 1 AND id % 2 = 0;
INSERT INTO orders (id, customer_id, note) SELECT n, 2, 'x' FROM generate_series(300, 2000) n;
ANALYZE;
"""
# The two databases agree on who has the one address that is guessed right.
STAFF = """
CREATE TABLE staff (id int PRIMARY KEY, pay text DEFAULT '{0}', name text, email text UNIQUE);
INSERT INTO staff SELECT n, (n * {0} % 11)::text, 'n' || n % 3, CASE WHEN n = 25 THEN 'known' WHEN n % {0} > 0 THEN md5(n || '{0}') END
    FROM generate_series(1, 40) n;
CREATE INDEX ON staff (name, pay);
ANALYZE staff;
"""
VIEWS = """
CREATE VIEW people AS SELECT id, name, ssn AS code, name || ssn AS label FROM customers;
CREATE VIEW colleagues AS SELECT id, name, email, pay || name AS label FROM staff WHERE name > 'n0';
CREATE VIEW sales AS SELECT id, customer_id, note, length(note) AS size FROM orders;
CREATE VIEW sales_to WITH (security_barrier) AS SELECT s.id, s.note, p.name, p.code
    FROM sales s JOIN people p ON p.id = s.customer_id WHERE coalesce(s.size, 0) < 99;
CREATE VIEW spenders AS SELECT p.id, count(s.id) AS sales, max(s.note) AS note, min(p.label) AS label
    FROM people p LEFT JOIN sales s ON s.customer_id = p.id GROUP BY p.id;
CREATE VIEW by_code AS SELECT id, rank() OVER (ORDER BY code) FROM people;
"""
VIEW_COLUMNS = {
    "people": ["id", "name", "code", "label"],
    "colleagues": ["id", "name", "email", "label"],
    "sales": ["id", "customer_id", "note", "size"],
    "sales_to": ["id", "note", "name", "code"],
    "spenders": ["id", "sales", "note", "label"],
    "by_code": ["id", "rank"],
}
TABLE_COLUMNS = {
    "staff": ["id", "name", "email", "id", "name", "pay"],
    "customers": ["id", "name", "ssn", "joined_on", "prefs"],
    "orders": ["id", "customer_id", "note", "status"],
    "tickets": ["id", "body"],
}
COLUMNS = TABLE_COLUMNS | VIEW_COLUMNS
RELATIONS = [*[*TABLE_COLUMNS, "sales", "sales_to", "spenders"] * 2, *COLUMNS]


class Queries:
    def __init__(self, seed):
        self.pick = random.Random(seed).choice

    def text(self, scope):
        alias, table = self.pick(scope)
        column = f"{alias}.{self.pick(COLUMNS[table])}"
        forms = [f"{column}::text", f"upper({column}::text)", f"{alias}::text", f"to_jsonb({alias}.*)::text"]
        return self.pick([*forms, f"coalesce({column}::text, 'none')", f"{column}::text"])

    def condition(self, scope, depth=0):
        alias, text, number = self.pick(scope)[0], self.text(scope), self.pick([1, 2, 25, 26, 33, 301])
        forms = [
            lambda: f"{alias}.id = {number}",
            lambda: f"{alias}.id = {number} AND {text}::int > 0",
            lambda: f"{alias}.id = {number} AND 1 / (length({text}) - 1) > 0",
            lambda: f"{alias}.id > {number}",
            lambda: f"{text} LIKE 'CANARY%'",
            lambda: f"{text} < '3'",
            lambda: f"{text} IS NULL",
            lambda: f"length({text}) > 9",
        ]
        if (alias, "staff") in scope:
            searches = ["= 'known'", "IN ('known', 'unknown')", "= ANY ('{unknown}')", "<> 'known'", "> '8'"]
            forms += [
                lambda: f"{alias}.email {self.pick(searches)}",
                lambda: f"({alias}.email {self.pick(searches)} OR {alias}.id = {number})",
                lambda: f"{alias}.email = 'known' AND {text}::int > 0",
            ] * 2
        if depth < 2:
            inner = (f"s{depth}", self.pick(RELATIONS))
            forms += [
                lambda: f"({alias}.id < 30 OR {text} LIKE '%1')",
                lambda: (
                    f"{alias}.id IN (SELECT id FROM {inner[1]} {inner[0]} WHERE {self.condition([inner], depth + 1)})"
                ),
                lambda: f"EXISTS (SELECT FROM {inner[1]} {inner[0]} WHERE {self.text([inner])} = {text})",
            ]
        return self.pick(forms)()

    def statement(self):
        first, second = ("a", self.pick(RELATIONS)), ("b", self.pick(RELATIONS))
        one, both = [first], [first, second]
        join = f"{first[1]} a {self.pick(['', 'LEFT', 'RIGHT', 'FULL'])} JOIN {second[1]} b ON a.id = b.id"
        column = next(name for name in ("name", "note", "body", "id") if name in COLUMNS[first[1]])
        update = f"UPDATE {first[1]} a SET {column} = {self.pick([self.text(one), 'NULL', repr('x')])}"
        forms = [
            lambda: f"SELECT * FROM {first[1]} a WHERE {self.condition(one)} ORDER BY {self.text(one)}, id",
            lambda: f"SELECT {self.text(both)} FROM {join} WHERE {self.condition(both)} ORDER BY 1",
            lambda: f"SELECT {self.text(one)}, count(*) FROM {first[1]} a GROUP BY 1 ORDER BY 1",
            lambda: (
                f"SELECT {self.text(one)} FROM {first[1]} a UNION SELECT {self.text([second])} FROM {second[1]} b ORDER BY 1"
            ),
            lambda: f"WITH w AS (TABLE {first[1]}) SELECT max({self.text(one)}) FROM w a WHERE {self.condition(one)}",
            lambda: (
                f"COPY (SELECT rank() OVER (ORDER BY {self.text(one)}), id FROM {first[1]} a ORDER BY id) TO STDOUT"
            ),
            lambda: f"{update} WHERE a.id = 25 AND {self.condition(one)} RETURNING *, {self.text(one)}",
            lambda: (
                f"INSERT INTO staff AS a (id, email) VALUES (99, {self.pick(['known', 'unknown'])!r}) ON CONFLICT (email)"
                f" DO UPDATE SET name = {self.text([(self.pick(['a', 'excluded']), 'staff')])} RETURNING *"
            ),
            lambda: f"DELETE FROM orders a WHERE {self.condition([('a', 'orders')])}",
            lambda: (
                f"MERGE INTO orders o USING {first[1]} a ON o.id = a.id AND {self.condition([('o', 'orders'), first])}"
                " WHEN MATCHED THEN UPDATE SET note = 'x'"
            ),
            lambda: (
                f"WITH w AS (UPDATE orders o SET note = 'x' FROM {first[1]} a WHERE o.id = a.id AND {self.condition(one)}"
                " RETURNING o.id) INSERT INTO orders (id, customer_id) SELECT -1 - count(*), 7 FROM w RETURNING id"
            ),
            lambda: f"INSERT INTO scratch SELECT 1, min({self.text(one)}) FROM {first[1]} a RETURNING label",
        ]
        return self.pick(forms)()


def test_replies_do_not_depend_on_what_is_masked_or_filtered_out(start_gate, shop, new_shop):
    other = new_shop()
    shop.run(STAFF.format(3) + VIEWS)
    other.run(STAFF.format(7) + VIEWS)
    shop.run("UPDATE orders SET note = 'CANARY' || id WHERE customer_id NOT IN (7, 9); ANALYZE orders")
    other.run(OTHER_SECRETS, admin=True)
    gates = [start_gate(POLICY, upstream=database.url) for database in (shop, other)]
    plain, tenants = [gate.raw("a") for gate in gates], [gate.raw("tenant", OWN) for gate in gates]
    neighbours = [gate.raw("tenant", NEIGHBOURS) for gate in gates]
    queries, with_rows, with_errors, through_views = Queries(4), 0, 0, 0
    for number in range(QUERIES):
        sql, answers = queries.statement(), []
        by_claim = number % 4 > 1
        for neighbour in neighbours if by_claim else ():
            neighbour.query(f"BEGIN; {sql}; ROLLBACK")
            neighbour.query("ROLLBACK")
        for client in tenants if by_claim else plain:
            client.query("BEGIN")
            replies = repr(seen(client, sql, extended=number % 2, fields="CMDHPW"))
            answers.append(re.sub(r"ledger record \S+", "", replies))
            client.query("ROLLBACK")
        assert answers[0] == answers[1], sql
        with_rows += "kind='D'" in answers[0]
        with_errors += "('E', '22" in answers[0]
        through_views += "kind='D'" in answers[0] and any(f" {view} " in sql for view in VIEW_COLUMNS)
    assert through_views > QUERIES / 20
    assert with_rows > QUERIES / 5
    assert with_errors > QUERIES / 200
