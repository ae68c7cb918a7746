"""The docs show what the examples hold, and name what exists."""

import re

import pytest
from doc_pages import EXAMPLES, PAGES
from harness import ROOT

import pytest_policyeval
from pytest_policyeval.plugin.options import OPTIONS


@pytest.mark.parametrize(("page", "example"), EXAMPLES)
def test_a_page_shows_an_example_as_it_is(page, example):
    assert (ROOT / "examples" / example).read_text() in (ROOT / page).read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


def test_the_reference_has_every_flag_and_public_name():
    reference = (ROOT / "docs/reference.md").read_text()
    assert [option.flag for option in OPTIONS.values() if f"`{option.flag}`" not in reference] == []
    assert [name for name in pytest_policyeval.__all__ if f"`{name}" not in reference] == []
    assert all(getattr(pytest_policyeval, name).__name__ == name for name in pytest_policyeval.__all__)
