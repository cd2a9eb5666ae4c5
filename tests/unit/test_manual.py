"""The manual says what the code does."""

import re
from pathlib import Path

import pytest

from docs import generate

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", generate.PAGES, ids=lambda page: page.name)
def test_the_tables_that_come_from_the_code_are_current(page):
    assert generate.page(page) == page.read_text(), "run `make docs`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]+)#?([^)]*)\)", page.read_text()):
        target = page.parent / name
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_the_messages_under_troubleshooting_are_the_products():
    source = "".join(file.read_text() for file in ROOT.glob("raybootd/**/*.py"))
    rows = (ROOT / "docs/troubleshooting.md").read_text().partition("\n## ")[2]
    messages = re.findall(r"^\| [^|`]*`([^`]+)`", rows, re.MULTILINE)
    assert len(messages) > 20
    assert [message for message in messages if message not in source] == []
