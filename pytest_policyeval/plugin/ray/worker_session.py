"""On a Ray worker: the user's pytest run again, in a copy of the project, running batches in place of tests.

Collecting there, and not pickling the job, is what gives a worker the same fixtures, conftest files, loader plugins
and rewritten asserts as a serial run.
"""

import os
import pickle
import queue
import re
import shutil
import signal
import sys
import threading
from collections.abc import Generator
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import pytest

from pytest_policyeval.base.path_mapping import moved
from pytest_policyeval.plugin.keys import ITEMS, RAY_SESSION
from pytest_policyeval.plugin.remote.consistency import installed
from pytest_policyeval.plugin.worker.context import ItemContext
from pytest_policyeval.plugin.worker.items import Items
from pytest_policyeval.policies.references.resolve import SHIPPED
from pytest_policyeval.run import connection
from pytest_policyeval.schema.messages import Agree, Declare, Describe, Fail, Run
from pytest_policyeval.schema.recordings import RecordingJob

from .actor import Fetch
from .job_spec import SessionSpec
from .pool import Idle

# Options that would have this run start workers, write or remove files outside the copy, or wait for a person.
_OFF: dict[str, Any] = {
    **dict.fromkeys(("numprocesses", "xmlpath", "basetemp", "htmlpath", "report_log", "pastebin", "debug")),
    **dict.fromkeys(("usepdb", "trace", "lf", "stepwise", "cacheclear", "distload", "looponfail"), False),
    "dist": "no",
    "tx": [],
}
# References stay as they were typed, and the cache must outlive the copy.
_UNMOVED = ("--policy", "--compare", "--policy-adversary", "--policy-cache")


class WorkerSession:
    """A plugin that takes over the loop of tests, and talks to its actor over `line`."""

    def __init__(self, line: Connection, copy: str, stand_ins: set[str]) -> None:
        self.__name__ = RAY_SESSION
        self.connection = connection.Connection(self._send)
        self._line, self._copy, self._stand_ins = line, copy, stand_ins
        self._sending, self._fetching = threading.Lock(), threading.Lock()
        self._fetched: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._work: Any = None
        self._process = os.getpid()
        self._failed = False
        threading.Thread(target=self._read, daemon=True).start()
        sys.addaudithook(self._fetch_on_open)

    def _send(self, message: Any) -> None:
        if isinstance(message, Fail):
            self._failed, message = True, Fail(message.reason + self._hint(message.reason))
        if isinstance(message, Agree | Declare | Describe | Fail):
            message = moved(message, self._copy, "")
        with self._sending, suppress(OSError):
            self._line.send(message)

    def _hint(self, reason: str) -> str:
        named = (
            path for path in [*self._stand_ins] if re.search(rf"""['"/]{re.escape(os.path.basename(path))}\b""", reason)
        )
        if (path := next(named, None)) is None:
            return ""
        return (
            f"\nOn Ray's workers, {path} is empty until Python opens it. If native code reads it, first call "
            "open(path).close()."
        )

    def _read(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                answer = self._line.recv()
                if answer is True:
                    self._fetched.put(True)
                else:
                    self.connection.receive(answer)
        # The actor has gone, and nothing else knows of this process or its files.
        shutil.rmtree(os.path.dirname(self._copy), ignore_errors=True)
        os.killpg(os.getpid(), signal.SIGKILL)

    def _fetch_on_open(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or not self._stand_ins or isinstance(arguments[0], int) or arguments[2] & os.O_DIRECTORY:
            return
        real = os.path.realpath(os.fsdecode(arguments[0]))
        if real.startswith(self._copy) and (path := real.removeprefix(self._copy)) in self._stand_ins:
            if os.getpid() != self._process:
                raise OSError(f"{path} cannot be fetched from a forked process.")
            with self._fetching:
                if path in self._stand_ins and not arguments[2] & os.O_TRUNC:
                    self._send(Fetch(path))
                    self._fetched.get()
                self._stand_ins.discard(path)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        vars(config.option).update({name: value for name, value in _OFF.items() if hasattr(config.option, name)})
        return (yield)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            lines = "\n".join(f"  {line}" for line in report.longreprtext.splitlines()[-12:])
            where = f"on the Ray worker on {os.uname().nodename}"
            self._send(Fail(f"{report.nodeid or 'the tests'} could not be collected {where}:\n{lines}"))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        items: Any = session.config.pluginmanager.get_plugin(ITEMS)
        if items is not None and not self._failed:
            self._serve(items)
        # Only the dispatcher asks the ledger for work.
        self.connection.stopped = "this worker is done."
        return True

    def _serve(self, items: Items) -> None:
        planned = {each.plan.name: each for each in items.collection.planned.values()}
        self._send(installed())
        self._take_work()
        while self._work and not self._failed:
            work = self._work
            items.run_without_item(planned[_evaluation_of(work)], partial(self._work_on, items))
            if self._work is work and not self._failed:
                where = f"the Ray worker on {os.uname().nodename}"
                self._send(Fail(f"a fixture of {_evaluation_of(work)} skips on {where}, but not on this machine."))

    def _work_on(self, items: Items, context: ItemContext) -> None:
        """Go on while the work is this evaluation's, so that its fixtures and its runner stay."""
        while self._work and _evaluation_of(self._work) == context.plan.name:
            if isinstance(self._work, Run):
                items.worker.simulate(context, self._work.batch)
            else:
                items.worker.record(context, self._work)
            self._take_work()

    def _take_work(self) -> None:
        self._work = self.connection.call(Idle())  # type: ignore[arg-type]


def _evaluation_of(work: Run | RecordingJob) -> str:
    if isinstance(work, Run):
        return work.batch.evaluation
    return work.evaluation


def _in_copy(argument: str, spec: SessionSpec, copy: str) -> str:
    """Return an argument with its path moved into this worker's copy of the project."""
    flag, equals, value = "", "", argument
    if argument.startswith("-"):
        flag, equals, value = argument.partition("=")
    inside = any(os.path.join(value, "").startswith((f"{root}/", f"{root}::")) for root in spec.roots)
    if (inside or flag == "--config-file") and os.path.isabs(value) and flag not in _UNMOVED:
        return f"{flag}{equals}{copy}{value}"
    return argument


def main() -> int:
    line, copy = Connection(int(sys.argv[1])), sys.argv[2]
    os.set_inheritable(line.fileno(), False)
    packed, stand_ins = line.recv()
    spec: SessionSpec = pickle.loads(packed)
    os.chdir(copy + spec.folder)
    os.environ[SHIPPED] = f"{copy}\n{spec.home}"
    sys.path[:0] = [copy + entry for entry in spec.import_path]
    arguments = [_in_copy(argument, spec, copy) for argument in spec.arguments]
    return pytest.main(arguments, plugins=[WorkerSession(line, copy, stand_ins)])


if __name__ == "__main__":
    sys.exit(main())
