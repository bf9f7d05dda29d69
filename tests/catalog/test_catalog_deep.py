"""However long a chain the schema holds, following it takes no more stack."""

import inspect
import sys

import pytest
from click.testing import CliRunner

from sqlgate.admission.judge import Judge
from sqlgate.admission.permissions import Permissions
from sqlgate.catalog import trigger_code
from sqlgate.catalog.reader import read_catalog
from sqlgate.cli.main import main
from sqlgate.policy.model import Agent, Policy
from sqlgate.setup.needs import Needs
from sqlgate.wire.conninfo import Upstream

DEPTH = 150


def chain(first, step, length=DEPTH):
    return ";".join([first, *(step.format(this=n + 1, last=n) for n in range(length))])


@pytest.fixture
def frames_left():
    """Postgres is slow to build chains of the thousands that would use up the real stack."""
    limit = sys.getrecursionlimit()
    yield lambda count: sys.setrecursionlimit(len(inspect.stack(0)) + count)
    sys.setrecursionlimit(limit)


def test_partitions_domains_and_views(shop, frames_left):
    shop.run(chain("CREATE DOMAIN d0 text", "CREATE DOMAIN d{this} d{last}"))
    by_id = "PARTITION BY LIST (id)"
    shop.run(
        chain(
            f"CREATE TABLE p0 (id int, ssn d{DEPTH}) {by_id}",
            f"CREATE TABLE p{{this}} PARTITION OF p{{last}} FOR VALUES IN (1) {by_id}",
        )
    )
    shop.run(chain("CREATE TABLE v0 (id int)", "CREATE VIEW v{this} WITH (security_invoker) AS TABLE v{last}"))
    catalog = read_catalog(Upstream.parse(shop.url))
    rules = {"tables": {"p0": ["select"], f"v{DEPTH}": ["select"]}, "masks": {"p0.ssn": "redact"}}
    policy = Policy.model_validate({"upstream": shop.url, "agents": {"a": rules}})
    judge = Judge(Permissions(Agent.model_validate(rules), catalog), "public")
    frames_left(DEPTH - 20)
    assert not judge.admit(b"SELECT ssn FROM p%d" % DEPTH).refusal
    assert judge.permissions.guards[catalog.named(f"p{DEPTH}")[0].oid].kinds == {"ssn": "redact"}
    assert Needs(policy, catalog).relations[catalog.named("v0")[0].oid] == {"SELECT"}


def test_init_follows_a_value_down_a_long_chain_of_calls(shop, tmp_path, frames_left):
    function = "CREATE FUNCTION f{this}(a text) RETURNS text LANGUAGE plpgsql AS 'BEGIN {body}; END'"
    first = "CREATE TABLE kept (x text);" + function.format(this=0, body="INSERT INTO kept VALUES (a)")
    shop.run(chain(first, function.replace("{body}", "RETURN f{last}(a)"), 600))
    shop.run(
        """CREATE FUNCTION g() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM f600(new.ssn); END';
        CREATE TRIGGER g AFTER INSERT ON customers FOR EACH ROW EXECUTE FUNCTION g()"""
    )
    frames_left(900)
    result = CliRunner().invoke(main, ["init", "--upstream", shop.url, "--config", str(tmp_path / "sqlgate.toml")])
    assert "Left out public.kept: it may be filled from public.customers.ssn" in result.output


def test_strings_within_strings(frames_left):
    body = "".join(f"EXECUTE $s{n}$ INSERT INTO t SELECT " for n in range(DEPTH))
    body += "".join(f" $s{n}$" for n in reversed(range(DEPTH)))
    frames_left(DEPTH - 20)
    assert trigger_code.statements(body)[0][:2] == ["execute", "insert"]
