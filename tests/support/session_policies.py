"""Policies for tests that are about the session and not about a verdict."""

UNLIMITED = ", ".join(f'{key} = "unlimited"' for key in ("insert", "update", "delete", "select", "bytes"))


def wide(agent="writer", operations='"select", "insert", "update", "delete"'):
    return f"""
[agents.{agent}]
tables = {{ "public.*" = [{operations}] }}
functions = ["pg_sleep", "pg_notify", "purge_tickets", "chatty"]
thresholds = {{ {UNLIMITED} }}
budgets = {{ {UNLIMITED} }}
"""


CHATTY = """
CREATE FUNCTION chatty(n integer) RETURNS integer STABLE LANGUAGE plpgsql AS $$
BEGIN RAISE NOTICE 'saw %', n; RETURN n; END $$
"""
