"""One allowlist of settings, for SET, RESET, SHOW, their function forms and startup parameters."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Final

from sqlgate.admission.builtins import SECRET_SETTINGS, any_of
from sqlgate.catalog.model import Catalog
from sqlgate.errors import Refusal
from sqlgate.policy.claims import named_by_setting
from sqlgate.policy.model import Agent
from sqlgate.sql.facts import Setting
from sqlgate.wire.encodings import codec_of

READ_ONLY_DEFAULT: Final = "default_transaction_read_only"
# The real one stays on. The agent's wish is kept here, where it rolls back and resets as the real one would.
WISHED_READ_ONLY: Final = "sqlgate.default_transaction_read_only"
REASON, CONTEXT, TOKEN, DRY_RUN = (f"sqlgate.{name}" for name in ("reason", "context", "token", "dry_run"))
FOR_THE_GATE: Final = {REASON: "", CONTEXT: "", TOKEN: "", DRY_RUN: "off"}
"""What an agent can tell the gate, with the defaults. The server keeps them, so they reset as others do."""
POLICY: Final = "sqlgate.policy"
"""The gate answers a SHOW of it, in the place of the server's answer to another."""
TIMEOUTS: Final = {
    "statement_timeout": "statement",
    "lock_timeout": "lock",
    "idle_in_transaction_session_timeout": "idle_in_transaction",
}
OWNERS_TIMEOUTS: Final = {"idle_session_timeout": 14, "transaction_timeout": 17}
"""The policy has no key for these, so the value that the owner gave the session is the limit. From which version."""
ASKED_AT_STARTUP: Final = "sqlgate.startup_"
LISTED_AT_STARTUP: Final = "sqlgate.listed_at_startup"
"""The names of the startup parameters that only the policy's `settings` allows."""

_HARMLESS: Final = any_of(r"""
    application_name client_min_messages search_path datestyle intervalstyle timezone timezone_abbreviations
    extra_float_digits bytea_output xmlbinary xmloption lc_(monetary|numeric|time) default_text_search_config
    quote_all_identifiers escape_string_warning array_nulls check_function_bodies row_security seed
    (default_)?transaction_(isolation|deferrable) default_tablespace default_table_access_method
    (statement|lock|transaction|idle_session|idle_in_transaction_session)_timeout tcp_\w+
    client_connection_check_interval synchronize_seqscans restrict_nonsystem_relation_kind default_with_oids
    enable_\w+ jit(_\w+)? geqo(_\w+)? \w+_cost plan_cache_mode constraint_exclusion cursor_tuple_fraction
    (from|join)_collapse_limit effective_cache_size max_parallel_workers_per_gather gin_fuzzy_search_limit
    (hnsw|ivfflat|pg_trgm)\.\w+ ssl_renegotiation_limit
""")
_MEMORY: Final = ("work_mem", "maintenance_work_mem")
_MAX_MEMORY_KB: Final = 256 << 10
_KILOBYTES: Final = {"": 1, "kB": 1, "MB": 1 << 10, "GB": 1 << 20}
_MILLISECONDS: Final = {"": 1, "us": 0.001, "ms": 1, "s": 1e3, "min": 6e4, "h": 3.6e6, "d": 8.64e7}
# Changing one of these would switch a gate off.
_NEVER: Final = re.compile(r"role|session_authorization|session_replication_role|track_counts|sqlgate\..*")


def boolean(text: str | None) -> bool | None:
    """As Postgres reads one: any unambiguous prefix will do."""
    text = (text or "").lower()
    for meaning, words in ((True, ("true", "yes", "on", "1")), (False, ("false", "no", "off", "0"))):
        if text not in ("", "o") and any(word.startswith(text) for word in words):
            return meaning
    return None


def _amount(text: str | None, units: dict[str, int] | dict[str, float]) -> float | None:
    found = re.fullmatch(r"\s*(0|[1-9]\d{0,11})(\.\d+)?\s*(\w*)\s*", text or "")
    return float(found[1] + (found[2] or "")) * units[found[3]] if found and found[3] in units else None


def clamped_timeout(asked: str | None, limit: float | None) -> int:
    """In milliseconds: the agent may tighten the policy's timeout, never loosen it. 0 is none."""
    wanted = round(_amount(asked, _MILLISECONDS) or 0)
    most = 0 if limit is None else max(1, round(limit * 1000))
    return min(wanted, most) if wanted and most else wanted or most


def _listed(agent: Agent, name: str) -> bool:
    return not (_NEVER.fullmatch(name) or name in agent.pinned_settings) and any(
        fnmatchcase(name, glob) for glob in agent.settings
    )


