"""Notes the files and environment variables that code reads as it runs, and whether it leaves the process."""

import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from types import FrameType
from typing import Any

from pytest_policyeval.base.package import source_path
from pytest_policyeval.base.project_code import is_project_file

from .files import Signature, signature

# Results do not depend on the worker or on the test that asks for them.
PER_WORKER = re.compile("PYTEST_(XDIST_|CURRENT_TEST)")

_READS = ("open", "os.listdir", "os.scandir", "ctypes.dlopen")
_LEAVES = {
    **dict.fromkeys(("socket.connect", "socket.sendto"), "connects to a server"),
    **dict.fromkeys(("subprocess.Popen", "os.system", "os.posix_spawn", "os.fork"), "starts another process"),
    "sqlite3.connect": "opens a database",
}
_STDLIB = sysconfig.get_path("stdlib")
_OURS = source_path("pytest_policyeval")
_POLICIES = source_path("pytest_policyeval.policies")
_POLICY_SERVER = source_path("pytest_policyeval.policies.calling.openpi_client")
_TASK_OR_RULE = (source_path("pytest_policyeval.tasks"), source_path("pytest_policyeval.rollout.rules"))
# These look up source lines, libraries, scratch folders, stamps or the system's name.
_HARMLESS = (
    *(os.path.join(_STDLIB, name) for name in ("linecache.py", "platform.py", "tempfile.py", "ctypes/util.py")),
    *(os.path.join(_STDLIB, "importlib", "metadata"), "<frozen importlib._bootstrap", "<frozen zipimport"),
    source_path("pytest_policyeval.policies.loading.stamps"),
)

# An audit hook cannot be removed, so there is one for the process.
_active: "list[Watch]" = []


class Watch:
    def __init__(self, *, imports: bool = True) -> None:
        """`imports` is whether it counts what the project's modules read as they are imported."""
        self._imports = imports
        # The frames that lead to the watched block, which say nothing of who reads.
        self._outside: set[FrameType] = set()
        self._written: set[str] = set()
        #: Files and folders, in order, as they were when first read.
        self.read: dict[str, Signature] = {}
        self.variables: set[str] = set()
        #: How a policy, and how any other code, got answers from outside.
        self.policy_left: str | None = None
        self.task_left: str | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        _install()
        self._outside = {frame for frame, _ in traceback.walk_stack(sys._getframe())}
        _active.append(self)
        try:
            yield
        finally:
            _active.remove(self)
            self._outside = set()

    def _note(self, event: str, arguments: tuple[Any, ...], frame: FrameType | None) -> None:
        if event == "open" and arguments[2] & (os.O_TRUNC | os.O_EXCL) and not isinstance(arguments[0], int):
            # What the run makes itself is no input.
            self._written.add(_absolute(arguments[0]))
            return
        callers = []
        while frame is not None and frame not in self._outside:
            file = frame.f_code.co_filename
            if file.startswith(_HARMLESS):
                return
            # The innermost import. Code from eval or exec has no file.
            if frame.f_code.co_name == "<module>" and not file.startswith("<"):
                if not (self._imports and is_project_file(file)):
                    return
                break
            callers.append(file)
            frame = frame.f_back
        # A task may run a policy of its own.
        in_policy = any(file.startswith(_POLICIES) for file in callers) and not any(
            file.startswith(_TASK_OR_RULE) for file in callers
        )
        if in_policy and _POLICY_SERVER in callers and not any(map(is_project_file, callers)):
            # That side is not cached, and the other one need not suffer.
            return
        if event in _LEAVES:
            if in_policy:
                self.policy_left = _LEAVES[event]
            else:
                self.task_left = _LEAVES[event]
        elif event == "variable":
            # Not those that the progress line and pytest's asserts read.
            asker = next((file for file in callers if not _is_standard(file)), _OURS)
            if not (asker.startswith(_OURS) or "_pytest" in asker.split(os.sep) or PER_WORKER.match(arguments[0])):
                self.variables.add(arguments[0])
        elif not (isinstance(arguments[0], int) or (event == "open" and arguments[2] & os.O_WRONLY)):
            path = _absolute(arguments[0])
            if path not in self._written and is_project_file(path):
                self.read.setdefault(path, signature(path))


def _absolute(path: Any) -> str:
    """Not normalised, because `link/..` need not be where `link` is."""
    return os.path.join(os.getcwd(), os.fsdecode(path or ""))


def _is_standard(file: str) -> bool:
    return file.startswith(("<frozen", _STDLIB)) and "-packages" not in file


def _tell(event: str, arguments: tuple[Any, ...]) -> None:
    if _active and (event in _READS or event in _LEAVES or event == "variable"):
        frame = sys._getframe(1)
        for watch in _active[:]:
            # The call that is being watched reports its own bad arguments.
            with suppress(TypeError, ValueError, OSError):
                watch._note(event, arguments, frame.f_back if event == "variable" else frame)


@cache
def _install() -> None:
    sys.addaudithook(_tell)
    # Reading the environment raises no audit event, but every name passes through here.
    encode = os.environ.encodekey

    def noting(name: str) -> str:
        encoded = encode(name)
        _tell("variable", (name,))
        return encoded

    os.environ.encodekey = noting
