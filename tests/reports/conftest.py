"""The fixture that opens report.html in a real browser."""

import pytest

from pytest_policyeval.reports.html.page import report_html
from pytest_policyeval.results.summary import RunSummary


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
        # Chromium's software renderer remarks on its own speed.
        page.on("console", lambda message: "GPU stall" in message.text or complaints.append(message.text))
        page.on("pageerror", complaints.append)
        page.on("request", lambda sent: sent.url.startswith(("data:", source.as_uri())) or complaints.append(sent.url))
        page.goto(source.as_uri() + address)
        return page

    yield visit
    for context in contexts:
        context.close()
    assert complaints == []
