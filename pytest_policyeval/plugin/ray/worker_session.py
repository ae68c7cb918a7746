"""A Ray worker repeats the user's pytest run in a copy of the project, and runs batches in place of tests.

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
_DISABLED_OPTIONS: dict[str, Any] = {
    **dict.fromkeys(("numprocesses", "xmlpath", "basetemp", "htmlpath", "report_log", "pastebin", "debug")),
    **dict.fromkeys(("usepdb", "trace", "lf", "stepwise", "cacheclear", "distload", "looponfail"), False),
    "dist": "no",
    "tx": [],
}
# References stay as they were typed, and the cache must outlive the copy.
_FLAGS_NOT_MOVED = ("--policy", "--compare", "--policy-adversary", "--policy-cache")


class WorkerSession:
    """This plugin takes over pytest's loop of tests.

    Args:
        pipe: The connection to this worker's actor.
        copy: The folder that holds the copy of the project.
        placeholders: The files of the copy that stay empty until they are opened, and then are fetched.
    """

    def __init__(self, pipe: Connection, copy: str, placeholders: set[str]) -> None:
        self.__name__ = RAY_SESSION
        self.connection = connection.Connection(self._send)
        self._pipe = pipe
        self._copy = copy
        self._placeholders = placeholders
        self._send_lock = threading.Lock()
        self._fetch_lock = threading.Lock()
        self._fetched: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._work: Any = None
        self._pid = os.getpid()
        self._failed = False
        threading.Thread(target=self._receive_from_actor, daemon=True).start()
        sys.addaudithook(self._fetch_on_open)

    def _send(self, message: Any) -> None:
        if isinstance(message, Fail):
            self._failed = True
            message = Fail(message.reason + self._hint(message.reason))
        if isinstance(message, Agree | Declare | Describe | Fail):
            message = moved(message, self._copy, "")
        with self._send_lock, suppress(OSError):
            self._pipe.send(message)

    def _hint(self, reason: str) -> str:
        """Return advice to add to an error that names a file which has not been fetched."""
        # Another thread may change the set meanwhile.
        for path in list(self._placeholders):
            name = re.escape(os.path.basename(path))
            if re.search(rf"""['"/]{name}\b""", reason):
                return (
                    f"\nOn Ray's workers, {path} is empty until Python opens it. If native code reads it, first call "
                    "open(path).close()."
                )
        return ""

    def _receive_from_actor(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                answer = self._pipe.recv()
                if answer is True:
                    # The actor has fetched a file.
                    self._fetched.put(True)
                else:
                    self.connection.receive(answer)
        # The actor has gone, and nothing else knows of this process or its files.
        shutil.rmtree(os.path.dirname(self._copy), ignore_errors=True)
        os.killpg(os.getpid(), signal.SIGKILL)

    def _fetch_on_open(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Fetch a placeholder's contents just before Python opens it. This is an audit hook."""
        if event != "open" or not self._placeholders:
            return
        file, flags = arguments[0], arguments[2]
        if isinstance(file, int) or flags & os.O_DIRECTORY:
            return
        real = os.path.realpath(os.fsdecode(file))
        path = real.removeprefix(self._copy)
        if not real.startswith(self._copy) or path not in self._placeholders:
            return
        if os.getpid() != self._pid:
            raise OSError(f"{path} cannot be fetched from a forked process.")
        with self._fetch_lock:
            if path in self._placeholders and not flags & os.O_TRUNC:
                self._send(Fetch(path))
                self._fetched.get()
            self._placeholders.discard(path)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        vars(config.option).update(
            {name: value for name, value in _DISABLED_OPTIONS.items() if hasattr(config.option, name)}
        )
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
    if (inside or flag == "--config-file") and os.path.isabs(value) and flag not in _FLAGS_NOT_MOVED:
        return f"{flag}{equals}{copy}{value}"
    return argument


def main() -> int:
    """Run the session. The arguments are the pipe's file descriptor and the folder of the copy."""
    pipe = Connection(int(sys.argv[1]))
    copy = sys.argv[2]
    os.set_inheritable(pipe.fileno(), False)
    packed, placeholders = pipe.recv()
    spec: SessionSpec = pickle.loads(packed)
    os.chdir(copy + spec.folder)
    os.environ[SHIPPED] = f"{copy}\n{spec.home}"
    sys.path[:0] = [copy + entry for entry in spec.import_path]
    arguments = [_in_copy(argument, spec, copy) for argument in spec.arguments]
    return pytest.main(arguments, plugins=[WorkerSession(pipe, copy, placeholders)])


if __name__ == "__main__":
    sys.exit(main())
