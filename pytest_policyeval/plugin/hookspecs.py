"""Hooks that other plugins and conftest files can implement."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from pytest_policyeval.policies.formats.checkpoint_file import CheckpointFile


@pytest.hookspec(firstresult=True)
def pytest_policyeval_load(file: CheckpointFile) -> Any:
    """Load a checkpoint format of your own: return the policy, or None for a file that is not yours.

    This is tried after the marker's `load` and before the built-in formats.
    """
