"""This module refuses, before any episode is simulated, what would otherwise fail later in the run."""

from pathlib import Path

import pytest

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.plugin.options import Settings
from pytest_policyeval.run.planning import refuse_early_leaderboard

from .finish import prices_of, pytest_junit_path


def check_files(settings: Settings) -> None:
    """Check the prices and the leaderboard, which are not needed until the run ends."""
    prices_of(settings)
    leaderboard = settings.path("leaderboard")
    refuse_early_leaderboard(bool(settings.get("early_stop")), leaderboard is not None)
    if leaderboard is not None:
        from pytest_policyeval.reports.leaderboard.file import check_leaderboard

        check_leaderboard(leaderboard)


def check_ray(config: pytest.Config, address: str) -> None:
    """Check that Ray can be used, and that xdist is not used too."""
    from pytest_policyeval.plugin.ray.pool import check_address

    if config.getoption("numprocesses", None) or config.getoption("tx", None):
        raise PolicyEvalError(
            "--policy-ray and xdist's workers are two ways to spread the same batches. Leave one out; -n0 undoes an "
            "-n in addopts."
        )
    check_address(address)


def check_junit_path(config: pytest.Config, results: Path) -> None:
    """Check that pytest's JUnit file and that of the results folder are not the same."""
    if pytest_junit_path(config) == results.resolve() / "junit.xml":
        raise PolicyEvalError("--junitxml names the results folder's own junit.xml. Choose another path.")
