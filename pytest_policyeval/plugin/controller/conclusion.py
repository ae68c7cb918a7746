"""How a run ended, and what the terminal says of it."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from pytest_policyeval.base.formatting import printable
from pytest_policyeval.reports.folder import PAGE

if TYPE_CHECKING:
    from pytest_policyeval.results.summary import RunSummary
    from pytest_policyeval.run.eval_tools.scoring import ScoreLine


@dataclass
class Conclusion:
    """A run's exit code, with its error or its summary."""

    code: int
    error: str | None = None
    run: RunSummary | None = None
    # The results folder, as it is shown.
    folder: str = ""
    replays: list[str] = field(default_factory=list)
    unfinished: list[str] = field(default_factory=list)
    # What the EvalTools and the leaderboard say, and how the finished hook failed.
    scores: list[ScoreLine] = field(default_factory=list)

    def show(self, terminal: Any) -> None:
        for text in self.replays:
            terminal.write_line(f"REPLAY {printable(text)}")
        if self.error is not None:
            terminal.write_sep("=", "policyeval: no valid result", red=True, bold=True)
            for line in f"ERROR: {self.error}".splitlines():
                terminal.write_line(printable(line), red=not line.startswith(" "))
            return
        if self.run is not None:
            _show_reports(self.run, terminal)
            if self.scores:
                terminal.write_line("")
            for text, failed in self.scores:
                terminal.write_line(printable(text), red=failed)
            terminal.write_line(f"\nReport: {printable(os.path.join(self.folder, PAGE))}")
        if self.unfinished:
            names = printable(", ".join(self.unfinished))
            terminal.write_line(f"Skipped or left unfinished, and not reported: {names}", yellow=True)


def _show_reports(run: RunSummary, terminal: Any) -> None:
    from pytest_policyeval.reports.terminal import run_sections

    width = terminal.config.get_terminal_writer().fullwidth
    for name, lines in run_sections(run, width, verbose=terminal.config.get_verbosity() > 0):
        terminal.write_sep("=", f"policyeval: {printable(name)}", bold=True)
        for text, style in lines:
            markup = {}
            if style:
                markup[style] = True
            terminal.write_line(text, **markup)
