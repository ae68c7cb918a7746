"""This module is the plugin's entry point.

Every pytest run loads it, so it imports nothing heavy until a marker is seen.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Generator
from functools import partial
from typing import TYPE_CHECKING, Any

import pytest

from pytest_policyeval.base.errors import explain
from pytest_policyeval.base.exit_status_file import VERDICT_FILE
from pytest_policyeval.plugin.controller.session import Controller

from . import hookspecs, spaced_flags
from .keys import COLLECTED, CONTROLLER, ITEMS
from .options import add_options, asks_for_evaluation, may_add_gates

if TYPE_CHECKING:
    from pytest_policyeval.gates.evaluation import Evaluation, Suite
    from pytest_policyeval.plugin.worker.items import Items

_CONTROLLER = pytest.StashKey[Controller]()
_ITEMS: pytest.StashKey[Items] = pytest.StashKey()
_RESTART = pytest.StashKey[bool]()
_REFUSAL = pytest.StashKey[str]()
_MARKERS = {
    "policyeval": "policyeval(*, task, episodes=100, ...): this module or class evaluates a policy on the task",
    "success_rule": "success_rule: this test takes `episode` and judges each one; a miss is data, not a failure",
}


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(hookspecs)


def pytest_addoption(parser: pytest.Parser) -> None:
    add_options(parser)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> Generator[None, object, object]:
    """Hold back the errors that pytest would exit on before any plugin could change the exit code."""
    if spaced_flags.needs_restart(early_config):
        early_config.stash[_RESTART] = True
        spaced_flags.disarm(early_config, parser, args)
    if not (asks_for_evaluation(early_config.known_args_namespace) or VERDICT_FILE in os.environ):
        return (yield)
    result = None
    try:
        result = yield
    except Exception as error:
        early_config.stash[_REFUSAL] = str(explain(error.__cause__ or error, "a conftest file could not be loaded"))
    _, unparsed = parser.parse_known_and_unknown_args(args)
    unknown = [argument for argument in unparsed if argument.startswith("-")]
    if unknown:
        early_config.stash.setdefault(_REFUSAL, f"unrecognized arguments: {' '.join(unknown)}. See pytest --help.")
        args[:] = [argument for argument in args if argument not in unknown]
    return result


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> int | None:
    """End the run before its session starts, if the flags are refused."""
    if _RESTART in config.stash:
        return spaced_flags.restart(config)
    if hasattr(config, "workerinput"):
        return None
    controller = config.stash[_CONTROLLER]
    if controller.accepts(config.stash.get(_REFUSAL, None)):
        return None
    return pytest.ExitCode.INTERRUPTED


@pytest.hookimpl(wrapper=True, specname="pytest_cmdline_main")
def pytest_cmdline_main_exit_code(config: pytest.Config) -> Generator[None, Any, Any]:
    """Create the controller, and let it decide the exit code however pytest ends."""
    if _RESTART in config.stash or hasattr(config, "workerinput"):
        return (yield)
    controller = config.stash[_CONTROLLER] = Controller(config)
    try:
        code = yield
        if controller.involved:
            # Output that waits in a buffer may yet meet a full disk, and Python would then choose the exit code.
            print(end="", flush=True)
    except pytest.UsageError as error:
        if not controller.involved:
            raise
        for message in error.args:
            print(f"ERROR: {message}", file=sys.stderr)
        code = pytest.ExitCode.USAGE_ERROR
    except Exception as error:
        if not controller.involved:
            raise
        controller.crashed(error)
        code = pytest.ExitCode.INTERNAL_ERROR
    return controller.exit_code(code)


def pytest_configure(config: pytest.Config) -> None:
    for line in _MARKERS.values():
        config.addinivalue_line("markers", line)
    if _CONTROLLER in config.stash:
        config.pluginmanager.register(config.stash[_CONTROLLER], CONTROLLER)


@pytest.hookimpl(tryfirst=True)
def pytest_collection(session: pytest.Session) -> None:
    """Have --last-failed deselect tests, and not skip their files: a file's marker may have a gate to pass."""
    plugins = session.config.pluginmanager
    if may_add_gates(session.config) and (skipper := plugins.get_plugin("lfplugin-collwrapper")):
        plugins.unregister(skipper)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector: pytest.Collector) -> Generator[None, pytest.CollectReport, Any]:
    """Note each module or class that has the `policyeval` marker, and add the items of its pinned cases."""
    report = yield
    is_marked = any(mark.name == "policyeval" for mark in collector.own_markers)
    if report.passed and is_marked and isinstance(collector, pytest.Module | pytest.Class):
        report.result += _items(collector.config).found(collector)
    if collector.get_closest_marker("policyeval"):
        collector.stash[COLLECTED] = report.result
    return report


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if any(mark.name in _MARKERS for mark in metafunc.definition.iter_markers()):
        _items(metafunc.config).parametrize(metafunc)


def _items(config: pytest.Config) -> Items:
    """Return the plugin that runs the marked tests, and register it on first use."""
    if _ITEMS not in config.stash:
        from pytest_policyeval.plugin.worker.items import Items

        from .connect import connect, make_dispatcher

        controller = config.stash.get(_CONTROLLER, None)
        config.stash[_ITEMS] = Items(config, connect(config, controller), partial(make_dispatcher, config, controller))
        config.pluginmanager.register(config.stash[_ITEMS], ITEMS)
    return config.stash[_ITEMS]


@pytest.fixture
def episode(request: pytest.FixtureRequest) -> Any:
    """One finished episode, for a test marked `success_rule`."""
    return _items(request.config).episode(request)


@pytest.fixture
def evaluation(request: pytest.FixtureRequest) -> Evaluation:
    """The results of the task in the `policyeval` marker, and the gates on them."""
    return _items(request.config).evaluation(request)


@pytest.fixture
def suite(request: pytest.FixtureRequest) -> Suite:
    """The evaluations of the `policyeval` marker, pooled, with the same gates."""
    return _items(request.config).suite(request)
