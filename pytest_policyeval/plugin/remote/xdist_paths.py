"""The controller uses these functions to work around how xdist treats paths for remote workers."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import pytest

from pytest_policyeval.base.errors import PolicyEvalError


def refuse_path_arguments(config: pytest.Config) -> None:
    """Refuse a path outside the folders that xdist copies, on which it would end in an internal error."""
    for argument in config.invocation_params.args:
        path = Path(_without_node_id(argument))
        if os.path.exists(path) and _copied_folder_of(path, config) is None:
            raise PolicyEvalError(
                f"xdist cannot pass the path {argument} to a remote worker. Choose tests with "
                f"-o testpaths={path} or -k, and join a flag to its value with =."
            )


def enter_copy(config: pytest.Config, gateway: Any) -> None:
    """Move a remote worker into its copy of the folder in which pytest was started.

    xdist starts a worker above the folders that it copied, where the flags' relative paths would
    lead nowhere.

    Args:
        config: The controller's configuration.
        gateway: The execnet gateway to the worker.
    """
    # xdist has made any path arguments relative to where the worker is now, so it must stay there.
    if any(os.path.exists(_without_node_id(argument)) for argument in config.invocation_params.args):
        return
    start_folder = config.invocation_params.dir.resolve()
    copied_folder = _copied_folder_of(start_folder, config)
    if copied_folder is not None:
        target = start_folder.relative_to(copied_folder.parent).as_posix()
        gateway.remote_exec(f"import os; os.chdir({target!a})").waitclose()


def _copied_folder_of(path: Path, config: pytest.Config) -> Path | None:
    """Return the folder that holds a path, among those that xdist copies to each remote worker."""
    # Not every version of xdist has these two settings.
    folders = list(config.getoption("rsyncdir", []))
    with suppress(ValueError):
        folders += config.getini("rsyncdirs")
    for folder in folders:
        resolved = Path(folder).resolve()
        if path.is_relative_to(resolved):
            return resolved
    return None


def _without_node_id(argument: object) -> str:
    return str(argument).partition("::")[0]
