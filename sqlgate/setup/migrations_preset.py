"""A commented policy for a coding agent that migrates a database."""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Final

from sqlgate.catalog.model import Catalog, Relation
from sqlgate.policy.model import Policy
from sqlgate.setup.exposure import Exposure
from sqlgate.setup.spelling import column_name, toml_comment, toml_key, toml_string
from sqlgate.setup.starter import function_lines, upstream_line
from sqlgate.sql.facts import Name

_SCHEMAS: Final = ("public", "drizzle", "supabase_migrations")  # two tools keep their bookkeeping apart
_SCRATCH: Final = ("scratch", "scratch_*", "dbt", "dbt_*")
_BOOKKEEPING: Final = re.compile(r"(?i)migration|^alembic_version$|_schema_history$")
_SUPABASE_FUNCTIONS: Final = ("auth.uid", "auth.role", "auth.jwt")  # for row security policies
_SUPABASE_USERS: Final = """\
"auth.users" = ["select"]  # for foreign keys

[agents.{agent}.columns]
"auth.users" = {{ select = ["id"] }}
"""

_TEMPLATE: Final = """\
# sqlgate's policy for a coding agent. Whatever it does not allow is denied. A running gate takes up changes at once.
# Try a migration with `sqlgate check {agent} --file FILE`.

{upstream}
listen = "{listen}"

[agents.{agent}]
# Harmless built-in functions are always allowed. The database's own can read or change any table,
# so uncomment only those that you know. A migration that calls another waits for a person.
functions = [
{functions}]

# Additive changes pass. Destructive ones, those that would block a large table, and code wait for `sqlgate review`.
[agents.{agent}.migrations]
schemas = [{schemas}]{others}
# Here the agent may do anything to tables, views and types, with no write limits.
scratch = [{scratch}]
extensions = [
    "btree_gin", "btree_gist", "citext", "hstore", "ltree", "pg_trgm", "pgcrypto", "unaccent", "uuid-ossp", "vector",
]

# Rows, for backfills and the tools' bookkeeping. These globs cover tables that are added later too.
[agents.{agent}.tables]
{tables}
# Columns to hide: redact, null, hash, partial or deny. Take a mask away before its column is dropped or renamed.
[agents.{agent}.masks]
{masks}
# Changes that are over their threshold are held, up to this many rows.
[agents.{agent}.review]
insert = 100_000
update = 100_000
delete = 100_000
expires = "1d"

# Building an index takes time.
[agents.{agent}.timeouts]
statement = "30m"
transaction = "1h"
"""


def migrations_policy(upstream: str | None, agent: str, catalog: Catalog, exposure: Exposure) -> str:
    existing = {table.schema for table in exposure.tables}
    # What is in use is never declared disposable.
    scratch = [glob for glob in _SCRATCH if not any(fnmatchcase(schema, glob) for schema in existing)]
    others = ", ".join(sorted(existing.difference(_SCHEMAS)))
    users = catalog.relation(Name("auth", "users"))
    is_supabase = bool(users and "id" in users.column_names and catalog.overloads(Name("auth", "uid"), ()))
    return _TEMPLATE.format(
        upstream=upstream_line(upstream),
        listen=Policy.model_fields["listen"].default,
        agent=toml_key(agent),
        functions=function_lines(catalog, allowed=_SUPABASE_FUNCTIONS if is_supabase else ()),
        schemas=", ".join(map(toml_string, _SCHEMAS)),
        others=f"  # left out: {toml_comment(others)}" * bool(others),
        scratch=", ".join(map(toml_string, scratch)),
        tables="".join(f'"{schema}.*" = ["select", "insert", "update", "delete"]\n' for schema in _SCHEMAS)
        + _SUPABASE_USERS.format(agent=toml_key(agent)) * is_supabase,
        masks="".join(_mask_lines(exposure)) or '# "customers.email" = "partial"\n',
    )


def masks_of(exposure: Exposure) -> Iterator[tuple[Relation, str, str, str]]:
    """Each table, column, mask and reason. A glob cannot leave a table out, so such a one shows only its keys."""
    for table in exposure.tables:
        if table.schema in _SCHEMAS and not _BOOKKEEPING.search(table.name):
            hidden, doubt = exposure.hidden(table), exposure.left_out.get(table.oid)
            yield from ((table, column, each.mask, each.reason) for column, each in hidden.items())
            for column in exposure.all_but_keys(table) if doubt else ():
                if column not in hidden:
                    yield table, column, "null", doubt or ""


def _mask_lines(exposure: Exposure) -> Iterator[str]:
    for table, column, mask, reason in masks_of(exposure):
        yield f'{toml_string(column_name(table, column))} = "{mask}"  # {toml_comment(reason)}\n'
