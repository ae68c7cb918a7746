"""The fixtures that open report.html in a real browser."""

import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

from pytest_policyeval.reports.html.page import report_html
from pytest_policyeval.results.summary import RunSummary


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a run or a file. The test fails if the page logs anything or asks for anything but itself."""
    contexts, complaints = [], []

    def visit(source, address="", **options):
        if isinstance(source, RunSummary):
            (tmp_path / "report.html").write_text(report_html(source), encoding="utf-8")
            source = tmp_path / "report.html"
        contexts.append(browser.new_context(offline=True, **options))
        page = contexts[-1].new_page()
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", complaints.append)
        page.on("request", lambda sent: sent.url.startswith(("data:", source.as_uri())) or complaints.append(sent.url))
        page.goto(source.as_uri() + address)
        return page

    yield visit
    for context in contexts:
        context.close()
    assert complaints == []
