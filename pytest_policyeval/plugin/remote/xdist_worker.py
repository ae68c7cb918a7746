"""An xdist worker on another machine uses this module to put the controller's paths in its messages."""

import os
from pathlib import Path
from typing import Any

import pytest

from pytest_policyeval.base.path_mapping import moved
from pytest_policyeval.plugin.keys import GATE
from pytest_policyeval.run.eval_tools.transport import with_tools_moved
from pytest_policyeval.schema.messages import Agree, Declare, Describe, Fail, Message

from .consistency import installed

# This holds "PID RUN_ID". It is an environment variable because a socket server keeps its
# environment, like its imported modules, from one run to the next.
_LAST_RUN = "POLICYEVAL_SERVED"


class RemotePathMapper:
    """This pytest plugin replaces the worker's paths with the controller's in all that it sends.

    Args:
        root: pytest's rootdir on this machine.
        controller_root: pytest's rootdir on the controller.
        run_id: xdist's id of this run.
    """

    def __init__(self, root: Path, controller_root: str, run_id: str) -> None:
        self._root = root
        self._controller_root = controller_root
        last_pid, _, last_run_id = os.environ.get(_LAST_RUN, "").partition(" ")
        self._served_another_run = last_pid == str(os.getpid()) and last_run_id != run_id
        os.environ[_LAST_RUN] = f"{os.getpid()} {run_id}"

    def translated(self, message: Message) -> list[Any]:
        """Return the messages to send to the controller in place of this one."""
        if isinstance(message, Agree | Describe):
            return [self._for_controller(message)]
        if not isinstance(message, Declare):
            return [message]
        if self._served_another_run:
            reason = "it has served a run before, and would use the code that it imported then. Restart it."
            return [Fail(reason)]
        plan = with_tools_moved(message.plan, str(self._root), self._controller_root)
        # The controller checks this machine's files and libraries before it sees the plan.
        return [self._for_controller(installed(self._root)), self._for_controller(Declare(plan))]

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Translate a gate's result, whose message names the checkpoints."""
        if hasattr(report, GATE):
            parts = getattr(report, GATE)
            setattr(report, GATE, [self._for_controller(part) for part in parts])

    def _for_controller(self, value: Any) -> Any:
        return moved(value, str(self._root), self._controller_root)
