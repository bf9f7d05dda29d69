"""Replay and the shadow policy, on a migration that waits for a person."""

import json

from support import database
from support.gate import gate_starter
from support.migration_site import Site, one_by_one
from support.waiting import eventually

AGENT = """[agents.coder]
tables = {{ "app*.*" = ["select", "insert"] }}
migrations = {{ {schemas}, lock_wait = "10s" }}
"""
LIVE = AGENT.format(schemas='schemas = ["app*"], scratch = ["work*"]')
STRICTER = AGENT.format(schemas='schemas = ["app*", "work*"]')


def test_they_differ_from_the_gate_only_where_the_policy_does(postgres, tmp_path_factory, tmp_path):
    (stricter := tmp_path / "stricter.toml").write_text(STRICTER)
    with database.copy_of_shop(postgres) as shop, gate_starter(tmp_path_factory, shop) as start:
        gate = start(f"shadow_policy = {json.dumps(str(stricter))}\n{LIVE}")
        with Site(gate, shop, 1) as site:
            site.owner.execute("CREATE TABLE work1.junk ()")
            migrate = one_by_one(
                "DO $$BEGIN CREATE TYPE tier AS ENUM ('free'); END$$",
                "CREATE TABLE offers (tier tier)",
                "CREATE VIEW tiers AS TABLE offers",
                "SELECT count(*) FROM tiers",
            )
            site.approve(site.held(migrate))
            migrate(site.agent)
            site.agent.execute(drop := "DROP TABLE work1.junk")
        eventually(lambda: any(row["sql"] == drop for row in gate.ledger()))
        rows = gate.ledger()
        assert {row["sql"]: row["shadow"] for row in rows if row["shadow"]} == {drop: "migration.destructive"}
        assert [row["outcome"] for row in rows if "CREATE VIEW" in row["sql"]] == ["held", "committed"]
        assert "0 would differ, 0 cannot be known" in gate.result("replay", "--policy", gate.config).output
        assert "drop table work1.junk, and be held" in gate.result("replay", "--policy", stricter).output
        assert "The ledger verifies" in gate.output("ledger", "verify")
