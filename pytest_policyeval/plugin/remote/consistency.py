"""This module checks that workers on other machines have the controller's files and libraries."""

import os
import platform
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.base.libraries import EPISODE_LIBRARIES, versions_of
from pytest_policyeval.policies.references.resolve import HASH, own_answer, path_sha256
from pytest_policyeval.schema.messages import Agree, Describe
from pytest_policyeval.schema.plan import RunPlan

from .project_modules import project_modules


class Installed(NamedTuple):
    """A remote worker sends this before it simulates, to say what its machine has.

    Attributes:
        versions: The version of Python, and of each library that can change an episode.
        code: The SHA-256 of each of the project's imported modules, by its path.
    """

    versions: Mapping[str, str]
    code: Mapping[str, str]


def installed(root: Path | None = None) -> Installed:
    """Describe this machine.

    Args:
        root: The folder whose imported modules are hashed. With None, no module is.
    """
    major, minor, _ = platform.python_version_tuple()
    versions = {"Python": f"{major}.{minor}", **versions_of(EPISODE_LIBRARIES)}

    code = {}
    if root is not None:
        for file in project_modules().values():
            if file.is_relative_to(root) and file.is_file():
                code[str(file)] = path_sha256(file)
    return Installed(versions, code)


class _SeenVersion(NamedTuple):
    """This is a library's version, and the machine that has it."""

    machine: str
    version: str


class ConsistencyCheck:
    """The check compares remote workers with the controller, whose setup the report describes."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._own_versions = installed().versions
        # The first version of each library that any worker reported.
        self._first_seen: dict[str, _SeenVersion] = {}
        # The controller's answer for each key of `Agree`, or None where it lacks the file.
        self._own_answers: dict[str, str | None] = {}

    def checked(self, worker: str, message: Any, plan: RunPlan | None) -> Any:
        """Check a remote worker's message, and return what to pass to the ledger, or None.

        Args:
            worker: The worker's name, for error messages.
            message: What the worker sent, with the controller's paths.
            plan: The run's plan, once it is known.

        Raises:
            PolicyEvalError: The worker has a different library or file.
        """
        with self._lock:
            if isinstance(message, Installed):
                for library, version in message.versions.items():
                    self._check_version(worker, library, version)
                for path, sha256 in message.code.items():
                    _check_file(worker, Path(path), sha256)
                return None
            if isinstance(message, Agree):
                return self._with_own_answer(message)
            if isinstance(message, Describe) and plan is not None:
                self._check_side_files(worker, message, plan)
            return message

    def _with_own_answer(self, message: Agree) -> Agree:
        """Replace the worker's proposal with the controller's, where the controller has one."""
        if message.key not in self._own_answers:
            self._own_answers[message.key] = own_answer(message.key)
        return Agree(message.key, self._own_answers[message.key] or message.proposal)

    def _check_version(self, worker: str, library: str, version: str) -> None:
        # A controller with torch+cpu may lead workers with torch+cu128. So a worker must match the
        # controller's release, and the other workers' full version.
        expected = self._first_seen.setdefault(library, _SeenVersion(worker, version))
        own_version = self._own_versions.get(library, version)
        if _release(own_version) != _release(version):
            expected = _SeenVersion("this machine", own_version)
        if version != expected.version:
            raise PolicyEvalError(
                f"{worker} has {library} {version}, but {expected.machine} has {expected.version}. "
                "Another version can give other episodes. Install the same one everywhere."
            )

    def _check_side_files(self, worker: str, message: Describe, plan: RunPlan) -> None:
        for evaluation in plan.evaluations:
            if evaluation.name != message.evaluation:
                continue
            for role, checkpoint in evaluation.checkpoints.items():
                path = self._find_checkpoint(checkpoint.reference, checkpoint.sha256)
                if path is None:
                    continue
                for name, sha256 in message.setup.policies[role].files.items():
                    _check_file(worker, path.parent / name, sha256)

    def _find_checkpoint(self, reference: str, sha256: str | None) -> Path | None:
        """Return the controller's path of a checkpoint, or None unless exactly one matches."""
        paths = []
        for key, answer in self._own_answers.items():
            if answer and answer == sha256:
                paths.append(Path(key.removeprefix(HASH)))
        # Copies of one checkpoint may have different files beside them, so the name decides.
        candidates = [path for path in paths if str(path).endswith(reference)] or paths
        if len(candidates) != 1:
            return None
        return candidates[0]


def _release(version: str) -> str:
    """Return a version without its local part, such as "+cpu"."""
    return version.partition("+")[0]


def _check_file(worker: str, path: Path, sha256: str) -> None:
    if os.access(path, os.R_OK) and path_sha256(path) != sha256:
        raise PolicyEvalError(
            f"{worker} has a different {path} than this machine. Copy the project there again.",
        )
