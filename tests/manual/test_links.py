"""Every link in the manual leads somewhere, and every page can be found."""

import re
import subprocess

import pytest

from tests.manual.pages import PAGES, ROOT, Page

BY_PATH = {page.path: page for page in PAGES}


def leads_somewhere(page, link):
    file, _, anchor = link.partition("#")
    path = (page.path.parent / file).resolve() if file else page.path
    return path.exists() and (not anchor or anchor in BY_PATH[path].anchors)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    assert [link for link in page.links if not leads_somewhere(page, link)] == []


def test_the_readme_links_to_every_page():
    linked = {link.partition("#")[0] for link in Page("README.md").links}
    assert [page.name for page in PAGES[1:] if page.name not in linked] == []


def test_every_page_that_the_code_names_exists():
    command = ["git", "grep", "--no-index", "--exclude-standard", "-Ih", "docs/", "--", ":!*.md"]
    lines = subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True).stdout
    named = set(re.findall(r"docs/[\w/-]+\.md", lines))
    assert len(named) > 5 and [name for name in named if not (ROOT / name).exists()] == []
