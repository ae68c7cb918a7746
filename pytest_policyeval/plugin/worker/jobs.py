"""From a planned evaluation and its fixtures' values to the live objects that a runner needs."""

import copy
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from pytest_policyeval.arrays.devices import take_own_gpu
from pytest_policyeval.base.errors import error_context
from pytest_policyeval.base.project_code import file_of
from pytest_policyeval.cache.keys import Caching
from pytest_policyeval.cache.shard_cache import ShardCache
from pytest_policyeval.plugin.collection.marker import MarkedNode, RuleDefinition
from pytest_policyeval.plugin.collection.targets import Planned
from pytest_policyeval.plugin.options import Settings
from pytest_policyeval.policies.formats.checkpoint_file import LoadSettings
from pytest_policyeval.rollout.episode import Episode
from pytest_policyeval.rollout.job import Job, available_cores
from pytest_policyeval.rollout.rules import Rule
from pytest_policyeval.tasks.open import as_task
from pytest_policyeval.tasks.protocol import Task


def job_for(config: pytest.Config, settings: Settings, planned: Planned, fixtures: dict[str, Any], shards: int) -> Job:
    scope = planned.target.scope
    task = scope.tasks[planned.target.task]
    if not isinstance(task, Task):
        with error_context(f"the fixture {task.name} gave no task"):
            task = as_task(fixtures[task.name])
    # Loaders and per-episode policies see the name that the marker gave.
    original, task = task, copy.copy(task)
    task.name = planned.target.task
    worker = getattr(config, "workerinput", {})
    take_own_gpu(worker.get("workerid"), settings.get("device"))
    # Verifying runs the user's code first, and the cache would miss a file that it read then and remembered.
    folder = None if settings.get("verify") else settings.path("cache")
    return Job(
        plan=planned.plan,
        task=task,
        sources=planned.sources,
        rules=[Rule(rule.name, partial(_call_rule, rule, fixtures)) for rule in scope.rules],
        settings=LoadSettings(
            device=settings.get("device"),
            trust=bool(settings.get("trust")),
            sampled=planned.plan.actions == "sampled",
            timeout=settings.get("timeout"),
            plugins=(lambda file: scope.node.ihook.pytest_policyeval_load(file=file),),
        ),
        # With -n auto and few shards, most workers simulate nothing, and their cores go to the others.
        threads=settings.get("threads") or max(1, available_cores() // min(worker.get("workercount", 1), shards)),
        load=scope.keywords.get("load"),
        cache=None if folder is None else partial(ShardCache, caching=_caching(config, folder, scope, fixtures)),
        original_task=original,
    )


def _caching(config: pytest.Config, folder: Path, scope: MarkedNode, fixtures: dict[str, Any]) -> Caching:
    plugins = [Path(file) for file in map(file_of, config.pluginmanager.get_plugins()) if file]
    # Whether another folder's conftest.py is loaded depends on which tests were asked for.
    active = [file for file in plugins if file.name != "conftest.py" or scope.node.path.is_relative_to(file.parent)]
    return Caching(
        folder,
        config.rootpath,
        rules=[rule.holder if isinstance(rule.holder, type) else rule.function() for rule in scope.rules],
        fixtures={name: fixtures[name] for rule in scope.rules for name in rule.fixtures},
        loaders=[each.function for each in scope.node.ihook.pytest_policyeval_load.get_hookimpls()],
        modules=[str(file) for file in (*active, scope.node.path)],
    )


def _call_rule(rule: RuleDefinition, fixtures: dict[str, Any], episode: Episode) -> object:
    return rule.function()(episode=episode, **{name: fixtures[name] for name in rule.fixtures})
