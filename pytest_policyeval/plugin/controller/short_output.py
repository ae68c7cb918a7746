"""This module shortens pytest's own output in a run that ends with the overview."""

from __future__ import annotations

import re
from collections.abc import Callable, Generator, Iterable
from typing import TYPE_CHECKING, Any

import pytest

from pytest_policyeval.base.formatting import counted
from pytest_policyeval.plugin.keys import GATE, MESSAGE_ONLY, MISSED, REPLAY
from pytest_policyeval.run.gate_record import GateRecord

if TYPE_CHECKING:
    from pytest_policyeval.results.summary import RunSummary
    from pytest_policyeval.schema.plan import RunPlan

# With a letter each, 130 tasks of 100 episodes would fill 180 lines. Some letters stay, because a
# CI service may end a job that prints nothing for long.
_ITEMS_FOR_EACH_LETTER = 100
# This attribute of a report holds the letter that replaces its own. It is usually empty.
_LETTER = "policyeval_letter"


def _is_shortened(config: pytest.Config, evaluations: int) -> bool:
    from pytest_policyeval.reports.overview.sections import is_shortened

    return is_shortened(evaluations, verbose=config.get_verbosity() > 0)


class FewerLetters:
    """This plugin prints one progress letter for many items of the rules, if the run is large."""

    def __init__(self, config: pytest.Config, get_plan: Callable[[], RunPlan]) -> None:
        self._config = config
        # Under xdist, the plan may arrive after this plugin is made.
        self._get_plan = get_plan
        # These two describe the items since the last letter.
        self._items = 0
        self._any_missed = False

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not _only_shows_episodes(report):
            return
        if not _is_shortened(self._config, len(self._get_plan().evaluations)):
            return
        self._items += 1
        if hasattr(report, MISSED):
            self._any_missed = True
        setattr(report, _LETTER, self._take_letter(report))

    def _take_letter(self, report: pytest.TestReport) -> str:
        if self._items < _ITEMS_FOR_EACH_LETTER:
            return ""
        letter = "."
        if self._any_missed:
            letter = "m"
        elif report.skipped:
            letter = "s"
        self._items = 0
        self._any_missed = False
        return letter

    @pytest.hookimpl(wrapper=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> Generator[None, Any, Any]:
        status = yield
        if not hasattr(report, _LETTER):
            return status
        category, _, word = status
        return category, getattr(report, _LETTER), word


def _only_shows_episodes(report: pytest.TestReport) -> bool:
    """Return whether this is the outcome of a rule's item that neither failed nor replayed an episode."""
    if "success_rule" not in report.keywords or hasattr(report, REPLAY):
        return False
    return report.when == "call" and not report.failed


def shorten_failures(terminal: Any, run: RunSummary, reports: Iterable[pytest.TestReport]) -> None:
    """Keep the gates that the overview reports out of pytest's FAILURES section, and say how many they are.

    A gate that failed on its own `assert`, or on an error, needs its traceback. The first one from
    each line of code therefore stays. Every gate stays in pytest's short summary.
    """
    config = terminal.config
    if config.getoption("tbstyle") != "auto" or not _is_shortened(config, len(run.evaluations)):
        return
    if not terminal.hasopt("f"):
        # The short summary will not name them.
        return
    reported = {owner.name for owner in run.gated}
    places_shown = set()
    hidden = 0
    for report in reports:
        if not report.failed or report.when != "call" or not hasattr(report, GATE):
            continue
        if GateRecord(*getattr(report, GATE)).owner not in reported:
            continue
        if not hasattr(report, MESSAGE_ONLY):
            place = _place_of_error(report)
            if place not in places_shown:
                places_shown.add(place)
                continue
        # This is how pytest's debugger marks a failure that it has shown. There is no public way.
        vars(report)["_pdbshown"] = True
        hidden += 1
    if hidden:
        gates = counted(hidden, "failed gate")
        terminal.write_line(f"policyeval: no traceback is shown for {gates}. Add -v to see all.")


def _place_of_error(report: pytest.TestReport) -> str:
    """Return the file and line that raised with the error's type, or the test's id if they are not known."""
    crash = getattr(report.longrepr, "reprcrash", None)
    if crash is None:
        return report.nodeid
    # A plain assert's message starts with that word, and any other with the error's type.
    kind = re.split(r"[: ]", crash.message, maxsplit=1)[0]
    return f"{crash.path}:{crash.lineno}:{kind}"
