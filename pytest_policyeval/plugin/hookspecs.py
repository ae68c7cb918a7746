"""This module declares the hooks that other plugins and conftest files can implement."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from pathlib import Path

    from pytest_policyeval.policies.formats.checkpoint_file import CheckpointFile


@pytest.hookspec(firstresult=True)
def pytest_policyeval_load(file: CheckpointFile) -> Any:
    """Load a checkpoint in a format of your own.

    This hook is tried after the marker's `load` and before the built-in formats.

    Args:
        file: The checkpoint to load.

    Returns:
        The policy, or None if the file is not in your format.
    """


@pytest.hookspec
def pytest_policyeval_finished(report: dict[str, Any], folder: Path) -> None:
    """Take the results of a run, as to log them in an experiment tracker.

    This hook is called once, in the process that you started, after the reports are written. A run with no valid
    result does not call it. An exception in it is shown, and does not change the verdict.

    Args:
        report: The content of report.json.
        folder: The results folder.
    """
