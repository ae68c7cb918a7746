"""A log of the files and environment variables that code reads, and of its calls to other processes."""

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
from pytest_policyeval.policies.calling.server.event_loop import AUDIT_EVENT

from .files import Signature, signature

# These variables name the worker and the current test, on which results do not depend.
PER_WORKER = re.compile("PYTEST_(XDIST_|CURRENT_TEST)")

# The audit events that read a path.
_READ_EVENTS = ("open", "os.listdir", "os.scandir", "ctypes.dlopen")
# The audit events that get answers from outside the process, with the words for a message.
_EXTERNAL_EVENTS = {
    "socket.connect": "connects to a server",
    AUDIT_EVENT: "connects to a server",
    "socket.sendto": "connects to a server",
    "subprocess.Popen": "starts another process",
    "os.system": "starts another process",
    "os.posix_spawn": "starts another process",
    "os.fork": "starts another process",
    "sqlite3.connect": "opens a database",
}
# This module's own event, for a read of an environment variable.
_VARIABLE_EVENT = "variable"

_STDLIB = sysconfig.get_path("stdlib")
_THIS_PACKAGE = source_path("pytest_policyeval")
_POLICIES = source_path("pytest_policyeval.policies")
_POLICY_SERVER = source_path("pytest_policyeval.policies.calling.server")
_TASK_OR_RULE = (source_path("pytest_policyeval.tasks"), source_path("pytest_policyeval.rollout.rules"))
# These look up source lines, libraries, scratch folders, stamps or the system's name.
_HARMLESS = (
    os.path.join(_STDLIB, "linecache.py"),
    os.path.join(_STDLIB, "platform.py"),
    os.path.join(_STDLIB, "tempfile.py"),
    os.path.join(_STDLIB, "ctypes/util.py"),
    os.path.join(_STDLIB, "importlib", "metadata"),
    "<frozen importlib._bootstrap",
    "<frozen zipimport",
    source_path("pytest_policyeval.policies.loading.stamps"),
)

# An audit hook cannot be removed, so the process has one, which reports to these logs.
_active: "list[AccessLog]" = []


class AccessLog:
    """A log of what the code inside `watching()` accessed.

    Args:
        imports: Whether to log what the project's modules read as they are imported.

    Attributes:
        read: The files and folders that were read, in order, with their signatures at the time.
        variables: The environment variables that were read.
        policy_external_call: How a policy got answers from outside the process, if it did.
        task_external_call: How any other code did.
    """

    def __init__(self, *, imports: bool = True) -> None:
        self._imports = imports
        # The frames that lead to the watched block do not tell who is reading.
        self._outside: set[FrameType] = set()
        self._written: set[str] = set()
        self.read: dict[str, Signature] = {}
        self.variables: set[str] = set()
        self.policy_external_call: str | None = None
        self.task_external_call: str | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Log accesses for the duration of the block."""
        _install()
        self._outside = {frame for frame, _ in traceback.walk_stack(sys._getframe())}
        _active.append(self)
        try:
            yield
        finally:
            _active.remove(self)
            self._outside = set()

    def _log(self, event: str, arguments: tuple[Any, ...], frame: FrameType | None) -> None:
        if _creates_file(event, arguments):
            # A file that the run makes itself is not an input.
            self._written.add(_absolute(arguments[0]))
            return
        callers = self._callers(frame)
        if callers is None:
            return
        in_policy = _is_in_policy(callers)
        in_server_client = any(file.startswith(_POLICY_SERVER) for file in callers)
        if in_policy and in_server_client and not any(map(is_project_file, callers)):
            # A server's side is never cached, and that should not affect the other side.
            return
        if event in _EXTERNAL_EVENTS:
            if in_policy:
                self.policy_external_call = _EXTERNAL_EVENTS[event]
            else:
                self.task_external_call = _EXTERNAL_EVENTS[event]
        elif event == _VARIABLE_EVENT:
            if _is_input_variable(arguments[0], callers):
                self.variables.add(arguments[0])
        elif _reads_path(event, arguments):
            path = _absolute(arguments[0])
            if path not in self._written and is_project_file(path):
                self.read.setdefault(path, signature(path))

    def _callers(self, frame: FrameType | None) -> list[str] | None:
        """Return the files on the stack, innermost first, or None if the access is to be ignored.

        The list ends at the watched block, or at the innermost import.
        """
        callers: list[str] = []
        while frame is not None and frame not in self._outside:
            file = frame.f_code.co_filename
            if file.startswith(_HARMLESS):
                return None
            # Code from eval or exec is also called <module>, but has no file.
            is_import = frame.f_code.co_name == "<module>" and not file.startswith("<")
            if is_import:
                if self._imports and is_project_file(file):
                    return callers
                return None
            callers.append(file)
            frame = frame.f_back
        return callers


def _creates_file(event: str, arguments: tuple[Any, ...]) -> bool:
    if event != "open":
        return False
    path, flags = arguments[0], arguments[2]
    return bool(flags & (os.O_TRUNC | os.O_EXCL)) and not isinstance(path, int)


def _reads_path(event: str, arguments: tuple[Any, ...]) -> bool:
    """Return False for a file descriptor, and for a file that is opened only for writing."""
    if isinstance(arguments[0], int):
        return False
    return not (event == "open" and arguments[2] & os.O_WRONLY)


def _is_in_policy(callers: list[str]) -> bool:
    if not any(file.startswith(_POLICIES) for file in callers):
        return False
    # A task may run a policy of its own, which then counts as part of the task.
    return not any(file.startswith(_TASK_OR_RULE) for file in callers)


def _is_input_variable(name: str, callers: list[str]) -> bool:
    """Return False for the variables that this package's progress line and pytest's asserts read."""
    reader = next((file for file in callers if not _is_standard_library(file)), _THIS_PACKAGE)
    if reader.startswith(_THIS_PACKAGE) or "_pytest" in reader.split(os.sep):
        return False
    return not PER_WORKER.match(name)


def _absolute(path: Any) -> str:
    """Make a path absolute without normalising it, since `link/..` need not be where `link` is."""
    return os.path.join(os.getcwd(), os.fsdecode(path or ""))


def _is_standard_library(file: str) -> bool:
    return file.startswith(("<frozen", _STDLIB)) and "-packages" not in file


def _audit_hook(event: str, arguments: tuple[Any, ...]) -> None:
    if not _active:
        return
    frame: FrameType | None
    if event in _READ_EVENTS or event in _EXTERNAL_EVENTS:
        frame = sys._getframe(1)
    elif event == _VARIABLE_EVENT:
        # Skip the frame of the wrapper that `_install` puts into os.environ.
        frame = sys._getframe(1).f_back
    else:
        return
    for log in list(_active):
        # The call that is being watched reports its own bad arguments.
        with suppress(TypeError, ValueError, OSError):
            log._log(event, arguments, frame)


@cache
def _install() -> None:
    """Install the hooks, once for the process."""
    sys.addaudithook(_audit_hook)
    # Reading the environment raises no audit event, but every name passes through encodekey.
    encode = os.environ.encodekey

    def encode_and_log(name: str) -> str:
        encoded = encode(name)
        _audit_hook(_VARIABLE_EVENT, (name,))
        return encoded

    os.environ.encodekey = encode_and_log
