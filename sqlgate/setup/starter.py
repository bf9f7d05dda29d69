"""A commented, read-only policy for a database as it is now."""

from collections.abc import Collection, Iterator
from typing import Final

from sqlgate.catalog.model import Catalog, Relation
from sqlgate.policy import units
from sqlgate.policy.model import QUANTITIES, Budgets, Policy, Thresholds
from sqlgate.setup.exposure import Exposure
from sqlgate.setup.spelling import column_name, policy_name, toml_comment, toml_key, toml_string

# About 64,000 tokens. Row limits do not bound a result: one json_agg can carry a whole table.
_RESULT_BYTES: Final = 256 << 10
_BUDGET_BYTES: Final = 16 << 20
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
# A partitioned table covers its partitions. A view takes the masks of its tables.
[agents.{agent}.tables]
{tables}
# Changes that cascades, triggers and functions may make though the agent may not ask for them.
[agents.{agent}.side_effects]
# audit_log = ["insert"]

# Tables with private columns list all that they have today, so a column that is added later stays closed.
[agents.{agent}.columns]
{columns}
# Columns to hide in a table that is otherwise readable: redact, null, hash, partial or deny.
[agents.{agent}.masks]
{masks}
# Secrets to blank out wherever they turn up in results, and what to do about text that reads as
# instructions to the agent: record, withhold or read_only. Best effort: masks are the guarantee.
[agents.{agent}.scan]
redact = ["card", "ssn", "api_key", "private_key"{email}]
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


def starter_policy(upstream: str | None, agent: str, catalog: Catalog, exposure: Exposure) -> str:
    """Without `upstream`, the file leaves it to the environment."""
    guarded = [table for table in exposure.tables if exposure.hidden(table) and table.oid not in exposure.left_out]
    # A table that is left out keeps its masks, for its views and for the day that it is let in.
    masks = [
        f'{toml_string(column_name(table, column))} = "{hidden.mask}"  # {toml_comment(hidden.reason)}\n'
        for table in exposure.tables
        for column, hidden in exposure.hidden(table).items()
        if table.kind not in "vm" or table.oid not in exposure.left_out
    ]
    return _TEMPLATE.format(
        upstream=upstream_line(upstream),
        listen=Policy.model_fields["listen"].default,
        agent=toml_key(agent),
        functions=function_lines(catalog),
        tables="".join(_table_line(table, exposure) for table in exposure.tables) + _metadata_lines(exposure),
        columns="".join(map(_columns_line, guarded)),
        email=', "email"' * any("email" in suspect.kinds for suspect in exposure.mentioned),
        masks="".join(masks) or '# "customers.email" = "partial"\n',
        thresholds="".join(_limits(Thresholds(bytes=_RESULT_BYTES))),
        window=units.format_duration(Budgets().window),
        budgets="".join(_limits(Budgets(bytes=_BUDGET_BYTES))),
    )


def upstream_line(upstream: str | None) -> str:
    return f"upstream = {toml_string(upstream)}" if upstream else "# SQLGATE_UPSTREAM names the database."


def function_lines(catalog: Catalog, allowed: Collection[str] = ()) -> str:
    return "".join(f"    {'# ' * (name not in allowed)}{toml_string(name)},\n" for name in _functions(catalog))


def _table_line(table: Relation, exposure: Exposure) -> str:
    entry = f'{toml_key(policy_name(table.schema, table.name))} = ["select"]'
    doubt = exposure.left_out.get(table.oid)
    return f"# {entry}  # {toml_comment(doubt)}\n" if doubt else f"{entry}\n"


def _metadata_lines(exposure: Exposure) -> str:
    lines = "".join(_table_line(table, exposure) for table in exposure.metadata)
    return lines and f"# PostGIS's metadata, which GIS tools need. It lists only the tables above.\n{lines}"


def _columns_line(table: Relation) -> str:
    listed = ", ".join(toml_string(policy_name("public", name)) for name in table.column_names)
    return f"{toml_key(policy_name(table.schema, table.name))} = {{ select = [{listed}] }}\n"


def _functions(catalog: Catalog) -> list[str]:
    names = {
        policy_name(function.schema, function.name)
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
