"""Two policies, wide and narrow, with the same three kinds of agent. Both deny every canary."""

import json

from support.canary.database import (
    FILTERED,
    GUARDED_VIEWS,
    HIDDEN_IDS,
    MASKED,
    OPEN,
    STAGING,
    TEMPORARY,
    TENANT_ROLE,
    VIEW,
)

# The gate takes other paths for an agent that cannot write, and for one with no masks or filters.
PROFILES = ["reader", "writer", "unmasked"]
ALIASES = 6  # agents of each profile, since one agent's refusals are throttled after 2,000
PROBE, PROBED_TABLE = "probe", "staging.reports"  # that agent can read the table only under the wide policy
CLAIMS = {"bound": HIDDEN_IDS}
"""Half of the agents are kept from the hidden rows by this claim alone, in a row filter and in row security."""

_REVOKED = ["staging.orders", "staging.cards", PROBED_TABLE]
_MASKED_WHEN_NARROW = "staging.customers", "secret"
_GUARDED = [*MASKED, "public.orders", *GUARDED_VIEWS]


def _tables(profile, narrow):
    tables = [*OPEN, *STAGING, *MASKED, *FILTERED, VIEW, *GUARDED_VIEWS]
    unlisted = _REVOKED * narrow + _GUARDED * (profile == "unmasked")
    return [table for table in tables if table not in unlisted]


def may_see(profile, narrow, table, column):
    """Whether a marker may reach the agent."""
    if narrow and profile != "unmasked" and (table, column) == _MASKED_WHEN_NARROW:
        return False
    return table == TEMPORARY or table in _tables(profile, narrow)


def _role(profile, narrow, by_claim):
    writes = [] if profile == "reader" else ["insert", "update", "delete"]
    tables = {table: ["select", *writes] for table in _tables(profile, narrow)}
    lines = [
        f"[roles.{_name(profile, by_claim)}]",
        'functions = ["label", "staging.reveal", "chatty"]',
        'timeouts = { lock = "20ms" }',  # the conversations of a turn can meet on a row
        "budgets = { "
        + ", ".join(f'{kind} = "unlimited"' for kind in ("select", "bytes", "insert", "update", "delete", "guesses"))
        + " }",
    ]
    if writes:
        tables["public.archive"] = ["select", "delete"]
        tables["pg_temp.*"] = ["select", *writes, "create", "alter", "drop"]
        # A DELETE with no WHERE scores at least 0.7.
        lines += ['side_effects = { audit_log = ["insert"] }', "review = { risk = 0.69 }"]
    if profile != "unmasked":
        listed = ["id", "name", "spare"]
        lines.append(f"columns.staff = {_inline({'select': listed, 'insert': listed, 'update': listed})}")
        masks = {
            "customers.secret": "hash" if narrow else "redact",
            "customers.pin": "null",
            "contacts.secret": "searchable",
            "contacts.pin": "searchable",
            "cards.secret": "deny",
            "cards.pin": "hash",
        } | ({".".join(_MASKED_WHEN_NARROW): "redact"} if narrow else {})
        bound = f":bound::integer - {int(narrow)}" if by_claim else HIDDEN_IDS - narrow
        lines += [f"masks = {_inline(masks)}", f'row_filters = {{ orders = "id < {bound}" }}']
    if by_claim:
        lines += ['claims = ["bound"]', f'database_role = "{TENANT_ROLE}"', 'settings = ["app.*"]']
        lines += ['pinned_settings = { "app.bound" = ":bound" }']
    return "\n".join([*lines, f"tables = {_inline(tables)}"])


def _inline(table):
    return "{ " + ", ".join(f'"{key}" = {json.dumps(value)}' for key, value in table.items()) + " }"


def _name(profile, by_claim):
    return profile + "_by_claim" * by_claim


def agents(profile, by_claim):
    return [f"{_name(profile, by_claim)}{number}" for number in range(ALIASES)]


def policy(narrow):
    kinds = [(profile, by_claim) for profile in PROFILES for by_claim in (False, True)]
    return "\n".join(
        [
            *(_role(profile, narrow, by_claim) for profile, by_claim in kinds),
            *(f'[agents.{agent}]\nroles = ["{_name(*kind)}"]' for kind in kinds for agent in agents(*kind)),
            f"[agents.{PROBE}]\ntables = {_inline({} if narrow else {PROBED_TABLE: ['select']})}\n",
        ]
    )
