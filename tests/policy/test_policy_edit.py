import itertools
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from sqlgate.errors import SqlgateError
from sqlgate.policy.edit import changing_limit
from sqlgate.policy.file import load
from sqlgate.policy.names import NamePattern

HEAD = 'upstream = "postgresql:///shop" # first\n\n'
TAIL = '\n# about other\n[agents.other]\ntables.orders = "select" # last\n'
STYLES = {
    "absent": '[agents.bot]\ntables = { orders = ["select"] }\n',
    "empty agent": "[agents.bot]\n",
    "only a subtable": '[agents.bot.tables]\norders = ["select"]\n',
    "before a subtable": '[agents.bot]\nfunctions = "f"\n[agents.bot.tables]\norders = ["select"]\n',
    "header": "[agents.bot.thresholds]\ndelete = 5 # why\ntables.orders = { delete = 2 }\n",
    "upper case": "[agents.bot.Thresholds]\nDELETE = 5 # why\ntables.ORDERS = { Delete = 2 }\n",
    "inline": "[agents.bot]\nthresholds = { delete = 5, tables = { orders = { delete = 2 } } } # why\n",
    "inline dotted": "[agents.bot]\nthresholds = { delete = 5, tables.orders = { delete = 2 } }\n",
    "inline agent": '[agents]\nbot = { functions = "f", thresholds = { delete = 5 } }\n',
    "dotted": "[agents.bot]\nthresholds.delete = 5\nfunctions = []\nthresholds.tables.orders.delete = 2\n",
    "dotted agent": 'agents.bot.functions = "f"\nagents.bot.thresholds.delete = 5\n',
    "dotted schema": "[agents.bot.thresholds]\ntables.public.orders = { delete = 2 }\n",
    "table header": "[agents.bot.thresholds.tables.orders]\ndelete = 2\n",
    "two spellings": '[agents.bot.thresholds.tables]\norders.delete = 2\n"public.orders" = { delete = 3 }\n',
    "out of order": "[agents.bot]\nfunctions = []\n[agents.z]\n[agents.bot.thresholds]\ndelete = 5\n",
}
TABLES = [None, *map(NamePattern.parse, ["orders", 'sales."Odd.Name"', "log_*"])]


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "sqlgate.toml"
    path.write_text(HEAD + STYLES["header"] + TAIL)
    return path


def change(path, key, value, table=None, agent="bot"):
    with changing_limit(path, agent, "thresholds", key, table, value):
        pass


def limits(path):
    thresholds = load(path).policy.agents["bot"].thresholds
    found = {(None, key): thresholds.limit(key) for key in ("delete", "update")}
    for (table, own), key in itertools.product(thresholds.tables.items(), ("delete", "update")):
        found[table, key] = own.limit(key)
    return {place: limit for place, limit in found.items() if limit is not None}


@pytest.mark.parametrize("style", STYLES)
def test_every_style_of_file_can_be_edited(path, style):
    original = HEAD + STYLES[style] + TAIL
    for table, key, values in itertools.product(TABLES, ["delete", "update"], [(77, None), (None,)]):
        path.write_text(original)
        expected = limits(path)
        for value in values:
            change(path, key, value, table)
            expected[table, key] = value or (None if table else 100)
            assert limits(path) == {place: limit for place, limit in expected.items() if limit}
            assert all(comment in path.read_text() for comment in ("# first", "# about other", "# last"))


@pytest.mark.parametrize("style", ["header", "inline", "inline dotted", "dotted", "upper case"])
def test_only_the_value_changes(path, style):
    original = "\ufeff" + (HEAD + STYLES[style] + TAIL).replace("\n", "\r\n")
    path.write_bytes(original.encode())
    change(path, "delete", 6)
    assert path.read_bytes() == original.replace("= 5", "= 6").encode()


def test_mode_and_symlink_are_kept(path, tmp_path):
    path.chmod(0o640)
    link = tmp_path / "link.toml"
    link.symlink_to(path)
    change(link, "delete", 6)
    assert link.is_symlink()
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    assert limits(path)[None, "delete"] == 6


def test_a_failure_leaves_the_file_and_no_litter(path):
    original = path.read_bytes()
    with pytest.raises(SqlgateError, match="negative"):
        change(path, "delete", -1)
    with pytest.raises(SqlgateError, match="did you mean 'bot'"):
        change(path, "delete", 1, agent="bots")
    with pytest.raises(KeyError), changing_limit(path, "bot", "thresholds", "delete", None, 9):
        raise KeyError
    assert path.read_bytes() == original
    assert list(path.parent.iterdir()) == [path]


def test_an_edit_that_would_change_more_is_refused(path, monkeypatch):
    original = path.read_bytes()
    monkeypatch.setattr("sqlgate.policy.edit._remove", lambda document, _: document.pop("agents"))
    with pytest.raises(SqlgateError, match="by hand"):
        change(path, "delete", None)
    assert path.read_bytes() == original


def test_concurrent_edits_are_all_kept(path):
    tables = [NamePattern.parse(f"t{n}") for n in range(8)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda table: change(path, "delete", 1, table), tables))
    assert {(table, "delete") for table in tables} <= limits(path).keys()
