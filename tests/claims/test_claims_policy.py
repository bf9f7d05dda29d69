"""What a policy may say about claims, and what of it reaches the ledger."""

from pathlib import Path

import pytest

from sqlgate.errors import SqlgateError
from sqlgate.policy import file
from sqlgate.policy.claims import named_in

SECRET = "a secret that is long enough to pass"


def loaded(rules):
    return file.parse(f'upstream = "postgresql://a@localhost/b"\n[agents.a]\n{rules}'.encode(), Path("sqlgate.toml"))


@pytest.mark.parametrize(
    ("condition", "names"),
    [
        ("tenant = :tenant", ["tenant"]),
        ("tenant=:tenant::int AND owner = :user", ["tenant", "user"]),
        ("id = ANY (ARRAY[:a, :orgId]) AND tags[1:n] = tags", ["a", "orgId"]),
        ("note = ' :a' AND \":b\" = $$:c$$ AND é = :d -- :e", ["d"]),
        ("tags[:n] = tags AND id::text = '1'", []),
    ],
)
def test_where_a_condition_names_a_claim(condition, names):
    assert named_in(condition) == names


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ('row_filters.docs = "tenant = :tenant"', r'docs uses :tenant.*claims = \["tenant"\]'),
        ('claims = "t"\nrow_filters.docs = "tenant <> \':t\'"', "write :t without quotes"),
        ('pinned_settings = { "app.t" = ":t" }', "uses :t, which is not listed"),
        ('claims = "t"\npinned_settings = { search_path = "tenant_:t" }', "must be the whole value"),
        ('pinned_settings = { role = "low" }', "use `database_role`"),
        ("pinned_settings = { default_transaction_read_only = false }", "cannot be pinned"),
        ('pinned_settings = { "app.*" = "1" }', "the name of one setting"),
        ('budgets.per = "t"', "budgets.per is not a listed claim"),
        ('claims = ["claims"]', "and not `claims`"),
        ('database_role = "none"', "cannot be the name of a role"),
        ('jwt.secret = "short"', "at least 32 bytes"),
        ('jwt.jwks_url = "http://keys.example/jwks"', "must begin with https://"),
        ('jwt.issuer = "me"', "exactly one of"),
    ],
)
def test_mistakes_are_named(rules, message):
    with pytest.raises(SqlgateError, match=message):
        loaded(rules)


def test_a_role_may_use_a_claim_that_its_agent_lists():
    rules = 'roles = "r"\nclaims = "t"\n[roles.r]\npinned_settings = { App.Tenant = ":t", app.level = 3, jit = false }'
    assert loaded(rules).policy.agents["a"].pinned_settings == {"app.tenant": ":t", "app.level": "3", "jit": "false"}


@pytest.mark.parametrize(
    "rules",
    [
        f'jwt = {{ secret = "{SECRET}", issuer = "me" }}',
        f'JWT.Secret = "{SECRET}"',
        f"[agents.b]\n[agents.a.jwt]\nsecret = '''{SECRET}'''\n# secret = \"{SECRET}\"",
        f'roles = "r"\n[roles.r]\njwt.secret = "{SECRET}"',
    ],
)
def test_the_recorded_policy_loads_and_has_no_secret(rules):
    policy = loaded(rules)
    assert policy.policy.agents["a"].jwt.secret == SECRET
    assert SECRET not in policy.text + repr(policy.policy)
    assert file.rules(policy.text.encode(), Path("recorded")).agents["a"].jwt


def test_nor_has_one_from_the_environment(monkeypatch):
    monkeypatch.setenv("SQLGATE_AGENTS", f'{{"a": {{"jwt": {{"secret": "{SECRET}"}}}}}}')
    policy = loaded("")
    assert policy.policy.agents["a"].jwt.secret == SECRET
    assert SECRET not in policy.text
