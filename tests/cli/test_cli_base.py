import json
import os
import subprocess
import sys

import pytest
from click.testing import CliRunner

from sqlgate.cli.common import print_rows, printable
from sqlgate.cli.main import main


@pytest.fixture
def config(tmp_path):
    path = tmp_path / "other.toml"
    path.write_text('upstream = "dbname=shop"\n[agents.bot]\n')
    return str(path)


def test_help_imports_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "sqlgate", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "threshold" in result.stdout
    assert imported & {"click", "pydantic", "rich", "sqlglot", "psycopg"} == {"click"}


def test_version():
    assert CliRunner().invoke(main, "--version").stdout.startswith("sqlgate 0.")


@pytest.mark.parametrize("position", [0, 1, 2])
def test_config_goes_anywhere(config, position):
    words = ["threshold", "list"]
    words[position:position] = ["--config", config]
    assert "bot" in CliRunner().invoke(main, words).stdout


def test_errors_exit_2_with_control_characters_escaped(tmp_path):
    result = CliRunner().invoke(main, ["agent", "list", "--config", str(tmp_path / "\x1b[2J")])
    assert result.exit_code == 2
    assert "no policy file" in result.stderr
    assert r"\x1b[2J" in result.stderr


def test_an_os_error_exits_2(config, monkeypatch):
    def fail(_):
        raise PermissionError(13, "Permission denied", "some/file")

    monkeypatch.setattr("sqlgate.cli.limits.load", fail)
    result = CliRunner().invoke(main, ["threshold", "list", "--config", config])
    assert (result.exit_code, result.stderr) == (2, "Error: some/file: Permission denied\n")


def test_a_closed_pipe_is_quiet(config):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "sqlgate", "threshold", "list", "--config", config]
    result = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, b"")


def test_printable():
    assert printable("Zoë 注文\x1b\n\x9b\u202e") == r"Zoë 注文\x1b\n\x9b\u202e"


def test_rows_stay_text(capsys):
    row = {"sql": "[red]:smile:[/nope]\x1b[2J\n" + "x" * 200, "hidden": "\u202e"}
    print_rows([row], False, ["sql"])
    assert capsys.readouterr().out.splitlines() == ["SQL", printable(row["sql"])]
    print_rows([row], True)
    line = capsys.readouterr().out.strip()
    assert line.isprintable()
    assert json.loads(line) == row
