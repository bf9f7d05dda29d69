"""A table for row filters and one for row security, each with the rows of several tenants."""

import psycopg
import pytest

ROLE = "tenant_role"
ODD_NAMES = ["it's", "x' OR true --", "back\\slash\\", "100% $1 :tenant", "Ærø 東京", "line\nbreak", '"7"', " 7"]
SCHEMA = f"""
CREATE TABLE docs (id int PRIMARY KEY, tenant text, title text);
INSERT INTO docs VALUES (1, '7', 'seven'), (2, '8', 'eight'), (3, '7', 'seven again');
CREATE VIEW titles AS SELECT title FROM docs;
CREATE TABLE notes (tenant text, body text);
INSERT INTO notes VALUES ('7', 'seven'), ('8', 'eight');
ALTER TABLE notes ENABLE ROW LEVEL SECURITY;
CREATE POLICY own ON notes USING (tenant = current_setting('app.tenant'));
GRANT ALL ON notes TO {ROLE};
CREATE FUNCTION wander() RETURNS int LANGUAGE sql
    AS $$SELECT length(set_config('app.tenant', '8', false) || set_config('role', 'none', false))$$;
"""


def create_schema(shop):
    if not shop.rows("SELECT FROM pg_roles WHERE rolname = %s", [ROLE]):
        shop.run(f"CREATE ROLE {ROLE} ROLE shop", admin=True)
    shop.run(SCHEMA)


def column(connection, sql, parameters=None):
    return [row[0] for row in connection.execute(sql, parameters)]


def refusal(connection, sql, parameters=None):
    with pytest.raises(psycopg.Error) as caught:
        connection.execute(sql, parameters)
    return caught.value
