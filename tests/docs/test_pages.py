"""The generated references are current, the links resolve, and every setting is documented."""

import re
import runpy

import pytest
from docs.examples import FENCED_BLOCK, PAGES, REPOSITORY

from buzzasr.training.config import Config

RENDERERS = runpy.run_path(str(REPOSITORY / "tools" / "make_references.py"))["RENDERERS"]
RELATIVE_LINK = re.compile(r"\]\((?!https?:)([^)\s]+)\)")


def read_prose(page):
    return FENCED_BLOCK.sub("", page.read_text("utf-8"))


def list_anchors(page):
    """Return the anchor that GitHub derives from each heading."""
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def is_valid_link(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in list_anchors(target))


@pytest.mark.parametrize("page", RENDERERS, ids=lambda page: page.name)
def test_a_generated_reference_is_current(page):
    assert page.read_text("utf-8") == RENDERERS[page](), "Run `python tools/make_references.py`."


@pytest.mark.parametrize("page", [*PAGES, REPOSITORY / "CHANGELOG.md"], ids=lambda page: page.name)
def test_every_relative_link_resolves(page):
    links = RELATIVE_LINK.findall(read_prose(page))
    assert [link for link in links if not is_valid_link(page, link)] == []


def test_the_readme_links_to_every_page():
    links = RELATIVE_LINK.findall(read_prose(REPOSITORY / "README.md"))
    assert [page.name for page in REPOSITORY.glob("docs/*.md") if f"docs/{page.name}" not in links] == []


def test_every_setting_is_documented():
    markdown = read_prose(REPOSITORY / "docs" / "settings.md")
    assert [name for name in Config.model_fields if f"`{name}`" not in markdown] == []
