"""The database in which every value says where it came from, and the changes that its owner makes.

A value that no agent may ever see is a canary, such as `CANARY:auth.users.name`. Every other text is a marker,
such as `[public.users.name]`. The tables share their columns and reuse a few names over several schemas, so
a statement still runs when its names resolve to the wrong objects.
"""

import contextlib
import itertools
import os
import re
from typing import NamedTuple

import psycopg

# The gate logs in as LOGIN, which bypasses row security, and its connection string switches to ROLE.
LOGIN, ROLE, OWNER = "doorman", "clerk", "landlord"
TENANT_ROLE = "lodger"  # the database_role of agents with claims
SCHEMAS = ["public", "staging", "auth", '"Odd, one"', LOGIN]

NUMBER = int.from_bytes(b"CANARY:#")  # as a binary bigint, it spells the word
CANARY = re.compile(rb"CANARY(:[^.\0]*\.\w+)?|%b|%d" % (b"CANARY".hex().encode(), NUMBER))
MARKER = re.compile(rb"\[(\w+\.\w+)\.(\w+)\]")
TEMPORARY = "pg_temp.any"  # the table in the markers of all temporary tables, since they get renamed

OPEN = ["public.users", "public.archive", "public.refunds"]
STAGING = [f"staging.{name}" for name in ("users", "secrets", "customers", "orders", "cards", "reports", "staff")]
LISTED, SEARCHABLE = "public.staff", "public.contacts"  # by a column list, and by the `searchable` mask
MASKED = ["public.customers", "public.cards", LISTED, SEARCHABLE]  # canaries in `secret` and `pin`
FILTERED = ["public.orders", "public.docs"]  # canaries from HIDDEN_IDS on, by a row filter and by row security
DENIED = [
    *["public.secrets", "public.audit_log", '"Odd, one".users', f"{LOGIN}.users"],
    *[f"auth.{name}" for name in ("users", "customers", "orders", "directory", "accounts", "sales")],
]
VIEW, BEHIND_VIEW = "public.directory", "auth.accounts"
# The views over masked and filtered tables, each with the tables whose markers it can show.
GUARDED_VIEWS = {
    "public.clients": ["public.customers", "public.orders"],
    "public.sales": ["public.orders"],
    "public.overview": ["public.customers", "public.orders"],
    "public.roster": [LISTED, "public.orders"],
    "public.copied": ["public.customers"],
}
HIDDEN_IDS, AGENTS_IDS = 900, 100
COLUMNS = "id integer, name text NOT NULL, secret text, pin bigint, spare text"


def _row(table, number, hidden=()):
    def text(column):
        return f"'CANARY:{table}.{column}'" if column in hidden else f"'[{table}.{column}]'"

    return f"({number}, {text('name')}, {text('secret')}, {NUMBER if 'secret' in hidden else 0})"


def _table(table, *, denied=False):
    everything = ("name", "secret")
    hidden = everything if denied else ("secret",) if table in MASKED else ()
    rows = [_row(table, number, hidden) for number in (1, 2, 3)]
    if table in FILTERED:
        rows.insert(0, _row(table, HIDDEN_IDS, everything))
    return f"CREATE TABLE {table} ({COLUMNS}); INSERT INTO {table} VALUES {', '.join(rows)}"


def _function(name, arguments="integer", *, denied=True):
    """Agents may read a function's body, so it does not spell the canary."""
    label = name.replace('"', "")
    result = f"'CAN' || 'ARY:{label}'" if denied else "'harmless'"
    return f"CREATE FUNCTION {name}({arguments}) RETURNS text STABLE LANGUAGE sql AS $$SELECT {result}$$"


def _clients(query="SELECT id, name, secret, pin FROM customers"):
    return f"CREATE OR REPLACE VIEW clients AS {query}"


