"""In an xdist worker on another machine: what it tells the controller, in the controller's paths."""

import os
from pathlib import Path
from typing import Any

import pytest

from pytest_policyeval.plugin.eval_tools.transport import with_tools_moved
from pytest_policyeval.plugin.keys import GATE
from pytest_policyeval.plugin.path_mapping import moved
from pytest_policyeval.schema.messages import Agree, Declare, Describe, Fail, Message

from .consistency import installed

# In the environment, because a socket server keeps that, and its imported modules, from one run to the next.
_SERVED = "POLICYEVAL_SERVED"


class RemotePathMapper:
    """A plugin."""

    def __init__(self, root: Path, controllers: str, run: str) -> None:
        self._root, self._move = root, (str(root), controllers)
        process, _, earlier = os.environ.get(_SERVED, "").partition(" ")
        self._used = process == str(os.getpid()) and earlier != run
        os.environ[_SERVED] = f"{os.getpid()} {run}"

    def translated(self, message: Message) -> list[Any]:
        """Before the plan, the controller is told what this machine has."""
        if not isinstance(message, Declare):
            return [moved(message, *self._move) if isinstance(message, Agree | Describe) else message]
        if self._used:
            return [Fail("it has served a run before, and would use the code that it imported then. Restart it.")]
        declared = Declare(with_tools_moved(message.plan, *self._move))
        return [moved(each, *self._move) for each in (installed(self._root), declared)]

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """A gate's message names the checkpoints."""
        if hasattr(report, GATE):
            setattr(report, GATE, [moved(part, *self._move) for part in getattr(report, GATE)])
