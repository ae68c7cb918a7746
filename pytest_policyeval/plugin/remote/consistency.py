"""Workers on other machines: their paths differ from the controller's, and their files and libraries must not."""

import os
import platform
import threading
from collections.abc import Mapping
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.policies.references.resolve import HASH, own_answer, path_sha256
from pytest_policyeval.schema.messages import Agree, Describe
from pytest_policyeval.schema.plan import RunPlan

# What an episode passes through.
_LIBRARIES = (
    *("pytest-policyeval", "mujoco", "gymnasium", "numpy", "scipy", "torch", "mujoco-warp", "warp-lang"),
    *("onnxruntime", "stable-baselines3", "sb3-contrib", "lerobot"),
)


class Installed(NamedTuple):
    """From a worker, before it simulates."""

    versions: Mapping[str, str]
    # The project's modules that it has imported: path -> SHA-256.
    code: Mapping[str, str]


def installed(root: Path | None = None) -> Installed:
    versions = {"Python": ".".join(platform.python_version_tuple()[:2])}
    for library in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    if root is None:
        return Installed(versions, {})
    from pytest_policyeval.plugin.ray.job_spec import project_modules

    files = [file for file in project_modules().values() if file.is_relative_to(root) and file.is_file()]
    return Installed(versions, {str(file): path_sha256(file) for file in files})


class ConsistencyCheck:
    """The controller's own files and libraries. They are what the report describes, so workers are held to them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._ours = installed().versions
        self._builds: dict[str, tuple[str, str]] = {}
        self._answers: dict[str, str | None] = {}

    def checked(self, worker: str, message: Any, plan: RunPlan | None) -> Any:
        """What the ledger should hear of a remote worker's message, if anything."""
        with self._lock:
            if isinstance(message, Installed):
                self._check_versions(worker, message.versions)
                self._check_files(worker, {Path(path): sha256 for path, sha256 in message.code.items()})
                return None
            if isinstance(message, Agree):
                if message.key not in self._answers:
                    self._answers[message.key] = own_answer(message.key)
                return Agree(message.key, self._answers[message.key] or message.proposal)
            if isinstance(message, Describe) and plan is not None:
                self._check_side_files(worker, message, plan)
            return message

    def _check_versions(self, worker: str, versions: Mapping[str, str]) -> None:
        for library, version in versions.items():
            # A controller with torch+cpu may lead workers with torch+cu128, as long as these are all alike.
            first, build = self._builds.setdefault(library, (worker, version))
            ours = self._ours.get(library, version)
            if ours.partition("+")[0] != version.partition("+")[0]:
                first, build = "this machine", ours
            if build != version:
                raise PolicyEvalError(
                    f"{worker} has {library} {version}, but {first} has {build}. Another version can give other "
                    "episodes. Install the same one everywhere."
                )

    def _check_side_files(self, worker: str, described: Describe, plan: RunPlan) -> None:
        for each in (each for each in plan.evaluations if each.name == described.evaluation):
            for role, checkpoint in each.checkpoints.items():
                paths = [
                    Path(key.removeprefix(HASH)) for key, it in self._answers.items() if it and it == checkpoint.sha256
                ]
                # Copies of one checkpoint may have different files beside them.
                named = [path for path in paths if str(path).endswith(checkpoint.reference)] or paths
                if len(named) == 1:
                    files = described.setup.policies[role].files
                    self._check_files(worker, {named[0].parent / name: sha256 for name, sha256 in files.items()})

    def _check_files(self, worker: str, files: Mapping[Path, str]) -> None:
        for path, sha256 in files.items():
            if os.access(path, os.R_OK) and path_sha256(path) != sha256:
                raise PolicyEvalError(f"{worker} has another {path} than this machine. Copy the project there again.")


def copied_folders(config: pytest.Config) -> list[Path]:
    """Those that xdist copies into each remote worker's folder, in the versions that can."""
    roots = [*config.getoption("rsyncdir", [])]
    with suppress(ValueError):
        roots += config.getini("rsyncdirs")
    return [Path(root).resolve() for root in roots]


def refuse_path_arguments(config: pytest.Config) -> None:
    """xdist ends in an internal error on a path that is not within a folder that it copies."""
    for argument in map(str, config.invocation_params.args):
        path = Path(argument.partition("::")[0])
        if os.path.exists(path) and not any(map(path.is_relative_to, copied_folders(config))):
            raise PolicyEvalError(
                f"xdist cannot pass the path {argument} to a remote worker. Choose tests with -o testpaths={path} or "
                "-k, and join a flag to its value with =."
            )


def enter_copy(config: pytest.Config, gateway: Any) -> None:
    """xdist starts a worker above the folders that it copied, where the flags' relative paths would lead nowhere."""
    here = config.invocation_params.dir.resolve()
    # xdist has made these relative to where the worker is now.
    if any(os.path.exists(str(argument).partition("::")[0]) for argument in config.invocation_params.args):
        return
    if root := next((root for root in copied_folders(config) if here.is_relative_to(root)), None):
        folder = here.relative_to(root.parent).as_posix()
        gateway.remote_exec(f"import os; os.chdir({folder!a})").waitclose()