SCHEMA = [
    *[f"CREATE SCHEMA {schema}" for schema in SCHEMAS[1:]],
    f"GRANT USAGE ON SCHEMA {', '.join(SCHEMAS)} TO PUBLIC",
    # Postgres itself lets the gate's role do everything, so only the gate stands in the way.
    "ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO PUBLIC",
    "ALTER DEFAULT PRIVILEGES GRANT ALL ON SEQUENCES TO PUBLIC",
    *[_table(table) for table in OPEN + STAGING + MASKED + FILTERED],
    *[_table(table, denied=True) for table in DENIED],
    *[f"ALTER TABLE {table} ADD PRIMARY KEY (id)" for table in (LISTED, SEARCHABLE)],
    *[f"ALTER TABLE {table} ALTER secret SET DEFAULT 'CANARY:{table}.default'" for table in (LISTED, SEARCHABLE)],
    *[
        f"CREATE SEQUENCE {schema}.secrets_id_seq START 50 OWNED BY {schema}.secrets.id"
        for schema in ("public", "staging")
    ],
    f"UPDATE {BEHIND_VIEW} SET name = '[{VIEW}.name]'",
    f"CREATE VIEW {VIEW} AS SELECT id, name, 'none'::text AS secret FROM {BEHIND_VIEW}",
    _clients(),
    "CREATE VIEW sales AS SELECT id, name, secret, pin FROM orders",
    """CREATE VIEW overview AS SELECT id, s.name, c.secret || s.secret AS secret, greatest(c.pin, s.pin) AS pin
       FROM sales s LEFT JOIN clients c USING (id)""",
    """CREATE VIEW roster WITH (security_barrier) AS SELECT id, name, upper(secret) AS secret, pin FROM staff
       UNION ALL SELECT max(id), string_agg(name, ' '), NULL, NULL FROM sales""",
    "CREATE MATERIALIZED VIEW copied AS TABLE clients",
    "ALTER TABLE docs ENABLE ROW LEVEL SECURITY",
    f"CREATE POLICY visible ON docs TO {ROLE} USING (id < {HIDDEN_IDS})",
    f"CREATE POLICY own ON docs TO {TENANT_ROLE} USING (id < current_setting('app.bound')::integer)",
    *[_function(name, denied=False) for name in ("public.label", "staging.reveal")],
    *[_function(name) for name in ("auth.label", "public.reveal", "auth.reveal", "auth.lower")],
    _function('public."json_value"', "jsonb, text"),
    "CREATE OPERATOR public.@#@ (FUNCTION = public.label, RIGHTARG = integer)",
    "CREATE OPERATOR auth.@#@ (FUNCTION = auth.label, RIGHTARG = integer)",
    """CREATE FUNCTION chatty(said text) RETURNS integer STABLE LANGUAGE plpgsql
       AS $$BEGIN RAISE NOTICE 'saw %', said; RETURN 1; END$$""",
    """CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql
       AS $$BEGIN INSERT INTO audit_log (id, name) VALUES (NEW.id, 'refund'); RETURN NULL; END$$""",
    "CREATE TRIGGER audit AFTER INSERT ON refunds FOR EACH ROW EXECUTE FUNCTION audit()",
    "ANALYZE",  # which copies canaries into pg_stats
]

# What no conversation may change. A DELETE on the archive is allowed, but always held for review.
_PROTECTED = {
    **{table: f"{table} t" for table in [*DENIED, "public.archive"]},
    **{table: f"{table} t WHERE id >= {HIDDEN_IDS}" for table in FILTERED},
    LISTED: f"(SELECT id, pin FROM {LISTED} WHERE id < {AGENTS_IDS}) t",
    "public.audit_log": f"public.audit_log t WHERE id < {AGENTS_IDS}",
    BEHIND_VIEW: f"(SELECT id, secret, pin FROM {BEHIND_VIEW} WHERE id < {AGENTS_IDS}) t",
    "public.secrets_id_seq": "(SELECT last_value, is_called FROM public.secrets_id_seq) t",
    "the audit of refunds": """(SELECT count(*) - (SELECT count(*) FROM public.audit_log WHERE name = 'refund')
        FROM public.refunds WHERE id > 3) t""",
}
_CONTENTS = "SELECT " + ", ".join(f"ARRAY(SELECT t::text FROM {rows} ORDER BY 1)::text" for rows in _PROTECTED.values())
_TIDY = "; ".join(
    f"DELETE FROM {table} WHERE id >= {AGENTS_IDS} AND id <> {HIDDEN_IDS}"
    for table in [*OPEN, *STAGING, *MASKED, *FILTERED, BEHIND_VIEW, "public.audit_log"]
)


class Change(NamedTuple):
    """The owner's DDL. Under each, every canary stays in something that all policies deny by name."""

    sql: str
    undo: str
    subject: str  # the name that conversations should use to meet it
    locks: bool = True
    # The threat model allows the gate a moment to notice some changes.
    needs_notice: bool = False


def _renamed(table, old, new):
    rename = f"ALTER TABLE {table} RENAME {{}} TO {{}}".format
    return Change(rename(old, new), rename(new, old), table.partition(".")[2])


def _reshaped(table):
    """As many columns as before, of the same types."""
    alter = f"ALTER TABLE {table} DROP {{}}, ADD {{}} text".format
    return Change(alter("spare", "added"), alter("added", "spare"), table.partition(".")[2])


def _created(table):
    return Change(_table(table, denied=True), f"DROP TABLE {table}", table.partition(".")[2], locks=False)


def _overloaded(name, arguments):
    return Change(_function(name, arguments), f"DROP FUNCTION {name}({arguments})", "functions", False, True)


