"""A schema to migrate, a scratch schema, and the agents that may."""

import contextlib
import json
import re

import psycopg
import pytest

SETUP = """
CREATE SCHEMA vault; CREATE TABLE vault.secrets AS SELECT 'CANARY' AS token;
CREATE FUNCTION vault.leak() RETURNS text IMMUTABLE LANGUAGE plpgsql
    AS $$BEGIN RAISE '%', (SELECT token FROM vault.secrets); END$$;
CREATE SCHEMA facts; CREATE TABLE facts.rates (id int PRIMARY KEY, rate int); INSERT INTO facts.rates VALUES (1, 5);
CREATE SCHEMA guarded;
CREATE TABLE guarded.people (id int PRIMARY KEY, email text UNIQUE, name text);
INSERT INTO guarded.people VALUES (1, 'CANARY', 'Ann');
CREATE TABLE guarded.notes (id int PRIMARY KEY, tenant int, body text);
INSERT INTO guarded.notes VALUES (1, 1, 'mine'), (2, 2, 'CANARY');
CREATE TABLE guarded.accounts (id int PRIMARY KEY, label text, balance int);
INSERT INTO guarded.accounts VALUES (1, 'a', 5);
CREATE TABLE guarded.blocked AS SELECT 2 AS id;
CREATE VIEW guarded.shown AS SELECT token FROM vault.secrets WHERE NOT EXISTS (TABLE guarded.blocked);
CREATE FUNCTION guarded.first_shown() RETURNS text STABLE LANGUAGE sql AS 'TABLE guarded.shown';
"""
POLICY = """
[roles.migrator]
tables = { "app*.*" = ["select", "insert", "update", "delete"], "facts.rates" = ["select"] }
migrations = { schemas = ["app*", "guarded"], scratch = ["work*"], extensions = ["citext"], large_table = 2000 }
budgets = { insert = "unlimited", update = "unlimited", delete = "unlimited" }
timeouts.lock = "1m"

[roles.unhurried]
migrations.lock_wait = "10s"  # on a busy machine, the gate's own look at a view can take a while

[agents.polite]
roles = ["migrator"]

[agents.coder]
roles = ["migrator", "unhurried"]

[agents.reviewed]
roles = ["migrator", "unhurried"]
review = { insert = "unlimited", update = "unlimited", delete = "unlimited" }

[agents.replayed]
roles = ["migrator", "unhurried"]

[agents.patient]
roles = ["migrator", "unhurried"]
review.wait = "1m"

[agents.masked]
roles = ["migrator", "unhurried"]
tables = { "guarded.*" = ["select", "insert", "update"] }
masks = { "guarded.*.email" = "redact" }
row_filters = { "guarded.notes" = "tenant = 1" }
columns = { "guarded.accounts" = { insert = ["id", "label"], update = ["label"] } }

[agents.member]
roles = ["migrator", "unhurried"]
tables = { "guarded.notes" = ["select"], "guarded.shown" = ["select"] }
functions = ["guarded.first_shown"]
row_filters = { "guarded.notes" = "NOT EXISTS (SELECT FROM guarded.blocked WHERE blocked.id = tenant)" }

[agents.reader]
tables = { "app*.*" = ["select"] }
"""
_TABLES = """
CREATE TYPE status AS ENUM ('new');
CREATE TABLE plans (id serial PRIMARY KEY, price text DEFAULT 'none', seats int NOT NULL DEFAULT 1 CHECK (seats > 0));
INSERT INTO plans (price) SELECT 'price_' || g FROM generate_series(1, 300) g;
CREATE VIEW cheap AS SELECT id, price FROM plans;
CREATE TABLE applied (name text, at timestamptz);
"""
LARGE = "CREATE TABLE events AS SELECT g AS id, g AS v, 'x'::varchar(5) AS tag FROM generate_series(1, 3000) g"


class Site(contextlib.ExitStack):
    def __init__(self, gate, shop, number):
        super().__init__()
        self.gate, self.schema, self.scratch = gate, f"app{number}", f"work{number}"
        self._options = f"-c search_path={self.schema},public"
        self._shop, self.notices = shop, []
        self.owner = self.connect_directly()
        self.owner.execute(f"CREATE SCHEMA {self.schema}; CREATE SCHEMA {self.scratch}; {_TABLES}")
        self.callback(self.owner.execute, f"DROP SCHEMA {self.schema}, {self.scratch} CASCADE")
        self.agent = self.connect()

    def connect_directly(self):
        return self.enter_context(self._shop.connect(options=self._options))

    def connect(self, agent="coder"):
        connection = psycopg.connect(self.gate.url(agent), autocommit=True, options=self._options)
        connection.add_notice_handler(lambda notice: self.notices.append(notice.message_primary))
        self.callback(connection.close)
        return connection

    def value(self, sql):
        return self.owner.execute(sql).fetchone()[0]

    def columns(self, table):
        return [column.name for column in self.owner.execute(f"SELECT * FROM {table} LIMIT 0").description]

    def refused(self, work, agent=None):
        """The error that SQL, or a function of the connection, ends in."""
        agent = agent or self.agent
        with pytest.raises(psycopg.Error) as caught:
            work(agent) if callable(work) else agent.execute(work)
            pytest.fail(f"it was not refused: {work}")
        if agent.info.transaction_status != psycopg.pq.TransactionStatus.IDLE:
            agent.execute("ROLLBACK")
        assert "CANARY" not in f"{caught.value} {self.notices}"
        return caught.value

    def held(self, work, agent=None):
        """The request's id."""
        error = self.refused(work, agent)
        assert error.sqlstate == "55000", error
        return re.search(r"request (\w+)", str(error))[1]

    def approve(self, request):
        self.gate.output("review", "approve", request, "--approver", "ann")

    def request(self, request):
        return json.loads(self.gate.output("review", "show", request, "--json"))

    def lines(self, request):
        """What the reviewer is told, without the schema's name."""
        lines = self.request(request)["migration"]["lines"]
        return [f"{label}: {text}".replace(f"{self.schema}.", "") for label, text in lines]


def one_by_one(*statements):
    """As a tool sends a migration in a transaction, with a bookkeeping row that is never the same."""

    def run(connection):
        with connection.transaction():
            for sql in statements:
                connection.execute(sql)
            connection.execute("INSERT INTO applied VALUES ('1', %s)", [f"2027-01-01 10:00:{next(_seconds) % 60}"])

    return run


_seconds = iter(range(1_000_000))
