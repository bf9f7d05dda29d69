"""An approval of migration files by their text, before any agent has sent them."""

import time
from collections.abc import Sequence
from pathlib import Path

from sqlgate.admission.judge import Judge
from sqlgate.admission.permissions import Permissions
from sqlgate.admission.verdict import Effects
from sqlgate.catalog.reader import read_catalog
from sqlgate.errors import SqlgateError
from sqlgate.policy.model import Policy
from sqlgate.setup.migration_files import live_scales, read_scripts
from sqlgate.setup.preview import Foreseen, foresee
from sqlgate.setup.survey import read_search_path
from sqlgate.sql.shape import without_comments
from sqlgate.store.grants import Grant
from sqlgate.store.store import Store
from sqlgate.trust.migration_grants import MigrationRequest, Part, key_of
from sqlgate.trust.migration_words import concern_lines
from sqlgate.wire.conninfo import Upstream


def request_for_files(
    store: Store, policy: Policy, name: str, files: Sequence[Path], search_path: str | None, lasts: float
) -> Grant:
    """A pending request, which covers every statement that writes."""
    if (agent := policy.agent(name)).migrations is None:
        raise SqlgateError(f"agents.{name} has no `migrations` in the policy")
    scripts = read_scripts(files, policy.max_statement_size)
    upstream = Upstream.parse(policy.upstream, policy.password_command)
    judge = Judge(Permissions(agent, read_catalog(upstream)), search_path or read_search_path(upstream))
    with live_scales(upstream) as scales:
        statements = list(foresee(judge, scripts, None, scales))
    for each in statements:
        if each.preview.verdict == "denied" and not each.preview.rule.endswith(".unknown"):
            sql = " ".join(each.preview.sql.split())[:80]
            raise SqlgateError(f"no approval can lift this: {each.preview.reason} (in {sql})")
    if not (writes := [each for each in statements if not each.effects or each.effects.migration]):
        raise SqlgateError("there is nothing to approve: no statement changes anything")
    request = MigrationRequest(
        [_part(each) for each in writes],
        [{"sql": without_comments(each.sql).decode(errors="replace").strip(), "parameters": []} for each in writes],
        len(writes),
        [*(("file", str(file)) for file in files), *concern_lines(c for each in writes for c in each.concerns)],
    )
    why = {"rule": "migration.file", "why": "a person asked to approve it ahead of time", "again": ""}
    about = request.about() | why | {"critical": True, "needs_totp": agent.review.totp}
    return store.grants.add(name, "pending", request.fingerprint, {}, about, time.time(), lasts)


def _part(statement: Foreseen) -> Part:
    sql, judge = statement.sql, statement.judge
    return Part.unrun(key_of(sql, judge, judge.search_path), sql, judge, statement.effects or Effects())
