"""The compose file's database and policy, without a container round them."""

import os
import subprocess
from pathlib import Path

from support.fleet_parts import outcome

DOCKER = Path(__file__).parents[2] / "docker"


def test_the_sample_policy_guards_the_sample_database(postgres, pg_bin, start_gate):
    script = [pg_bin / "psql", "-X", "-v", "ON_ERROR_STOP=1", "-f", DOCKER / "init.sql", postgres.url()]
    subprocess.run(script, env=os.environ | {"APP_PASSWORD": "it's odd"}, check=True, capture_output=True)
    upstream = f"postgresql://app@127.0.0.1:{postgres.port}/app"
    gate = start_gate((DOCKER / "policy/sqlgate.toml").read_text(), upstream=upstream)
    assistant = gate.connect("assistant")
    assert outcome(assistant, "DELETE FROM notes WHERE id > 0") == "54000"
    assert assistant.execute("SELECT count(*) FROM notes").fetchone() == (500,)
