"""Random schemas, and random transactions on them.

Every row has a `uid` that never changes, so a diff can tell an update from a delete and an insert.
The agent and all that it sets off keep to ids under OTHERS; the rest belong to the other writers.
"""

import contextlib
import threading

from support import raw

POLICY = """
[agents.a]
tables = { "*.*" = ["select", "insert", "update", "delete"] }
functions = ["*.work"]
thresholds = { insert = "unlimited", update = "unlimited", delete = "unlimited" }
budgets = { insert = "unlimited", update = "unlimited", delete = "unlimited" }
"""
OTHERS = 100_000
ACTIONS = [
    "CASCADE",
    "CASCADE",
    "CASCADE",
    "SET NULL",
    "SET DEFAULT",
    "NO ACTION DEFERRABLE INITIALLY DEFERRED",
]


class World:
    def __init__(self, schema, random):
        self.schema, self.random, self.pick = schema, random, random.choice
        self.kinds = {f"{schema}.t{n}": self.pick(["plain", "plain", "parted", "parent"]) for n in range(4)}
        self.tables = list(self.kinds)
        self.targets = list(self.tables)
        self.definition = [f"CREATE SCHEMA {schema}", f"CREATE SEQUENCE {schema}.uids START 1000"]
        for table in self.tables:
            self.definition += self._table(table)
        for number in range(random.randint(1, 6)):
            self.definition += self.pick([self._trigger] * 4 + [self._rule, self._view])(f"x{number}")
        self.definition.append(self._function("work", "int", f"{self._effect('1')}; RETURN 1"))

    def _table(self, table):
        kind, earlier = self.kinds[table], self.tables[: self.tables.index(table) + 1]
        split = " PARTITION BY RANGE (id)" * (kind == "parted")
        yield (
            f"CREATE TABLE {table} (id int PRIMARY KEY, ref int, v int DEFAULT 0,"
            f" uid bigint DEFAULT nextval('{self.schema}.uids')){split}"
        )
        if kind == "parted":
            yield f"CREATE TABLE {table}_a PARTITION OF {table} FOR VALUES FROM (0) TO (20)"
            yield f"CREATE TABLE {table}_b PARTITION OF {table} DEFAULT"
            self.targets.append(f"{table}_a")
        elif kind == "parent":
            yield f"CREATE TABLE {table}_child () INHERITS ({table})"
            yield f"INSERT INTO {table}_child (id) SELECT generate_series(1, 30, 3)"
        yield f"INSERT INTO {table} (id, ref) SELECT n, nullif(n / 2, 0) FROM generate_series(1, 30) n"
        if self.random.random() < 0.7:
            yield (
                f"ALTER TABLE {table} ADD FOREIGN KEY (ref) REFERENCES {self.pick(earlier)}"
                f" ON UPDATE {self.pick(ACTIONS[:-1])} ON DELETE {self.pick(ACTIONS)}"
            )

    def _function(self, name, returns, body):
        head = f"CREATE FUNCTION {self.schema}.{name}() RETURNS {returns} LANGUAGE plpgsql"
        return f"{head} AS $$ BEGIN {body}; END $$"

    def _new_row(self, table):
        return f"INSERT INTO {table} (id) VALUES (nextval('{self.schema}.uids'))"

    def _effect(self, key):
        table = self.pick(self.tables)
        rows = f"id = ({key} + {self.random.randrange(9)}) % 40"
        one = self.pick(
            [
                self._new_row(table),
                f"UPDATE {table} SET v = v + 1 WHERE {rows}",
                f"DELETE FROM {table} WHERE {rows}",
            ]
        )
        undone = f"BEGIN {one}; RAISE division_by_zero; EXCEPTION WHEN division_by_zero THEN END"
        return self.pick([one, one, one, undone, f"DELETE FROM {table} WHERE {rows}; {self._new_row(table)}"])

    def _trigger(self, name):
        table, event = self.pick(self.tables), self.pick(["INSERT", "UPDATE", "DELETE", "INSERT OR DELETE"])
        effect, row = self._effect("coalesce(NEW.id, OLD.id, 1)"), "coalesce(NEW, OLD)"
        returned = self.pick([row, row, f"CASE WHEN coalesce(NEW.id, OLD.id) % 2 = 0 THEN {row} END"])
        # Deferred triggers all run at depth 1, so only a count of firings ends a cycle of them.
        fired = "concat(current_setting('world.fired', true), '.')"
        limited = f"IF length(set_config('world.fired', {fired}, true)) < 30 THEN {effect}; END IF"
        yield self._function(name, "trigger", f"{limited}; RETURN {returned}")
        deferred = f"CONSTRAINT TRIGGER {name} AFTER {event} ON {table} INITIALLY DEFERRED FOR EACH ROW"
        when = self.pick(["BEFORE", "AFTER"])
        immediate = f"TRIGGER {name} {when} {event} ON {table} FOR EACH {self.pick(['ROW', 'ROW', 'STATEMENT'])}"
        yield (
            f"CREATE {self.pick([deferred, immediate, immediate])}"
            f" WHEN (pg_trigger_depth() < {self.pick([1, 2])}) EXECUTE FUNCTION {self.schema}.{name}()"
        )

    def _rule(self, name):
        table, other = self.random.sample(self.tables, 2)
        action = f"UPDATE {other} SET v = v + 1 WHERE id = OLD.id"
        yield f"CREATE RULE {name} AS ON DELETE TO {table} DO {self.pick(['ALSO', 'INSTEAD'])} {action}"

    def _view(self, name):
        view = f"{self.schema}.{name}_view"
        self.targets.append(view)
        yield f"CREATE VIEW {view} AS SELECT * FROM {self.pick(self.tables)} WHERE v >= 0"
        if self.pick([True, False]):
            yield self._function(name, "trigger", f"{self._effect('OLD.id')}; RETURN OLD")
            yield (
                f"CREATE TRIGGER {name} INSTEAD OF UPDATE OR DELETE ON {view} FOR EACH ROW"
                f" EXECUTE FUNCTION {self.schema}.{name}()"
            )

    def _write(self):
        table, low = self.pick(self.targets), self.random.randint(1, 36)
        high = low + self.random.randrange(4)
        rows, insert = (
            f"id BETWEEN {low} AND {high}",
            f"INSERT INTO {table} (id) SELECT generate_series({low}, {high})",
        )
        return self.pick(
            [
                f"{insert} ON CONFLICT DO NOTHING",
                f"{insert} ON CONFLICT (id) DO UPDATE SET v = 1",
                f"INSERT INTO {table} (id) VALUES ({self.random.randrange(40, 999)})",
                f"UPDATE {table} SET v = v + 1 WHERE {rows}",
                f"UPDATE {table} SET id = id + {self.random.randrange(40, 900)} WHERE {rows}",
                f"DELETE FROM {table} WHERE {rows}",
            ]
        )

    def statement(self):
        low = self.random.randint(1, 36)
        merge = (
            f"MERGE INTO {self.pick(self.tables)} USING generate_series({low}, {low + 3}) n ON id = n"
            " WHEN MATCHED AND n % 2 = 0 THEN DELETE WHEN MATCHED THEN UPDATE SET v = 2"
            " WHEN NOT MATCHED THEN INSERT (id) VALUES (n)"
        )
        beside = f"WITH w AS ({self._write()}) {self.pick([self._write(), 'SELECT 1'])}"
        return self.pick([*[self._write()] * 6, merge, beside, f"SELECT {self.schema}.work()"])

    def transaction(self):
        statements = [self.statement() for _ in range(self.pick([1, 1, 2, 3]))]
        if self.random.random() < 0.5:
            return statements
        if self.random.random() < 0.5:
            end = self.pick(["ROLLBACK TO s", "ROLLBACK TO s", "RELEASE s", "SET CONSTRAINTS ALL IMMEDIATE"])
            at = self.random.randint(0, len(statements))
            statements[at:at] = ["SAVEPOINT s", self.statement(), end]
        return ["BEGIN", *statements, self.pick(["COMMIT"] * 7 + ["ROLLBACK"])]

    def rows_query(self):
        """Each of the agent's rows with its version, under the name that the ledger gives its table."""
        sources = {table: "ONLY " * (kind == "parent") + table for table, kind in self.kinds.items()}
        sources |= {f"{table}_child": f"{table}_child" for table, kind in self.kinds.items() if kind == "parent"}
        return " UNION ALL ".join(
            f"SELECT '{name}', uid, xmin::text, tableoid FROM {source} WHERE id < {OTHERS}"
            for name, source in sources.items()
        )


@contextlib.contextmanager
def other_writer(shop, world, counts):
    """Commits to the same tables, without setting off what would touch the agent's rows."""
    done = threading.Event()

    def write():
        with shop.connect(admin=True) as other:
            other.execute("SET session_replication_role = replica")
            while not done.wait(0.005):
                table = world.tables[counts["others' commits"] % len(world.tables)]
                other.execute(
                    f"DELETE FROM {table} WHERE id >= {OTHERS}; INSERT INTO {table} (id) VALUES ({OTHERS});"
                    f" UPDATE {table} SET v = 1 WHERE id = {OTHERS}"
                )
                counts["others' commits"] += 1

    thread = threading.Thread(target=write)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def send(client, statements, style):
    if style == "script":
        client.query("; ".join(statements))
    elif style == "pipeline":
        client.exchange(*map(raw.extended, statements), raw.SYNC)
    else:
        for sql in statements:
            client.query(sql)
    client.query("ROLLBACK")
