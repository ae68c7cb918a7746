"""This module declares the hooks that other plugins and conftest files can implement."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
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
