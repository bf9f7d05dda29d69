"""The manual's links, its example policies and its generated reference."""

import re
from pathlib import Path

import pytest
from support.guides import ROOT

from sqlgate.policy.file import parse
from sqlgate.policy.reference import reference

MANUAL = sorted((ROOT / "docs").glob("*.md"))


def links(page):
    return re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.*)", re.sub(r"(?s)```.*?```", "", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_reference_is_current():
    assert (ROOT / "docs/policy-reference.md").read_text() == reference()


@pytest.mark.parametrize("page", ["README.md", "docs/policy.md", "docs/privacy.md", "docs/checks.md", "docs/trust.md"])
def test_an_example_policy_loads(page):
    example = re.search(r"```toml\n(.*?)```", (ROOT / page).read_text(), re.S)[1]
    upstream = "" if "upstream" in example else 'upstream = "postgresql://gate@localhost/shop"\n'
    assert parse((upstream + example).encode(), Path("sqlgate.toml")).policy.agents


@pytest.mark.parametrize("page", [*sorted(ROOT.glob("*.md")), *MANUAL], ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    targets = [(page.parent / name if name else page, anchor) for name, anchor in links(page)]
    assert [(to, at) for to, at in targets if not to.exists() or (at and at not in anchors(to))] == []


def test_the_index_lists_every_page():
    assert {page.name for page in MANUAL} - {name for name, _ in links(ROOT / "docs/README.md")} == {"README.md"}


def test_ci_runs_the_readmes_test_command():
    command = re.search(r"uv run pytest[^#\n]*", (ROOT / "README.md").read_text())[0].strip()
    assert f" {command}\n" in (ROOT / ".ci/run").read_text()