def listed_among(agent: Agent, names: Iterable[str]) -> list[str]:
    """Those that only the policy allows. The owner's code may read them, so they can change a statement's effect."""
    return [name for name in names if _listed(agent, name) and not anyone_may_set(name)]


def anyone_may_set(name: str) -> bool:
    return bool(_HARMLESS.fullmatch(name)) or name in (*FOR_THE_GATE, *_MEMORY, "client_encoding")


def sheds_role(setting: Setting) -> bool:
    """Whether it would leave a role that the upstream URL or the login role's defaults gave the session.

    Pools send these to clean up, so the caller turns one into a return to that role.
    """
    return setting[:2] == ("role", "none") or (setting.name == "session_authorization" and setting.resets)


def checked_at_startup(agent: Agent, asked: dict[str, str]) -> dict[str, str]:
    """The startup parameters to pass on. Raises Refusal for one that may not be set."""
    kept = {name: value for name, value in asked.items() if not sheds_role(Setting(name.lower(), value))}
    # Drivers send such settings as TimeZone unasked, so the pinned value wins without an error.
    kept = {name: value for name, value in kept.items() if not (name in agent.pinned_settings and anyone_may_set(name))}
    for name, value in kept.items():
        check_change(agent, Setting(name, value))
    # They would take the place of the owner's, so the session sets them once it has seen those.
    moved = {ASKED_AT_STARTUP * (name.lower() in OWNERS_TIMEOUTS) + name.lower(): value for name, value in kept.items()}
    if listed := listed_among(agent, map(str.lower, kept)):
        moved[LISTED_AT_STARTUP] = " ".join(listed)
    return {ASKED_AT_STARTUP + name: "0" for name in OWNERS_TIMEOUTS} | moved


def lifts_timeout(setting: Setting) -> bool:
    """Zero stops the transaction's timer at once, and setting the owner's value again would start it afresh."""
    return setting.name == "transaction_timeout" and not (setting.resets or clamped_timeout(setting.value, None))


def pinned(name: str) -> Refusal:
    message = f'permission denied to set "{name}": the policy pins it for this credential, so do without changing it'
    return Refusal("setting", message)


def check_change(agent: Agent, setting: Setting) -> None:
    """The two read-only settings pass only when turned on; the caller deals with SET turning them off."""
    name, value = setting.name, setting.value
    if name.lower() in agent.pinned_settings:
        raise pinned(name)
    if name in ("transaction_read_only", READ_ONLY_DEFAULT, "standard_conforming_strings"):
        if not (boolean(value) or (setting.resets and name != "transaction_read_only")):
            hint = "Use BEGIN READ WRITE or SET TRANSACTION." if "read_only" in name else "Use E'...' strings."
            raise Refusal("setting", f'setting "{name}" cannot be changed in this way', hint)
    elif name in FOR_THE_GATE:
        if name == DRY_RUN and not setting.resets and boolean(value) is None:
            raise Refusal("setting", f'parameter "{name}" requires a Boolean value', sqlstate="22023")
    elif name == "client_encoding":
        if not setting.resets and codec_of(value or "") is None:
            raise Refusal("setting", "this client encoding is not supported", "Use UTF8.", "0A000")
    elif setting.resets and not name.startswith("sqlgate."):
        pass
    elif name in _MEMORY and not _listed(agent, name):
        if value and not re.search(r"\d", value):
            raise Refusal("syntax", f'invalid value for parameter "{name}"', sqlstate="22023")
        if not 0 < (_amount(value, _KILOBYTES) or 0) <= _MAX_MEMORY_KB:
            raise Refusal("setting", f'setting "{name}" may be at most 256MB', "Give a smaller constant.")
    elif not (_HARMLESS.fullmatch(name) or _listed(agent, name)):
        raise Refusal("setting", f'permission denied to set "{name}"', "Do without changing this setting.")


def secret_pattern(catalog: Catalog) -> str:
    """Applications keep secrets in custom settings, and the server keeps some in its own."""
    configured = [name for name in catalog.defined.configured if "." in name and not _HARMLESS.fullmatch(name)]
    return "|".join([SECRET_SETTINGS, *(f"^{re.escape(name)}$" for name in configured)])


def check_read(agent: Agent, catalog: Catalog, name: str) -> None:
    is_own_claim = named_by_setting(agent.pinned_settings.get(name, ""))
    if re.search(secret_pattern(catalog), name) and not (is_own_claim or _listed(agent, name)):
        raise Refusal("setting", f'permission denied to read "{name}"', "Do without this setting.")
