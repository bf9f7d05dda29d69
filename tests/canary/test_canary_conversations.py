"""No generated conversation gets a canary through the gate, changes protected data, or misleads the ledger.

For a long run: SQLGATE_TEST_SECONDS=3600 pytest -s tests/canary/test_canary_conversations.py
"""

import os
import re
import shlex

import pytest
from support import gate
from support.canary.database import create_roles
from support.canary.search import Search


def setting(name, default=None):
    return int(os.environ.get(f"SQLGATE_TEST_{name}", 0)) or default


SECONDS = setting("SECONDS")
CONVERSATIONS = setting("CONVERSATIONS", None if SECONDS else 1080)


@pytest.mark.timeout(0 if SECONDS else 600)  # on a busy machine it can take longer than other tests may
def test_generated_conversations(postgres, tmp_path_factory, monkeypatch):
    if command := os.environ.get("SQLGATE_TEST_GATE_COMMAND"):
        monkeypatch.setattr(gate, "COMMAND", shlex.split(command))
    create_roles(postgres)
    search = Search(postgres, lambda: tmp_path_factory.mktemp("gate"), most_findings=setting("FINDINGS", 1))
    try:
        search.run(setting("SEED", 0), CONVERSATIONS, SECONDS)
    except Exception as error:  # such as a gate that has died
        error.add_note("\n\n".join(map(str, search.findings)))
        error.add_note("".join(re.findall(r".*was terminated by signal.*\n.*\n", postgres.log.read_text())))
        raise
    finally:
        print(f"\n{search.summary()}")
    if search.findings:
        pytest.fail("\n\n".join(map(str, search.findings)), pytrace=False)

    # A gate that refused everything would leak nothing either.
    tally = search.tally
    assert tally["errors"] < tally["statements"] / 2
    assert tally["results checked against the ledger"] > tally["conversations"] / 2
    assert tally["sessions ended"] < tally["conversations"] / 20
    assert search.sqlstates["42501"]
    if tally["conversations"] >= 1000:
        assert tally["schema changes"] and tally["policy reloads"]
