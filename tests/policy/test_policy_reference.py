import re
from pathlib import Path

import pytest

from sqlgate.policy.file import parse
from sqlgate.policy.reference import reference

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_reference_is_current():
    assert (ROOT / "docs/policy-reference.md").read_text() == reference()


@pytest.mark.parametrize("page", ["README.md", "docs/policy.md", "docs/privacy.md"])
def test_an_example_policy_loads(page):
    (example,) = re.findall(r"```toml\n(.*?)```", (ROOT / page).read_text(), re.S)
    upstream = "" if "upstream" in example else 'upstream = "postgresql://gate@localhost/shop"\n'
    assert parse((upstream + example).encode(), Path("sqlgate.toml")).policy.agents


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
