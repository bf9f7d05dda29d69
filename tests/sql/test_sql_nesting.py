"""No nesting crashes or stalls sqlglot: past its bounds, the floor is the answer."""

import json
import subprocess
import sys

import pytest
from sqlglot.errors import ParseError
from support import nestings

from sqlgate.sql import grammar
from sqlgate.sql.outputs import Outputs
from sqlgate.sql.scopes import checked_scopes
from sqlgate.sql.sqlglot_tree import Unresolved
from sqlgate.sql.statements import facts_of


def test_every_kind_of_nesting_is_survived_and_its_column_found():
    # In another process, since an overflow of the C stack cannot be caught.
    done = subprocess.run([sys.executable, nestings.__file__], capture_output=True, text=True, timeout=600, check=False)
    assert done.returncode == 0, done.stdout[-300:] + done.stderr
    results = [json.loads(line) for line in done.stdout.splitlines()]
    assert len(results) == len(nestings.KINDS)
    for kind, depths in results:
        assert depths[0] == [True, True], kind
        assert all(found for found, _ in depths), kind


@pytest.mark.parametrize(
    ("sql", "error", "reason"),
    [
        ("SELECT " + "(" * 50 + "x" + ")" * 50, Unresolved, "too deep"),
        ("SELECT " + "NOT " * 400 + "x", Unresolved, "too deep"),
        ("SELECT " + "CASE WHEN t.end THEN " * 50 + "x" + " END" * 50, Unresolved, "too deep"),
        ("SELECT x" + ",x" * 6000, Unresolved, "too long"),
        ("SELECT x FROM t" + ", t" * 64, Unresolved, "too many FROM items"),
        ("SELECT " + "(SELECT 1 OFFSET " * 20 + "x" + ")" * 20, ParseError, "Maximum number"),
    ],
    ids=["brackets", "prefixes", "case", "tokens", "items", "backtracking"],
)
def test_each_bound_is_enforced(sql, error, reason):
    (statement,) = grammar.parse(sql.encode())
    with pytest.raises(error, match=reason):
        checked_scopes(sql.encode(), facts_of(statement["stmt"]))


def test_sqlglot_is_fully_loaded_before_the_first_statement():
    program = (
        "import sys, sqlgate.admission.judge, nestings; before = set(sys.modules);"
        "[nestings.reads_of(nestings.nested(kind, 1)) for kind in nestings.KINDS]; print(set(sys.modules) - before)"
    )
    folder = nestings.__file__.removesuffix("nestings.py")
    assert subprocess.check_output([sys.executable, "-c", program], cwd=folder, text=True) == "set()\n"


def test_stars_over_stars_list_each_column_once():
    sql = "SELECT 1 AS length"
    for _ in range(14):
        sql = f"SELECT *, *, *, * FROM ({sql}) s"
    facts = facts_of(grammar.parse(sql.encode())[0]["stmt"])
    assert Outputs(facts.aliases, {}).of(facts.aliases["s"][0]) == ["length"]
