"""These tests check that the manual agrees with the results, and with the files that it points to."""

import re

import pytest
from support import ROOT, score_tables
from support.docs import PAGES


@pytest.mark.parametrize("page", score_tables.PAGES, ids=lambda page: page.name)
def test_the_published_scores_are_those_of_the_results(page):
    """Running `python tests/support/score_tables.py` writes them again."""
    text = page.read_text()
    assert score_tables.GENERATED.search(text)
    assert score_tables.regenerated(text) == text


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_test_files_that_a_page_names_exist(page):
    named = re.findall(r"(?<![\w/])tests/[\w/.-]*\w", page.read_text())
    assert [path for path in named if not (ROOT / path).exists()] == []


def test_the_readme_links_every_page():
    readme, *others = PAGES
    assert [page.name for page in others if f"(docs/{page.name})" not in readme.read_text()] == []
