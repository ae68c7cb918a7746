"""From a planned evaluation and its fixtures' values to the live objects that a runner needs."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from pytest_policyeval.arrays.devices import take_own_gpu
from pytest_policyeval.base.errors import error_context
from pytest_policyeval.base.project_code import file_of
from pytest_policyeval.cache.keys import Caching
from pytest_policyeval.plugin.collection.marker import MarkedNode
from pytest_policyeval.plugin.collection.rules import RuleDefinition
from pytest_policyeval.plugin.collection.targets import Planned
from pytest_policyeval.plugin.options import Settings
from pytest_policyeval.rollout.episode import Episode
from pytest_policyeval.rollout.job import Job, available_cores
from pytest_policyeval.rollout.rules import Rule
from pytest_policyeval.run.planning import JobOptions, make_job
from pytest_policyeval.tasks.open import as_task
from pytest_policyeval.tasks.protocol import Task


def job_for(
    config: pytest.Config, settings: Settings, planned: Planned, fixtures: Mapping[str, Any], batch_count: int
) -> Job:
    marked = planned.target.marked
    task = marked.tasks[planned.target.task]
    if not isinstance(task, Task):
        with error_context(f"the fixture {task.name} gave no task"):
            task = as_task(fixtures[task.name])
    worker_input = getattr(config, "workerinput", {})
    take_own_gpu(worker_input.get("workerid"), settings.get("device"))
    # With -n auto and few batches, most workers simulate nothing, and their cores go to the others.
    busy_workers = min(worker_input.get("workercount", 1), batch_count)
    options = JobOptions(
        device=settings.get("device"),
        trust=bool(settings.get("trust")),
        timeout=settings.get("timeout"),
        threads=settings.get("threads") or max(1, available_cores() // busy_workers),
        verify=bool(settings.get("verify")),
        load=marked.keywords.get("load"),
        loader_plugins=(lambda file: marked.node.ihook.pytest_policyeval_load(file=file),),
    )
    rules = [Rule(rule.name, partial(_call_rule, rule, fixtures)) for rule in marked.rules]
    caching = None
    if (folder := settings.path("cache")) is not None:
        caching = _caching(config, folder, marked, fixtures)
    job = make_job(planned.plan, task, planned.sources, rules, options, caching)
    return replace(job, rule_values=_rule_values(marked, fixtures), candidates=planned.candidates)


def _rule_values(marked: MarkedNode, fixtures: Mapping[str, Any]) -> dict[str, Any]:
    """Return each rule's function, its fixtures, and whatever its class has besides tests."""
    values: dict[str, Any] = {}
    for rule in marked.rules:
        if isinstance(rule.holder, type):
            for name in dir(rule.holder):
                member = getattr(rule.holder, name)
                is_test = name.startswith(("test", "Test")) and callable(member)
                if not (is_test or name.startswith(("__", "pytestmark"))):
                    values[name] = member
        values[rule.name] = getattr(rule.holder, rule.path[-1])
        values |= {name: fixtures[name] for name in rule.fixtures}
    return values


def _caching(config: pytest.Config, folder: Path, marked: MarkedNode, fixtures: Mapping[str, Any]) -> Caching:
    plugin_files = [Path(file) for file in map(file_of, config.pluginmanager.get_plugins()) if file]
    modules = []
    for file in plugin_files:
        # Whether another folder's conftest.py is loaded depends on which tests were asked for.
        if file.name != "conftest.py" or marked.node.path.is_relative_to(file.parent):
            modules.append(str(file))
    return Caching(
        folder,
        config.rootpath,
        rules=[rule.code for rule in marked.rules],
        fixtures={name: fixtures[name] for rule in marked.rules for name in rule.fixtures},
        loaders=[each.function for each in marked.node.ihook.pytest_policyeval_load.get_hookimpls()],
        modules=[*modules, str(marked.node.path)],
    )


def _call_rule(rule: RuleDefinition, fixtures: Mapping[str, Any], episode: Episode) -> object:
    return rule.call(episode, fixtures)
