"""The docs show what the examples hold, and the site that is built from them is whole."""

import re
import subprocess
import sys

import pytest
from doc_pages import EXAMPLES, PAGES
from harness import ROOT
from public_surface import PINNED

import pytest_policyeval
from pytest_policyeval.plugin.options import OPTIONS


@pytest.mark.parametrize(("page", "example"), EXAMPLES)
def test_a_page_shows_an_example_as_it_is(page, example):
    assert (ROOT / "examples" / example).read_text() in (ROOT / page).read_text()


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The built site. A link or an anchor that leads nowhere fails the build."""
    pytest.importorskip("mkdocs")
    folder = tmp_path_factory.mktemp("site")
    subprocess.run([sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", folder], cwd=ROOT, check=True)
    return folder


def test_the_reference_has_every_flag_and_setting(site):
    page = (site / "reference.html").read_text()
    promised = re.findall(r"^(?:pytest|ini) (\S+)$", PINNED.read_text(), re.MULTILINE)
    flags = [option.flag for option in OPTIONS.values()]
    assert len(promised) > len(flags)
    assert [name for name in (*promised, *flags) if not re.search(f"<td><code>{name}[=<]", page)] == []


def test_the_api_page_has_every_public_name(site):
    page = (site / "api.html").read_text()
    assert [name for name in pytest_policyeval.__all__ if f'id="pytest_policyeval.{name}"' not in page] == []
    assert all(
        getattr(pytest_policyeval, name).__name__.rpartition(".")[2] == name for name in pytest_policyeval.__all__
    )


def test_the_api_page_has_every_released_member(site):
    page = (site / "api.html").read_text()
    members = set(re.findall(r"^(?:CheckpointFile|Episode|Evaluation|MujocoTask)\.\w+", PINNED.read_text(), re.M))
    assert "Episode.check" in members
    for member in members:
        has_heading = f'id="pytest_policyeval.{member}"' in page
        is_in_a_table = f">{member.partition('.')[2]}</" in page
        assert has_heading or is_in_a_table, member


def test_the_site_loads_nothing_from_other_hosts(site):
    pages = list(site.rglob("*.html"))
    assert len(pages) > len(PAGES)
    for page in pages:
        text = page.read_text()
        assert re.findall(r'<(?:script|link|img|iframe)\b[^>]*(?:src|href)="(?:https?:)?//[^"]*', text) == [], page
        assert "default-src 'self'" in text, page
