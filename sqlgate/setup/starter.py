"""A commented, read-only policy for a database as it is now."""

import re
from collections.abc import Iterator
from typing import Final

from sqlgate.catalog.model import Catalog, Relation
from sqlgate.policy import units
from sqlgate.policy.model import QUANTITIES, Budgets, Policy, Thresholds
from sqlgate.policy.names import NamePattern
from sqlgate.setup.survey import Survey, tables_of
from sqlgate.sql.grammar import quote_name

_CREDENTIAL: Final = re.compile(
    r"passw(or)?d|passphrase|secret(?!ar)|credential"
    r"|(api|access|private|signing|encryption|session|ssh)_?key|(recovery|backup)_code"
    r"|(access|refresh|auth|api)token|(\b|_)(token|pwd|pw_?hash|t?otp|jwt)s?(\b|_)"
)
_WORD_START: Final = re.compile(r"(?<=[a-z0-9])(?=[A-Z])")
_TRIGGER_TYPES: Final = ("trigger", "event_trigger")

_TEMPLATE: Final = """\
# sqlgate's policy. Whatever it does not allow is denied. A running gate takes up changes at once.
# Try a statement with `sqlgate check`, and print SQL for a matching role with `sqlgate grants`.

{upstream}
listen = "{listen}"

# One section for each agent. `sqlgate agent url NAME` mints its connection URL.
[agents.{agent}]
# Harmless built-in functions are always allowed. The database's own can read or change any table,
# so uncomment only those that you know.
functions = [
{functions}]

# Operations: select, insert, update, delete, truncate, create, alter, drop.
# A partitioned table covers its partitions. A view shows all that it selects.
[agents.{agent}.tables]
{tables}
# Changes that cascades, triggers and functions may make though the agent may not ask for them.
[agents.{agent}.side_effects]
# audit_log = ["insert"]

# Columns to hide in a table that is otherwise readable: redact, null, hash, partial or deny.
[agents.{agent}.masks]
{masks}
# Secrets to blank out wherever they turn up in results, and what to do about text that reads as
# instructions to the agent: record, withhold or read_only. Best effort: masks are the guarantee.
[agents.{agent}.scan]
redact = ["card", "ssn", "api_key", "private_key"]
injection = "record"

# What is held for `sqlgate review`: a statement with a risk score above this, from 0 to 1,
# and changes that are over their threshold, up to this many rows.
[agents.{agent}.review]
risk = 0.8
# delete = 1_000

# Rows per transaction, cascades and triggers included; rows and bytes per result.
[agents.{agent}.thresholds]
{thresholds}
# The same per rolling window, over all of the agent's connections.
[agents.{agent}.budgets]
window = "{window}"
{budgets}"""


def starter_policy(upstream: str | None, agent: str, catalog: Catalog, survey: Survey) -> str:
    """Without `upstream`, the file leaves it to the environment."""
    tables = [table for table in tables_of(catalog) if not table.is_partition and table.oid not in survey.in_extensions]
    masks = [
        f'# {_string(_column_name(table, column))} = "deny"\n'
        for table in tables
        for column in filter(_looks_secret, table.column_names)
    ]
    return _TEMPLATE.format(
        upstream=f"upstream = {_string(upstream)}" if upstream else "# SQLGATE_UPSTREAM names the database.",
        listen=Policy.model_fields["listen"].default,
        agent=_key(agent),
        functions="".join(f"    # {_string(name)},\n" for name in _functions(catalog)),
        tables="".join(_table_line(table, catalog, survey) for table in tables),
        masks="".join(masks) or '# "customers.email" = "partial"\n',
        thresholds="".join(_limits(Thresholds())),
        window=units.format_duration(Budgets().window),
        budgets="".join(_limits(Budgets())),
    )


def _table_line(table: Relation, catalog: Catalog, survey: Survey) -> str:
    entry = f'{_key(_policy_name(table.schema, table.name))} = ["select"]'
    doubt = next(_doubts(table, catalog, survey), None)
    return f"# {entry}  # {doubt}\n" if doubt else f"{entry}\n"


def _doubts(table: Relation, catalog: Catalog, survey: Survey) -> Iterator[str]:
    if _looks_secret(table.name) or _looks_secret(table.schema):
        yield "its name suggests credentials"
    for column in filter(_looks_secret, table.column_names):
        yield f"the column {_string(column)} suggests credentials"
    for other in catalog.reachable(table, "source", "child")[1:]:
        if any(map(_looks_secret, (other.schema, other.name, *other.column_names))):
            yield f"it reads {_string(other.full_name)}, which may hold credentials"
    if "SELECT" not in survey.privileges.get(table.oid, ()) or not catalog.defined.schemas.get(table.schema):
        yield "the upstream role cannot read it"


def _looks_secret(name: str) -> bool:
    return bool(_CREDENTIAL.search(re.sub(r"\W", "_", _WORD_START.sub("_", name)).lower()))


def _functions(catalog: Catalog) -> list[str]:
    names = {
        _policy_name(function.schema, function.name)
        for function in catalog.defined.functions
        if not function.extension and catalog.types[function.returns].name not in _TRIGGER_TYPES
    }
    # A bare name would also allow the built-in of that name.
    built_in = {function.name for function in catalog.built_in.functions}
    return sorted(f"public.{name}" if name in built_in else name for name in names)


def _limits(limits: Thresholds) -> Iterator[str]:
    for quantity in QUANTITIES:
        amount = limits.limit(quantity)
        yield (f'bytes = "{units.format_size(amount)}"\n' if quantity == "bytes" else f"{quantity} = {amount:_}\n")


def _policy_name(schema: str, name: str) -> str:
    return str(NamePattern.parse(quote_name(schema, name))).removeprefix("public.")


def _column_name(table: Relation, column: str) -> str:
    return f"{_policy_name(table.schema, table.name)}.{_policy_name('public', column)}"


def _key(text: str) -> str:
    return text if re.fullmatch(r"[A-Za-z0-9_-]+", text) else _string(text)


def _string(text: str) -> str:
    """A TOML string on one printable line, which is safe in a comment too."""
    if '"' in text and "'" not in text and text.isprintable():
        return f"'{text}'"
    return '"' + "".join(c if c.isprintable() and c not in '"\\' else f"\\U{ord(c):08X}" for c in text) + '"'
