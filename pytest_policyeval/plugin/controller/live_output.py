"""This module decides what the terminal shows while a run goes on: the progress bar, and the early verdict."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from pytest_policyeval.run.coordination.coordinator import Coordinator
    from pytest_policyeval.run.coordination.ledger import Ledger

    from .early_verdict import EarlyVerdict
    from .progress import ProgressBar


class LiveOutput:
    """This holds the progress bar and the early verdict. It shows nothing until one of them is started."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._bar: ProgressBar | None = None
        self._early_verdict: EarlyVerdict | None = None

    @property
    def has_printed_verdict(self) -> bool:
        """Whether the verdict stands, so that trouble from now on costs only recordings."""
        return self._early_verdict is not None and self._early_verdict.is_printed

    def start_progress_bar(self) -> None:
        """Show the bar from now on, if the terminal can. Only the first call counts."""
        from .progress import ProgressBar

        if self._bar is None and ProgressBar.fits(self._config):
            self._bar = ProgressBar(self._config)
            self._config.pluginmanager.register(self._bar)

    def start_early_verdict(
        self, session: pytest.Session, coordinator: Coordinator, reports: Sequence[pytest.TestReport], workers: int
    ) -> None:
        """Have the verdict printed once only recordings are left. Only the first call counts."""
        from .early_verdict import EarlyVerdict

        if self._early_verdict is None:
            self._early_verdict = EarlyVerdict(session, coordinator, reports, workers, self._clear_progress_bar)
            self._config.pluginmanager.register(self._early_verdict)

    def update(self, ledger: Ledger) -> None:
        """Show what a worker's message has changed."""
        if self._bar is not None and ledger.error is None:
            self._bar.draw(*ledger.progress())
        if self._early_verdict is not None:
            self._early_verdict.print_if_known()

    def _clear_progress_bar(self) -> None:
        if self._bar is not None:
            self._bar.clear()
