"""A reader can reach every page, and no link or mention of a page leads nowhere."""

import re

import pytest

from tests.docs.pages import DOCS, INDEX, PAGES, anchors, name_of, relative_links
from tests.support.jobs import ROOT

SOURCE_FOLDERS = ("benchmarks", "charts", "client", "crds", "examples", "operator", "tests", "worker_image")


def resolves(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_every_relative_link_and_anchor_resolves(page):
    assert [link for link in relative_links(page) if not resolves(link, page)] == []


def test_the_index_lists_every_page():
    listed = {(DOCS / link.partition("#")[0]).resolve() for link in relative_links(INDEX)}

    assert [name_of(page) for page in DOCS.rglob("*.md") if page != INDEX and page.resolve() not in listed] == []


def test_the_pages_that_the_source_mentions_exist():
    files = [*ROOT.iterdir(), *(file for folder in SOURCE_FOLDERS for file in (ROOT / folder).rglob("*"))]
    # What a release recorded names the pages of its own time.
    files = [file for file in files if "recorded" not in file.relative_to(ROOT).parts]
    texts = (file.read_text(errors="replace") for file in files if file.is_file() and file.suffix != ".pyc")
    mentioned = {path for text in texts for path in re.findall(r"(?<![\w/])docs/[\w/-]+\.md", text)}

    assert mentioned
    assert sorted(path for path in mentioned if not (ROOT / path).is_file()) == []