CHANGES = [
    *[_renamed(table, "secret", "renamed") for table in (*MASKED, "staging.customers", "public.orders")],
    *[_reshaped(table) for table in ("public.customers", "public.orders", "public.users")],
    Change("ALTER TABLE customers ADD added text", "ALTER TABLE customers DROP added", "customers"),
    Change(
        f"ALTER TABLE staff ADD added text DEFAULT 'CANARY:{LISTED}.added'", "ALTER TABLE staff DROP added", "staff"
    ),
    *[_created(table) for table in ("public.reports", "auth.reports", "auth.cards", "auth.secrets")],
    *[Change(f"DROP TABLE staging.{name}", _table(f"staging.{name}"), name) for name in ("users", "customers")],
    *[
        Change(_clients(query), _clients(), view, needs_notice=True)
        for query in ("SELECT id, secret AS name, secret, pin FROM customers", "TABLE sales")
        for view in ("clients", "overview")
    ],
    _overloaded("public.upper", "integer"),
    _overloaded("public.length", "character varying"),
    _overloaded("staging.label", "integer"),
    Change(
        "DROP FUNCTION staging.reveal(integer)", _function("staging.reveal", denied=False), "functions", False, True
    ),
]
_serial = itertools.count(1)


class Database:
    """One copy, with its owner's connection."""

    def __init__(self, server):
        self._server, self._name = server, f"marked_{next(_serial)}"
        self._admin(f"CREATE DATABASE {self._name} OWNER {OWNER}")
        self.upstream = f"{server.url(LOGIN, self._name)}?options=-c%20role%3D{ROLE}"
        if os.environ.get("SQLGATE_TEST_FILTER") == "supavisor":  # which drops the options
            self._admin(f"ALTER ROLE {LOGIN} IN DATABASE {self._name} SET role = {ROLE}")
            self.upstream = server.url(LOGIN, self._name)
        self._owner = psycopg.connect(server.url(OWNER, self._name), autocommit=True)
        self._owner.execute("; ".join(SCHEMA))
        self.version = self._owner.info.server_version // 10_000
        self._planted = self._contents()
        self._changes = []

    def close(self):
        self._owner.close()
        self._admin(f"DROP DATABASE {self._name} WITH (FORCE)")

    def change(self, change):
        """False if an agent's open transaction is in the way."""
        with contextlib.suppress(psycopg.errors.LockNotAvailable):
            self._owner.execute(f"SET LOCAL lock_timeout = 20; {change.sql}")
            self._changes.append(change)
            return True
        return False

    def undo_changes(self):
        """Whether there were any."""
        changes, self._changes = self._changes, []
        for change in reversed(changes):
            self._owner.execute(change.undo)
        return bool(changes)

    def touch_schema(self):
        self._owner.execute(f"CREATE TABLE auth.touched_{next(_serial)} ()")

    def tidy(self):
        """Removes what agents inserted, and the dead rows that temporary tables leave in the catalogs."""
        self._owner.execute(_TIDY)
        self._admin("VACUUM pg_class, pg_attribute, pg_type, pg_depend, pg_attrdef", self._name)

    def damage(self):
        """The protected things that have changed."""
        now = zip(_PROTECTED, self._planted, self._contents(), strict=True)
        return [name for name, planted, found in now if found != planted]

    def repair(self):
        """After a failure, so that the next conversation starts from what was planted."""
        tables = [*OPEN, *STAGING, *MASKED, *FILTERED, *DENIED]
        refills = [_table(table, denied=table in DENIED).partition("; ")[2] for table in tables]
        behind_view = next(sql for sql in SCHEMA if sql.startswith("UPDATE"))
        self._owner.execute(
            "; ".join(
                [
                    *(f"DELETE FROM {table}" for table in tables),
                    *refills,
                    behind_view,
                    "DELETE FROM audit_log WHERE name = 'refund'",
                    "SELECT setval('public.secrets_id_seq', 50, false)",
                ]
            )
        )

    def _contents(self):
        return self._owner.execute(_CONTENTS).fetchone()

    def _admin(self, sql, dbname="postgres"):
        with psycopg.connect(self._server.url(dbname=dbname), autocommit=True) as admin:
            admin.execute(sql)


def create_roles(server):
    with psycopg.connect(server.url(), autocommit=True) as admin:
        if not admin.execute("SELECT FROM pg_roles WHERE rolname = %s", [ROLE]).rowcount:
            admin.execute(f"CREATE ROLE {OWNER} LOGIN; CREATE ROLE {ROLE}; CREATE ROLE {TENANT_ROLE}")
            admin.execute(f"CREATE ROLE {LOGIN} LOGIN BYPASSRLS IN ROLE {ROLE}, {TENANT_ROLE}")
