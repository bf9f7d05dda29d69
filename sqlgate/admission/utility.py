"""Judges the statements that name no table: settings, notifications and COMMIT."""

from sqlgate.admission import settings
from sqlgate.admission.permissions import Permissions
from sqlgate.errors import Refusal
from sqlgate.sql import grammar
from sqlgate.sql.facts import Facts, Kind, Name
from sqlgate.sql.rewrite import Edit
from sqlgate.sql.shape import COMMENT_TOKENS


def may_listen(permissions: Permissions) -> bool:
    (notify,) = permissions.catalog.overloads(Name("pg_catalog", "pg_notify"), ())
    return permissions.names_function(notify)


def judge_utility(permissions: Permissions, sql: bytes, facts: Facts) -> list[Edit]:
    """Returns the edits that keep commits, the role and the read-only default in the gate's hands."""
    if facts.kind is Kind.COMMIT:
        # The server never holds a COMMIT of the agent's, so no slip can run one unjudged.
        return [Edit(0, len(sql), ["ROLLBACK AND CHAIN" if "chain" in facts.options else "ROLLBACK"])]
    if facts.kind in (Kind.NOTIFY, Kind.LISTEN):
        if not may_listen(permissions):
            hint = "The owner can allow both by listing pg_notify under `functions`."
            raise Refusal("statement", "permission denied for LISTEN and NOTIFY", hint)
    elif facts.kind is Kind.SHOW:
        name = (facts.target or "").lower()
        if name == settings.POLICY:
            return [Edit(0, len(sql), ["SHOW server_version"])]
        settings.check_read(permissions.agent, permissions.catalog, name)
        if name == settings.READ_ONLY_DEFAULT:
            return [Edit(0, len(sql), [f"SHOW {settings.WISHED_READ_ONLY}"])]
    elif "session" in facts.options and facts.read_only is not None:
        ends = [end for _, end, name in grammar.tokens(sql) if name not in {*COMMENT_TOKENS, "ASCII_59"}]
        return [Edit(ends[-1], ends[-1], [", READ ONLY"])]
    for setting in facts.settings:
        value = settings.boolean(setting.value)
        scope = "LOCAL" if "local" in facts.options else "SESSION"
        if settings.sheds_role(setting):
            return [Edit(0, len(sql), ["RESET role" if "reset" in facts.options else f"SET {scope} role TO DEFAULT"])]
        if settings.lifts_timeout(setting):  # as pg_dump does
            return [Edit(0, len(sql), [f"SET {scope} {setting.name} TO DEFAULT"])]
        if setting.name == settings.READ_ONLY_DEFAULT and (setting.resets or value is not None):
            wish = "DEFAULT" if setting.resets else "on" if value else "off"
            return [Edit(0, len(sql), [f"SET {scope} {settings.WISHED_READ_ONLY} TO {wish}"])]
        if setting.name == "transaction_read_only" and value is not None:
            facts.read_only = value
        else:
            settings.check_change(permissions.agent, setting)
    return []
